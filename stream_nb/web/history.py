"""Rates, accuracy and input warnings over time, from the samples that workers store in Redis."""

from collections import Counter
from itertools import pairwise
from typing import Any

from stream_nb.quality.counters import BASELINES
from stream_nb.quality.samples import CounterSample
from stream_nb.store.history import SAMPLES_PER_SPAN
from stream_nb.store.worker_status import HEARTBEAT_TIMEOUT

#: Accuracy is averaged over at least this many labels, if the span has that many.
_MIN_ACCURACY_LABELS = 300
#: The accuracy line ends this many sampling intervals after the last label.
_MAX_INTERVALS_WITHOUT_LABEL = 15
_RATE_WINDOW_SECONDS = 10
#: The input gets a warning if a useless outcome has this fraction of the latest messages.
_MIN_WARNING_FRACTION = 0.9
_MIN_LATEST_MESSAGES = 20

_EMPTY_SAMPLE = CounterSample(0, {}, {}, 0, 0, (0,) * len(BASELINES), 0)


def build_chart_points(samples_by_span: dict[int, list[CounterSample]]) -> list[dict[str, Any]]:
    """Return the rates and accuracies between consecutive samples.

    A long span has few samples at first, so the shortest span that reaches as far back is used. A
    point with only a time is a gap: no worker was ready, or Redis reverted to an older state.
    """
    oldest_times = {
        span: samples[0].timestamp for span, samples in samples_by_span.items() if samples
    }
    if not oldest_times:
        return []
    span = min(oldest_times, key=lambda span: (oldest_times[span], span))
    samples = samples_by_span[span]
    interval = span / SAMPLES_PER_SPAN
    points: list[dict[str, Any]] = []
    window_start = 0
    labeled_at = 0.0
    for index, (previous, sample) in enumerate(pairwise(samples)):
        elapsed_seconds = sample.timestamp - previous.timestamp
        is_gap = elapsed_seconds > max(2 * interval, HEARTBEAT_TIMEOUT)
        if is_gap or not _is_continued_by(previous, sample):
            points.append({"time": sample.timestamp})
            window_start = index + 1
        elif elapsed_seconds:
            while (
                window_start < index
                and sample.scored_count - samples[window_start + 1].scored_count
                >= _MIN_ACCURACY_LABELS
            ):
                window_start += 1
            if sample.scored_count > previous.scored_count:
                labeled_at = sample.timestamp
            point = _compute_rates(previous, sample)
            if sample.timestamp - labeled_at <= _MAX_INTERVALS_WITHOUT_LABEL * interval:
                point |= _compute_accuracies(samples[window_start], sample)
            points.append(point)
    return points


def compute_message_rate(samples: list[CounterSample], current: CounterSample) -> dict[str, float]:
    """Return messages per second, and its period: `_RATE_WINDOW_SECONDS` if `samples` allow."""
    samples = [sample for sample in samples if _is_continued_by(sample, current)]
    if not samples:
        return {}
    window_start = current.timestamp - _RATE_WINDOW_SECONDS
    old_samples = (sample for sample in reversed(samples) if sample.timestamp <= window_start)
    earlier = next(old_samples, samples[0])
    seconds = current.timestamp - earlier.timestamp
    return {"value": (current.message_count - earlier.message_count) / seconds, "seconds": seconds}


def find_input_warning(
    samples: list[CounterSample], current: CounterSample
) -> dict[str, Any] | None:
    """Describe the outcome of nearly all of the latest messages, if they were of no use.

    Those are the last `_MIN_LATEST_MESSAGES` or more, or else all since the oldest of `samples`.
    """
    earlier_samples = [
        sample
        for sample in sorted(samples, key=lambda sample: -sample.timestamp)
        if sample.message_count < current.message_count and _is_continued_by(sample, current)
    ] or [_EMPTY_SAMPLE]
    max_count = current.message_count - _MIN_LATEST_MESSAGES
    start = next(
        (sample for sample in earlier_samples if sample.message_count <= max_count),
        earlier_samples[-1],
    )
    outcomes = Counter(current.outcomes) - Counter(start.outcomes)
    warning_outcomes = ["dead_lettered"]
    if outcomes.total() >= _MIN_LATEST_MESSAGES:
        warning_outcomes.append("waiting")
        if current.outcomes.keys() == {"skipped"}:  # a selective --where needs no warning
            warning_outcomes.append("skipped")
    for outcome in warning_outcomes:
        if outcomes[outcome] and outcomes[outcome] >= _MIN_WARNING_FRACTION * outcomes.total():
            return {
                "outcome": outcome,
                "count": outcomes[outcome],
                "messages": outcomes.total(),
                "reasons": (
                    Counter(current.dead_letters) - Counter(start.dead_letters)
                ).most_common(),
            }
    return None


def _is_continued_by(earlier: CounterSample, later: CounterSample) -> bool:
    return earlier.message_count <= later.message_count and (
        earlier.scored_count <= later.scored_count
    )


def _compute_rates(start: CounterSample, end: CounterSample) -> dict[str, Any]:
    seconds = end.timestamp - start.timestamp
    outcomes = Counter(end.outcomes) - Counter(start.outcomes)
    return {
        "time": end.timestamp,
        "messages": outcomes.total() / seconds,
        "events": outcomes["predicted"] / seconds,
        "examples": (outcomes["learned"] + outcomes["corrected"]) / seconds,
        "dead_letters": outcomes["dead_lettered"] / seconds,
        "drift": end.drift_count > start.drift_count,
    }


def _compute_accuracies(start: CounterSample, end: CounterSample) -> dict[str, float]:
    """Return the accuracy of the model and of each baseline between two samples, if any."""
    label_count = end.scored_count - start.scored_count
    if not label_count:
        return {}
    correct_counts = zip(
        ("accuracy", *BASELINES),
        (start.correct_count, *start.baseline_correct_counts),
        (end.correct_count, *end.baseline_correct_counts),
        strict=True,
    )
    return {name: (after - before) / label_count for name, before, after in correct_counts}
