"""Validates JSON documents in one pass, and indexes their values for the kernels that follow.

Kernels do the work per value. What a key means is decided in Python, once per distinct `Field`.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple, Self

import numpy as np

from stream_nb.messages.interning import HASH_SEED, allocate_hash_table, hash_span, intern_hash
from stream_nb.messages.json_syntax import (
    ARRAY_START,
    COLON,
    COMMA,
    INVALID,
    OBJECT_END,
    OBJECT_START,
    QUOTE,
    inspect_span,
    skip_literal,
    skip_string,
    skip_whitespace,
)
from stream_nb.native.arrays import ByteArray, Int32Array, Int64Array, StructArray, UInt64Array
from stream_nb.native.columns import BytesColumn, PackedColumn, Spans
from stream_nb.native.intrinsics import prefetch
from stream_nb.native.jit import inline, kernel, to_signed

#: A deeper document is invalid. Recursive parsers, such as msgspec, can read this depth.
MAX_DEPTH = 10_000
#: The node index of a value that does not exist.
ABSENT = -1

#: One JSON value. A document's nodes are in document order, so a subtree is a range of them.
NODE_DTYPE = np.dtype(
    [
        # Offsets in the text. They include quotes. A root and an array item have an empty key.
        ("key_start", "i4"),
        ("key_end", "i4"),
        ("start", "i4"),
        ("end", "i4"),
        ("parent", "i4"),
        # The index of the first node after this node's subtree.
        ("next", "i4"),
        # The index in `JsonDocuments.fields`.
        ("field", "i4"),
        # `PathMatcher` sets these two: the key is repeated later, and the string holds JSON.
        ("is_superseded", "?"),
        ("is_embedded", "?"),
    ],
    align=True,
)

_INITIAL_NODES_PER_ROW = 8
_PREFETCH_DISTANCE = 32
_MAX_PREFIX_LENGTH = 512
_MAX_CACHED_KEY_LENGTH = 256
_FIELD_CACHE_SIZE = 4096
_FIELD_LIST_CACHE_SIZE = 64
_MAX_CACHED_LIST_LENGTH = 128


class Field(NamedTuple):
    """A distinct sequence of keys from the root. An array's items have the array's name."""

    #: The parent's dotted name and a dot, or "" at the top level. Its length is limited.
    prefix: str
    #: Bytes that are not UTF-8 are lone surrogates.
    key: str
    #: Among the fields with one name, it is highest for the longest first key, and so on.
    precedence: float = 0.0
    is_in_array: bool = False
    is_root: bool = False

    @property
    def name(self) -> str:
        return self.prefix + self.key


#: Recent values of `JsonDocuments.fields`, by their fields' hashes. Small batches repeat them.
_field_lists: dict[bytes, list[Field]] = {}


@dataclass(frozen=True)
class JsonDocuments:
    """One JSON value for each row, with a node for every value down to `max_depth`."""

    buffer: bytes
    #: Rows of NODE_DTYPE.
    nodes: StructArray
    #: Each row's node, or ABSENT if the row is null or malformed.
    roots: Int64Array
    max_depth: int
    #: Every document is known to be UTF-8 and free of line breaks.
    is_one_line_utf8: bool
    #: Every root is known to be an object.
    has_only_objects: bool

    @classmethod
    def parse(cls, column: PackedColumn, max_depth: int, max_nesting: int = MAX_DEPTH) -> Self:
        """Validate each item of `column`, and index it down to `max_depth`. A root has depth 0."""
        roots = np.empty(len(column), np.int64)
        closers = np.empty(max_nesting, np.uint8)
        nodes = np.empty(_INITIAL_NODES_PER_ROW * (len(roots) + 64), NODE_DTYPE)
        row = 0
        count = 0
        is_one_line_utf8 = True
        while True:
            row, count, is_one_line_utf8, has_only_objects = _index_rows(
                column.spans, row, max_depth, closers, nodes, count, roots, is_one_line_utf8
            )
            if row == len(roots):
                return cls(
                    column.buffer,
                    nodes[:count],
                    roots,
                    max_depth,
                    is_one_line_utf8,
                    has_only_objects,
                )
            # Extrapolate from the finished rows, within limits, since they may not be typical.
            growth_factor = min(max(2.0, 1.1 * len(column) / (row + 1)), 8.0)
            filled_bytes = nodes[:count].view(np.uint8)  # NumPy copies structured rows slowly
            nodes = np.empty(int(growth_factor * len(nodes)), NODE_DTYPE)
            nodes.view(np.uint8)[: len(filled_bytes)] = filled_bytes

    @cached_property
    def text(self) -> ByteArray:
        return np.frombuffer(self.buffer, np.uint8)

    @cached_property
    def fields(self) -> list[Field]:
        """The fields below `roots`. The first access sets each node's `field`."""
        capacity = len(self.nodes) + 1
        first_nodes = np.empty(capacity, np.int32)
        table = allocate_hash_table(capacity)
        hashes = np.empty(capacity, np.uint64)
        count = _intern_fields(
            self.text, self.nodes, self.roots, HASH_SEED, table, hashes, first_nodes
        )
        cache_key = hashes[:count].tobytes()
        if fields := _field_lists.get(cache_key):
            return fields
        samples = self.nodes[first_nodes[1:count]]
        parent_fields = self.nodes["field"][samples["parent"]].tolist()
        fields = [Field("", "", is_root=True)]
        for parent_field, (start, end, *_) in zip(parent_fields, samples.tolist(), strict=True):
            parent = fields[parent_field]
            is_cacheable = max(end - start, len(parent.key)) <= _MAX_CACHED_KEY_LENGTH
            create_field = _create_field if is_cacheable else _create_field.__wrapped__
            fields.append(create_field(parent, self.buffer[start:end]))
        field_indexes = {field: index for index, field in enumerate(fields)}
        if len(field_indexes) < len(fields):  # a key is written both with and without escapes
            merged_indexes = np.array([field_indexes[field] for field in fields])
            self.nodes["field"] = merged_indexes.take(self.nodes["field"], mode="clip")
        elif count <= _MAX_CACHED_LIST_LENGTH and all(
            len(field.key) <= _MAX_CACHED_KEY_LENGTH for field in fields
        ):
            if len(_field_lists) >= _FIELD_LIST_CACHE_SIZE:
                _field_lists.clear()
            _field_lists[cache_key] = fields
        return fields

    def get_text(self, node_indexes: Int64Array) -> tuple[BytesColumn, ByteArray]:
        """Return the JSON of each node, and its first byte. A negative index gives b"" and 0."""
        starts = np.zeros(len(node_indexes), np.int64)
        ends = starts.copy()
        first_bytes = np.zeros(len(node_indexes), np.uint8)
        _locate_nodes(self.text, self.nodes, node_indexes, starts, ends, first_bytes)
        return BytesColumn(self.buffer, starts, ends), first_bytes


def cache_by_field[T](function: Callable[[Field], T]) -> Callable[[Field], T]:
    """Return `function` with a cache. Long keys bypass it, so that its size in bytes is bounded."""
    cached = lru_cache(_FIELD_CACHE_SIZE)(function)
    return lambda field: (cached if len(field.key) <= _MAX_CACHED_KEY_LENGTH else function)(field)


@lru_cache(_FIELD_CACHE_SIZE)
def _create_field(parent: Field, json_key: bytes) -> Field:
    if not json_key:
        return parent._replace(is_in_array=True, is_root=False)
    key = json.loads(json_key.decode(errors="surrogateescape"))
    if parent.is_root:
        return Field("", key)
    prefix = (parent.prefix + parent.key[:_MAX_PREFIX_LENGTH])[:_MAX_PREFIX_LENGTH] + "."
    return Field(prefix, key, parent.precedence - 0.5 ** prefix.count("."), parent.is_in_array)


@kernel
def _index_rows(
    column: Spans,
    first_row: int,
    max_depth: int,
    closers: ByteArray,
    nodes: StructArray,
    count: int,
    roots: Int64Array,
    is_one_line_utf8: bool,
) -> tuple[int, int, bool, bool]:
    """Index rows until `nodes` is full.

    Return the next row, `count`, `is_one_line_utf8`, and whether this call saw only objects, from
    the first row to the last.
    """
    has_only_objects = first_row == 0
    text, starts, ends = column
    for row in range(first_row, len(starts)):
        new_count = _index_document(text, starts[row], ends[row], max_depth, closers, nodes, count)
        if new_count > len(nodes):
            return row, count, is_one_line_utf8, False
        roots[row] = ABSENT if new_count == INVALID else count
        has_only_objects &= new_count != INVALID and text[nodes[count]["start"]] == OBJECT_START
        count = max(count, new_count)
        if is_one_line_utf8 and new_count != INVALID:  # now, while the row is in the CPU cache
            is_not_utf8, has_line_break = inspect_span(text, starts[row], ends[row])
            is_one_line_utf8 = not (is_not_utf8 or has_line_break)
    return len(starts), count, is_one_line_utf8, has_only_objects


@inline
def _index_document(
    text: ByteArray,
    offset: int,
    end: int,
    max_depth: int,
    closers: ByteArray,
    nodes: StructArray,
    count: int,
) -> int:
    """Append a document's nodes. Return the new count, INVALID, or more than `len(nodes)`.

    `closers` is a stack with the closing bracket of each open object or array.
    """
    depth = 0
    parent = to_signed(ABSENT)
    is_in_object = False
    while True:
        offset, byte = skip_whitespace(text, offset, end)
        key_start = offset
        key_end = offset
        if is_in_object:
            key_end = skip_string(text, offset, end) if byte == QUOTE else INVALID
            if key_end == INVALID:
                return INVALID
            offset, byte = skip_whitespace(text, key_end, end)
            if byte != COLON:
                return INVALID
            offset, byte = skip_whitespace(text, offset + 1, end)

        start = offset
        is_container = byte in (OBJECT_START, ARRAY_START)
        if byte == QUOTE:
            offset = skip_string(text, offset, end)
        elif is_container:
            offset = offset + 1 if depth < len(closers) else INVALID
        else:
            offset = skip_literal(text, offset, end)
        if offset == INVALID:
            return INVALID
        if depth <= max_depth:
            if count == len(nodes):
                return count + 1
            _set_node(nodes, count, parent, key_start, key_end, start, offset)
            parent = count if is_container else parent
            count += 1

        if is_container:
            is_in_object = byte == OBJECT_START
            closer = byte + (OBJECT_END - OBJECT_START)
            closers[np.uint64(depth)] = closer
            depth += 1
            if skip_whitespace(text, offset, end)[1] != closer:
                continue
        while True:  # close containers, up to the next comma
            offset, byte = skip_whitespace(text, offset, end)
            if depth == 0:
                return count if offset == end else INVALID
            offset += 1
            closer = to_signed(closers[np.uint64(depth - 1)])
            if byte == COMMA:
                is_in_object = closer == OBJECT_END
                break
            if byte != closer:
                return INVALID
            depth -= 1
            if depth <= max_depth:
                container = nodes[np.uint64(parent)]
                container["end"] = offset
                container["next"] = count
                parent = container["parent"]


@inline
def _set_node(
    nodes: StructArray, index: int, parent: int, key_start: int, key_end: int, start: int, end: int
) -> None:
    node = nodes[np.uint64(index)]
    node["key_start"] = key_start
    node["key_end"] = key_end
    node["start"] = start
    node["end"] = end
    node["parent"] = parent
    node["next"] = index + 1
    node["is_superseded"] = False
    node["is_embedded"] = False


@inline
def prefetch_text(text: ByteArray, nodes: StructArray, index: int) -> None:
    """Start loading the text of a node that follows `index`. A batch exceeds the CPU's L2 cache."""
    later_index = min(index + _PREFETCH_DISTANCE, len(nodes) - 1)
    prefetch(text, to_signed(nodes[np.uint64(later_index)]["start"]))


@kernel
def _intern_fields(
    text: ByteArray,
    nodes: StructArray,
    roots: Int64Array,
    seed: np.uint64,
    table: Int32Array,
    hashes: UInt64Array,
    first_nodes: Int32Array,
) -> int:
    """Set the `field` of each node from `roots` down, and return the number of fields."""
    hashes[0] = seed
    count = 1
    for root in roots:
        if root != ABSENT:
            nodes[root]["field"] = 0
            for index in range(root + 1, nodes[root]["next"]):
                node = nodes[np.uint64(index)]
                prefetch_text(text, nodes, index)
                parent_hash = hashes[np.uint32(nodes[np.uint32(node["parent"])]["field"])]
                key_start = to_signed(node["key_start"])
                key_hash = hash_span(text, key_start, to_signed(node["key_end"]), parent_hash)
                field = intern_hash(key_hash, table, hashes, count)
                node["field"] = field
                if field == count:
                    first_nodes[count] = index
                    count += 1
    return count


@kernel
def _locate_nodes(
    text: ByteArray,
    nodes: StructArray,
    node_indexes: Int64Array,
    starts: Int64Array,
    ends: Int64Array,
    first_bytes: ByteArray,
) -> None:
    for row in range(len(node_indexes)):
        if node_indexes[row] >= 0:
            node = nodes[node_indexes[row]]
            starts[row] = node["start"]
            ends[row] = node["end"]
            first_bytes[row] = text[node["start"]]
