"""Class mixing: a class takes part of its long-term score from the class it is most confused with.

When class A is renamed to B, the counts favor A until B's examples outnumber them. One learned
weight for B corrects that at once:

    long_term(B) = (1 - mixing_weight(B)) * own(B) + mixing_weight(B) * own(source_class(B))

where 0 <= mixing_weight <= 1, and `own` is the sum of the components `all` and `share`.
`parameters` below is one class's row of `weights.CLASS_WEIGHTS_DTYPE`.
"""

import numpy as np

from stream_nb.model.counts import ALL_EXAMPLES
from stream_nb.native import simd
from stream_nb.native.arrays import Array, Int64Array, StructRow
from stream_nb.native.jit import inline
from stream_nb.native.simd import Vector

_LEARNING_RATE = 0.03
_SQUARED_GRADIENT_DECAY = 0.99
#: Added to each squared gradient, so that the decay never produces slow, subnormal floats.
_EPSILON = 1e-9

_MAX_VOTES = 8
#: From this mixing weight up, votes for other classes do not replace the source class.
_MIN_PINNED_WEIGHT = 0.1


@inline
def _mask_long_term(components: Vector) -> Vector:
    """Keep the components `all` and `share`. The other two adapt to a change without mixing."""
    return components * simd.from_scalars(1, 1, 0, 0)


@inline
def compute_source_margin(parameters: StructRow, sums: Array, class_index: int) -> np.float32:
    """Return own(source class) - own(`class_index`). The class must have a source class."""
    margin = simd.load(sums, parameters["source_position"] - 1) - simd.load(sums, class_index)
    return np.float32(simd.sum_elements(_mask_long_term(margin)))


@inline
def reset_if_source_empty(parameters: StructRow, example_counts: Int64Array) -> None:
    """Stop mixing if the source class has no examples, and therefore no score."""
    source_position = parameters["source_position"]
    if source_position and not example_counts[source_position - 1, ALL_EXAMPLES]:
        parameters["source_position"] = 0
        parameters["votes"] = 0
        parameters["mixing_weight"] = 0


@inline
def train_mixing_weight(
    parameters: StructRow, sums: Array, class_index: int, error: np.float32, errors: Array
) -> None:
    """Backpropagate the mixed share of `error` to the source's `errors`, and update the weight.

    gradient = error * source margin
    squares  = decay * squares + gradient^2 + epsilon
    weight   = clip(weight + learning rate * gradient / sqrt(1 + squares), 0, 1)
    """
    if not parameters["source_position"]:
        return
    weight = parameters["mixing_weight"]
    if weight:
        source_class = parameters["source_position"] - 1
        source_error = _mask_long_term(simd.from_scalars(error, error, error, error) * weight)
        simd.store(errors, class_index, simd.load(errors, class_index) - source_error)
        simd.store(errors, source_class, simd.load(errors, source_class) + source_error)
    gradient = error * compute_source_margin(parameters, sums, class_index)
    decayed_squares = np.float32(_SQUARED_GRADIENT_DECAY) * parameters["mixing_squared_gradients"]
    squares = decayed_squares + gradient * gradient + np.float32(_EPSILON)
    parameters["mixing_squared_gradients"] = squares
    step = np.float32(_LEARNING_RATE) * gradient / np.sqrt(np.float32(1) + squares)
    parameters["mixing_weight"] = min(np.float32(1), max(np.float32(0), weight + step))


@inline
def vote_for_source(parameters: StructRow, predicted_class: int) -> None:
    """Record that the class was misclassified as `predicted_class`.

    This is the Boyer-Moore majority vote, so the most frequent confusion remains the source.
    """
    if parameters["source_position"] == predicted_class + 1:
        parameters["votes"] = min(parameters["votes"] + 1, _MAX_VOTES)
    elif parameters["mixing_weight"] < _MIN_PINNED_WEIGHT and parameters["votes"]:
        parameters["votes"] -= 1
    elif parameters["mixing_weight"] < _MIN_PINNED_WEIGHT:
        parameters["source_position"] = predicted_class + 1
        parameters["mixing_weight"] = 0
