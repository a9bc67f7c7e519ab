"""Reads a sheet of an xlsx workbook as rows of cells."""

import datetime
import tempfile
import warnings
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing
from itertools import chain, islice
from typing import Any

import msgspec
import numpy as np
import openpyxl
from openpyxl.utils.escape import unescape

from stream_nb.errors import UsageError
from stream_nb.files.chunks import split_into_chunks
from stream_nb.files.grids import SAMPLE_ROW_COUNT, CellRows, has_column
from stream_nb.native.columns import StringColumn

#: (line number, cells, size in bytes)
type _SheetRow = tuple[int, list[str], int]


class _NumberText(str):
    """A numeric cell in JSON notation. Unlike a typed number, it has no locale."""

    __slots__ = ()


class WorkbookGrid:
    """The first visible sheet that has `label_column`, or else the first non-empty one."""

    delimiter: str | None = None

    def __init__(
        self, blocks: Iterable[bytes], label_column: str, exit_stack: ExitStack, notes: list[str]
    ) -> None:
        samples = {
            sheet: list(islice(_read_sheet_rows(sheet), SAMPLE_ROW_COUNT))
            for sheet in _open_workbook(blocks, exit_stack).worksheets
            if sheet.sheet_state == "visible"
        }
        labeled_sheets = [
            sheet
            for sheet, rows in samples.items()
            if any(has_column(cells, label_column) for _, cells, _ in rows)
        ]
        candidates = labeled_sheets or [sheet for sheet, rows in samples.items() if rows]
        if not candidates:
            raise UsageError("the file is empty")
        self._sheet = candidates[0]
        if len(candidates) > 1:
            ignored_titles = ", ".join(repr(sheet.title) for sheet in candidates[1:])
            notes.append(f"only the sheet {self._sheet.title!r} is read, not {ignored_titles}")
        self.sample = _pack_rows(*next(split_into_chunks(samples[self._sheet])))

    def read_chunks(self, first_row: int, _width: int, max_rows: int) -> Iterator[CellRows]:
        rows = islice(_read_sheet_rows(self._sheet), first_row, None)
        return (_pack_rows(*chunk) for chunk in split_into_chunks(rows, max_rows))


def _open_workbook(blocks: Iterable[bytes], exit_stack: ExitStack) -> Any:
    # Reading a zip archive requires a seekable file.
    seekable_file = exit_stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    seekable_file.writelines(blocks)
    warnings.filterwarnings("ignore", module="openpyxl")  # it warns about styles, which are unused
    try:
        workbook = openpyxl.load_workbook(seekable_file, read_only=True, data_only=True)
    except Exception as error:  # openpyxl propagates any exception of its zip and XML parsers
        raise _create_workbook_error(error) from None
    return exit_stack.enter_context(closing(workbook))


def _read_sheet_rows(sheet: Any) -> Iterator[_SheetRow]:
    sheet.reset_dimensions()  # some programs declare dimensions that exclude rows
    try:
        for line_number, values in enumerate(sheet.iter_rows(values_only=True), 1):
            cells = list(map(_format_cell, values))
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield line_number, cells, len(cells) + sum(map(len, cells))
    except Exception as error:
        raise _create_workbook_error(error) from None


def _format_cell(value: object) -> str:
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, int | float):
        return _NumberText(msgspec.json.encode(int(value) if value % 1 == 0 else value).decode())
    if isinstance(value, datetime.datetime):
        return value.isoformat().removesuffix("T00:00:00")
    text = "" if value is None else str(value)
    if "_x" in text:  # each escape, such as _x000D_, is one UTF-16 code unit
        text = unescape(text).encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return text.strip()


def _pack_rows(line_numbers: list[int], rows: list[list[str]]) -> CellRows:
    cells = list(chain.from_iterable(rows))
    return CellRows(
        StringColumn.from_items(cells),
        row_starts=np.cumsum([0, *map(len, rows)]),
        line_numbers=np.array(line_numbers),
        is_number=np.array([type(cell) is _NumberText for cell in cells]),
    )


def _create_workbook_error(cause: Exception) -> UsageError:
    return UsageError(f"the file is a zip archive, but not a valid xlsx workbook: {cause!r:.200}")
