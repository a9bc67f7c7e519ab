"""The stored layout of the record logs, and the changes that one commit makes to them.

Records are JSON lines in two logs. Each log has half of the size budget, so unlabeled events never
evict training examples. A log grows at its end and loses whole segments at its start. A replaced
record is overwritten with spaces, so the logs hold exactly the current records.

The `name` of a field is its name in Redis, in changelog entries and in export files.
"""

from collections.abc import Callable, Sequence
from io import BytesIO
from typing import Any, NamedTuple

from msgspec import Struct, field

from stream_nb.records.compression import extract_ranges, get_block_indexes
from stream_nb.records.lookup_state import LookupState

#: Records without a label version.
EVENT_LOG = 0
#: Records with a label version, including labels that wait for their event.
LABEL_LOG = 1
#: The stored name of each log.
LOG_NAMES = ("events", "lessons")

#: A commit that adds this much to a log opens a new segment, which is cheaper than appending.
LARGE_APPEND_BYTES = 2**18


class Segment(Struct, frozen=True):
    """The metadata of one contiguous part of a log."""

    log: int = field(name="tape")
    #: The position in the log, in bytes. Positions are never reused.
    start: int
    opened_at: float
    written_at: float
    #: The sequence number of the next training example when the segment was opened.
    first_sequence_number: int = field(name="serial")
    size: int = 0
    record_count: int = field(default=0, name="records")
    erased_count: int = field(default=0, name="erased")
    #: A label or a retraction that waits for its event was written, and may have been erased since.
    had_waiting_labels: bool = False
    #: The number of labels that still wait. None in a segment of format 1.
    waiting_count: int | None = None
    #: The size of the blocks when the segment was compressed, or 0 if it is not.
    compressed_size: int = 0

    @property
    def end(self) -> int:
        return self.start + self.size

    @property
    def may_have_waiting_labels(self) -> bool:
        return self.had_waiting_labels and self.waiting_count != 0

    @property
    def name(self) -> str:
        return f"{LOG_NAMES[self.log]}:{self.start}"


class ByteRange(NamedTuple):
    """A range of bytes within one segment."""

    segment_name: str
    offset: int
    size: int


type RangeReader = Callable[[list[ByteRange]], list[bytes]]


class LogCleanup(NamedTuple):
    """What one commit does to keep the logs within their limits."""

    expired_segments: Sequence[Segment] = ()
    #: Waiting labels in `expired_segments` that are appended to the log again instead of evicted.
    retained_keys: Sequence[int] = ()
    #: Segments to compress.
    cold_segments: Sequence[Segment] = ()

    @property
    def is_empty(self) -> bool:
        return not (self.expired_segments or self.cold_segments)


class LogWatermarks(Struct):
    """The state of the logs that outlives their segments. Each list has one item per log."""

    end_positions: list[int] = field(default_factory=lambda: [0, 0], name="ends")
    #: No record that was written after this time has been evicted.
    evicted_until: list[float] = field(default_factory=lambda: [0.0, 0.0], name="forgotten_until")
    next_sequence_number: int = field(default=0, name="serial")


class IndexAppend(Struct):
    """The index entries of the records that were appended to a log at `position`."""

    log: int = field(name="tape")
    position: int
    #: Rows of `index.INDEX_ENTRY`.
    index_entries: bytes = field(name="listing")


class RecordLogDelta(Struct):
    """What a replica's record store needs in order to follow one commit."""

    watermarks: LogWatermarks = field(name="marks")
    #: The segments that were opened or changed.
    segments: list[Segment] = field(default_factory=list)
    evicted_segments: list[Segment] = field(default_factory=list, name="dropped")
    index_appends: list[IndexAppend] = field(default_factory=list, name="additions")
    #: None if it is unchanged.
    lookup_state: LookupState | None = None


class SegmentAppend(NamedTuple):
    """The records to append to one segment, and their index entries."""

    segment_name: str
    lines: bytes
    index_entries: bytes


class RecordLogWrite(Struct):
    """The writes that one commit makes to the stored logs."""

    delta: RecordLogDelta
    #: One for each of `delta.index_appends`.
    appends: list[SegmentAppend] = field(default_factory=list)
    erased_ranges: list[ByteRange] = field(default_factory=list)
    #: The bytes that overwrite `erased_ranges`, concatenated.
    blank_lines: bytes = b""
    #: For each log, the positions of the erased records.
    replaced_positions: list[Any] = field(default_factory=lambda: [(), ()])
    #: Segments that were appended to after they were opened, and that will not grow again.
    closed_segment_names: list[str] = field(default_factory=list)
    #: By segment name and block index: the frames of a newly compressed segment, and those that
    #: replace blocks with an erased record. They supersede the segment's uncompressed lines.
    frames: dict[str, dict[int, bytes]] = field(default_factory=dict)
    #: The number of current records that leave the store with `delta.evicted_segments`.
    evicted_record_count: int = 0


class InMemoryRecordLog:
    """Storage for both logs in this process, for training without Redis."""

    def __init__(self) -> None:
        self._segments: dict[str, bytearray] = {}
        self._frames: dict[str, dict[int, bytes]] = {}

    def read_ranges(self, ranges: list[ByteRange]) -> list[bytes]:
        return [
            bytes(self._segments[name][offset : offset + size])
            if name in self._segments
            else self._read_compressed_range(name, offset, size)
            for name, offset, size in ranges
        ]

    def _read_compressed_range(self, name: str, offset: int, size: int) -> bytes:
        frames = {index: self._frames[name][index] for index in get_block_indexes(offset, size)}
        return extract_ranges(frames, [(offset, size)])[0]

    def apply_write(self, write: RecordLogWrite) -> None:
        for segment in write.delta.evicted_segments:
            del (self._frames if segment.compressed_size else self._segments)[segment.name]
        for name, frames in write.frames.items():
            self._segments.pop(name, None)
            self._frames.setdefault(name, {}).update(frames)
        for append in write.appends:
            self._segments.setdefault(append.segment_name, bytearray()).extend(append.lines)
        blank_lines = BytesIO(write.blank_lines)
        for name, offset, size in write.erased_ranges:
            self._segments[name][offset : offset + size] = blank_lines.read(size)
