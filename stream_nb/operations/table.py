"""`table`: read a model's frequency tables directly from Redis. This module loads no numba."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from difflib import get_close_matches
from heapq import nsmallest
from typing import Any

from stream_nb.errors import UsageError
from stream_nb.model.deltas import COUNTS, TableName
from stream_nb.store.client import ModelSnapshot, ModelStore
from stream_nb.tokenizer.config import parse_tokenizer_config
from stream_nb.tokenizer.fields import get_field_key
from stream_nb.tokenizer.token_types import TokenType, format_token, get_bucket_range

#: The token types that the textbook scorer uses, and their keys in the `--json` report.
_REPORT_KEYS = {TokenType.VALUE: "fields", TokenType.WORD: "words", TokenType.MIDDLE: "ranges"}
_MAX_LISTED_FIELDS = 20


@dataclass
class FrequencyTable:
    """The counts of one feature group. P(token | class) is `rows[token][class] / totals[class]`."""

    field: str
    token_type: TokenType
    #: Nonzero counts by token and class. Most frequent first; number ranges in ascending order.
    rows: dict[str, dict[str, int]]
    #: `totals` and `token_count` include the tokens that are omitted from `rows`.
    totals: dict[str, int]
    token_count: int


@dataclass
class TableReport:
    #: The number of examples of each class, most frequent first.
    classes: dict[str, int]
    tables: list[FrequencyTable]

    def to_dict(self) -> dict[str, Any]:
        """Return the `--json` report."""
        rows: dict[str, Any] = {}
        totals: dict[str, Any] = {}
        token_counts: dict[str, Any] = {}
        for token_type, key in _REPORT_KEYS.items():
            tables = [table for table in self.tables if table.token_type == token_type]
            rows[key] = {table.field: table.rows for table in tables}
            totals[key] = {table.field: table.totals for table in tables}
            token_counts[key] = {table.field: table.token_count for table in tables}
        return {"classes": self.classes, **rows, "totals": totals, "distinct": token_counts}


def read_frequency_tables(
    store: ModelStore,
    snapshot: ModelSnapshot,
    field: str | None = None,
    max_rows: int | None = None,
) -> TableReport:
    """Return the tables of `field`, each with its `max_rows` most frequent tokens.

    None selects every field, or every token. An unknown `field` raises UsageError.
    """
    table_names = [
        name
        for name in map(TableName.parse, snapshot.table_names)
        if name.kind == COUNTS and name.token_type in _REPORT_KEYS
    ]
    if field is not None:
        version = parse_tokenizer_config(snapshot.tokenizer_config).version
        field = _find_field(field, {name.field for name in table_names}, version)
        table_names = [name for name in table_names if name.field == field]
    table_names.sort(key=lambda name: (name.field, name.token_type))
    tables = (_read_frequency_table(store, name, max_rows) for name in table_names)
    return TableReport(
        _sort_by_count(snapshot.class_counts), [table for table in tables if table.token_count]
    )


def _find_field(field: str, known_fields: set[str], tokenizer_version: int) -> str:
    """Return the model's spelling of `field`, or raise UsageError."""
    for name in known_fields:
        if get_field_key(name, tokenizer_version) == get_field_key(field, tokenizer_version):
            return name
    fields_by_casefold = {name.casefold(): name for name in known_fields}
    if close_matches := get_close_matches(field.casefold(), fields_by_casefold, n=1):
        suggestion = fields_by_casefold[close_matches[0]]
        raise UsageError(f"The model has no field '{field}'. Did you mean '{suggestion}'?")
    field_list = ", ".join(sorted(known_fields)[:_MAX_LISTED_FIELDS])
    if len(known_fields) > _MAX_LISTED_FIELDS:
        field_list += ", ..."
    raise UsageError(f"The model has no field '{field}'. It has {field_list or 'none yet'}.")


def _read_frequency_table(
    store: ModelStore, table_name: TableName, max_rows: int | None
) -> FrequencyTable:
    all_rows: dict[str, dict[str, int]] = defaultdict(dict)
    totals: Counter[str] = Counter()
    for token, class_name, count in store.scan_table(str(table_name)):
        row = all_rows[token]
        # A scan can yield an entry twice, and the later count replaces the earlier one.
        totals[class_name] += count - row.get(class_name, 0)
        row[class_name] = count
    sort_keys = ((-sum(row.values()), token) for token, row in all_rows.items())
    tokens = [token for _, token in nsmallest(max_rows or len(all_rows), sort_keys)]
    token_type = table_name.token_type
    if token_type == TokenType.MIDDLE:
        tokens.sort(key=get_bucket_range)
    rows = {format_token(token_type, token): _sort_by_count(all_rows[token]) for token in tokens}
    return FrequencyTable(table_name.field, token_type, rows, _sort_by_count(totals), len(all_rows))


def _sort_by_count(counts: dict[str, int]) -> dict[str, int]:
    """Return a copy of `counts` in descending order of count, with ties ordered by name."""
    if len(counts) == 1:
        return dict(counts)
    return dict(sorted(counts.items(), key=lambda item: (-item[1], item[0])))
