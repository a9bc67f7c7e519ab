"""Subroutines that combine the values of different fields into pairs and triples.

The sorted values form a ring. In a wide row, each category is paired with the next, so the number
of pairs is linear in the number of fields. In a narrow row, all categories are paired. Since
version 2, a narrow row also combines its numbers, adds each three neighbors as a triple, and has
its combinations counted.
"""

import numpy as np

from stream_nb.native.arrays import Array, StructRow
from stream_nb.native.hashing import combine_hash, hash_bytes
from stream_nb.native.jit import inline, subroutine, to_signed
from stream_nb.native.json_writer import copy_range
from stream_nb.native.numbers import get_bucket, parse_float, write_integer
from stream_nb.tokenizer.token_buffer import TokenBuffer, hash_feature_group, write_token
from stream_nb.tokenizer.token_types import TokenType
from stream_nb.tokenizer.values import (
    FORM_NUMBER,
    FORM_QUOTED_DECIMAL,
    MAX_FULLY_PAIRED_VALUES,
    ParsedValues,
)

#: The precision of a number in a combination. Each integer below 16 has a bucket to itself.
_MANTISSA_BITS = 3
_MAX_PLAIN_INTEGER = 15

EXPONENT_PREFIX = tuple(b"*2^")


@inline
def write_bucket_name(multiple: int, exponent: int, output: Array, offset: int) -> int:
    """Write `multiple*2^exponent`, or 0, at `offset`, and return the end offset."""
    offset = write_integer(multiple, output, offset)
    if multiple == 0:
        return offset
    output[offset], output[offset + 1], output[offset + 2] = EXPONENT_PREFIX
    return write_integer(exponent, output, offset + len(EXPONENT_PREFIX))


@subroutine
def write_component_name(text: Array, value: StructRow, output: Array, offset: int) -> int:
    """Write the name that `value` has in a combination, and return the end offset.

    A number is named by its bucket. A small integer is named as it is when it is quoted.
    """
    if not _is_number(value):
        return copy_range(text, to_signed(value["start"]), to_signed(value["end"]), output, offset)
    number: float = np.uint64(value["code"]).view(np.float64)
    if value["form"] == FORM_QUOTED_DECIMAL:
        number = parse_float(text, to_signed(value["start"]), to_signed(value["end"]))
    if abs(number) <= _MAX_PLAIN_INTEGER and number == int(number):
        return write_integer(int(number), output, offset)
    multiple, exponent = get_bucket(np.float64(number).view(np.uint64), _MANTISSA_BITS)
    return write_bucket_name(multiple, exponent, output, offset)


@inline
def _is_number(value: StructRow) -> bool:
    return bool((value["form"] == FORM_NUMBER) | (value["form"] == FORM_QUOTED_DECIMAL))


@inline
def set_component(
    parsed: ParsedValues, buffer: TokenBuffer, index: int, value_index: int, name_hash: np.uint64
) -> None:
    component = buffer.components[index]
    component["field_hash"] = parsed.fields[parsed.values[value_index]["field_index"]]["hash"]
    component["hash"] = name_hash
    component["value_index"] = value_index


@inline
def add_combinations(
    parsed: ParsedValues,
    buffer: TokenBuffer,
    row: int,
    token_count: int,
    component_count: int,
    value_count: int,
) -> int:
    """Add the combinations of `row`, and return the new token count.

    The first `component_count` of `buffer.components` are the row's distinct categories.
    """
    is_narrow = value_count <= MAX_FULLY_PAIRED_VALUES
    is_extended = is_narrow and parsed.version >= 2
    if is_extended:
        component_count = _add_numbers(parsed, buffer, row, component_count)
    components = buffer.components[:component_count]
    _sort_components(components)
    empty_hash = hash_bytes(parsed.text, 0, 0)
    first_token = token_count
    max_distance = MAX_FULLY_PAIRED_VALUES // 2 if is_narrow else 1
    token_count = _add_pairs(buffer, token_count, components, max_distance, empty_hash)
    if is_extended:
        token_count = _add_triples(buffer, token_count, components, empty_hash)
    for token in buffer.tokens[first_token:token_count]:
        token["is_counted"] = is_extended
        # Combinations of distinct components are distinct, so they bypass the hash set.
        token["hash_slot"] = len(buffer.hash_set)
    return token_count


@inline
def _add_numbers(parsed: ParsedValues, buffer: TokenBuffer, row: int, component_count: int) -> int:
    """Append the row's numbers to the components, without duplicates. Return their new count."""
    for value_index in range(parsed.row_starts[row], parsed.row_starts[row + 1]):
        value = parsed.values[value_index]
        if _is_number(value):
            name_end = write_component_name(parsed.text, value, buffer.name_scratch, 0)
            name_hash = hash_bytes(buffer.name_scratch, 0, name_end)
            set_component(parsed, buffer, component_count, value_index, name_hash)
            field_hash = buffer.components[component_count]["field_hash"]
            is_duplicate = False
            for other in buffer.components[:component_count]:
                is_duplicate |= other["hash"] == name_hash and other["field_hash"] == field_hash
            component_count += not is_duplicate
    return component_count


@inline
def _extend_hash(prefix_hash: np.uint64, component: StructRow) -> np.uint64:
    return combine_hash(combine_hash(prefix_hash, component["field_hash"]), component["hash"])


@inline
def _add_pairs(
    buffer: TokenBuffer,
    token_count: int,
    components: Array,
    max_distance: int,
    empty_hash: np.uint64,
) -> int:
    """Pair the components that are at most `max_distance` apart on the ring."""
    token_type = TokenType.FIELD_PAIR.value
    group_hash = hash_feature_group(token_type, empty_hash)
    for position, first in enumerate(components):
        prefix_hash = _extend_hash(group_hash, first)
        # The later components that are in range directly, then those in range by wrapping around.
        direct_end = min(position + max_distance + 1, len(components))
        wrapped_start = max(direct_end, len(components) - max_distance + position)
        for start, end in ((position + 1, direct_end), (wrapped_start, len(components))):
            for second in components[start:end]:
                write_token(
                    buffer,
                    token_count,
                    _extend_hash(prefix_hash, second),
                    token_type,
                    second["value_index"],
                    first["value_index"],
                    second["value_index"],
                )
                token_count += 1
    return token_count


@inline
def _add_triples(
    buffer: TokenBuffer, token_count: int, components: Array, empty_hash: np.uint64
) -> int:
    """Combine each three neighbors on the ring. Three components form only one triple."""
    token_type = TokenType.FIELD_TRIPLE.value
    group_hash = hash_feature_group(token_type, empty_hash)
    size = len(components)
    for position in range(size if size > 3 else size // 3):
        first = components[position]
        second = components[position + 1 - size * (position + 1 >= size)]
        third = components[position + 2 - size * (position + 2 >= size)]
        write_token(
            buffer,
            token_count,
            _extend_hash(_extend_hash(_extend_hash(group_hash, first), second), third),
            token_type,
            third["value_index"],
            first["value_index"],
            second["value_index"],
        )
        token_count += 1
    return token_count


@inline
def _sort_components(components: Array) -> None:
    """Shell-sort by field and value, so that pairs do not depend on the order of the JSON keys."""
    gap = len(components)
    while gap > 1:
        gap = gap // 3 + 1 if gap > 24 else 1
        for position in range(gap, len(components)):
            field_hash = components[position]["field_hash"]
            name_hash = components[position]["hash"]
            value_index = components[position]["value_index"]
            sort_key = _get_sort_key(components[position])
            while position >= gap and _get_sort_key(components[position - gap]) > sort_key:
                components[position] = components[position - gap]
                position -= gap
            components[position]["field_hash"] = field_hash
            components[position]["hash"] = name_hash
            components[position]["value_index"] = value_index


@inline
def _get_sort_key(component: StructRow) -> np.uint64:
    sort_key: np.uint64 = component["field_hash"] ^ (component["hash"] >> np.uint64(32))
    return sort_key
