"""Finds dotted paths in indexed JSON.

A dot either separates two levels or is part of a key: `a.b` matches both {"a": {"b": 1}} and
{"a.b": 1}. If a message has both, the longer key takes precedence, unless its value is null.
The last of two equal keys applies. A path continues into a string that holds JSON.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import msgspec
import numpy as np
from msgspec import Raw

from stream_nb.messages.json_documents import (
    ABSENT,
    MAX_DEPTH,
    Field,
    JsonDocuments,
    cache_by_field,
    prefetch_text,
)
from stream_nb.messages.json_rewriter import FieldEdit, rewrite_json
from stream_nb.messages.json_syntax import ARRAY_START, NULL_START, OBJECT_START, QUOTE
from stream_nb.messages.normalization import format_values
from stream_nb.native.arrays import Array, BoolArray, ByteArray, Int64Array, StructArray
from stream_nb.native.jit import inline, kernel

type JsonPath = tuple[str, ...]

#: The node index of a path whose value is null, as opposed to ABSENT.
NULL = -2

#: What a field is to the paths of a `PathMatcher`.
_ROLE_DTYPE = np.dtype(
    [
        ("precedence", "f8"),
        # The path that names the field, or -1.
        ("path_index", "i4"),
        # A path continues below the field, or it is the main path and must be a container.
        ("is_container", "?"),
        # The main path passes through the field, or ends at it.
        ("is_on_main_path", "?"),
        # The field's key continues past the main path, as "a.b" does for the path `a`.
        ("extends_main_path", "?"),
        ("is_relevant", "?"),
    ],
    align=True,
)
_NO_ROLE = bytes(_ROLE_DTYPE.itemsize)

decode_members = msgspec.json.Decoder(dict[str, Raw]).decode


class PathMatches(NamedTuple):
    #: The documents that the nodes belong to. Embedded JSON on the paths has been unquoted.
    documents: JsonDocuments
    #: [path, row]. ABSENT also stands for null, except in the main path, which has NULL.
    nodes: Int64Array
    #: By row: a dotted key extends the main path.
    has_dotted_keys: BoolArray
    #: By path: some row has a node for it.
    is_present: BoolArray


def parse_path(text: str) -> JsonPath:
    """Return the segments of the dotted path `text`. "." is the root."""
    return () if text == "." else tuple(text.removeprefix(".").split("."))


def is_inside(name: str, parent_name: str) -> bool:
    """Return whether the dotted `name` continues `parent_name`."""
    return name.startswith(parent_name + ".")


class PathMatcher:
    """Finds distinct, non-empty `paths`. The one at `main_index` tells null from absent."""

    def __init__(
        self, paths: Sequence[JsonPath], main_index: int = -1, *, is_main_container: bool = False
    ) -> None:
        self._names = [".".join(path) for path in paths]
        self._first_segments = tuple(path[0] for path in paths)
        self._main_index = main_index
        self._is_main_container = is_main_container
        self._get_role = cache_by_field(self._compute_role)

    def match(self, documents: JsonDocuments) -> PathMatches:
        """Return each path's node in each row. Every root must be an object or ABSENT."""
        while True:
            roles = np.frombuffer(b"".join(map(self._get_role, documents.fields)), _ROLE_DTYPE)
            nodes = np.empty((len(self._names), len(documents.roots)), np.int64)
            has_dotted_keys = np.zeros(len(documents.roots), np.bool_)
            is_present = np.zeros(len(self._names), np.bool_)
            may_embed_json = _match_rows(
                documents.text,
                documents.nodes,
                documents.roots,
                roles,
                self._main_index,
                np.empty(len(roles), np.int64),
                nodes,
                has_dotted_keys,
                is_present,
            )
            unquoted = _unquote_embedded_json(documents) if may_embed_json else None
            if unquoted is None:
                return PathMatches(documents, nodes, has_dotted_keys, is_present)
            documents = unquoted

    def _compute_role(self, field: Field) -> bytes:
        if field.is_root or field.is_in_array:
            return _NO_ROLE
        name = field.name
        if not name.startswith(self._first_segments):
            return _NO_ROLE
        path_index = self._names.index(name) if name in self._names else -1
        is_container = any(is_inside(path_name, name) for path_name in self._names)
        is_on_main_path = False
        extends_main_path = False
        if self._main_index >= 0:
            main_name = self._names[self._main_index]
            is_container |= self._is_main_container and name == main_name
            is_on_main_path = name == main_name or is_inside(main_name, name)
            extends_main_path = is_inside(name, main_name) and len(field.prefix) <= len(main_name)
        is_relevant = path_index >= 0 or is_container or extends_main_path
        flags = is_container, is_on_main_path, extends_main_path, is_relevant
        return np.array((field.precedence, path_index, *flags), _ROLE_DTYPE).tobytes()


def _unquote_embedded_json(documents: JsonDocuments) -> JsonDocuments | None:
    """Return `documents` with the flagged strings that hold valid JSON unquoted, if any do."""
    is_embedded = documents.nodes["is_embedded"]
    candidates = np.flatnonzero(is_embedded)
    contents = format_values(documents, candidates)[0]
    # The lower limit leaves capacity for the levels around the string.
    is_embedded[candidates] = JsonDocuments.parse(contents, 0, MAX_DEPTH // 2).roots != ABSENT
    if not is_embedded.any():
        return None
    edits = [FieldEdit()] * len(documents.fields)
    unquoted = JsonDocuments.parse(
        rewrite_json(documents, documents.roots, edits)[0], documents.max_depth
    )
    unquoted.roots[documents.roots == ABSENT] = ABSENT
    return replace(unquoted, has_only_objects=documents.has_only_objects)


@kernel
def _match_rows(
    text: ByteArray,
    nodes: StructArray,
    roots: Int64Array,
    roles: StructArray,
    main_index: int,
    last_nodes: Int64Array,
    matches: Array,
    has_dotted_keys: BoolArray,
    is_present: BoolArray,
) -> bool:
    """Fill the last three arrays. Return whether a string may hold JSON on a path."""
    matches[:] = ABSENT
    last_nodes[:] = ABSENT
    may_embed_json = False
    for row in range(len(roots)):
        root = roots[row]
        if root == ABSENT:
            continue
        _flag_superseded_nodes(nodes, root, roles, last_nodes)
        index = root + 1
        while index < nodes[root]["next"]:
            node = nodes[np.uint64(index)]
            role = roles[np.uint32(node["field"])]
            if node["is_superseded"] or not role["is_relevant"]:
                index = node["next"]
                continue
            prefetch_text(text, nodes, index)
            first_byte = text[node["start"]]
            has_dotted_keys[row] |= role["extends_main_path"]
            if first_byte == NULL_START:
                if role["is_on_main_path"] and matches[main_index, row] == ABSENT:
                    matches[main_index, row] = NULL
            elif role["path_index"] >= 0:
                is_present[role["path_index"]] = True
                other = matches[role["path_index"], row]
                if other < 0 or role["precedence"] > roles[nodes[other]["field"]]["precedence"]:
                    matches[role["path_index"], row] = index
            if first_byte == QUOTE and role["is_container"]:
                node["is_embedded"] = text[node["start"] + 1] in (OBJECT_START, ARRAY_START)
                may_embed_json |= node["is_embedded"]
            index += 1
    return may_embed_json


@inline
def _flag_superseded_nodes(
    nodes: StructArray, root: int, roles: StructArray, last_nodes: Int64Array
) -> None:
    index = root + 1
    while index < nodes[root]["next"]:
        node = nodes[np.uint64(index)]
        field = np.uint32(node["field"])
        if roles[field]["is_relevant"]:
            if last_nodes[field] > root:
                nodes[last_nodes[field]]["is_superseded"] = True
            last_nodes[field] = index
            index += 1
        else:
            index = node["next"]
