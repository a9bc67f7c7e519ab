"""Counts the labels that wait to be learned, directly in Redis."""

from typing import NamedTuple

from stream_nb.records.schema import parse_records
from stream_nb.records.segments import ByteRange, Segment
from stream_nb.store.client import ModelStore


class WaitingLabels(NamedTuple):
    label_count: int = 0
    #: The earliest of their timestamps, in Unix seconds.
    oldest_timestamp: float | None = None


class WaitingLabelCounter:
    """Counts waiting labels. A segment is read again only after it has changed."""

    def __init__(self) -> None:
        self._summaries: dict[Segment, WaitingLabels] = {}

    def count_labels(self, store: ModelStore, segments: list[Segment]) -> WaitingLabels:
        self._summaries = {
            segment: self._summaries.get(segment) or _summarize_segment(store, segment)
            for segment in segments
            if segment.may_have_waiting_labels
        }
        summaries = self._summaries.values()
        timestamps = [timestamp for _, timestamp in summaries if timestamp is not None]
        return WaitingLabels(sum(count for count, _ in summaries), min(timestamps, default=None))


def _summarize_segment(store: ModelStore, segment: Segment) -> WaitingLabels:
    [lines] = store.read_ranges([ByteRange(segment.name, 0, segment.size)])
    timestamps = [
        record.labeled_at / 1000
        for record in parse_records(lines)
        if record.waiting_message is not None
    ]
    return WaitingLabels(len(timestamps), min(timestamps, default=None))
