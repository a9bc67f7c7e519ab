"""The second in which each record was written, without a timestamp in every record.

A segment's metadata has the times of its first and last write. A commit that appends to it in a
later second than the previous one did also appends a `TIME_MARK` to the segment's `times` key.
"""

import struct
from bisect import bisect_right
from collections.abc import Mapping, Sequence

from stream_nb.records.segments import RecordLogDelta, Segment
from stream_nb.store.client import ModelStore
from stream_nb.store.connection import translate_errors

#: The index of the commit's first record in the segment; the previous second; the new second.
TIME_MARK = struct.Struct("<III")


def build_time_marks(
    previous_segments: Sequence[Mapping[str, Segment]], delta: RecordLogDelta
) -> dict[str, bytes]:
    """Return the mark that `delta` needs, by segment name. `previous_segments` is by log."""
    return {
        segment.name: TIME_MARK.pack(
            previous.record_count, int(previous.written_at), int(segment.written_at)
        )
        for segment in delta.segments
        if (previous := previous_segments[segment.log].get(segment.name))
        and int(previous.written_at) != int(segment.written_at)
    }


class RecordTimes:
    """The write times of one segment's records."""

    def __init__(self, store: ModelStore, segment: Segment) -> None:
        with translate_errors():
            packed_marks = store.redis.get(store.keys.get_times_key(segment.name)) or b""
        self._marks: list[tuple[int, int, int]] = list(TIME_MARK.iter_unpack(packed_marks))
        self._segment = segment

    def get_time(self, record_index: int) -> int | None:
        """Return Unix seconds, or None if marks are missing, as in format 1 or after `import`."""
        if mark_count := bisect_right(self._marks, record_index, key=lambda mark: mark[0]):
            return self._marks[mark_count - 1][2]
        latest_time = self._marks[0][1] if self._marks else int(self._segment.written_at)
        return latest_time if latest_time == int(self._segment.opened_at) else None
