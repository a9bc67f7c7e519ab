"""`stream-nb dead-letters`."""

from typing import TYPE_CHECKING

from stream_nb.cli import options, param_types
from stream_nb.cli.command import command, option
from stream_nb.cli.output import (
    console,
    create_table,
    format_count,
    format_timestamp,
    print_heading,
    print_json,
    print_line,
)
from stream_nb.messages.dead_letters import REASON_CODES
from stream_nb.settings import Settings

if TYPE_CHECKING:
    from stream_nb.operations.dead_letters import DeadLetterReport, ReplayReport


@command(
    options.KAFKA,
    options.MODEL,
    options.INPUT,
    options.LABELS,
    options.DEAD_LETTER,
    options.DELIVERY,
    options.JSON,
    name="dead-letters",
)
@option(
    "--reason",
    "reasons",
    type=param_types.make_choice(*REASON_CODES),
    multiple=True,
    is_comma_separated=True,
    metavar="CODE",
    help="Only this reason code. Repeatable.",
)
@option(
    "--samples",
    "max_samples",
    type=param_types.make_integer_parser(0),
    default="3",
    metavar="N",
    help="Samples per reason.",
)
@option(
    "--replay", "should_replay", is_flag=True, help="Resend each message to its source topic, once."
)
def dead_letters(
    settings: Settings,
    reasons: tuple[str, ...],
    max_samples: int,
    should_replay: bool,
    as_json: bool,
) -> None:
    """List rejected messages, or replay them.

    Fix the cause first: a message that is rejected again becomes a new dead letter.
    """
    from stream_nb.operations.dead_letters import list_dead_letters, replay_dead_letters

    if should_replay:
        print_replay = print_json if as_json else _print_replay_report
        print_replay(replay_dead_letters(settings, reasons))
    else:
        print_listing = print_json if as_json else _print_dead_letter_report
        print_listing(list_dead_letters(settings, reasons, max_samples))


def _print_dead_letter_report(report: DeadLetterReport) -> None:
    total = format_count(sum(report.reasons.values()), "dead letter")
    replayed = f", and {report.replayed:,} already replayed" if report.replayed else ""
    print_line(f"{total} of this model in '{report.topic}'{replayed}.")
    if report.reasons:
        table = create_table("reason", numeric_columns=["messages"])
        for reason, count in report.reasons.items():
            table.add_row(reason, f"{count:,}")
        print_line()
        console.print(table)
    for sample in report.samples:
        print_heading(f"{sample.reason}: {sample.detail}")
        print_line(f"  {sample.message}, rejected at {format_timestamp(sample.at)}")
        print_line("  ", sample.value)


def _print_replay_report(report: ReplayReport) -> None:
    total = format_count(report.replayed.total(), "dead letter")
    reasons = ", ".join(f"{count:,} {reason}" for reason, count in report.replayed.most_common())
    print_line(f"Replayed {total}: {reasons}." if reasons else f"Replayed {total}.")
    if report.lost:
        truncated = format_count(report.lost, "truncated dead letter")
        print_line(f"Excluded {truncated}: Kafka no longer has the original message.")
