"""Selectors name a part of a message: a field of the value, the key or its field, or a header."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import compress
from typing import Literal, NamedTuple, Self

import numpy as np

from stream_nb.errors import UsageError
from stream_nb.messages.batch import MessageBatch
from stream_nb.messages.headers import find_header
from stream_nb.messages.json_documents import ABSENT, JsonDocuments
from stream_nb.messages.json_paths import JsonPath, PathMatcher, PathMatches, parse_path
from stream_nb.messages.json_syntax import OBJECT_START
from stream_nb.messages.normalization import STATUS_ERRORS, escape_invalid_utf8, format_values
from stream_nb.messages.row_errors import RowErrors
from stream_nb.native.arrays import Int64Array
from stream_nb.native.columns import NullableBytesColumn


class Selector(NamedTuple):
    source: Literal["value", "key", "header"]
    path: JsonPath

    @classmethod
    def parse(cls, text: str, option: str) -> Self:
        """Parse `text`, the value of `option`. Raise UsageError if it is not a valid selector.

        Other names that start with @, such as @timestamp, are fields of the value.
        """
        if text in ("", ".", "@header", "@header.", "@key."):
            raise UsageError(
                f"{option} {text!r} selects no field: pass a path, @key or @header.NAME"
            )
        if text.startswith("@header."):
            return cls("header", (text.removeprefix("@header."),))
        if text == "@key" or text.startswith("@key."):
            return cls("key", parse_path(text)[1:])
        if any(character in '"\\' or character < " " for character in text):
            raise UsageError(
                f"{option} {text!r}: a path cannot contain quotes, backslashes or "
                "control characters"
            )
        return cls("value", parse_path(text))

    @property
    def is_json(self) -> bool:
        """False for a whole key or a header, which are arbitrary bytes."""
        return self.source != "header" and bool(self.path)


def parse_value_path(text: str, option: str) -> JsonPath:
    """Parse `text` for an `option` that can only select from the message value."""
    if text == ".":
        return ()
    selector = Selector.parse(text, option)
    if selector.source != "value":
        raise UsageError(f"{option} must be a path into the message value, got {text!r}")
    return selector.path


class Selection(NamedTuple):
    """What a `SelectorReader` found in a batch."""

    #: Normalized text, or None where the selector matches nothing or null.
    columns: dict[Selector, NullableBytesColumn]
    #: The selectors into the value that match nothing, or null, in every row.
    absent_selectors: Collection[Selector]
    #: The node at the reader's `main_path` in each row, or NULL or ABSENT.
    main_nodes: Int64Array
    matches: PathMatches
    messages: MessageBatch

    def get_unescaped_column(self, selector: Selector) -> NullableBytesColumn:
        """Return the column of `selector`, but a key or header as it is, even if not UTF-8."""
        return self.columns[selector] if selector.is_json else _read_bytes(selector, self.messages)

    def coalesce_columns(self, selectors: Sequence[Selector]) -> NullableBytesColumn | None:
        """Return each row's first non-null field of the value, or None if no row has one."""
        result = None
        for selector in reversed(selectors):
            if selector not in self.absent_selectors:
                column = self.columns[selector]
                is_present = column.ends >= column.starts
                result = NullableBytesColumn(
                    column.buffer,  # the value's fields share one buffer
                    np.where(is_present, column.starts, (result or column).starts),
                    np.where(is_present, column.ends, (result or column).ends),
                )
        return result


class SelectorReader:
    """Evaluates `selectors` on every message of a batch, and locates `main_path` in its value."""

    def __init__(
        self, selectors: Collection[Selector], main_path: JsonPath, *, is_main_container: bool
    ) -> None:
        self._value_selectors = [selector for selector in selectors if selector.source == "value"]
        paths = [selector.path for selector in self._value_selectors]
        if main_path and main_path not in paths:
            paths.append(main_path)
        self._main_index = paths.index(main_path) if main_path else -1
        self._matcher = PathMatcher(paths, self._main_index, is_main_container=is_main_container)
        self._byte_selectors = [selector for selector in selectors if not selector.is_json]
        self._key_matchers = {
            selector: PathMatcher([selector.path])
            for selector in selectors
            if selector.source == "key" and selector.path
        }
        #: The depth to which the documents of `select` must be indexed.
        self.max_depth = max(map(len, paths))

    def select(
        self, messages: MessageBatch, documents: JsonDocuments, errors: RowErrors
    ) -> Selection:
        """Evaluate the selectors. `documents` has the JSON value of each of `messages`."""
        matches = self._matcher.match(documents)
        row_count = len(documents.roots)
        null_column = NullableBytesColumn(b"", *_create_null_spans(row_count))
        columns = dict.fromkeys(self._value_selectors, null_column)
        is_present = matches.is_present.tolist()[: len(self._value_selectors)]
        present_selectors = list(compress(self._value_selectors, is_present))
        if present_selectors:
            nodes = matches.nodes.compress(is_present, axis=0).ravel()
            values, statuses = format_values(matches.documents, nodes)
            for index in statuses.nonzero()[0].tolist():
                errors.setdefault(index % row_count, STATUS_ERRORS[statuses[index]])
            for index, selector in enumerate(present_selectors):
                rows = slice(index * row_count, (index + 1) * row_count)
                columns[selector] = NullableBytesColumn(
                    values.buffer, values.starts[rows], values.ends[rows]
                )
        absent_selectors = columns.keys() - present_selectors
        for selector in self._byte_selectors:
            columns[selector] = escape_invalid_utf8(_read_bytes(selector, messages))
        for selector, matcher in self._key_matchers.items():
            columns[selector] = _read_key_field(messages.keys, matcher, len(selector.path))
        has_main_path = self._main_index >= 0
        main_nodes = matches.nodes[self._main_index] if has_main_path else matches.documents.roots
        return Selection(columns, absent_selectors, main_nodes, matches, messages)


def _create_null_spans(row_count: int) -> tuple[Int64Array, Int64Array]:
    ends = np.empty(row_count, np.int64)
    ends.fill(-1)
    return np.zeros(row_count, np.int64), ends


def _read_bytes(selector: Selector, messages: MessageBatch) -> NullableBytesColumn:
    if selector.source == "header":
        return find_header(messages.headers, selector.path[0])
    return messages.keys


def _read_key_field(
    keys: NullableBytesColumn, matcher: PathMatcher, max_depth: int
) -> NullableBytesColumn:
    """A key that is not a valid JSON object has no fields. Its message is still valid."""
    documents = JsonDocuments.parse(keys, max_depth)
    is_object = documents.get_text(documents.roots)[1] == OBJECT_START
    documents = replace(documents, roots=np.where(is_object, documents.roots, ABSENT))
    documents, [nodes], *_ = matcher.match(documents)
    values, statuses = format_values(documents, nodes)
    ends = np.where(statuses, values.starts - 1, values.ends)
    return NullableBytesColumn(values.buffer, values.starts, ends)
