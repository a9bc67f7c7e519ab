"""Explains a wrong prediction: the served class against the true one, without the example.

The model has learned the example since it served, and that alone often makes the true class win.
"""

from dataclasses import dataclass

from stream_nb.errors import UsageError
from stream_nb.model.evidence import MIN_TOKEN_SCORE
from stream_nb.model.scores import Evidence
from stream_nb.model.steps import NONE, Action, make_steps
from stream_nb.records.schema import Record
from stream_nb.replication.replica import Replica


@dataclass
class MistakeReport:
    """The current model's view, without the example's counts and without the recent window."""

    #: The served class or, for an example without an event, the class that it was scored against.
    prediction: str
    label: str
    #: Those of the two classes that are retired or have no other example. Those have no evidence.
    unknown_classes: list[str]
    #: The probability of each of the two classes that is not among those.
    probabilities: dict[str, float]
    #: Log odds of `prediction` against `label`: the prior's, and each token's, strongest first.
    prior: float
    evidence: list[Evidence]


def is_mistake(record: Record) -> bool:
    """Return whether the record's label contradicts the class that was predicted for it."""
    return (
        record.has_features
        and None not in (record.label, record.predicted_class)
        and record.label != record.predicted_class
    )


def explain_mistake(record: Record, replica: Replica) -> MistakeReport | None:
    """Return None unless `is_mistake(record)`. `replica` is unchanged afterwards."""
    served_class = record.predicted_class
    true_class = record.label
    if not is_mistake(record) or served_class is None or true_class is None:
        return None
    tokens = replica.tokenizer.tokenize([record.features])
    if tokens.errors:
        raise UsageError(f"The features are invalid: {tokens.errors[0].detail}.")
    model = replica.model
    is_counted = (
        record.is_learned
        and record.sequence_number < replica.records.watermarks.next_sequence_number
        and true_class in model.class_indexes
    )
    with model.dry_run():
        if is_counted:
            steps = make_steps(Action.UNLEARN, [0], model.class_indexes[true_class])
            negative_class = record.negative_class
            steps["negative_class"] = (
                NONE if negative_class is None else model.register_class(negative_class)
            )
            model.run(tokens, steps)
        class_names = (served_class, true_class)
        active_classes = model.get_class_counts().keys() - set(replica.settings.retired_classes)
        unknown_classes = [name for name in class_names if name not in active_classes]
        explanation = model.explain(tokens, 0, None if unknown_classes else class_names)
    probabilities = {
        name: explanation.probabilities[name] for name in class_names if name in active_classes
    }
    if unknown_classes:
        return MistakeReport(served_class, true_class, unknown_classes, probabilities, 0.0, [])
    served_prior, true_prior = (
        max(explanation.prior[name], MIN_TOKEN_SCORE) for name in class_names
    )
    return MistakeReport(
        served_class, true_class, [], probabilities, served_prior - true_prior, explanation.evidence
    )
