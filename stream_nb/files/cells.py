"""Infers which cells of a table are numbers, and rewrites them as JSON.

A kernel settles plain numbers and plain text. Python parses only the distinct remaining cells.
"""

from collections.abc import Mapping
from dataclasses import replace

import msgspec
import numpy as np

from stream_nb.files.numbers import ColumnSample, NumberParser
from stream_nb.messages.json_rows import CellMatrix
from stream_nb.native.arrays import BoolArray, ByteArray, Int64Array
from stream_nb.native.columns import BytesColumn, Spans
from stream_nb.native.jit import inline, kernel
from stream_nb.native.numbers import is_digit

# The form of a cell. _FRACTION has a decimal point that cannot be a group separator. _UNDECIDED
# may be a number in another notation. _SETTLED is empty or is a worksheet's number.
_SETTLED, _TEXT, _INTEGER, _FRACTION, _UNDECIDED = range(5)

_ZERO, _MINUS, _POINT, _LOWERCASE_A, _LOWERCASE_Z = b"0-.az"
_LOWERCASE_BIT = 32
#: The first byte of a full-width digit.
_FULL_WIDTH_LEAD_BYTE = 0xEF
#: A float64 prints a number of up to this many characters with the same digits.
_MAX_PLAIN_NUMBER_SIZE = 15
_MAX_UNDECIDED_SIZE = 64
_MAX_UNDECIDED_LETTERS = 8

_encode_json = msgspec.json.Encoder().encode


def infer_numbers(
    matrix: CellMatrix,
    column_names: Mapping[int, str],
    number_parser: NumberParser,
    line_numbers: Int64Array,
) -> CellMatrix:
    """Return `matrix` with the numbers of the columns in `column_names` as JSON.

    Raise UsageError if a column's decimal mark is ambiguous or inconsistent.
    """
    forms = np.zeros(matrix.starts.shape[::-1], np.uint8)  # by column, then row
    inferred = replace(
        matrix, starts=matrix.starts.copy(), ends=matrix.ends.copy(), is_json=matrix.is_json.copy()
    )
    cells = (np.frombuffer(matrix.buffer, np.uint8), inferred.starts, inferred.ends)
    _classify_cells(cells, np.array(list(column_names), np.int64), inferred.is_json, forms)
    samples = {
        column: _sample_column(matrix, column, name, forms[column], line_numbers)
        for column, name in column_names.items()
    }
    buffers = [matrix.buffer]
    buffer_size = len(matrix.buffer)
    for column, numbers in number_parser.parse_columns(samples).items():
        if numbers:
            undecided_cells = samples[column].undecided_cells
            values = map(numbers.get, undecided_cells, undecided_cells, strict=True)
            texts = BytesColumn.from_items(list(map(_encode_json, values)))
            rows = np.flatnonzero(forms[column] == _UNDECIDED)
            inferred.starts[rows, column] = texts.starts + buffer_size
            inferred.ends[rows, column] = texts.ends + buffer_size
            inferred.is_json[rows, column] = True
            buffers.append(texts.buffer)
            buffer_size += len(texts.buffer)
    return replace(inferred, buffer=b"".join(buffers))


def _sample_column(
    matrix: CellMatrix, column: int, name: str, forms: ByteArray, line_numbers: Int64Array
) -> ColumnSample:
    cells = matrix.get_column(column)
    undecided_rows = np.flatnonzero(forms == _UNDECIDED)
    return ColumnSample(
        name,
        first_line_number=int(line_numbers[0]),
        undecided_cells=list(cells.take(undecided_rows)),
        undecided_line_numbers=line_numbers[undecided_rows],
        cells=cells,
        is_text=forms == _TEXT,
        is_number=(forms == _INTEGER) | (forms == _FRACTION),
        has_decimal_point=bool((forms == _FRACTION).any()),
    )


@kernel
def _classify_cells(
    cells: Spans, columns: Int64Array, is_json: BoolArray, forms: ByteArray
) -> None:
    """Set the `forms` of `columns`. Mark plain numbers as JSON, and drop their trailing zeros."""
    buffer, starts, ends = cells
    for row in range(len(starts)):
        for column in columns:
            start = starts[row, column]
            end = ends[row, column]
            if start == end or is_json[row, column]:
                continue
            form = _classify_number(buffer, start, end)
            if form == _UNDECIDED:
                form = _classify_text(buffer, start, end)
            else:
                is_json[row, column] = True
            while form == _FRACTION and buffer[end - 1] == _ZERO and buffer[end - 2] != _POINT:
                end -= 1
            ends[row, column] = end
            forms[column, row] = form


@inline
def _classify_number(buffer: ByteArray, start: int, end: int) -> int:
    """Return _INTEGER or _FRACTION if JSON writes the cell's number with the cell's digits."""
    first_digit = start + (buffer[start] == _MINUS)
    point = first_digit
    while point < end and is_digit(buffer[point]):
        point += 1
    if point == first_digit or end - start > _MAX_PLAIN_NUMBER_SIZE:
        return _UNDECIDED
    is_below_one = buffer[first_digit] == _ZERO
    if is_below_one and point > first_digit + 1:
        return _UNDECIDED
    if point == end:
        return _UNDECIDED if is_below_one and first_digit > start else _INTEGER
    leading_zero_count = 0
    for offset in range(point + 1, end):
        if not is_digit(buffer[offset]):
            return _UNDECIDED
        leading_zero_count += buffer[offset] == _ZERO and offset == point + 1 + leading_zero_count
    fraction_size = end - point - 1
    may_be_grouped = fraction_size == 3 and point - first_digit <= 3 and not is_below_one
    needs_exponent = is_below_one and 4 <= leading_zero_count < fraction_size
    if buffer[point] != _POINT or not fraction_size or may_be_grouped or needs_exponent:
        return _UNDECIDED
    return _FRACTION


@inline
def _classify_text(buffer: ByteArray, start: int, end: int) -> int:
    """Return _TEXT if the cell cannot be an amount, or else _UNDECIDED."""
    if end - start > _MAX_UNDECIDED_SIZE:
        return _TEXT
    digit_count = 0
    letter_count = 0
    for offset in range(start, end):
        digit_count += is_digit(buffer[offset]) or buffer[offset] == _FULL_WIDTH_LEAD_BYTE
        letter_count += _LOWERCASE_A <= buffer[offset] | _LOWERCASE_BIT <= _LOWERCASE_Z
    starts_with_letter = _LOWERCASE_A <= buffer[start] | _LOWERCASE_BIT <= _LOWERCASE_Z
    is_code = starts_with_letter and digit_count + letter_count == end - start
    is_text = is_code or not digit_count or letter_count > _MAX_UNDECIDED_LETTERS
    return _TEXT if is_text else _UNDECIDED
