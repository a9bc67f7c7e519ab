"""One step's prediction: the ranking, the decision under costs and thresholds, and evidence."""

from typing import NamedTuple

import numpy as np

from stream_nb.model import calibration, scoring, textbook
from stream_nb.model.evidence import insert_vector_evidence, select_strongest_evidence
from stream_nb.model.scores import ANSWERED, LOW_CONFIDENCE, NO_EVIDENCE, NOVEL, UNTRAINED
from stream_nb.model.scoring import ModelArrays
from stream_nb.model.steps import NONE, Action
from stream_nb.model.vector_scoring import VectorArrays
from stream_nb.native.arrays import Array, Float64Array, Int32Array, StructArray, StructRow
from stream_nb.native.jit import inline, subroutine, to_signed

#: The columns of `KernelOutput.class_policies`.
COST, MIN_CONFIDENCE, IS_RETIRED = range(3)


class KernelOutput(NamedTuple):
    """The columns of `Scores`, by step, and the settings that decide the predictions."""

    #: At least two for each step, because evidence needs the runner-up.
    classes: Int32Array
    probabilities: Float64Array
    #: `scores.PREDICTION_DTYPE`.
    predictions: StructArray
    #: [step, rank] of EVIDENCE_DTYPE. It has no columns unless evidence was requested.
    evidence: StructArray
    #: Scratch: the predicted class, and the most probable other one.
    compared_classes: Int32Array
    #: Scratch: starts with the active classes that are not retired.
    candidate_classes: Array
    #: [class, COST, MIN_CONFIDENCE or IS_RETIRED].
    class_policies: Float64Array
    has_costs: bool
    has_retired_classes: bool
    max_novelty: float


@inline
def predict_row(
    model: ModelArrays,
    tokens: StructArray,
    active_classes: Array,
    step: StructRow,
    divisor: float,
    vectors: VectorArrays,
    has_vectors: bool,
    output: KernelOutput,
    step_index: int,
) -> None:
    """Score `tokens`, and complete row `step_index` of `output`, which already has the novelty."""
    prediction = output.predictions[step_index]
    has_evidence = scoring.score_row(model, tokens, active_classes, divisor)
    if has_vectors:
        scoring.add_vector_scores(model, vectors, active_classes, divisor)
        has_evidence = True
    if output.has_retired_classes:
        active_classes = output.candidate_classes[: exclude_retired(model, active_classes, output)]
    probabilities = model.classes.probabilities
    top_classes = output.classes[step_index]
    scoring.rank_classes(model.classes, active_classes, top_classes)
    for rank in range(min(len(top_classes), len(active_classes))):
        output.probabilities[step_index, rank] = probabilities[top_classes[rank]]
    if step["class_index"] != NONE:
        prediction["true_class_probability"] = probabilities[step["class_index"]]
    predicted_class = to_signed(top_classes[0])
    if output.has_costs:
        predicted_class = _apply_costs(probabilities, active_classes, predicted_class, output)
    prediction["predicted_class"] = predicted_class
    if len(active_classes) < 2:
        prediction["abstention"] = UNTRAINED  # its confidence stays 0
        return

    prediction["confidence"] = probabilities[predicted_class]
    prediction["temperature_level"] = calibration.get_level(model.scorer.temperature)
    if prediction["novelty"] > output.max_novelty:
        prediction["abstention"] = NOVEL
    elif not has_evidence:
        prediction["abstention"] = NO_EVIDENCE
    else:
        is_low = prediction["confidence"] < output.class_policies[predicted_class, MIN_CONFIDENCE]
        prediction["abstention"] = LOW_CONFIDENCE if is_low else ANSWERED
    # Selecting evidence overwrites the sums, which a training step still needs.
    if output.evidence.shape[1] and has_evidence and step["action"] == Action.PREDICT.value:
        classes = output.compared_classes
        classes[0] = predicted_class
        classes[1] = top_classes[1] if predicted_class == top_classes[0] else top_classes[0]
        select_strongest_evidence(model, tokens, classes, divisor, output.evidence[step_index])
        if has_vectors:
            insert_vector_evidence(vectors, classes, output.evidence[step_index])


@subroutine
def exclude_retired(model: ModelArrays, active_classes: Array, output: KernelOutput) -> int:
    """Fill `output.candidate_classes`, give them all the probability, and return their number."""
    classes = model.classes
    candidate_count = 0
    has_possible_class = False
    for class_index in active_classes:
        classes.probabilities[class_index] = 0
        if not output.class_policies[class_index, IS_RETIRED]:
            output.candidate_classes[candidate_count] = class_index
            candidate_count += 1
            has_possible_class |= classes.scores[class_index] > -np.inf
    candidates = output.candidate_classes[:candidate_count]
    if not has_possible_class:  # only with alpha = 0
        textbook.set_log_priors(classes.example_counts, candidates, classes.scores)
    scoring.compute_softmax(classes, candidates, model.is_textbook)
    return candidate_count


@inline
def _apply_costs(
    probabilities: Float64Array, active_classes: Array, top_class: int, output: KernelOutput
) -> int:
    """Return the class with the largest probability * cost. `top_class` wins a tie."""
    best_class = top_class
    for class_index in active_classes:
        expected_cost = probabilities[class_index] * output.class_policies[class_index, COST]
        if expected_cost > probabilities[best_class] * output.class_policies[best_class, COST]:
            best_class = to_signed(class_index)
    return best_class
