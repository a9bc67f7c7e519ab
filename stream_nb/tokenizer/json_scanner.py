"""Kernels that locate the keys and values in valid JSON, and create no Python objects."""

from typing import NamedTuple

import numpy as np

from stream_nb.native.arrays import Array, BoolArray, Int64Array, StructArray, StructRow
from stream_nb.native.columns import Spans
from stream_nb.native.hashing import combine_hash, get_hash_slot, hash_bytes
from stream_nb.native.intrinsics import count_trailing_zeros, load_uint64
from stream_nb.native.jit import inline, kernel, subroutine, to_signed
from stream_nb.native.json_writer import get_items_size

#: One row per distinct key path. `parent` is the index of the enclosing key, or -1 for none.
#: `start` and `end` include the quotes. `successor` is the key that last followed this one, or -1.
KEY_DTYPE = np.dtype(
    [("hash", "u8"), ("parent", "i4"), ("start", "u4"), ("end", "u4"), ("successor", "i4")]
)

#: One row per scalar other than null. The scanner sets `form` to one of the lexical forms below.
#: `values.parse_values` replaces it with a `FORM_*` constant, and sets `code`.
VALUE_DTYPE = np.dtype(
    [("code", "u8"), ("start", "u4"), ("end", "u4"), ("field_index", "u4"), ("form", "u1")],
    align=True,
)

#: The lexical forms. A UNICODE_STRING contains escapes or non-ASCII characters, and becomes a
#: NORMALIZED_STRING once they are resolved. A boolean is scanned as an ASCII_STRING.
ASCII_STRING, UNICODE_STRING, NUMBER_LITERAL, NORMALIZED_STRING = range(4)
_NOT_A_VALUE = -1

#: The key count that reports a full array. The scan is then repeated with larger ones.
_OVERFLOW = -1
_GROWTH_FACTOR = 8
_INITIAL_KEY_CAPACITY = 512
_BYTES_PER_VALUE = 8

_QUOTE, _BACKSLASH, _COMMA, _COLON, _SPACE = b'"\\,: '
UNICODE_ESCAPE = ord("u")
_OBJECT_START, _OBJECT_END, _ARRAY_START, _ARRAY_END, _NULL_START, _FALSE_START = b"{}[]nf"
_LOW_BITS = np.uint64(0x0101010101010101)
_HIGH_BITS = np.uint64(0x8080808080808080)


class ScannedRows(NamedTuple):
    """The keys and values of JSON objects, as offsets into their buffer."""

    #: Rows of `VALUE_DTYPE`. A value's `field_index` is the index of its key.
    values: StructArray
    #: The index of each row's first value, followed by the number of values.
    row_starts: Int64Array
    #: Rows of `KEY_DTYPE`. A parent precedes its children.
    keys: StructArray
    #: A mask of the rows that exceed the maximum nesting depth. They have no values.
    is_too_deep: BoolArray


@kernel
def scan_json(rows: Spans, max_nesting: int) -> tuple[Array, Array, Array, Array]:
    """Return the fields of `ScannedRows` for `rows`, whose buffer must end with `PADDING`."""
    row_count = len(rows[1])
    total_size = get_items_size(rows)
    row_starts = np.zeros(row_count + 1, np.int64)
    is_too_deep = np.zeros(row_count, np.bool_)
    stack = np.empty((max_nesting + 1, 2), np.int64)
    key_capacity = _INITIAL_KEY_CAPACITY
    value_capacity = total_size // _BYTES_PER_VALUE + 1
    while True:
        values = np.empty(value_capacity, VALUE_DTYPE)
        keys = np.empty(key_capacity, KEY_DTYPE)
        key_table = np.zeros(2 * key_capacity, np.uint32)
        key_count = _scan_rows(rows, values, row_starts, keys, key_table, is_too_deep, stack)
        if key_count != _OVERFLOW:
            return values[: row_starts[row_count]], row_starts, keys[:key_count], is_too_deep
        key_capacity *= _GROWTH_FACTOR
        value_capacity = total_size // 2 + 1  # a value takes a byte, and is followed by another


@subroutine
def _scan_rows(
    rows: Spans,
    values: Array,
    row_starts: Array,
    keys: Array,
    key_table: Array,
    is_too_deep: Array,
    stack: Array,
) -> int:
    """Fill the results of `scan_json`, and return the number of keys, or `_OVERFLOW`.

    For each open object or array, `stack` holds its field index and whether it is an object.
    """
    text, starts, ends = rows
    value_count = 0
    key_count = 0
    previous_key = 0
    for row in range(len(is_too_deep)):
        offset = starts[row]
        end = ends[row]
        depth = 0
        field_index = -1
        expects_key = False
        while offset < end:
            byte = text[np.uint64(offset)]
            start = offset
            offset += 1
            form = _NOT_A_VALUE
            if byte == _QUOTE and expects_key:
                parent = stack[depth, 0]
                # Rows tend to have the same keys in the same order, which saves hashing them.
                field_index = keys[np.uint64(previous_key)]["successor"] if key_count else -1
                offset = -1
                if field_index >= 0:
                    offset = _match_key(text, start, end, parent, keys[np.uint64(field_index)])
                if offset < 0:
                    if key_count == len(keys):
                        return _OVERFLOW
                    offset = _scan_string(text, start + 1)[0]
                    field_index = _intern_key(
                        text, start, offset, parent, keys, key_table, key_count
                    )
                    key_count += field_index == key_count
                    keys[previous_key]["successor"] = field_index
                previous_key = field_index
                expects_key = False
                offset += text[np.uint64(offset)] == _COLON
                offset += text[np.uint64(offset)] == _SPACE
            elif byte == _QUOTE:
                offset, form = _scan_string(text, offset)
            elif byte == _COMMA:
                field_index = stack[depth, 0]
                expects_key = stack[depth, 1] != 0
                offset += text[np.uint64(offset)] == _SPACE
            elif byte == _COLON or byte <= _SPACE:
                continue
            elif byte == _OBJECT_START or byte == _ARRAY_START:  # noqa: SIM109
                depth += 1
                if depth == len(stack):
                    is_too_deep[row] = True
                    value_count = row_starts[row]
                    break
                expects_key = byte == _OBJECT_START
                stack[depth, 0] = field_index
                stack[depth, 1] = expects_key
            elif byte == _OBJECT_END or byte == _ARRAY_END:  # noqa: SIM109
                depth -= 1
            else:
                while _is_literal_byte(text[np.uint64(offset)]):
                    offset += 1
                if byte != _NULL_START:
                    # Digits and the minus sign sort before the first letters of false and true.
                    form = NUMBER_LITERAL if byte < _FALSE_START else ASCII_STRING
            if form >= 0:
                if value_count == len(values):
                    return _OVERFLOW
                is_quoted = byte == _QUOTE
                value = values[np.uint64(value_count)]
                value["start"] = start + is_quoted
                value["end"] = offset - is_quoted
                value["field_index"] = field_index
                value["form"] = form
                value_count += 1
        row_starts[row + 1] = value_count
    return key_count


@inline
def _match_key(text: Array, start: int, row_end: int, parent: int, key: StructRow) -> int:
    """Return the end of the key at `start` inside `parent` if it equals `key`, or else -1."""
    key_offset = to_signed(key["start"])
    end = start + to_signed(key["end"]) - key_offset
    if key["parent"] != parent or end > row_end:
        return -1
    while start + 8 < end:
        if load_uint64(text, start) != load_uint64(text, key_offset):
            return -1
        start += 8
        key_offset += 8
    difference = load_uint64(text, start) ^ load_uint64(text, key_offset)
    return end if count_trailing_zeros(difference) >= 8 * (end - start) else -1


@inline
def _is_literal_byte(byte: int) -> bool:
    return byte > _SPACE and byte != _COMMA and byte != _OBJECT_END and byte != _ARRAY_END


@inline
def _scan_string(text: Array, offset: int) -> tuple[int, int]:
    """Return the offset after the closing quote of the string at `offset`, and its lexical form."""
    high_bits = np.uint64(0)
    while True:
        chunk = load_uint64(text, offset)
        # The high bit marks the first quote or backslash. With neither, this skips 8 bytes.
        matches = (_match_byte(chunk, _QUOTE) | _match_byte(chunk, _BACKSLASH)) & _HIGH_BITS
        high_bits |= chunk & (matches ^ (matches - np.uint64(1)))  # up to that byte
        if not matches:
            offset += 8
            continue
        offset += count_trailing_zeros(matches) >> 3
        if text[np.uint64(offset)] == _QUOTE:
            return offset + 1, UNICODE_STRING if high_bits & _HIGH_BITS else ASCII_STRING
        high_bits = _HIGH_BITS
        while text[np.uint64(offset)] == _BACKSLASH:
            offset += 6 if text[np.uint64(offset + 1)] == UNICODE_ESCAPE else 2


@inline
def _match_byte(chunk: np.uint64, byte: int) -> np.uint64:
    """Set the high bit of the first byte of `chunk` that equals `byte`, and of no earlier byte."""
    difference = chunk ^ (_LOW_BITS * np.uint64(byte))
    return (difference - _LOW_BITS) & ~difference


@inline
def _intern_key(
    text: Array, start: int, end: int, parent: int, keys: Array, key_table: Array, key_count: int
) -> int:
    """Return the index in `keys` of the key `text[start:end]` inside `parent`.

    A new key is appended, so its index is `key_count`. `key_table` is a hash table with linear
    probing that holds each key's index plus 1, and 0 in an empty slot.
    """
    key_hash = combine_hash(np.uint64(parent), hash_bytes(text, start, end))
    hash_slot = get_hash_slot(key_hash, len(key_table))
    while key_table[hash_slot]:
        if keys[key_table[hash_slot] - 1]["hash"] == key_hash:
            return to_signed(key_table[hash_slot]) - 1
        hash_slot = hash_slot + 1 if hash_slot + 1 < len(key_table) else 0
    key_table[hash_slot] = key_count + 1
    key = keys[key_count]
    key["hash"] = key_hash
    key["parent"] = parent
    key["start"] = start
    key["end"] = end
    key["successor"] = -1
    return key_count
