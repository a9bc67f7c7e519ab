"""`stream-nb why`."""

from typing import TYPE_CHECKING

import click

from stream_nb.cli import options, param_types
from stream_nb.cli.command import command
from stream_nb.cli.output import (
    announce_compilation,
    console,
    create_table,
    format_timestamp,
    print_heading,
    print_json,
    print_line,
)
from stream_nb.cli.predict import print_prediction
from stream_nb.settings import Settings

if TYPE_CHECKING:
    from stream_nb.operations.mistakes import MistakeReport
    from stream_nb.operations.why import LabelReport, RecordReport, ServedPrediction

_MAX_FEATURES_LENGTH = 2000
_DEFAULT_MAX_TOKENS = 10
_LOOKUP_DESCRIPTIONS = {
    "pending": "the event may have been evicted from Redis; a worker will look for it in Kafka",
    "no-event": "a search in Kafka found no event, or could not tell what the id had taught before",
}


@command(options.REDIS, options.MODEL, options.SCORING, options.EXPLAIN, options.JSON)
@click.argument("event_id", type=param_types.parse_event_id, metavar="ID")
def why(settings: Settings, event_id: str, as_json: bool) -> None:
    """Show what was served and learned for one id.

    The evidence comes from the current model. For a wrong prediction, it compares the served class
    with the label, and leaves out this id's own counts.
    """
    from stream_nb.operations.why import explain_id

    with announce_compilation():
        report = explain_id(settings, event_id)
    if as_json:
        print_json(report.to_dict())
        return
    print_line("Id        ", report.id)
    _print_record(report.newest)
    if report.lookup is not None:
        print_line("Lookup    ", _LOOKUP_DESCRIPTIONS[report.lookup])
    for record in report.earlier:
        print_heading("Earlier, with other features")
        _print_record(record)
    if report.mistake is not None:
        _print_mistake(report.mistake, settings.explain or _DEFAULT_MAX_TOKENS)
    elif report.today is not None:
        suffix = ", and has learned this id" if report.newest.learned else ""
        print_heading(f"The current model, which may differ from the one that served{suffix}")
        print_prediction(report.today, settings)


def _print_mistake(mistake: MistakeReport, max_tokens: int) -> None:
    print_heading("The current model without this example: the prediction against the label")
    for class_name, probability in mistake.probabilities.items():
        print_line(class_name, f", {probability:.4f}")
    if mistake.unknown_classes:
        print_line("Retired, or without another example: ", ", ".join(mistake.unknown_classes))
        return
    if mistake.probabilities[mistake.label] > mistake.probabilities[mistake.prediction]:
        print_line("Other examples have changed its answer.")
    table = create_table("field", "token", "favors", numeric_columns=["log odds"])
    rows = [(item.field, item.token, item.weight) for item in mistake.evidence[:max_tokens]]
    for field, token, weight in [*rows, ("(prior)", "", mistake.prior)]:
        favored_class = mistake.prediction if weight > 0 else mistake.label
        table.add_row(field, token, favored_class if weight else "", f"{abs(weight):.3f}")
    print_line()
    console.print(table)


def _print_record(record: RecordReport) -> None:
    features = "no event in Redis" if record.features is None else bytes(record.features).decode()
    if len(features) > _MAX_FEATURES_LENGTH:
        features = f"{features[:_MAX_FEATURES_LENGTH]}... (truncated; see --json)"
    print_line("Features  ", features)
    print_line("Served    ", _format_served_prediction(record.served))
    if record.label is None:
        cause = "its label was undone" if record.message else "no label received"
        print_line("Learned   nothing: ", cause)
    elif record.learned or record.label.label is None:
        print_line("Learned   ", _format_label(record.label), f" ({record.message})")
    else:
        print_line("Pending   ", _format_label(record.label), f" ({record.message})")
    for label in record.other_labels:
        print_line("History   ", _format_label(label))


def _format_served_prediction(served: ServedPrediction | None) -> str:
    if served is None:
        return "nothing"
    if served.reason is None:
        text = f"{served.prediction}, {served.confidence}"
    else:
        text = f"no prediction ({served.reason})"
    return f"{text} (recomputed in a replay; see the output topic)" if served.rebuilt else text


def _format_label(label: LabelReport) -> str:
    value = "nothing: retracted" if label.label is None else f"{label.label},"
    return f"{value} by {label.labeller or 'an unnamed labeller'} at {format_timestamp(label.at)}"
