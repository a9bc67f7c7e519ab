"""Accuracy with late labels, with and without the recent window."""

from statistics import mean

import numpy as np

from benchmarks.report import ACCURACY_PAGE, Table, format_min_target
from benchmarks.streams import encode_json, write_temporary_file
from benchmarks.workloads.accuracy import evaluate_file
from stream_nb.model.model import Model
from stream_nb.model.steps import Action, make_steps
from stream_nb.settings import Settings
from stream_nb.tokenizer.tokenizer import Tokenizer

LABEL_DELAY = 500
#: Each maps row indexes to a mask of examples. Other rows are events, labeled LABEL_DELAY later.
EXAMPLE_SELECTORS = {
    "50% immediate": lambda indexes: indexes % 2 == 0,
    "10% immediate": lambda indexes: indexes % 10 == 0,
    "First third immediate": lambda indexes: indexes < len(indexes) // 3,
}


def score_predictions(rows, is_example, *, use_recent_window=True):
    """Return a boolean array that is True for each row that was predicted correctly.

    Without `use_recent_window`, every label is learned as late, so the window gets no weight.
    """
    model = Model(Settings())
    tokens = Tokenizer(Settings()).tokenize([encode_json(features) for features, _ in rows])
    true_classes = np.array([model.register_class(label) for _, label in rows])
    row_indexes = np.arange(len(rows))
    event_indexes = row_indexes[~is_example]
    example_action = Action.LEARN if use_recent_window else Action.LEARN_LATE
    actions = np.where(is_example, example_action, Action.PREDICT)
    row_steps = make_steps(actions, row_indexes, true_classes, row_indexes)
    label_steps = make_steps(
        Action.LEARN_LATE, event_indexes, true_classes[event_indexes], event_indexes
    )
    order = np.argsort(np.concatenate([row_indexes, event_indexes + LABEL_DELAY + 0.5]))
    label_steps["source_step"] = np.argsort(order)[event_indexes]
    steps = np.concatenate([row_steps, label_steps], dtype=row_steps.dtype)[order]
    return model.run(tokens, steps).classes[order < len(rows), 0] == true_classes


def run_workload(options):
    columns = ["Stream", "All late", "Calibration error", *EXAMPLE_SELECTORS]
    table = Table(columns, page_path=ACCURACY_PAGE)
    results = []
    for stream in options.streams:
        results.append(measure_stream(stream))
        table.add_row(stream.name, *format_columns(results[-1]))
    table.add_row("**Mean**", *format_columns(map(mean, zip(*results, strict=True))))
    min_gain = min(gain for result in results for gain in result[3::2])
    target = format_min_target(min_gain, -0.5, " points")
    table.footer = f"Minimum window gain: {min_gain:+.2f} ({target})."
    return table


def measure_stream(stream):
    """Return all-late accuracy and calibration error, then each selector's accuracy and gain."""
    with write_temporary_file(stream) as path:
        report = evaluate_file(path, LABEL_DELAY)
    result = [100 * report.accuracy, report.calibration_error]
    for select_examples in EXAMPLE_SELECTORS.values():
        is_example = select_examples(np.arange(len(stream.rows)))
        accuracy = 100 * score_predictions(stream.rows, is_example).mean()
        baseline = 100 * score_predictions(stream.rows, is_example, use_recent_window=False).mean()
        result += [accuracy, accuracy - baseline]
    return result


def format_columns(result):
    late_accuracy, calibration_error, *selector_values = result
    pairs = zip(selector_values[::2], selector_values[1::2], strict=True)
    selector_columns = (f"{accuracy:.1f} ({gain:+.1f})" for accuracy, gain in pairs)
    return f"{late_accuracy:.1f}", f"{calibration_error:.3f}", *selector_columns
