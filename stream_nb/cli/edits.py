"""`stream-nb relabel`, `retire` and `drop-field`. Each previews an edit, and applies it."""

from itertools import islice

import click

from stream_nb.cli import options, param_types
from stream_nb.cli.command import command, option
from stream_nb.cli.output import (
    console,
    create_table,
    format_count,
    format_timestamp,
    print_line,
    print_note,
)
from stream_nb.cli.repairs import YES_OPTION, confirm_and_apply
from stream_nb.settings import Settings

_SHARED_OPTIONS = (options.KAFKA, options.REDIS, options.MODEL, YES_OPTION, options.JSON)
_MAX_ROWS = 20


@command(*_SHARED_OPTIONS)
@click.argument("names", nargs=-1, required=True, type=param_types.parse_name, metavar="CLASS...")
@option(
    "--to",
    "target",
    type=param_types.parse_name,
    required=True,
    metavar="CLASS",
    help="The new name, or the class to merge into.",
)
def relabel(
    settings: Settings, names: tuple[str, ...], target: str, is_confirmed: bool, as_json: bool
) -> None:
    """Rename or merge classes.

    Later labels with an old name count under the new one. A merge cannot be reversed. Previews
    the change and asks for confirmation.
    """
    from stream_nb.operations.edits import RelabelPlan

    plan = RelabelPlan(settings, names, target)
    report = plan.report
    if report.retired:
        print_note(f"'{target}' will not be predicted until `stream-nb retire --restore`.")
    if not as_json:
        examples = format_count(report.examples, "example")
        _print_preview(f"To relabel as '{target}', which will have {examples}:", report.classes)
    confirm_and_apply(plan, is_confirmed=is_confirmed, as_json=as_json)


@command(*_SHARED_OPTIONS)
@click.argument("names", nargs=-1, required=True, type=param_types.parse_name, metavar="CLASS...")
@option("--restore", "is_restore", is_flag=True, help="Predict the classes again.")
def retire(
    settings: Settings, names: tuple[str, ...], is_restore: bool, is_confirmed: bool, as_json: bool
) -> None:
    """Stop predicting classes, and keep their counts.

    Their labels are still learned. Previews the change and asks for confirmation.
    """
    from stream_nb.operations.edits import RetirePlan

    plan = RetirePlan(settings, names, is_restore=is_restore)
    if not as_json:
        _print_preview("To restore:" if is_restore else "To retire:", plan.report.classes)
    confirm_and_apply(plan, is_confirmed=is_confirmed, as_json=as_json)


@command(*_SHARED_OPTIONS, name="drop-field")
@click.argument("names", nargs=-1, required=True, type=param_types.parse_name, metavar="NAME...")
def drop_field(
    settings: Settings, names: tuple[str, ...], is_confirmed: bool, as_json: bool
) -> None:
    """Remove fields from the counts and the records.

    NAME matches as in --field, and includes nested fields. The model ignores them from then on,
    and that cannot be reversed. Previews the change and asks for confirmation.
    """
    from stream_nb.operations.edits import DropFieldPlan

    plan = DropFieldPlan(settings, names)
    report = plan.report
    if report.unknown:
        print_note(
            f"No field with counts matches {', '.join(report.unknown)}. "
            "Check the spelling with `stream-nb status`."
        )
    if report.state == "previewed" and report.forgotten_until is not None:
        print_note(
            f"Records of examples from before {format_timestamp(report.forgotten_until)} have been "
            "evicted, so the combinations of their other fields cannot be recounted."
        )
    if not as_json and report.state == "nothing-to-do":
        print_line("The model already ignores those fields, so there is nothing to do.")
    elif not as_json:
        print_line(f"To remove from the counts, and from {format_count(report.ids, 'record')}:")
        _print_counts(report.fields | dict.fromkeys(report.unknown, 0), "field", "tokens")
    confirm_and_apply(plan, is_confirmed=is_confirmed, as_json=as_json)


def _print_preview(heading: str, example_counts: dict[str, int]) -> None:
    if example_counts:
        print_line(heading)
        _print_counts(example_counts, "class", "examples")
    else:
        print_line("The classes are already that way, so there is nothing to do.")


def _print_counts(counts: dict[str, int], name_column: str, count_column: str) -> None:
    table = create_table(name_column, numeric_columns=[count_column])
    for name, count in islice(counts.items(), _MAX_ROWS):
        table.add_row(name, f"{count:,}")
    print_line()
    console.print(table)
    if len(counts) > _MAX_ROWS:
        print_line(f"And {len(counts) - _MAX_ROWS:,} more; --json lists them all.")
    print_line()
