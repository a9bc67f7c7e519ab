"""The effect of --cost, --min-confidence and --max-novelty on a sequence of predictions."""

import numpy as np
from msgspec import Struct

from stream_nb.model.steps import NONE
from stream_nb.native.arrays import Float64Array
from stream_nb.operations.evaluate.metrics import ScoredPredictions, compute_class_scores
from stream_nb.settings import Settings


class ClassEffect(Struct):
    """One class's scores with the options, where an abstention is a miss, and without them."""

    precision: float | None
    recall: float
    default_precision: float | None
    default_recall: float


class PolicyReport(Struct):
    #: The fraction of the examples that get a prediction, and its accuracy, if there are any.
    coverage: float
    accuracy: float | None
    #: The cost of the wrong predictions per example, ignoring abstention.
    mean_cost: float
    #: The same for the most probable class.
    default_mean_cost: float
    #: The classes that an option names come first.
    classes: dict[str, ClassEffect]
    #: The classes that an option names, but that no scored label has.
    unknown_classes: list[str]


def build_policy_report(
    predictions: ScoredPredictions, class_names: list[str], settings: Settings
) -> PolicyReport | None:
    """Return the effect of the options in `settings`, or None if all have their defaults."""
    named_classes = dict(settings.costs) | dict(settings.class_min_confidences)
    if not (named_classes or settings.min_confidence or settings.max_novelty < 1):
        return None

    def map_classes(values: tuple[tuple[str, float], ...], default: float) -> Float64Array:
        values_by_class = dict(values)
        return np.array([values_by_class.get(name, default) for name in class_names])

    thresholds = map_classes(settings.class_min_confidences, settings.min_confidence)
    is_confident = predictions.confidences >= thresholds[predictions.predicted_classes]
    is_answered = predictions.is_answered & is_confident
    answered = predictions._replace(
        predicted_classes=np.where(is_answered, predictions.predicted_classes, NONE)
    )
    default = predictions._replace(predicted_classes=predictions.most_probable_classes)
    scores = compute_class_scores(answered, class_names)
    default_scores = compute_class_scores(default, class_names)
    costs = map_classes(settings.costs, 1.0)[predictions.true_classes]
    return PolicyReport(
        coverage=float(is_answered.mean()),
        accuracy=float(answered.is_correct[is_answered].mean()) if is_answered.any() else None,
        mean_cost=float((costs * ~predictions.is_correct).mean()),
        default_mean_cost=float((costs * ~default.is_correct).mean()),
        classes={
            name: ClassEffect(
                scores[name].precision,
                scores[name].recall,
                default_scores[name].precision,
                default_scores[name].recall,
            )
            for name in sorted(scores, key=lambda name: name not in named_classes)
        },
        unknown_classes=[name for name in named_classes if name not in scores],
    )
