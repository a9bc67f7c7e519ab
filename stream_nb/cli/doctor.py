"""`stream-nb doctor`."""

from collections import Counter
from itertools import islice
from typing import TYPE_CHECKING

from rich.table import Table

from stream_nb.cli import options
from stream_nb.cli.command import command
from stream_nb.cli.output import (
    announce_compilation,
    console,
    format_count,
    print_heading,
    print_json,
    print_line,
    style_text,
)
from stream_nb.settings import Settings

if TYPE_CHECKING:
    from stream_nb.operations.doctor.diagnosis import DoctorReport
    from stream_nb.operations.doctor.messages import SampledRow

_STATUS_STYLES = {"ok": "green", "warning": "yellow", "problem": "bold red"}
_MAX_FIELDS = 30


@command(
    options.KAFKA,
    options.REDIS,
    options.MODEL,
    options.TOPICS,
    options.START,
    options.DELIVERY,
    options.RECOVERY,
    options.FORMAT,
    options.MAPPING,
    options.LABELS_MAPPING,
    options.FIELD,
    options.EMBEDDING,
    options.CLASSES,
    options.ID_SCOPE,
    options.CONFIRM_AFTER,
    options.RETENTION,
    options.MESSAGE_LIMITS,
    options.JSON,
)
def doctor(settings: Settings, as_json: bool) -> int:
    """Check a setup, and show how its newest messages are decoded.

    Pass the same options as to run. It commits no offset and creates no topic.
    It exits with status 1 if a check reports a problem, and with 0 if there are only warnings.
    """
    from stream_nb.operations.doctor.diagnosis import run_checks

    with announce_compilation():
        report = run_checks(settings)
    status_counts = Counter(result.status for result in report.checks)
    is_ok = not status_counts["problem"]
    if as_json:
        print_json({"ok": is_ok, "checks": report.checks, "samples": report.samples})
    else:
        _print_report(report)
        totals = (format_count(status_counts[status], status) for status in ("problem", "warning"))
        print_heading(f"{', '.join(totals)}.")
    return 0 if is_ok else 1


def _print_report(report: DoctorReport) -> None:
    for sample in report.samples:
        for row in sample.rows:
            _print_sampled_row(row)
    grid = _create_grid(column_count=3)
    for result in report.checks:
        status = style_text(result.status, _STATUS_STYLES[result.status])
        grid.add_row(status, result.check, result.detail)
    console.print(grid)


def _print_sampled_row(row: SampledRow) -> None:
    value = "(a tombstone)" if row.value is None else row.value
    print_line(style_text(row.place, "bold"), "  ", value)
    grid = _create_grid(column_count=3)
    kind = f"{row.kind} ({row.reason}): {row.detail}" if row.reason else row.kind
    grid.add_row("", "read as", kind)
    if not row.reason and row.kind != "skipped":
        missing_id = style_text("none, so topic:partition:offset is used", "italic")
        grid.add_row("", "id", row.id or missing_id)
        if row.label is not None:
            grid.add_row("", "label", row.label)
    for name, tokens in islice(row.tokens.items(), _MAX_FIELDS):
        grid.add_row("", f"field {name}", " | ".join(tokens))
    if len(row.tokens) > _MAX_FIELDS:
        grid.add_row("", "", f"and {format_count(len(row.tokens) - _MAX_FIELDS, 'more field')}")
    console.print(grid)
    print_line()


def _create_grid(column_count: int) -> Table:
    grid = Table.grid(padding=(0, 2))
    for _ in range(column_count):
        grid.add_column(overflow="fold")
    return grid
