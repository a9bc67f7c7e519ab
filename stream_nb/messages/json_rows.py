"""Writes each row of a matrix of cells as JSON, without a Python object for each cell."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import msgspec
import numpy as np

from stream_nb.native.arrays import BoolArray, ByteArray, Int64Array
from stream_nb.native.columns import BytesColumn, PackedColumn, Spans, StringColumn
from stream_nb.native.intrinsics import copy_bytes
from stream_nb.native.jit import inline, kernel, to_signed

_COMMA, _QUOTE = b',"'
_NULL = np.frombuffer(b"null", np.uint8)
#: For each byte that a JSON string escapes, the size of the escape followed by its bytes. Generated
#: ids hash the JSON text, so these must remain msgspec's escapes.
_ESCAPES = np.zeros((256, 8), np.uint8)
for _byte in (*range(0x20), *b'"\\'):
    _escape = msgspec.json.encode(chr(_byte))[1:-1]
    _ESCAPES[_byte, : len(_escape) + 1] = [len(_escape), *_escape]
_MAX_ESCAPE_SIZE = 6

# What a step of a template writes: the start or the end of a container, or a cell.
_OPEN, _CLOSE, _REQUIRED_CELL, _OPTIONAL_CELL = range(4)


@dataclass(frozen=True)
class CellMatrix:
    """Cell (row, column) is `buffer[starts[row, column] : ends[row, column]]`."""

    buffer: bytes
    starts: Int64Array
    ends: Int64Array
    #: Whether a cell is JSON text. Other cells are written as strings, or as null if empty.
    is_json: BoolArray

    @classmethod
    def from_columns(cls, columns: Sequence[PackedColumn], is_json: Sequence[bool]) -> Self:
        """Return the matrix of `columns`. `is_json` has one item for each column."""
        cells = PackedColumn.concatenate(columns)
        starts = cells.starts.reshape(len(columns), -1).T.copy()
        ends = cells.ends.reshape(len(columns), -1).T.copy()
        return cls(cells.buffer, starts, ends, np.tile(is_json, (len(starts), 1)))

    def get_column(self, column: int) -> StringColumn:
        return StringColumn(self.buffer, self.starts[:, column], self.ends[:, column])


class CellReference(NamedTuple):
    column: int
    #: Whether an empty cell is omitted, with its key, instead of being null.
    is_optional: bool = False


type JsonLayout = CellReference | list[CellReference] | Mapping[str, JsonLayout]


class JsonRowWriter:
    """Writes rows as the JSON value that `layout` describes.

    >>> columns = [StringColumn.from_items(cells) for cells in (["a", ""], ["1", ""])]
    >>> writer = JsonRowWriter({"x": CellReference(0), "y": [CellReference(1, is_optional=True)]})
    >>> list(writer.write_rows(CellMatrix.from_columns(columns, [False, True])))
    [b'{"x":"a","y":[1]}', b'{"x":null,"y":[]}']
    """

    def __init__(self, layout: JsonLayout) -> None:
        texts, actions, columns = zip(*_list_steps(b"", layout), strict=True)
        self._texts = BytesColumn.from_items(texts)
        self._actions = np.array(actions)
        self._columns = np.array(columns)

    def write_rows(self, matrix: CellMatrix) -> BytesColumn:
        row_count = len(matrix.starts)
        cells_size = (matrix.ends - matrix.starts).sum(axis=0)[self._columns].sum()
        syntax_size = len(self._texts.buffer) + len(b",null") * len(self._texts)
        # Memory pages that are never written cost nothing.
        output = np.empty(_MAX_ESCAPE_SIZE * cells_size + row_count * syntax_size, np.uint8)
        bounds = np.zeros(row_count + 1, np.int64)
        cells = (np.frombuffer(matrix.buffer, np.uint8), matrix.starts, matrix.ends)
        _write_rows(
            cells, matrix.is_json, self._texts.spans, self._actions, self._columns, output, bounds
        )
        return BytesColumn(output[: bounds[-1]].tobytes(), bounds[:-1], bounds[1:])


def _list_steps(key: bytes, layout: JsonLayout) -> Iterator[tuple[bytes, int, int]]:
    """Yield (text, action, column) for each step that writes `layout` after `key`."""
    if isinstance(layout, CellReference):
        yield key, _OPTIONAL_CELL if layout.is_optional else _REQUIRED_CELL, layout.column
    elif isinstance(layout, list):
        yield key + b"[", _OPEN, 0
        for item in layout:
            yield from _list_steps(b"", item)
        yield b"]", _CLOSE, 0
    else:
        yield key + b"{", _OPEN, 0
        for name, member in layout.items():
            yield from _list_steps(msgspec.json.encode(name) + b":", member)
        yield b"}", _CLOSE, 0


@kernel
def _write_rows(
    cells: Spans,
    is_json: BoolArray,
    texts: Spans,
    actions: Int64Array,
    columns: Int64Array,
    output: ByteArray,
    bounds: Int64Array,
) -> None:
    buffer, starts, ends = cells
    text_buffer, text_starts, text_ends = texts
    offset = 0
    for row in range(len(starts)):
        needs_comma = False
        for step in range(len(actions)):
            action = actions[step]
            start = starts[row, columns[step]]
            size = ends[row, columns[step]] - start
            if action == _OPTIONAL_CELL and not size:
                continue
            if needs_comma and action != _CLOSE:
                output[offset] = _COMMA
                offset += 1
            needs_comma = action != _OPEN
            text_size = text_ends[step] - text_starts[step]
            copy_bytes(text_buffer, text_starts[step], output, offset, text_size)
            offset += text_size
            if action <= _CLOSE:
                continue
            if not size:
                copy_bytes(_NULL, 0, output, offset, len(_NULL))
                offset += len(_NULL)
            elif is_json[row, columns[step]]:
                copy_bytes(buffer, start, output, offset, size)
                offset += size
            else:
                offset = _write_string(buffer, start, start + size, output, offset)
        bounds[row + 1] = offset


@inline
def _write_string(buffer: ByteArray, start: int, end: int, output: ByteArray, offset: int) -> int:
    output[offset] = _QUOTE
    offset += 1
    for index in range(start, end):
        byte = buffer[np.uint64(index)]
        escape_size = to_signed(_ESCAPES[byte, 0])
        output[np.uint64(offset)] = byte
        for position in range(escape_size):
            output[offset + position] = _ESCAPES[byte, position + 1]
        offset += max(escape_size, 1)
    output[offset] = _QUOTE
    return offset + 1
