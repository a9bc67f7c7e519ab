"""The effect of an edit on the stored counts."""

from collections import Counter
from functools import cache
from io import BytesIO
from itertools import batched

from stream_nb.model.deltas import TableDelta, TableName
from stream_nb.model.model import Model
from stream_nb.records.edits import EditState
from stream_nb.settings import get_field_kind
from stream_nb.tokenizer.fields import get_field_key
from stream_nb.tokenizer.token_types import FIELD_PAIRS_NAME, unescape_name


def merge_class_counts(class_counts: dict[str, int], state: EditState) -> dict[str, int]:
    merged_counts: Counter[str] = Counter()
    for name, count in class_counts.items():
        merged_counts[state.resolve_class(name)] += count
    return dict(merged_counts)


class DroppedFields:
    """Finds the dropped fields of `state` in the names of tables and of count entries."""

    def __init__(self, state: EditState, model: Model) -> None:
        self._rules = state.field_rules
        self._version = model.tokenizer_version
        #: A combination names fields by their keys, which a glob need not match.
        self._keys = {
            get_field_key(field, self._version)
            for field in model.get_field_sizes()
            if self.is_dropped(field)
        }

    def is_dropped(self, field: str) -> bool:
        return field != FIELD_PAIRS_NAME and bool(get_field_kind(field, self._rules, self._version))

    def filter_table(self, table: TableDelta) -> TableDelta:
        """Return `table` without the entries that involve a dropped field."""
        field = TableName.parse(table.name).field
        if self.is_dropped(field):
            return TableDelta(table.name)
        if field != FIELD_PAIRS_NAME or not self._rules:
            return table

        @cache
        def is_dropped_key(escaped_key: bytes) -> bool:
            key = unescape_name(escaped_key.decode())
            return key in self._keys or self.is_dropped(key)

        entries = BytesIO()
        for name, value in batched(BytesIO(table.entries), 2, strict=True):
            # A name is `key TAB value` for each component, and then the class.
            if not any(map(is_dropped_key, name.split(b"\t")[:-1:2])):
                entries.write(name + value)
        return TableDelta(table.name, entries.getvalue().removesuffix(b"\n"))
