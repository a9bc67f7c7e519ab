"""The textbook scorer: Naive Bayes with additive smoothing, in log space.

    score(c) = log(n(c) / N) + sum over tokens t of log P(t | c)
    P(t | c) = (n(t, c) + alpha) / (n(group of t, c) + alpha * distinct tokens of the group)

where n counts occurrences with class c, and N is the number of examples.
"""

import numpy as np

from stream_nb.model.counts import ALL_EXAMPLES, CountTable, find_entry_index
from stream_nb.model.steps import NONE
from stream_nb.native.arrays import Array, Float64Array, Int64Array, StructArray, StructRow
from stream_nb.native.jit import subroutine, to_signed
from stream_nb.tokenizer.token_types import TokenType


@subroutine
def select_tokens(tokens: StructArray) -> None:
    """Mark redundant tokens as unknown, so that each value is scored once.

    A value is scored whole if that token is known, and otherwise by its words or its middle bucket.
    A number that was learned as a number has no whole token.
    """
    known_value_index = NONE
    for token in tokens:
        token_type = token["token_type"]
        is_part = token_type == TokenType.MIDDLE.value or token_type == TokenType.WORD.value
        if token_type == TokenType.VALUE.value and token["table_index"] != NONE:
            known_value_index = to_signed(token["value_index"])
        elif not is_part or token["value_index"] == known_value_index:
            token["table_index"] = NONE


@subroutine
def set_log_priors(example_counts: Int64Array, active_classes: Array, scores: Float64Array) -> None:
    """Set each class's score to log(n(c) / N)."""
    total = 0
    for class_index in active_classes:
        total += example_counts[class_index, ALL_EXAMPLES]
    for class_index in active_classes:
        scores[class_index] = np.log(example_counts[class_index, ALL_EXAMPLES] / total)


@subroutine
def add_log_likelihood(
    counts: CountTable, header: StructRow, class_indexes: Array, alpha: float, scores: Float64Array
) -> None:
    """Add log P(t | c) of one known token to each class's score."""
    smoothing = alpha * counts.group_sizes[header["group"]]
    for class_index in class_indexes:
        entry_index = find_entry_index(counts, header, class_index)
        count = alpha + (counts.entries[entry_index]["count"] if entry_index >= 0 else 0)
        total = counts.group_totals[header["group"], class_index] + smoothing
        scores[class_index] += np.log(count / total) if count else -np.inf
