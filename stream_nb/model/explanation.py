"""Names the terms of one row's decomposed scores, and sums them by field."""

import numpy as np

from stream_nb.model.evidence import MIN_TOKEN_SCORE, VECTOR_TOKEN, describe_token
from stream_nb.model.scores import ABSTENTION_REASONS, Evidence, Explanation
from stream_nb.model.state import ModelState
from stream_nb.model.steps import NONE
from stream_nb.native.arrays import Float64Array, Int32Array, StructRow


def build_explanation(
    state: ModelState,
    prediction: StructRow,
    terms: Float64Array,
    hash_slots: Int32Array,
    ranked_classes: list[int],
    class_pair: tuple[str, str] | None,
) -> Explanation:
    """Return the explanation of the row that `kernel.decompose_scores` has just scored."""
    predicted_class = int(prediction["predicted_class"])
    compared_classes = sorted(ranked_classes, key=lambda index: index != predicted_class)[:2]
    if class_pair is not None:
        compared_classes = [state.class_indexes[name] for name in class_pair]

    def map_by_class(values: Float64Array) -> dict[str, float]:
        return {state.class_names[index]: float(values[index]) for index in ranked_classes}

    field_terms: dict[str, Float64Array] = {}
    evidence = []
    locations = state.counts.headers[hash_slots][["group", "name_offset"]].tolist()
    names = [describe_token(state.counts.names, state, *location) for location in locations]
    for field, term in state.vectors.get_terms(terms.shape[1]).items():
        names.append((state.get_field_name(field), VECTOR_TOKEN))
        terms = np.vstack([terms, term])
    for (field, token), term in zip(names, terms[1:], strict=True):
        field_terms[field] = field_terms.get(field, 0) + term
        if len(ranked_classes) > 1:
            first, second = np.maximum(term[compared_classes], MIN_TOKEN_SCORE).tolist()
            evidence.append(Evidence(field, token, first - second))
    return Explanation(
        prior=map_by_class(terms[0]),
        fields={field: map_by_class(term) for field, term in field_terms.items()},
        scores=map_by_class(terms.sum(axis=0)),
        probabilities=map_by_class(state.classes.probabilities),
        evidence=sorted(evidence, key=lambda item: -abs(item.weight)),
        reason=ABSTENTION_REASONS[prediction["abstention"]],
        learned=int(prediction["example_count"]),
        prediction=None if predicted_class == NONE else state.class_names[predicted_class],
        novelty=float(prediction["novelty"]),
    )
