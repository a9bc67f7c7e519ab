"""The reports on the stored counts: top tokens, tables and daily totals."""

import math
import time
from collections import Counter
from dataclasses import replace
from functools import lru_cache, partial
from heapq import heappush, heappushpop
from typing import Any, NamedTuple

from stream_nb.model.deltas import COUNTS, TableName
from stream_nb.operations.table import FrequencyTable, TableReport, read_frequency_tables
from stream_nb.store.daily_totals import read_daily_totals
from stream_nb.web.data_access import StoreProvider, ThrottledCache

_TOP_TOKENS_PER_CLASS = 5
#: Only this many of a table's most frequent tokens are candidates for the top tokens.
_MAX_CANDIDATE_TOKENS = 20_000
_MAX_TABLE_ROWS = 40
_MAX_TABLE_COLUMNS = 30
_MAX_CACHED_FIELDS = 16
_MIN_RELOAD_SECONDS = 4


class _ScoredToken(NamedTuple):
    score: float
    field: str
    token: str
    #: The fraction of the class's examples that have the token, and that of all other examples.
    class_frequency: float
    other_frequency: float


class CountsReporter:
    """Reads and caches the reports on the counts. Any thread may call its methods."""

    def __init__(self, store_provider: StoreProvider) -> None:
        self._store_provider = store_provider
        self._top_tokens = ThrottledCache(self._read_top_tokens, _MIN_RELOAD_SECONDS)
        self._daily_totals = ThrottledCache(self._read_daily_totals, _MIN_RELOAD_SECONDS)
        self._get_field_cache = lru_cache(_MAX_CACHED_FIELDS)(self._create_field_cache)

    def get_top_tokens(self) -> dict[str, Any]:
        """Return the most discriminative tokens of each class."""
        return self._top_tokens.get_value()

    def get_field_tables(self, field: str | None) -> dict[str, Any]:
        """Return the frequency tables of `field`, or of the first field if it is unknown."""
        return self._get_field_cache(field).get_value()

    def get_daily_totals(self) -> dict[str, Any]:
        """Return each day's totals over all classes, oldest first."""
        return self._daily_totals.get_value()

    def _read_daily_totals(self) -> dict[str, Any]:
        with self._store_provider.use_store() as store:
            days = read_daily_totals(store)
        return {"days": [replace(day, classes={}) for day in days], "read_at": time.time()}

    def _create_field_cache(self, field: str | None) -> ThrottledCache[dict[str, Any]]:
        return ThrottledCache(partial(self._read_field_tables, field), _MIN_RELOAD_SECONDS)

    def _read_top_tokens(self) -> dict[str, Any]:
        with self._store_provider.use_store() as store:
            snapshot = store.require_snapshot()
            report = read_frequency_tables(store, snapshot, max_rows=_MAX_CANDIDATE_TOKENS)
        return {"classes": find_top_tokens(report), "read_at": time.time()}

    def _read_field_tables(self, field: str | None) -> dict[str, Any]:
        with self._store_provider.use_store() as store:
            snapshot = store.require_snapshot()
            table_names = map(TableName.parse, snapshot.table_names)
            fields = sorted({name.field for name in table_names if name.kind == COUNTS} - {""})
            field = field if field in fields else next(iter(fields), None)
            report = read_frequency_tables(store, snapshot, field, _MAX_TABLE_ROWS)
        # The largest total first, since a text's words are more informative than its values.
        tables = sorted(report.tables, key=lambda table: -sum(table.totals.values()))
        return {
            "fields": fields,
            "field": field,
            "tables": [_serialize_table(table) for table in tables],
            "read_at": time.time(),
        }


def find_top_tokens(report: TableReport) -> list[dict[str, Any]]:
    """Return, for each class, the tokens with the largest p log(p / q).

    p is the fraction of the class's examples that have the token, and q that of all other
    examples. A token therefore has to be both frequent in the class and rare outside it.
    """
    total_example_count = sum(report.classes.values())
    heaps: dict[str, list[_ScoredToken]] = {class_name: [] for class_name in report.classes}
    for table in report.tables:
        for token, counts in table.rows.items():
            token_total = sum(counts.values())
            for class_name in counts.keys() & heaps.keys():
                # The counts are read after the class sizes, so they may exceed them.
                example_count = report.classes[class_name]
                other_count = token_total - counts[class_name]
                other_example_count = max(total_example_count - example_count, other_count)
                class_frequency = min(1, counts[class_name] / example_count)
                ratio = class_frequency / ((other_count + 0.5) / (other_example_count + 1))
                if ratio > 1:
                    score = class_frequency * math.log(ratio)
                    other_frequency = other_count / max(1, other_example_count)
                    heap = heaps[class_name]
                    push = heappush if len(heap) < _TOP_TOKENS_PER_CLASS else heappushpop
                    push(
                        heap,
                        _ScoredToken(score, table.field, token, class_frequency, other_frequency),
                    )
    return [
        {
            "name": class_name,
            "examples": report.classes[class_name],
            "tokens": [token._asdict() for token in sorted(heap, reverse=True)],
        }
        for class_name, heap in heaps.items()
    ]


def _serialize_table(table: FrequencyTable) -> dict[str, Any]:
    """Return `table` with columns only for the classes that have the most counts in its rows."""
    column_totals = Counter(dict.fromkeys(table.totals, 0))
    for counts in table.rows.values():
        column_totals.update(counts)
    class_names = [name for name, _ in column_totals.most_common(_MAX_TABLE_COLUMNS)]
    if len(column_totals) <= _MAX_TABLE_COLUMNS:
        class_names.sort()  # by name, so that the order of the columns is stable
    return {
        "token_type": table.token_type.external_name,
        "classes": class_names,
        "totals": [table.totals[name] for name in class_names],
        "rows": [
            (token, [counts.get(name, 0) for name in class_names])
            for token, counts in table.rows.items()
        ],
        "token_count": table.token_count,
        "class_count": len(table.totals),
    }
