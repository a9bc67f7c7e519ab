"""A new model learns the rows that `send` has produced before it reads anything else.

`send` appends to a topic that may already have traffic. In Kafka's order, the older events would be
answered by an untrained model, and `--start latest` would skip the rows. So they are located when
the model is created, and learned first. Cursors make that survive a crash, and tell the ordinary
read, which still publishes their outputs, not to learn them again.
"""

import logging
from collections.abc import Callable, Generator
from contextlib import closing
from typing import NamedTuple

import numpy as np

from stream_nb.kafka.batch import format_partition
from stream_nb.kafka.scanner import TopicScanner
from stream_nb.messages.batch import MessageBatch
from stream_nb.messages.send_header import SEND_PARTITION, read_send_ids
from stream_nb.native.arrays import Int64Array
from stream_nb.settings import Settings

logger = logging.getLogger(__name__)

_CURSOR_PREFIX = "history-"


class HistoryRange(NamedTuple):
    """The sent rows of one partition. Each field is stored as a cursor."""

    next_offset: int
    end_offset: int
    #: It distinguishes the rows from later ones at the same offsets of a recreated topic.
    max_timestamp: int


def parse_history(cursors: dict[str, int]) -> dict[str, HistoryRange]:
    """Return the ranges that `cursors` describe, by partition name."""
    prefix = _format_cursor_name("next_offset", "")
    return {
        name: HistoryRange(
            *(cursors[_format_cursor_name(field, name)] for field in HistoryRange._fields)
        )
        for name in (key.removeprefix(prefix) for key in cursors if key.startswith(prefix))
    }


def find_unlearned_history(cursors: dict[str, int]) -> dict[str, HistoryRange]:
    ranges = parse_history(cursors).items()
    return {name: history for name, history in ranges if history.next_offset < history.end_offset}


def find_history(
    settings: Settings, watermarks: dict[str, tuple[int, int]], on_progress: Callable[[], None]
) -> dict[str, int]:
    """Return a new model's cursors, given the offset range of each input partition.

    They are empty if no rows were sent, or if the ordinary read finds them first anyway.
    """
    ranges = {name: (low, high) for name, (low, high) in watermarks.items() if low < high}
    send_partitions = {format_partition(topic, SEND_PARTITION) for topic in settings.input}
    if not send_partitions & ranges.keys():
        return {}
    cursors: dict[str, int] = {}
    is_read_first = settings.start == "earliest" and len(ranges) == 1
    with closing(TopicScanner(settings)) as scanner:
        for name in sorted(send_partitions & ranges.keys()):
            history = None
            message_count = 0
            row_count = 0
            for messages in scanner.read_ranges({name: ranges[name]}):
                on_progress()
                if (indexes := _find_sent_messages(messages)).size:
                    row_count += len(indexes)
                    is_read_first &= row_count == message_count + int(indexes[-1]) + 1
                    history = _extend_range(history, messages.take(indexes))
                message_count += len(messages)
            if history is not None and not is_read_first:
                logger.info("Learning the %d rows that were sent to %s first.", row_count, name)
                cursors |= _format_cursors(name, history)
    return cursors


def read_history(
    settings: Settings, history: dict[str, HistoryRange], limit_batch_size: Callable[[int], int]
) -> Generator[tuple[MessageBatch, dict[str, int]]]:
    """Yield the sent rows that remain, each batch with the cursors to commit with it."""
    with closing(TopicScanner(settings)) as scanner:
        for name, remainder in history.items():
            for messages in scanner.read_ranges({name: remainder[:2]}):
                indexes = _find_sent_messages(messages)
                while (size := limit_batch_size(len(indexes))) < len(indexes):
                    remainder = remainder._replace(next_offset=int(messages.offsets[indexes[size]]))
                    yield messages.take(indexes[:size]), _format_cursors(name, remainder)
                    indexes = indexes[size:]
                remainder = remainder._replace(next_offset=int(messages.offsets[-1]) + 1)
                yield messages.take(indexes), _format_cursors(name, remainder)
            if remainder.next_offset < remainder.end_offset:
                logger.warning("Kafka deleted sent rows of %s before they were learned.", name)
                remainder = remainder._replace(next_offset=remainder.end_offset)
                yield MessageBatch.from_values([]), _format_cursors(name, remainder)


def _find_sent_messages(messages: MessageBatch) -> Int64Array:
    send_ids = read_send_ids(messages.headers)
    return np.flatnonzero([] if send_ids is None else send_ids)


def _extend_range(history: HistoryRange | None, rows: MessageBatch) -> HistoryRange:
    history = history or HistoryRange(int(rows.offsets[0]), 0, 0)
    max_timestamp = max(history.max_timestamp, int(rows.timestamps.max()))
    return HistoryRange(history.next_offset, int(rows.offsets[-1]) + 1, max_timestamp)


def _format_cursor_name(field: str, partition_name: str) -> str:
    return f"{_CURSOR_PREFIX}{field}:{partition_name}"


def _format_cursors(partition_name: str, history: HistoryRange) -> dict[str, int]:
    return {
        _format_cursor_name(field, partition_name): value
        for field, value in history._asdict().items()
    }
