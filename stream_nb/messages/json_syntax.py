"""Subroutines that read the tokens of untrusted JSON (RFC 8259), and validate UTF-8.

A `skip_` function returns the offset after its token, or INVALID. No result depends on the bytes
from `end` on, and no load passes the end of `text`, so a buffer needs no padding.
"""

from typing import Any

import numpy as np
from llvmlite import ir  # type: ignore[import-untyped]
from numba import types
from numba.core import cgutils

from stream_nb.native.arrays import BoolArray, ByteArray
from stream_nb.native.columns import Spans
from stream_nb.native.intrinsics import copy_bytes, count_trailing_zeros
from stream_nb.native.jit import inline, intrinsic, kernel, subroutine, to_signed
from stream_nb.native.numbers import is_digit

INVALID = -1

QUOTE, BACKSLASH, COMMA, COLON, MINUS, DECIMAL_POINT, ZERO = b'"\\,:-.0'
OBJECT_START, OBJECT_END, ARRAY_START, NULL_START = b"{}[n"
_SPACE, _TAB, _NEWLINE, _CARRIAGE_RETURN, _PLUS = b" \t\n\r+"
_TRUE_START, _FALSE_START, _EXPONENT_MARKER, _UNICODE_ESCAPE, _LOWERCASE_A = b"tfeua"
_LOWERCASE_BIT = 0x20
_NULL, _TRUE, _FALSE = (int.from_bytes(word, "little") for word in (b"null", b"true", b"false"))

#: Maps the byte after a backslash to the byte that the escape stands for, or to 0.
_ESCAPED_BYTES = np.zeros(256, np.uint8)
_ESCAPED_BYTES[list(b'"\\/bfnrt')] = list(b'"\\/\b\f\n\r\t')

_VECTOR_SIZE = 16
_BYTE_VECTOR = ir.VectorType(ir.IntType(8), _VECTOR_SIZE)


def _load_vector(context: Any, builder: Any, text_type: Any, text: Any, offset: Any) -> Any:
    array = context.make_array(text_type)(context, builder, text)
    if context.enable_boundscheck:
        for index in (offset, builder.add(offset, offset.type(_VECTOR_SIZE - 1))):
            cgutils.do_boundscheck(context, builder, index, array.nitems)  # type: ignore[no-untyped-call]
    pointer = builder.bitcast(builder.gep(array.data, [offset]), _BYTE_VECTOR.as_pointer())
    return builder.load(pointer, align=1)


def _pack_mask(builder: Any, matches: Any) -> Any:
    return builder.zext(builder.bitcast(matches, ir.IntType(_VECTOR_SIZE)), ir.IntType(64))


@intrinsic
def _match_string_stops(_typing_context: Any, text: Any, _offset: Any) -> Any:
    """Return a bit for each quote, backslash and control character in 16 bytes from `offset`."""

    def generate_code(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        vector = _load_vector(context, builder, text, *arguments)
        matches = builder.icmp_unsigned("<", vector, _BYTE_VECTOR(_SPACE))
        for byte in (QUOTE, BACKSLASH):
            matches = builder.or_(matches, builder.icmp_unsigned("==", vector, _BYTE_VECTOR(byte)))
        return _pack_mask(builder, matches)

    return types.uint64(text, types.int64), generate_code


@intrinsic
def _match_unprintable(_typing_context: Any, text: Any, _offset: Any) -> Any:
    """Return a bit for each control character and non-ASCII byte in 16 bytes from `offset`."""

    def generate_code(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        vector = _load_vector(context, builder, text, *arguments)
        return _pack_mask(builder, builder.icmp_signed("<", vector, _BYTE_VECTOR(_SPACE)))

    return types.uint64(text, types.int64), generate_code


@inline
def get_byte(text: ByteArray, offset: int, end: int) -> int:
    """Return `text[offset]`, or 0 from `end` on. No JSON token contains that byte."""
    return to_signed(text[np.uint64(offset)]) if offset < end else 0


@inline
def copy_span(text: ByteArray, start: int, end: int, output: ByteArray, offset: int) -> int:
    """Copy `text[start:end]` to `output[offset:]`, and return the end offset."""
    size = to_signed(end) - to_signed(start)
    if size <= 0:
        return offset
    # NUMBA_BOUNDSCHECK covers this assignment, but not `copy_bytes`.
    output[np.uint64(offset + size - 1)] = text[np.uint64(end - 1)]
    copy_bytes(text, start, output, offset, size)
    return offset + size


@inline
def skip_whitespace(text: ByteArray, offset: int, end: int) -> tuple[int, int]:
    """Return the offset of the next byte that is not whitespace, and that byte."""
    while True:
        byte = get_byte(text, offset, end)
        if byte > _SPACE or byte not in (_SPACE, _NEWLINE, _TAB, _CARRIAGE_RETURN):
            return offset, byte
        offset += 1


@inline
def _find_string_stop(text: ByteArray, offset: int, end: int) -> int:
    """Return the offset of the next quote, backslash or control character, or at least `end`."""
    while offset < end and offset + _VECTOR_SIZE <= len(text):
        matches = _match_string_stops(text, offset)
        if matches:
            return offset + to_signed(count_trailing_zeros(matches))
        offset += _VECTOR_SIZE
    while True:
        byte = get_byte(text, offset, end)
        if byte < _SPACE or byte == QUOTE or byte == BACKSLASH:  # noqa: SIM109
            return offset
        offset += 1


@inline
def skip_string(text: ByteArray, offset: int, end: int) -> int:
    """Skip the string whose opening quote is at `offset`. Its bytes need not be UTF-8."""
    offset += 1
    while offset != INVALID:
        offset = _find_string_stop(text, offset, end)
        byte = get_byte(text, offset, end)
        if byte == QUOTE:
            return offset + 1
        offset = _read_escape(text, offset, end)[1] if byte == BACKSLASH else INVALID
    return INVALID


@subroutine
def _read_escape(text: ByteArray, offset: int, end: int) -> tuple[int, int]:
    """Return the code point of the escape at `offset`, and its end offset or INVALID."""
    byte = to_signed(_ESCAPED_BYTES[get_byte(text, offset + 1, end)])
    if byte:
        return byte, offset + 2
    first = _read_code_unit(text, offset, end)
    if first >> 11 != 0xD800 >> 11:
        return first, INVALID if first == INVALID else offset + 6
    second = _read_code_unit(text, offset + 6, end)
    if first >= 0xDC00 or second >> 10 != 0xDC00 >> 10:
        return 0, INVALID
    return 0x10000 + ((first & 0x3FF) << 10) + (second & 0x3FF), offset + 12


@inline
def _read_code_unit(text: ByteArray, offset: int, end: int) -> int:
    r"""Return the value of the `\uXXXX` at `offset`, or INVALID."""
    if offset + 6 > end or text[offset] != BACKSLASH or text[offset + 1] != _UNICODE_ESCAPE:
        return INVALID
    code_unit = 0
    for index in range(offset + 2, offset + 6):
        byte = get_byte(text, index, end)
        letter = (byte | _LOWERCASE_BIT) - _LOWERCASE_A
        if not (is_digit(byte) or 0 <= letter < 6):
            return INVALID
        code_unit = code_unit << 4 | (byte - ZERO if is_digit(byte) else letter + 10)
    return code_unit


@subroutine
def write_unescaped(text: ByteArray, start: int, end: int, output: ByteArray, offset: int) -> int:
    """Write the content of the valid string `text[start:end]`, and return the end offset."""
    start += 1
    while True:
        stop = _find_string_stop(text, start, end)
        offset = copy_span(text, start, stop, output, offset)
        if text[stop] == QUOTE:
            return offset
        code_point, start = _read_escape(text, stop, end)
        tail_size = (code_point >= 0x80) + (code_point >= 0x800) + (code_point >= 0x10000)
        lead_bits = (0xFF80 >> tail_size) & 0xFF if tail_size else 0
        output[offset] = lead_bits | code_point >> 6 * tail_size
        for index in range(1, tail_size + 1):
            output[offset + index] = 0x80 | (code_point >> 6 * (tail_size - index)) & 0x3F
        offset += tail_size + 1


@inline
def skip_digits(text: ByteArray, offset: int, end: int) -> int:
    """Skip one or more digits."""
    start = offset
    while is_digit(get_byte(text, offset, end)):
        offset += 1
    return offset if offset > start else INVALID


@inline
def skip_literal(text: ByteArray, offset: int, end: int) -> int:
    """Skip a number, `true`, `false` or `null`."""
    byte = get_byte(text, offset, end)
    if byte >= _FALSE_START:
        word = _TRUE if byte == _TRUE_START else _FALSE if byte == _FALSE_START else _NULL
        while word:
            if get_byte(text, offset, end) != word & 0xFF:
                return INVALID
            word >>= 8
            offset += 1
        return offset
    offset += byte == MINUS
    offset = offset + 1 if get_byte(text, offset, end) == ZERO else skip_digits(text, offset, end)
    if offset != INVALID and get_byte(text, offset, end) == DECIMAL_POINT:
        offset = skip_digits(text, offset + 1, end)
    if offset != INVALID and get_byte(text, offset, end) | _LOWERCASE_BIT == _EXPONENT_MARKER:
        sign = get_byte(text, offset + 1, end)
        offset = skip_digits(text, offset + 1 + (sign == MINUS) + (sign == _PLUS), end)
    return offset


@inline
def skip_character(text: ByteArray, offset: int, end: int) -> int:
    """Skip one UTF-8 character. Overlong forms and surrogates are INVALID."""
    lead = get_byte(text, offset, end)
    if lead < 0x80:
        return offset + 1
    second = get_byte(text, offset + 1, end)
    if lead < 0xE0:
        return offset + 2 if lead >= 0xC2 and second >> 6 == 2 else INVALID
    if second >> 6 != 2 or get_byte(text, offset + 2, end) >> 6 != 2:
        return INVALID
    prefix = lead << 8 | second
    if lead < 0xF0:
        return offset + 3 if prefix >= 0xE0A0 and not 0xEDA0 <= prefix <= 0xEDBF else INVALID
    is_valid = 0xF090 <= prefix <= 0xF48F and get_byte(text, offset + 3, end) >> 6 == 2
    return offset + 4 if is_valid else INVALID


@subroutine
def inspect_span(text: ByteArray, offset: int, end: int) -> tuple[bool, bool]:
    """Return whether `text[offset:end]` is not UTF-8, and whether it has a line break."""
    has_line_break = False
    while offset < end:
        byte = text[np.uint64(offset)]
        if _SPACE <= byte < 0x80 and offset + _VECTOR_SIZE <= len(text):
            matches = _match_unprintable(text, offset)
            offset += to_signed(count_trailing_zeros(matches)) if matches else _VECTOR_SIZE
        else:
            has_line_break |= byte in (_NEWLINE, _CARRIAGE_RETURN)
            offset = skip_character(text, offset, end)
            if offset == INVALID:
                return True, True
    return False, has_line_break


@kernel
def inspect_items(column: Spans, is_not_utf8: BoolArray) -> bool:
    """Fill the mask `is_not_utf8`, and return whether any item may have a line break."""
    text, starts, ends = column
    has_line_break = False
    for row in range(len(starts)):
        is_not_utf8[row], row_has_line_break = inspect_span(text, starts[row], ends[row])
        has_line_break |= row_has_line_break
    return has_line_break
