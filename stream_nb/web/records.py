"""Finds the newest records that match a filter, with the times at which they were written."""

import heapq
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from stream_nb.operations.mistakes import is_mistake
from stream_nb.records.edits import ClassAliases, rename_classes
from stream_nb.records.schema import Record, parse_records
from stream_nb.records.segments import EVENT_LOG, LABEL_LOG, ByteRange, Segment
from stream_nb.store.client import ModelSnapshot, ModelStore
from stream_nb.store.record_times import RecordTimes

#: A search reads at most this many lines of each log, erased ones included.
_MAX_SEARCHED_LINES = 100_000
_INITIAL_READ_BYTES = 2**14


class RecordFilter(NamedTuple):
    """The default matches every record that has features."""

    mistakes_only: bool = False
    true_class: str | None = None
    predicted_class: str | None = None

    def matches(self, record: Record) -> bool:
        return (
            record.has_features
            and (not self.mistakes_only or is_mistake(record))
            and self.true_class in (None, record.label)
            and self.predicted_class in (None, record.predicted_class)
        )


class TimedRecord(NamedTuple):
    record: Record
    #: When the event, or its last label, was committed. None if that is unknown.
    written_at: int | None
    segment: Segment


class SearchResult(NamedTuple):
    records: list[TimedRecord]
    #: False if older records may match, but were evicted or not searched.
    is_complete: bool


def find_latest_records(
    store: ModelStore, snapshot: ModelSnapshot, record_filter: RecordFilter, max_count: int
) -> SearchResult:
    """Return up to `max_count` matching records of both logs, newest first."""
    needs_label = record_filter.mistakes_only or record_filter.true_class is not None
    is_complete = True
    matches_by_log = []
    for log in (LABEL_LOG,) if needs_label else (EVENT_LOG, LABEL_LOG):
        segments = [segment for segment in reversed(snapshot.segments) if segment.log == log]
        matches_by_log.append(
            _iter_matches(store, segments, record_filter, snapshot.edits.class_aliases)
        )
        is_complete &= not snapshot.watermarks.evicted_until[log]
        is_complete &= sum(segment.record_count for segment in segments) <= _MAX_SEARCHED_LINES
    matches = heapq.merge(*matches_by_log, key=_get_sort_key, reverse=True)
    return SearchResult(list(islice(matches, max_count)), is_complete)


def _get_sort_key(item: TimedRecord) -> tuple[int, float]:
    return item.written_at or int(item.segment.written_at), item.segment.written_at


def _iter_matches(
    store: ModelStore, segments: list[Segment], record_filter: RecordFilter, aliases: ClassAliases
) -> Iterator[TimedRecord]:
    remaining_count = _MAX_SEARCHED_LINES
    for segment in segments:
        if segment.erased_count == segment.record_count:
            continue
        times = None
        lines = islice(_iter_lines_reversed(store, segment), max(0, remaining_count))
        for index, line in zip(reversed(range(segment.record_count)), lines, strict=False):
            for record in filter(
                record_filter.matches, rename_classes(parse_records(line), aliases)
            ):
                times = times or RecordTimes(store, segment)
                yield TimedRecord(record, times.get_time(index), segment)
        remaining_count -= segment.record_count


def _iter_lines_reversed(store: ModelStore, segment: Segment) -> Iterator[bytes]:
    """Yield one line for each record, erased or not, reading ranges of growing size on demand."""
    end = segment.size
    read_size = _INITIAL_READ_BYTES
    while end:
        start = max(0, end - read_size)
        [chunk] = store.read_ranges([ByteRange(segment.name, start, end - start)])
        if not chunk:  # evicted meanwhile
            return
        partial_line_size = chunk.find(b"\n") + 1 if start else 0
        yield from reversed(chunk[partial_line_size:].split(b"\n")[:-1])
        end = start + partial_line_size
        read_size *= 4
