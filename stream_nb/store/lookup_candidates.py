"""Finds the waiting labels and retractions that have not been looked up in Kafka yet."""

from collections.abc import Iterator

from stream_nb.messages.dead_letters import REPLAY_HEADER
from stream_nb.records.edits import rename_classes
from stream_nb.records.lookup_state import LookupWatermark
from stream_nb.records.schema import Record, parse_records
from stream_nb.records.segments import LABEL_LOG, ByteRange, Segment
from stream_nb.store.client import ModelSnapshot, ModelStore


def is_lookup_candidate(record: Record, evicted_until: list[float]) -> bool:
    """Return whether `record` is a label or retraction whose id may have an evicted record."""
    if not record.awaits_event:
        return False
    return bool(evicted_until[LABEL_LOG]) or (record.label is not None and any(evicted_until))


def is_past_watermark(record: Record, watermark: LookupWatermark) -> bool:
    """Return whether the message of a waiting `record` was read after the last lookup began."""
    headers = record.waiting_message.headers if record.waiting_message else None
    # A replayed dead letter has the offset of its first delivery.
    is_replayed = any(name == REPLAY_HEADER for name, _ in headers or ())
    return is_replayed or record.offset >= watermark.offsets.get(record.partition or "", 0)


def may_need_lookup(
    segment: Segment, watermark: LookupWatermark, evicted_until: list[float]
) -> bool:
    """Return whether `segment` may hold a lookup candidate that is past `watermark`."""
    if segment.end <= watermark.label_log_position or not any(evicted_until):
        return False
    # Retractions are not in `waiting_count`.
    may_have_retractions = segment.had_waiting_labels and bool(evicted_until[LABEL_LOG])
    return segment.may_have_waiting_labels or may_have_retractions


def scan_lookup_candidates(
    store: ModelStore, snapshot: ModelSnapshot
) -> Iterator[tuple[int, Record]]:
    """Yield every record of `snapshot` that needs a lookup, and some that were written since.

    Each comes with a log position at or before it, and after every record of an earlier position.
    A commit can move a waiting record to the end of the log, so the scan follows the log until it
    has outrun eviction.
    """
    watermark = snapshot.lookup_state.watermark if snapshot.lookup_state else LookupWatermark()
    position = watermark.label_log_position
    remaining_passes = 2
    while remaining_passes:
        remaining_passes -= 1
        evicted_until = snapshot.watermarks.evicted_until
        for segment in snapshot.segments:
            if segment.end > position and may_need_lookup(segment, watermark, evicted_until):
                start = max(0, position - segment.start)
                [lines] = store.read_ranges([ByteRange(segment.name, start, segment.size - start)])
                if not lines:
                    remaining_passes = 1
                for record in rename_classes(parse_records(lines), snapshot.edits.class_aliases):
                    if is_lookup_candidate(record, evicted_until) and is_past_watermark(
                        record, watermark
                    ):
                        yield segment.start + start, record
        position = snapshot.watermarks.end_positions[LABEL_LOG]
        snapshot = store.require_snapshot()
