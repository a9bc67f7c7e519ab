"""A replica with only the counts that one event's prediction needs, however large the model is."""

from collections import defaultdict
from typing import override

from msgspec import Raw

from stream_nb.model.deltas import SUMS, ModelDelta, TableDelta, TableName
from stream_nb.replication.replica import Replica
from stream_nb.settings import Settings
from stream_nb.store.client import ModelSnapshot, ModelStore
from stream_nb.tokenizer.fields import get_field_key
from stream_nb.tokenizer.token_types import escape_name
from stream_nb.tokenizer.tokenizer import Tokenizer

#: A table with at most this many count entries is read in full.
MAX_FULL_READ_ENTRIES = 500


def load_partial_replica(settings: Settings, features: Raw) -> Replica:
    """Return a replica that predicts `features` as the full model would, and nothing else."""
    if settings.scorer == "textbook":  # it divides by totals over all tokens
        return Replica.open(settings)
    store = ModelStore(settings)
    snapshot = store.require_snapshot()
    settings = snapshot.apply_to_settings(settings)
    return _PartialReplica(settings, store, snapshot, features)


class _PartialReplica(Replica):
    def __init__(
        self, settings: Settings, store: ModelStore, snapshot: ModelSnapshot, features: Raw
    ) -> None:
        #: By field key.
        self._tokens_by_field: dict[str, set[str]] = defaultdict(set)
        for token in Tokenizer(settings).list_tokens(features, include_lookups=True):
            field_key = get_field_key(token.field, settings.tokenizer_version)
            self._tokens_by_field[field_key].add(token.text)
        self._escaped_classes = list(map(escape_name, snapshot.class_counts))
        super().__init__(settings, store, snapshot, index_records=False)

    @override
    def _load_table(self, table_name: str) -> None:
        kind, _, field = TableName.parse(table_name)
        if kind == SUMS:
            super()._load_table(table_name)
            return
        tokens = self._tokens_by_field.get(get_field_key(field, self.settings.tokenizer_version))
        if not tokens:
            return
        entry_names = [
            f"{token}\t{class_name}".encode()
            for token in tokens
            for class_name in self._escaped_classes
        ]
        table_size = self.store.read_table_sizes([table_name])[table_name]
        if table_size <= max(MAX_FULL_READ_ENTRIES, len(entry_names)):
            super()._load_table(table_name)
            return
        # The changelog since the snapshot is applied afterwards, and holds absolute values.
        entries = self.store.read_count_entries(table_name, entry_names)
        self.model.apply_delta(ModelDelta([TableDelta(table_name, entries)]))
