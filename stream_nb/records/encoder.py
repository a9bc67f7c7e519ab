"""A kernel that serializes records from rows of integers to JSON lines."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from stream_nb.native.arrays import BoolArray, ByteArray, Int64Array, StructArray, UInt64Array
from stream_nb.native.columns import Spans
from stream_nb.native.jit import inline, kernel, subroutine, to_signed
from stream_nb.native.json_writer import write_item, write_string
from stream_nb.native.numbers import write_integer
from stream_nb.records.index import INDEX_ENTRY

_OPEN_BRACKET = ord("[")
_CLOSE_BRACKET = ord("]")
_COMMA = ord(",")
_NEWLINE = ord("\n")
_NULL = tuple(b"null")

_MAX_INTEGER_BYTES = 20
#: One byte of an id can become a `\u00XX` escape.
_MAX_ESCAPE_BYTES = 6
_PUNCTUATION_BYTES = len('["",null]\n')


class RecordSources(NamedTuple):
    """The ids and features that an entry's `source` indexes: batch rows, then fetched records."""

    batch_ids: Spans
    batch_features: Spans
    fetched_ids: Spans
    fetched_features: Spans


class FieldEncoding(NamedTuple):
    """How each stored field of an entry is serialized."""

    #: By field. Trailing fields that have their default value are omitted.
    defaults: Int64Array
    #: By field: the index in `dictionary` that the value 0 stands for, or 0 for an integer field.
    dictionary_starts: Int64Array
    #: JSON values. The item before each field's start is `null`, which the value -1 selects.
    dictionary: Spans


@dataclass(frozen=True, slots=True)
class RecordBlock:
    """Serialized records that are ready to be appended to one log."""

    log: int
    lines: bytes
    index_entries: StructArray
    #: By record: it is a waiting label. None if no label or retraction in the block waits.
    waiting_mask: BoolArray | None = None

    def filter_records(self, mask: BoolArray) -> RecordBlock:
        """Return a block with only the records for which `mask` is true."""
        lines = np.frombuffer(self.lines, np.uint8)[np.repeat(mask, self.index_entries["size"])]
        waiting_mask = None if self.waiting_mask is None else self.waiting_mask[mask]
        return RecordBlock(self.log, lines.tobytes(), self.index_entries[mask], waiting_mask)


def encode_records(
    entries: StructArray,
    entry_indexes: Int64Array,
    keys: UInt64Array,
    sources: RecordSources,
    encoding: FieldEncoding,
) -> tuple[bytes, StructArray]:
    """Return the JSON lines and the index entries of `entries[entry_indexes]`, which have `keys`.

    Every field of `entries` is an int64. The stored fields come first, in the order of `encoding`.
    The fields `source` and `has_features` select the id and the features from `sources`.
    """
    index_entries = np.empty(len(keys), INDEX_ENTRY)
    index_entries["key"] = keys
    field_values = entries.view(np.int64).reshape(len(entries), -1)
    lines = _encode_records(entries, field_values, entry_indexes, sources, encoding, index_entries)
    return lines.tobytes(), index_entries


@kernel
def _encode_records(
    entries: StructArray,
    field_values: Int64Array,
    entry_indexes: Int64Array,
    sources: RecordSources,
    encoding: FieldEncoding,
    index_entries: StructArray,
) -> ByteArray:
    """Return one JSON array per line. `field_values` is `entries`, indexed by [entry, field]."""
    capacity = _get_max_output_size(entries, field_values, entry_indexes, sources, encoding)
    output = np.empty(capacity, np.uint8)
    size = _write_lines(
        entries, field_values, entry_indexes, sources, encoding, index_entries, output
    )
    return output[:size]


@inline
def _get_item_size(column: Spans, row: int) -> int:
    return to_signed(column[2][row] - column[1][row])


@inline
def _count_written_fields(
    field_values: Int64Array, entry_index: int, encoding: FieldEncoding
) -> int:
    count = len(encoding.defaults)
    while count and field_values[entry_index, count - 1] == encoding.defaults[count - 1]:
        count -= 1
    return count


@inline
def _get_max_prefix_size(ids: Spans, features: Spans, row: int) -> int:
    id_size = _MAX_ESCAPE_BYTES * _get_item_size(ids, row)
    return id_size + _get_item_size(features, row) + _PUNCTUATION_BYTES


@inline
def _write_prefix(
    ids: Spans, features: Spans, row: int, has_features: bool, output: ByteArray, offset: int
) -> int:
    """Write the opening bracket, the id and the features at `offset`. Return the next offset."""
    output[offset] = _OPEN_BRACKET
    offset = write_string(ids, row, output, offset + 1)
    output[offset] = _COMMA
    if has_features:
        return write_item(features, row, output, offset + 1)
    output[offset + 1], output[offset + 2], output[offset + 3], output[offset + 4] = _NULL
    return offset + 5


@subroutine
def _get_max_output_size(
    entries: StructArray,
    field_values: Int64Array,
    entry_indexes: Int64Array,
    sources: RecordSources,
    encoding: FieldEncoding,
) -> int:
    size = 0
    row_count = len(sources.batch_ids[1])
    for entry_index in entry_indexes:
        source = entries[entry_index]["source"]
        if source < row_count:
            size += _get_max_prefix_size(sources.batch_ids, sources.batch_features, source)
        else:
            size += _get_max_prefix_size(
                sources.fetched_ids, sources.fetched_features, source - row_count
            )
        for field in range(_count_written_fields(field_values, entry_index, encoding)):
            dictionary_start = encoding.dictionary_starts[field]
            if dictionary_start:
                item_index = dictionary_start + field_values[entry_index, field]
                size += 1 + _get_item_size(encoding.dictionary, item_index)
            else:
                size += 1 + _MAX_INTEGER_BYTES
    return size


@subroutine
def _write_lines(
    entries: StructArray,
    field_values: Int64Array,
    entry_indexes: Int64Array,
    sources: RecordSources,
    encoding: FieldEncoding,
    index_entries: StructArray,
    output: ByteArray,
) -> int:
    """Write the lines to `output` and their sizes to `index_entries`. Return the total size."""
    offset = 0
    row_count = len(sources.batch_ids[1])
    for line_index, entry_index in enumerate(entry_indexes):
        line_start = offset
        source = entries[entry_index]["source"]
        has_features = entries[entry_index]["has_features"]
        if source < row_count:
            offset = _write_prefix(
                sources.batch_ids, sources.batch_features, source, has_features, output, offset
            )
        else:
            row = source - row_count
            offset = _write_prefix(
                sources.fetched_ids, sources.fetched_features, row, has_features, output, offset
            )
        for field in range(_count_written_fields(field_values, entry_index, encoding)):
            output[offset] = _COMMA
            value = field_values[entry_index, field]
            dictionary_start = encoding.dictionary_starts[field]
            if dictionary_start:
                item_index = dictionary_start + value
                offset = write_item(encoding.dictionary, item_index, output, offset + 1)
            else:
                offset = write_integer(value, output, offset + 1)
        output[offset] = _CLOSE_BRACKET
        output[offset + 1] = _NEWLINE
        offset += 2
        index_entries[line_index]["size"] = offset - line_start
    return offset
