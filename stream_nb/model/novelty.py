"""Novelty: the weighted share of a row's values and words that the model has never counted.

    weight(t) = 1 - unseen rate(group of t), halved for each of a number's two widest buckets
    novelty   = sum of weight(t) over the unseen tokens / sum of weight(t) over all tokens

A group's unseen rate is the share of its learned tokens that were new, so a field of unique ids
has almost no weight. Novelty beyond what those rates predict divides all scores by

    1 + 1.5 * (novelty - expected novelty)^2 * min(sum of weights, 30)

A long text gets the larger divisor, because its familiar words add up to more chance evidence.
"""

import numpy as np

from stream_nb.model.steps import NONE
from stream_nb.native.arrays import StructArray, StructRow
from stream_nb.native.jit import inline
from stream_nb.tokenizer.token_types import TokenType

_TEMPERATURE_SCALE = 1.5
_MAX_TOTAL_WEIGHT = 30.0
#: Keeps the sum of the weights positive.
_MIN_WEIGHT = 0.01
#: An unseen rate is the mean over at most about this many of the latest tokens.
_MAX_AVERAGED_TOKENS = np.float32(20_000)


@inline
def _is_measured(token: StructRow) -> bool:
    """Return whether `token` is a value, a word, or a number's coarse or middle bucket."""
    return bool(token["token_type"] <= TokenType.MIDDLE.value)


@inline
def affects_novelty(token: StructRow) -> bool:
    """Return whether `token` adds novelty if it is unseen. One that is only looked up does not."""
    return bool(_is_measured(token) & token["is_learned"])


@inline
def measure_novelty(unseen_rates: StructArray, tokens: StructArray) -> tuple[float, float]:
    """Return the novelty of `tokens`, which have been looked up, and the divisor of their scores.

    A value is not novel if it is known in another form, such as "55" for 55.
    """
    total_weight = 0.0
    expected_weight = 0.0
    unseen_weight = 0.0
    # The tokens of one value are adjacent.
    value_index = NONE
    value_unseen_weight = 0.0
    has_known_form = False
    for token in tokens:
        if not _is_measured(token):
            continue
        if token["value_index"] != value_index:
            unseen_weight += value_unseen_weight * (not has_known_form)
            value_index = token["value_index"]
            value_unseen_weight = 0.0
            has_known_form = False
        is_unseen = token["table_index"] == NONE
        if token["is_learned"]:
            rate = unseen_rates[token["group"]]["rate"]
            is_bucket = token["token_type"] >= TokenType.COARSE.value
            weight = max(1 - rate, _MIN_WEIGHT) * (1 - is_bucket / 2)
            total_weight += weight
            expected_weight += weight * rate
            value_unseen_weight += weight * is_unseen
        else:
            has_known_form |= not is_unseen
    unseen_weight += value_unseen_weight * (not has_known_form)
    if not unseen_weight:
        return 0.0, 1.0
    excess = max(unseen_weight - expected_weight, 0.0) / total_weight
    divisor = 1 + _TEMPERATURE_SCALE * excess * excess * min(total_weight, _MAX_TOTAL_WEIGHT)
    return min(unseen_weight / total_weight, 1.0), divisor


@inline
def update_unseen_rates(unseen_rates: StructArray, tokens: StructArray) -> None:
    """Add a training example to the rates. Its `tokens` are looked up, and not yet counted."""
    for token in tokens:
        if affects_novelty(token):
            group = unseen_rates[token["group"]]
            token_count = min(group["token_count"] + np.float32(1), _MAX_AVERAGED_TOKENS)
            # The mean starts with one known token, so that a first example leaves some weight.
            step = np.float32(1) / (token_count + np.float32(1))
            rate = group["rate"] + (np.float32(token["table_index"] == NONE) - group["rate"]) * step
            group["token_count"] = token_count
            group["rate"] = max(rate, np.float32(1e-9))  # subnormal floats are slow
