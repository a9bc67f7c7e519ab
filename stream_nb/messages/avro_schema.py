"""Compiles an Avro schema to the arrays that the transcoding kernel walks."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec
import numpy as np
from confluent_kafka.schema_registry.common.avro import parse_schema_with_repo

from stream_nb.native.arrays import Int64Array
from stream_nb.native.columns import BytesColumn, Spans

# The kinds of node. A CONSTANT has no bytes in the payload, and its one edge has its JSON text.
CONSTANT, BOOLEAN, INTEGER, STRING, ENUM, UNION, RECORD, ARRAY, MAP = range(9)
# The kernel only locates values of these kinds, and Python formats them.
DEFERRED_INTEGER, DEFERRED_BYTES, DEFERRED_FIXED = range(9, 12)

_KINDS = {"null": CONSTANT, "boolean": BOOLEAN, "int": INTEGER, "long": INTEGER, "string": STRING}
_KINDS |= {"enum": ENUM, "record": RECORD, "error": RECORD, "array": ARRAY, "map": MAP}
_KINDS |= {"bytes": DEFERRED_BYTES} | dict.fromkeys(["fixed", "float", "double"], DEFERRED_FIXED)
_FLOAT_SIZES = {"float": 4, "double": 8}

_encode_json = msgspec.json.Encoder().encode


class SchemaGraph(NamedTuple):
    """A schema's types as nodes. Node 0 is the root."""

    kinds: Int64Array
    #: A node's edges are its fields, branches or symbols, or its item type.
    first_edges: Int64Array
    #: By node: its number of edges, or the size in bytes of a DEFERRED_FIXED value.
    sizes: Int64Array
    #: By edge: the node that it leads to, and the JSON text that precedes that node's value.
    edge_targets: Int64Array
    edge_texts: Spans


def compile_schema(text: str, references: Mapping[str, str]) -> tuple[SchemaGraph, list[Any]]:
    """Return the graph of the schema `text`, and the type definition of each node.

    `references` has the text of each referenced schema. An invalid schema raises any exception.
    """
    named_schemas = {}
    for reference_name, reference_text in references.items():
        schema = msgspec.json.decode(reference_text)
        named_schemas[reference_name] = schema
        # A reference's name is arbitrary, and other schemas use the type's full name.
        if isinstance(schema, dict) and "name" in schema:
            has_prefix = schema.get("namespace") and "." not in schema["name"]
            prefix = f"{schema['namespace']}." if has_prefix else ""
            named_schemas[prefix + schema["name"]] = schema
    builder = _GraphBuilder()
    builder.add_node(parse_schema_with_repo(text, named_schemas))
    return builder.build_graph(), builder.definitions


class _GraphBuilder:
    def __init__(self) -> None:
        self.definitions: list[Any] = []
        self._kinds: list[int] = []
        self._sizes: list[int] = []
        self._edges: list[list[tuple[int, bytes]]] = []
        self._nodes_by_name: dict[str, int] = {}

    def add_node(self, schema: Any) -> int:
        """Add the parsed `schema` and the types in it, and return its node."""
        if isinstance(schema, str) and schema in self._nodes_by_name:
            return self._nodes_by_name[schema]
        definition = schema if isinstance(schema, dict) else {"type": schema}
        type_name = definition["type"]
        if isinstance(type_name, str) and type_name not in _KINDS:
            return self._nodes_by_name[type_name]
        kind = UNION if isinstance(type_name, list) else _KINDS[type_name]
        if kind == INTEGER and "logicalType" in definition:
            kind = DEFERRED_INTEGER
        elif type_name == "fixed" and definition["size"] <= 0:
            kind = CONSTANT
        node = len(self.definitions)
        if isinstance(schema, str):
            self._nodes_by_name[schema] = node
        elif type_name in ("record", "error", "enum", "fixed"):
            self._nodes_by_name[definition["name"]] = node
        self.definitions.append(definition)
        self._kinds.append(kind)
        self._sizes.append(0)
        self._edges.append([])
        self._edges[node] = self._list_edges(kind, definition)
        self._sizes[node] = len(self._edges[node])
        if kind == DEFERRED_FIXED:
            self._sizes[node] = _FLOAT_SIZES.get(type_name) or definition["size"]
        return node

    def build_graph(self) -> SchemaGraph:
        edges = [edge for node_edges in self._edges for edge in node_edges]
        return SchemaGraph(
            kinds=np.array(self._kinds, np.int64),
            first_edges=np.cumsum([0, *map(len, self._edges)]),
            sizes=np.array(self._sizes, np.int64),
            edge_targets=np.array([target for target, _ in edges], np.int64),
            edge_texts=BytesColumn.from_items([text for _, text in edges]).spans,
        )

    def _list_edges(self, kind: int, definition: dict[str, Any]) -> list[tuple[int, bytes]]:
        if kind == CONSTANT:
            return [(0, b"null" if definition["type"] == "null" else b'""')]
        if kind == ENUM:
            return [(0, _encode_json(symbol)) for symbol in definition["symbols"]]
        if kind == UNION:
            return [(self.add_node(branch), b"") for branch in definition["type"]]
        if kind == RECORD:
            return [
                (self.add_node(field["type"]), _encode_json(field["name"]) + b":")
                for field in definition["fields"]
            ]
        if kind in (ARRAY, MAP):
            return [(self.add_node(definition["items" if kind == ARRAY else "values"]), b"")]
        return []
