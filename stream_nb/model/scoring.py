"""From one row's tokens to scores, probabilities and a ranking, under either scorer."""

from typing import NamedTuple

import numpy as np

from stream_nb.model import adaptive, calibration, novelty, textbook, vector_scoring
from stream_nb.model.adaptive import AdaptiveScorer
from stream_nb.model.counts import ALL_EXAMPLES, CountTable, find_hash_slot
from stream_nb.model.state import ClassTable
from stream_nb.model.steps import NONE
from stream_nb.model.vector_scoring import VectorArrays
from stream_nb.model.weights import ALL
from stream_nb.native import simd
from stream_nb.native.arrays import Array, Float64Array, Int64Array, StructArray, StructRow
from stream_nb.native.hashing import get_hash_slot
from stream_nb.native.intrinsics import prefetch
from stream_nb.native.jit import inline, subroutine
from stream_nb.native.simd import Vector
from stream_nb.tokenizer.token_types import TOKEN_TYPE_COUNT, TokenType

#: The softmax's exponents are clamped here: below it, float32 gradients turn subnormal and slow.
_MIN_EXPONENT = -60.0
_LOG_2 = np.log(2.0)
_INT64_MAX = 2**63 - 1
_ENTRIES_PER_CACHE_LINE = 2
_MAX_PREFETCHED_ENTRIES = 12


class ModelArrays(NamedTuple):
    """What a kernel needs of the model to score a row."""

    counts: CountTable
    classes: ClassTable
    #: It is trained under either scorer, so that `--scorer` can change without retraining.
    scorer: AdaptiveScorer
    is_textbook: bool
    alpha: float
    #: The model's tokenizer version. Weights are valid only for the formula that trained them.
    version: int


@subroutine
def update_active_classes(model: ModelArrays) -> int:
    """Fill `active_indexes`, update those classes' priors, and return their number."""
    classes = model.classes
    active_count = 0
    for class_index in classes.sorted_indexes:
        classes.active_indexes[active_count] = class_index
        active_count += classes.example_counts[class_index, ALL_EXAMPLES] > 0
        classes.probabilities[class_index] = 0
        simd.store(model.scorer.errors, class_index, adaptive.make_zero_vector())
    active_classes = classes.active_indexes[:active_count]
    adaptive.update_priors(model.scorer, classes.example_counts, active_classes, model.version)
    return active_count


@inline
def look_up_tokens(
    model: ModelArrays, tokens: StructArray, values: StructArray, field_indexes: Int64Array
) -> bool:
    """Set each token's `table_index`, NONE if it is unknown, and the `group` that has its weights.

    Return whether a token that affects novelty is unknown. A large model does not fit in the CPU
    caches, so prefetching overlaps the cache misses.
    """
    counts = model.counts
    # Combinations of fields are stored under no field. Since version 2, they take the weights of
    # their last field.
    first_regrouped_type = TokenType.FIELD_PAIR.value if model.version >= 2 else TOKEN_TYPE_COUNT
    has_unseen_tokens = False
    for token in tokens:
        prefetch(counts.headers, get_hash_slot(token["key"], len(counts.headers)))
    for token in tokens:
        hash_slot = find_hash_slot(counts.headers, token["key"])
        header = counts.headers[np.uint64(hash_slot)]
        is_known = header["nonzero_count"] != 0
        token["table_index"] = hash_slot if is_known else NONE
        token["group"] = header["group"]
        if not is_known or token["token_type"] >= first_regrouped_type:
            # An unregistered field gets index 0, whose unseen rates are always 0.
            field_index = max(field_indexes[values[token["value_index"]]["field_index"]], 0)
            token["group"] = field_index * TOKEN_TYPE_COUNT + token["token_type"]
            has_unseen_tokens |= novelty.affects_novelty(token)
        prefetch(counts.entries, header["block_start"])
        if _ENTRIES_PER_CACHE_LINE < header["block_size"] <= 2 * _MAX_PREFETCHED_ENTRIES:
            for offset in range(
                _ENTRIES_PER_CACHE_LINE, _MAX_PREFETCHED_ENTRIES, _ENTRIES_PER_CACHE_LINE
            ):
                prefetch(counts.entries, header["block_start"] + offset)
    return has_unseen_tokens


@inline
def measure_row(
    model: ModelArrays, tokens: StructArray, has_unseen_tokens: bool
) -> tuple[float, float]:
    """Return the novelty of `tokens`, and the divisor of their adaptive scores."""
    if has_unseen_tokens:
        return novelty.measure_novelty(model.scorer.unseen_rates, tokens)
    return 0.0, 1.0


@inline
def _compute_score_scales(model: ModelArrays, divisor: float) -> Vector:
    return calibration.compute_score_scales(model.scorer.temperature, divisor)


@subroutine
def score_prior(
    model: ModelArrays, active_classes: Array, divisor: float, scores: Float64Array
) -> None:
    """Set `scores` to the part that does not come from a token."""
    if model.is_textbook:
        textbook.set_log_priors(model.classes.example_counts, active_classes, scores)
    else:
        adaptive.initialize_sums(model.scorer, active_classes)
        scales = _compute_score_scales(model, divisor)
        adaptive.compute_scores(model.scorer, active_classes, scales, scores)


@inline
def score_token(
    model: ModelArrays, token: StructRow, class_indexes: Array, divisor: float, scores: Float64Array
) -> None:
    """Set the `scores` of `class_indexes` to one known token's contribution."""
    header = model.counts.headers[token["table_index"]]
    if model.is_textbook:
        for class_index in class_indexes:
            scores[class_index] = 0
        textbook.add_log_likelihood(model.counts, header, class_indexes, model.alpha, scores)
    else:
        adaptive.clear_sums(model.scorer, class_indexes)
        adaptive.add_token_evidence(model.scorer, model.counts.entries, token, header)
        scales = _compute_score_scales(model, divisor)
        adaptive.compute_scores(model.scorer, class_indexes, scales, scores)


@inline
def score_row(
    model: ModelArrays, tokens: StructArray, active_classes: Array, divisor: float
) -> bool:
    """Set the classes' scores and probabilities, and return whether `tokens` gave any evidence."""
    if model.is_textbook:
        return _score_row_textbook(model, tokens, active_classes)
    has_evidence = sum_evidence(model, tokens, active_classes)
    compute_probabilities(model, active_classes, _compute_score_scales(model, divisor))
    return has_evidence


@subroutine
def add_vector_scores(
    model: ModelArrays, vectors: VectorArrays, active_classes: Array, divisor: float
) -> None:
    """Add the measured `vectors` to the result of `score_row`, which had the same `divisor`.

    That must have been divided by the token weight, which does not apply to the vectors.
    """
    scales = _compute_score_scales(model, divisor * vector_scoring.get_token_weight(vectors))
    factor = np.float64(simd.get_element(scales, ALL))
    classes = model.classes
    vector_scoring.add_terms(vectors, active_classes, factor, model.is_textbook, classes.scores)
    compute_softmax(classes, active_classes, model.is_textbook)


@inline
def sum_evidence(model: ModelArrays, tokens: StructArray, active_classes: Array) -> bool:
    """Set the adaptive scorer's sums, and return whether `tokens` gave any evidence."""
    adaptive.initialize_sums(model.scorer, active_classes)
    class_count = len(model.classes.sorted_indexes)
    return adaptive.add_row_evidence(
        model.scorer, model.counts, tokens, len(active_classes), class_count
    )


@inline
def compute_probabilities(model: ModelArrays, active_classes: Array, scales: Vector) -> None:
    """Set the classes' scores and probabilities from the adaptive scorer's sums."""
    adaptive.compute_scores(model.scorer, active_classes, scales, model.classes.scores)
    compute_softmax(model.classes, active_classes, False)


@subroutine
def _score_row_textbook(model: ModelArrays, tokens: StructArray, active_classes: Array) -> bool:
    """If every class has probability 0, which needs alpha = 0, fall back to the priors."""
    scores = model.classes.scores
    has_known_tokens = False
    has_possible_class = False
    textbook.select_tokens(tokens)
    textbook.set_log_priors(model.classes.example_counts, active_classes, scores)
    for token in tokens:
        if token["table_index"] != NONE:
            header = model.counts.headers[token["table_index"]]
            textbook.add_log_likelihood(model.counts, header, active_classes, model.alpha, scores)
            has_known_tokens = True
    for class_index in active_classes:
        has_possible_class |= scores[class_index] > -np.inf
    if not has_possible_class:
        textbook.set_log_priors(model.classes.example_counts, active_classes, scores)
    compute_softmax(model.classes, active_classes, True)
    return has_known_tokens and has_possible_class


@inline
def compute_softmax(classes: ClassTable, active_classes: Array, is_exact: bool) -> None:
    """Set probability(c) = exp(score(c) - max score) / the sum of those over the classes.

    The scores are gathered into a contiguous array, so that the compiler vectorizes the loop.
    """
    exponentials = classes.exponentials
    max_score = -np.inf
    for position, class_index in enumerate(active_classes):
        exponentials[position] = classes.scores[class_index]
        max_score = exponentials[position] if exponentials[position] > max_score else max_score
    if is_exact:
        for position in range(len(active_classes)):
            exponentials[position] = np.exp(exponentials[position] - max_score)
    else:
        for position in range(len(active_classes)):
            exponent = max(exponentials[position] - max_score, _MIN_EXPONENT)
            exponentials[position] = _approximate_exp(exponent)
    total = 0.0
    for position in range(len(active_classes)):
        total += exponentials[position]
    scale = 1 / total
    for position, class_index in enumerate(active_classes):
        classes.probabilities[class_index] = exponentials[position] * scale


@inline
def _approximate_exp(exponent: float) -> float:
    """Return e^`exponent` to seven digits, without a library call.

    e^x = 2^n * e^r, with n = round(x / ln 2) and r = x - n * ln 2. Since |r| <= ln 2 / 2, the
    Taylor series of e^r up to r^6 suffices. 2^n is built from its IEEE 754 bits.
    """
    n = np.floor(exponent * (1 / _LOG_2) + 0.5)
    r = exponent - n * _LOG_2
    series = (1 + r) + r * r * (
        (1 / 2 + r * (1 / 6)) + r * r * (1 / 24 + r * (1 / 120 + r * (1 / 720)))
    )
    return float(series * np.int64((np.int64(n) + 1023) << 52).view(np.float64))


@inline
def rank_classes(classes: ClassTable, active_classes: Array, top_classes: Array) -> None:
    """Fill `top_classes`, highest score first. A tie goes to the class name that sorts first.

    Each score becomes an integer key of the same order, whose low bits are replaced by the
    complement of the class's position. The maximum key is then found without a branch, which the
    CPU would mispredict.
    """
    sort_keys = classes.sort_keys
    position_mask = 1
    while position_mask < len(active_classes):
        position_mask = 2 * position_mask + 1
    for position, class_index in enumerate(active_classes):
        # Adding 0.0 converts -0.0 to 0.0.
        bits = np.float64(classes.scores[class_index] + 0.0).view(np.int64)
        sort_keys[position] = ((bits ^ ((bits >> 63) & _INT64_MAX)) | position_mask) - position
    previous_key = _INT64_MAX
    for rank in range(min(len(top_classes), len(active_classes))):
        max_key = -_INT64_MAX
        for position in range(len(active_classes)):
            key = sort_keys[position]
            max_key = max(max_key, key if key < previous_key else -_INT64_MAX)
        top_classes[rank] = active_classes[position_mask & ~max_key]
        previous_key = max_key
