"""Converts table rows to messages. Columns other than the id and the label are the features."""

import re
from dataclasses import replace

import numpy as np

from stream_nb.errors import InvalidMessageError
from stream_nb.files.cells import infer_numbers
from stream_nb.files.chunks import MAX_CHUNK_BYTES, MAX_CHUNK_ROWS, ChunkedFile, MessageChunk
from stream_nb.files.grids import UNCLOSED_QUOTE_DETAIL, CellRows, Grid, has_column
from stream_nb.files.header import TableHeader
from stream_nb.files.numbers import DecimalMark, NumberParser
from stream_nb.messages.filters import MessageFilter
from stream_nb.messages.json_rows import CellMatrix, CellReference, JsonLayout, JsonRowWriter
from stream_nb.messages.row_errors import RowErrors
from stream_nb.native.arrays import Array, BoolArray
from stream_nb.native.columns import NullableBytesColumn
from stream_nb.settings import Settings, get_field_kind

# Data frames write an integer id column as floats if any id is missing.
_INTEGRAL_FLOAT_PATTERN = re.compile(r"\d+\.0")
_LOCAL_DATE_PATTERN = re.compile(
    r"(?:[0-3]?\d([/.-])[0-3]?\d\1(?:19|20)\d\d|(?:19|20)\d\d/\d\d?/\d\d?)(?: \d\d?:.*)?"
)


def read_table(
    grid: Grid,
    header: TableHeader,
    settings: Settings,
    decimal_mark: DecimalMark | None,
    notes: list[str],
) -> ChunkedFile:
    """Return the rows of `grid` below `header` as messages, with the settings to decode them."""
    converter = _RowConverter(
        header,
        settings,
        NumberParser(decimal_mark, grid.delimiter),
        min_width=1 if grid.delimiter is None else header.named_width,
    )
    if note := _diagnose_local_dates(grid.sample, header, converter.inferred_names):
        notes.append(note)
    decoder_settings = replace(
        settings,
        id_at=converter.id_keys or ("id",),
        label_at="label",
        features_at="features",
        where=None,
        split=None,
    )
    width = len(header.cells)
    # Short rows are padded to the header's width, and a cell takes 8 bytes in several arrays.
    max_rows = min(MAX_CHUNK_ROWS, MAX_CHUNK_BYTES // (2 * width) + 1)
    chunks = map(converter.convert_rows, grid.read_chunks(header.row_index + 1, width, max_rows))
    non_empty_chunks = (chunk for chunk in chunks if chunk.line_numbers)
    return ChunkedFile(non_empty_chunks, decoder_settings, tuple(header.column_indexes))


class _RowConverter:
    """Converts chunks of rows to JSON messages. Each `_columns` mapping holds column indexes."""

    def __init__(
        self, header: TableHeader, settings: Settings, number_parser: NumberParser, min_width: int
    ) -> None:
        self._header = header
        self._number_parser = number_parser
        self._min_width = min_width

        id_indexes = [_resolve_column(header, name, "id", "--id-at") for name in settings.id_at]
        self._id_columns = {
            f"id{part}": index for part, index in enumerate(id_indexes) if index is not None
        }
        label_indexes = {
            "label": _resolve_column(header, settings.label_at, "label", "--label-at"),
            "labeller": header.find_column("labeller"),
            "retract": header.find_column("retract"),
        }
        reserved_columns = self._id_columns | {
            key: index for key, index in label_indexes.items() if index is not None
        }
        feature_columns = _select_feature_columns(header, settings, set(reserved_columns.values()))
        # Category and text columns keep their source text: version 1.10 differs from 1.1.
        self.inferred_names = {
            index: name
            for name, indexes in feature_columns.items()
            if get_field_kind(name, settings.fields) in (None, "number")
            for index in indexes
        }

        layout: dict[str, JsonLayout] = {
            key: CellReference(index) for key, index in reserved_columns.items()
        }
        if any(indexes[0] < header.named_width for indexes in feature_columns.values()):
            layout["features"] = {
                name: CellReference(indexes[0], is_optional=indexes[0] >= header.named_width)
                if len(indexes) == 1
                else [CellReference(index, is_optional=True) for index in indexes]
                for name, indexes in feature_columns.items()
            }
        self._writer = JsonRowWriter(layout)

        self._filter = MessageFilter(settings.where, "--where") if settings.where else None
        self._filter_writers = {
            selector: JsonRowWriter(
                CellReference(header.require_column(".".join(selector.path), "--where"))
            )
            for selector in (self._filter.selectors if self._filter else ())
        }

    @property
    def id_keys(self) -> tuple[str, ...]:
        """The message keys that hold the parts of the id."""
        return tuple(self._id_columns)

    def convert_rows(self, rows: CellRows) -> MessageChunk:
        errors = self._find_misaligned_rows(rows)
        matrix = _build_matrix(rows, len(self._header.cells), list(errors))
        is_header = self._find_repeated_headers(matrix)
        matrix.ends[is_header] = matrix.starts[is_header]
        for column in self._id_columns.values():
            _trim_integral_floats(matrix, column)
        matrix = infer_numbers(matrix, self.inferred_names, self._number_parser, rows.line_numbers)
        messages = self._writer.write_rows(matrix)

        is_null = np.zeros(len(rows), np.bool_)
        if self._filter:
            is_null = ~self._filter.evaluate(
                {
                    selector: writer.write_rows(matrix)
                    for selector, writer in self._filter_writers.items()
                }
            )
        is_null[list(errors)] = True
        ends = np.where(is_null, messages.starts - 1, messages.ends)
        kept_rows = np.flatnonzero(~is_header)
        return MessageChunk(
            rows.line_numbers[kept_rows].tolist(),
            NullableBytesColumn(messages.buffer, messages.starts, ends).take(kept_rows),
            {int(kept_rows.searchsorted(row)): error for row, error in errors.items()},
        )

    def _find_misaligned_rows(self, rows: CellRows) -> RowErrors:
        """Return an error for each row that is too short, or has content beyond the header."""
        width = len(self._header.cells)
        row_widths = np.diff(rows.row_starts)
        is_misaligned = row_widths < self._min_width
        if (row_widths > width).any():
            cumulative_sizes = np.append(0, rows.cells.sizes.cumsum())
            row_ends = rows.row_starts[1:]
            aligned_ends = np.minimum(rows.row_starts[:-1] + width, row_ends)
            is_misaligned |= cumulative_sizes[row_ends] > cumulative_sizes[aligned_ends]
        return {
            row: InvalidMessageError(
                "bad-row",
                f"the row has {row_widths[row]} cells, but the header has {width}"
                if row_widths[row]
                else UNCLOSED_QUOTE_DETAIL,
            )
            for row in np.flatnonzero(is_misaligned).tolist()
        }

    def _find_repeated_headers(self, matrix: CellMatrix) -> BoolArray:
        """Return which rows are the copies of the header that concatenated files contain."""
        names = self._header.cells[: self._header.named_width]
        rows = np.arange(len(matrix.starts))
        for column, name in reversed(list(enumerate(names))):
            if not len(rows):
                break
            cells = matrix.get_column(column).take(rows)
            size = len(name.encode())
            # The first cell may follow a byte-order mark.
            rows = rows[(cells.sizes == size) | (cells.sizes == size + (0 if column else 3))]
            candidates = matrix.get_column(column).take(rows)
            rows = rows[[cell.lstrip("\ufeff") == name for cell in candidates]]
        is_header = np.zeros(len(matrix.starts), np.bool_)
        is_header[rows] = True
        return is_header


def _diagnose_local_dates(
    sample: CellRows, header: TableHeader, column_names: dict[int, str]
) -> str | None:
    """Return a note on the first date that a spreadsheet saved in its locale's format, if any."""
    rows = zip(sample.line_numbers.tolist(), sample.to_lists(), strict=True)
    for line_number, cells in list(rows)[header.row_index + 1 :]:
        for column, cell in enumerate(cells):
            if column in column_names and _LOCAL_DATE_PATTERN.fullmatch(cell):
                return (
                    f"line {line_number}: {cell!r} in {column_names[column]!r} is read as text, "
                    "not as a date: if events have ISO 8601 dates, save the column as YYYY-MM-DD"
                )
    return None


def _build_matrix(rows: CellRows, width: int, invalid_rows: list[int]) -> CellMatrix:
    """Return `rows` padded or cut to `width`, with `invalid_rows` empty."""
    cells = rows.cells
    is_number = np.zeros(len(cells), np.bool_) if rows.is_number is None else rows.is_number
    row_widths = np.diff(rows.row_starts)
    row_widths[invalid_rows] = 0
    arrays: tuple[Array, ...] = (cells.starts, cells.ends, is_number)
    if (row_widths == width).all():
        return CellMatrix(cells.buffer, *(array.reshape(-1, width) for array in arrays))
    columns = np.arange(width)
    indexes = np.where(columns < row_widths[:, None], rows.row_starts[:-1, None] + columns, -1)
    padded_arrays = (np.append(array, np.zeros(1, array.dtype)) for array in arrays)
    return CellMatrix(cells.buffer, *(array[indexes] for array in padded_arrays))


def _trim_integral_floats(matrix: CellMatrix, column: int) -> None:
    """Strip ".0" from ids. They remain text, so that 007 differs from 7, and 1e5 from 100000."""
    ids = matrix.get_column(column)
    rows = np.flatnonzero(ids.sizes > len(".0"))
    rows = rows[np.frombuffer(ids.buffer, np.uint8)[ids.ends[rows] - len(".0")] == ord(".")]
    rows = rows[[bool(_INTEGRAL_FLOAT_PATTERN.fullmatch(cell)) for cell in ids.take(rows)]]
    matrix.ends[rows, column] -= len(".0")


def _resolve_column(header: TableHeader, name: str, default_name: str, option: str) -> int | None:
    """Return the index of the column `name`, which may be missing only if it is `default_name`."""
    return header.find_column(name) if name == default_name else header.require_column(name, option)


def _select_feature_columns(
    header: TableHeader, settings: Settings, reserved_indexes: set[int]
) -> dict[str, list[int]]:
    """Return the indexes of each feature's columns, by field name.

    These are the columns that have --features-at as a dotted prefix; or else the column that it
    names; or else, by default and for ".", all that are not in `reserved_indexes`.
    """
    candidates = {
        name: indexes
        for name, indexes in header.column_indexes.items()
        if indexes[0] not in reserved_indexes
    }
    prefix = settings.features_at.casefold() + "."
    prefixed_columns = {
        name[len(prefix) :]: indexes
        for name, indexes in candidates.items()
        if name.casefold().startswith(prefix)
    }
    if prefixed_columns or settings.features_at in (".", Settings.features_at):
        return prefixed_columns or candidates
    if not has_column(header.column_indexes, settings.features_at):
        header.require_column(settings.features_at, "--features-at")
    return {
        name: indexes
        for name, indexes in candidates.items()
        if has_column([name], settings.features_at)
    }
