"""Copies indexed JSON with fields removed, renamed or hoisted. Unchanged subtrees are verbatim."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from stream_nb.messages.json_documents import JsonDocuments
from stream_nb.messages.json_syntax import (
    ARRAY_START,
    COLON,
    COMMA,
    OBJECT_END,
    OBJECT_START,
    copy_span,
    write_unescaped,
)
from stream_nb.native.arrays import BoolArray, ByteArray, Int64Array, StructArray, StructRow
from stream_nb.native.columns import BytesColumn, Spans
from stream_nb.native.jit import inline, kernel, to_signed

# Action flags. A container that they leave empty is removed too.
#: Remove the value.
REMOVE = 1
#: Remove the value unless something inside it stays. It still counts as content.
IGNORE = 2
#: Write an object member by member, even if no member changes. Only this flag applies to a root.
REBUILD = 4
#: Write an object's members into its parent, and remove any other value.
HOIST = 8

# The state of a node. Each flag also propagates to the parent.
_IS_CHANGED = 1
_IS_KEPT = 2
_HAS_CONTENT = 4


class FieldEdit(NamedTuple):
    actions: int = 0
    #: The JSON string that replaces the key, which it must not exceed in size; b"" for none.
    key: bytes = b""


def rewrite_json(
    documents: JsonDocuments, roots: Int64Array, edits: Sequence[FieldEdit]
) -> tuple[BytesColumn, BoolArray]:
    """Return the JSON of each of `roots`, and whether it has any member that REMOVE left.

    `edits` has an item for each of `documents.fields`. A negative root gives `{}`. An embedded
    string is replaced by its content.
    """
    actions, keys = zip(*edits, strict=True)
    output = np.empty(documents.get_text(roots)[0].sizes.sum() + 2 * len(roots), np.uint8)
    bounds = np.zeros(len(roots) + 1, np.int64)
    has_content = np.zeros(len(roots), np.bool_)
    _rewrite_rows(
        documents.text,
        documents.nodes,
        roots,
        np.array(actions, np.uint8),
        BytesColumn.from_items(keys).spans,
        np.zeros(len(documents.nodes), np.uint8),
        output,
        bounds,
        has_content,
    )
    return BytesColumn(output[: bounds[-1]].tobytes(), bounds[:-1], bounds[1:]), has_content


@kernel
def _rewrite_rows(
    text: ByteArray,
    nodes: StructArray,
    roots: Int64Array,
    actions: ByteArray,
    keys: Spans,
    states: ByteArray,
    output: ByteArray,
    bounds: Int64Array,
    has_content: BoolArray,
) -> None:
    offset = to_signed(0)
    for row in range(len(roots)):
        root = roots[row]
        if root < 0:
            output[offset] = OBJECT_START
            output[offset + 1] = OBJECT_END
            offset += 2
        else:
            _compute_states(text, nodes, root, actions, states)
            has_content[row] = states[root] & _HAS_CONTENT != 0
            offset = _write_subtree(text, nodes, root, actions, keys, states, output, offset)
        bounds[row + 1] = offset


@inline
def _compute_states(
    text: ByteArray, nodes: StructArray, root: int, actions: ByteArray, states: ByteArray
) -> None:
    """Set the state of each node of a subtree, children first."""
    for index in range(nodes[root]["next"] - 1, root, -1):
        node = nodes[np.uint64(index)]
        action = actions[np.uint32(node["field"])]
        state = to_signed(states[np.uint64(index)])
        is_object = text[np.uint32(node["start"])] == OBJECT_START
        if action & REMOVE or (action & HOIST and (node["is_superseded"] or not is_object)):
            state = _IS_CHANGED
        elif state & _IS_CHANGED or (is_object and action & (REBUILD | HOIST)):
            state |= _IS_CHANGED
        elif action & IGNORE and not state & _IS_KEPT:
            state = _IS_CHANGED | _HAS_CONTENT
        else:
            state = _IS_KEPT | _HAS_CONTENT | (_IS_CHANGED if node["is_embedded"] else 0)
        states[np.uint64(index)] = state
        states[np.uint32(node["parent"])] |= state
    states[root] |= _IS_KEPT | (_IS_CHANGED if actions[nodes[root]["field"]] & REBUILD else 0)


@inline
def _write_subtree(
    text: ByteArray,
    nodes: StructArray,
    root: int,
    actions: ByteArray,
    keys: Spans,
    states: ByteArray,
    output: ByteArray,
    offset: int,
) -> int:
    open_container = root - 1
    index = root
    while index < nodes[root]["next"]:
        node = nodes[np.uint64(index)]
        state = states[np.uint64(index)]
        next_index = to_signed(node["next"])
        if state & _IS_KEPT:
            is_hoisted = index != root and actions[np.uint32(node["field"])] & HOIST != 0
            if index != root and not is_hoisted:
                offset = _write_key(text, node, keys, output, offset)
            start = to_signed(node["start"])
            if node["is_embedded"]:
                offset = write_unescaped(text, start, to_signed(node["end"]), output, offset)
            elif state & _IS_CHANGED:
                if not is_hoisted:
                    output[offset] = text[start]
                    offset += 1
                open_container = index
                next_index = index + 1
            else:
                end, next_index = _extend_run(nodes, index, root, keys, states)
                offset = copy_span(text, start, end, output, offset)
        index = next_index
        while open_container >= root and nodes[np.uint64(open_container)]["next"] <= index:
            container = nodes[open_container]
            if open_container == root or not actions[container["field"]] & HOIST:
                output[offset] = text[container["end"] - 1]
                offset += 1
            open_container = container["parent"]
    return offset


@inline
def _extend_run(
    nodes: StructArray, index: int, root: int, keys: Spans, states: ByteArray
) -> tuple[int, int]:
    """Include the following members that are compact and unchanged, so that they take one copy.

    Return the end offset of the last one, and the index of the node after it.
    """
    _, key_starts, key_ends = keys
    end = to_signed(nodes[index]["end"])
    index = to_signed(nodes[index]["next"])
    while index < nodes[root]["next"] and not states[np.uint64(index)] & _IS_CHANGED:
        node = nodes[np.uint64(index)]
        field = np.uint32(node["field"])
        key_size = key_ends[field] - key_starts[field] or node["key_end"] - node["key_start"]
        if node["start"] != end + key_size + 2 or node["key_start"] != end + 1:
            break
        end = to_signed(node["end"])
        index = to_signed(node["next"])
    return end, index


@inline
def _write_key(
    text: ByteArray, node: StructRow, keys: Spans, output: ByteArray, offset: int
) -> int:
    """Write what precedes a value in its container: a comma if needed, and any key."""
    previous_byte = output[np.uint64(offset - 1)]
    if previous_byte != OBJECT_START and previous_byte != ARRAY_START:
        output[np.uint64(offset)] = COMMA
        offset += 1
    if node["key_start"] == node["key_end"]:
        return offset
    key_text, key_starts, key_ends = keys
    start = key_starts[np.uint32(node["field"])]
    end = key_ends[np.uint32(node["field"])]
    if start < end:
        offset = copy_span(key_text, start, end, output, offset)
    else:
        start = to_signed(node["key_start"])
        offset = copy_span(text, start, to_signed(node["key_end"]), output, offset)
    output[np.uint64(offset)] = COLON
    return offset + 1
