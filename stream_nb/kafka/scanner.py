"""Read-only access to topics: it joins no group, creates no topic and commits no offset."""

import math
import time
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from confluent_kafka import OFFSET_BEGINNING, OFFSET_END, Consumer, KafkaError

from stream_nb.errors import RetriableError
from stream_nb.kafka.admin import ClusterClient
from stream_nb.kafka.batch import get_next_offsets, index_partitions
from stream_nb.kafka.clients import (
    REQUEST_TIMEOUT,
    ConnectionMonitor,
    create_client,
    translate_error,
    translate_errors,
)
from stream_nb.kafka.config import build_consumer_config
from stream_nb.kafka.message_queue import MessageQueue, ReadResult
from stream_nb.kafka.offsets import (
    GroupOffset,
    fetch_group_offsets,
    fetch_watermarks,
    make_topic_partition,
    resolve_logical_offset,
)
from stream_nb.messages.batch import ConsumedMessage, MessageBatch
from stream_nb.settings import Settings

_POLL_TIMEOUT = 0.02
_MAX_BATCH_MESSAGES = 40_000
_MAX_BATCH_BYTES = 8 * 2**20
#: Seconds without a message or an end-of-partition event after which a read fails.
_IDLE_TIMEOUT = 6 * REQUEST_TIMEOUT
_PREFIX_OFFSETS = 1000
_MEMBERSHIP_KEYS = (
    "group.instance.id",
    "group.protocol",
    "group.remote.assignor",
    "heartbeat.interval.ms",
    "max.poll.interval.ms",
    "partition.assignment.strategy",
    "session.timeout.ms",
)


class TopicDeniedError(RetriableError):
    """The client lacks the permission to read a topic."""


class TopicScanner:
    def __init__(self, settings: Settings) -> None:
        """Connect, or raise."""
        self.cluster = ClusterClient(settings)
        config = build_consumer_config(settings) | {
            "error_cb": ConnectionMonitor(settings.kafka),
            "allow.auto.create.topics": False,
            # It commits nothing, so it may skip to the oldest message that is retained.
            "auto.offset.reset": "earliest",
            "fetch.wait.max.ms": 10,
        }
        config = {key: value for key, value in config.items() if key not in _MEMBERSHIP_KEYS}
        self._consumer: Any = create_client(Consumer, config)
        self._queue = MessageQueue(self._consumer)

    def close(self) -> None:
        self._queue.close()
        self._consumer.close()

    def get_end_offsets(self, topics: Iterable[str]) -> dict[str, int]:
        """Return the last stable offset of each partition of those `topics` that exist."""
        names = [name for topic in sorted(topics) for name in self.cluster.get_partitions(topic)]
        return resolve_logical_offset(self._consumer, names, OFFSET_END)

    def get_start_offsets(self, topics: Iterable[str]) -> dict[str, int]:
        """Return the first retained offset of each partition of those `topics` that exist."""
        names = [name for topic in topics for name in self.cluster.get_partitions(topic)]
        return resolve_logical_offset(self._consumer, names, OFFSET_BEGINNING)

    def find_offsets(self, partition_names: Iterable[str], timestamp: int) -> dict[str, int]:
        """Return each partition's first offset at or after `timestamp`, or 0 if there is none."""
        return resolve_logical_offset(self._consumer, partition_names, max(0, timestamp))

    def get_offsets_at(self, topic: str, seconds: float) -> dict[str, int]:
        """Return each partition's first offset from the Unix time `seconds` on, or else its end."""
        end_offsets = self.get_end_offsets([topic])
        timestamp = max(0, round(seconds * 1000))
        return resolve_logical_offset(self._consumer, end_offsets, timestamp, defaults=end_offsets)

    def read_first_timestamps(self, ranges: dict[str, tuple[int, int]]) -> dict[str, int]:
        """Return the timestamp of the first message of each range that has one.

        It is 0 for a range that begins with too many aborted messages to tell.
        """
        prefixes = {
            name: (start, min(end, start + _PREFIX_OFFSETS))
            for name, (start, end) in ranges.items()
            if start < end
        }
        timestamps: dict[str, int] = {}
        for messages in self.read_ranges(prefixes):
            names, partition_indexes = index_partitions(messages)
            indexes, first_rows = np.unique(partition_indexes, return_index=True)
            for index, row in zip(indexes.tolist(), first_rows.tolist(), strict=True):
                timestamps.setdefault(names[index], int(messages.timestamps[row]))
        return {name: 0 for name in prefixes if prefixes[name] != ranges[name]} | timestamps

    def get_watermarks(self, partition_name: str) -> tuple[int, int]:
        return fetch_watermarks(self._consumer, partition_name)

    def get_group_offsets(self, partition_names: Iterable[str]) -> dict[str, GroupOffset]:
        return fetch_group_offsets(self._consumer, partition_names)

    def read_topic(self, topic: str) -> Iterator[ConsumedMessage]:
        """Yield the committed messages that `topic` holds now, one partition after another."""
        for name, end in self.get_end_offsets([topic]).items():
            for batch in self.read_ranges({name: (OFFSET_BEGINNING, end)} if end else {}):
                yield from batch

    def read_message(self, partition_name: str, offset: int) -> ConsumedMessage | None:
        """Return the message at `offset`, or None if Kafka no longer has it."""
        batches = list(self.read_ranges({partition_name: (offset, offset + 1)}))
        messages = (message for batch in batches for message in batch)
        return next((message for message in messages if message.offset == offset), None)

    def read_newest(
        self, watermarks: dict[str, tuple[int, int]], min_count: int
    ) -> list[MessageBatch]:
        """Return at least the `min_count` newest committed messages, if there are that many."""
        nonempty = {name: (low, high) for name, (low, high) in watermarks.items() if low < high}
        # Twice each partition's share, because a transaction marker takes an offset too.
        span = 2 * math.ceil(min_count / max(1, len(nonempty)))
        ranges = {name: (max(low, high - span), high) for name, (low, high) in nonempty.items()}
        return list(self.read_ranges(ranges))

    def read_ranges(self, ranges: dict[str, tuple[int, int]]) -> Iterator[MessageBatch]:
        """Yield the committed messages of each partition from its start offset to before its end.

        A start offset that Kafka no longer retains is replaced by the earliest one.
        """
        action = f"reading {', '.join(ranges)}"
        unfinished = set(ranges)
        self._queue.set_partitions(ranges)
        with translate_errors(action):
            self._consumer.assign(
                [make_topic_partition(name, start) for name, (start, _) in ranges.items()]
            )
            while unfinished:
                messages, events, _ = self._read_queue(action)
                for event in events:
                    if event.error.code() != KafkaError._PARTITION_EOF:
                        raise _translate_read_error(event.error, action)
                # An open transaction puts the end-of-partition event before the end offset.
                finished = {event.partition_name for event in events}
                for name, next_offset in get_next_offsets(messages).items():
                    finished |= {name} if next_offset >= ranges[name][1] else set()
                if finished := finished & unfinished:
                    self._consumer.incremental_unassign(list(map(make_topic_partition, finished)))
                    unfinished -= finished
                names, partition_indexes = index_partitions(messages)
                ends = np.array([ranges[name][1] for name in names], np.int64)
                if (in_range := np.flatnonzero(messages.offsets < ends[partition_indexes])).size:
                    yield messages.take(in_range)

    def _read_queue(self, action: str) -> ReadResult:
        deadline = time.monotonic() + _IDLE_TIMEOUT
        while time.monotonic() < deadline:
            for event in self._consumer.consume(100, 0):
                if event.error() is not None:
                    raise _translate_read_error(event.error(), action)
            result = self._queue.read(_MAX_BATCH_MESSAGES, _MAX_BATCH_BYTES, _POLL_TIMEOUT)
            if len(result.messages) or result.events:
                return result
        raise RetriableError(f"Kafka stopped answering while {action}. Try again.")


def _translate_read_error(error: KafkaError, action: str) -> Exception:
    translated = translate_error(error, action)
    is_denied = error.code() == KafkaError.TOPIC_AUTHORIZATION_FAILED
    return TopicDeniedError(str(translated)) if is_denied else translated
