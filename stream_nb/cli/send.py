"""`stream-nb send`."""

from typing import TYPE_CHECKING

import click

from stream_nb.cli import options, param_types
from stream_nb.cli.command import command, option
from stream_nb.cli.file_input import DECIMAL, ENCODING, open_input_file
from stream_nb.cli.output import format_count, print_error_line, print_json, print_line, print_note
from stream_nb.errors import UsageError
from stream_nb.settings import Settings

if TYPE_CHECKING:
    from stream_nb.files.numbers import DecimalMark
    from stream_nb.operations.send import SendReport


@command(
    options.KAFKA,
    options.INPUT,
    options.MAPPING,
    options.FIELD,
    options.CLASSES,
    options.MESSAGE_LIMITS,
    DECIMAL,
    ENCODING,
    options.JSON,
)
@click.argument("file")
@option(
    "--rate", type=param_types.make_float_parser(0), metavar="RATE", help="Maximum rows per second."
)
def send(
    settings: Settings,
    file: str,
    rate: float | None,
    decimal_mark: DecimalMark | None,
    encoding: str,
    as_json: bool,
) -> None:
    """Produce a file's rows to the input topic.

    FILE is JSON Lines, a JSON array, CSV, TSV or xlsx, plain or gzipped; - is standard input.
    If a file is sent again, no row is learned twice.
    """
    from stream_nb.files.reader import FileOptions
    from stream_nb.operations.send import describe_partial_send, send_rows

    file_options = FileOptions(decimal_mark, encoding)
    with open_input_file(file, settings, file_options) as (batches, update_progress):
        report = send_rows(batches, settings, rate, update_progress)
    if report.invalid_row_count:
        for row_error in report.row_errors:
            print_error_line(row_error)
        invalid_rows = format_count(report.invalid_row_count, "invalid row")
        raise UsageError(
            f"The file has {invalid_rows} to fix or remove. {describe_partial_send(report)}"
        )
    if as_json:
        print_json(
            {
                "topic": report.topic,
                "sent": report.sent_count,
                "examples": report.examples,
                "events": report.events,
                "labels": report.labels,
                "retractions": report.retractions,
                "skipped": report.skipped,
            }
        )
    else:
        print_line(_format_summary(report))
    if report.events == report.sent_count > 0:
        print_note(
            "no row has a label, so nothing will be learned. --label-at names the label's column"
        )


def _format_summary(report: SendReport) -> str:
    counts = {
        "example": report.examples,
        "event": report.events,
        "label": report.labels,
        "retraction": report.retractions,
    }
    sent = ", ".join(format_count(count, kind) for kind, count in counts.items() if count)
    skipped = f" Skipped {format_count(report.skipped, 'row')}." if report.skipped else ""
    return f"Sent {sent or 'nothing'} to {report.topic}.{skipped}"
