"""Conversion between the count table and the `TableDelta` text of deltas.py.

A section is the `entries` or the `deleted` of one table. Its number packs three things:

    section = (feature group * 2 + index in TABLE_KINDS) * 2 + is_deleted
"""

from collections.abc import Mapping

import numpy as np

from stream_nb.model.counts import (
    DIRTY_ENTRIES,
    NAME_BYTES,
    CountTable,
    find_entry_index,
    find_header,
    get_entry_indexes,
    get_or_create_entry,
    has_capacity,
    insert_header,
    set_entry,
)
from stream_nb.model.deltas import SUMS, TABLE_KINDS, TableDelta, TableName
from stream_nb.model.state import ModelState
from stream_nb.model.unlearning import rebase_mistakes
from stream_nb.native.arrays import ByteArray, Int64Array, StructArray, StructRow
from stream_nb.native.hashing import hash_bytes
from stream_nb.native.intrinsics import PADDING
from stream_nb.native.jit import inline, kernel, subroutine, to_signed
from stream_nb.native.json_writer import NEWLINE, TAB, copy_range, find_line_end
from stream_nb.native.numbers import parse_integer, write_integer
from stream_nb.tokenizer.token_names import compute_token_key
from stream_nb.tokenizer.token_types import TOKEN_TYPE_COUNT, TokenType, escape_name, unescape_name

#: A value to be written. It is 0 in a section of deletions.
_UPDATE_DTYPE = np.dtype(
    [("section", "i8"), ("value", "i8"), ("name_offset", "u4"), ("class_index", "u4")]
)
#: A value that was read. Its token is `text[start:tab]`, and its class is `text[tab + 1:end]`.
_PARSED_ENTRY_DTYPE = np.dtype(
    [
        ("key", "u8"),
        ("class_hash", "u8"),
        ("value", "i8"),
        ("section", "i8"),
        ("start", "i8"),
        ("tab", "i8"),
        ("end", "i8"),
    ]
)
#: A tab, two newlines and a signed 64-bit integer fit in this many bytes.
_MAX_ENTRY_OVERHEAD = 24
_TOKEN_TYPES = list(TokenType)


def encode_changed_tables(state: ModelState) -> list[TableDelta]:
    """Return the values that differ from the stored ones."""
    tables = _encode_tables(state, _collect_updates(state.counts))
    return tables + state.vectors.encode_changed_tables()


def encode_all_tables(state: ModelState, class_aliases: Mapping[str, str]) -> list[TableDelta]:
    """Return every nonzero value, committed or not, with classes merged by `class_aliases`."""
    headers = state.counts.headers[state.counts.headers["nonzero_count"] > 0]
    entries = state.counts.entries[get_entry_indexes(headers)[0]]
    groups = np.repeat(headers["group"].astype(np.int64), headers["block_size"])
    name_offsets = np.repeat(headers["name_offset"], headers["block_size"])
    updates = np.empty((len(TABLE_KINDS), len(entries)), _UPDATE_DTYPE)
    updates["section"] = [(groups * 2 + kind) * 2 for kind in range(len(TABLE_KINDS))]
    updates["value"] = [entries["count"], entries["mistakes"]]
    updates["name_offset"] = name_offsets
    updates["class_index"] = entries["class_index"]
    updates = updates[updates["value"] != 0]
    if class_aliases.keys() & state.class_indexes.keys():
        names = [class_aliases.get(name, name) for name in state.class_names]
        updates = _merge_classes(updates, np.array(list(map(state.register_class, names))))
    return _encode_tables(state, updates) + state.vectors.encode_all_tables(class_aliases)


def _merge_classes(updates: StructArray, class_mapping: Int64Array) -> StructArray:
    """Map each class index, and sum the values that then belong to one entry."""
    updates["class_index"] = class_mapping[updates["class_index"]]
    columns = ["class_index", "name_offset", "section"]
    updates = updates[np.lexsort([updates[column] for column in columns])]
    is_first = np.ones(len(updates), np.bool_)
    is_first[1:] = updates[columns][1:] != updates[columns][:-1]
    merged = updates[is_first]
    merged["value"] = np.add.reduceat(updates["value"], np.flatnonzero(is_first))
    return merged[np.flatnonzero(merged["value"])]


def _encode_tables(state: ModelState, updates: StructArray) -> list[TableDelta]:
    order = np.argsort(updates["section"], kind="stable")
    text, section_ends = _write_sections(state.counts, updates, order, *state.encode_class_names())
    tables: dict[int, TableDelta] = {}
    start = 0
    for section, end in section_ends.tolist():
        table_number, is_deleted = divmod(section, 2)
        if (table := tables.get(table_number)) is None:
            group, kind = divmod(table_number, 2)
            field_index, token_type = divmod(group, TOKEN_TYPE_COUNT)
            field = state.field_names[field_index]
            table = TableDelta(str(TableName(TABLE_KINDS[kind], _TOKEN_TYPES[token_type], field)))
            tables[table_number] = table
        lines = text[start : end - 1].tobytes()
        if is_deleted:
            table.deleted = lines
        else:
            table.entries = lines
        start = end
    return list(tables.values())


def apply_tables(state: ModelState, tables: list[TableDelta]) -> None:
    """Replace the stored values. An entry's uncommitted difference is added to its new value."""
    chunks = []
    sections = []
    for table in tables:
        kind, token_type, field = TableName.parse(table.name)
        if kind == SUMS:
            state.vectors.apply_table(table, state.register_class)
            continue
        group = state.register_stored_field(field) * TOKEN_TYPE_COUNT + token_type
        table_number = group * 2 + TABLE_KINDS.index(kind)
        for is_deleted, lines in enumerate((table.entries, table.deleted)):
            if lines:
                field_line = escape_name(state.get_field_key(field)).encode()
                chunks += [field_line, lines]
                sections.append((table_number * 2 + is_deleted, len(field_line) + len(lines) + 2))
    if not sections:
        return
    buffer = bytearray(b"\n").join([*chunks, PADDING])
    text = np.frombuffer(buffer, np.uint8)
    entries = _parse_sections(text, np.array(sections, np.int64))
    class_indexes = _register_classes(state, buffer, entries)
    applied_count = _apply_entries(state.counts, text, entries, class_indexes, 0)
    while applied_count < len(entries):
        state.grow_counts()
        applied_count = _apply_entries(state.counts, text, entries, class_indexes, applied_count)


def _register_classes(state: ModelState, text: bytearray, entries: StructArray) -> Int64Array:
    """Return the class index of each of `entries`. Each distinct name is decoded only once."""
    _, first_indexes, inverse = np.unique(
        entries["class_hash"], return_index=True, return_inverse=True
    )
    class_indexes = [
        state.register_class(unescape_name(text[tab + 1 : end].decode()))
        for tab, end in entries[["tab", "end"]][first_indexes].tolist()
    ]
    return np.array(class_indexes, np.int64)[inverse]


@kernel
def _collect_updates(counts: CountTable) -> StructArray:
    """Return the dirty entries' counts and mistake balances that differ from the stored ones."""
    dirty_count = counts.usage[DIRTY_ENTRIES]
    updates = np.empty(2 * dirty_count, _UPDATE_DTYPE)
    update_count = 0
    for dirty_entry in counts.dirty_entries[:dirty_count]:
        header = find_header(counts, dirty_entry["key"])
        entry = counts.entries[find_entry_index(counts, header, dirty_entry["class_index"])]
        count_values = (entry["count"], dirty_entry["stored_count"])
        mistake_values = (to_signed(entry["mistakes"]), to_signed(dirty_entry["stored_mistakes"]))
        for kind, (value, stored_value) in enumerate((count_values, mistake_values)):
            if value != stored_value:
                update = updates[update_count]
                update["section"] = (header["group"] * 2 + kind) * 2 + (value == 0)
                update["value"] = value
                update["name_offset"] = header["name_offset"]
                update["class_index"] = entry["class_index"]
                update_count += 1
    return updates[:update_count]


@inline
def _get_max_text_size(names: ByteArray, updates: StructArray, class_offsets: Int64Array) -> int:
    size = 0
    for update in updates:
        name_start = to_signed(update["name_offset"])
        class_index = update["class_index"]
        size += find_line_end(names, name_start) - name_start + _MAX_ENTRY_OVERHEAD
        size += class_offsets[class_index + 1] - class_offsets[class_index]
    return size


@kernel
def _write_sections(
    counts: CountTable,
    updates: StructArray,
    order: Int64Array,
    class_text: ByteArray,
    class_offsets: Int64Array,
) -> tuple[ByteArray, Int64Array]:
    """Write `updates` in `order`. Return the text, and a (section, end offset) for each section."""
    text = np.empty(_get_max_text_size(counts.names, updates, class_offsets), np.uint8)
    section_ends = np.empty((len(updates), 2), np.int64)
    section_count = 0
    offset = 0
    for index in order:
        update = updates[index]
        name_start = to_signed(update["name_offset"])
        name_end = find_line_end(counts.names, name_start)
        offset = copy_range(counts.names, name_start, name_end, text, offset)
        text[offset] = TAB
        class_start = class_offsets[update["class_index"]]
        class_end = class_offsets[update["class_index"] + 1]
        offset = copy_range(class_text, class_start, class_end, text, offset + 1)
        if update["value"]:
            text[offset] = NEWLINE
            offset = write_integer(update["value"], text, offset + 1)
        text[offset] = NEWLINE
        offset += 1
        if section_count == 0 or section_ends[section_count - 1, 0] != update["section"]:
            section_ends[section_count, 0] = update["section"]
            section_count += 1
        section_ends[section_count - 1, 1] = offset
    return text, section_ends[:section_count]


@kernel
def _parse_sections(text: ByteArray, sections: Int64Array) -> StructArray:
    """Return the entries of `text`. `sections` has each section's number and size in bytes.

    A section is a line with its escaped field key, and then its entries.
    """
    entries = np.empty(np.count_nonzero(text == NEWLINE), _PARSED_ENTRY_DTYPE)
    entry_count = 0
    offset = 0
    for index in range(len(sections)):
        section = sections[index, 0]
        section_end = offset + sections[index, 1]
        field_end = find_line_end(text, offset)
        field_hash = hash_bytes(text, offset, field_end)
        offset = field_end + 1
        while offset < section_end:
            offset = _parse_entry(text, offset, section, field_hash, entries[entry_count])
            entry_count += 1
    return entries[:entry_count]


@subroutine
def _parse_entry(
    text: ByteArray, start: int, section: int, field_hash: np.uint64, parsed: StructRow
) -> int:
    """Parse the entry at `start` into `parsed`, and return the offset of the next one."""
    end = find_line_end(text, start)
    tab = end
    while tab > start and text[tab] != TAB:  # the last tab, since a pair's name has tabs too
        tab -= 1
    token_type = section // 4 % TOKEN_TYPE_COUNT
    parsed["key"] = compute_token_key(token_type, field_hash, text, start, tab)
    parsed["class_hash"] = hash_bytes(text, min(tab + 1, end), end)
    parsed["section"] = section
    parsed["start"] = start
    parsed["tab"] = tab
    parsed["end"] = end
    if section % 2:  # a deletion has no value line
        parsed["value"] = 0
        return end + 1
    parsed["value"] = parse_integer(text, end + 1)[0]
    return find_line_end(text, end + 1) + 1


@kernel
def _apply_entries(
    counts: CountTable,
    text: ByteArray,
    entries: StructArray,
    class_indexes: Int64Array,
    first_index: int,
) -> int:
    """Apply `entries` from `first_index` on, and return the index of the first one not applied.

    That is less than `len(entries)` if the count table must grow first.
    """
    for index in range(first_index, len(entries)):
        if not _apply_entry(counts, text, entries[index], class_indexes[index]):
            return index
    return len(entries)


@inline
def _apply_entry(counts: CountTable, text: ByteArray, parsed: StructRow, class_index: int) -> bool:
    """Set local value = new stored value + (local value - old stored value).

    Return False, with no change, if the count table must grow first.
    """
    header = find_header(counts, parsed["key"])
    value = parsed["value"]
    if value == 0 and find_entry_index(counts, header, class_index) < 0:
        return True
    name_size = parsed["tab"] - parsed["start"] + 1
    if not has_capacity(counts, 1, 2 * header["block_size"] + 1, name_size, 0):
        return False
    if header["key"] == 0:
        name_start = counts.usage[NAME_BYTES]
        name_end = copy_range(text, parsed["start"], parsed["tab"], counts.names, name_start)
        counts.names[name_end] = NEWLINE
        insert_header(counts, header, parsed["key"], name_end + 1)
    header["group"] = parsed["section"] // 4
    entry = get_or_create_entry(counts, header, class_index)
    count = entry["count"]
    mistakes = to_signed(entry["mistakes"])
    is_count = parsed["section"] // 2 % 2 == 0
    if entry["dirty_position"]:
        dirty_entry = counts.dirty_entries[entry["dirty_position"] - 1]
        if is_count:
            count += value - dirty_entry["stored_count"]
            dirty_entry["stored_count"] = value
        else:
            mistakes = rebase_mistakes(counts, mistakes, dirty_entry["stored_mistakes"], value)
            dirty_entry["stored_mistakes"] = value
    elif is_count:
        count = value
    else:
        mistakes = value
    set_entry(counts, header, entry, count, mistakes)
    return True
