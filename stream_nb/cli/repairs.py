"""`stream-nb undo` and `stream-nb forget`. Both preview a repair, confirm it and apply it."""

import sys
from typing import TYPE_CHECKING

import click

from stream_nb.cli import options, param_types
from stream_nb.cli.command import Option, command, fail_on_interrupt, option
from stream_nb.cli.output import (
    announce_compilation,
    console,
    create_table,
    format_count,
    format_timestamp,
    print_json,
    print_line,
    print_note,
    style_text,
)
from stream_nb.errors import FatalError
from stream_nb.settings import Settings

if TYPE_CHECKING:
    from stream_nb.operations.edits import EditPlan
    from stream_nb.operations.forget import ForgetPlan, ForgetReport
    from stream_nb.operations.undo import UndoPlan, UndoReport

YES_OPTION = Option(["--yes", "is_confirmed"], is_flag=True, help="Skip the confirmation.")
_MAX_ROWS = 20

#: The error for each state in which a repair is in Kafka, but has not been applied.
_QUEUED_STATE_ERRORS = {
    "no-worker": "No worker is running, so nothing has changed yet. The repair is queued, and the "
    "next worker will apply it: start one with `stream-nb run`.",
    "timed-out": "The workers made no progress for a minute. The repair stays queued. Check their "
    "logs, and that they have READ on the topic stream-nb.<model>.repairs. "
    "`stream-nb status` shows when it has been applied.",
}


@command(options.KAFKA, options.REDIS, options.MODEL, YES_OPTION, options.JSON)
@option(
    "--since",
    type=param_types.parse_timestamp,
    metavar="TIME",
    help="Start time: 90m (ago) or 2026-03-01T14:00Z.",
)
@option("--until", type=param_types.parse_timestamp, metavar="TIME", help="End time, exclusive.")
@option(
    "--labeller",
    "labellers",
    type=param_types.parse_nonempty,
    multiple=True,
    metavar="NAME",
    help="Only this labeller. Repeatable.",
)
@option(
    "--class",
    "class_names",
    type=param_types.parse_nonempty,
    multiple=True,
    metavar="LABEL",
    help="Only this label. Repeatable.",
)
def undo(
    settings: Settings,
    since: float | None,
    until: float | None,
    labellers: tuple[str, ...],
    class_names: tuple[str, ...],
    is_confirmed: bool,
    as_json: bool,
) -> None:
    """Unlearn labels by time range, labeller or class.

    A label must match every filter; its time is its message's timestamp. If it replaced another
    label, that one is restored. Previews the changes and asks for confirmation.
    """
    from stream_nb.operations.undo import LabelFilter, UndoPlan

    plan = UndoPlan(settings, LabelFilter(since, until, labellers, class_names))
    report = plan.report
    if report.forgotten_until is not None:
        print_note(
            "The time range exceeds the record retention. Examples from before "
            f"{format_timestamp(report.forgotten_until)} stay in the counts; see --remember."
        )
    if report.lag:
        print_note(
            f"The model has yet to read up to {format_count(report.lag, 'message')}. "
            "If they include wrong labels, run undo again afterwards."
        )
    if not as_json:
        _print_undo_preview(report)
    confirm_and_apply(plan, is_confirmed=is_confirmed, as_json=as_json)


@command(options.KAFKA, options.REDIS, options.MODEL, YES_OPTION, options.JSON)
@click.argument("ids", nargs=-1, required=True, type=param_types.parse_event_id, metavar="ID...")
def forget(settings: Settings, ids: tuple[str, ...], is_confirmed: bool, as_json: bool) -> None:
    """Unlearn ids, and erase their features from Redis.

    Previews the records and asks for confirmation. Kafka topics and earlier backups keep their
    copies.
    """
    from stream_nb.operations.forget import ForgetPlan

    with announce_compilation():
        plan = ForgetPlan(settings, ids)
    report = plan.report
    if report.forgotten_until is not None:
        print_note(
            f"Records of examples from before {format_timestamp(report.forgotten_until)} have been "
            "evicted. A worker will look for those of these ids in Kafka, which can take minutes."
        )
    if not as_json:
        _print_forget_preview(report)
    confirm_and_apply(plan, is_confirmed=is_confirmed, as_json=as_json)
    if report.unerased:
        raise FatalError(
            f"The tokens of {', '.join(report.unerased[:_MAX_ROWS])} may remain in the counts "
            f"({format_count(len(report.unerased), 'id')}): the records were evicted, and Kafka "
            "does not show exactly what they taught. Train a new model to remove them. "
            "Everything else was erased."
        )


def confirm_and_apply(
    plan: UndoPlan | ForgetPlan | EditPlan, *, is_confirmed: bool, as_json: bool
) -> None:
    """Apply `plan` if confirmed by --yes or at the prompt, and print the outcome.

    Raise FatalError if the repair was queued but not applied.
    """
    report = plan.report
    if report.state == "previewed":
        if report.workers == 0 and not is_confirmed:
            print_note("No worker is running. A repair stays queued in Kafka until one starts.")
        if request_confirmation(is_confirmed=is_confirmed, as_json=as_json):
            with fail_on_interrupt(
                "The repair may be fully or partly queued. Run the command again."
            ):
                plan.apply()
    if as_json:
        print_json(report)
    if report.state in _QUEUED_STATE_ERRORS:
        raise FatalError(_QUEUED_STATE_ERRORS[report.state])
    if not as_json and report.state != "nothing-to-do":
        is_applied = report.state == "applied"
        print_line("Done." if is_applied else "Nothing was changed. Pass --yes to apply.")


def request_confirmation(*, is_confirmed: bool, as_json: bool) -> bool:
    """Return whether --yes was passed, or the user agrees at a terminal's prompt."""
    return is_confirmed or (
        not as_json and sys.stdin.isatty() and click.confirm("Proceed?", err=True)
    )


def _print_undo_preview(report: UndoReport) -> None:
    if report.first is None or report.last is None:
        print_line("No retained label matches, so there is nothing to undo.")
        return
    time_range = f"{format_timestamp(report.first)} to {format_timestamp(report.last)}"
    print_line(f"To undo: the labels of {format_count(report.ids, 'id')}, from {time_range}.")
    table = create_table("labeller", "label now", "afterwards", numeric_columns=["ids"])
    for change in report.changes[:_MAX_ROWS]:
        names = (
            style_text("none", "italic") if name is None else name
            for name in (change.labeller, change.before, change.after)
        )
        table.add_row(*names, f"{change.ids:,}")
    print_line()
    console.print(table)
    if omitted_changes := report.changes[_MAX_ROWS:]:
        id_count = sum(change.ids for change in omitted_changes)
        print_line(f"And {format_count(id_count, 'other id')}; --json lists every change.")
    print_line()
    print_line("For example: ", ", ".join(report.samples))


def _print_forget_preview(report: ForgetReport) -> None:
    if report.ids:
        print_line(f"To unlearn and erase: {format_count(len(report.ids), 'id')}.")
        table = create_table("id", "learned as", numeric_columns=["records"])
        for event_id, retained_id in report.ids.items():
            labels = ", ".join(filter(None, retained_id.learned))
            table.add_row(event_id, labels, str(retained_id.records))
        print_line()
        console.print(table)
        print_line()
    if report.unknown:
        print_line("Not in the record store: ", ", ".join(report.unknown))
    if report.lag:
        messages = format_count(report.lag, "message")
        print_line(f"This also covers up to {messages} that the model has yet to read.")
