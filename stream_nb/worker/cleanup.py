"""Chooses what a commit evicts and compresses. It keeps labels that may still find their event."""

import logging
import math
import time
from collections.abc import Collection
from contextlib import closing
from typing import NamedTuple

from stream_nb.kafka.scanner import TopicScanner
from stream_nb.native.columns import StringColumn
from stream_nb.records.index import hash_ids
from stream_nb.records.schema import Record
from stream_nb.records.segments import LABEL_LOG, LogCleanup, Segment
from stream_nb.replication.replica import Replica
from stream_nb.store.lookup_candidates import (
    is_lookup_candidate,
    is_past_watermark,
    may_need_lookup,
)
from stream_nb.worker.reporting import RateLimiter

logger = logging.getLogger(__name__)

#: Waiting labels may exceed the label log's limit by this many bytes before input is throttled.
MAX_EXCESS_BYTES = 64 * 2**20
#: Seconds between two examinations of a segment that could not be evicted.
_RECHECK_INTERVAL = 0.5
_WARNING_INTERVAL = 60.0


class _StreamTime(NamedTuple):
    """The earliest timestamp among the first unread messages of the input partitions."""

    timestamp: float = -math.inf
    partition_name: str | None = None
    #: When it was measured. It says nothing about labels that were written later.
    measured_at: float = 0.0


class CleanupPlan(NamedTuple):
    cleanup: LogCleanup = LogCleanup()
    #: The ids of `cleanup.retained_keys`.
    retained_ids: Collection[str] = ()


class CleanupPlanner:
    """Belongs to the learner stage.

    A waiting label is kept while it awaits a lookup, or while a partition has an unread message
    that is not newer. If such labels are few, they move to the end of the label log. Otherwise the
    log stops evicting, and grows until `should_throttle` stops that.
    """

    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._stream_time = _StreamTime()
        self._blocked_until = 0.0
        self._is_blocked_by_lookup = False
        self._warning_limiter = RateLimiter(_WARNING_INTERVAL)

    def plan_cleanup(self, *, has_backlog: bool) -> CleanupPlan:
        records = self._replica.records
        expired_segments = []
        retained_ids: list[str] = []
        for segment in records.find_expired_segments(time.time()):
            if segment.log == LABEL_LOG and time.monotonic() < self._blocked_until:
                break
            if segment.had_waiting_labels:
                if (ids := self._select_ids_to_move(segment)) is None:
                    self._blocked_until = time.monotonic() + _RECHECK_INTERVAL
                    break
                retained_ids += ids
            expired_segments.append(segment)
        keys = []
        if retained_ids:
            keys = hash_ids(StringColumn.from_items(retained_ids), records.seed).tolist()
        cold_segments = [] if has_backlog else records.find_cold_segments()
        return CleanupPlan(LogCleanup(expired_segments, keys, cold_segments), set(retained_ids))

    @property
    def is_blocked_by_lookup(self) -> bool:
        """Whether the label log cannot evict until a lookup has finished."""
        return self._is_blocked and self._is_blocked_by_lookup

    @property
    def _is_blocked(self) -> bool:
        return time.monotonic() <= self._blocked_until + _RECHECK_INTERVAL

    def should_throttle(self, owned_partitions: Collection[str]) -> bool:
        """Return whether reading `owned_partitions` would only add to too many waiting labels."""
        if not self._is_blocked:
            return False
        if self._replica.records.get_excess_bytes(LABEL_LOG) <= MAX_EXCESS_BYTES:
            return False
        if not self._is_blocked_by_lookup and self._stream_time.partition_name in owned_partitions:
            return False
        if self._warning_limiter.try_acquire():
            logger.warning(
                "Waiting labels exceed --remember-size. Reading slows down until their events are "
                "found; a larger --remember-size avoids that."
            )
        return True

    def _select_ids_to_move(self, segment: Segment) -> list[str] | None:
        """Return the ids to move out of an expired `segment`, or None if it has to stay."""
        if not self._is_mostly_waiting():
            return self._find_ids_to_retain(segment)
        records = self._replica.records
        if may_need_lookup(segment, records.lookup_watermark, records.watermarks.evicted_until):
            self._is_blocked_by_lookup = True
            return None
        return None if self._find_ids_to_retain(segment) else []

    def _is_mostly_waiting(self) -> bool:
        segments = self._replica.records.segments[LABEL_LOG].values()
        waiting_bytes = sum(
            segment.size * segment.waiting_count / segment.record_count
            for segment in segments
            if segment.waiting_count
        )
        max_log_bytes = self._replica.settings.remember_size // 2
        return waiting_bytes > max_log_bytes / 2

    def _find_ids_to_retain(self, segment: Segment) -> list[str]:
        replica = self._replica
        evicted_until = replica.records.watermarks.evicted_until
        if not (segment.may_have_waiting_labels or evicted_until[LABEL_LOG]):
            return []
        watermark = replica.records.lookup_watermark
        lookup_ids = []
        other_records = []
        for record in replica.records.read_segment(segment):
            if (
                segment.end > watermark.label_log_position
                and is_lookup_candidate(record, evicted_until)
                and is_past_watermark(record, watermark)
            ):
                lookup_ids.append(record.id)
            elif record.awaits_event:
                other_records.append(record)
        self._is_blocked_by_lookup = bool(lookup_ids)
        return lookup_ids + self._find_early_ids(other_records, segment.written_at)

    def _find_early_ids(self, records: list[Record], written_at: float) -> list[str]:
        """Return the ids of those `records` whose event may be among the unread messages."""

        def find_ids() -> list[str]:
            timestamp, _, measured_at = self._stream_time
            is_stale = measured_at < written_at
            return [record.id for record in records if is_stale or record.timestamp >= timestamp]

        if (ids := find_ids()) and time.time() - self._stream_time.measured_at > _RECHECK_INTERVAL:
            self._stream_time = self._measure_stream_time()
            return find_ids()
        return ids

    def _measure_stream_time(self) -> _StreamTime:
        settings = self._replica.settings
        measured_at = time.time()
        next_offsets = {name: offset.next_offset for name, offset in self._replica.offsets.items()}
        with closing(TopicScanner(settings)) as scanner:
            low_offsets = scanner.get_start_offsets(settings.input_topics)
            timestamps = scanner.read_first_timestamps(
                {
                    name: (max(low_offsets[name], next_offsets.get(name, 0)), end)
                    for name, end in scanner.get_end_offsets(settings.input_topics).items()
                }
            )
        name = min(timestamps, key=timestamps.__getitem__, default=None)
        return _StreamTime(math.inf if name is None else timestamps[name], name, measured_at)
