"""`stream-nb compare` and `stream-nb promote`."""

from itertools import islice
from typing import TYPE_CHECKING

import click

from stream_nb.cli import options, param_types
from stream_nb.cli.command import command, fail_on_interrupt, option
from stream_nb.cli.output import (
    console,
    create_table,
    format_count,
    format_timestamp,
    print_json,
    print_line,
    print_note,
)
from stream_nb.cli.repairs import YES_OPTION, request_confirmation
from stream_nb.errors import FatalError
from stream_nb.settings import Settings

if TYPE_CHECKING:
    from stream_nb.operations.compare import ComparisonReport
    from stream_nb.operations.promote import PromoteReport

_MAX_ROWS = 20
_challenger_argument = click.argument(
    "challenger", type=param_types.parse_model_name, metavar="MODEL"
)
#: Why one model has not reached the offsets of a promotion that is in force.
_INCOMPLETE_STATE_CAUSES = {
    "no-worker": "has no worker. Start one with `stream-nb run`",
    "timed-out": "made no progress for a minute. Check its workers' logs",
}


@command(options.REDIS, options.MODEL, options.JSON)
@_challenger_argument
@option(
    "--since",
    type=param_types.parse_timestamp,
    metavar="TIME",
    help="Start time: 90m (ago) or 2026-03-01T14:00Z.",
)
def compare(settings: Settings, challenger: str, since: float | None, as_json: bool) -> None:
    """Show MODEL beside --model, on the labels that both scored.

    It covers the labels whose records both models retain, without confirmations.
    """
    from stream_nb.operations.compare import compare_models

    report = compare_models(settings, challenger, since)
    if as_json:
        print_json(report)
    else:
        _print_comparison(report)


@command(options.KAFKA, options.REDIS, options.MODEL, YES_OPTION, options.JSON)
@_challenger_argument
def promote(settings: Settings, challenger: str, is_confirmed: bool, as_json: bool) -> None:
    """Let MODEL take over the output of --model.

    The two models swap their output topics, and each event gets exactly one prediction in each.
    Workers follow, and restart with their old options. Previews and asks for confirmation.
    """
    from stream_nb.operations.promote import PromotePlan

    plan = PromotePlan(settings, challenger)
    report = plan.report
    if not as_json:
        _print_promotion(report)
    if report.state == "previewed":
        for model in (report.champion, report.challenger):
            if model.workers == 0:
                print_note(f"'{model.model}' has no worker, so the events that it answers wait.")
        if request_confirmation(is_confirmed=is_confirmed, as_json=as_json):
            with fail_on_interrupt("The promotion may be in force. Run the command again."):
                plan.apply()
    if as_json:
        print_json(report)
    if cause := _INCOMPLETE_STATE_CAUSES.get(report.state):
        raise FatalError(
            f"The promotion is in force, but a model that has yet to reach it {cause}. Keep both "
            "models running until this command, which is safe to repeat, succeeds."
        )
    if not as_json:
        messages = {
            "previewed": "Nothing was changed. Pass --yes to apply.",
            "nothing-to-do": "This promotion was already made.",
            "applied": f"Done. The workers of '{report.champion.model}' may be stopped.",
        }
        print_line(messages[report.state])


def _print_comparison(report: ComparisonReport) -> None:
    if report.first is None or report.last is None:
        print_line("No retained label was scored by both models. Do they read the same topics?")
        return
    time_range = f"{format_timestamp(report.first)} to {format_timestamp(report.last)}"
    print_line(f"Both models scored {format_count(report.labels, 'label')}, from {time_range}.")
    results = (report.champion, report.challenger)
    columns = ["accuracy", "balanced", "abstained", "only one correct"]
    table = create_table("model", numeric_columns=columns)
    for result in results:
        shares = (result.accuracy, result.balanced_accuracy, result.abstained / report.labels)
        table.add_row(
            result.model, *(f"{share:.1%}" for share in shares), f"{result.only_correct:,}"
        )
    print_line()
    console.print(table)

    columns = ["labels", *(f"{result.model} recall" for result in results)]
    table = create_table("class", numeric_columns=columns)
    for name, row in islice(report.classes.items(), _MAX_ROWS):
        table.add_row(
            name, f"{row.labels:,}", f"{row.champion_recall:.1%}", f"{row.challenger_recall:.1%}"
        )
    print_line()
    console.print(table)
    if len(report.classes) > _MAX_ROWS:
        print_line(f"And {len(report.classes) - _MAX_ROWS:,} more; --json lists them all.")
    print_line()
    conclusion = f"'{report.better}' is more accurate" if report.better else "No clear difference"
    print_line(f"{conclusion} (McNemar's test, p = {report.p_value:.2g}).")


def _print_promotion(report: PromoteReport) -> None:
    table = create_table("model", "output before", "afterwards", numeric_columns=["workers", "lag"])
    for model in (report.champion, report.challenger):
        workers = "?" if model.workers is None else str(model.workers)
        table.add_row(model.model, model.before, model.after, workers, f"{model.lag:,}")
    console.print(table)
    print_line()
