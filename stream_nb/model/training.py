"""One AdaGrad step on the adaptive scorer's weights, and the choice of the negative class.

`is_immediate` is false for a late label. It then trains without the component `recent`, because
the window holds examples that came after the label's event, which no prediction can see.
"""

import numpy as np

from stream_nb.model import class_mixing, dense_scoring
from stream_nb.model.adaptive import (
    GAIN_GROUP_INDEX,
    PRIOR_GROUP_INDEX,
    AdaptiveScorer,
    compute_token_gradient,
    get_frequency_bin,
    index_known_tokens,
    load_weights,
    make_zero_vector,
)
from stream_nb.model.counts import CountTable
from stream_nb.model.steps import NONE
from stream_nb.model.weights import ALL, RECENT
from stream_nb.native import simd
from stream_nb.native.arrays import Array, Float64Array, StructArray
from stream_nb.native.jit import inline, subroutine, to_signed
from stream_nb.native.simd import Vector

#: An example is a mistake unless its class led every other by this much probability.
_MARGIN = 0.4

_GROUP_LEARNING_RATE = 0.07
_BIN_LEARNING_RATE = 0.08
_GAIN_LEARNING_RATE = 0.1
_BIAS_LEARNING_RATE = 0.05
#: For gains and biases, so that they follow drift. A group's step size only ever decreases.
_SQUARED_GRADIENT_DECAY = 0.997
#: With late labels, a short burst is over before it is learned, so the steps are smaller.
_LATE_SQUARED_GRADIENT_DECAY = 0.999
#: Added to each squared gradient, so that the decay never produces slow, subnormal floats.
_EPSILON = 1e-9
#: A late label cannot validate the component `recent`, so each one decays its gain, to a minimum.
_RECENT_GAIN_DECAY = 0.998
_MIN_RECENT_GAIN = 0.05


@inline
def make_component_mask(is_immediate: bool) -> Vector:
    """Return 1 for each component that takes part in training, and 0 for the other."""
    return simd.from_scalars(1, 1, is_immediate, 1)


@subroutine
def train_weights(
    scorer: AdaptiveScorer,
    counts: CountTable,
    tokens: StructArray,
    active_classes: Array,
    class_count: int,
    errors: Float64Array,
    is_immediate: bool,
) -> None:
    """Take one gradient step on the log loss.

    `errors` is the one-hot true class minus the probabilities, by class. `scorer.sums` must still
    be the sums from which those probabilities were computed. `class_count` includes the
    classes without examples.
    """
    for class_index in active_classes:
        simd.store(scorer.errors, class_index, simd.from_scalars(1, 1, 1, 1) * errors[class_index])
    for class_index in active_classes:
        error = np.float32(errors[class_index])
        class_mixing.train_mixing_weight(
            scorer.class_weights[class_index], scorer.sums, class_index, error, scorer.errors
        )
    dense_scoring.copy_errors(scorer.dense_planes, scorer.errors, class_count)
    decay = _SQUARED_GRADIENT_DECAY if is_immediate else _LATE_SQUARED_GRADIENT_DECAY
    gain_gradient = _train_biases(scorer, active_classes, decay)
    mask = make_component_mask(is_immediate)
    known_tokens = tokens[: index_known_tokens(tokens)]
    for known in known_tokens:
        token = tokens[known["known_index"]]
        gradient = compute_token_gradient(scorer, counts, token, len(active_classes), class_count)
        frequency_bin = get_frequency_bin(token, counts.headers[np.uint32(token["table_index"])])
        bin_weights = simd.load(scorer.bin_weights, 2 * frequency_bin)
        _accumulate(scorer.gradients, token["group"], gradient * bin_weights)
        group_weights = load_weights(scorer, token["group"])
        _accumulate(scorer.bin_gradients, frequency_bin, gradient * group_weights)
    gain_gradient = gain_gradient + _train_group(scorer, PRIOR_GROUP_INDEX, mask)
    for known in known_tokens:
        token = tokens[known["known_index"]]
        gain_gradient = gain_gradient + _train_group(scorer, token["group"], mask)
        frequency_bin = get_frequency_bin(token, counts.headers[np.uint32(token["table_index"])])
        gradient = _take_gradient(scorer.bin_gradients, frequency_bin, mask)
        _train_factor(scorer, scorer.bin_weights, frequency_bin, gradient, _BIN_LEARNING_RATE)
    weights = scorer.group_weights
    _apply_adagrad(weights, GAIN_GROUP_INDEX, gain_gradient, _GAIN_LEARNING_RATE, decay)
    recent_gain = scorer.group_weights[GAIN_GROUP_INDEX, 0, RECENT]
    if not is_immediate and abs(recent_gain) > _MIN_RECENT_GAIN:
        scorer.group_weights[GAIN_GROUP_INDEX, 0, RECENT] *= np.float32(_RECENT_GAIN_DECAY)


@inline
def _train_biases(scorer: AdaptiveScorer, active_classes: Array, decay: float) -> Vector:
    """Update the biases, set the priors' gradient, and return the biases' part of the gains'.

    gradient of a bias     = error * gain(all)
    gradient of the priors = sum over classes of error * log(prior)
    gradient of gain(all)  = sum over classes of error * bias
    """
    prior_gradient = make_zero_vector()
    gain_gradient = make_zero_vector()
    for class_index in active_classes:
        error = scorer.errors[class_index, ALL]
        parameters = scorer.class_weights[class_index]
        log_priors = simd.load(scorer.log_priors, class_index)
        prior_gradient = prior_gradient + log_priors * simd.load(scorer.errors, class_index)
        gain_gradient = gain_gradient + simd.from_scalars(error * parameters["bias"], 0, 0, 0)
        gradient = error * scorer.group_weights[GAIN_GROUP_INDEX, 0, ALL]
        decayed_squares = np.float32(decay) * parameters["bias_squared_gradients"]
        squares = decayed_squares + gradient * gradient + np.float32(_EPSILON)
        parameters["bias_squared_gradients"] = squares
        step = np.float32(_BIAS_LEARNING_RATE) * gradient / np.sqrt(np.float32(1) + squares)
        parameters["bias"] += step
    simd.store(scorer.gradients, PRIOR_GROUP_INDEX, prior_gradient)
    return gain_gradient


@inline
def _accumulate(gradients: Array, index: int, gradient: Vector) -> None:
    simd.store(gradients, index, simd.load(gradients, index) + gradient)


@inline
def _take_gradient(gradients: Array, index: int, mask: Vector) -> Vector:
    """Return and reset an accumulated gradient, so that a second call for `index` returns 0."""
    gradient = simd.load(gradients, index) * mask
    simd.store(gradients, index, make_zero_vector())
    return gradient


@inline
def _train_group(scorer: AdaptiveScorer, group: int, mask: Vector) -> Vector:
    """Apply `group`'s accumulated gradient g, and return its part of the gains': g * weight."""
    gradient = _take_gradient(scorer.gradients, group, mask)
    gain_gradient = gradient * load_weights(scorer, group)
    _train_factor(scorer, scorer.group_weights, group, gradient, _GROUP_LEARNING_RATE)
    return gain_gradient


@inline
def _train_factor(
    scorer: AdaptiveScorer, weights: Array, index: int, gradient: Vector, learning_rate: float
) -> None:
    """Train weights that the score multiplies by the gains. `gradient` is without that factor."""
    if simd.sum_elements(gradient * gradient) > _EPSILON**2:
        weight_gradient = gradient * load_weights(scorer, GAIN_GROUP_INDEX)
        _apply_adagrad(weights, index, weight_gradient, learning_rate, 1.0)


@inline
def _apply_adagrad(
    weights: Array, index: int, gradient: Vector, learning_rate: float, decay: float
) -> None:
    """Take one AdaGrad step on row `index` of the [row, 2, component] array `weights`.

    squares  = decay * squares + gradient^2 + epsilon
    weights += learning_rate * gradient / sqrt(1 + squares)
    """
    squares = simd.load(weights, 2 * index + 1) * decay + gradient * gradient + _EPSILON
    step = gradient * learning_rate / simd.sqrt(squares + 1)
    simd.store(weights, 2 * index, simd.load(weights, 2 * index) + step)
    simd.store(weights, 2 * index + 1, squares)


@inline
def find_negative_class(true_class: int, active_classes: Array, probabilities: Float64Array) -> int:
    """Return the most probable other class, or NONE if `true_class` leads it by `_MARGIN`."""
    negative_class = NONE
    max_probability = probabilities[true_class] - _MARGIN
    for class_index in active_classes:
        if class_index != true_class and probabilities[class_index] > max_probability:
            negative_class = to_signed(class_index)
            max_probability = probabilities[class_index]
    return negative_class
