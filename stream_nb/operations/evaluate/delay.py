"""Simulate late labels: split each example into an event, and a later label with the same id."""

import zlib
from collections import deque
from typing import NamedTuple

import numpy as np

from stream_nb.learner.batch import NO_FEATURES, DecodedBatch, RowKind
from stream_nb.native.columns import BytesColumn, StringColumn

# Plain integers keep enum lookups out of the per-row loop.
_EVENT = RowKind.EVENT.value
_EXAMPLE = RowKind.EXAMPLE.value
_LABEL = RowKind.LABEL.value
_RETRACTION = RowKind.RETRACTION.value


class _DelayedRow(NamedTuple):
    kind: int
    id: str
    features: bytes
    #: For an event that was split from an example, the label that follows later.
    label: str | None
    line_number: int


class DelayedBatch(NamedTuple):
    decoded: DecodedBatch
    #: The line of the file that each row came from.
    line_numbers: list[int]
    #: The label of each row, including those that are still delayed.
    true_labels: list[str | None]


class LabelDelayQueue:
    """Delays each label and retraction until `delay` more events have been emitted."""

    def __init__(self, delay: int, *, reuses_ids: bool) -> None:
        self._delay = delay
        self._reuses_ids = reuses_ids
        self._event_count = 0
        #: Each delayed row, with the event count at which it is due.
        self._queue: deque[tuple[int, _DelayedRow]] = deque()
        #: By id, the checksum of the features of its first example.
        self._first_checksums: dict[str, int] = {}

    def delay_labels(self, decoded: DecodedBatch, line_numbers: list[int]) -> DelayedBatch:
        """Return the events of `decoded`, interleaved with the labels that have become due.

        Invalid and skipped rows are dropped, and so are the rows beyond `line_numbers`.
        """
        output_rows: list[_DelayedRow] = []
        input_rows = zip(
            decoded.kinds.tolist(),
            decoded.ids,
            decoded.features,
            decoded.labels,
            line_numbers,
            strict=False,
        )
        first_checksums = self._first_checksums
        for kind, event_id, features, label, line_number in input_rows:
            if kind == _EXAMPLE and self._reuses_ids:
                checksum = zlib.crc32(features)
                # A label applies to the newest event of its id, so this example gets a distinct id
                # to keep it from shadowing the earlier one.
                if first_checksums.setdefault(event_id, checksum) != checksum:
                    event_id = f"{event_id}\n{checksum}"
            if kind <= _EXAMPLE:
                output_rows.append(_DelayedRow(_EVENT, event_id, features, label, line_number))
                self._event_count += 1
            if _EXAMPLE <= kind <= _RETRACTION:
                row = _DelayedRow(max(kind, _LABEL), event_id, NO_FEATURES, label, line_number)
                self._queue.append((self._event_count + self._delay, row))
            while self._queue and self._queue[0][0] <= self._event_count:
                output_rows.append(self._queue.popleft()[1])
        return _build_batch(output_rows)

    def drain(self) -> DelayedBatch:
        """Remove and return the rows that are still delayed at the end of the file."""
        rows = [row for _, row in self._queue]
        self._queue.clear()
        return _build_batch(rows)


def _build_batch(rows: list[_DelayedRow]) -> DelayedBatch:
    decoded = DecodedBatch(
        kinds=np.array([row.kind for row in rows], np.int8),
        message_indexes=np.arange(len(rows)),
        ids=StringColumn.from_items(row.id for row in rows),
        features=BytesColumn.from_items([row.features for row in rows]),
        labels=[row.label if row.kind == _LABEL else None for row in rows],
        labellers={},
        errors={},
    )
    return DelayedBatch(decoded, [row.line_number for row in rows], [row.label for row in rows])
