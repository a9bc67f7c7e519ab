"""The default scorer: four evidence components, each with a learned weight per feature group.

For a token t and a class c, where k(t) is the number of the token's nonzero count entries:

    all       log(1 + count(t, c) / (smoothing * prior(c)))         / k(t)^(1/4)
    share     3 * count(t, c) / (count(t) + 8)
    recent    log(1 + recent count(t, c) / (2 * recent prior(c)))   / k(t)^(1/4)
    mistakes  sign(mistakes(t, c)) * log(1 + |mistakes(t, c)|)      / k(t)^(1/2)

    smoothing = 3 * sqrt(classes), and a twelfth of that for a combination of fields
    prior(c)  = (examples(c) + 1) / (examples + classes)
    weight(t) = weight(group of t) * weight(frequency bin of t)
    score(c)  = sum over components of scale * gain * sum over tokens of weight(t) * evidence(t, c)

The logarithms of the two priors are evidence too, and a class's bias is added to the component
`all`. A class may also mix in another's score: see class_mixing.py. The scales come from
calibration.py and novelty.py, and training.py learns the rest.

The four components are the elements of one SIMD vector.
"""

from typing import NamedTuple

import numpy as np

from stream_nb.model import class_mixing, dense_rows, dense_scoring
from stream_nb.model.counts import ALL_EXAMPLES, RECENT_EXAMPLES, CountTable
from stream_nb.model.steps import NONE
from stream_nb.model.weights import ALL
from stream_nb.native import simd
from stream_nb.native.arrays import Array, Float64Array, Int64Array, StructArray, StructRow
from stream_nb.native.jit import inline, to_signed
from stream_nb.native.simd import Vector
from stream_nb.tokenizer.token_types import TokenType

INITIAL_GROUP_WEIGHTS = (0.3, 0.1, 0.0, 0.1)
INITIAL_PRIOR_WEIGHTS = (0.5, 0.0, 0.0, 0.0)
INITIAL_GAINS = (1.0, 1.0, 1.0, 1.0)
#: The priors' weights and the gains are stored in two feature groups that no token has.
PRIOR_GROUP_INDEX, GAIN_GROUP_INDEX = range(2)

#: Times the square root of the number of classes.
_ALL_SMOOTHING = 3.0
#: The weights of a model with tokenizer version 1 were trained with this constant instead.
_ALL_SMOOTHING_VERSION_1 = 12.0
_COMBINATION_SMOOTHING_DIVISOR = 12.0
_RECENT_SMOOTHING = 2.0
_SHARE_SCALE = 3.0
_SHARE_SMOOTHING = 8.0

_TOTAL_COUNT_BINS = 7
_ENTRY_COUNT_BINS = 8
FREQUENCY_BIN_COUNT = _ENTRY_COUNT_BINS * 2 * _TOTAL_COUNT_BINS

_LOG_2 = np.log(2.0)

#: One, two or four count entries that are processed as one vector: their indexes and classes.
type EntryChunk = tuple[tuple[int, ...], tuple[int, ...]]


class AdaptiveScorer(NamedTuple):
    """The learned parameters and the scratch arrays of the adaptive scorer."""

    #: [group, 2, component]: the weights, then their accumulated squared gradients.
    group_weights: Array
    #: The same by frequency bin: see `get_frequency_bin`.
    bin_weights: Array
    #: CLASS_WEIGHTS_DTYPE by class.
    class_weights: StructArray
    #: [class, component], set by `update_priors`: log(prior), and 1 / (smoothing * prior).
    log_priors: Array
    count_scales: Array
    #: [class, component]: the current step's weighted evidence, and the error of each sum.
    sums: Array
    errors: Array
    #: [group, component] and [bin, component]; all zero between training steps.
    gradients: Array
    bin_gradients: Array
    #: [k, component], from `build_rarity_factors`.
    rarity_factors: Array
    #: Scratch of dense_scoring.py.
    dense_planes: Array
    #: UNSEEN_RATE_DTYPE by group, for novelty.py.
    unseen_rates: StructArray
    #: The two parameters of calibration.py.
    temperature: Array


@inline
def _get_single_chunk(entries: StructArray, index: int) -> EntryChunk:
    return (index,), (to_signed(entries[np.uint64(index)]["class_index"]),)


@inline
def _get_double_chunk(entries: StructArray, start: int) -> EntryChunk:
    first = _get_single_chunk(entries, start)
    second = _get_single_chunk(entries, start + 1)
    return first[0] + second[0], first[1] + second[1]


@inline
def _get_quad_chunk(entries: StructArray, start: int) -> EntryChunk:
    first = _get_double_chunk(entries, start)
    second = _get_double_chunk(entries, start + 2)
    return first[0] + second[0], first[1] + second[1]


@inline
def _split_block(header: StructRow) -> tuple[range, range]:
    """Return the start of each four entries of the token, and the remaining entries' indexes."""
    start = to_signed(header["block_start"])
    size = to_signed(header["block_size"])
    remainder_start = start + (size & ~3)
    return range(start, remainder_start, 4), range(remainder_start, start + size)


@inline
def _compute_entry_factor(
    entries: StructArray, chunk: EntryChunk, count_scales: Array, all_scale: np.float32
) -> Vector:
    """Return the factor of the evidence that depends on the class.

    For each input x of an entry, that is sign(x) * log2(1 + |x| * scale). For the component
    `share`, whose scale is 0, it is x.
    """
    entry_indexes, class_indexes = chunk
    inputs = simd.load_struct_rows(entries, entry_indexes)
    scales = simd.load(count_scales, class_indexes) * simd.from_scalars(all_scale, 1, 1, 1)
    scaled = simd.multiply_by_sign(inputs, inputs) * scales
    logarithms = simd.multiply_by_sign(simd.log2(scaled + 1), inputs)
    return logarithms + inputs * simd.from_scalars(0, 1, 0, 0)


def build_rarity_factors(class_capacity: int) -> Array:
    """Return (ln 2 / k^(1/4), 3, ln 2 / k^(1/4), ln 2 / k^(1/2)) for k up to `class_capacity`.

    A token that occurs with many classes has a large k, and is less informative.
    """
    entry_counts = np.maximum(np.arange(class_capacity + 1), 1)[:, None]
    numerators = np.array([_LOG_2, _SHARE_SCALE, _LOG_2, _LOG_2])
    factors: Array = numerators / entry_counts ** np.array([1 / 4, 0, 1 / 4, 1 / 2])
    return factors.astype(np.float32)


@inline
def _compute_token_factor(scorer: AdaptiveScorer, header: StructRow) -> Vector:
    """Return the factor of the evidence that does not depend on the class."""
    smoothed_total = np.float32(header["total_count"]) + np.float32(_SHARE_SMOOTHING)
    share_factor = simd.from_scalars(1, np.float32(1) / smoothed_total, 1, 1)
    return simd.load(scorer.rarity_factors, header["nonzero_count"]) * share_factor


@inline
def _get_binary_exponent(value: int) -> int:
    return to_signed(np.float32(value).view(np.int32) >> 23) - 127


@inline
def get_frequency_bin(token: StructRow, header: StructRow) -> int:
    """Return a known token's bin: by log2(k), by whether it is a combination, by log4(count).

    The bins' weights learn how far a rare token, or one with many classes, can be trusted.
    """
    entry_bin = _get_binary_exponent(2 * to_signed(header["nonzero_count"]) - 1)
    total_bin = _get_binary_exponent(header["total_count"] + 1) >> 1
    is_combination = token["token_type"] >= TokenType.WORD_PAIR.value
    row = 2 * min(entry_bin, _ENTRY_COUNT_BINS - 1) + int(is_combination)
    return row * _TOTAL_COUNT_BINS + min(total_bin, _TOTAL_COUNT_BINS - 1)


@inline
def _get_all_scale(token: StructRow) -> np.float32:
    """Return the factor by which `token` has less smoothing in the component `all`."""
    is_combination = token["token_type"] >= TokenType.FIELD_PAIR.value
    return np.float32(_COMBINATION_SMOOTHING_DIVISOR if is_combination else 1)


@inline
def make_zero_vector() -> Vector:
    return simd.from_scalars(0, 0, 0, 0)


@inline
def load_weights(scorer: AdaptiveScorer, group: int) -> Vector:
    return simd.load(scorer.group_weights, 2 * group)


@inline
def _compute_effective_weights(scorer: AdaptiveScorer, group: int) -> Vector:
    """Return weight(`group`) * gain for each component."""
    return load_weights(scorer, group) * load_weights(scorer, GAIN_GROUP_INDEX)


@inline
def _load_example_counts(example_counts: Int64Array, class_index: int) -> Vector:
    all_count = example_counts[class_index, ALL_EXAMPLES]
    return simd.from_scalars(all_count, 0, example_counts[class_index, RECENT_EXAMPLES], 0)


@inline
def update_priors(
    scorer: AdaptiveScorer, example_counts: Int64Array, active_classes: Array, version: int
) -> None:
    """Recompute `log_priors` and `count_scales`. The priors of `share` and `mistakes` are 1."""
    total = simd.from_scalars(len(active_classes), 1, len(active_classes), 1)
    for class_index in active_classes:
        total = total + _load_example_counts(example_counts, class_index)
        class_mixing.reset_if_source_empty(scorer.class_weights[class_index], example_counts)
    smoothing = _ALL_SMOOTHING * np.sqrt(len(active_classes))
    if version < 2:
        smoothing = _ALL_SMOOTHING_VERSION_1
    inverse_smoothing = simd.from_scalars(1 / smoothing, 0, 1 / _RECENT_SMOOTHING, 1)
    for class_index in active_classes:
        priors = (_load_example_counts(example_counts, class_index) + 1) / total
        simd.store(scorer.log_priors, class_index, simd.log2(priors) * _LOG_2)
        simd.store(scorer.count_scales, class_index, inverse_smoothing / priors)
    dense_scoring.copy_count_scales(scorer.dense_planes, scorer.count_scales, active_classes)


@inline
def initialize_sums(scorer: AdaptiveScorer, active_classes: Array) -> None:
    """Set each class's sums to effective weight * log(prior) + gain(all) * bias."""
    prior_weights = _compute_effective_weights(scorer, PRIOR_GROUP_INDEX)
    bias_gain = simd.from_scalars(scorer.group_weights[GAIN_GROUP_INDEX, 0, ALL], 0, 0, 0)
    for class_index in active_classes:
        prior = prior_weights * simd.load(scorer.log_priors, class_index)
        bias = scorer.class_weights[class_index]["bias"]
        simd.store(scorer.sums, class_index, prior + bias_gain * bias)


@inline
def clear_sums(scorer: AdaptiveScorer, class_indexes: Array) -> None:
    """Zero the sums of `class_indexes` and of their source classes."""
    for class_index in class_indexes:
        simd.store(scorer.sums, class_index, make_zero_vector())
        source_position = scorer.class_weights[class_index]["source_position"]
        if source_position:
            simd.store(scorer.sums, source_position - 1, make_zero_vector())


@inline
def _compute_token_weights(scorer: AdaptiveScorer, token: StructRow, header: StructRow) -> Vector:
    bin_weights = simd.load(scorer.bin_weights, 2 * get_frequency_bin(token, header))
    weights = _compute_effective_weights(scorer, token["group"]) * bin_weights
    return weights * _compute_token_factor(scorer, header)


@inline
def index_known_tokens(tokens: StructArray) -> int:
    """Fill `known_index`, and return the number of known tokens.

    A loop over those needs no branch on whether a token is known, which the CPU would mispredict.
    """
    known_count = np.uint64(0)
    for index, token in enumerate(tokens):
        tokens[known_count]["known_index"] = index
        known_count += np.uint64(token["table_index"] != NONE)
    return to_signed(known_count)


@inline
def add_row_evidence(
    scorer: AdaptiveScorer,
    counts: CountTable,
    tokens: StructArray,
    active_count: int,
    class_count: int,
) -> bool:
    """Add the evidence of the known `tokens` to the sums, and return whether there are any."""
    min_dense_entries = dense_rows.get_min_dense_entries(active_count)
    known_count = index_known_tokens(tokens)
    has_dense_tokens = False
    for known in tokens[:known_count]:
        token = tokens[known["known_index"]]
        header = counts.headers[np.uint32(token["table_index"])]
        if header["nonzero_count"] < min_dense_entries:
            add_token_evidence(scorer, counts.entries, token, header)
        else:
            has_dense_tokens = True
            dense_scoring.add_evidence(
                scorer.dense_planes,
                counts.dense_values,
                _get_dense_row_offset(counts, header),
                class_count,
                _get_all_scale(token),
                _compute_token_weights(scorer, token, header),
            )
    if has_dense_tokens:
        dense_scoring.flush_sums(scorer.dense_planes, scorer.sums, class_count)
    return known_count > 0


@inline
def _get_dense_row_offset(counts: CountTable, header: StructRow) -> int:
    return dense_rows.get_row_offset(counts.dense_keys, counts.dense_values, counts.entries, header)


@inline
def add_token_evidence(
    scorer: AdaptiveScorer, entries: StructArray, token: StructRow, header: StructRow
) -> None:
    """Add effective weight * token factor * entry factor to the sums, for one known token."""
    weights = _compute_token_weights(scorer, token, header)
    all_scale = _get_all_scale(token)
    quad_starts, remainder = _split_block(header)
    for start in quad_starts:
        _add_chunk_evidence(scorer, entries, _get_quad_chunk(entries, start), all_scale, weights)
    if header["block_size"] & 2:  # two classes are the most common case
        double_chunk = _get_double_chunk(entries, remainder.start)
        _add_chunk_evidence(scorer, entries, double_chunk, all_scale, weights)
    if header["block_size"] & 1:
        single_chunk = _get_single_chunk(entries, remainder.stop - 1)
        _add_chunk_evidence(scorer, entries, single_chunk, all_scale, weights)


@inline
def _add_chunk_evidence(
    scorer: AdaptiveScorer,
    entries: StructArray,
    chunk: EntryChunk,
    all_scale: np.float32,
    weights: Vector,
) -> None:
    class_indexes = chunk[1]
    factor = _compute_entry_factor(entries, chunk, scorer.count_scales, all_scale)
    simd.store(scorer.sums, class_indexes, factor * weights + simd.load(scorer.sums, class_indexes))


@inline
def compute_token_gradient(
    scorer: AdaptiveScorer,
    counts: CountTable,
    token: StructRow,
    active_count: int,
    class_count: int,
) -> Vector:
    """Return the sum over classes of `scorer.errors` * evidence, for one known token."""
    entries = counts.entries
    header = counts.headers[np.uint32(token["table_index"])]
    all_scale = _get_all_scale(token)
    gradient = make_zero_vector()
    if header["nonzero_count"] >= dense_rows.get_min_dense_entries(active_count):
        row_offset = _get_dense_row_offset(counts, header)
        gradient = dense_scoring.compute_gradient(
            scorer.dense_planes, counts.dense_values, row_offset, class_count, all_scale
        )
    else:
        quad_starts, remainder = _split_block(header)
        for start in quad_starts:
            quad_chunk = _get_quad_chunk(entries, start)
            gradient = gradient + _compute_chunk_gradient(scorer, entries, quad_chunk, all_scale)
        for index in remainder:
            single_chunk = _get_single_chunk(entries, index)
            gradient = gradient + _compute_chunk_gradient(scorer, entries, single_chunk, all_scale)
    return gradient * _compute_token_factor(scorer, header)


@inline
def _compute_chunk_gradient(
    scorer: AdaptiveScorer, entries: StructArray, chunk: EntryChunk, all_scale: np.float32
) -> Vector:
    factor = _compute_entry_factor(entries, chunk, scorer.count_scales, all_scale)
    return simd.sum_blocks(factor * simd.load(scorer.errors, chunk[1]))


@inline
def compute_scores(
    scorer: AdaptiveScorer, class_indexes: Array, scales: Vector, scores: Float64Array
) -> None:
    """Set each class's score to the total of its scaled sums + mixing weight * source margin."""
    long_term_scale = simd.get_element(scales, ALL)
    for class_index in class_indexes:
        parameters = scorer.class_weights[class_index]
        score = simd.sum_elements(simd.load(scorer.sums, class_index) * scales)
        if parameters["mixing_weight"]:
            margin = class_mixing.compute_source_margin(parameters, scorer.sums, class_index)
            score += parameters["mixing_weight"] * margin * long_term_scale
        scores[class_index] = score
