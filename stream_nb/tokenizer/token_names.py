"""Subroutines that write a token's stored name, and compute the key from a stored name."""

import numpy as np

from stream_nb.native.arrays import Array, StructRow
from stream_nb.native.hashing import combine_hash, hash_bytes
from stream_nb.native.jit import inline, subroutine, to_signed
from stream_nb.native.json_writer import NEWLINE, TAB, copy_range
from stream_nb.native.numbers import parse_integer, write_integer
from stream_nb.tokenizer.combinations import (
    EXPONENT_PREFIX,
    write_bucket_name,
    write_component_name,
)
from stream_nb.tokenizer.extraction import encode_bucket
from stream_nb.tokenizer.token_buffer import finalize_key, hash_feature_group
from stream_nb.tokenizer.token_types import TokenType
from stream_nb.tokenizer.values import ParsedValues
from stream_nb.tokenizer.words import MAX_TOKEN_BYTES

#: The longest name is that of a field triple, with three escaped field names and three values.
MAX_NAME_BYTES = 1950


@inline
def _is_numeric(token_type: int) -> bool:
    return TokenType.COARSE.value <= token_type <= TokenType.EXACT.value


@inline
def get_max_name_size(token: StructRow) -> int:
    """Return an upper bound on the bytes that `write_token_name` writes for `token`."""
    if token["token_type"] == TokenType.VALUE.value:
        return to_signed(token["second"]) - to_signed(token["first"]) + 1
    if token["token_type"] >= TokenType.FIELD_PAIR.value:
        return MAX_NAME_BYTES
    return 2 * MAX_TOKEN_BYTES + 2


@subroutine
def write_token_name(
    parsed: ParsedValues, tokens: Array, token: StructRow, output: Array, offset: int
) -> int:
    """Write the name of `token` and a newline at `offset`, and return the end offset.

    Tabs separate the components of a pair. `tokens` holds all tokens of the row.
    """
    token_type = token["token_type"]
    first = token["first"]
    second = token["second"]
    # Each branch leaves one byte after the name, which the newline overwrites.
    if token_type == TokenType.WORD_PAIR.value:
        for word_index in (first, second):
            word = tokens[max(word_index, 0)]
            end = word["second"] if word_index >= 0 else word["first"]
            offset = _write_component(parsed.text, word["first"], end, output, offset)
    elif token_type >= TokenType.FIELD_PAIR.value:
        value_indexes = (to_signed(first), to_signed(second), to_signed(token["value_index"]))
        for position in range(2 + (token_type == TokenType.FIELD_TRIPLE.value)):
            value = parsed.values[value_indexes[position]]
            field = parsed.fields[value["field_index"]]
            offset = _write_component(parsed.text, field["start"], field["end"], output, offset)
            offset = write_component_name(parsed.text, value, output, offset) + 1
            output[offset - 1] = TAB
    elif token_type == TokenType.EXACT.value:
        offset = write_integer(to_signed(first), output, offset) + 1
    elif _is_numeric(token_type):
        offset = write_bucket_name(to_signed(first), to_signed(second), output, offset) + 1
    else:
        offset = _write_component(parsed.text, first, second, output, offset)
    output[offset - 1] = NEWLINE
    return offset


@inline
def _write_component(text: Array, start: int, end: int, output: Array, offset: int) -> int:
    """Write `text[start:end]` and a tab at `offset`, and return the end offset."""
    offset = copy_range(text, start, end, output, offset)
    output[offset] = TAB
    return offset + 1


@inline
def compute_token_key(
    token_type: int, field_hash: np.uint64, text: Array, start: int, end: int
) -> np.uint64:
    """Return the key that `extract_tokens` assigns to the token named `text[start:end]`."""
    token_hash = hash_feature_group(token_type, field_hash)
    if _is_numeric(token_type):
        multiple, offset = parse_integer(text, start)
        exponent = parse_integer(text, offset + len(EXPONENT_PREFIX))[0] if offset < end else 0
        return finalize_key(combine_hash(token_hash, encode_bucket(multiple, exponent)))
    for offset in range(start, end + 1):
        if offset == end or text[offset] == TAB:
            token_hash = combine_hash(token_hash, hash_bytes(text, start, offset))
            start = offset + 1
    return finalize_key(token_hash)
