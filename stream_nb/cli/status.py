"""`stream-nb status`."""

from itertools import islice
from typing import TYPE_CHECKING

from rich.table import Table

from stream_nb.cli import options
from stream_nb.cli.command import command
from stream_nb.cli.output import (
    console,
    create_table,
    format_count,
    format_duration,
    format_size,
    format_timestamp,
    print_json,
    print_line,
    style_text,
)
from stream_nb.quality.daily import sum_class_totals
from stream_nb.settings import Settings

if TYPE_CHECKING:
    from stream_nb.operations.status import (
        LabelCoverage,
        RetentionStatus,
        StatusReport,
        WaitingStatus,
    )

_MAX_ROWS = 20
#: The number of active days over which each class's recall and precision are shown.
_RECENT_DAY_COUNT = 7


@command(options.KAFKA, options.REDIS, options.MODEL, options.JSON)
def status(settings: Settings, as_json: bool) -> None:
    """Show the model's contents, daily quality, lag and record retention."""
    from stream_nb.operations.status import get_status

    report = get_status(settings)
    if as_json:
        print_json(report)
        return
    _print_summary(report)
    _print_classes(report)
    _print_days(report)
    _print_fields(report)
    _print_partitions(report)


def _print_summary(report: StatusReport) -> None:
    examples = format_count(report.examples, "example")
    # The empty name holds the field pairs, and is not a field.
    field_count = sum(map(bool, report.fields))
    counts = {"class": len(report.classes), "field": field_count, "token": report.tokens}
    print_line("Model    ", style_text(report.model, "bold"), f", {examples} learned")
    print_line("Size     ", ", ".join(format_count(count, noun) for noun, count in counts.items()))
    print_line("Redis    ", _format_memory_usage(report.redis_bytes))
    print_line("Events   ", _format_retention(report.remembered["events"], "Redis"))
    print_line("Examples ", _format_retention(report.remembered["lessons"], "undo"))
    print_line("Served   ", _format_label_coverage(report.predictions))
    print_line("Waiting  ", _format_waiting_labels(report.waiting))
    print_line("Workers  ", _format_workers(report))
    for heading, items in (
        ("Renamed  ", [f"{old_name} to {name}" for old_name, name in report.relabeled.items()]),
        ("Retired  ", report.retired),
        ("Dropped  ", report.dropped_fields),
    ):
        if items:
            print_line(heading, ", ".join(items))
    if report.tokenizer_upgrade:
        print_line("Tokens   ", f"version {report.tokenizer_version}. {report.tokenizer_upgrade}")


def _format_memory_usage(redis_bytes: dict[str, int] | None) -> str:
    if redis_bytes is None:
        return "size unknown: MEMORY USAGE is denied"
    breakdown = ", ".join(f"{name} {format_size(size)}" for name, size in redis_bytes.items())
    return f"{format_size(sum(redis_bytes.values()))}: {breakdown}"


def _format_retention(retention: RetentionStatus, operation_name: str) -> str:
    """Describe how far back `operation_name` can find the ids of one record log."""
    if retention.since is None or retention.seconds is None:
        return "none yet"
    eviction = "none evicted" if retention.complete else "older ids were evicted"
    return (
        f"{format_count(retention.ids, 'id')}; {operation_name} reaches back "
        f"{format_duration(retention.seconds)}, to {format_timestamp(retention.since)} ({eviction})"
    )


def _format_label_coverage(coverage: LabelCoverage) -> str:
    if coverage.labeled_share is None:
        return "no prediction yet"
    served = format_count(coverage.served, "prediction")
    summary = f"{served}; {coverage.labeled_share:.1%} got a label"
    if coverage.confirmed:
        return f"{summary}, and {coverage.confirmed:,} more were confirmed"
    return f"{summary}, and accuracy describes only those"


def _format_waiting_labels(waiting: WaitingStatus) -> str:
    if waiting.seconds is None:
        return "no label"
    labels = format_count(waiting.labels, "label")
    return f"{labels}; the oldest has waited {format_duration(waiting.seconds)}"


def _format_workers(report: StatusReport) -> str:
    if report.kafka_problem:
        return f"unknown. {report.kafka_problem}"
    workers = {None: "unknown", 0: "none running"}.get(report.workers, str(report.workers))
    summary = f"{workers}, lag {report.lag:,}"
    if report.repairs_waiting:
        summary += f", {format_count(report.repairs_waiting, 'repair')} waiting"
    return summary


def _print_classes(report: StatusReport) -> None:
    table = create_table("class", numeric_columns=["examples", "share", "recall", "precision"])
    recent_days = report.daily[-_RECENT_DAY_COUNT:]
    class_totals = sum_class_totals(recent_days)
    if recent_days:
        table.caption = f"Recall and precision since {recent_days[0].date}."
    for name, count in islice(report.classes.items(), _MAX_ROWS):
        values = [f"{count:,}", f"{count / report.examples:.1%}"]
        if totals := class_totals.get(name):
            values.append(_format_ratio(totals.correct, totals.scored))
            values.append(_format_ratio(totals.correct, totals.scored_as))
        table.add_row(name, *values)
    _print_table(table, len(report.classes))


def _print_days(report: StatusReport) -> None:
    columns = ["served", "abstained", "scored", "accuracy", "best baseline"]
    table = create_table("day (UTC)", numeric_columns=columns)
    for day in islice(reversed(report.daily), _MAX_ROWS):
        table.add_row(
            day.date,
            f"{day.served:,}",
            _format_ratio(day.abstained, day.served),
            f"{day.scored:,}",
            _format_ratio(day.correct, day.scored),
            _format_ratio(max(day.baselines.values()), day.scored),
        )
    _print_table(table, len(report.daily))


def _format_ratio(count: int, total: int) -> str:
    return f"{count / total:.1%}" if total else "-"


def _print_fields(report: StatusReport) -> None:
    table = create_table("field")
    table.add_column("tokens", justify="right")
    table.add_column("token type")
    for component_name in report.prior_weights:
        table.add_column(component_name, justify="right")
    table.caption = "The adaptive scorer's effective weight for each evidence component."
    for name, field in islice(report.fields.items(), _MAX_ROWS):
        row_header = (name or style_text("field pairs", "italic"), f"{field.tokens:,}")
        for token_type, weights in field.weights.items() or [("", {})]:
            formatted_weights = (f"{weight:.2f}" for weight in weights.values())
            table.add_row(*row_header, token_type, *formatted_weights)
            row_header = ("", "")
    _print_table(table, len(report.fields))


def _print_partitions(report: StatusReport) -> None:
    table = create_table("partition", numeric_columns=["offset", "end", "lag"])
    partitions_by_lag = sorted(report.partitions.items(), key=lambda item: -(item[1].lag or 0))
    for name, partition in partitions_by_lag[:_MAX_ROWS]:
        values = (partition.offset, partition.end, partition.lag)
        table.add_row(name, *("?" if value is None else f"{value:,}" for value in values))
    _print_table(table, len(partitions_by_lag))


def _print_table(table: Table, item_count: int) -> None:
    """Print `table`, which shows up to `_MAX_ROWS` of `item_count` items, unless it is empty."""
    if item_count:
        print_line()
        console.print(table)
    if item_count > _MAX_ROWS:
        print_line(f"And {item_count - _MAX_ROWS:,} more; --json lists them all.")
