"""A vector field as one more likelihood: a Gaussian for each class, with one shared variance.

For a vector x, where m is the mean of all learned vectors, and n(c) the number in class c:

    offset(c)    = (sum(c) - n(c) * m) / (n(c) + 1)
    log ratio(c) = ((x - m) . offset(c) - |offset(c)|^2 / 2) / variance

That is log N(x; m + offset(c)) / N(x; m), so it is 0 for a class without vectors. The textbook
scorer adds it as it is. The adaptive scorer learns how to combine it with its own scores:

    score(c) = token weight * token score(c) + sum over fields of weight * scale * log ratio(c)

The token scores train as if there were no vectors.
"""

from typing import NamedTuple

import numpy as np

from stream_nb.native.arrays import Array, Float64Array, Int64Array
from stream_nb.native.columns import Spans
from stream_nb.native.jit import inline, subroutine, to_signed

#: The columns of a class's sums: its vectors' number, lengths and squared norms, then components.
COUNT, LENGTHS, SQUARES, FIRST_COMPONENT = range(4)

INITIAL_WEIGHT = 0.7
_MIN_TOKEN_WEIGHT = 0.1
_LEARNING_RATE = 0.1
#: An embedding's components are correlated, so scale = min(1, this / their number).
_INDEPENDENT_DIMENSIONS = 10.0
#: The variance within the classes is shrunk toward the total variance by this many examples.
_PRIOR_EXAMPLES = 4.0
#: The variance that rounding adds to each component.
_MIN_VARIANCE = 1 / 12


class VectorArrays(NamedTuple):
    """The vector fields' state, and the input. Without such fields, `sums` is empty."""

    #: [field, class, column].
    sums: Int64Array
    #: [field, class]: the sums have changed since the last commit.
    is_dirty: Array
    #: [field, 2]: the weight and its accumulated squared gradients. The last row is the tokens'.
    weights: Float64Array
    #: `RowVectors.components`.
    components: Spans
    #: Scratch for the current row, by field: its scale, which is 0 if it gives no evidence.
    scales: Float64Array
    #: Scratch for the current row, [field, class]. A term is the field's part of the score.
    log_ratios: Float64Array
    terms: Float64Array
    #: Scratch, by component and by class.
    mean: Float64Array
    centered: Float64Array
    errors: Float64Array


@inline
def _locate_vector(vectors: VectorArrays, row: int, field: int) -> tuple[int, int]:
    _, starts, ends = vectors.components
    index = row * len(vectors.sums) + field
    return starts[index], ends[index]


@subroutine
def add_example(vectors: VectorArrays, row: int, class_index: int, change: int) -> None:
    """Add the vectors of `row` to the class's sums if `change` is 1, or subtract them if -1."""
    for field in range(len(vectors.sums)):
        start, end = _locate_vector(vectors, row, field)
        vector = vectors.components[0][start:end]
        if not len(vector):
            continue
        vectors.is_dirty[field, class_index] = True
        sums = vectors.sums[field, class_index]
        sums[COUNT] += change
        sums[LENGTHS] += change * len(vector)
        for index in range(len(vector)):
            component = to_signed(np.int8(vector[index]))
            sums[SQUARES] += change * component * component
            sums[FIRST_COMPONENT + index] += change * component
        if sums[COUNT] <= 0:  # an evicted example is embedded again, perhaps on another CPU
            for column in range(len(sums)):
                sums[column] = 0


@subroutine
def measure_vectors(vectors: VectorArrays, row: int, active_classes: Array) -> bool:
    """Set `scales` and `log_ratios` for `row`, and return whether any field gives evidence."""
    has_evidence = False
    for field in range(len(vectors.sums)):
        start, end = _locate_vector(vectors, row, field)
        vector = vectors.components[0][start:end]
        example_count = 0
        for class_index in active_classes:
            example_count += vectors.sums[field, class_index, COUNT]
            vectors.log_ratios[field, class_index] = 0
        vectors.scales[field] = 0
        if len(vector) and example_count > 1:
            _compute_log_ratios(vectors, field, vector, active_classes, example_count)
            vectors.scales[field] = min(1.0, _INDEPENDENT_DIMENSIONS / len(vector))
            has_evidence = True
    return has_evidence


@inline
def _compute_log_ratios(
    vectors: VectorArrays, field: int, vector: Array, active_classes: Array, example_count: int
) -> None:
    sums = vectors.sums[field]
    mean = vectors.mean
    centered = vectors.centered
    length = len(vector)
    # The sums of squared deviations: from the mean, and then from the classes' means.
    total_squares = 0.0
    for index in range(length):
        mean[index] = 0
    for class_index in active_classes:
        total_squares += sums[class_index, SQUARES]
        for index in range(length):
            mean[index] += sums[class_index, FIRST_COMPONENT + index]
    for index in range(length):
        mean[index] /= example_count
        centered[index] = np.int8(vector[index]) - mean[index]
        total_squares -= example_count * mean[index] * mean[index]
    within_squares = total_squares
    degrees_of_freedom = example_count
    for class_index in active_classes:
        count = sums[class_index, COUNT]
        if count <= 0:
            continue
        product = 0.0
        squares = 0.0
        for index in range(length):
            deviation = sums[class_index, FIRST_COMPONENT + index] - count * mean[index]
            product += deviation * centered[index]
            squares += deviation * deviation
        within_squares -= squares / count
        degrees_of_freedom -= 1
        vectors.log_ratios[field, class_index] = (product - squares / (2 * count + 2)) / (count + 1)
    prior_squares = _PRIOR_EXAMPLES * total_squares / example_count
    variance = (within_squares + prior_squares) / (degrees_of_freedom + _PRIOR_EXAMPLES) / length
    for class_index in active_classes:
        vectors.log_ratios[field, class_index] /= max(variance, _MIN_VARIANCE)


@inline
def get_token_weight(vectors: VectorArrays) -> float:
    return float(vectors.weights[-1, 0])


@subroutine
def add_terms(
    vectors: VectorArrays,
    active_classes: Array,
    factor: float,
    is_textbook: bool,
    scores: Float64Array,
) -> None:
    """Set `terms`, and add them to `scores`. `factor` applies only to the adaptive scorer."""
    for field in range(len(vectors.sums)):
        weight = 1.0 if is_textbook else factor * vectors.weights[field, 0] * vectors.scales[field]
        for class_index in active_classes:
            vectors.terms[field, class_index] = weight * vectors.log_ratios[field, class_index]
            scores[class_index] += vectors.terms[field, class_index]


@subroutine
def train_vector_weights(
    vectors: VectorArrays, active_classes: Array, token_scores: Float64Array, true_class: int
) -> None:
    """Take one AdaGrad step on the log loss of the combined scores of the current row."""
    errors = vectors.errors  # first the scores, then their exponentials
    for class_index in active_classes:
        errors[class_index] = get_token_weight(vectors) * token_scores[class_index]
    add_terms(vectors, active_classes, 1.0, False, errors)
    max_score = -np.inf
    for class_index in active_classes:
        max_score = max(max_score, errors[class_index])
    total = 0.0
    for class_index in active_classes:
        errors[class_index] = np.exp(errors[class_index] - max_score)
        total += errors[class_index]
    for class_index in active_classes:
        errors[class_index] = (class_index == true_class) - errors[class_index] / total
    for field in range(len(vectors.sums)):
        gradient = _sum_products(errors, vectors.log_ratios[field], active_classes)
        _apply_adagrad(vectors.weights[field], gradient * vectors.scales[field])
    _apply_adagrad(vectors.weights[-1], _sum_products(errors, token_scores, active_classes))
    vectors.weights[-1, 0] = max(get_token_weight(vectors), _MIN_TOKEN_WEIGHT)


@inline
def _sum_products(first: Float64Array, second: Float64Array, indexes: Array) -> float:
    total = 0.0
    for index in indexes:
        total += first[index] * second[index]
    return total


@inline
def _apply_adagrad(parameters: Float64Array, gradient: float) -> None:
    parameters[1] += gradient * gradient
    parameters[0] += _LEARNING_RATE * gradient / np.sqrt(1 + parameters[1])
