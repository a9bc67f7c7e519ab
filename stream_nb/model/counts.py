"""The sparse count table.

An open-addressing hash table maps a token's key to its header. The header points to a block of
count entries, one for each class that the token has occurred with, and to the token's name.
Kernels cannot allocate: they call `has_capacity`, and return so that Python can grow the table.
"""

from typing import NamedTuple, Self

import numpy as np

from stream_nb.model import dense_rows
from stream_nb.native.arrays import Array, BoolArray, ByteArray, Int64Array, StructArray, StructRow
from stream_nb.native.hashing import get_hash_slot
from stream_nb.native.intrinsics import prefetch
from stream_nb.native.jit import inline, kernel, to_signed
from stream_nb.native.json_writer import copy_range, find_line_end

HEADER_DTYPE = np.dtype(
    [
        # 0 marks a free hash slot.
        ("key", "u8"),
        # The token's block of entries. Its capacity is `block_size` rounded up to a power of two.
        ("block_start", "u4"),
        ("block_size", "u4"),
        # Entries with a nonzero count or mistake balance. If there are none, the token is unknown.
        ("nonzero_count", "u4"),
        # The feature group: field index * TOKEN_TYPE_COUNT + token type.
        ("group", "u4"),
        # The start of the token's name in `names`. A newline terminates it.
        ("name_offset", "u4"),
        # Insertion order, so a smaller number is an older token.
        ("sequence_number", "u4"),
        # The sum of `count` over the block.
        ("total_count", "i8"),
    ]
)
ENTRY_DTYPE = np.dtype(
    [
        # The inputs of the four evidence components, which are loaded as one vector: `count`
        # twice, saturated at the int32 limit; the count in the recent window; the mistake balance.
        ("all", "i4"),
        ("share", "i4"),
        ("recent", "i4"),
        ("mistakes", "i4"),
        ("count", "i8"),
        ("class_index", "u4"),
        # The entry's index in `dirty_entries`, plus one; 0 if it is unchanged since the commit.
        ("dirty_position", "u4"),
    ]
)
#: An entry that has changed since the last commit, with its committed values.
DIRTY_ENTRY_DTYPE = np.dtype(
    [("key", "u8"), ("stored_count", "i8"), ("stored_mistakes", "i4"), ("class_index", "u4")]
)

#: Indexes into `CountTable.usage`, and as far as they reach into `requested` and `known_usage`.
HEADERS, ENTRIES, NAME_BYTES, DIRTY_ENTRIES, NEXT_SEQUENCE_NUMBER = range(5)

#: The columns of the classes' `example_counts`: all examples, and those in the recent window.
ALL_EXAMPLES, RECENT_EXAMPLES = range(2)

#: The bytes that `CountTable.grow` allocates for each header, entry and name byte that it keeps:
#: three hash slots, and half as much again as spare capacity.
ALLOCATED_BYTES = np.array([3 * HEADER_DTYPE.itemsize, 1.5 * ENTRY_DTYPE.itemsize, 1.5])
#: Up to these sizes an array doubles instead, so that it is copied less often.
_MAX_DOUBLED_ENTRIES = 2**19
_MAX_DOUBLED_NAME_BYTES = 2**22

#: How many hash slots ahead a full scan prefetches.
_PREFETCH_DISTANCE = 48


class CountTable(NamedTuple):
    headers: StructArray
    entries: StructArray
    names: ByteArray
    dirty_entries: StructArray
    #: How much of each of those four arrays is allocated, and the next sequence number.
    usage: Int64Array
    #: The additional capacity that the last call of `has_capacity` requested.
    requested: Int64Array
    #: The headers, entries and name bytes that the known tokens need. Eviction bounds these.
    known_usage: Int64Array
    #: One element: whether the model has ever evicted a token. See unlearning.py.
    has_evicted: BoolArray
    #: The number of known tokens in each feature group.
    group_sizes: Int64Array
    #: [group, class] sums of the counts. It has columns only under the textbook scorer.
    group_totals: Int64Array
    #: The cache of dense_rows.py. Whatever changes an entry must call `update_dense_row`.
    dense_keys: Array
    dense_values: Array

    @classmethod
    def create_empty(cls) -> Self:
        return cls(
            headers=np.zeros(1, HEADER_DTYPE),
            entries=np.zeros(0, ENTRY_DTYPE),
            names=np.zeros(0, np.uint8),
            dirty_entries=np.zeros(0, DIRTY_ENTRY_DTYPE),
            usage=np.zeros(5, np.int64),
            requested=np.zeros(4, np.int64),
            known_usage=np.zeros(3, np.int64),
            has_evicted=np.zeros(1, np.bool_),
            group_sizes=np.zeros(0, np.int64),
            group_totals=np.zeros((0, 0), np.int64),
            dense_keys=np.zeros(0, np.uint64),
            dense_values=np.zeros((0, 0), np.float32),
        )

    def grow(self) -> Self:
        """Return a copy with the requested capacity, without the committed entries that are 0."""
        header_count, entry_count, name_bytes = _measure_live_size(self).tolist()
        header_count += self.requested[HEADERS]
        entry_count += max(entry_count // 2, min(entry_count, _MAX_DOUBLED_ENTRIES))
        name_bytes += max(name_bytes // 2, min(name_bytes, _MAX_DOUBLED_NAME_BYTES))
        usage = self.usage.copy()
        usage[:DIRTY_ENTRIES] = 0
        grown = self.grow_dirty_entries()._replace(
            headers=np.zeros(3 * header_count + min(3 * header_count, 2**14) + 64, HEADER_DTYPE),
            entries=np.zeros(entry_count + self.requested[ENTRIES] + 1024, ENTRY_DTYPE),
            names=np.zeros(name_bytes + self.requested[NAME_BYTES] + 2**16, np.uint8),
            usage=usage,
            dense_keys=np.zeros_like(self.dense_keys),
        )
        _copy_live_tokens(self, grown)
        return grown

    def grow_dirty_entries(self) -> Self:
        """Return a table with the requested dirty-entry capacity. The other arrays are shared."""
        dirty_count = self.usage[DIRTY_ENTRIES]
        capacity = max(2 * (dirty_count + self.requested[DIRTY_ENTRIES]), len(self.dirty_entries))
        dirty_entries = np.zeros(capacity, DIRTY_ENTRY_DTYPE)
        dirty_entries[:dirty_count] = self.dirty_entries[:dirty_count]
        return self._replace(dirty_entries=dirty_entries)


def get_entry_indexes(headers: StructArray) -> tuple[Array, Int64Array]:
    """Return the concatenated entry indexes of `headers`' blocks, and each block's start there."""
    sizes = headers["block_size"].astype(np.int64)
    starts = np.cumsum(sizes) - sizes
    return np.repeat(headers["block_start"] - starts, sizes) + np.arange(sizes.sum()), starts


@inline
def has_capacity(
    counts: CountTable, header_count: int, entry_count: int, name_bytes: int, dirty_count: int
) -> bool:
    """Return whether that much more fits, and record the request for `CountTable.grow`.

    The hash table's load factor stays below one half.
    """
    usage = counts.usage
    counts.requested[HEADERS] = header_count
    counts.requested[ENTRIES] = entry_count
    counts.requested[NAME_BYTES] = name_bytes
    counts.requested[DIRTY_ENTRIES] = dirty_count
    return bool(
        2 * (usage[HEADERS] + header_count) < len(counts.headers)
        and usage[ENTRIES] + entry_count <= len(counts.entries)
        and usage[NAME_BYTES] + name_bytes <= len(counts.names)
        and usage[DIRTY_ENTRIES] + dirty_count <= len(counts.dirty_entries)
    )


@inline
def find_hash_slot(headers: StructArray, key: np.uint64) -> int:
    """Return the hash slot that holds `key`, or the free one in which it would be inserted."""
    index = get_hash_slot(key, len(headers))
    while headers[np.uint64(index)]["key"] != key and headers[np.uint64(index)]["key"] != 0:
        index = index + 1 if index + 1 < len(headers) else 0
    return index


@inline
def find_header(counts: CountTable, key: np.uint64) -> StructRow:
    """Return the header of `key`, or the free header (key 0) that it would occupy."""
    return counts.headers[find_hash_slot(counts.headers, key)]


@inline
def get_block_range(header: StructRow) -> range:
    """Return the indexes of the token's entries."""
    return range(header["block_start"], header["block_start"] + header["block_size"])


@inline
def get_block_capacity(entry_count: int) -> int:
    """Return `entry_count` rounded up to a power of two, or 0."""
    capacity = 0
    while capacity < entry_count:
        capacity = max(1, 2 * capacity)
    return capacity


@inline
def get_name_size(names: ByteArray, header: StructRow) -> int:
    """Return the bytes of the token's name, with its newline."""
    name_start = to_signed(header["name_offset"])
    return find_line_end(names, name_start) + 1 - name_start


@inline
def find_entry_index(counts: CountTable, header: StructRow, class_index: int) -> int:
    """Return the index of the token's entry for `class_index`, or -1."""
    for entry_index in get_block_range(header):
        if counts.entries[entry_index]["class_index"] == class_index:
            return to_signed(entry_index)
    return -1


@inline
def insert_header(counts: CountTable, header: StructRow, key: np.uint64, name_end: int) -> None:
    """Occupy the free `header` for a token whose name was just appended, up to `name_end`."""
    usage = counts.usage
    header["key"] = key
    header["name_offset"] = usage[NAME_BYTES]
    header["sequence_number"] = usage[NEXT_SEQUENCE_NUMBER]
    usage[HEADERS] += 1
    usage[NAME_BYTES] = name_end
    usage[NEXT_SEQUENCE_NUMBER] += 1


@inline
def get_or_create_entry(counts: CountTable, header: StructRow, class_index: int) -> StructRow:
    """Return the token's entry for `class_index`.

    A full block is moved, so the caller must have checked for `2 * block_size + 1` free entries.
    """
    entry_index = find_entry_index(counts, header, class_index)
    if entry_index < 0:
        size = to_signed(header["block_size"])
        free_start = counts.usage[ENTRIES]
        if size & (size - 1) == 0:
            for offset in range(size):
                counts.entries[free_start + offset] = counts.entries[header["block_start"] + offset]
            header["block_start"] = free_start
            counts.usage[ENTRIES] = free_start + max(1, 2 * size)
        entry_index = to_signed(header["block_start"]) + size
        header["block_size"] = size + 1
        counts.entries[entry_index]["class_index"] = class_index
    return counts.entries[entry_index]


@inline
def set_entry(
    counts: CountTable, header: StructRow, entry: StructRow, count: int, mistakes: int
) -> None:
    """Set `entry`'s values, and update the token's and the feature group's aggregates."""
    count = max(count, 0)  # negative if another worker evicted a token that this one unlearns
    header["total_count"] += count - entry["count"]
    if counts.group_totals.shape[1]:
        counts.group_totals[header["group"], entry["class_index"]] += count - entry["count"]
    was_nonzero = entry["count"] != 0 or entry["mistakes"] != 0
    nonzero_change = int(count != 0 or mistakes != 0) - int(was_nonzero)
    if nonzero_change:
        _add_nonzero_count(counts, header, nonzero_change)
    entry["count"] = count
    entry["mistakes"] = mistakes
    entry["all"] = min(count, 2**31 - 1)
    entry["share"] = entry["all"]
    if count == 0:
        entry["recent"] = 0
    update_dense_row(counts, header, entry)


@inline
def update_dense_row(counts: CountTable, header: StructRow, entry: StructRow) -> None:
    dense_rows.update_row(counts.dense_keys, counts.dense_values, header, entry)


@inline
def _add_nonzero_count(counts: CountTable, header: StructRow, change: int) -> None:
    """Add 1 or -1 to the token's `nonzero_count`, and update the sizes that depend on it."""
    lower_count = to_signed(header["nonzero_count"]) + min(change, 0)
    header["nonzero_count"] += change
    if lower_count & (lower_count - 1) == 0:
        counts.known_usage[ENTRIES] += change * max(1, lower_count)
    if lower_count == 0:
        counts.group_sizes[header["group"]] += change
        counts.known_usage[HEADERS] += change
        counts.known_usage[NAME_BYTES] += change * get_name_size(counts.names, header)


@inline
def increment_entry(
    counts: CountTable, header: StructRow, entry: StructRow, count_change: int, mistake_change: int
) -> None:
    """Add to `entry`'s values, and mark it dirty until the next commit."""
    if entry["dirty_position"] == 0:
        dirty_entry = counts.dirty_entries[counts.usage[DIRTY_ENTRIES]]
        dirty_entry["key"] = header["key"]
        dirty_entry["class_index"] = entry["class_index"]
        dirty_entry["stored_count"] = entry["count"]
        dirty_entry["stored_mistakes"] = entry["mistakes"]
        counts.usage[DIRTY_ENTRIES] += 1
        entry["dirty_position"] = counts.usage[DIRTY_ENTRIES]
    count = entry["count"] + count_change
    set_entry(counts, header, entry, count, entry["mistakes"] + mistake_change)


@kernel
def clear_dirty_entries(counts: CountTable) -> None:
    """Mark every entry as committed."""
    for dirty_entry in counts.dirty_entries[: counts.usage[DIRTY_ENTRIES]]:
        header = find_header(counts, dirty_entry["key"])
        entry_index = find_entry_index(counts, header, dirty_entry["class_index"])
        counts.entries[entry_index]["dirty_position"] = 0
    counts.usage[DIRTY_ENTRIES] = 0


@kernel
def revert_dirty_entries(counts: CountTable) -> None:
    """Set every entry back to its committed values."""
    for dirty_entry in counts.dirty_entries[: counts.usage[DIRTY_ENTRIES]]:
        header = find_header(counts, dirty_entry["key"])
        entry = counts.entries[find_entry_index(counts, header, dirty_entry["class_index"])]
        entry["dirty_position"] = 0
        stored_mistakes = to_signed(dirty_entry["stored_mistakes"])
        set_entry(counts, header, entry, dirty_entry["stored_count"], stored_mistakes)
    counts.usage[DIRTY_ENTRIES] = 0


@inline
def _is_live(entry: StructRow) -> bool:
    return bool(entry["count"] != 0 or entry["mistakes"] != 0 or entry["dirty_position"] != 0)


@inline
def _get_prefetch_header(headers: StructArray, hash_slot: int) -> StructRow:
    return headers[min(hash_slot + _PREFETCH_DISTANCE, len(headers) - 1)]


@inline
def _get_live_capacity(entries: StructArray, header: StructRow) -> int:
    """Return the number of the token's live entries, rounded up to a power of two, or 0."""
    live_count = 0
    for entry_index in get_block_range(header):
        live_count += _is_live(entries[entry_index])
    return get_block_capacity(live_count)


@kernel
def _measure_live_size(counts: CountTable) -> Int64Array:
    """Return the headers, entries and name bytes that a compacted copy needs."""
    header_count = 0
    entry_count = 0
    name_bytes = counts.known_usage[NAME_BYTES]
    for hash_slot, header in enumerate(counts.headers):
        prefetch(counts.entries, _get_prefetch_header(counts.headers, hash_slot)["block_start"])
        capacity = _get_live_capacity(counts.entries, header)
        header_count += capacity > 0
        entry_count += capacity
        if capacity and not header["nonzero_count"]:
            name_bytes += get_name_size(counts.names, header)
    return np.array([header_count, entry_count, name_bytes])


@kernel
def _copy_live_tokens(source: CountTable, target: CountTable) -> None:
    for hash_slot, header in enumerate(source.headers):
        prefetch_header = _get_prefetch_header(source.headers, hash_slot)
        prefetch(source.entries, prefetch_header["block_start"])
        prefetch(source.names, prefetch_header["name_offset"])
        capacity = _get_live_capacity(source.entries, header)
        if capacity:
            _copy_token(source, header, capacity, target)


@inline
def _copy_token(source: CountTable, header: StructRow, capacity: int, target: CountTable) -> None:
    """Copy the token's header, live entries and name. Its new block has `capacity` entries."""
    usage = target.usage
    hash_slot = find_hash_slot(target.headers, header["key"])
    target.headers[hash_slot] = header
    new_header = target.headers[hash_slot]
    new_header["block_start"] = usage[ENTRIES]
    new_header["block_size"] = 0
    new_header["name_offset"] = usage[NAME_BYTES]
    for entry_index in get_block_range(header):
        if _is_live(source.entries[entry_index]):
            new_index = new_header["block_start"] + new_header["block_size"]
            target.entries[new_index] = source.entries[entry_index]
            new_header["block_size"] += 1
    name_start = to_signed(header["name_offset"])
    name_end = name_start + get_name_size(source.names, header)
    usage[NAME_BYTES] = copy_range(
        source.names, name_start, name_end, target.names, usage[NAME_BYTES]
    )
    usage[HEADERS] += 1
    usage[ENTRIES] += capacity
