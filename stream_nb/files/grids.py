"""Rows of cells with line numbers, as the CSV and xlsx readers provide them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Protocol

from stream_nb.native.arrays import BoolArray, Int64Array
from stream_nb.native.columns import StringColumn

#: The number of rows from which the delimiter and the header are detected.
SAMPLE_ROW_COUNT = 200
UNCLOSED_QUOTE_DETAIL = 'a cell opens a quote (") that is not closed where the cell ends'


@dataclass(frozen=True)
class CellRows:
    """Consecutive non-empty rows, which may differ in width."""

    #: The cells of all rows, without surrounding whitespace.
    cells: StringColumn
    #: The index of each row's first cell, followed by the number of cells. A row without cells has
    #: an unclosed quote.
    row_starts: Int64Array
    line_numbers: Int64Array
    #: By cell, for a worksheet: whether the cell is a number, in JSON notation.
    is_number: BoolArray | None = None

    def __len__(self) -> int:
        return len(self.line_numbers)

    def to_lists(self) -> list[list[str]]:
        cells = list(self.cells)
        return [cells[start:end] for start, end in pairwise(self.row_starts.tolist())]


class Grid(Protocol):
    #: None for a worksheet, whose rows end at their last non-empty cell.
    delimiter: str | None
    #: The first rows, up to SAMPLE_ROW_COUNT.
    sample: CellRows

    def read_chunks(self, first_row: int, width: int, max_rows: int) -> Iterator[CellRows]:
        """Yield the rows from row `first_row` of `sample` on, for a header with `width` cells."""


def has_column(cells: Iterable[str], name: str) -> bool:
    """Return whether any of `cells` equals `name`, ignoring case and repeated whitespace."""
    return fold_column_name(name) in map(fold_column_name, cells)


def fold_column_name(name: str) -> str:
    return " ".join(name.split()).casefold()
