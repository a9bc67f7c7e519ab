"""The bounded store of records: a local index over the stored record logs.

The index identifies the new ids of a whole batch without a request to Redis, so a plain event
costs Redis only its share of one append.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from itertools import chain, compress, islice
from typing import Any, NamedTuple

import numpy as np

from stream_nb.native.arrays import Int64Array, StructArray, UInt64Array
from stream_nb.records.edits import rename_classes
from stream_nb.records.encoder import RecordBlock
from stream_nb.records.index import INDEX_ENTRY, RecordIndex
from stream_nb.records.locations import LOCATION, merge_locations
from stream_nb.records.lookup_state import LookupState, LookupWatermark
from stream_nb.records.schema import Record, parse_records
from stream_nb.records.segments import (
    EVENT_LOG,
    LABEL_LOG,
    ByteRange,
    LogCleanup,
    LogWatermarks,
    RangeReader,
    RecordLogDelta,
    RecordLogWrite,
    Segment,
)
from stream_nb.records.write_builder import WriteBuilder
from stream_nb.settings import Settings

_LOGS = (EVENT_LOG, LABEL_LOG)
#: A full log has about this many segments, by age or by size. A segment is the unit of eviction.
_SEGMENTS_PER_LOG = 64
_MAX_SEGMENT_BYTES = 2 * 2**20
#: Reading this many unneeded bytes costs about as much as one more command.
_MAX_READ_GAP_BYTES = 1024
_INITIAL_READ_BYTES = 2**15
#: A compressed record counts as at least this much, which bounds the memory of the local index.
_MIN_COMPRESSED_RECORD_BYTES = 72


class _InFlightWrite(NamedTuple):
    write: RecordLogWrite
    future: Future[Any]

    @property
    def is_committed(self) -> bool:
        future = self.future
        return future.done() and not future.cancelled() and future.exception() is None


class RecordStore:
    """Looks records up by key, and prepares the writes that replace and evict them.

    It is not thread-safe. Another thread affects it only by completing a future that was passed
    to `track_in_flight`.
    """

    def __init__(self, settings: Settings, read_ranges: RangeReader, seed: int) -> None:
        self.seed = seed
        self.watermarks = LogWatermarks()
        #: None until the model's first commit in format 2.
        self.lookup_state: LookupState | None = None
        #: For each log, its segments by name, oldest first.
        self.segments: tuple[dict[str, Segment], ...] = ({}, {})
        self._indexes = (RecordIndex(), RecordIndex())
        self._in_flight: deque[_InFlightWrite] = deque()
        self._read_ranges = read_ranges
        self._class_aliases = dict(settings.class_aliases)
        self._max_age_seconds = settings.remember
        self._max_log_bytes = settings.remember_size // 2

    @property
    def lookup_watermark(self) -> LookupWatermark:
        return self.lookup_state.watermark if self.lookup_state else LookupWatermark()

    def apply_delta(self, delta: RecordLogDelta) -> None:
        """Update the segments and the index to their state after the commit of `delta`."""
        self.watermarks = delta.watermarks
        self.lookup_state = delta.lookup_state or self.lookup_state
        for segment in delta.evicted_segments:
            del self.segments[segment.log][segment.name]
            self._indexes[segment.log].evict_before(segment.start + segment.size)
        for segment in delta.segments:
            self.segments[segment.log][segment.name] = segment
        for append in delta.index_appends:
            index_entries = np.frombuffer(append.index_entries, INDEX_ENTRY)
            self._indexes[append.log].add_entries(index_entries, append.position)

    def track_in_flight(self, write: RecordLogWrite, future: Future[Any]) -> None:
        """Register a `write` whose delta was applied locally before Redis has stored it.

        `future` must succeed once Redis has the write, and fail if it never will. Until it
        succeeds, lookups by key are served from `write`, and scans of a segment wait for it.
        """
        self._drop_committed_writes()
        self._in_flight.append(_InFlightWrite(write, future))

    def _drop_committed_writes(self) -> None:
        while self._in_flight and self._in_flight[0].is_committed:
            self._in_flight.popleft()

    def _wait_for_writes(self) -> None:
        """Block until Redis has every in-flight write. Raise the error of one that failed."""
        while self._in_flight:
            self._in_flight[0].future.result()
            self._in_flight.popleft()

    def get_record_sizes(self, keys: UInt64Array, version_keys: UInt64Array) -> Int64Array:
        """Return the bytes stored under each key and its version key, or 0 if both are new."""
        event_index, label_index = self._indexes
        # Only a record with a label version moves to a version key.
        return (
            event_index.find_records(keys)[1]
            + label_index.find_records(keys)[1]
            + label_index.find_records(version_keys)[1]
        )

    def list_label_keys(self) -> UInt64Array:
        """Return every key that the label log indexes, including some that have no record now."""
        return self._indexes[LABEL_LOG].list_keys()

    def find_family_keys(self, keys: UInt64Array) -> UInt64Array:
        """Return every indexed key in the families of `keys`. This scans the whole index."""
        return np.concatenate([index.find_family_keys(keys) for index in self._indexes])

    def fetch_records(self, keys: UInt64Array) -> tuple[list[Record], StructArray]:
        """Return the current records of `keys`, and their locations.

        If both logs index a key, one of its two lines is erased, and is left out.
        """
        # This must precede the read: a write may be dropped only if the read will include it.
        self._drop_committed_writes()
        locations = [self._find_locations(log, keys) for log in _LOGS]
        lines = [
            line
            for log, log_locations in enumerate(locations)
            if log_locations.size
            for line in self._read_lines(log, log_locations)
        ]
        is_live = [line.startswith(b"[") for line in lines]
        records = self._parse_records(b"".join(compress(lines, is_live)))
        live_locations = np.concatenate(locations, dtype=LOCATION)[is_live]
        if locations[LABEL_LOG].size:
            is_waiting = [record.waiting_message is not None for record in records]
            live_locations["is_waiting"] = is_waiting
        return records, live_locations

    def _find_locations(self, log: int, keys: UInt64Array) -> StructArray:
        """Return the distinct locations of `keys` in `log`, sorted by position."""
        positions, sizes = self._indexes[log].find_records(keys)
        rows = np.flatnonzero(sizes)
        for write, _ in self._in_flight:
            rows = rows[~np.isin(positions[rows], write.replaced_positions[log])]
        rows = rows[np.unique(positions[rows], return_index=True)[1]]
        locations = np.zeros(len(rows), LOCATION)
        locations["key"] = keys[rows]
        locations["log"] = log
        locations["start"] = positions[rows]
        locations["end"] = positions[rows] + sizes[rows]
        return locations

    def _read_lines(self, log: int, locations: StructArray) -> list[bytes]:
        """Return the line at each location, from an in-flight write or else from Redis."""
        in_flight_chunks = {
            index_append.position: append.lines
            for write, _ in self._in_flight
            for index_append, append in zip(write.delta.index_appends, write.appends, strict=True)
            if index_append.log == log
        }
        committed_end = min(in_flight_chunks, default=self.watermarks.end_positions[log])
        ranges, range_starts = merge_locations(
            list(self.segments[log].values()),
            locations[locations["start"] < committed_end],
            _MAX_READ_GAP_BYTES,
        )
        chunks = [*(self._read_ranges(ranges) if ranges else ()), *in_flight_chunks.values()]
        chunk_starts = np.concatenate([range_starts, np.fromiter(in_flight_chunks, np.int64)])
        chunk_indexes = np.searchsorted(chunk_starts, locations["start"], side="right") - 1
        starts = locations["start"] - chunk_starts[chunk_indexes]
        ends = locations["end"] - chunk_starts[chunk_indexes]
        return [
            chunks[index][start:end]
            for index, start, end in zip(chunk_indexes.data, starts.data, ends.data, strict=True)
        ]

    def read_segment(self, segment: Segment) -> list[Record]:
        """Return the current records in `segment`, oldest first."""
        self._wait_for_writes()
        [lines] = self._read_ranges([ByteRange(segment.name, 0, segment.size)])
        return self._parse_records(lines)

    def _parse_records(self, lines: bytes) -> list[Record]:
        return rename_classes(parse_records(lines), self._class_aliases)

    def _read_reversed(self, segment: Segment, min_offset: int = 0) -> Iterator[Record]:
        """Yield the current records in `segment`, newest first, reading ranges on demand.

        `min_offset` is where the scan stops, and must be the start of a line.
        """
        self._wait_for_writes()
        end = segment.size
        read_size = _INITIAL_READ_BYTES
        while end > min_offset:
            start = max(min_offset, end - read_size)
            [lines] = self._read_ranges([ByteRange(segment.name, start, end - start)])
            partial_line_size = lines.find(b"\n") + 1 if start > min_offset else 0
            yield from reversed(self._parse_records(lines[partial_line_size:]))
            end = start + partial_line_size
            read_size *= 4

    def read_latest_events(self, count: int) -> list[Record]:
        """Return up to `count` unlabeled events from the last two segments, newest first."""
        segments = islice(reversed(self.segments[EVENT_LOG].values()), 2)
        return list(islice(chain.from_iterable(map(self._read_reversed, segments)), count))

    def iter_latest_examples(self) -> Iterator[Record]:
        """Yield the learned records, most recently written first, reading ranges on demand."""
        for segment in reversed(self.segments[LABEL_LOG].values()):
            yield from (record for record in self._read_reversed(segment) if record.is_learned)

    def read_recent_examples(
        self, count: int, min_sequence_number: int = 0, min_position: int = 0
    ) -> list[Record]:
        """Return the records of the last `count` training examples, oldest first.

        Examples before `min_sequence_number`, or before `min_position` in the log, are left out.
        """
        next_sequence_number = self.watermarks.next_sequence_number
        min_sequence_number = max(min_sequence_number, next_sequence_number - count)
        missing_numbers = set(range(min_sequence_number, next_sequence_number))
        examples: list[Record] = []
        for segment in reversed(self.segments[LABEL_LOG].values()):
            if not missing_numbers or segment.start + segment.size <= min_position:
                break
            for record in self._read_reversed(segment, max(0, min_position - segment.start)):
                if record.sequence_number >= min_sequence_number and record.is_learned:
                    examples.append(record)
                    missing_numbers.discard(record.sequence_number)
                    if not missing_numbers:
                        break
            if segment.first_sequence_number <= min_sequence_number:
                break
        return sorted(examples, key=lambda record: record.sequence_number)[-count:]

    def find_expired_segments(self, now: float) -> list[Segment]:
        """Return the segments past the age limit or the size limit, oldest first in each log.

        The size limit never expires the last segment of a log.
        """
        expired_segments = []
        for log, segments in enumerate(self.segments):
            excess_bytes = self.get_excess_bytes(log)
            for index, segment in enumerate(segments.values()):
                exceeds_size = excess_bytes > 0 and index < len(segments) - 1
                if not (exceeds_size or segment.written_at < now - self._max_age_seconds):
                    break
                expired_segments.append(segment)
                excess_bytes -= _get_stored_size(segment)
        return expired_segments

    def find_cold_segments(self) -> list[Segment]:
        """Return the next segment to compress, if there is one.

        The newest half of a log's size limit stays uncompressed: most labels refer to it, and
        replacing a record is several times slower in a compressed segment.
        """
        for log, segments in enumerate(self.segments):
            hot_start = self.watermarks.end_positions[log] - self._max_log_bytes // 2
            for segment in segments.values():
                if segment.end >= hot_start:
                    break
                if not segment.compressed_size:
                    return [segment]
        return []

    def get_excess_bytes(self, log: int) -> int:
        """Return by how much `log` exceeds its size limit, which is negative if it does not."""
        return sum(map(_get_stored_size, self.segments[log].values())) - self._max_log_bytes

    def get_retention_seconds(self, now: float, log: int = EVENT_LOG) -> float:
        """Return the length of the period before `now` from which `log` has evicted nothing."""
        return min(self._max_age_seconds, now - self.watermarks.evicted_until[log])

    def prepare_write(
        self,
        blocks: list[RecordBlock],
        erased_locations: StructArray,
        cleanup: LogCleanup,
        next_sequence_number: int,
        now: float,
    ) -> RecordLogWrite:
        """Return the write that appends `blocks`, erases records and applies `cleanup`.

        The store does not change until the write's delta is passed to `apply_delta`.
        """
        builder = WriteBuilder(self.segments, self.watermarks, self._read_current_blocks, now)
        # Another worker may have evicted or appended to a segment since it expired.
        evicted_segments = [
            current_segment
            for segment in cleanup.expired_segments
            if (current_segment := self.segments[segment.log].get(segment.name))
            and current_segment.size == segment.size
        ]
        retained_count = 0
        if cleanup.retained_keys:
            keys = np.array(cleanup.retained_keys, np.uint64)
            block = self._copy_records(keys, evicted_segments, erased_locations)
            retained_count = len(block.index_entries)
            blocks = [block, *blocks]
        builder.evict_segments(evicted_segments, retained_count)
        for log in _LOGS if erased_locations.size else ():
            if (locations := erased_locations[erased_locations["log"] == log]).size:
                builder.erase_records(log, locations)
        for segment in cleanup.cold_segments:
            builder.compress_segment(segment)
        max_segment_bytes = min(self._max_log_bytes // _SEGMENTS_PER_LOG, _MAX_SEGMENT_BYTES)
        max_open_seconds = self._max_age_seconds / _SEGMENTS_PER_LOG
        for log in _LOGS:
            if log_blocks := [block for block in blocks if block.log == log and block.lines]:
                builder.append_blocks(log_blocks, max_segment_bytes, max_open_seconds)
        return builder.build_write(next_sequence_number)

    def _read_current_blocks(self, ranges: list[ByteRange]) -> list[bytes]:
        """Read bytes that will be written back, which must include every in-flight erasure."""
        self._wait_for_writes()
        return self._read_ranges(ranges)

    def _copy_records(
        self, keys: UInt64Array, evicted_segments: Sequence[Segment], erased_locations: StructArray
    ) -> RecordBlock:
        """Return the current records of `keys` in the evicted part of the label log."""
        ends = [segment.end for segment in evicted_segments if segment.log == LABEL_LOG]
        locations = self._find_locations(LABEL_LOG, keys[~np.isin(keys, erased_locations["key"])])
        locations = locations[locations["start"] < max(ends, default=0)]
        all_lines = self._read_lines(LABEL_LOG, locations) if locations.size else []
        is_live = np.array([line.startswith(b"[") for line in all_lines], np.bool_)
        lines = b"".join(compress(all_lines, is_live))
        index_entries = np.empty(is_live.sum(), INDEX_ENTRY)
        index_entries["key"] = locations["key"][is_live]
        index_entries["size"] = (locations["end"] - locations["start"])[is_live]
        is_waiting = [record.waiting_message is not None for record in parse_records(lines)]
        return RecordBlock(LABEL_LOG, lines, index_entries, np.array(is_waiting, np.bool_))


def _get_stored_size(segment: Segment) -> int:
    index_size = segment.record_count * INDEX_ENTRY.itemsize
    if not segment.compressed_size:
        return segment.size + index_size
    min_size = min(segment.record_count * _MIN_COMPRESSED_RECORD_BYTES, segment.size + index_size)
    return max(segment.compressed_size + index_size, min_size)
