"""Report how each field was tokenized, and detect fields that are ids or that leak the label."""

from collections import defaultdict
from itertools import pairwise

import msgspec
import numpy as np
from msgspec import Raw, Struct

from stream_nb.learner.batch import DecodedBatch, RowKind
from stream_nb.model.deltas import COUNTS, TableName, parse_entries
from stream_nb.model.model import Model
from stream_nb.model.state import GroupStatistics
from stream_nb.native.arrays import Array
from stream_nb.tokenizer.token_types import TokenType

#: With fewer rows, an ordinary field can look unique or perfectly predictive by chance.
_MIN_ROWS = 50
_MAX_INTEGER_DIGITS = 20

_decode_fields = msgspec.json.Decoder(dict[str, Raw]).decode


class FieldReport(Struct):
    #: Any of `category`, `number` and `text`.
    read_as: list[str]
    #: The number of the field's tokens in the model.
    tokens: int
    #: `looks-like-an-id` or `gives-the-label-away`.
    warning: str | None


def find_increasing_fields(decoded: DecodedBatch) -> set[str]:
    """Return the integer fields that strictly increase, as row numbers and timestamps do.

    This reads the first rows of `decoded`, because the model's number buckets hide the pattern.
    """
    values_by_field: dict[str, list[int]] = defaultdict(list)
    for row in np.flatnonzero(decoded.kinds <= RowKind.EXAMPLE)[: 2 * _MIN_ROWS].tolist():
        for field, value in _decode_fields(decoded.features[row]).items():
            if len(value) <= _MAX_INTEGER_DIGITS and (digits := bytes(value)).isdigit():
                values_by_field[field].append(int(digits))
    return {
        field
        for field, values in values_by_field.items()
        if len(values) >= _MIN_ROWS and all(earlier < later for earlier, later in pairwise(values))
    }


def build_field_reports(model: Model, increasing_fields: set[str]) -> dict[str, FieldReport]:
    """Return a report for each field of `model`. `increasing_fields` are reported as ids."""
    counts_by_name = model.get_class_counts()
    class_counts = np.array([counts_by_name.get(name, 0) for name in model.class_names])
    token_counts = model.get_field_sizes()
    reports = {}
    statistics = model.get_group_statistics()
    id_fields = {field for field, groups in statistics.items() if _is_id_field(groups)}
    if any(TokenType.WORD in statistics[field] for field in id_fields):
        id_fields -= _find_fields_with_spaces(model, id_fields)
    for field, groups in statistics.items():
        kinds = ["category"] if field in id_fields else _infer_field_kinds(groups)
        warning = None
        if field in increasing_fields or field in id_fields:
            warning = "looks-like-an-id"
        elif any(_leaks_label(group, class_counts) for group in groups.values()):
            warning = "gives-the-label-away"
        reports[field] = FieldReport(kinds, token_counts[field], warning)
    return reports


def _infer_field_kinds(groups: dict[TokenType, GroupStatistics]) -> list[str]:
    """Return the kinds of a field that has the feature groups `groups`.

    A short text is also counted as one value, but is a category only if its values tend to repeat.
    """
    value_group = groups.get(TokenType.VALUE)
    is_text = TokenType.WORD in groups
    is_category = value_group is not None and not (is_text and value_group.token_totals.mean() < 2)
    kinds = {"category": is_category, "number": TokenType.COARSE in groups, "text": is_text}
    return [kind for kind, is_present in kinds.items() if is_present]


def _is_id_field(groups: dict[TokenType, GroupStatistics]) -> bool:
    """Return whether the values are unique, and no word sets some of them apart from the rest."""
    if TokenType.VALUE not in groups or TokenType.COARSE in groups:
        return False
    value_totals = groups[TokenType.VALUE].token_totals
    if len(value_totals) < _MIN_ROWS or len(value_totals) <= 0.98 * value_totals.sum():
        return False
    if TokenType.WORD not in groups:
        return True
    # The words of an id are rare or, like the prefix of `INC-1234`, in every value.
    word_shares = groups[TokenType.WORD].token_totals / value_totals.sum()
    is_informative = (word_shares > 2 / len(value_totals)) & (word_shares < 0.9)
    return bool(word_shares[is_informative].sum() < 0.1)


def _find_fields_with_spaces(model: Model, fields: set[str]) -> set[str]:
    """Return those of `fields` that have a value with a space, which is a phrase and no id."""
    table_fields = {str(TableName(COUNTS, TokenType.VALUE, field)): field for field in fields}
    return {
        table_fields[table.name]
        for table in model.dump_tables()
        if table.name in table_fields
        and any(" " in token for token, _, _ in parse_entries(table.entries))
    }


def _leaks_label(group: GroupStatistics, class_counts: Array) -> bool:
    """Return whether nearly every example has the most frequent label of its token in `group`.

    The examples without a token in `group` are treated as sharing one token.
    """
    missing_counts = class_counts - group.class_totals
    if missing_counts.min() < 0:  # an example has several tokens, as in a text field
        return False
    error_count = (
        (group.token_totals - group.token_max_counts).sum()
        + missing_counts.sum()
        - missing_counts.max()
    )
    majority_error_count = class_counts.sum() - class_counts.max()
    # A token that occurs once always predicts its own label, which is no evidence of a leak.
    has_few_singletons = (group.token_totals == 1).sum() <= 0.1 * majority_error_count
    has_enough_examples = class_counts.sum() >= _MIN_ROWS and majority_error_count >= 10
    return bool(
        has_enough_examples and has_few_singletons and error_count <= 0.01 * majority_error_count
    )
