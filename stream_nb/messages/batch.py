"""Undecoded messages in columnar form, so that a batch needs no Python object per message."""

import struct
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from stream_nb.native.arrays import Int64Array
from stream_nb.native.columns import NullableBytesColumn, PackedColumn, take_items

Headers = list[tuple[str, bytes | None]]

#: Precedes each header's name and value in a HeadersColumn: their sizes. A null value has -1.
HEADER_PREFIX = struct.Struct("<ii")


class HeadersColumn(PackedColumn, Sequence[Headers | None]):
    r"""The headers of each message. A name that is not UTF-8 is decoded with backslash escapes.

    >>> list(HeadersColumn.from_items([[("trace", b"7"), ("empty", None)], None]))
    [[('trace', b'7'), ('empty', None)], None]
    """

    __slots__ = ()

    @classmethod
    def from_items(cls, items: Sequence[Headers | None]) -> Self:
        encoded_items = [_encode_headers(headers) if headers else b"" for headers in items]
        return cls._from_joined_items(b"".join(encoded_items), encoded_items)

    @classmethod
    def create_empty(cls, message_count: int) -> Self:
        zeros = np.zeros(message_count, np.int64)
        return cls(b"", zeros, zeros)

    @property
    def has_headers(self) -> bool:
        return bool((self.ends > self.starts).any())

    def __getitem__(self, row: int) -> Headers | None:  # type: ignore[override]
        return _decode_headers(self.buffer[self.starts[row] : self.ends[row]])

    def __iter__(self) -> Iterator[Headers | None]:
        return map(_decode_headers, self._iterate_bytes())


class ConsumedMessage(NamedTuple):
    """One row of a MessageBatch, for commands that handle messages individually."""

    key: bytes | None
    value: bytes | None
    headers: Headers | None
    topic: str
    partition: int
    offset: int
    timestamp: int


@dataclass(frozen=True, slots=True)
class MessageBatch:
    """Kafka messages as parallel columns."""

    values: NullableBytesColumn
    keys: NullableBytesColumn
    headers: HeadersColumn
    #: Distinct names, not all of which need to occur. `topic_indexes` refers to them.
    topic_names: Sequence[str]
    topic_indexes: Int64Array
    partitions: Int64Array
    offsets: Int64Array
    #: Milliseconds since the Unix epoch.
    timestamps: Int64Array

    @classmethod
    def from_values(
        cls,
        values: Iterable[bytes | None],
        topic: str | Sequence[str] = "",
        *,
        keys: Iterable[bytes | None] | None = None,
        headers: Sequence[Headers | None] | None = None,
        partitions: ArrayLike = 0,
        offsets: ArrayLike | None = None,
        timestamps: ArrayLike = 0,
    ) -> Self:
        """Return `values` as messages: by default consecutive ones without keys or headers."""
        items = list(values)
        count = len(items)
        if count == 1 and items[0] is not None:  # a request or a command: NumPy's calls dominate
            value_column = NullableBytesColumn(
                bytes(items[0]), np.zeros(1, np.int64), np.array([len(items[0])])
            )
        else:
            value_column = NullableBytesColumn.from_items(items)
        topic_names = [topic] if isinstance(topic, str) else list(dict.fromkeys(topic))
        numbers = np.zeros((6, count), np.int64)
        if not isinstance(topic, str):
            numbers[0] = list(map(topic_names.index, topic))
        numbers[1] = partitions
        numbers[2] = np.arange(count) if offsets is None else offsets
        numbers[3] = timestamps
        numbers[4] = 1  # a null key starts after its end
        return cls(
            values=value_column,
            keys=NullableBytesColumn(b"", numbers[4], numbers[5])
            if keys is None
            else NullableBytesColumn.from_items(list(keys)),
            headers=HeadersColumn.from_items(headers)
            if headers
            else HeadersColumn.create_empty(count),
            topic_names=topic_names,
            topic_indexes=numbers[0],
            partitions=numbers[1],
            offsets=numbers[2],
            timestamps=numbers[3],
        )

    def __len__(self) -> int:
        return len(self.values)

    def __iter__(self) -> Iterator[ConsumedMessage]:
        topics = take_items(self.topic_names, self.topic_indexes)
        numbers = (column.tolist() for column in (self.partitions, self.offsets, self.timestamps))
        return map(
            ConsumedMessage, self.keys, self.values, self.headers, topics, *numbers, strict=True
        )

    def get_topic(self, index: int) -> str:
        return self.topic_names[int(self.topic_indexes[index])]

    def get_topic_index(self, topic: str | None) -> int:
        """Return the value that `topic_indexes` has for `topic`, or -1 if there is none."""
        return self.topic_names.index(topic) if topic in self.topic_names else -1

    def take(self, indexes: Int64Array) -> Self:
        """Return the messages at `indexes`, which may repeat. The buffers are shared."""
        return type(self)(
            values=self.values.take(indexes),
            keys=self.keys.take(indexes),
            headers=self.headers.take(indexes),
            topic_names=self.topic_names,
            topic_indexes=self.topic_indexes[indexes],
            partitions=self.partitions[indexes],
            offsets=self.offsets[indexes],
            timestamps=self.timestamps[indexes],
        )


def _encode_headers(headers: Headers) -> bytes:
    parts = []
    for name, value in headers:
        encoded_name = name.encode()
        prefix = HEADER_PREFIX.pack(len(encoded_name), -1 if value is None else len(value))
        parts += [prefix, encoded_name, value or b""]
    return b"".join(parts)


def _decode_headers(encoded: bytes) -> Headers | None:
    headers: Headers = []
    offset = 0
    while offset < len(encoded):
        name_size, value_size = HEADER_PREFIX.unpack_from(encoded, offset)
        name_start = offset + HEADER_PREFIX.size
        value_start = name_start + name_size
        offset = value_start + max(value_size, 0)
        name = encoded[name_start:value_start].decode(errors="backslashreplace")
        headers.append((name, None if value_size < 0 else encoded[value_start:offset]))
    return headers or None
