"""Normalizes selected values to text, so that 1, 1.0 and "1" are equal."""

from collections.abc import Callable
from typing import NamedTuple, cast

import numpy as np

from stream_nb.errors import InvalidMessageError
from stream_nb.messages.interning import intern_items
from stream_nb.messages.json_documents import JsonDocuments, prefetch_text
from stream_nb.messages.json_syntax import (
    ARRAY_START,
    BACKSLASH,
    DECIMAL_POINT,
    INVALID,
    MINUS,
    OBJECT_START,
    QUOTE,
    ZERO,
    copy_span,
    get_byte,
    inspect_span,
    skip_character,
    skip_digits,
    write_unescaped,
)
from stream_nb.messages.row_errors import NOT_UTF8_ERROR, RowChecks
from stream_nb.native.arrays import Array, BoolArray, ByteArray, Int64Array, StructArray
from stream_nb.native.columns import NullableBytesColumn, Spans
from stream_nb.native.jit import inline, kernel, subroutine, to_signed
from stream_nb.native.numbers import is_digit

#: Precedes the JSON of an object or array, which therefore equals no UTF-8 text.
CONTAINER_MARKER = 0xFF

# A number with a larger decimal exponent keeps its source text, so 1e999999999 is not expanded.
_MAX_EXPONENT = 300
# Python's limit on converting text to an integer.
_MAX_INTEGER_SIZE = 4300
_HEX_DIGITS = np.frombuffer(b"0123456789abcdef", np.uint8)
_HEX_ESCAPE = ord("x")

#: The error for each nonzero status of `format_values`.
STATUS_ERRORS = {
    1: NOT_UTF8_ERROR,
    2: InvalidMessageError("not-json", f"an integer has more than {_MAX_INTEGER_SIZE} digits"),
}
_NOT_UTF8, _INTEGER_TOO_LONG = STATUS_ERRORS


class InternedValues[T](NamedTuple):
    """A column with few distinct values. A row's value is `values[codes[row]]`."""

    values: list[T | None]
    codes: Int64Array

    def build_truthy_mask(self) -> BoolArray:
        return np.array([*map(bool, self.values)], np.bool_)[self.codes]

    def list_values(self, mask: BoolArray) -> list[T | None]:
        """Return each row's value, or None where `mask` is not set. Equal values are one object."""
        objects: Array = np.array([*self.values, None], object)
        return cast("list[T | None]", objects[np.where(mask, self.codes, -1)].tolist())


def format_values(
    documents: JsonDocuments, node_indexes: Int64Array
) -> tuple[NullableBytesColumn, ByteArray]:
    """Return the canonical text of each node, and its status. A negative index gives None.

    >>> from stream_nb.native.columns import BytesColumn
    >>> column = BytesColumn.from_items([rb'[1, "\\u0031", true, 1.0, 2.50, 1e3]'])
    >>> list(format_values(JsonDocuments.parse(column, 1), np.arange(1, 7))[0])
    [b'1', b'1', b'true', b'1', b'2.5', b'1000']
    """
    text = documents.text
    output = np.empty(_get_max_formatted_size(text, documents.nodes, node_indexes), np.uint8)
    starts = np.empty(len(node_indexes), np.int64)
    ends = np.empty(len(node_indexes), np.int64)
    statuses = np.zeros(len(node_indexes), np.uint8)
    size = _format_nodes(
        text,
        documents.nodes,
        node_indexes,
        documents.is_one_line_utf8,
        output,
        starts,
        ends,
        statuses,
    )
    return NullableBytesColumn(output[:size].tobytes(), starts, ends), statuses


def escape_invalid_utf8(column: NullableBytesColumn) -> NullableBytesColumn:
    r"""Return `column` with `\xNN` for each byte that is not part of a UTF-8 character."""
    sizes = column.sizes
    output = np.empty(4 * sizes.clip(0).sum(), np.uint8)
    bounds = np.zeros(len(column) + 1, np.int64)
    _escape_items(column.spans, output, bounds)
    buffer = output[: bounds[-1]].tobytes()
    return NullableBytesColumn(buffer, bounds[:-1], bounds[1:] - (sizes < 0))


def parse_distinct[T](
    column: NullableBytesColumn, parse: Callable[[bytes], T | InvalidMessageError]
) -> tuple[InternedValues[T], RowChecks]:
    """Call `parse` once for each distinct item. A null or invalid item gives None."""
    codes, first_rows = intern_items(column)
    results = [None if item is None else parse(item) for item in column.take(first_rows)]
    errors = dict.fromkeys(result for result in results if isinstance(result, InvalidMessageError))
    checks = [(np.array([result is error for result in results])[codes], error) for error in errors]
    values = [None if isinstance(result, InvalidMessageError) else result for result in results]
    return InternedValues(values, codes), checks


class NameParser:
    """Parses a label or a labeller of at most `max_size` bytes."""

    def __init__(self, noun: str, max_size: int, *, is_json: bool) -> None:
        self._max_size = max_size
        self._is_json = is_json
        self._type_error = InvalidMessageError(
            "bad-label", f"a {noun} must be a string, a number or a boolean"
        )
        self._size_error = InvalidMessageError(
            "label-too-long", f"the {noun} is longer than {max_size} bytes (--max-name-size)"
        )

    def parse_name(self, text: bytes) -> str | InvalidMessageError | None:
        if self._is_json and text and text[0] == CONTAINER_MARKER:
            return self._type_error
        try:
            name = text.decode().strip()
        except UnicodeDecodeError:
            return NOT_UTF8_ERROR
        return self._size_error if len(name.encode()) > self._max_size else name or None


@inline
def _is_number(first_byte: int) -> bool:
    return is_digit(first_byte) or first_byte == MINUS


@kernel
def _get_max_formatted_size(text: ByteArray, nodes: StructArray, node_indexes: Int64Array) -> int:
    size = 0
    for index in node_indexes:
        if index >= 0:
            start = to_signed(nodes[index]["start"])
            end = to_signed(nodes[index]["end"])
            size += end - start + 1
            if _is_number(to_signed(text[start])):
                is_integer = skip_digits(text, start + (text[start] == MINUS), end) == end
                size += 0 if is_integer else _MAX_EXPONENT
    return size


@kernel
def _format_nodes(
    text: ByteArray,
    nodes: StructArray,
    node_indexes: Int64Array,
    is_utf8: bool,
    output: ByteArray,
    starts: Int64Array,
    ends: Int64Array,
    statuses: ByteArray,
) -> int:
    offset = to_signed(0)
    for row in range(len(node_indexes)):
        starts[row] = offset
        if node_indexes[row] < 0:
            ends[row] = offset - 1
            continue
        start = to_signed(nodes[node_indexes[row]]["start"])
        end = to_signed(nodes[node_indexes[row]]["end"])
        prefetch_text(text, nodes, node_indexes[row])
        first_byte = to_signed(text[start])
        if not is_utf8 and inspect_span(text, start, end)[0]:
            statuses[row] = _NOT_UTF8
        if first_byte == QUOTE:
            offset = write_unescaped(text, start, end, output, offset)
        elif _is_number(first_byte):
            offset, statuses[row] = _write_number(text, start, end, output, offset)
        else:
            output[offset] = CONTAINER_MARKER
            offset += first_byte in (OBJECT_START, ARRAY_START)
            offset = copy_span(text, start, end, output, offset)
        ends[row] = offset
    return offset


@inline
def _parse_exponent(text: ByteArray, start: int, end: int) -> int:
    """Return the signed integer `text[start:end]`, saturated at 2**40, or 0 if it is empty."""
    magnitude = 0
    for offset in range(start, end):
        if is_digit(text[offset]):
            magnitude = min(10 * magnitude + text[offset] - ZERO, 2**40)
    return -magnitude if get_byte(text, start, end) == MINUS else magnitude


@subroutine
def _write_number(
    text: ByteArray, start: int, end: int, output: ByteArray, offset: int
) -> tuple[int, int]:
    """Write a number exactly, without an exponent or excess zeros. Return the end and status."""
    is_negative = text[start] == MINUS
    first = start + is_negative
    point = skip_digits(text, first, end)
    has_fraction = get_byte(text, point, end) == DECIMAL_POINT
    last = skip_digits(text, point + 1, end) if has_fraction else point
    exponent = _parse_exponent(text, last + 1, end)
    while first < last and text[first] <= ZERO:  # the decimal point sorts before the digits
        first += 1
    if first == last:
        output[offset] = ZERO
        return offset + 1, 0
    # The power of ten of the first significant digit.
    first_power = exponent + point - first - (first < point)
    if point == end or abs(first_power) > _MAX_EXPONENT:
        is_too_long = point == end and end - start > _MAX_INTEGER_SIZE
        return copy_span(text, start, end, output, offset), _INTEGER_TOO_LONG * is_too_long
    while text[last - 1] <= ZERO:
        last -= 1
    output[offset] = MINUS
    offset += is_negative
    power = max(first_power, 0)
    while first < last or power >= 0:
        if power == -1:
            output[offset] = DECIMAL_POINT
            offset += 1
        output[offset] = ZERO
        if power <= first_power and first < last:
            first += first == point
            output[offset] = text[first]
            first += 1
        offset += 1
        power -= 1
    return offset, 0


@kernel
def _escape_items(column: Spans, output: ByteArray, bounds: Int64Array) -> None:
    text, starts, ends = column
    size = 0
    for row in range(len(starts)):
        character_end = starts[row]
        for offset in range(starts[row], ends[row]):
            if offset >= character_end:
                character_end = skip_character(text, offset, ends[row])
            if character_end == INVALID:
                output[size] = BACKSLASH
                output[size + 1] = _HEX_ESCAPE
                output[size + 2] = _HEX_DIGITS[text[offset] >> 4]
                output[size + 3] = _HEX_DIGITS[text[offset] & 15]
                size += 4
            else:
                output[size] = text[offset]
                size += 1
        bounds[row + 1] = size
