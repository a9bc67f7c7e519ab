"""Builds the writes with which one commit evicts, erases, compresses and appends records."""

from collections.abc import Iterable, Sequence

import numpy as np
from msgspec.structs import replace

from stream_nb.native.arrays import StructArray
from stream_nb.records.compression import (
    BLOCK_BYTES,
    compress_blocks,
    compress_segment,
    get_block_indexes,
    overwrite_range,
)
from stream_nb.records.encoder import RecordBlock
from stream_nb.records.index import INDEX_ENTRY
from stream_nb.records.locations import build_blank_lines, find_segment_indexes, merge_locations
from stream_nb.records.segments import (
    LARGE_APPEND_BYTES,
    ByteRange,
    IndexAppend,
    LogWatermarks,
    RangeReader,
    RecordLogDelta,
    RecordLogWrite,
    Segment,
    SegmentAppend,
)


class WriteBuilder:
    """Call its methods in the order of their definition. It does not change its arguments."""

    def __init__(
        self,
        segments: Sequence[dict[str, Segment]],
        watermarks: LogWatermarks,
        read_ranges: RangeReader,
        now: float,
    ) -> None:
        self._segments = [dict(log_segments) for log_segments in segments]
        self._first_sequence_number = watermarks.next_sequence_number
        self._watermarks = replace(
            watermarks,
            end_positions=list(watermarks.end_positions),
            evicted_until=list(watermarks.evicted_until),
        )
        self._write = RecordLogWrite(RecordLogDelta(self._watermarks))
        self._changed_segments: dict[str, Segment] = {}
        self._read_ranges = read_ranges
        self._now = now

    def evict_segments(self, segments: Iterable[Segment], retained_count: int) -> None:
        """Evict `segments`, of whose records `retained_count` will be appended again."""
        self._write.evicted_record_count = -retained_count
        for segment in segments:
            del self._segments[segment.log][segment.name]
            self._write.delta.evicted_segments.append(segment)
            self._write.evicted_record_count += segment.record_count - segment.erased_count
            self._watermarks.evicted_until[segment.log] = segment.written_at

    def erase_records(self, log: int, locations: StructArray) -> None:
        """Overwrite the records at `locations` with blank lines, unless they are evicted."""
        segments = list(self._segments[log].values())
        locations = locations[np.unique(locations["start"], return_index=True)[1]]
        self._write.replaced_positions[log] = locations["start"].copy()
        segment_indexes = find_segment_indexes(segments, locations["start"])
        locations = locations[segment_indexes >= 0]
        segment_indexes = segment_indexes[segment_indexes >= 0]

        is_compressed = np.array([bool(segment.compressed_size) for segment in segments], np.bool_)
        plain_locations = locations[~is_compressed[segment_indexes]]
        self._write.erased_ranges += merge_locations(segments, plain_locations, max_gap=0)[0]
        self._write.blank_lines += build_blank_lines(plain_locations)

        erased_counts = np.bincount(segment_indexes)
        waiting_counts = np.bincount(segment_indexes, locations["is_waiting"])
        for index in np.flatnonzero(erased_counts).tolist():
            segment = segments[index]
            if segment.compressed_size:
                self._erase_from_blocks(segment, locations[segment_indexes == index])
            self._update_segment(
                replace(
                    segment,
                    erased_count=segment.erased_count + int(erased_counts[index]),
                    waiting_count=_add_waiting_count(segment, -int(waiting_counts[index])),
                )
            )

    def compress_segment(self, segment: Segment) -> None:
        """Compress `segment`, unless this commit or another worker's has changed it."""
        if self._segments[segment.log].get(segment.name) == segment:
            [lines] = self._read_ranges([ByteRange(segment.name, 0, segment.size)])
            frames = compress_segment(lines)
            self._write.frames[segment.name] = frames
            self._update_segment(replace(segment, compressed_size=sum(map(len, frames.values()))))

    def append_blocks(
        self, blocks: list[RecordBlock], max_segment_bytes: int, max_open_seconds: float
    ) -> None:
        """Append `blocks` to the last segment of their log, or to a new one if that is full."""
        log = blocks[0].log
        position = self._watermarks.end_positions[log]
        lines = b"".join(block.lines for block in blocks)
        segment = next(reversed(self._segments[log].values()), None)
        if (
            segment is None
            or len(lines) >= LARGE_APPEND_BYTES
            or segment.size >= max_segment_bytes
            or self._now - segment.opened_at >= max_open_seconds
        ):
            if segment is not None and segment.written_at != segment.opened_at:
                self._write.closed_segment_names.append(segment.name)
            segment = Segment(
                log, position, self._now, self._now, self._first_sequence_number, waiting_count=0
            )
        index_entries = b"".join(block.index_entries.tobytes() for block in blocks)
        self._write.appends.append(SegmentAppend(segment.name, lines, index_entries))
        self._write.delta.index_appends.append(IndexAppend(log, position, index_entries))
        self._watermarks.end_positions[log] += len(lines)
        masks = [block.waiting_mask for block in blocks if block.waiting_mask is not None]
        self._update_segment(
            replace(
                segment,
                written_at=self._now,
                size=segment.size + len(lines),
                record_count=segment.record_count + len(index_entries) // INDEX_ENTRY.itemsize,
                had_waiting_labels=segment.had_waiting_labels or bool(masks),
                waiting_count=_add_waiting_count(segment, sum(int(mask.sum()) for mask in masks)),
            )
        )

    def build_write(self, next_sequence_number: int) -> RecordLogWrite:
        self._watermarks.next_sequence_number = next_sequence_number
        self._write.delta.segments = list(self._changed_segments.values())
        return self._write

    def _update_segment(self, segment: Segment) -> None:
        self._segments[segment.log][segment.name] = segment
        self._changed_segments[segment.name] = segment

    def _erase_from_blocks(self, segment: Segment, locations: StructArray) -> None:
        """Recompress the blocks that hold `locations`, so that no erased byte remains in Redis."""
        offsets = (locations["start"] - segment.start).tolist()
        sizes = (locations["end"] - locations["start"]).tolist()
        indexes = sorted(set().union(*map(get_block_indexes, offsets, sizes, strict=True)))
        ranges = [ByteRange(segment.name, index * BLOCK_BYTES, BLOCK_BYTES) for index in indexes]
        blocks = dict(zip(indexes, map(bytearray, self._read_ranges(ranges)), strict=True))
        for offset, size in zip(offsets, sizes, strict=True):
            overwrite_range(blocks, offset, b"\n".rjust(size))
        self._write.frames[segment.name] = compress_blocks(blocks)


def _add_waiting_count(segment: Segment, count: int) -> int | None:
    return None if segment.waiting_count is None else segment.waiting_count + count
