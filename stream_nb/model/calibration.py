"""A temperature that calibrates the adaptive scorer on the predictions that were served.

The weights train on a second scoring when a label arrives. By then the model knows the labels of
the event's neighbors, so on a drifting stream it serves with more confidence than it has earned.
A temperature T >= 1 corrects that. It divides the components `all` and `share` by T, and `recent`
and `mistakes`, which go stale first, by T^2. It never affects the counts or the weights.

`temperature` below is the scorer's array of log(T) and of its accumulated squared gradients.
"""

import numpy as np

from stream_nb.native import simd
from stream_nb.native.arrays import Array
from stream_nb.native.jit import inline, subroutine
from stream_nb.native.simd import Vector

_LOG_TEMPERATURE, _SQUARED_GRADIENTS = range(2)

_MAX_LOG_TEMPERATURE = 3.0
#: A served prediction keeps its log(T) as an integer level, in units of 1 / _LEVELS_PER_UNIT.
_LEVELS_PER_UNIT = 32
_LEARNING_RATE = 0.01
_SQUARED_GRADIENT_DECAY = 0.99
#: The precision of a stored confidence. One from the current batch is rounded to it as well.
_CONFIDENCE_STEPS = 10_000
#: With three or more classes, about e of them compete with the predicted one.
_LOG_COMPETITOR_COUNT = 1.0


@inline
def is_active(temperature: Array) -> bool:
    """Return whether T > 1. Only late labels raise it from 1, and any label can lower it."""
    return bool(temperature[_LOG_TEMPERATURE] > 0)


@inline
def get_level(temperature: Array) -> int:
    """Return log(T) as the integer that is kept with a served prediction."""
    return int(temperature[_LOG_TEMPERATURE] * _LEVELS_PER_UNIT + 0.5)


@inline
def compute_score_scales(temperature: Array, divisor: float) -> Vector:
    """Return the factor of each component in a served score. `divisor` applies to all of them."""
    long_term = np.exp(-temperature[_LOG_TEMPERATURE]) if is_active(temperature) else np.float32(1)
    short_term = long_term * long_term
    return simd.from_scalars(long_term, long_term, short_term, short_term) / divisor


@subroutine
def train_temperature(
    temperature: Array, confidence: float, level: int, is_correct: bool, class_count: int
) -> None:
    """Take one AdaGrad step on a prediction that was served at `level`.

    The confidence is first converted to the current T. Otherwise all the predictions that await
    their labels would keep pushing T, long after it has been corrected.

    margin   = (log odds(confidence) + log(competitors)) * served T / T
    gradient = (is_correct - sigmoid(margin - log(competitors))) * signed root(margin)

    The square root keeps the most confident predictions from outweighing the others.
    """
    steps = min(max(np.rint(confidence * _CONFIDENCE_STEPS), 1), _CONFIDENCE_STEPS - 1)
    log_odds = np.log(steps / (_CONFIDENCE_STEPS - steps))
    offset = _LOG_COMPETITOR_COUNT * (class_count > 2)
    if class_count > 2 and log_odds + offset <= 0:
        return  # more classes compete than assumed, so the margin's size is unknown
    log_temperature = temperature[_LOG_TEMPERATURE]
    margin = (log_odds + offset) * np.exp(level / _LEVELS_PER_UNIT - log_temperature)
    error = is_correct - 1 / (1 + np.exp(offset - margin))
    gradient = error * np.sign(margin) * np.sqrt(abs(margin))
    squares = _SQUARED_GRADIENT_DECAY * temperature[_SQUARED_GRADIENTS] + gradient * gradient + 1e-9
    log_temperature -= _LEARNING_RATE * gradient / np.sqrt(1 + squares)
    temperature[_LOG_TEMPERATURE] = min(max(log_temperature, 0.0), _MAX_LOG_TEMPERATURE)
    temperature[_SQUARED_GRADIENTS] = squares
