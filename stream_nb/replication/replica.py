"""A local replica of a stored model, kept current from the changelog."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any, Self

from msgspec.structs import replace

from stream_nb.learner.learner import Learner
from stream_nb.model.deltas import ModelDelta, TableDelta
from stream_nb.model.model import Model
from stream_nb.model.steps import RECENT_WINDOW_SIZE
from stream_nb.records.index import INDEX_ENTRY
from stream_nb.records.record_store import RecordStore
from stream_nb.records.schema import Record
from stream_nb.records.segments import LABEL_LOG, IndexAppend, RecordLogDelta
from stream_nb.replication.weight_history import WeightHistory
from stream_nb.settings import Settings
from stream_nb.store.changelog import (
    ChangelogEntry,
    ChangelogPage,
    ChangelogPosition,
    PartitionOffset,
)
from stream_nb.store.client import ModelSnapshot, ModelStore
from stream_nb.tokenizer.tokenizer import Tokenizer


class Replica:
    """After any error its state is undefined: discard it and load another."""

    def __init__(
        self, settings: Settings, store: ModelStore, snapshot: ModelSnapshot, *, index_records: bool
    ) -> None:
        """Load the model. Without `index_records` that is faster, but ids cannot be looked up."""
        settings = snapshot.apply_to_settings(settings)
        self.settings = settings
        self.store = store
        self.instance_id = snapshot.instance_id
        self.tokenizer = Tokenizer(settings)
        self.model = Model(settings)
        self.records = RecordStore(settings, store.read_ranges, snapshot.seed)
        self.learner = Learner(settings, self.model, self.records)
        self.weight_history = WeightHistory(store, snapshot, self.learner)
        self._index_records = index_records
        self._position = snapshot.position
        self._offsets = dict(snapshot.offsets)
        self._cursors = dict(snapshot.cursors)

        self._load_records(snapshot)
        self.model.apply_delta(
            ModelDelta(
                class_counts=snapshot.class_counts,
                weights=snapshot.weights,
                evicted_tokens=store.read_counters()["forgotten", "token"],
            )
        )
        for table_name in snapshot.table_names:
            self._load_table(table_name)
        self._apply_entries(store.read_changelog(self._position))
        self.learner.restore_window(self.records.read_recent_examples(RECENT_WINDOW_SIZE), [])

    @classmethod
    def open(cls, settings: Settings, *, index_records: bool = False) -> Self:
        """Load a replica for reading. The stored tokenizer config overrides `settings`."""
        store = ModelStore(settings)
        snapshot = store.require_snapshot()
        return cls(settings, store, snapshot, index_records=index_records)

    @property
    def position(self) -> ChangelogPosition:
        return self._position

    @property
    def offsets(self) -> dict[str, PartitionOffset]:
        """The next offset to learn from, by partition name."""
        return self._offsets

    @property
    def cursors(self) -> dict[str, int]:
        return self._cursors

    def catch_up(self) -> None:
        """Apply the new commits. Raise ChangelogGapError if the changelog no longer has them."""
        self.apply_page(self.store.read_changelog(self._position))

    def apply_page(
        self, page: ChangelogPage, model_lock: AbstractContextManager[Any] | None = None
    ) -> None:
        """Apply other workers' commits. Local uncommitted changes stay on top of them.

        The model changes only under `model_lock`, and after the last read from Redis. So if Redis
        fails, the model can still predict, although the replica cannot be updated again.
        """
        self._apply_record_deltas(page.entries)
        examples = self._read_window_examples(page.entries)
        with model_lock or nullcontext():
            self._apply_model_deltas(page)
            if examples is not None:
                unlearned_keys = [key for entry in page.entries for key in entry.unlearned_keys]
                self.learner.restore_window(examples, unlearned_keys)

    def mark_committed(
        self,
        position: ChangelogPosition,
        record_log_delta: RecordLogDelta,
        offsets: dict[str, PartitionOffset],
        cursors: dict[str, int],
    ) -> None:
        """Advance to the state after this replica's own commit."""
        self.model.mark_committed()
        self.weight_history.mark_committed()
        self.records.apply_delta(record_log_delta)
        self._position = position
        self._offsets |= offsets
        self._cursors |= cursors

    def _load_records(self, snapshot: ModelSnapshot) -> None:
        self.records.apply_delta(
            RecordLogDelta(
                snapshot.watermarks, snapshot.segments, lookup_state=snapshot.lookup_state
            )
        )
        for segment in snapshot.segments if self._index_records else ():
            size = segment.record_count * INDEX_ENTRY.itemsize
            index_entries = self.store.read_segment_index(segment)[:size]
            append = IndexAppend(segment.log, segment.start, index_entries)
            self.records.apply_delta(RecordLogDelta(snapshot.watermarks, index_appends=[append]))

    def _load_table(self, table_name: str) -> None:
        # Other workers commit meanwhile. Each page comes with the entries that precede it, and
        # both hold absolute values, so applying them in order converges on the stored table.
        cursor = 0
        while True:
            page = self.store.read_changelog(self._position, table_name=table_name, cursor=cursor)
            self._apply_entries(page)
            self.model.apply_delta(ModelDelta([TableDelta(table_name, page.count_entries)]))
            cursor = page.cursor
            if cursor == 0:
                return

    def _apply_entries(self, page: ChangelogPage) -> None:
        self._apply_record_deltas(page.entries)
        self._apply_model_deltas(page)

    def _apply_record_deltas(self, entries: list[ChangelogEntry]) -> None:
        for entry in entries:
            delta = entry.record_log_delta
            self.records.apply_delta(
                delta if self._index_records else replace(delta, index_appends=[])
            )

    def _apply_model_deltas(self, page: ChangelogPage) -> None:
        for entry in page.entries:
            self.model.apply_delta(entry.model_delta)
            self.weight_history.apply_entry(entry)
            self._offsets |= entry.offsets
            self._cursors |= entry.cursors
        self._position = page.position

    def _read_window_examples(self, entries: list[ChangelogEntry]) -> list[Record] | None:
        """Return the newest examples of `entries`, or None if they wrote no labeled record."""
        positions = [
            append.position
            for entry in entries
            for append in entry.record_log_delta.index_appends
            if append.log == LABEL_LOG
        ]
        if not positions:
            return None
        first_number = min(entry.first_sequence_number for entry in entries)
        return self.records.read_recent_examples(RECENT_WINDOW_SIZE, first_number, positions[0])
