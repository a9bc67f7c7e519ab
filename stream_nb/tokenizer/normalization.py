"""Kernels that copy scanned values out of their JSON: unescaped, normalized and case-folded."""

import numpy as np

from stream_nb.native.arrays import Array
from stream_nb.native.intrinsics import copy_bytes
from stream_nb.native.jit import inline, kernel, subroutine, to_signed
from stream_nb.native.json_writer import NEWLINE
from stream_nb.tokenizer.json_scanner import NORMALIZED_STRING, UNICODE_ESCAPE, UNICODE_STRING
from stream_nb.tokenizer.unicode import (
    COMBINING_CLASS_SHIFT,
    COMPOSES_BACKWARD,
    COMPOSES_FORWARD,
    IS_COMBINING_MARK,
    IS_MAPPED,
    MAX_EXPANSION,
    SIZE_SHIFT,
    WHITESPACE,
    decode_utf8,
    find_character_start,
    read_character,
)

#: Bytes are copied in chunks of this size, so a copy may read and write past its end.
_CHUNK_SIZE = 8
_UNDECIDED = -1
_BACKSLASH, _ESCAPE, _CONTROL_SEQUENCE_START = b"\\\x1b["
_UPPERCASE_A, _UPPERCASE_Z = b"AZ"
_LOWERCASE_BIT = 32
#: The character that each byte stands for after a backslash.
_ESCAPED_CHARACTERS = np.frombuffer(bytes.maketrans(b"bfnrt", b"\b\f\n\r\t"), np.uint8)


@kernel
def normalize_values(
    source: Array, values: Array, prefix: Array, mappings: Array, classes: Array, version: int
) -> tuple[Array, int]:
    """Return a text with `prefix`, the normalized `values` and padding, and the undecided count.

    Each value's offsets are changed from `source` to that text. An undecided value, which needs
    `Normalizer.normalize_strings`, keeps its offsets and remains a UNICODE_STRING.
    """
    capacity = len(prefix) + _CHUNK_SIZE
    for value in values:
        size = to_signed(value["end"]) - to_signed(value["start"])
        capacity += 1 + size * (MAX_EXPANSION if value["form"] == UNICODE_STRING else 1)
    text = np.empty(capacity, np.uint8)
    copy_bytes(prefix, 0, text, 0, len(prefix))
    end, undecided_count = _copy_values(
        source, values, text, len(prefix), mappings, classes, version
    )
    _lowercase_ascii(text[len(prefix) : end])
    return text[: end + _CHUNK_SIZE], undecided_count


@subroutine
def _copy_values(
    source: Array,
    values: Array,
    text: Array,
    offset: int,
    mappings: Array,
    classes: Array,
    version: int,
) -> tuple[int, int]:
    """Write `values` as lines from `offset` on. Return the end offset and the undecided count."""
    undecided_count = 0
    for value in values:
        source_start = to_signed(value["start"])
        source_end = to_signed(value["end"])
        start = offset
        end = offset + source_end - source_start
        if value["form"] == UNICODE_STRING:
            end = _map_string(source, source_start, source_end, text, offset, mappings, version)
            if end == _UNDECIDED:
                undecided_count += 1
                continue
            start, end = _trim_whitespace(text, start, end, classes)
            value["form"] = NORMALIZED_STRING
        elif end - start <= _CHUNK_SIZE:
            copy_bytes(source, source_start, text, start, _CHUNK_SIZE)  # one load and one store
        else:
            copy_bytes(source, source_start, text, start, end - start)
        value["start"] = start
        value["end"] = end
        text[np.uint64(end)] = NEWLINE  # so that no number continues into the next value
        offset = end + 1
    return offset, undecided_count


@subroutine
def _lowercase_ascii(text: Array) -> None:
    for offset in range(len(text)):
        is_uppercase = (text[offset] >= _UPPERCASE_A) * (text[offset] <= _UPPERCASE_Z)
        text[offset] |= is_uppercase * _LOWERCASE_BIT


@subroutine
def _map_string(
    source: Array, offset: int, end: int, text: Array, text_end: int, mappings: Array, version: int
) -> int:
    """Append the mapping of each character of `source[offset:end]`, and return the new `text_end`.

    Return `_UNDECIDED` if a character has no mapping, or may interact with a preceding one.
    """
    previous_combining_class = 0
    may_compose = False
    while offset < end:
        code_point, offset = _read_code_point(source, offset)
        if code_point == _ESCAPE and version >= 2:
            offset = _skip_control_sequence(source, offset, end)
            if offset == _UNDECIDED:
                return _UNDECIDED
            continue
        mapping = mappings[np.uint64(code_point)]
        if not mapping & IS_MAPPED or (mapping & COMPOSES_BACKWARD and may_compose):
            return _UNDECIDED
        size = mapping >> SIZE_SHIFT & 7
        if size == 0:
            continue
        combining_class = mapping >> COMBINING_CLASS_SHIFT & 0xFF
        is_mark = mapping & IS_COMBINING_MARK != 0
        if is_mark and combining_class < previous_combining_class:
            return _UNDECIDED
        previous_combining_class = combining_class
        may_compose = (mapping & COMPOSES_FORWARD != 0) | (is_mark & may_compose)
        copy_bytes(mappings, code_point, text, text_end, _CHUNK_SIZE)
        text_end += size
    return text_end


@inline
def _read_code_point(source: Array, offset: int) -> tuple[int, int]:
    """Return the code point at `offset` of a valid JSON string, and its end offset."""
    if source[np.uint64(offset)] != _BACKSLASH:
        return decode_utf8(source, offset)
    if source[np.uint64(offset + 1)] != UNICODE_ESCAPE:
        return to_signed(_ESCAPED_CHARACTERS[source[np.uint64(offset + 1)]]), offset + 2
    code_unit = _parse_code_unit(source, offset + 2)
    is_high_surrogate = code_unit & 0xFC00 == 0xD800
    if is_high_surrogate and source[offset + 6] == _BACKSLASH:
        low_bits = _parse_code_unit(source, offset + 8) & 0x3FF
        return 0x10000 + ((code_unit & 0x3FF) << 10 | low_bits), offset + 12
    return code_unit, offset + 6


@inline
def _parse_code_unit(source: Array, offset: int) -> int:
    """Return the value of the four hexadecimal digits at `offset`."""
    code_unit = 0
    for index in range(4):
        digit = to_signed(source[np.uint64(offset + index)])
        code_unit = code_unit << 4 | ((digit & 15) + 9 * (digit >> 6)) & 15
    return code_unit


@subroutine
def _skip_control_sequence(source: Array, offset: int, end: int) -> int:
    """Return the end of the `[`, the parameters and the final byte at `offset`, or `_UNDECIDED`."""
    if source[offset] != _CONTROL_SEQUENCE_START:
        return _UNDECIDED
    offset += 1
    while offset < end:
        code_point, offset = _read_code_point(source, offset)
        if not 0x30 <= code_point <= 0x3F:
            return offset if 0x40 <= code_point <= 0x7E else _UNDECIDED
    return _UNDECIDED


@inline
def _trim_whitespace(text: Array, start: int, end: int, classes: Array) -> tuple[int, int]:
    while start < end:
        character_class, next_start = read_character(text, start, classes)
        if character_class != WHITESPACE:
            break
        start = next_start
    while start < end:
        last_start = find_character_start(text, end - 1)
        if read_character(text, last_start, classes)[0] != WHITESPACE:
            break
        end = last_start
    return start, end
