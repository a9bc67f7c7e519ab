"""Metrics for commits, and rate-limited warnings about the input."""

import logging
import time
from collections import Counter

from stream_nb.messages.diagnostics import diagnose_field_names
from stream_nb.model.model import Model
from stream_nb.monitoring.metrics import Metrics
from stream_nb.quality.counters import Counters
from stream_nb.replication.checkpoint import Checkpoint

logger = logging.getLogger(__name__)

_WARNING_INTERVAL = 60.0
#: An outcome is reported if it has this fraction of at least this many messages in an interval.
_MIN_MESSAGE_COUNT = 20
_MIN_OUTCOME_FRACTION = 0.9
_SUSPICIOUS_OUTCOMES = {
    "dead_lettered": "were dead-lettered",
    "waiting": "were labels that are waiting for an event",
    "skipped": "were skipped",
}
#: Ids look reused if, of this many consecutive labels, this fraction replaces other features.
_REUSE_WINDOW_LABELS = 50
_MIN_REUSE_FRACTION = 0.6


class RateLimiter:
    """Allows one action for each key in each interval. Not thread-safe."""

    def __init__(self, interval_seconds: float) -> None:
        self._interval_seconds = interval_seconds
        self._allowed_at: dict[str, float] = {}

    def try_acquire(self, key: str = "") -> bool:
        now = time.monotonic()
        if key in self._allowed_at and now - self._allowed_at[key] < self._interval_seconds:
            return False
        self._allowed_at[key] = now
        return True


class CommitReporter:
    """Belongs to the committer stage."""

    def __init__(self, metrics: Metrics) -> None:
        self._metrics = metrics
        self._warning_limiter = RateLimiter(_WARNING_INTERVAL)
        self._window_limiter = RateLimiter(_WARNING_INTERVAL)
        self._outcome_counts: Counter[str] = Counter()
        self._label_count = 0
        self._replacement_count = 0

    def report_commit(self, checkpoint: Checkpoint) -> None:
        self._metrics.record_commit(checkpoint.counters, checkpoint.publication.timestamps)
        for reason, detail in checkpoint.publication.dead_letter_details.items():
            if self._warning_limiter.try_acquire(reason):
                logger.warning("Dead letter (%s): %s. Similar ones are not logged.", reason, detail)

        self._check_id_reuse(checkpoint.counters)
        if self._window_limiter.try_acquire():
            self._outcome_counts.clear()
        self._outcome_counts.update(
            {key[1]: count for key, count in checkpoint.counters.items() if key[0] == "outcome"}
        )
        total = self._outcome_counts.total()
        for outcome, description in _SUSPICIOUS_OUTCOMES.items():
            count = self._outcome_counts[outcome]
            is_dominant = total >= _MIN_MESSAGE_COUNT and count >= _MIN_OUTCOME_FRACTION * total
            if is_dominant and self._warning_limiter.try_acquire(outcome):
                logger.warning(
                    "Nearly all messages (%d of the last %d) %s. `stream-nb doctor` shows how they "
                    "are read; check --id-at, --label-at, --features-at and --where.",
                    count,
                    total,
                    description,
                )

    def _check_id_reuse(self, counters: Counters) -> None:
        self._label_count += counters["outcome", "learned"] + counters["outcome", "corrected"]
        self._replacement_count += counters["replaced",]
        if self._label_count < _REUSE_WINDOW_LABELS:
            return
        is_dominant = self._replacement_count >= _MIN_REUSE_FRACTION * self._label_count
        if is_dominant and self._warning_limiter.try_acquire("reused-ids"):
            logger.warning(
                "Ids look reused: %d recent labels each replaced what their id had taught with "
                "other features. If an id names many events, as a host name does, pass "
                "--id-scope event.",
                self._replacement_count,
            )
        self._label_count = 0
        self._replacement_count = 0


class FieldNameMonitor:
    """Warns when the input's field names are not the model's. Belongs to the learner stage."""

    def __init__(self) -> None:
        self._check_limiter = RateLimiter(1.0)
        self._warning_limiter = RateLimiter(_WARNING_INTERVAL)

    def check_field_names(self, field_names: list[str], model: Model) -> None:
        if field_names and self._check_limiter.try_acquire():
            diagnosis = diagnose_field_names(
                field_names, model.get_field_sizes(), model.tokenizer_version
            )
            if diagnosis and self._warning_limiter.try_acquire():
                logger.warning("%s", diagnosis)
