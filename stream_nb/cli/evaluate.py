"""`stream-nb evaluate`."""

from contextlib import ExitStack
from itertools import islice
from typing import TYPE_CHECKING

import click

from stream_nb.cli import options, param_types
from stream_nb.cli.command import command, option
from stream_nb.cli.file_input import DECIMAL, ENCODING, open_input_file
from stream_nb.cli.output import (
    announce_compilation,
    console,
    create_table,
    format_count,
    print_error_line,
    print_heading,
    print_json,
    print_line,
    style_text,
)
from stream_nb.settings import Settings

if TYPE_CHECKING:
    from stream_nb.files.numbers import DecimalMark
    from stream_nb.operations.evaluate.evaluation import EvaluationReport

_MAX_ROWS = 20
_MAX_CONFUSIONS = 5
_BAR_WIDTH = 40
_FIELD_WARNINGS = {
    "looks-like-an-id": "looks like an id or a timestamp: its values rarely repeat",
    "gives-the-label-away": "leaks the label. If live events lack it, this score is invalid",
}
_OUTCOME_NAMES = {"predicted": "unlabeled", "dead_lettered": "invalid"}


@command(
    options.MAPPING,
    options.FIELD,
    options.EMBEDDING,
    options.CLASSES,
    options.ID_SCOPE,
    options.SCORER,
    options.ALPHA,
    options.DECISION,
    options.MESSAGE_LIMITS,
    options.MODEL_LIMITS,
    DECIMAL,
    ENCODING,
    options.JSON,
)
@click.argument("file")
@option(
    "--delay",
    type=param_types.make_integer_parser(0),
    default="0",
    metavar="N",
    help="Learn each label N examples late.",
)
def evaluate(
    settings: Settings,
    file: str,
    delay: int,
    decimal_mark: DecimalMark | None,
    encoding: str,
    as_json: bool,
) -> None:
    """Evaluate the model on a file, with no servers.

    Each example is predicted first and learned afterwards, as in a worker.
    FILE is JSON Lines, a JSON array, CSV, TSV or xlsx, plain or gzipped; - is standard input.
    """
    from stream_nb.files.reader import FileOptions
    from stream_nb.operations.evaluate.evaluation import evaluate_stream
    from stream_nb.tokenizer.sentence_model import pin_sentence_model

    settings = pin_sentence_model(settings)
    file_options = FileOptions(decimal_mark, encoding, requires_labels=True)
    with (
        open_input_file(file, settings, file_options) as (batches, update_progress),
        ExitStack() as first_batch_scope,
    ):
        first_batch_scope.enter_context(announce_compilation())

        def on_progress(row_count: int, fraction_read: float | None) -> None:
            first_batch_scope.close()
            update_progress(row_count, fraction_read)

        report = evaluate_stream(batches, settings, delay, on_progress)
    for row_error in report.bad_rows:
        print_error_line(f"Excluded {row_error}")
    if as_json:
        print_json(report)
        return
    _print_summary(report)
    _print_warnings(report)
    _print_learning_curve(report)
    _print_classes(report)
    _print_confusions(report)
    _print_coverage(report)
    _print_policy(report)
    _print_fields(report)


def _format_percent(fraction: float | None) -> str:
    return "-" if fraction is None else f"{fraction:.1%}"


def _print_summary(report: EvaluationReport) -> None:
    delay = f", each learned {report.delay:,} late" if report.delay else ""
    accuracy = style_text(f"Accuracy {report.accuracy:.1%}", "bold")
    print_line(accuracy, f" on {format_count(report.examples, 'example')}{delay}")
    if late := report.late_labels:
        scope = f" on the first {late.examples:,}" if late.examples < report.examples else ""
        print_line(
            f"With labels {late.delay:,} late: {late.accuracy:.1%}{scope}, "
            f"calibration error {late.calibration_error:.3f}"
        )
    majority_accuracy, last_label_accuracy = report.baselines.values()
    print_line(
        f"Baselines: majority class {majority_accuracy:.1%}, last label {last_label_accuracy:.1%}"
    )
    log_loss = "unknown" if report.log_loss is None else f"{report.log_loss:.3f}"
    print_line(
        f"Macro F1 {report.macro_f1:.3f}, log loss {log_loss}, "
        f"calibration error {report.calibration_error:.3f}"
    )
    if report.unscored:
        counts = (
            f"{count:,} {_OUTCOME_NAMES.get(outcome, outcome)}"
            for outcome, count in report.unscored.items()
        )
        print_line(f"Rows that were not scored: {', '.join(counts)}")
    if report.unscored.get("corrected", 0) > report.examples:
        print_line("Most rows replace an earlier one. If ids are reused, pass --id-scope event.")


def _print_warnings(report: EvaluationReport) -> None:
    prefix = style_text("Warning: ", "yellow")
    majority_accuracy, last_label_accuracy = report.baselines.values()
    if report.examples >= 50 and last_label_accuracy > max(0.95, majority_accuracy + 0.2):
        print_line(
            prefix,
            "nearly every label equals the previous one. If the file is sorted by label, "
            "this score is invalid: sort it by time, or shuffle it.",
        )
    for name in report.policy.unknown_classes if report.policy else ():
        print_line(prefix, f"--cost or --min-confidence names '{name}', which no label has.")
    for name, field in report.fields.items():
        if field.warning:
            hint = f"--field '{name}:ignore' excludes it."
            print_line(prefix, f"the field '{name}' {_FIELD_WARNINGS[field.warning]}. {hint}")


def _print_learning_curve(report: EvaluationReport) -> None:
    from rich.progress_bar import ProgressBar

    print_heading("Learning curve")
    table = create_table(numeric_columns=("Up to example", "Accuracy"))
    table.add_column()
    for point in report.learning_curve:
        bar = ProgressBar(
            1, point.accuracy, _BAR_WIDTH, complete_style="cyan", finished_style="cyan"
        )
        table.add_row(f"{point.examples:,}", _format_percent(point.accuracy), bar)
    console.print(table)


def _print_classes(report: EvaluationReport) -> None:
    print_heading("Classes")
    table = create_table("Class", numeric_columns=("Examples", "Precision", "Recall", "F1"))
    for name, metrics in islice(report.classes.items(), _MAX_ROWS):
        percentages = map(_format_percent, (metrics.precision, metrics.recall, metrics.f1))
        table.add_row(name, f"{metrics.examples:,}", *percentages)
    console.print(table)
    _print_omitted_count(len(report.classes))


def _print_confusions(report: EvaluationReport) -> None:
    if not report.confusions:
        return
    print_heading("Most frequent confusions")
    table = create_table("Label", "Predicted as", numeric_columns=("Examples",))
    for confusion in report.confusions[:_MAX_CONFUSIONS]:
        table.add_row(confusion.label, confusion.prediction, f"{confusion.examples:,}")
    console.print(table)


def _print_coverage(report: EvaluationReport) -> None:
    print_heading("Abstention")
    table = create_table(numeric_columns=("--min-confidence", "Coverage", "Accuracy"))
    for point in report.coverage:
        percentages = map(_format_percent, (point.coverage, point.accuracy))
        table.add_row(f"{point.min_confidence:g}", *percentages)
    console.print(table)


def _print_policy(report: EvaluationReport) -> None:
    if not (policy := report.policy):
        return
    print_heading("With the costs and thresholds")
    print_line(f" Coverage {policy.coverage:.1%}, accuracy {_format_percent(policy.accuracy)}")
    print_line(f" Mean cost {policy.mean_cost:.3f}; by default {policy.default_mean_cost:.3f}")
    columns = ("Precision", "By default", "Recall", "By default")
    table = create_table("Class", numeric_columns=columns)
    for name, effect in islice(policy.classes.items(), _MAX_ROWS):
        values = (effect.precision, effect.default_precision, effect.recall, effect.default_recall)
        table.add_row(name, *map(_format_percent, values))
    console.print(table)
    _print_omitted_count(len(policy.classes))


def _print_fields(report: EvaluationReport) -> None:
    print_heading("Fields")
    table = create_table("Field", "Read as", numeric_columns=("Tokens",))
    for name, field in islice(report.fields.items(), _MAX_ROWS):
        table.add_row(name, ", ".join(field.read_as), f"{field.tokens:,}")
    console.print(table)
    _print_omitted_count(len(report.fields))


def _print_omitted_count(row_count: int) -> None:
    if row_count > _MAX_ROWS:
        print_line(f" and {row_count - _MAX_ROWS:,} more, which --json lists")
