"""The model's kernel. It executes steps in order, so no result depends on where a batch ends."""

from typing import NamedTuple

import numpy as np

from stream_nb.model import calibration, class_mixing, novelty, scoring, training, vector_scoring
from stream_nb.model.counts import (
    ALL_EXAMPLES,
    NAME_BYTES,
    CountTable,
    find_hash_slot,
    get_or_create_entry,
    has_capacity,
    increment_entry,
    insert_header,
)
from stream_nb.model.prediction import KernelOutput, exclude_retired, predict_row
from stream_nb.model.scores import UNTRAINED
from stream_nb.model.scoring import ModelArrays
from stream_nb.model.steps import NONE, Action, Steps
from stream_nb.model.unlearning import update_existing_entries
from stream_nb.model.vector_scoring import VectorArrays
from stream_nb.model.window import RecentWindow, is_single, push_example, remove_example
from stream_nb.native.arrays import (
    Array,
    Float64Array,
    Int32Array,
    Int64Array,
    StructArray,
    StructRow,
)
from stream_nb.native.jit import inline, kernel, subroutine, to_signed
from stream_nb.tokenizer.extraction import extract_tokens
from stream_nb.tokenizer.token_buffer import TokenBuffer
from stream_nb.tokenizer.token_names import get_max_name_size, write_token_name
from stream_nb.tokenizer.token_types import TOKEN_TYPE_COUNT, TokenType
from stream_nb.tokenizer.values import ParsedValues


class KernelInput(NamedTuple):
    """The rows that steps refer to."""

    parsed: ParsedValues
    #: The model's field index for each field of `parsed`, or NONE.
    field_indexes: Int64Array
    #: Scratch for the tokens of one row.
    token_buffer: TokenBuffer


@kernel
def run_steps(
    model: ModelArrays,
    window: RecentWindow,
    rows: KernelInput,
    vectors: VectorArrays,
    steps: Steps,
    first_step: int,
    output: KernelOutput,
) -> int:
    """Execute `steps` from `first_step` on, and return the index of the first one not executed.

    That is less than `len(steps)` if the count table must grow first.
    """
    _enable_lookups(model.counts, rows)
    return _run_step_loop(model, window, rows, vectors, steps, first_step, output)


@subroutine
def _enable_lookups(counts: CountTable, rows: KernelInput) -> None:
    """Have each value looked up as every token type that the model has for its field."""
    for parsed_index, field_index in enumerate(rows.field_indexes):
        for token_type in range(TOKEN_TYPE_COUNT):
            group = field_index * TOKEN_TYPE_COUNT + token_type
            if field_index != NONE and counts.group_sizes[group]:
                rows.parsed.fields[parsed_index]["lookups"] |= 1 << token_type


@subroutine
def _run_step_loop(
    model: ModelArrays,
    window: RecentWindow,
    rows: KernelInput,
    vectors: VectorArrays,
    steps: Steps,
    first_step: int,
    output: KernelOutput,
) -> int:
    counts = model.counts
    example_counts = model.classes.example_counts
    active_classes = model.classes.active_indexes[: scoring.update_active_classes(model)]
    total_examples = 0
    for active_class in active_classes:
        total_examples += example_counts[active_class, ALL_EXAMPLES]

    for step_index in range(first_step, len(steps)):
        step = steps[step_index]
        action = step["action"]
        true_class = step["class_index"]
        row = to_signed(step["row"])
        token_count = extract_tokens(rows.parsed, row, rows.token_buffer)
        tokens = rows.token_buffer.tokens[:token_count]
        has_unseen = scoring.look_up_tokens(model, tokens, rows.parsed.values, rows.field_indexes)
        if action != Action.PREDICT.value and not _has_capacity_for_tokens(counts, tokens):
            return step_index
        output.predictions[step_index]["example_count"] = total_examples
        if action <= Action.LEARN_LATE.value:
            row_novelty, divisor = scoring.measure_row(model, tokens, has_unseen)
            output.predictions[step_index]["novelty"] = row_novelty
            has_vectors, divisor = _measure_vectors(vectors, row, active_classes, divisor)
            predict_row(
                model,
                tokens,
                active_classes,
                step,
                divisor,
                vectors,
                has_vectors,
                output,
                step_index,
            )
            if action == Action.PREDICT.value:
                continue
            if model.is_textbook:
                _sum_adaptive_evidence(model, rows, tokens, active_classes)
            is_scaled = (
                model.is_textbook or divisor != 1 or calibration.is_active(model.scorer.temperature)
            )
            is_scaled |= output.has_retired_classes  # training still includes them
            _calibrate(model, step, output.predictions, step_index, len(active_classes))
            novelty.update_unseen_rates(model.scorer.unseen_rates, tokens)
            step["negative_class"] = _train_on_row(
                model,
                tokens,
                active_classes,
                true_class,
                action == Action.LEARN.value,
                is_scaled or has_vectors,
            )
            if has_vectors and example_counts[true_class, ALL_EXAMPLES] and len(active_classes) > 1:
                # `_train_on_row` has left the unscaled token scores.
                token_scores = model.classes.scores
                vector_scoring.train_vector_weights(
                    vectors, active_classes, token_scores, true_class
                )
        elif step["source_step"] != NONE:
            step["negative_class"] = steps[step["source_step"]]["negative_class"]

        change = -1 if action == Action.UNLEARN.value else 1
        if action >= Action.UNLEARN.value and counts.has_evicted[0]:
            update_existing_entries(counts, tokens, true_class, step["negative_class"], change)
        else:
            _count_tokens(counts, rows, tokens, true_class, step["negative_class"], change)
        if len(vectors.sums):
            vector_scoring.add_example(vectors, row, true_class, change)
        example_change = max(change, -example_counts[true_class, ALL_EXAMPLES])
        example_counts[true_class, ALL_EXAMPLES] += example_change
        total_examples += example_change
        if action == Action.UNLEARN.value:
            remove_example(window, counts, example_counts, step["example_id"])
        else:
            push_example(window, counts, example_counts, tokens, true_class, step["example_id"])
        active_classes = model.classes.active_indexes[: scoring.update_active_classes(model)]
    return len(steps)


@inline
def _measure_vectors(
    vectors: VectorArrays, row: int, active_classes: Array, divisor: float
) -> tuple[bool, float]:
    """Return whether vectors give evidence for `row`, and the new divisor of its token scores."""
    if len(vectors.sums) and vector_scoring.measure_vectors(vectors, row, active_classes):
        return True, divisor / vector_scoring.get_token_weight(vectors)
    return False, divisor


@inline
def _has_capacity_for_tokens(counts: CountTable, tokens: StructArray) -> bool:
    """Check for the worst case, in which each token gets entries for two more classes."""
    header_count = 0
    entry_count = 0
    name_bytes = 0
    for token in tokens:
        is_known = token["table_index"] != NONE
        index = token["table_index"] if is_known else find_hash_slot(counts.headers, token["key"])
        block_size = to_signed(counts.headers[index]["block_size"])
        if block_size & (block_size - 1) == 0 or block_size & (block_size + 1) == 0:
            entry_count += 2 * block_size + 4  # the block is full, or will be after one entry
        if not is_known:
            header_count += 1
            name_bytes += get_max_name_size(token)
    return has_capacity(counts, header_count, entry_count, name_bytes, 2 * len(tokens))


@inline
def _calibrate(
    model: ModelArrays, step: StructRow, predictions: StructArray, step_index: int, class_count: int
) -> None:
    """Train the temperature on the prediction that was served for the step's example, if any."""
    temperature = model.scorer.temperature
    served_class = step["served_class"]
    confidence = np.float64(step["served_confidence"])
    level = step["served_level"]
    served_step = to_signed(step["source_step"])
    if step["action"] == Action.LEARN.value and calibration.is_active(temperature):
        served_step = step_index
    if served_step != NONE and predictions[served_step]["abstention"] != UNTRAINED:
        served_class = predictions[served_step]["predicted_class"]
        confidence = predictions[served_step]["confidence"]
        level = predictions[served_step]["temperature_level"]
    if served_class != NONE and not model.is_textbook:
        is_correct = served_class == step["class_index"]
        calibration.train_temperature(temperature, confidence, level, is_correct, class_count)


@inline
def _train_on_row(
    model: ModelArrays,
    tokens: StructArray,
    active_classes: Array,
    true_class: int,
    is_immediate: bool,
    is_scaled: bool,
) -> int:
    """Train the adaptive weights on the current sums, and return the example's negative class.

    `is_scaled` is false if the current probabilities are the plain softmax of those sums.
    """
    if len(active_classes) < 2 or not model.classes.example_counts[true_class, ALL_EXAMPLES]:
        return NONE  # the model had no choice between the true class and another
    if is_scaled or not is_immediate:
        mask = training.make_component_mask(is_immediate)
        scoring.compute_probabilities(model, active_classes, mask)
    probabilities = model.classes.probabilities
    negative_class = training.find_negative_class(true_class, active_classes, probabilities)
    is_misclassified = (
        negative_class != NONE and probabilities[negative_class] > probabilities[true_class]
    )
    errors = probabilities  # computed in place
    for class_index in active_classes:
        errors[class_index] = (class_index == true_class) - errors[class_index]
    class_count = len(model.classes.sorted_indexes)
    training.train_weights(
        model.scorer, model.counts, tokens, active_classes, class_count, errors, is_immediate
    )
    # Two classes need no mixing: they swap when the gains change sign.
    if is_misclassified and len(active_classes) > 2:
        class_mixing.vote_for_source(model.scorer.class_weights[true_class], negative_class)
    # A row of mostly new tokens is not recorded as a mistake: its counts alone will correct it.
    return negative_class if _has_mostly_known_tokens(tokens) else NONE


@subroutine
def _sum_adaptive_evidence(
    model: ModelArrays, rows: KernelInput, tokens: StructArray, active_classes: Array
) -> None:
    """Set the adaptive sums after the textbook scorer, which marks some tokens as unknown."""
    scoring.look_up_tokens(model, tokens, rows.parsed.values, rows.field_indexes)
    scoring.sum_evidence(model, tokens, active_classes)


@inline
def _has_mostly_known_tokens(tokens: StructArray) -> bool:
    """Return whether at least half of the single `tokens` are known."""
    known_count = 0
    token_count = 0
    for token in tokens:
        if is_single(token):
            known_count += token["table_index"] != NONE
            token_count += 1
    return 2 * known_count >= token_count


@subroutine
def _count_tokens(
    counts: CountTable,
    rows: KernelInput,
    tokens: StructArray,
    true_class: int,
    negative_class: int,
    change: int,
) -> None:
    """Add an example to the count table if `change` is 1, or subtract it if that is -1.

    count(t, true_class)        += change   if the token is counted
    mistakes(t, true_class)     += change   if there is a negative class
    mistakes(t, negative_class) -= change

    A pair is unknown if its examples' balances cancel, and is known again once one is subtracted.
    """
    mistake_change = change * (negative_class != NONE)
    for token in tokens:
        count_change = change * token["is_counted"]
        if not (token["is_learned"] and (count_change or mistake_change)):
            continue
        is_known = token["table_index"] != NONE
        slot = token["table_index"] if is_known else find_hash_slot(counts.headers, token["key"])
        header = counts.headers[np.uint64(slot)]
        if header["nonzero_count"] == 0:
            if count_change < 0:
                continue  # a count is never negative
            _register_token(counts, rows, tokens, token, header)
        true_entry = get_or_create_entry(counts, header, true_class)
        increment_entry(counts, header, true_entry, count_change, mistake_change)
        if mistake_change:
            negative_entry = get_or_create_entry(counts, header, negative_class)
            increment_entry(counts, header, negative_entry, 0, -mistake_change)


@inline
def _register_token(
    counts: CountTable, rows: KernelInput, tokens: StructArray, token: StructRow, header: StructRow
) -> None:
    """Insert an unknown token, unless its header remains, and set its feature group."""
    if header["key"] == 0:
        name_start = counts.usage[NAME_BYTES]
        name_end = write_token_name(rows.parsed, tokens, token, counts.names, name_start)
        insert_header(counts, header, token["key"], name_end)
    field_index = rows.field_indexes[rows.parsed.values[token["value_index"]]["field_index"]]
    has_own_field = token["token_type"] < TokenType.FIELD_PAIR.value  # the rest use field index 0
    header["group"] = field_index * has_own_field * TOKEN_TYPE_COUNT + token["token_type"]


@kernel
def restore_window(
    model: ModelArrays, window: RecentWindow, rows: KernelInput, steps: Steps
) -> None:
    """Apply `steps` to the recent window only. Their examples are already in the counts."""
    counts = model.counts
    example_counts = model.classes.example_counts
    for step in steps:
        example_id = step["example_id"]
        if step["action"] == Action.UNLEARN.value:
            remove_example(window, counts, example_counts, example_id)
        else:
            token_count = extract_tokens(rows.parsed, to_signed(step["row"]), rows.token_buffer)
            tokens = rows.token_buffer.tokens[:token_count]
            push_example(window, counts, example_counts, tokens, step["class_index"], example_id)


@kernel
def decompose_scores(
    model: ModelArrays, rows: KernelInput, vectors: VectorArrays, row: int, output: KernelOutput
) -> tuple[Float64Array, Int32Array, Int32Array]:
    """Return `row`'s score terms, its known tokens' hash slots, and the ranked active classes.

    The terms are [term, class]: the prior, then each known token. `vectors.terms` has the others.
    """
    _enable_lookups(model.counts, rows)
    active_classes = model.classes.active_indexes[: scoring.update_active_classes(model)]
    token_count = extract_tokens(rows.parsed, row, rows.token_buffer)
    tokens = rows.token_buffer.tokens[:token_count]
    has_unseen = scoring.look_up_tokens(model, tokens, rows.parsed.values, rows.field_indexes)
    _, divisor = scoring.measure_row(model, tokens, has_unseen)
    has_vectors, divisor = _measure_vectors(vectors, row, active_classes, divisor)
    scoring.score_row(model, tokens, active_classes, divisor)
    if has_vectors:
        scoring.add_vector_scores(model, vectors, active_classes, divisor)
    candidates = active_classes
    if output.has_retired_classes:
        candidates = output.candidate_classes[: exclude_retired(model, active_classes, output)]
    ranked_classes = np.empty(len(candidates), np.int32)
    scoring.rank_classes(model.classes, candidates, ranked_classes)
    hash_slots = np.array(
        [token["table_index"] for token in tokens if token["table_index"] != NONE], np.int32
    )
    terms = np.zeros((len(hash_slots) + 1, len(model.classes.scores)))
    scoring.score_prior(model, active_classes, divisor, terms[0])
    term_count = 1
    for token in tokens:
        if token["table_index"] != NONE:
            scoring.score_token(model, token, active_classes, divisor, terms[term_count])
            term_count += 1
    return terms, hash_slots, ranked_classes
