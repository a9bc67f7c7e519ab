"""Prequential (test-then-train) evaluation: accuracy, two baselines, calibration and drift."""

from copy import copy
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from stream_nb.learner.batch import Outcome, RowFlag
from stream_nb.learner.update import PendingUpdate
from stream_nb.model.scores import ABSTENTION_REASONS, ANSWERED, NOVELTY_THRESHOLD
from stream_nb.model.steps import NONE
from stream_nb.native.arrays import BoolArray, Float64Array, IndexArray, Int32Array, Int64Array
from stream_nb.native.jit import kernel
from stream_nb.quality.counters import BASELINES, CALIBRATION_BIN_COUNT, Counters
from stream_nb.quality.drift import DriftDetector
from stream_nb.records.schema import CONFIDENCE_SCALE

#: The number of most recent scored labels that `PrequentialMetrics.accuracy` covers.
ACCURACY_WINDOW = 1000

_OUTCOME_NAMES = [outcome.name.lower() for outcome in Outcome]
_ABSTENTION_NAMES = [str(reason) for reason in ABSTENTION_REASONS]


@dataclass(frozen=True, slots=True)
class QualityReport:
    """The evaluation of one update."""

    counters: Counters
    #: For each scored label, whether the predicted class was the true class.
    is_correct: BoolArray
    #: The state of the majority baseline after the update.
    class_counts: dict[str, int]
    #: The state of the last-label baseline after the update.
    last_class: str | None


class PrequentialMetrics:
    """Evaluates updates, and accumulates the reports of those that are committed."""

    def __init__(self) -> None:
        self._class_counts: dict[str, int] = {}
        self._last_class: str | None = None
        self._is_correct_window = np.zeros(0, np.bool_)
        self._drift_detector = DriftDetector()

    def with_class_counts(self, class_counts: dict[str, int]) -> Self:
        """Return a replacement whose majority baseline starts from a model's `class_counts`.

        It takes over the accuracy window and the drift detector, so stop using this instance.
        """
        replacement = copy(self)
        replacement._class_counts = class_counts
        return replacement

    @property
    def accuracy(self) -> float | None:
        """The accuracy over the last ACCURACY_WINDOW scored labels, or None without any."""
        window = self._is_correct_window
        return float(window.mean()) if window.size else None

    def evaluate(self, update: PendingUpdate, class_names: list[str]) -> QualityReport:
        """Return the report for the rows of `update` that are not replays.

        This has no side effect, so an update can be evaluated again after a rebase.
        """
        results = update.results
        rows = update.rows.start + np.flatnonzero(~update.batch.is_replay[update.rows])
        outcomes = results.outcomes[rows]
        counters = Counters()
        _count_flags(counters, results.flags[rows], is_confirmation=update.batch.is_confirmation)
        if update.batch.is_lookup:
            counters["recovered",] = int((results.outcomes[update.rows] == Outcome.PREDICTED).sum())
        elif not update.batch.is_confirmation:
            _count_by_name(counters, "outcome", _OUTCOME_NAMES, outcomes)
        event_rows = rows[outcomes == Outcome.PREDICTED]
        if event_rows.size and not update.batch.is_lookup:
            counters["served",] = event_rows.size
            abstentions = results.abstentions[event_rows]
            is_answered = abstentions == ANSWERED
            answered_classes = results.predicted_classes[event_rows[is_answered]]
            _count_by_name(counters, "predicted", class_names, answered_classes)
            _count_by_name(counters, "abstained", _ABSTENTION_NAMES, abstentions[~is_answered])
            served_steps = update.event_steps[~update.batch.is_replay[update.event_rows]]
            novelties = update.scores.predictions["novelty"][served_steps]
            if novel_count := int(np.count_nonzero(novelties > NOVELTY_THRESHOLD)):
                counters["novel",] = novel_count

        scored_rows = rows[results.true_classes[rows] != NONE]
        true_classes = results.true_classes[scored_rows]
        predicted_classes = results.predicted_classes[scored_rows]
        is_correct = true_classes == predicted_classes
        if not scored_rows.size:
            return QualityReport(counters, is_correct, self._class_counts, self._last_class)
        _count_confusions(counters, class_names, true_classes, predicted_classes)
        _count_calibration_bins(counters, results.confidences[scored_rows], is_correct)
        class_counts = self._count_baselines(counters, class_names, true_classes)
        return QualityReport(counters, is_correct, class_counts, class_names[true_classes[-1]])

    def record(self, report: QualityReport) -> int:
        """Accumulate the `report` of a committed update, and return the number of new drifts."""
        self._class_counts = report.class_counts
        self._last_class = report.last_class
        window = np.concatenate([self._is_correct_window, report.is_correct])
        self._is_correct_window = window[-ACCURACY_WINDOW:]
        return self._drift_detector.add_losses((~report.is_correct).astype(np.float64).tolist())

    def _count_baselines(
        self, counters: Counters, class_names: list[str], true_classes: Int32Array
    ) -> dict[str, int]:
        """Add the baselines' results to `counters`. Return the class counts after the labels."""
        class_counts = np.array([self._class_counts.get(name, 0) for name in class_names], np.int64)
        last_class = NONE
        if self._last_class in class_names:
            last_class = class_names.index(self._last_class)
        correct_counts = count_baseline_correct(true_classes, class_counts, last_class, 0)
        for baseline, correct_count in zip(BASELINES, correct_counts, strict=True):
            counters["baseline", baseline] = correct_count
        return dict(zip(class_names, class_counts.tolist(), strict=True))


@kernel
def count_baseline_correct(
    true_classes: Int32Array, class_counts: Int64Array, last_class: int, delay: int
) -> tuple[int, int]:
    """Return how many `true_classes` the majority and the last-label baseline predict correctly.

    Each label becomes known `delay` labels late, and is then added to `class_counts` in place.
    """
    majority_class = int(np.argmax(class_counts)) if class_counts.any() else NONE
    majority_correct_count = 0
    last_label_correct_count = 0
    for index in range(delay, len(true_classes)):
        majority_correct_count += true_classes[index] == majority_class
        last_label_correct_count += true_classes[index] == last_class
        last_class = true_classes[index - delay]
        class_counts[last_class] += 1
        if majority_class == NONE or class_counts[last_class] > class_counts[majority_class]:
            majority_class = last_class
    return majority_correct_count, last_label_correct_count


def _count_by_name(counters: Counters, kind: str, names: list[str], indexes: IndexArray) -> None:
    for name, count in zip(names, np.bincount(indexes).tolist(), strict=False):
        if count:
            counters[kind, name] = count


def _count_flags(counters: Counters, flags: NDArray[np.int8], *, is_confirmation: bool) -> None:
    if flags.any():
        source = "confirmation" if is_confirmation else "label"
        counters["labeled", source] = int(np.count_nonzero(flags & RowFlag.SCORED_SERVED.value))
        counters["replaced",] = int(np.count_nonzero(flags & RowFlag.REPLACED_FEATURES.value))


def _count_confusions(
    counters: Counters,
    class_names: list[str],
    true_classes: Int32Array,
    predicted_classes: Int32Array,
) -> None:
    names = [*class_names, ""]  # NONE modulo `size` selects the last name
    size = len(names)
    pair_codes = true_classes.astype(np.int64) * size + predicted_classes % size
    distinct_codes, counts = np.unique(pair_codes, return_counts=True)
    for code, count in zip(distinct_codes.tolist(), counts.tolist(), strict=True):
        counters["scored", names[code // size], names[code % size]] = count


def _count_calibration_bins(
    counters: Counters, confidences: Float64Array, is_correct: BoolArray
) -> None:
    is_correct = is_correct & (confidences > 0)  # an untrained model publishes 0, and no class
    scaled_confidences = np.rint(confidences * CONFIDENCE_SCALE)
    bin_indexes = np.minimum(
        scaled_confidences * CALIBRATION_BIN_COUNT // CONFIDENCE_SCALE, CALIBRATION_BIN_COUNT - 1
    ).astype(np.int64)
    statistics = (("scored", None), ("correct", is_correct), ("confidence", scaled_confidences))
    for statistic, weights in statistics:
        for bin_index, total in enumerate(np.bincount(bin_indexes, weights).tolist()):
            if total:
                counters["bin", str(bin_index), statistic] = int(total)
