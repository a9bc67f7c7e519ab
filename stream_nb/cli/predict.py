"""`stream-nb predict`."""

import math
import os
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING

import click
from rich.text import Text

from stream_nb.cli import options
from stream_nb.cli.command import command
from stream_nb.cli.output import (
    announce_compilation,
    console,
    create_table,
    format_count,
    print_json,
    print_line,
    style_text,
)
from stream_nb.settings import Settings

if TYPE_CHECKING:
    from stream_nb.model.scores import Explanation
    from stream_nb.operations.predict import PredictionReport

_DEFAULT_MAX_TOKENS = 10
_ABSTENTION_MESSAGES = {
    "untrained": "the model has learned fewer than two classes",
    "no-evidence": "the event has no evidence for any class",
    "low-confidence": "the predicted class is below --min-confidence",
    "novel": "the event is above --max-novelty",
}


@command(
    options.REDIS, options.MODEL, options.EMBEDDING, options.SCORING, options.EXPLAIN, options.JSON
)
@click.argument("features_json")
def predict(settings: Settings, features_json: str, as_json: bool) -> None:
    """Predict one event from the stored model, and show the evidence.

    FEATURES_JSON is an object such as '{"outlook": "Sunny"}'; - is standard input.
    Nothing is learned or published.
    """
    from stream_nb.operations.predict import parse_features, predict_event
    from stream_nb.replication.partial_replica import load_partial_replica

    raw_json = sys.stdin.buffer.read() if features_json == "-" else os.fsencode(features_json)
    features = parse_features(raw_json)
    with announce_compilation():
        report = predict_event(features, load_partial_replica(settings, features))
    if as_json:
        print_json(report.prediction)
    else:
        print_prediction(report, settings)


def print_prediction(
    report: PredictionReport, settings: Settings, *, include_tokens: bool = True
) -> None:
    """Print the prediction and its evidence by field and, if `include_tokens`, by token."""
    prediction = report.prediction
    examples = format_count(prediction["learned"], "example")
    novelty = f", novelty {prediction['novelty']}" if prediction["novelty"] else ""
    model_summary = f"  ({settings.scorer} scorer, {examples} learned{novelty})"
    if reason := prediction.get("reason"):
        heading = style_text("No prediction", "bold")
        print_line(heading, f": {_ABSTENTION_MESSAGES[reason]}.", model_summary)
    else:
        heading = style_text(f"{prediction['prediction']}, {prediction['confidence']}", "bold")
        print_line(heading, model_summary)
    if class_names := list(prediction["probabilities"]):
        is_textbook = settings.scorer == "textbook"
        _print_field_evidence(report.explanation, class_names, as_likelihoods=is_textbook)
        if include_tokens:
            _print_token_evidence(report.explanation, settings.explain or _DEFAULT_MAX_TOKENS)
    if report.unseen_fields:
        print_line()
        print_line("Unseen fields, ignored: ", ", ".join(report.unseen_fields))
        if any(field.startswith("features.") for field in report.unseen_fields):
            print_line('Pass only the features, without the "features" key around them.')


def _print_field_evidence(
    explanation: Explanation, class_names: list[str], *, as_likelihoods: bool
) -> None:
    """Print each field's log score, or if `as_likelihoods`, its factor as `table` shows it."""
    format_score = _format_likelihood if as_likelihoods else "{:+.3f}".format
    total_name = "product" if as_likelihoods else "sum of logs"
    table = create_table("", numeric_columns=class_names)
    rows: list[tuple[str | Text, Mapping[str, float]]] = [
        (style_text("prior", "italic"), explanation.prior),
        *explanation.fields.items(),
        (style_text(total_name, "italic"), explanation.scores),
    ]
    for row_name, scores in rows:
        table.add_row(row_name, *(format_score(scores[name]) for name in class_names))
    posteriors = (f"{explanation.probabilities[name]:.4f}" for name in class_names)
    table.add_row("posterior", *posteriors, style="bold")
    print_line()
    console.print(table)


def _format_likelihood(log_likelihood: float) -> str:
    """Format exp(`log_likelihood`), even where a long text's likelihood underflows a float.

    >>> [_format_likelihood(value) for value in (math.log(2 / 9), -1000.0, -math.inf)]
    ['0.2222', '5.076e-435', '0']
    """
    if log_likelihood > -700 or math.isinf(log_likelihood):
        return f"{math.exp(log_likelihood):.4g}"
    exponent, log_mantissa = divmod(log_likelihood / math.log(10), 1)
    return f"{10**log_mantissa:.4g}e{exponent:.0f}"


def _print_token_evidence(explanation: Explanation, max_tokens: int) -> None:
    """Print the strongest tokens. A weight is the log odds of the prediction over the runner-up."""
    if not explanation.evidence:
        return
    ranked_classes = sorted(explanation.scores, key=lambda name: name != explanation.prediction)
    table = create_table("field", "token", "favors", numeric_columns=["log odds"])
    for evidence in explanation.evidence[:max_tokens]:
        favored_class = ranked_classes[evidence.weight < 0] if evidence.weight else ""
        table.add_row(evidence.field, evidence.token, favored_class, f"{abs(evidence.weight):.3f}")
    print_line()
    console.print(table)
    if omitted_count := len(explanation.evidence) - table.row_count:
        print_line(f"And {format_count(omitted_count, 'weaker token')}; --explain N shows N.")
