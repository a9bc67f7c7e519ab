"""Transcodes Avro payloads to JSON. This module requires the `avro` extra.

A kernel writes the structure, the strings and the integers. It leaves a hole for each float, byte
string and logical type, which libraries then format, a whole batch at a time.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import msgspec
import numpy as np
from fastavro.read import LOGICAL_READERS

from stream_nb.errors import InvalidMessageError
from stream_nb.messages.avro_schema import (
    ARRAY,
    BOOLEAN,
    CONSTANT,
    DEFERRED_FIXED,
    DEFERRED_INTEGER,
    ENUM,
    INTEGER,
    MAP,
    RECORD,
    STRING,
    UNION,
    SchemaGraph,
    compile_schema,
)
from stream_nb.messages.row_errors import RowErrors
from stream_nb.native.arrays import ByteArray, Int64Array
from stream_nb.native.columns import BytesColumn, Spans
from stream_nb.native.intrinsics import copy_bytes
from stream_nb.native.jit import inline, kernel, subroutine, to_signed
from stream_nb.native.json_writer import write_item, write_string
from stream_nb.native.numbers import write_integer

_MAX_DEPTH = 1000
_MAX_EMPTY_ITEMS = 100
_MAX_ESCAPE_SIZE = 6
#: Bounds what one step writes besides a string and an edge's text.
_MAX_SYNTAX_SIZE = 32
_COMMA, _COLON, _OBJECT_START, _OBJECT_END, _ARRAY_START, _ARRAY_END = b",:{}[]"
_BOOLEANS = np.frombuffer(b"falsetrue", np.uint8)
_FLOAT_TYPES = {"float": "<f4", "double": "<f8"}

# The result of transcoding one payload.
_VALID, _MISMATCH, _TRAILING_BYTES, _TOO_DEEP, _TOO_LARGE = range(5)
_ERRORS = {
    _MISMATCH: InvalidMessageError("not-avro", "the value does not match its schema"),
    _TRAILING_BYTES: InvalidMessageError("not-avro", "the value is longer than its schema allows"),
    _TOO_DEEP: InvalidMessageError("too-deep", "the message is nested too deeply to be parsed"),
    _TOO_LARGE: InvalidMessageError(
        "too-large", "as JSON, the message is larger than --max-message-size"
    ),
}
# The columns of a hole: its offset in the output, its node, and its value's range in the payloads.
# For a DEFERRED_INTEGER, _START is the value itself.
_OFFSET, _NODE, _START, _END = range(4)

_encode_json_lines = msgspec.json.Encoder(decimal_format="number").encode_lines


class _Scratch(NamedTuple):
    holes: Int64Array
    #: For each open container: its node, and its next field or the items left in its block.
    stack: Int64Array
    #: A column of one item in the payloads' buffer, for `write_string`.
    string: Spans


class AvroConverter:
    """Converts the payloads of one schema."""

    def __init__(self, schema_text: str, references: Mapping[str, str], max_size: int) -> None:
        self._graph, self._definitions = compile_schema(schema_text, references)
        self._max_size = max_size

    def convert_payloads(self, payloads: BytesColumn, errors: RowErrors) -> BytesColumn:
        """Return each payload as JSON, and add the invalid ones to `errors`."""
        buffer = payloads.spans[0]
        scratch = _Scratch(
            np.empty((payloads.sizes.sum(), 4), np.int64),  # each hole has a byte or more
            np.empty((_MAX_DEPTH, 2), np.int64),
            (buffer, np.zeros(1, np.int64), np.zeros(1, np.int64)),
        )
        output, bounds, hole_bounds, statuses = _transcode_payloads(
            payloads.spans, self._graph, self._max_size, scratch
        )
        for row in np.flatnonzero(statuses).tolist():
            errors[row] = _ERRORS[statuses[row]]
        holes = scratch.holes[: hole_bounds[-1]]
        texts = self._format_holes(payloads.buffer, holes)
        inserted_sizes = np.append(0, texts.sizes.cumsum())
        filled = np.empty(len(output) + inserted_sizes[-1], np.uint8)
        _fill_holes(output, holes, texts.spans, filled)
        bounds += inserted_sizes[hole_bounds]
        return BytesColumn(filled.tobytes(), bounds[:-1], bounds[1:])

    def _format_holes(self, buffer: bytes, holes: Int64Array) -> BytesColumn:
        nodes = holes[:, _NODE]
        order = np.argsort(nodes.astype(np.min_scalar_type(len(self._definitions))), kind="stable")
        hole_counts = np.bincount(nodes)
        values: list[object] = []
        for node in np.flatnonzero(hole_counts).tolist():
            node_holes = order[len(values) : len(values) + hole_counts[node]]
            spans = BytesColumn(buffer, holes[node_holes, _START], holes[node_holes, _END])
            values += _read_values(self._definitions[node], spans)
        lines = _encode_json_lines(values)
        line_ends = np.flatnonzero(np.frombuffer(lines, np.uint8) == ord("\n"))
        texts = BytesColumn(lines, np.empty_like(order), np.empty_like(order))
        texts.starts[order] = np.append(0, line_ends + 1)[:-1]
        texts.ends[order] = line_ends
        return texts


def _read_values(definition: dict[str, Any], spans: BytesColumn) -> list[Any]:
    """Return the deferred values of the type `definition` that `spans` locates."""
    type_name = definition["type"]
    if float_type := _FLOAT_TYPES.get(type_name):
        # A view with one float at every byte offset.
        item_count = len(spans.buffer) - np.dtype(float_type).itemsize + 1
        floats = np.ndarray(item_count, float_type, spans.buffer, strides=(1,))[spans.starts]
        # A float32 stands for its shortest decimal: 0.1, and not 0.10000000149.
        return list(map(float, floats.astype(str))) if type_name == "float" else floats.tolist()
    values: list[Any] = spans.starts.tolist() if type_name in ("int", "long") else list(spans)
    if read_logical := LOGICAL_READERS.get(f"{type_name}-{definition.get('logicalType')}"):
        return list(map(partial(_convert_logical_value, read_logical, definition), values))
    return values


def _convert_logical_value(read_logical: Any, definition: dict[str, Any], value: object) -> object:
    """Return `value` as its logical type, or unchanged if it is out of that type's range.

    Databases write the largest integer for a timestamp that means "never".
    """
    try:
        return read_logical(value, definition, None)
    except Exception:  # fastavro propagates the exceptions of datetime, decimal, struct and uuid
        return value


@kernel
def _transcode_payloads(
    payloads: Spans, graph: SchemaGraph, max_size: int, scratch: _Scratch
) -> tuple[ByteArray, Int64Array, Int64Array, Int64Array]:
    """Return the JSON, the bounds of each row in it and in the holes, and each row's status."""
    buffer, starts, ends = payloads
    bounds = np.zeros(len(starts) + 1, np.int64)
    hole_bounds = np.zeros(len(starts) + 1, np.int64)
    statuses = np.zeros(len(starts), np.int64)
    output = np.empty(0, np.uint8)
    for row in range(len(starts)):
        offset = bounds[row]
        max_step_size = _MAX_ESCAPE_SIZE * (ends[row] - starts[row]) + len(graph.edge_texts[0])
        required_size = offset + max_size + 2 * (max_step_size + _MAX_SYNTAX_SIZE)
        if required_size > len(output):
            larger_output = np.empty(required_size + offset + 4 * len(buffer), np.uint8)
            copy_bytes(output, 0, larger_output, 0, offset)
            output = larger_output
        status, end, hole_count = _transcode_payload(
            buffer,
            starts[row],
            ends[row],
            graph,
            scratch,
            hole_bounds[row],
            output,
            offset,
            max_size,
        )
        statuses[row] = status
        bounds[row + 1] = offset if status else end
        hole_bounds[row + 1] = hole_bounds[row] if status else hole_count
    return output[: bounds[-1]], bounds, hole_bounds, statuses


@subroutine
def _transcode_payload(
    buffer: ByteArray,
    position: int,
    end: int,
    graph: SchemaGraph,
    scratch: _Scratch,
    hole_count: int,
    output: ByteArray,
    offset: int,
    max_size: int,
) -> tuple[int, int, int]:
    """Return the status, the end offset in `output`, and the new number of holes.

    Each iteration writes the value of `node`, or advances the innermost container if `node` is -1.
    A `position` beyond `end` marks a truncated or corrupt payload.
    """
    stack = scratch.stack
    max_offset = offset + max_size
    depth = 0
    node = 0
    is_first_member = False
    while (node >= 0 or depth) and position <= end:
        if offset > max_offset:
            return _TOO_LARGE, 0, 0
        if node < 0:
            container = stack[depth - 1, 0]
            kind = graph.kinds[container]
            counter = stack[depth - 1, 1]
            if kind != RECORD and not counter:
                counter, position = _read_block_size(buffer, position, end)
            if counter == (graph.sizes[container] if kind == RECORD else 0):
                output[offset] = _ARRAY_END if kind == ARRAY else _OBJECT_END
                offset += 1
                depth -= 1
            else:
                output[offset] = _COMMA
                offset += not is_first_member
                edge = graph.first_edges[container] + (counter if kind == RECORD else 0)
                stack[depth - 1, 1] = counter + (1 if kind == RECORD else -1)
                node = graph.edge_targets[edge]
                offset = write_item(graph.edge_texts, edge, output, offset)
                if kind == MAP:
                    position, offset = _transcode_string(scratch, position, end, output, offset)
                    output[offset] = _COLON
                    offset += 1
            is_first_member = False
            continue

        kind = graph.kinds[node]
        next_node = -1
        if kind == STRING:
            position, offset = _transcode_string(scratch, position, end, output, offset)
        elif kind == CONSTANT:
            offset = write_item(graph.edge_texts, graph.first_edges[node], output, offset)
        elif RECORD <= kind <= MAP:
            if depth == _MAX_DEPTH:
                return _TOO_DEEP, 0, 0
            output[offset] = _ARRAY_START if kind == ARRAY else _OBJECT_START
            offset += 1
            stack[depth, 0] = node
            stack[depth, 1] = 0
            depth += 1
            is_first_member = True
        else:
            number = graph.sizes[node]
            if kind != DEFERRED_FIXED:
                number, position = _read_long(buffer, position, end)
            if kind == INTEGER:
                offset = write_integer(number, output, offset)
            elif kind == BOOLEAN:  # the bytes 0 and 1 are the varints 0 and -1
                size = 4 if number else 5
                copy_bytes(_BOOLEANS, 5 if number else 0, output, offset, size)
                offset += size
            elif ENUM <= kind <= UNION:
                if not 0 <= number < graph.sizes[node]:
                    return _MISMATCH, 0, 0
                edge = graph.first_edges[node] + number
                offset = write_item(graph.edge_texts, edge, output, offset)
                next_node = graph.edge_targets[edge] if kind == UNION else -1
            else:
                size = 0 if kind == DEFERRED_INTEGER else number
                if not 0 <= size <= end - position:
                    return _MISMATCH, 0, 0
                scratch.holes[hole_count, _OFFSET] = offset
                scratch.holes[hole_count, _NODE] = node
                scratch.holes[hole_count, _START] = number if kind == DEFERRED_INTEGER else position
                position += size
                scratch.holes[hole_count, _END] = position
                hole_count += 1
        node = next_node
    if position != end:
        return _MISMATCH if position > end else _TRAILING_BYTES, 0, 0
    return _VALID, offset, hole_count


@inline
def _read_long(buffer: ByteArray, position: int, end: int) -> tuple[int, int]:
    """Return the zigzag varint at `position`, and the next position: `end + 1` if it is invalid."""
    bits = 0
    shift = 0
    while position < end and shift < 64:
        byte = to_signed(buffer[position])
        position += 1
        bits |= (byte & 0x7F) << shift
        shift += 7
        if byte < 0x80:
            return to_signed(np.uint64(bits) >> np.uint64(1)) ^ -(bits & 1), position
    return 0, end + 1


@subroutine
def _read_block_size(buffer: ByteArray, position: int, end: int) -> tuple[int, int]:
    """Return the number of items in the next block of an array or a map, and the next position."""
    item_count, position = _read_long(buffer, position, end)
    if item_count < 0:  # the block's size in bytes follows
        item_count = -item_count
        _, position = _read_long(buffer, position, end)
    # Only nulls take no bytes, and a few bytes must not expand to millions of them.
    if not 0 <= item_count <= end - position + _MAX_EMPTY_ITEMS:
        return 0, end + 1
    return item_count, position


@subroutine
def _transcode_string(
    scratch: _Scratch, position: int, end: int, output: ByteArray, offset: int
) -> tuple[int, int]:
    """Write the string at `position`, and return the next position and the end offset."""
    buffer, starts, ends = scratch.string
    size, position = _read_long(buffer, position, end)
    if not 0 <= size <= end - position:
        return end + 1, offset
    starts[0] = position
    ends[0] = position + size
    return position + size, write_string(scratch.string, 0, output, offset)


@kernel
def _fill_holes(text: ByteArray, holes: Int64Array, values: Spans, output: ByteArray) -> None:
    """Copy `text` to `output`, with each of `values` inserted at its hole."""
    start = 0
    offset = 0
    for hole in range(len(holes)):
        size = holes[hole, _OFFSET] - start
        copy_bytes(text, start, output, offset, size)
        offset = write_item(values, hole, output, offset + size)
        start += size
    copy_bytes(text, start, output, offset, len(text) - start)
