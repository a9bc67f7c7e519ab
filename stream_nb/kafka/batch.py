"""Partition names, and columnar batches of messages to produce."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from stream_nb.errors import InvalidMessageError
from stream_nb.messages.batch import Headers, HeadersColumn, MessageBatch
from stream_nb.native.arrays import Int64Array
from stream_nb.native.columns import BytesColumn, NullableBytesColumn
from stream_nb.records.schema import OriginalMessage

#: Returns a smaller version of a message that Kafka rejected, or None if there is none.
type Shrinker = Callable[[OriginalMessage], OriginalMessage | None]

ANY_PARTITION = -1


def format_partition(topic: str, partition: int) -> str:
    """Return the partition's name, `topic:partition`."""
    return f"{topic}:{partition}"


def parse_partition(name: str) -> tuple[str, int]:
    topic, _, partition = name.rpartition(":")
    return topic, int(partition)


def index_partitions(batch: MessageBatch) -> tuple[list[str], Int64Array]:
    """Return the names of the partitions in `batch`, and each message's index into that list."""
    stride = int(batch.partitions.max(initial=0)) + 1
    codes = batch.topic_indexes * stride + batch.partitions
    is_present = np.bincount(codes) > 0
    names = [
        format_partition(batch.topic_names[code // stride], code % stride)
        for code in np.flatnonzero(is_present).tolist()
    ]
    return names, (np.cumsum(is_present) - 1)[codes]


def get_next_offsets(batch: MessageBatch) -> dict[str, int]:
    """Return the offset after the last message of each partition in `batch`."""
    names, partition_indexes = index_partitions(batch)
    offsets = np.zeros(len(names), np.int64)
    np.maximum.at(offsets, partition_indexes, batch.offsets + 1)
    return dict(zip(names, offsets.tolist(), strict=True))


@dataclass(frozen=True, slots=True)
class OutputBatch:
    """Messages to produce to one topic."""

    topic: str
    values: BytesColumn | NullableBytesColumn
    keys: NullableBytesColumn
    headers: HeadersColumn
    shrink: Shrinker | None = None
    partition: int = ANY_PARTITION

    @classmethod
    def from_items(
        cls,
        topic: str,
        values: Iterable[bytes | None],
        keys: Iterable[bytes | None] | None = None,
        headers: Sequence[Headers | None] | None = None,
        shrink: Shrinker | None = None,
        partition: int = ANY_PARTITION,
    ) -> Self:
        messages = MessageBatch.from_values(values, keys=keys, headers=headers)
        return cls(topic, messages.values, messages.keys, messages.headers, shrink, partition)

    def __len__(self) -> int:
        return len(self.values)

    @property
    def sizes(self) -> Int64Array:
        return self.values.sizes + self.keys.sizes + self.headers.sizes

    def shrink_messages(self, min_size: int) -> Self:
        """Return a batch in which each message of `min_size` bytes or more is smaller.

        Raise InvalidMessageError if one of them cannot be shrunk.
        """
        messages = list(map(OriginalMessage, self.keys, self.values, self.headers, strict=True))
        sizes = self.sizes
        for index in np.flatnonzero(sizes >= min_size).tolist():
            shrunk = self.shrink(messages[index]) if self.shrink else None
            if shrunk is None:
                detail = f"{sizes[index]} bytes is too large for the topic '{self.topic}'"
                raise InvalidMessageError("too-large", detail)
            messages[index] = shrunk
        return replace(
            self,
            values=NullableBytesColumn.from_items([message.value for message in messages]),
            keys=NullableBytesColumn.from_items([message.key for message in messages]),
            headers=HeadersColumn.from_items([message.headers for message in messages]),
        )
