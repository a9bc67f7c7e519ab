"""Columns of variable-length items, each packed into one buffer. This module does not import numba.

With one Python object per message, the objects would have left the CPU caches by the time that
they are read again or freed. Kernels can also read a packed column without the GIL.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import repeat
from operator import itemgetter
from typing import Any, Self

import numpy as np
from msgspec import Raw

from stream_nb.native.arrays import ByteArray, IndexArray, Int64Array

#: A column as a kernel takes it: the buffer, and the start and end offset of each item.
type Spans = tuple[ByteArray, Int64Array, Int64Array]


def take_items[T](items: Sequence[T], rows: IndexArray) -> list[T]:
    """Return `items[row]` for each of `rows`, for a column that is not packed."""
    if len(rows) < 2:  # `itemgetter` returns a tuple only for two or more indexes
        return [items[row] for row in rows.tolist()]
    return list(itemgetter(*rows.tolist())(items))


class PackedColumn:
    """Item `row` is `buffer[starts[row] : ends[row]]`."""

    __slots__ = ("buffer", "ends", "starts")

    def __init__(self, buffer: bytes, starts: Int64Array, ends: Int64Array) -> None:
        self.buffer = buffer
        self.starts = starts
        self.ends = ends

    @classmethod
    def _from_joined_items(cls, buffer: bytes, items: Sequence[Any]) -> Self:
        """Return the column for a `buffer` that is the concatenation of `items`."""
        sizes = np.fromiter(map(len, items), np.int64, len(items))
        ends = sizes.cumsum()
        return cls(buffer, ends - sizes, ends)

    @classmethod
    def concatenate(cls, columns: Sequence[Self]) -> Self:
        """Return one column with the items of all `columns`, in order."""
        if len(columns) == 1:
            return columns[0]
        buffer_offsets = np.cumsum([0, *(len(column.buffer) for column in columns)])[:-1]
        item_offsets = buffer_offsets.repeat([*map(len, columns)])
        return cls(
            b"".join(column.buffer for column in columns),
            np.concatenate([column.starts for column in columns]) + item_offsets,
            np.concatenate([column.ends for column in columns]) + item_offsets,
        )

    def take(self, rows: IndexArray) -> Self:
        """Return a column of the items at `rows`. It shares this column's buffer."""
        return type(self)(self.buffer, self.starts[rows], self.ends[rows])

    @property
    def sizes(self) -> Int64Array:
        """The size of each item, in bytes."""
        return self.ends - self.starts

    @property
    def spans(self) -> Spans:
        return np.frombuffer(self.buffer, np.uint8), self.starts, self.ends

    def __len__(self) -> int:
        return len(self.starts)

    def _iterate_bytes(self) -> Iterator[bytes]:
        slices = map(slice, self.starts.data, self.ends.data, strict=True)
        return map(self.buffer.__getitem__, slices)


class BytesColumn(PackedColumn, Sequence[bytes]):
    """A column of byte strings.

    >>> list(BytesColumn.from_items([b"a", b"", b"bc"]).take(np.array([2, 0])))
    [b'bc', b'a']
    """

    __slots__ = ()

    @classmethod
    def from_items(cls, items: Sequence[bytes | Raw]) -> Self:
        return cls._from_joined_items(b"".join(items), items)

    def __getitem__(self, row: int) -> bytes:  # type: ignore[override]
        return self.buffer[self.starts[row] : self.ends[row]]

    def __iter__(self) -> Iterator[bytes]:
        return self._iterate_bytes()


class NullableBytesColumn(PackedColumn, Sequence[bytes | None]):
    """A column of byte strings or None, such as Kafka keys and values. None has the size -1.

    >>> list(NullableBytesColumn.from_items([b"a", None, b""]))
    [b'a', None, b'']
    """

    __slots__ = ()

    @classmethod
    def from_items(cls, items: list[Any]) -> Self:
        with suppress(TypeError):  # raised by `join` if an item is None
            return cls._from_joined_items(b"".join(items), items)
        if items.count(None) == len(items):
            return cls(b"", np.ones(len(items), np.int64), np.zeros(len(items), np.int64))
        column = cls.from_items([item or b"" for item in items])
        return cls(column.buffer, column.starts, column.ends - [item is None for item in items])

    def __getitem__(self, row: int) -> bytes | None:  # type: ignore[override]
        start = self.starts[row]
        end = self.ends[row]
        return self.buffer[start:end] if start <= end else None

    def __iter__(self) -> Iterator[bytes | None]:
        null_mask = self.ends < self.starts
        if not null_mask.any():
            return self._iterate_bytes()
        if null_mask.all():
            return repeat(None, len(self))
        flagged_items = zip(null_mask.data, self._iterate_bytes(), strict=True)
        return (None if is_null else item for is_null, item in flagged_items)


class StringColumn(PackedColumn, Sequence[str]):
    """A column of strings, stored as UTF-8."""

    __slots__ = ()

    @classmethod
    def from_items(cls, items: Iterable[str]) -> Self:
        strings = items if isinstance(items, list) else list(items)
        text = "".join(strings)
        # The length of an ASCII string is its size in bytes.
        sized_items = strings if text.isascii() else [*map(str.encode, strings)]
        return cls._from_joined_items(text.encode(), sized_items)

    def __getitem__(self, row: int) -> str:  # type: ignore[override]
        return self.buffer[self.starts[row] : self.ends[row]].decode()

    def __iter__(self) -> Iterator[str]:
        return map(bytes.decode, self._iterate_bytes())
