"""One pass over Kafka for waiting labels, or for the targets of a `forget`. It only reads."""

import logging
import time
from collections.abc import Collection, Mapping
from contextlib import closing
from itertools import batched, islice
from threading import Event
from typing import NamedTuple

from stream_nb.kafka.scanner import TopicScanner
from stream_nb.learner.batch import Restoration, RowKind, ServedPrediction
from stream_nb.native.columns import BytesColumn
from stream_nb.records.lookup_state import LookupState, LookupWatermark
from stream_nb.records.schema import Record
from stream_nb.records.segments import LABEL_LOG
from stream_nb.settings import Settings
from stream_nb.store.client import ModelSnapshot, ModelStore
from stream_nb.store.lookup import find_records
from stream_nb.store.lookup_candidates import scan_lookup_candidates
from stream_nb.tokenizer.tokenizer import Tokenizer
from stream_nb.worker.lookup.archive import Archive
from stream_nb.worker.lookup.history import IdHistory, WaitingLabel, rebuild_records

logger = logging.getLogger(__name__)

#: Seconds. Most labels that wait are only slightly ahead of their event, and need no lookup.
_MIN_WAIT_SECONDS = 1.0
#: With at least this many candidates, a pass runs even if those are gone after that wait.
_SAMPLED_LABELS = 10_000
#: Each takes about 1.5 KB of memory during the pass.
MAX_PASS_LABELS = 300_000
#: Milliseconds by which a prediction's timestamp may precede its event's.
_MAX_CLOCK_SKEW = 300_000
_REBUILD_CHUNK_IDS = 10_000


class RecoveredEvent(NamedTuple):
    id: str
    features: bytes
    #: None if Kafka does not have it, or if an earlier label has scored it.
    served: ServedPrediction | None
    restoration: Restoration


class LabelLookupResult(NamedTuple):
    events: list[RecoveredEvent]
    watermark: LookupWatermark
    has_read_kafka: bool = False


class ForgetLookupResult(NamedTuple):
    #: The evicted examples to unlearn, by id.
    records: dict[str, Record]
    #: The ids that may have an evicted example which cannot be rebuilt.
    unerased_ids: set[str]


def look_up_labels(settings: Settings, cancel_requested: Event) -> LabelLookupResult:
    """Find the events of all labels that have started to wait since the last pass."""
    with closing(ModelStore(settings)) as store:
        snapshot = store.require_snapshot()
        sample = islice(scan_lookup_candidates(store, snapshot), _SAMPLED_LABELS)
        sampled_ids = [record.id for _, record in sample]
        if not sampled_ids:
            return LabelLookupResult([], _get_end_watermark(snapshot))
        cancel_requested.wait(_MIN_WAIT_SECONDS)
        later_snapshot = store.require_snapshot()
        labels = {}
        positions = []
        for position, record in scan_lookup_candidates(store, later_snapshot):
            if record.id not in labels:
                positions.append(position)
            if len(positions) > MAX_PASS_LABELS:
                break
            labels[record.id] = WaitingLabel.from_record(record)
        if len(sampled_ids) < _SAMPLED_LABELS and labels.keys().isdisjoint(sampled_ids):
            return LabelLookupResult([], _get_end_watermark(snapshot))
        watermark = _get_end_watermark(later_snapshot)
        if not labels:
            return LabelLookupResult([], watermark)
        snapshot = store.require_snapshot()  # it covers every message of `labels`

    started_at = time.monotonic()
    with closing(TopicScanner(settings)) as scanner:
        lookup = _Lookup(settings, snapshot, scanner, cancel_requested)
        histories = lookup.read_histories(labels, labels, time.time() - settings.remember)
        events = lookup.find_events(histories, labels)
    logger.info(
        "Found the events of %d of %d waiting labels in Kafka: %d messages read in %.1f s.",
        len(events),
        len(histories),
        lookup.archive.scanned_count,
        time.monotonic() - started_at,
    )
    if len(histories) < len(positions):  # the other labels are left to the next pass
        previous_offsets = snapshot.lookup_state.watermark.offsets if snapshot.lookup_state else {}
        position = min(positions[len(histories)], watermark.label_log_position)
        watermark = LookupWatermark(position, previous_offsets)
    return LabelLookupResult(events, watermark, has_read_kafka=True)


def look_up_examples(
    settings: Settings, ids: Collection[str], cancel_requested: Event
) -> ForgetLookupResult:
    """Rebuild the evicted examples of `ids`, however old they are."""
    with closing(ModelStore(settings)) as store:
        labels = {
            id: WaitingLabel.from_record(record)
            for id, records in find_records(store, list(ids)).items()
            for record in records
            if record.awaits_event
        }
        snapshot = store.require_snapshot()
    result = ForgetLookupResult({}, set())
    with closing(TopicScanner(settings)) as scanner:
        lookup = _Lookup(settings, snapshot, scanner, cancel_requested)
        while ids:
            histories = lookup.read_histories(ids, labels, min_written_at=0)
            records = lookup.rebuild_examples(histories)
            result.records.update(records)
            for id, history in histories.items():
                may_be_deleted = not (history.rows or history.was_forgotten or lookup.is_complete)
                if history.is_uncertain or may_be_deleted:
                    result.unerased_ids.add(id)
            ids = [id for id in ids if id not in histories]
    return result


def _get_end_watermark(snapshot: ModelSnapshot) -> LookupWatermark:
    return LookupWatermark(
        snapshot.watermarks.end_positions[LABEL_LOG], _get_next_offsets(snapshot)
    )


def _get_next_offsets(snapshot: ModelSnapshot) -> dict[str, int]:
    return {name: offset.next_offset for name, offset in snapshot.offsets.items()}


class _Lookup:
    """Reads what the model had read at `snapshot`."""

    def __init__(
        self,
        settings: Settings,
        snapshot: ModelSnapshot,
        scanner: TopicScanner,
        cancel_requested: Event,
    ) -> None:
        self.archive = Archive(settings, scanner, snapshot.seed, cancel_requested)
        self._settings = settings
        self._next_offsets = next_offsets = _get_next_offsets(snapshot)
        # A model without a state was migrated, and has not committed since.
        self._state = state = snapshot.lookup_state or LookupState.create_unknown(next_offsets)
        self._labels_evicted_until = snapshot.watermarks.evicted_until[LABEL_LOG]
        self._evicted_until = max(snapshot.watermarks.evicted_until)
        evicted_position = min(
            (segment.start for segment in snapshot.segments if segment.log == LABEL_LOG),
            default=snapshot.watermarks.end_positions[LABEL_LOG],
        )
        self._evicted_offsets = state.get_offsets_after(evicted_position) or next_offsets

        def find_retained_offsets(low_offsets: dict[str, int]) -> dict[str, int]:
            offsets = state.get_retained_offsets(low_offsets)
            return next_offsets if offsets is None else offsets

        self._low_offsets = scanner.get_start_offsets(settings.input_topics)
        #: Kafka has every input message from here on.
        self._retained_offsets = find_retained_offsets(self._low_offsets)
        self._min_offsets = [state.min_offsets]
        repair_low_offsets = scanner.get_start_offsets([settings.repairs_topic])
        if any(repair_low_offsets.values()):
            self._min_offsets.append(find_retained_offsets(repair_low_offsets))
        #: Kafka has everything that the model has ever read.
        self.is_complete = self._retained_offsets == state.initial_offsets and not (
            state.has_unknown_history or any(self._min_offsets)
        )

    def read_histories(
        self, ids: Collection[str], labels: Mapping[str, WaitingLabel], min_written_at: float
    ) -> dict[str, IdHistory]:
        """Return the histories of `ids` or, if memory is short, of the first of them."""
        bounds = [self._low_offsets, *self._min_offsets]
        bounds.append(self._state.get_offsets_before(min_written_at))
        ranges = {
            name: (max(offsets.get(name, 0) for offsets in bounds), self._next_offsets.get(name, 0))
            for name in self._low_offsets
        }
        rows_by_id = self.archive.read_input_rows(ids, ranges)
        repairs = self.archive.read_repairs(rows_by_id, self._next_offsets)
        histories = {
            id: IdHistory.from_rows(rows, repairs.get(id, ())) for id, rows in rows_by_id.items()
        }
        for id, history in histories.items():
            if not self._labels_evicted_until:
                # Every label is still in the record store.
                history.rows = [row for row in history.rows if row.kind == RowKind.EVENT]
                continue
            if id in labels:
                history.remove_waiting_rows(labels[id], self._evicted_offsets)
            history.is_uncertain |= self._may_lack_labels(history)
        return histories

    def rebuild_examples(self, histories: Mapping[str, IdHistory]) -> dict[str, Record]:
        """Return the labeled records of `histories`, and mark as uncertain those that fail."""
        labeled = {id: history for id, history in histories.items() if history.has_labels}
        if not labeled:
            return {}
        origins = {(row.partition, row.offset) for item in labeled.values() for row in item.rows}
        dead_letters = self.archive.read_dead_letters(origins)
        for history in labeled.values():
            history.remove_rejected_rows(dead_letters or {})
            # A `forget` also erases what is read between its barrier and its commit.
            history.is_uncertain |= history.has_labels and (
                dead_letters is None
                or history.was_forgotten
                or any(row.is_below(self._state.initial_offsets) for row in history.rows)
            )
        labeled = {id: history for id, history in labeled.items() if history.has_labels}
        records: dict[str, Record] = {}
        certain_items = [item for item in labeled.items() if not item[1].is_uncertain]
        for items in batched(certain_items, _REBUILD_CHUNK_IDS, strict=False):
            records |= rebuild_records(
                self._settings, dict(items), int(self._labels_evicted_until * 1000)
            )
        for id, history in labeled.items():
            history.is_uncertain |= id not in records
        return records

    def find_events(
        self, histories: Mapping[str, IdHistory], labels: Mapping[str, WaitingLabel]
    ) -> list[RecoveredEvent]:
        if self._settings.id_scope == "event":
            for history in histories.values():
                history.remove_earlier_events()
        records = self.rebuild_examples(histories)
        events = {id: event for id, history in histories.items() if (event := history.newest_event)}
        unscored_events = {
            id: event
            for id, event in events.items()
            if id not in records and event.kind == RowKind.EVENT
        }
        predictions = {id: event.served for id, event in unscored_events.items() if event.served}
        if unscored_events := {id: row for id, row in unscored_events.items() if not row.served}:
            timestamp = min(event.delivery_timestamp for event in unscored_events.values())
            min_timestamp = min(timestamp, int(self._evicted_until * 1000)) - _MAX_CLOCK_SKEW
            predictions |= self.archive.read_predictions(unscored_events, min_timestamp)
        features = BytesColumn.from_items([event.features for event in events.values()])
        # On this thread, since embedding would block the learner stage.
        features = Tokenizer(self._settings).append_embeddings(features)
        return [
            RecoveredEvent(
                id,
                event_features,
                predictions.get(id),
                Restoration(records.get(id), labels[id].version, histories[id].is_uncertain),
            )
            for id, event_features in zip(events, features, strict=True)
        ]

    def _may_lack_labels(self, history: IdHistory) -> bool:
        """Return whether the id may have an evicted label of which Kafka has no message."""
        if not history.rows:
            return False
        first_row = history.rows[0]
        confirm_after = self._settings.confirm_after
        if (
            confirm_after
            and first_row.timestamp / 1000 + confirm_after < self._labels_evicted_until
        ):
            return True
        is_truncated = self._retained_offsets != self._state.initial_offsets
        return is_truncated and first_row.is_below(self._retained_offsets)
