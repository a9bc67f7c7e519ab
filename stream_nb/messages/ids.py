"""Builds the id column: from the parts that --id-at selects, or from each message's location."""

from collections.abc import Sequence

import numpy as np

from stream_nb.errors import InvalidMessageError
from stream_nb.messages.batch import MessageBatch
from stream_nb.messages.json_syntax import BACKSLASH, COLON, copy_span
from stream_nb.messages.normalization import CONTAINER_MARKER
from stream_nb.messages.row_errors import RowChecks
from stream_nb.native.arrays import Array, BoolArray, ByteArray, Int64Array
from stream_nb.native.columns import NullableBytesColumn, Spans, StringColumn
from stream_nb.native.jit import kernel, to_signed
from stream_nb.native.numbers import write_integer

_SEPARATOR = ord("|")
#: A colon and an int64, for each of the partition, the offset and the item.
_MAX_LOCATION_SIZE = 3 * 21

_BAD_TYPE_ERROR = InvalidMessageError("bad-id", "an id must be a string or a number")


class IdBuilder:
    """Joins `part_count` parts to ids of at most `max_size` bytes."""

    def __init__(self, part_count: int, max_size: int) -> None:
        self._max_size = max_size
        self._size_error = InvalidMessageError(
            "id-too-long", f"the id is longer than {max_size} bytes (--max-name-size)"
        )
        self._missing_part_errors = [
            InvalidMessageError("bad-id", f"part {index + 1} of the id is missing (--id-at)")
            for index in range(part_count)
        ]

    def build_ids(
        self, parts: Sequence[NullableBytesColumn], is_unparsable: BoolArray
    ) -> tuple[StringColumn, RowChecks]:
        """Return each row's id, or "" where it is missing, invalid or `is_unparsable`."""
        if len(parts) == 1 and not parts[0].buffer:
            return StringColumn(b"", parts[0].starts, parts[0].starts), []
        is_container = _find_containers(parts[0])
        for part in parts[1:]:
            is_container |= _find_containers(part)
        checks = [(is_container, _BAD_TYPE_ERROR)]
        ids = parts[0]
        if len(parts) > 1:
            is_missing = np.array([part.sizes <= 0 for part in parts])
            has_parts = ~is_missing.all(axis=0)
            checks += zip(is_missing & has_parts, self._missing_part_errors, strict=True)
            ids = _join_parts(parts)
            is_unparsable = is_unparsable | is_missing.any(axis=0)
        sizes = ids.sizes
        is_too_long = sizes > self._max_size
        checks.append((is_too_long, self._size_error))
        is_empty = is_unparsable | is_container | is_too_long | (sizes < 0)
        return StringColumn(
            ids.buffer, ids.starts, np.where(is_empty, ids.starts, ids.ends)
        ), checks


def fill_missing_ids(
    ids: StringColumn, message_indexes: Int64Array, messages: MessageBatch
) -> StringColumn:
    """Return `ids` with `topic:partition:offset` for each empty id.

    The items of a split message, after the first, also get the suffix `:index`.
    """
    topics = StringColumn.from_items(messages.topic_names)
    sizes = ids.sizes
    max_generated_size = topics.sizes.max() + _MAX_LOCATION_SIZE
    output = np.empty(sizes.sum() + max_generated_size * np.count_nonzero(sizes == 0), np.uint8)
    bounds = np.zeros(len(ids) + 1, np.int64)
    locations = np.array([messages.topic_indexes, messages.partitions, messages.offsets], np.int64)
    _write_ids(ids.spans, message_indexes, topics.spans, locations, output, bounds)
    return StringColumn(output[: bounds[-1]].tobytes(), bounds[:-1], bounds[1:])


def _find_containers(column: NullableBytesColumn) -> BoolArray:
    text, starts, ends = column.spans
    is_container = ends > starts
    if len(text):
        is_container &= text.take(starts, mode="clip") == CONTAINER_MARKER
    return is_container


def _join_parts(parts: Sequence[NullableBytesColumn]) -> NullableBytesColumn:
    column = NullableBytesColumn.concatenate(parts)
    output = np.empty(2 * column.sizes.clip(0).sum() + len(column), np.uint8)
    bounds = np.zeros(len(parts[0]) + 1, np.int64)
    _write_joined_parts(column.spans, len(parts), output, bounds)
    return NullableBytesColumn(output[: bounds[-1]].tobytes(), bounds[:-1], bounds[1:])


@kernel
def _write_joined_parts(
    parts: Spans, part_count: int, output: ByteArray, bounds: Int64Array
) -> None:
    """Escape the separator, so that ("a|b", "c") and ("a", "b|c") are different ids."""
    text, starts, ends = parts
    row_count = len(bounds) - 1
    size = 0
    for row in range(row_count):
        for part in range(part_count):
            if part:
                output[size] = _SEPARATOR
                size += 1
            for offset in range(starts[part * row_count + row], ends[part * row_count + row]):
                output[size] = BACKSLASH
                size += text[offset] == BACKSLASH or text[offset] == _SEPARATOR
                output[size] = text[offset]
                size += 1
        bounds[row + 1] = size


@kernel
def _write_ids(
    ids: Spans,
    message_indexes: Int64Array,
    topics: Spans,
    locations: Array,
    output: ByteArray,
    bounds: Int64Array,
) -> None:
    """`locations` has a row each for the messages' topic indexes, partitions and offsets."""
    text, starts, ends = ids
    topic_text, topic_starts, topic_ends = topics
    size = to_signed(0)
    item_index = 0
    for row in range(len(starts)):
        message = message_indexes[row]
        item_index = item_index + 1 if row and message == message_indexes[row - 1] else 0
        if starts[row] < ends[row]:
            size = copy_span(text, starts[row], ends[row], output, size)
        else:
            topic = locations[0, message]
            size = copy_span(topic_text, topic_starts[topic], topic_ends[topic], output, size)
            for component in range(1, 4 if item_index else 3):
                output[size] = COLON
                number = locations[component, message] if component < 3 else item_index
                size = write_integer(number, output, size + 1)
        bounds[row + 1] = size
