"""The locations of records in the logs. Adjacent records are read or erased with one command."""

from collections.abc import Collection

import numpy as np

from stream_nb.native.arrays import Int64Array, StructArray
from stream_nb.records.segments import ByteRange, Segment

#: A record's key, its log, the positions at which its line starts and ends, and whether it is a
#: waiting label.
LOCATION = np.dtype(
    [("key", "u8"), ("log", "i8"), ("start", "i8"), ("end", "i8"), ("is_waiting", "?")], align=True
)
NO_LOCATIONS = np.zeros(0, LOCATION)


def find_segment_indexes(segments: Collection[Segment], positions: Int64Array) -> Int64Array:
    """Return the index in `segments` of the segment at each position, or -1 if it was evicted."""
    return np.searchsorted([segment.start for segment in segments], positions, side="right") - 1


def merge_locations(
    segments: list[Segment], locations: StructArray, max_gap: int
) -> tuple[list[ByteRange], Int64Array]:
    """Return the byte ranges that cover the sorted `locations`, and the log position of each.

    A range includes the next location in its segment if at most `max_gap` bytes lie between them.

    >>> rows = [(0, 0, start, start + 10, False) for start in (0, 10, 30, 40)]
    >>> segments = [Segment(0, start, 0, 0, 0) for start in (0, 40)]
    >>> ranges, _ = merge_locations(segments, np.array(rows, LOCATION), max_gap=0)
    >>> [tuple(byte_range) for byte_range in ranges]
    [('events:0', 0, 20), ('events:0', 30, 10), ('events:40', 0, 10)]
    """
    starts = locations["start"]
    ends = locations["end"]
    segment_indexes = find_segment_indexes(segments, starts)
    is_range_start = np.ones(len(locations), np.bool_)
    is_range_start[1:] = (starts[1:] - ends[:-1] > max_gap) | (
        segment_indexes[1:] != segment_indexes[:-1]
    )
    range_starts = starts[is_range_start]
    range_sizes = ends[np.roll(is_range_start, -1)] - range_starts
    range_segments = segment_indexes[is_range_start]

    segment_names = [segment.name for segment in segments]
    segment_starts = np.array([segment.start for segment in segments], np.int64)
    range_offsets = range_starts - segment_starts[range_segments]
    range_names = map(segment_names.__getitem__, range_segments.data)
    ranges = list(map(ByteRange, range_names, range_offsets.data, range_sizes.data, strict=True))
    return ranges, range_starts


def build_blank_lines(locations: StructArray) -> bytes:
    """Return the concatenated lines that erase `locations`: spaces, each ending in a newline."""
    ends = np.cumsum(locations["end"] - locations["start"])
    lines = np.full(ends[-1] if ends.size else 0, ord(" "), np.uint8)
    lines[ends - 1] = ord("\n")
    return lines.tobytes()
