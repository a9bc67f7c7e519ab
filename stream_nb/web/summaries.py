"""Summaries of the counters. Per-class values are lists, to keep their order in JSON."""

from collections import Counter
from typing import Any

from stream_nb.quality.counters import BASELINES, CALIBRATION_BIN_COUNT, Counters
from stream_nb.records.schema import CONFIDENCE_SCALE

#: With more classes, the most frequent misclassifications replace the confusion matrix.
_MAX_MATRIX_CLASSES = 10
_MAX_ROWS = 10


def _select_counters(counters: Counters, kind: str) -> Counter[str]:
    """Return the counters with keys `(kind, name)`, by name."""
    return Counter({key[1]: count for key, count in counters.items() if key[0] == kind})


def summarize_predictions(counters: Counters) -> dict[str, Any]:
    """Return the number of events, of abstentions, and of the most frequent predicted classes."""
    class_counts = _select_counters(counters, "predicted")
    abstention_count = _select_counters(counters, "abstained").total()
    top_classes = sorted(class_counts.items(), key=lambda item: (-item[1], item[0]))[:_MAX_ROWS]
    if len(class_counts) <= _MAX_ROWS:
        top_classes.sort()  # by name, so that the order of the bars is stable
    return {
        "events": class_counts.total() + abstention_count,
        "abstained": abstention_count,
        "novel": counters["novel",],
        "classes": top_classes,
        "other_classes": len(class_counts) - len(top_classes),
        "other_events": class_counts.total() - sum(count for _, count in top_classes),
    }


def summarize_dead_letters(counters: Counters) -> list[tuple[str, int]]:
    """Return each dead-letter reason with its count, most frequent first."""
    return _select_counters(counters, "dead_letter").most_common()


def summarize_quality(counters: Counters) -> dict[str, Any]:
    """Return the accuracy, baselines, calibration and confusions of the scored predictions."""
    confusions = Counter(
        {(key[1], key[2]): count for key, count in counters.items() if key[0] == "scored"}
    )
    true_class_counts: Counter[str] = Counter()
    for (true_class, _), count in confusions.items():
        true_class_counts[true_class] += count
    label_count = true_class_counts.total()
    if not label_count:
        return {"labels": 0}
    return {
        "labels": label_count,
        "accuracy": sum(confusions[name, name] for name in true_class_counts) / label_count,
        "baselines": [(name, counters["baseline", name] / label_count) for name in BASELINES],
        **_summarize_calibration(counters),
        **_summarize_confusions(confusions, true_class_counts),
    }


def _summarize_confusions(
    confusions: Counter[tuple[str, str]], true_class_counts: Counter[str]
) -> dict[str, Any]:
    """Summarize `confusions`, whose keys are `(true_class, predicted_class)`."""
    # The predicted class is "" if the model had no class yet.
    class_names = sorted({name for pair in confusions for name in pair if name})
    if len(class_names) <= _MAX_MATRIX_CLASSES:
        matrix = [
            (
                true_class,
                true_class_counts[true_class],
                [confusions[true_class, predicted_class] for predicted_class in class_names],
            )
            for true_class in class_names
        ]
        return {"matrix": matrix}
    errors = Counter(
        {
            (true_class, predicted_class): count
            for (true_class, predicted_class), count in confusions.items()
            if predicted_class not in ("", true_class)
        }
    )
    misclassifications = [
        (true_class, predicted_class, count, true_class_counts[true_class])
        for (true_class, predicted_class), count in errors.most_common(_MAX_ROWS)
    ]
    return {"misclassifications": misclassifications}


def _summarize_calibration(counters: Counters) -> dict[str, Any]:
    """Return the nonempty confidence bins and the expected calibration error."""
    bins = []
    weighted_error = 0.0
    total_label_count = 0
    for bin_name in map(str, range(CALIBRATION_BIN_COUNT)):
        if label_count := counters["bin", bin_name, "scored"]:
            confidence = counters["bin", bin_name, "confidence"] / CONFIDENCE_SCALE / label_count
            accuracy = counters["bin", bin_name, "correct"] / label_count
            bins.append({"labels": label_count, "confidence": confidence, "accuracy": accuracy})
            weighted_error += label_count * abs(confidence - accuracy)
            total_label_count += label_count
    return {"bins": bins, "calibration_error": weighted_error / max(1, total_label_count)}
