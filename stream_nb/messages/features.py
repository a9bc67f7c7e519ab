"""Extracts each message's features as one line of valid JSON, and drops the ignored fields."""

import json
from collections.abc import Collection

import numpy as np

from stream_nb.errors import InvalidMessageError
from stream_nb.messages.json_documents import (
    ABSENT,
    MAX_DEPTH,
    Field,
    JsonDocuments,
    cache_by_field,
)
from stream_nb.messages.json_paths import NULL, JsonPath, PathMatches, is_inside
from stream_nb.messages.json_rewriter import (
    HOIST,
    IGNORE,
    REBUILD,
    REMOVE,
    FieldEdit,
    rewrite_json,
)
from stream_nb.messages.json_syntax import NULL_START, OBJECT_START, inspect_items
from stream_nb.messages.row_errors import NOT_UTF8_ERROR, RowChecks
from stream_nb.native.arrays import BoolArray, ByteArray, Int64Array
from stream_nb.native.columns import BytesColumn
from stream_nb.settings import FieldKind, Settings, get_field_kind

type FieldRules = tuple[tuple[str, FieldKind], ...]

DEFAULT_FEATURES_PATH = ("features",)

_MAX_SUFFIX_COUNT = 16
# In valid JSON, a line break can only be whitespace.
_LINE_BREAKS_TO_SPACES = bytes.maketrans(b"\r\n", b"  ")
_BAD_FEATURES_ERROR = InvalidMessageError(
    "bad-features", "the features must be a JSON object (--features-at)"
)


def has_ignore_rule(rules: FieldRules) -> bool:
    return any(kind == "ignore" for _, kind in rules)


class FeatureExtractor:
    """Extracts the object at `path`, without `reserved_paths` and the ignored fields."""

    def __init__(
        self, path: JsonPath, reserved_paths: Collection[JsonPath], settings: Settings
    ) -> None:
        self._name = ".".join(path)
        #: What the dotted name of each feature starts with.
        self._prefix = f"{self._name}." if path else ""
        self._reserved_names = {".".join(reserved_path) for reserved_path in reserved_paths}
        self._has_reserved_fields = any(
            name.startswith(self._prefix) for name in self._reserved_names
        )
        # "labels.severity" is a member of `labels`.
        self._merges_dotted_keys = bool(path) and path != DEFAULT_FEATURES_PATH
        self._rules = settings.fields if has_ignore_rule(settings.fields) else ()
        self._tokenizer_version = settings.tokenizer_version
        #: The depth to which documents must be indexed.
        self.max_depth = MAX_DEPTH if self._rules else len(path) + self._merges_dotted_keys
        self._get_feature_edit = cache_by_field(self._compute_feature_edit)
        self._get_event_edit = cache_by_field(self._compute_event_edit)

    def extract_features(
        self, matches: PathMatches, feature_nodes: Int64Array
    ) -> tuple[BytesColumn, ByteArray, RowChecks]:
        """Return each row's features, and their first byte, which is 0 if they are absent."""
        documents = matches.documents
        has_dotted_keys = self._merges_dotted_keys and matches.has_dotted_keys.any()
        if has_dotted_keys:
            feature_nodes = np.where(matches.has_dotted_keys, documents.roots, feature_nodes)
        features, first_bytes = documents.get_text(feature_nodes)
        checks: RowChecks = []
        are_all_objects = first_bytes.tobytes().count(OBJECT_START) == len(first_bytes)
        if not are_all_objects:
            has_wrong_type = (feature_nodes >= 0) & (first_bytes != OBJECT_START)
            checks.append((has_wrong_type, _BAD_FEATURES_ERROR))
        if self._has_reserved_fields or has_dotted_keys or self._rules:
            is_object = first_bytes == OBJECT_START
            edits = list(map(self._get_feature_edit, documents.fields))
            object_nodes = np.where(is_object, feature_nodes, ABSENT)
            features, has_content = rewrite_json(documents, object_nodes, edits)
            if self._has_reserved_fields:
                first_bytes[is_object & ~has_content] = 0
        if not are_all_objects:
            first_bytes[feature_nodes == NULL] = NULL_START
        if not documents.is_one_line_utf8:
            features, is_not_utf8 = _replace_line_breaks(features, documents)
            checks.append((is_not_utf8, NOT_UTF8_ERROR))
        return features, first_bytes, checks

    def extract_events(self, documents: JsonDocuments, is_event: BoolArray) -> BytesColumn:
        """Return the whole JSON of the rows where `is_event` is set, and b"" for the others."""
        roots = np.where(is_event, documents.roots, ABSENT)
        if self._rules:
            edits = list(map(self._get_event_edit, documents.fields))
            column = rewrite_json(documents, roots, edits)[0]
            events = BytesColumn(column.buffer, column.starts, column.ends - 2 * ~is_event)
        else:
            events = documents.get_text(roots)[0]
        events, is_not_utf8 = _replace_line_breaks(events, documents)
        if not is_not_utf8.any():
            return events
        # Only the selected fields have to be UTF-8.
        rows = np.flatnonzero(is_not_utf8)
        repaired = [event.decode(errors="replace").encode() for event in events.take(rows)]
        indexes = np.arange(len(events))
        indexes[rows] = len(events) + np.arange(len(rows))
        return BytesColumn.concatenate([events, BytesColumn.from_items(repaired)]).take(indexes)

    def _compute_feature_edit(self, field: Field) -> FieldEdit:
        if field.is_root:
            return FieldEdit(REBUILD if self._prefix or self._has_reserved_fields else 0)
        name = field.name
        if not name.startswith(self._prefix):
            if field.is_in_array or not is_inside(self._prefix, name):
                return FieldEdit(REMOVE)
            return FieldEdit(HOIST | (REBUILD if self._has_reserved_fields else 0))
        actions = IGNORE if self._is_ignored(name.removeprefix(self._prefix)) else 0
        if not field.is_in_array:
            if name in self._reserved_names:
                return FieldEdit(REMOVE)
            if any(is_inside(reserved_name, name) for reserved_name in self._reserved_names):
                actions |= REBUILD
        key = name[max(len(self._prefix), len(field.prefix)) :]
        json_key = json.dumps(key, ensure_ascii=False).encode(errors="surrogateescape")
        return FieldEdit(actions, json_key)

    def _compute_event_edit(self, field: Field) -> FieldEdit:
        name = field.name
        if field.is_root or name in self._reserved_names or is_inside(self._prefix, name):
            return FieldEdit()
        if name.startswith(self._prefix):
            names = [name.removeprefix(self._prefix)]
        else:  # an envelope may repeat a feature elsewhere, as in Debezium's `before.email`
            segments = name.rsplit(".", _MAX_SUFFIX_COUNT)
            names = [".".join(segments[index:]) for index in range(len(segments))]
        return FieldEdit(IGNORE if any(map(self._is_ignored, names)) else 0)

    def _is_ignored(self, name: str) -> bool:
        return get_field_kind(name, self._rules, self._tokenizer_version) == "ignore"


def _replace_line_breaks(
    column: BytesColumn, source: JsonDocuments
) -> tuple[BytesColumn, BoolArray]:
    """Return `column` with each item on one line, and a mask of the items that are not UTF-8."""
    is_not_utf8 = np.zeros(len(column), np.bool_)
    if not source.is_one_line_utf8 and inspect_items(column.spans, is_not_utf8):
        buffer = column.buffer.translate(_LINE_BREAKS_TO_SPACES)
        column = BytesColumn(buffer, column.starts, column.ends)
    return column, is_not_utf8
