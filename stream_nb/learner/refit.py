"""Refits the weights on retained training examples. The counts do not change."""

from collections.abc import Iterable
from itertools import islice

import numpy as np

from stream_nb.learner.learner import Learner
from stream_nb.model.model import Model
from stream_nb.model.steps import NONE, Action, Steps, make_steps
from stream_nb.records.schema import PredictionStatus, Record
from stream_nb.tokenizer.tokenizer import TokenizedRows

#: A refit trains on at most this many examples, and at most this many bytes of their features.
_MAX_TRAINING_EXAMPLES = 2000
_MAX_FEATURE_BYTES = 2**21
#: The refitted and the current weights are compared on this many of the latest examples.
_VALIDATION_EXAMPLES = 400
#: Bounds the loss of one example, and that of a class with no earlier example.
_MIN_PROBABILITY = 1e-4


def select_examples(latest_examples: Iterable[Record], min_sequence_number: int) -> list[Record]:
    """Return the examples for a refit from `min_sequence_number` on, in training order."""
    examples: list[Record] = []
    feature_bytes = 0
    for record in islice(latest_examples, _MAX_TRAINING_EXAMPLES):
        if record.sequence_number >= min_sequence_number or len(examples) < _VALIDATION_EXAMPLES:
            examples.append(record)
        feature_bytes += len(record.features)
        if feature_bytes > _MAX_FEATURE_BYTES:
            break
    return sorted(examples, key=lambda record: record.sequence_number)


def refit_weights(
    learner: Learner, examples: list[Record], start_weights: bytes | None, min_sequence_number: int
) -> bool:
    """Train `start_weights` on those of `examples` from `min_sequence_number` on.

    The result replaces the model's weights unless they have a lower log loss on the latest
    `examples`. Return whether it did. The model must have no pending changes.
    """
    model = learner.model
    tokens = learner.tokenize_records(examples)
    steps = _build_training_steps(model, examples)
    is_trained = [record.sequence_number >= min_sequence_number for record in examples]
    with model.dry_run():
        training_steps = steps[np.array(is_trained, np.bool_)]
        model.run(tokens, _replace_actions(training_steps, Action.UNLEARN))
        model.replace_weights(start_weights)
        model.run(tokens, training_steps)
        refitted_weights = model.dump_weights()

    validation_steps = steps[-_VALIDATION_EXAMPLES:]
    refitted_loss = _compute_log_loss(model, refitted_weights, tokens, validation_steps)
    if refitted_loss > _compute_log_loss(model, model.dump_weights(), tokens, validation_steps):
        return False
    model.replace_weights(refitted_weights)
    return True


def _build_training_steps(model: Model, examples: list[Record]) -> Steps:
    def get_class_index(name: str | None) -> int:
        return NONE if name is None else model.register_class(name)

    is_late = [record.prediction_status != PredictionStatus.NOT_SERVED for record in examples]
    rows = np.arange(len(examples))
    steps = make_steps(
        np.where(is_late, Action.LEARN_LATE, Action.LEARN),
        rows,
        [get_class_index(record.label) for record in examples],
        rows,
    )
    steps["negative_class"] = [get_class_index(record.negative_class) for record in examples]
    return steps


def _replace_actions(steps: Steps, action: Action) -> Steps:
    replaced = steps.copy()
    replaced["action"] = action
    return replaced


def _compute_log_loss(model: Model, weights: bytes, tokens: TokenizedRows, steps: Steps) -> float:
    """Return the loss of fixed `weights`, with each example scored before it is counted."""
    scoring_steps = np.repeat(_replace_actions(steps, Action.RESTORE), 2)
    scoring_steps["action"][::2] = Action.PREDICT
    with model.dry_run():
        model.run(tokens, _replace_actions(steps, Action.UNLEARN))
        model.replace_weights(weights)
        probabilities = model.run(tokens, scoring_steps).true_class_probabilities[::2]
    return -float(np.log(np.maximum(probabilities, _MIN_PROBABILITY)).sum())
