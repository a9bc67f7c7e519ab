"""`compare`: two models' predictions for the same labels, from their retained records."""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from typing import NamedTuple

from stream_nb.errors import UsageError
from stream_nb.records.schema import CONFIRMED_LABELLER, PredictionStatus, Record
from stream_nb.settings import Settings
from stream_nb.store.client import ModelStore
from stream_nb.store.lookup import scan_labeled_records

_SIGNIFICANCE_LEVEL = 0.05
#: Above this many disagreements, the binomial distribution is approximated by a normal one.
_MAX_EXACT_TRIALS = 1000


@dataclass
class ModelResult:
    model: str
    #: An abstention is scored by its most probable class, as in the metrics.
    correct: int
    accuracy: float | None
    #: The mean of the classes' recalls.
    balanced_accuracy: float | None
    abstained: int
    #: The labels that only this model predicted correctly.
    only_correct: int


@dataclass
class ClassComparison:
    labels: int
    champion_recall: float
    challenger_recall: float


@dataclass
class ComparisonReport:
    #: The number of labels that both models scored, and their time range in Unix seconds.
    labels: int
    first: float | None
    last: float | None
    champion: ModelResult
    challenger: ModelResult
    #: McNemar's two-sided test: the probability of such a difference between equally good models.
    p_value: float
    #: The name of the more accurate model, or None if chance explains the difference.
    better: str | None
    #: By true class, most frequent first.
    classes: dict[str, ClassComparison]


class _Score(NamedTuple):
    is_correct: bool
    has_abstained: bool


def compare_models(
    settings: Settings, challenger_name: str, since: float | None = None
) -> ComparisonReport:
    """Compare `settings.model` with another, on the labels from the Unix time `since` on."""
    if challenger_name == settings.model:
        raise UsageError(f"'{challenger_name}' is also --model. Name another model.")
    # A record that changes during a scan is yielded again, so later entries replace earlier ones.
    champion_scores = {
        _get_label_key(record): _get_score(record) for record in _scan_scored(settings, since)
    }
    pairs: dict[int, tuple[str, _Score, _Score]] = {}
    first = math.inf
    last = -math.inf
    for record in _scan_scored(replace(settings, model=challenger_name), since):
        key = _get_label_key(record)
        if key in champion_scores and record.label is not None:
            pairs[key] = (record.label, champion_scores[key], _get_score(record))
            first = min(first, record.labeled_at / 1000)
            last = max(last, record.labeled_at / 1000)

    counts = Counter(pairs.values())
    label_counts = Counter(label for label, _, _ in pairs.values())
    champion, champion_recalls = _summarize_model(settings.model, counts, label_counts)
    swapped_counts = Counter(
        {(label, other, own): count for (label, own, other), count in counts.items()}
    )
    challenger, challenger_recalls = _summarize_model(challenger_name, swapped_counts, label_counts)
    p_value = compute_mcnemar_p_value(champion.only_correct, challenger.only_correct)
    better = max(champion, challenger, key=lambda result: result.correct).model
    return ComparisonReport(
        labels=len(pairs),
        first=first if pairs else None,
        last=last if pairs else None,
        champion=champion,
        challenger=challenger,
        p_value=p_value,
        better=better if p_value < _SIGNIFICANCE_LEVEL else None,
        classes={
            name: ClassComparison(count, champion_recalls[name], challenger_recalls[name])
            for name, count in label_counts.most_common()
        },
    )


def compute_mcnemar_p_value(first_count: int, second_count: int) -> float:
    """Return the two-sided p-value, given the labels that only each of two models got right.

    >>> compute_mcnemar_p_value(0, 0), compute_mcnemar_p_value(1, 9)
    (1.0, 0.021484375)
    >>> round(compute_mcnemar_p_value(950, 1050), 4)
    0.0268
    """
    trial_count = first_count + second_count
    if trial_count > _MAX_EXACT_TRIALS:
        difference = max(0, abs(first_count - second_count) - 1)
        return math.erfc(difference / math.sqrt(2 * trial_count))
    tail = sum(math.comb(trial_count, k) for k in range(min(first_count, second_count) + 1))
    return min(1.0, 2 * tail / (1 << trial_count))


def _scan_scored(settings: Settings, since: float | None) -> Iterator[Record]:
    """Yield the records whose label was tested against a prediction made without it."""
    with closing(ModelStore(settings)) as store:
        for record in scan_labeled_records(store):
            is_scored_example = (
                record.prediction_status == PredictionStatus.NOT_SERVED
                and record.predicted_class is not None
            )
            if (
                record.is_learned
                and (record.prediction_status == PredictionStatus.SCORED or is_scored_example)
                # A confirmation is the model's own prediction, so it is always correct.
                and record.labeller != CONFIRMED_LABELLER
                and (since is None or record.labeled_at >= since * 1000)
            ):
                yield record


def _get_label_key(record: Record) -> int:
    """Identify the label's message. A 64-bit hash takes a fraction of the tuple's memory."""
    return hash((record.id, record.partition, record.offset, record.label))


def _get_score(record: Record) -> _Score:
    return _Score(record.predicted_class == record.label, bool(record.abstention))


def _summarize_model(
    name: str, counts: Counter[tuple[str, _Score, _Score]], label_counts: Counter[str]
) -> tuple[ModelResult, dict[str, float]]:
    """Return the result and the recalls of the model whose score is first in each of `counts`."""
    correct_counts: Counter[str] = Counter()
    abstained_count = 0
    only_correct_count = 0
    for (label, score, other_score), count in counts.items():
        correct_counts[label] += count * score.is_correct
        abstained_count += count * score.has_abstained
        only_correct_count += count * (score.is_correct and not other_score.is_correct)
    recalls = {label: correct_counts[label] / count for label, count in label_counts.items()}
    result = ModelResult(
        name,
        correct_counts.total(),
        accuracy=correct_counts.total() / label_counts.total() if recalls else None,
        balanced_accuracy=sum(recalls.values()) / len(recalls) if recalls else None,
        abstained=abstained_count,
        only_correct=only_correct_count,
    )
    return result, recalls
