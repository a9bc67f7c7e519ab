"""Detects a table's header row, which may follow title rows, and resolves column names."""

from collections import Counter
from collections.abc import Sequence
from itertools import chain, islice

from stream_nb.errors import UsageError
from stream_nb.files.grids import UNCLOSED_QUOTE_DETAIL, Grid, fold_column_name, has_column

_MAX_LISTED_COLUMNS = 40


class TableHeader:
    """The column names of a table. Lookups ignore case and repeated whitespace."""

    def __init__(self, cells: list[str], row_index: int, line_number: int) -> None:
        self.cells = cells
        #: The header's index in the grid's sample.
        self.row_index = row_index
        self.line_number = line_number
        named_indexes = [index for index, cell in enumerate(cells) if cell]
        #: The number of columns up to the last one with a name.
        self.named_width = named_indexes[-1] + 1
        #: The indexes of the columns with each name, in its first spelling. Unnamed leading columns
        #: are row counters, and omitted.
        self.column_indexes: dict[str, list[int]] = {}
        self._indexes_by_folded_name: dict[str, list[int]] = {}
        for index in range(named_indexes[0], len(cells)):
            name = " ".join(cells[index].split()) or f"column {index + 1}"
            indexes = self._indexes_by_folded_name.setdefault(fold_column_name(name), [])
            if not indexes:
                self.column_indexes[name] = indexes
            indexes.append(index)

    def find_column(self, name: str) -> int | None:
        """Return the index of the column `name`, or None. Raise UsageError if there are several."""
        indexes = self._indexes_by_folded_name.get(fold_column_name(name), [])
        if len(indexes) > 1:
            raise UsageError(
                f"line {self.line_number}: {len(indexes)} columns are named {name!r}, and only "
                "features may repeat: rename all but one"
            )
        return indexes[0] if indexes else None

    def require_column(self, name: str, option: str) -> int:
        """Return the index of the column `name`, or raise a UsageError that names `option`."""
        index = self.find_column(name)
        if index is None:
            raise UsageError(f"{option} names {name!r}, but the columns are {self.format_names()}")
        return index

    def format_names(self) -> str:
        names = islice(self.column_indexes, _MAX_LISTED_COLUMNS)
        return ", ".join(repr(name[:80]) for name in names)


def read_header(
    grid: Grid, label_column: str, notes: list[str], *, requires_labels: bool
) -> TableHeader:
    """Return the header of `grid`. Raise UsageError if it has none."""
    rows = {index: cells for index, cells in enumerate(grid.sample.to_lists()) if cells}
    if not rows:
        raise UsageError(f"line {grid.sample.line_numbers[0]}: {UNCLOSED_QUOTE_DETAIL}")
    row_index = _find_header_index(rows, label_column)
    line_number = int(grid.sample.line_numbers[row_index])
    if row_index:
        notes.append(f"the header is on line {line_number}; the lines above it are not read")
    cells = rows[row_index]
    data_rows = [row for index, row in rows.items() if index > row_index and row != cells]
    if grid.delimiter is None:  # a worksheet does not store the cells of unnamed last columns
        cells = cells + [""] * (max(map(len, data_rows), default=0) - len(cells))
    header = TableHeader(cells, row_index, line_number)
    if not has_column(cells, label_column):
        cause = f"there is no header with a label column: line {line_number} has"
        if _resembles_data(cells, data_rows):
            raise UsageError(f"{cause} the values {header.format_names()}: add a header row")
        if requires_labels:
            raise UsageError(
                f"{cause} {header.format_names()}, but not {label_column!r}: name the label's "
                "column with --label-at, or add a header row"
            )
    return header


def _find_header_index(rows: dict[int, list[str]], label_column: str) -> int:
    """Return the key of the header in `rows`. Unlike a title, it names every populated column."""
    filled_columns = {
        row: {column for column, cell in enumerate(cells) if cell != ""}
        for row, cells in rows.items()
    }
    for row, cells in rows.items():
        # "Label: churn" above a wider table is a title, although it contains `label_column`.
        if has_column(cells, label_column):
            median_width = _get_median_width(filled_columns, after_row=row)
            if 2 * len(filled_columns[row]) > median_width:
                return row
    fill_counts = Counter(chain.from_iterable(filled_columns.values()))
    populated_columns = {column for column, count in fill_counts.items() if 2 * count >= len(rows)}
    required_columns = populated_columns - {0} or populated_columns
    return next((row for row in rows if filled_columns[row] >= required_columns), next(iter(rows)))


def _get_median_width(filled_columns: dict[int, set[int]], after_row: int) -> int:
    """Return the median number of non-empty cells in the rows that follow `after_row`."""
    widths = sorted(len(columns) for row, columns in filled_columns.items() if row > after_row)
    return widths[len(widths) // 2] if widths else 0


def _resembles_data(cells: Sequence[str], data_rows: list[list[str]]) -> bool:
    """Return whether `cells` are mostly numbers, or one of them recurs in its column."""
    digits = [cell.strip("+-").replace(".", "").replace(",", "") for cell in cells if cell]
    if 2 * sum(map(str.isdigit, digits)) > len(digits):
        return True
    recurrence_count = sum(
        any(cell and cell == value for cell, value in zip(cells, row, strict=False))
        for row in data_rows
    )
    return 20 * recurrence_count > len(data_rows)
