"""Splits CSV and TSV into rows of cells, without a Python object for each cell.

Quoting follows the `csv` module with `skipinitialspace`. Tab- and pipe-separated files are often
written without quoting, so there a quote is text wherever only that reading fits the table.
"""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from stream_nb.errors import UsageError
from stream_nb.files.chunks import MAX_CHUNK_BYTES
from stream_nb.files.grids import SAMPLE_ROW_COUNT, UNCLOSED_QUOTE_DETAIL, CellRows, has_column
from stream_nb.files.source import TextBuffer
from stream_nb.native.arrays import ByteArray, Int64Array
from stream_nb.native.columns import StringColumn
from stream_nb.native.jit import inline, kernel, subroutine, to_signed

_DELIMITERS = "\t;,|"
_MIN_WINDOW_SIZE = 2**16
_TAB, _PIPE, _QUOTE, _SPACE, _LINE_FEED, _CARRIAGE_RETURN = b'\t|" \n\r'
#: Indexed by code point, as `str.strip` defines whitespace.
_IS_WHITESPACE = np.zeros(0x3001, np.bool_)
_IS_WHITESPACE[[code for code in range(len(_IS_WHITESPACE)) if chr(code).isspace()]] = True


class _Dialect(NamedTuple):
    delimiter: int
    #: The number of cells that a row should have, or 0 to expect as many as in the previous row.
    width: int
    max_row_size: int
    #: Whether the text reaches the end of the file.
    is_final: bool


class _Cells(NamedTuple):
    """Cell `index` is `text[starts[index] : ends[index]]`."""

    text: ByteArray
    starts: Int64Array
    ends: Int64Array


class DelimitedGrid:
    """The rows of delimited text. The delimiter is detected."""

    def __init__(self, text: TextBuffer, label_column: str, max_row_size: int) -> None:
        self._text = text
        self._max_row_size = max_row_size
        self._window_size = _MIN_WINDOW_SIZE
        self._line_number = 1
        samples = {
            delimiter: self._peek_rows(delimiter, 0, SAMPLE_ROW_COUNT)[0]
            for delimiter in _DELIMITERS
        }
        scores = {
            delimiter: _score_sample(sample, delimiter, label_column)
            for delimiter, sample in samples.items()
        }
        self._delimiter = max(scores, key=scores.__getitem__)
        self.delimiter: str | None = self._delimiter
        self.sample = samples[self._delimiter]
        if not self.sample:
            self._read_rows(0, 1)  # raises if the first row is too long
            raise UsageError("the file is empty")

    def read_chunks(self, first_row: int, width: int, max_rows: int) -> Iterator[CellRows]:
        self._read_rows(0, first_row)
        while self._text.data or not self._text.is_final:
            if rows := self._read_rows(width, max_rows):
                yield rows

    def _read_rows(self, width: int, max_rows: int) -> CellRows:
        """Consume up to `max_rows` rows. Raise UsageError if the first one is too long."""
        rows, size, line_count = self._peek_rows(self._delimiter, width, max_rows)
        if self._text.data and not size:
            if len(self._text.data[: self._max_row_size].splitlines()) > 1:
                raise UsageError(
                    f"line {self._line_number}: {UNCLOSED_QUOTE_DETAIL}, or the cell is too long"
                )
            raise UsageError(
                f"line {self._line_number} is longer than {self._max_row_size} bytes "
                "(--max-message-size)"
            )
        self._text.discard(size)
        self._line_number += line_count
        return rows

    def _peek_rows(self, delimiter: str, width: int, max_rows: int) -> tuple[CellRows, int, int]:
        """Return the next rows, with their size in bytes and their number of lines."""
        text = self._text
        while True:
            text.fill(self._window_size)
            dialect = _Dialect(ord(delimiter), width, self._max_row_size, text.is_final)
            cells = _Cells(
                np.empty(len(text.data), np.uint8), *np.empty((2, len(text.data) + 1), np.int64)
            )
            row_starts = np.zeros(max_rows + 1, np.int64)
            line_offsets = np.zeros(max_rows, np.int64)
            row_count, size, line_count = _split_rows(
                np.frombuffer(text.data, np.uint8), dialect, cells, row_starts, line_offsets
            )
            is_full = row_count == max_rows or size > MAX_CHUNK_BYTES
            if is_full or text.is_final or len(text.data) - size > self._max_row_size + 1:
                break
            self._window_size = 2 * len(text.data)
        cell_count = row_starts[row_count]
        rows = CellRows(
            StringColumn(
                cells.text[:size].tobytes(), cells.starts[:cell_count], cells.ends[:cell_count]
            ),
            row_starts[: row_count + 1],
            line_offsets[:row_count] + self._line_number,
        )
        return rows, size, line_count


def _score_sample(sample: CellRows, delimiter: str, label_column: str) -> tuple[bool, int, bool]:
    """Return a sort key that is highest for the most probable delimiter.

    That delimiter isolates `label_column`, and gives the most rows an equal width. A file with one
    column is treated as comma-separated.
    """
    split_rows = [cells for cells in sample.to_lists() if len(cells) > 1]
    return (
        any(has_column(cells, label_column) for cells in split_rows),
        max(Counter(map(len, split_rows)).values(), default=0),
        not split_rows and delimiter == ",",
    )


@kernel
def _split_rows(
    text: ByteArray,
    dialect: _Dialect,
    cells: _Cells,
    row_starts: Int64Array,
    line_offsets: Int64Array,
) -> tuple[int, int, int]:
    """Fill the last three arguments, and return the numbers of rows, bytes and lines consumed.

    This stops before a row that is too long, or that may continue after the end of `text`.
    """
    may_be_unquoted = dialect.delimiter == _TAB or dialect.delimiter == _PIPE
    width = dialect.width
    row_count = 0
    line_count = 0
    start = 0
    while start < len(text) and row_count < len(line_offsets):
        max_end = start + dialect.max_row_size
        limit = min(len(text), max_end + 1)
        first_cell = row_starts[row_count]
        end, cell_count, last_line_start, has_stray_quote = _split_row(
            text, start, limit, dialect.delimiter, _QUOTE, cells, first_cell
        )
        if end <= max_end and end + 1 >= len(text) and not dialect.is_final:
            break
        is_multiline = last_line_start > start
        is_suspect = has_stray_quote or cell_count != width
        if is_multiline and not is_suspect:
            is_suspect = _count_cells(text, last_line_start, dialect.delimiter) == width
        if may_be_unquoted and is_suspect and _count_cells(text, start, dialect.delimiter) == width:
            end, cell_count, last_line_start, has_stray_quote = _split_row(
                text, start, limit, dialect.delimiter, -1, cells, first_cell
            )
            is_multiline = False
        if end > max_end:
            break
        is_invalid = has_stray_quote and is_multiline
        content_size = 0
        for cell in range(first_cell, first_cell + cell_count):
            content_size += cells.ends[cell] - cells.starts[cell]
        if content_size or is_invalid:
            line_offsets[row_count] = line_count
            row_count += 1
            row_starts[row_count] = first_cell + (0 if is_invalid else cell_count)
            width = dialect.width or cell_count
        line_count += 1
        if is_multiline:
            for offset in range(start, end):
                line_count += _ends_line(text, offset)
        start = min(len(text), end + (1 if end == len(text) or _ends_line(text, end) else 2))
    return row_count, start, line_count


@subroutine
def _split_row(
    text: ByteArray, start: int, limit: int, delimiter: int, quote: int, cells: _Cells, cell: int
) -> tuple[int, int, int, bool]:
    """Write the row at `start` to `cells`, from index `cell` on. A `quote` of -1 matches nothing.

    Return the offset of the row's line break (or `limit`), its number of cells, the offset of its
    last line, and whether a quoted cell does not end with its closing quote.
    """
    first_cell = cell
    last_line_start = start
    has_stray_quote = False
    offset = start
    while True:
        while offset < limit and text[offset] == _SPACE:
            offset += 1
        # Unquoting only shortens a cell, so it keeps its offset in the output.
        cell_start = offset
        cell_end = offset
        is_quoted = offset < limit and text[offset] == quote
        if is_quoted:
            offset += 1
            while offset < limit:
                byte = text[np.uint64(offset)]
                if byte == quote:
                    if offset + 1 == limit or text[offset + 1] != quote:
                        break
                    offset += 1
                elif byte == _LINE_FEED or byte == _CARRIAGE_RETURN:  # noqa: SIM109
                    last_line_start = offset + 1
                cells.text[np.uint64(cell_end)] = byte
                cell_end += 1
                offset += 1
            if offset == limit:
                return limit, 0, limit, True
            offset += 1
        while offset < limit:
            byte = text[np.uint64(offset)]
            if byte == delimiter or byte == _LINE_FEED or byte == _CARRIAGE_RETURN:  # noqa: SIM109
                break
            has_stray_quote |= is_quoted and byte != _SPACE
            cells.text[np.uint64(cell_end)] = byte
            cell_end += 1
            offset += 1
        cells.starts[cell], cells.ends[cell] = _strip_whitespace(cells.text, cell_start, cell_end)
        cell += 1
        if offset == limit or text[offset] != delimiter:
            return offset, cell - first_cell, last_line_start, has_stray_quote
        offset += 1


@subroutine
def _count_cells(text: ByteArray, offset: int, delimiter: int) -> int:
    """Return the number of cells in the line at `offset`, if quotes are text."""
    cell_count = 1
    while offset < len(text) and text[offset] != _LINE_FEED and text[offset] != _CARRIAGE_RETURN:
        cell_count += text[offset] == delimiter
        offset += 1
    return cell_count


@inline
def _ends_line(text: ByteArray, offset: int) -> bool:
    """Return whether `text[offset]` is the last byte of a line break."""
    if text[offset] == _CARRIAGE_RETURN:
        return bool(offset + 1 == len(text) or text[offset + 1] != _LINE_FEED)
    return bool(text[offset] == _LINE_FEED)


@inline
def _strip_whitespace(text: ByteArray, start: int, end: int) -> tuple[int, int]:
    while start < end:
        size = _measure_whitespace(text, start, end)
        if not size:
            break
        start += size
    while start < end:
        last = end - 1
        while last > start and text[last] & 0xC0 == 0x80:
            last -= 1
        if not _measure_whitespace(text, last, end):
            break
        end = last
    return start, end


@inline
def _measure_whitespace(text: ByteArray, offset: int, end: int) -> int:
    """Return the size of the UTF-8 character at `offset` if it is whitespace, or else 0."""
    code = to_signed(text[offset])
    size = 1 + (code >= 0xC0) + (code >= 0xE0) + (code >= 0xF0)
    if size > 1:
        code &= 0x7F >> size
        for index in range(offset + 1, min(offset + size, end)):
            code = code << 6 | text[index] & 0x3F
    return size if code < len(_IS_WHITESPACE) and _IS_WHITESPACE[code] else 0
