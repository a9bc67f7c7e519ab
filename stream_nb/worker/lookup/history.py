"""Infers from an id's messages what its evicted record held.

A wrong inference would unlearn what was never learned, or count a label twice. So wherever the
result depends on something that Kafka does not show, the history is marked as uncertain.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import msgspec
import numpy as np

from stream_nb.learner.batch import DecodedBatch, RowKind, RowOrigins
from stream_nb.learner.offline import OfflineLearner
from stream_nb.learner.record_table import MAX_HISTORY_LENGTH
from stream_nb.native.columns import BytesColumn, StringColumn
from stream_nb.records.schema import LabelVersion, Record
from stream_nb.records.segments import LABEL_LOG
from stream_nb.settings import Settings
from stream_nb.worker.lookup.archive import ArchivedRepair, ArchivedRow, DeadLetter

_UNLIMITED = 2**50


class WaitingLabel(NamedTuple):
    """The parts of a waiting record that identify its messages."""

    version: LabelVersion
    partition: str | None
    offset: int
    timestamp: int
    oldest_timestamp: int
    is_history_full: bool

    @classmethod
    def from_record(cls, record: Record) -> Self:
        versions = (record.current_version, *record.label_history)
        return cls(
            record.current_version,
            record.partition,
            record.offset,
            record.timestamp,
            min(version.timestamp for version in versions),
            len(record.label_history) >= MAX_HISTORY_LENGTH,
        )

    def includes_row(self, row: ArchivedRow, evicted_offsets: Mapping[str, int]) -> bool:
        """Return whether `row` went into the waiting record, and not into an evicted one.

        No message at or above `evicted_offsets` has written to the evicted part of the label log.
        """
        if row.kind <= RowKind.EXAMPLE:
            return False
        if (row.partition, row.offset) == (self.partition, self.offset):
            return True
        is_recent = self.offset >= evicted_offsets.get(self.partition or "", 0)
        if is_recent and self.oldest_timestamp == self.timestamp and row.is_below(evicted_offsets):
            return False  # a copy that is resent with its first timestamp is not a new label
        return row.timestamp >= self.oldest_timestamp


@dataclass(slots=True)
class IdHistory:
    """The rows of one id since it was last forgotten, without those of its waiting label."""

    rows: list[ArchivedRow]
    undos: list[ArchivedRepair] = field(default_factory=list)
    was_forgotten: bool = False
    is_uncertain: bool = False

    @classmethod
    def from_rows(cls, rows: list[ArchivedRow], repairs: Sequence[ArchivedRepair]) -> Self:
        """`rows` must be in offset order within each partition."""
        history = cls(_sort_rows(rows))
        for repair in repairs:
            if repair.repair.is_forget:
                # A file's row does not revert an erasure.
                history.rows = [
                    row
                    for row in history.rows
                    if not (row.is_below(repair.repair.barrier) or row.send_id)
                ]
                history.undos = []
                history.was_forgotten = True
            else:
                history.undos.append(repair)
        return history

    @property
    def has_labels(self) -> bool:
        return any(row.kind != RowKind.EVENT for row in self.rows)

    @property
    def newest_event(self) -> ArchivedRow | None:
        """The last event or, if nothing was served, the last example."""
        for kind in (RowKind.EVENT, RowKind.EXAMPLE):
            for row in reversed(self.rows):
                if row.kind == kind:
                    return row
        return None

    def remove_earlier_events(self) -> None:
        """Keep the rows from the first one with the newest features, if others came before it."""
        indexes = [index for index, row in enumerate(self.rows) if row.kind <= RowKind.EXAMPLE]
        features = [self.rows[index].features for index in indexes]
        if features and (first := features.index(features[-1])):
            self.rows = self.rows[indexes[first] :]

    def remove_waiting_rows(self, label: WaitingLabel, evicted_offsets: Mapping[str, int]) -> None:
        self.rows = [row for row in self.rows if not label.includes_row(row, evicted_offsets)]
        # The remaining labels may be versions that the waiting record had no room for.
        self.is_uncertain |= label.is_history_full and self.has_labels

    def remove_rejected_rows(self, dead_letters: Mapping[tuple[str, int], DeadLetter]) -> None:
        rows: list[ArchivedRow] = []
        for row in self.rows:
            dead_letter = dead_letters.get((row.partition, row.offset))
            is_replay = row.delivery_offset != row.offset
            if dead_letter is None or (
                is_replay and dead_letter.timestamp < row.delivery_timestamp
            ):
                rows.append(row)
            elif dead_letter.reason == b"unmatched-label":
                # Earlier labels waited with this one, unless an event had come before them.
                if all(earlier.kind > RowKind.EXAMPLE for earlier in rows):
                    rows = []
                self.is_uncertain |= any(earlier.kind != RowKind.EVENT for earlier in rows)
        self.rows = rows


def _sort_rows(rows: list[ArchivedRow]) -> list[ArchivedRow]:
    """Merge the partitions by timestamp, as the consumer does."""
    if len(rows) < 2:
        return rows
    max_timestamps: dict[str, int] = {}
    sort_keys = []
    for row in rows:
        timestamp = max(row.delivery_timestamp, max_timestamps.get(row.partition, 0))
        max_timestamps[row.partition] = timestamp
        sort_keys.append(timestamp)
    return [rows[index] for index in sorted(range(len(rows)), key=sort_keys.__getitem__)]


def rebuild_records(
    settings: Settings, histories: Mapping[str, IdHistory], read_at: int
) -> dict[str, Record]:
    """Apply the id rules to `histories` in a temporary model, and return the labeled records.

    An id whose features vary has none: which of them were learned depends on when each message
    was read, and on what had been evicted by then. `read_at` is the latest time at which the
    messages can have been read, in milliseconds.
    """
    offline = OfflineLearner(replace(settings, remember_size=_UNLIMITED, remember=_UNLIMITED))
    digests_by_id: dict[str, set[int]] = {}
    feature_rows = [
        (id, row.features)
        for id, history in histories.items()
        for row in history.rows
        if row.kind <= RowKind.EXAMPLE
    ]
    tokens = offline.tokenizer.tokenize([features for _, features in feature_rows])
    for (id, _), digest in zip(feature_rows, tokens.digests.tolist(), strict=True):
        digests_by_id.setdefault(id, set()).add(digest)

    # Each round has the rows that precede one more undo of each id.
    unread = {id: histories[id].rows for id, digests in digests_by_id.items() if len(digests) == 1}
    undo_index = 0
    while unread:
        undos = {
            id: histories[id].undos[undo_index]
            for id in unread
            if undo_index < len(histories[id].undos)
        }
        rows = [
            (id, row)
            for id, id_rows in unread.items()
            for row in id_rows
            if id not in undos or row.is_below(undos[id].repair.barrier)
        ]
        if rows:
            list(offline.learn(*_build_batch(rows, read_at)))
        if undos:
            decoded = DecodedBatch.from_ids(list(undos), RowKind.RETRACTION)
            list(offline.learn(decoded, repairs=list(undos.values())))
        unread = {
            id: [row for row in unread[id] if not row.is_below(undo.repair.barrier)]
            for id, undo in undos.items()
        }
        undo_index += 1

    store = offline.learner.records
    return {
        record.id: msgspec.structs.replace(record, negative_class=None, sequence_number=0)
        for segment in store.segments[LABEL_LOG].values()
        for record in store.read_segment(segment)
        if record.has_features and record.waiting_message is None
    }


def _build_batch(
    id_rows: list[tuple[str, ArchivedRow]], read_at: int
) -> tuple[DecodedBatch, RowOrigins]:
    rows = [row for _, row in id_rows]
    decoded = DecodedBatch(
        kinds=np.array([row.kind for row in rows], np.int8),
        message_indexes=np.arange(len(rows)),
        ids=StringColumn.from_items(id for id, _ in id_rows),
        features=BytesColumn.from_items([row.features for row in rows]),
        labels=[row.label for row in rows],
        labellers={index: row.labeller for index, row in enumerate(rows) if row.labeller},
        errors={},
    )
    names, partition_indexes = np.unique([row.partition for row in rows], return_inverse=True)
    origins = replace(
        RowOrigins.create_sequential(len(rows)),
        partition_names=names.tolist(),
        partition_indexes=partition_indexes,
        offsets=np.array([row.offset for row in rows], np.int64),
        timestamps=np.array([row.timestamp for row in rows], np.int64),
        read_at=read_at,
        send_ids=np.array([row.send_id for row in rows], np.int64),
    )
    return decoded, origins
