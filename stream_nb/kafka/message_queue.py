"""Reads a consumer's partitions as columns, without a Python object per message."""

import time
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
from confluent_kafka import KafkaError

from stream_nb.kafka import librdkafka
from stream_nb.kafka.batch import format_partition, parse_partition
from stream_nb.messages.batch import HeadersColumn, MessageBatch
from stream_nb.native.columns import NullableBytesColumn, StringColumn

#: Zero bytes after a batch's last message, so that kernels may read whole words or vectors.
_PADDING_BYTES = 64


class PartitionEvent(NamedTuple):
    """An error, or the end of a partition, which is reported as one."""

    partition_name: str
    offset: int
    error: KafkaError


class ReadResult(NamedTuple):
    messages: MessageBatch
    events: list[PartitionEvent]
    #: False if the read stopped at a limit.
    is_drained: bool


class MessageQueue:
    """Receives the messages of some partitions instead of `Consumer.poll`.

    The owner must still call `poll` for rebalances and other errors: confluent-kafka's callbacks
    abort the process if they run outside its own calls.
    """

    def __init__(self, consumer: Any) -> None:
        self._consumer = consumer  # keeps the client handle valid
        self._client = librdkafka.get_client_handle(consumer)
        self._queue = librdkafka.call_function("rd_kafka_queue_new", self._client)
        self._pointers = np.zeros(librdkafka.CHUNK_MESSAGES, np.int64)
        self._cursor = np.zeros(2, np.int64)
        self._buffer = np.empty(0, np.uint8)
        self.set_partitions(())

    def set_partitions(self, partition_names: Collection[str]) -> None:
        """Discard what is queued, and route these partitions here. Call it before `assign`."""
        for pointer in self._pointers[self._cursor[0] : self._cursor[1]].tolist():
            librdkafka.call_function("rd_kafka_message_destroy", pointer)
        self._cursor[:] = 0
        partitions = list(map(parse_partition, partition_names))
        self._topic_names = sorted({topic for topic, _ in partitions})
        indexed = [(self._topic_names.index(topic), partition) for topic, partition in partitions]
        self._source = librdkafka.ConsumerQueue(
            self._client,
            self._queue,
            StringColumn.from_items(f"{topic}\0" for topic in self._topic_names).spans,
            np.array(indexed, np.int64).reshape(-1, 2),
            self._pointers,
            self._cursor,
        )
        self.read(max_count=0, max_bytes=0, timeout=0)

    def read(self, max_count: int, max_bytes: int, timeout: float) -> ReadResult:
        """Return what has arrived, after waiting up to `timeout` seconds for the first message.

        `max_bytes` counts values, keys and headers. One message may exceed it.
        """
        table = np.empty((librdkafka.TABLE_ROWS, max_count), np.int64)
        capacity = max_bytes + _PADDING_BYTES
        while True:
            if len(self._buffer) < capacity:
                self._buffer = np.empty(capacity, np.uint8)
            count, size, next_size = librdkafka.consume_messages(
                self._source, int(timeout * 1000), max_bytes, table, self._buffer[:-_PADDING_BYTES]
            )
            if count or next_size <= 0:
                break
            capacity = next_size + _PADDING_BYTES
        self._buffer[size : size + _PADDING_BYTES] = 0
        buffer = self._buffer[: size + _PADDING_BYTES].tobytes()
        return self._build_result(table[:, :count], buffer, is_drained=next_size < 0)

    def close(self) -> None:
        """Must precede the consumer's `close`, which waits for every message to be destroyed."""
        self.set_partitions(())
        librdkafka.call_function("rd_kafka_queue_destroy", self._queue)

    def _build_result(self, table: Any, buffer: bytes, *, is_drained: bool) -> ReadResult:
        timestamps = table[librdkafka.TIMESTAMP]
        timestamps[timestamps < 0] = time.time() * 1000
        messages = MessageBatch(
            NullableBytesColumn(buffer, table[librdkafka.VALUE_START], table[librdkafka.VALUE_END]),
            NullableBytesColumn(buffer, table[librdkafka.KEY_START], table[librdkafka.KEY_END]),
            HeadersColumn(buffer, table[librdkafka.HEADERS_START], table[librdkafka.HEADERS_END]),
            self._topic_names,
            table[librdkafka.TOPIC_INDEX],
            table[librdkafka.PARTITION],
            table[librdkafka.OFFSET],
            timestamps,
        )
        error_codes = table[librdkafka.ERROR_CODE]
        # An entry of a topic that is no longer read has the index -1.
        is_current = messages.topic_indexes >= 0
        is_message = is_current & (error_codes == 0)
        if is_message.all():
            return ReadResult(messages, [], is_drained)
        events = [
            PartitionEvent(
                format_partition(messages.get_topic(index), int(messages.partitions[index])),
                int(messages.offsets[index]),
                _make_error(int(error_codes[index]), messages.values[index]),
            )
            for index in np.flatnonzero(is_current & ~is_message).tolist()
        ]
        return ReadResult(messages.take(np.flatnonzero(is_message)), events, is_drained)


def _make_error(code: int, description: bytes | None) -> KafkaError:
    if description:
        return KafkaError(code, description.decode(errors="replace"))
    return KafkaError(code)
