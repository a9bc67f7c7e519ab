"""Parses message values into one JSON object per row: the value, or each item under --split."""

from dataclasses import replace

import numpy as np

from stream_nb.errors import InvalidMessageError
from stream_nb.messages.json_documents import ABSENT, JsonDocuments
from stream_nb.messages.json_paths import NULL, JsonPath, PathMatcher
from stream_nb.messages.json_syntax import ARRAY_START, NULL_START, OBJECT_START
from stream_nb.messages.row_errors import RowErrors, add_errors, describe_rejected_json
from stream_nb.native.arrays import Int64Array
from stream_nb.native.columns import NullableBytesColumn

# Limits how far one message can inflate a batch.
_MAX_SPLIT_ITEMS = 10_000

_NO_ARRAY_ERROR = InvalidMessageError("no-array", "there is no array to split: check --split")


def parse_objects(values: NullableBytesColumn, max_depth: int, errors: RowErrors) -> JsonDocuments:
    """Return `values` as JSON objects. The root of a tombstone or a row in `errors` is ABSENT."""
    documents = _parse_values(values, max_depth, errors)
    return documents if documents.has_only_objects else _require_objects(documents, errors)


class ArraySplitter:
    """Splits each message into the items of the array at `path`."""

    def __init__(self, path: JsonPath) -> None:
        self._item_depth = len(path) + 1
        self._matcher = PathMatcher([path], 0, is_main_container=True) if path else None

    def split(
        self, values: NullableBytesColumn, max_depth: int, errors: RowErrors
    ) -> tuple[JsonDocuments, Int64Array, RowErrors]:
        """Return the items, the index of each item's message, and the errors by item.

        A message without items, or in `errors`, has one row whose root is ABSENT.
        """
        documents, arrays = self._find_arrays(values, self._item_depth + max_depth, errors)
        # The extra element is for the parent of a root, and for a message without an array.
        is_split = np.zeros(len(documents.nodes) + 1, np.bool_)
        is_split[arrays] = arrays != ABSENT
        parents = documents.nodes["parent"]
        items = np.flatnonzero(is_split[parents])
        counts = np.bincount(parents[items], minlength=len(is_split))[arrays]
        has_too_many = counts > _MAX_SPLIT_ITEMS
        for index in np.flatnonzero(has_too_many).tolist():
            detail = f"the array has {counts[index]} items, but the limit is {_MAX_SPLIT_ITEMS}"
            errors[index] = InvalidMessageError("too-many-items", detail)
        items = items[~has_too_many.repeat(counts)]
        counts[has_too_many] = 0

        row_counts = np.maximum(counts, 1)
        message_indexes = np.arange(len(values)).repeat(row_counts)
        roots = np.full(len(message_indexes), ABSENT)
        roots[counts[message_indexes] > 0] = items
        first_rows = row_counts.cumsum() - row_counts
        item_errors = {int(first_rows[index]): error for index, error in errors.items()}
        objects = _require_objects(
            replace(documents, roots=roots, has_only_objects=False), item_errors
        )
        return objects, message_indexes, item_errors

    def _find_arrays(
        self, values: NullableBytesColumn, max_depth: int, errors: RowErrors
    ) -> tuple[JsonDocuments, Int64Array]:
        if self._matcher:
            documents, [nodes], *_ = self._matcher.match(parse_objects(values, max_depth, errors))
        else:
            documents = _parse_values(values, max_depth, errors, expects_array=True)
            nodes = documents.roots
        first_bytes = documents.get_text(nodes)[1]
        is_array = first_bytes == ARRAY_START
        is_skipped = (documents.roots == ABSENT) | (nodes == NULL) | (first_bytes == NULL_START)
        add_errors(errors, [(~is_array & ~is_skipped, _NO_ARRAY_ERROR)])
        return documents, np.where(is_array, nodes, ABSENT)


def _parse_values(
    values: NullableBytesColumn, max_depth: int, errors: RowErrors, *, expects_array: bool = False
) -> JsonDocuments:
    if errors:
        ends = values.ends.copy()
        ends[list(errors)] = values.starts[list(errors)] - 1
        values = NullableBytesColumn(values.buffer, values.starts, ends)
    documents = JsonDocuments.parse(values, max_depth)
    if not documents.has_only_objects:
        [rows] = ((documents.roots == ABSENT) & (values.ends >= values.starts)).nonzero()
        for row, value in zip(rows.tolist(), values.take(rows), strict=True):
            error = describe_rejected_json(value or b"", expects_array=expects_array)
            has_no_array = expects_array and error.reason == "not-an-object"
            errors[row] = _NO_ARRAY_ERROR if has_no_array else error
    return documents


def _require_objects(documents: JsonDocuments, errors: RowErrors) -> JsonDocuments:
    texts, first_bytes = documents.get_text(documents.roots)
    is_object = first_bytes == OBJECT_START
    if is_object.all():
        return documents
    for row in np.flatnonzero(~is_object & (documents.roots != ABSENT)).tolist():
        errors[row] = describe_rejected_json(texts[row])
    return replace(documents, roots=np.where(is_object, documents.roots, ABSENT))
