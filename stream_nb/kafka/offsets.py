"""Offset queries on a confluent-kafka consumer. Partitions are named `topic:partition`."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from confluent_kafka import OFFSET_INVALID, KafkaError, TopicPartition

from stream_nb.kafka.batch import format_partition, parse_partition
from stream_nb.kafka.clients import REQUEST_TIMEOUT, translate_error, translate_errors
from stream_nb.kafka.config import TRANSACTION_TIMEOUT

UNKNOWN_TOPIC_CODES = (
    KafkaError.UNKNOWN_TOPIC_OR_PART,
    KafkaError._UNKNOWN_TOPIC,
    KafkaError._UNKNOWN_PARTITION,
)
#: Seconds. The request waits for open transactions, including one that must first time out.
GROUP_OFFSETS_TIMEOUT = 3.0 * TRANSACTION_TIMEOUT


class GroupOffset(NamedTuple):
    offset: int
    #: The model instance that committed the offset, or "" if another client did.
    instance_id: str


def make_topic_partition(name: str, offset: int = OFFSET_INVALID) -> TopicPartition:
    return TopicPartition(*parse_partition(name), offset)


def get_partition_name(partition: TopicPartition) -> str:
    return format_partition(partition.topic, partition.partition)


def make_commit_offsets(offsets: dict[str, int], instance_id: str) -> list[TopicPartition]:
    """Return `offsets` as group offsets whose metadata identifies the model instance."""
    return [
        TopicPartition(*parse_partition(name), offset, instance_id)
        for name, offset in offsets.items()
    ]


def resolve_logical_offset(
    consumer: Any,
    names: Iterable[str],
    logical: int,
    timeout: float = REQUEST_TIMEOUT,
    defaults: dict[str, int] | None = None,
) -> dict[str, int]:
    """Return each partition's offset for `logical`: OFFSET_BEGINNING, OFFSET_END or a timestamp.

    A partition without such an offset gets its value in `defaults`, or 0.
    """
    requested = [make_topic_partition(name, logical) for name in names]
    with translate_errors("listing offsets"):
        partitions = requested and consumer.offsets_for_times(requested, timeout)
    for partition in partitions:
        if partition.error is not None:
            raise translate_error(partition.error, f"listing the offsets of '{partition.topic}'")
    offsets = {get_partition_name(partition): partition.offset for partition in partitions}
    defaults = defaults or {}
    return {
        name: defaults.get(name, 0) if offset < 0 else offset for name, offset in offsets.items()
    }


def fetch_group_offsets(consumer: Any, names: Iterable[str]) -> dict[str, GroupOffset]:
    """Return the committed offsets, after any open transaction on them has ended."""
    action = "reading the group's offsets"
    requested = list(map(make_topic_partition, names))
    with translate_errors(action):
        partitions = requested and consumer.committed(requested, GROUP_OFFSETS_TIMEOUT)
    for partition in partitions:
        if partition.error is not None and partition.error.code() not in UNKNOWN_TOPIC_CODES:
            raise translate_error(partition.error, action)
    return {
        get_partition_name(partition): GroupOffset(partition.offset, partition.metadata or "")
        for partition in partitions
        if partition.offset >= 0
    }


def fetch_watermarks(consumer: Any, name: str) -> tuple[int, int]:
    """Return the partition's first offset, and the offset after its last message."""
    with translate_errors(f"listing the offsets of {name}"):
        low, high = consumer.get_watermark_offsets(make_topic_partition(name), REQUEST_TIMEOUT)
    return low, high
