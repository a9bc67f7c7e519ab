"""Classification metrics over a sequence of predictions and their true classes."""

from typing import NamedTuple

import numpy as np
from msgspec import Struct

from stream_nb.model.steps import NONE
from stream_nb.native.arrays import BoolArray, Float64Array, Int32Array
from stream_nb.quality.counters import CALIBRATION_BIN_COUNT

_CONFIDENCE_THRESHOLDS = (0.0, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)
_MAX_CONFUSIONS = 10
_MAX_CURVE_POINTS = 10
#: Probabilities are clipped as in River and scikit-learn, so that one zero does not make the log
#: loss infinite.
_MIN_PROBABILITY = 1e-15


class ScoredPredictions(NamedTuple):
    """Columns with one item for each scored label, in order of arrival."""

    true_classes: Int32Array
    #: The class with the largest probability * cost, or NONE if the model had no class.
    predicted_classes: Int32Array
    most_probable_classes: Int32Array
    #: 0 where the model was untrained.
    confidences: Float64Array
    #: NaN where the probability was not recorded.
    true_class_probabilities: Float64Array
    #: False where a worker would abstain regardless of --min-confidence.
    is_answered: BoolArray

    @property
    def is_correct(self) -> BoolArray:
        is_correct: BoolArray = self.true_classes == self.predicted_classes
        return is_correct


class ClassScore(Struct):
    examples: int
    #: None for a class that was never predicted.
    precision: float | None
    recall: float
    f1: float


class ConfusionCount(Struct):
    label: str
    prediction: str
    examples: int


class CoveragePoint(Struct):
    min_confidence: float
    #: The fraction of the examples that get a prediction with this threshold.
    coverage: float
    #: The accuracy of those predictions, or None if there are none.
    accuracy: float | None


class LearningCurvePoint(Struct):
    #: The cumulative number of examples.
    examples: int
    #: The accuracy on the examples since the previous point.
    accuracy: float


def compute_class_scores(
    predictions: ScoredPredictions, class_names: list[str]
) -> dict[str, ClassScore]:
    """Return the scores of each class that has a scored label, most frequent first."""

    def count_by_class(classes: Int32Array) -> list[int]:
        counts: list[int] = np.bincount(classes, minlength=len(class_names)).tolist()
        return counts

    predicted_classes = predictions.predicted_classes
    rows = zip(
        class_names,
        count_by_class(predictions.true_classes),
        count_by_class(predicted_classes[predicted_classes != NONE]),
        count_by_class(predictions.true_classes[predictions.is_correct]),
        strict=True,
    )
    scores = {
        class_name: ClassScore(
            examples=example_count,
            precision=correct_count / predicted_count if predicted_count else None,
            recall=correct_count / example_count,
            f1=2 * correct_count / (example_count + predicted_count),
        )
        for class_name, example_count, predicted_count, correct_count in rows
        if example_count
    }
    return dict(sorted(scores.items(), key=lambda item: (-item[1].examples, item[0])))


def count_confusions(
    predictions: ScoredPredictions, class_names: list[str]
) -> list[ConfusionCount]:
    """Return the largest off-diagonal entries of the confusion matrix, in descending order."""
    class_count = len(class_names)
    is_incorrect = ~predictions.is_correct & (predictions.predicted_classes != NONE)
    true_classes = predictions.true_classes[is_incorrect].astype(np.int64)
    pairs, counts = np.unique(
        true_classes * class_count + predictions.predicted_classes[is_incorrect], return_counts=True
    )
    return [
        ConfusionCount(
            label=class_names[pairs[index] // class_count],
            prediction=class_names[pairs[index] % class_count],
            examples=int(counts[index]),
        )
        for index in np.argsort(-counts, kind="stable")[:_MAX_CONFUSIONS]
    ]


def compute_log_loss(predictions: ScoredPredictions, delay: int) -> float | None:
    """Return the mean log loss, or None if no true-class probability was recorded.

    The examples that were predicted before their class's first label was learned are excluded.
    """
    _, first_indexes, class_indexes = np.unique(
        predictions.true_classes, return_index=True, return_inverse=True
    )
    is_known_class = np.arange(len(class_indexes)) > first_indexes[class_indexes] + delay
    probabilities = predictions.true_class_probabilities
    probabilities = probabilities[is_known_class & ~np.isnan(probabilities)]
    if not probabilities.size:
        return None
    return float(np.log(1 / np.maximum(probabilities, _MIN_PROBABILITY)).mean())


def compute_calibration_error(predictions: ScoredPredictions) -> float:
    """Return the expected calibration error, over confidence bins of equal width.

    An untrained model publishes the confidence 0 and no class, so that is never correct.
    """
    confidences = predictions.confidences
    bin_indexes = np.minimum(
        (confidences * CALIBRATION_BIN_COUNT).astype(np.int64), CALIBRATION_BIN_COUNT - 1
    )
    bin_errors = np.bincount(
        bin_indexes, confidences - (predictions.is_correct & (confidences > 0))
    )
    return float(np.abs(bin_errors).sum() / len(bin_indexes))


def compute_coverage(predictions: ScoredPredictions, min_confidence: float) -> list[CoveragePoint]:
    """Return the coverage and accuracy at `min_confidence` and at each standard threshold."""
    is_correct = predictions.is_correct
    points = []
    for threshold in sorted({*_CONFIDENCE_THRESHOLDS, min_confidence}):
        covered = is_correct[predictions.is_answered & (predictions.confidences >= threshold)]
        accuracy = float(covered.mean()) if covered.size else None
        points.append(CoveragePoint(threshold, covered.size / is_correct.size, accuracy))
    return points


def compute_learning_curve(predictions: ScoredPredictions) -> list[LearningCurvePoint]:
    """Return the accuracy in consecutive windows of nearly equal size."""
    point_count = min(_MAX_CURVE_POINTS, len(predictions.true_classes))
    windows = np.array_split(predictions.is_correct, point_count)
    window_ends = np.cumsum([len(window) for window in windows]).tolist()
    return [
        LearningCurvePoint(end, float(window.mean()))
        for end, window in zip(window_ends, windows, strict=True)
    ]
