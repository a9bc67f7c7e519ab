"""Timestamp order across partitions, so that a label is read near its event in a backlog."""

import time
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from stream_nb.kafka.batch import index_partitions
from stream_nb.messages.batch import MessageBatch
from stream_nb.native.arrays import Int64Array
from stream_nb.native.jit import kernel

#: A partition that delivers nothing for this many seconds no longer holds the others back.
_IDLE_TIMEOUT = 5.0
#: Roughly what the record of a waiting label adds to its message's bytes.
_RECORD_OVERHEAD_BYTES = 128


@dataclass(slots=True)
class _PartitionState:
    active_at: float
    #: The greatest timestamp that was read. 0 until the first message.
    timestamp: int = 0
    is_at_end: bool = False
    is_paused: bool = False
    #: The greatest timestamp and the bytes of each batch's share that is past the stream time.
    lead: deque[tuple[int, int]] = field(default_factory=deque)
    lead_bytes: int = 0


class TimestampMerger:
    """Merges each batch by timestamp, and selects the partitions to pause for running ahead.

    The stream time is the least timestamp among the partitions that have unread messages.
    """

    def __init__(self, partition_names: Iterable[str], max_lead_bytes: int) -> None:
        now = time.monotonic()
        self._partitions = {name: _PartitionState(now) for name in partition_names}
        self._max_lead_bytes = max_lead_bytes

    @property
    def paused_partitions(self) -> frozenset[str]:
        return frozenset(name for name, state in self._partitions.items() if state.is_paused)

    def merge_batch(self, messages: MessageBatch, finished: Iterable[str]) -> MessageBatch:
        """Return `messages` by timestamp, each partition's in offset order.

        `finished` names the partitions that are now read to their end.
        """
        names, partition_indexes = index_partitions(messages)
        sort_keys, timestamps, sizes = _summarize_partitions(
            partition_indexes,
            messages.timestamps,
            messages.values.sizes,
            len(names),
            int(time.time() * 1000),
        )
        now = time.monotonic()
        for name, timestamp, size in zip(names, timestamps.tolist(), sizes.tolist(), strict=True):
            state = self._partitions[name]
            state.active_at = now
            state.timestamp = max(state.timestamp, timestamp)
            state.is_at_end = False
            state.lead.append((state.timestamp, size))
            state.lead_bytes += size
        for name in finished:
            self._partitions[name].is_at_end = True
        self._update_pauses(now)
        return messages.take(np.argsort(sort_keys, kind="stable")) if len(names) > 1 else messages

    def _update_pauses(self, now: float) -> None:
        states = self._partitions.values()
        for state in states:
            if state.is_paused:
                state.active_at = now
        unread_timestamps = [
            state.timestamp
            for state in states
            if not state.is_at_end and now - state.active_at < _IDLE_TIMEOUT
        ]
        stream_time = min(unread_timestamps, default=np.inf)
        for state in states:
            while state.lead and state.lead[0][0] <= stream_time:
                state.lead_bytes -= state.lead.popleft()[1]
        is_over_limit = sum(state.lead_bytes for state in states) > self._max_lead_bytes
        fair_share = self._max_lead_bytes // max(1, len(states))
        for state in states:
            # Pausing discards what was prefetched, so the two thresholds are apart.
            if state.lead_bytes <= fair_share // 2:
                state.is_paused = False
            elif is_over_limit and state.lead_bytes > fair_share:
                state.is_paused = True


@kernel
def _summarize_partitions(
    partition_indexes: Int64Array,
    timestamps: Int64Array,
    value_sizes: Int64Array,
    partition_count: int,
    now_ms: int,
) -> tuple[Int64Array, Int64Array, Int64Array]:
    """Return each message's running maximum timestamp, and each partition's maximum and bytes."""
    sort_keys = np.empty(len(timestamps), np.int64)
    max_timestamps = np.zeros(partition_count, np.int64)
    sizes = np.zeros(partition_count, np.int64)
    for row, index in enumerate(partition_indexes):
        max_timestamps[index] = max(max_timestamps[index], min(timestamps[row], now_ms))
        sort_keys[row] = max_timestamps[index]
        sizes[index] += value_sizes[row] + _RECORD_OVERHEAD_BYTES
    return sort_keys, max_timestamps, sizes
