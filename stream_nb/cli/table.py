"""`stream-nb table`."""

from contextlib import closing
from itertools import islice
from typing import TYPE_CHECKING

import click
from rich.table import Table

from stream_nb.cli import options, param_types
from stream_nb.cli.command import command, option
from stream_nb.cli.output import (
    console,
    create_table,
    format_count,
    print_json,
    print_line,
    style_text,
)
from stream_nb.settings import Settings
from stream_nb.tokenizer.token_types import TokenType

if TYPE_CHECKING:
    from stream_nb.operations.table import FrequencyTable, TableReport

_DEFAULT_MAX_ROWS = 20
#: With more classes than this, a row lists its most frequent classes in one column.
_MAX_CLASS_COLUMNS = 4
_MAX_LISTED_CLASSES = 3
_TITLE_SUFFIXES = {TokenType.VALUE: "", TokenType.WORD: " (words)", TokenType.MIDDLE: " (ranges)"}


@command(options.REDIS, options.MODEL, options.JSON)
@click.argument("field", required=False)
@option(
    "--rows",
    "max_rows",
    type=param_types.make_integer_parser(1),
    metavar="N",
    help=f"Most frequent tokens per table: default {_DEFAULT_MAX_ROWS}, or all with --json.",
)
def table(settings: Settings, field: str | None, max_rows: int | None, as_json: bool) -> None:
    """Show the frequency and likelihood tables.

    They are read from Redis, for FIELD or for every field. A likelihood is a token's count in a
    class divided by that class's total, before smoothing.
    """
    from stream_nb.operations.table import read_frequency_tables
    from stream_nb.store.client import ModelStore

    if max_rows is None and not as_json:
        max_rows = _DEFAULT_MAX_ROWS
    with closing(ModelStore(settings)) as store:
        report = read_frequency_tables(store, store.require_snapshot(), field, max_rows)
    if as_json:
        print_json(report.to_dict())
    elif report.classes:
        print_tables(report)
    else:
        print_line(
            f"The model '{settings.model}' has learned nothing yet. Send it labeled examples."
        )


def print_tables(report: TableReport) -> None:
    """Print the class priors, and then each frequency table."""
    example_count = sum(report.classes.values())
    priors = create_table("class", numeric_columns=["examples", "prior"])
    for name, count in report.classes.items():
        priors.add_row(name, str(count), f"{count}/{example_count}")
    console.print(priors)
    for frequencies in report.tables:
        print_line()
        if len(report.classes) <= _MAX_CLASS_COLUMNS:
            console.print(_build_full_table(frequencies, list(report.classes)))
        else:
            console.print(_build_compact_table(frequencies))
        if omitted_count := frequencies.token_count - len(frequencies.rows):
            print_line(f" And {format_count(omitted_count, 'rarer token')}; --rows N shows N.")


def _format_title(frequencies: FrequencyTable) -> str:
    return frequencies.field + _TITLE_SUFFIXES[frequencies.token_type]


def _build_full_table(frequencies: FrequencyTable, class_names: list[str]) -> Table:
    """Return a table with a count column and a likelihood column for each class."""
    headers = [*class_names, *(f"P(x|{name})" for name in class_names)]
    full_table = create_table(_format_title(frequencies), numeric_columns=headers)
    totals = [frequencies.totals.get(name, 0) for name in class_names]
    for token, class_counts in frequencies.rows.items():
        counts = [class_counts.get(name, 0) for name in class_names]
        likelihoods = (
            f"{count}/{total}" if total else "-"
            for count, total in zip(counts, totals, strict=True)
        )
        full_table.add_row(token, *map(str, counts), *likelihoods)
    full_table.add_row(style_text("total", "italic"), *map(str, totals), style="dim")
    return full_table


def _build_compact_table(frequencies: FrequencyTable) -> Table:
    """Return a table that lists only the most frequent classes of each token."""
    compact_table = create_table(
        _format_title(frequencies), "count/total, most frequent classes", numeric_columns=["all"]
    )
    for token, class_counts in frequencies.rows.items():
        entries = [
            f"{name} {count}/{frequencies.totals[name]}"
            for name, count in islice(class_counts.items(), _MAX_LISTED_CLASSES)
        ]
        if len(class_counts) > _MAX_LISTED_CLASSES:
            entries.append(f"{len(class_counts) - _MAX_LISTED_CLASSES} more")
        compact_table.add_row(token, ", ".join(entries), str(sum(class_counts.values())))
    return compact_table
