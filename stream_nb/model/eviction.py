"""Eviction of fields and tokens, which keeps the model within its limits."""

import numpy as np

from stream_nb.model.counts import (
    ALLOCATED_BYTES,
    CountTable,
    find_header,
    get_block_capacity,
    get_block_range,
    get_name_size,
    has_capacity,
    increment_entry,
)
from stream_nb.model.kernel import KernelInput
from stream_nb.model.state import ModelState
from stream_nb.native.arrays import Float64Array, Int64Array, UInt64Array
from stream_nb.native.jit import kernel, to_signed
from stream_nb.tokenizer.extraction import extract_tokens
from stream_nb.tokenizer.token_types import TOKEN_TYPE_COUNT

#: The count table may allocate this many bytes for each of `max_tokens`. That suffices for tokens
#: with two entries and a name of 25 bytes. A model with more classes or longer names keeps fewer.
MAX_BYTES_PER_TOKEN = 256
#: This fraction of a limit is evicted beyond the excess, so that the table is seldom scanned.
_HEADROOM = 0.05
#: Frequencies saturate here, so that they fit in 10 bits of a sort key.
_MAX_FREQUENCY = 1023


def evict_excess(state: ModelState, max_tokens: int, max_fields: int) -> tuple[int, int]:
    """Evict the least used fields, then the lowest-priority tokens, if a limit is exceeded.

    Return the number of evicted tokens and of evicted fields.
    """
    field_sizes = state.get_field_sizes()
    nonempty_fields = np.flatnonzero(field_sizes[1:]) + 1  # index 0 holds the field pairs
    max_bytes = MAX_BYTES_PER_TOKEN * max_tokens
    exceeds_bytes = state.counts.known_usage @ ALLOCATED_BYTES > max_bytes
    if not exceeds_bytes and field_sizes.sum() <= max_tokens and len(nonempty_fields) <= max_fields:
        return 0, 0

    hash_slots, field_indexes, frequencies, sequence_numbers = _list_known_tokens(state.counts)
    is_evicted = np.zeros(len(hash_slots), np.bool_)
    evicted_field_count = 0
    if len(nonempty_fields) > max_fields:
        field_totals = np.bincount(field_indexes, frequencies, len(field_sizes))[nonempty_fields]
        evicted_field_count = _get_eviction_count(len(nonempty_fields), max_fields)
        least_used = np.argsort(field_totals, kind="stable")[:evicted_field_count]
        is_evicted = np.isin(field_indexes, nonempty_fields[least_used])
    remaining_count = len(hash_slots) - int(is_evicted.sum())
    if remaining_count > (0 if exceeds_bytes else max_tokens):
        priorities = _compute_priorities(field_indexes, frequencies, sequence_numbers)
        priorities[is_evicted] = np.inf
        order = np.argsort(priorities)[:remaining_count]
        cumulative_bytes = np.cumsum(_measure_tokens(state.counts, hash_slots)[order])
        excess_bytes = _get_eviction_count(int(cumulative_bytes[-1]), max_bytes)
        eviction_count = max(
            _get_eviction_count(remaining_count, max_tokens),
            int(np.searchsorted(cumulative_bytes, excess_bytes)) + (excess_bytes > 0),
        )
        is_evicted[order[:eviction_count]] = True

    keys = state.counts.headers["key"][hash_slots[is_evicted]]
    _evict_tokens(state, keys)
    return len(keys), evicted_field_count


def evict_residue(state: ModelState, rows: KernelInput, row_indexes: Int64Array) -> int:
    """Evict the tokens of those rows that have only mistake balances, and return their number."""
    keys = np.unique(_list_uncounted_keys(state.counts, rows, row_indexes))
    if keys.size:
        _evict_tokens(state, keys)
    return len(keys)


def _evict_tokens(state: ModelState, keys: UInt64Array) -> None:
    state.mark_evicted()
    if not _zero_tokens(state.counts, keys):
        # Usually only the dirty entries are full, and copying the whole table can take a second.
        state.grow_dirty_entries()
        while not _zero_tokens(state.counts, keys):
            state.grow_counts()


def _get_eviction_count(size: int, limit: int) -> int:
    return size - limit + int(limit * _HEADROOM)


def _compute_priorities(
    field_indexes: Int64Array, frequencies: Int64Array, sequence_numbers: Int64Array
) -> Float64Array:
    """Return frequency^2 / rank for each token. The lowest priority is evicted first.

    The rank is within the token's field: by descending frequency, then newest first. So a small
    field keeps even its rare tokens, a field of unique ids loses its oldest, and a new word has
    time to recur.
    """
    frequencies = np.minimum(frequencies, _MAX_FREQUENCY)
    order = np.argsort(
        field_indexes << 42 | (_MAX_FREQUENCY - frequencies) << 32 | (2**32 - 1 - sequence_numbers)
    )
    field_sizes = np.bincount(field_indexes)
    field_starts = np.cumsum(field_sizes) - field_sizes
    ranks = np.empty(len(order))
    ranks[order] = np.arange(1, len(order) + 1) - np.repeat(field_starts, field_sizes)
    priorities: Float64Array = frequencies**2 / ranks
    return priorities


@kernel
def _list_known_tokens(counts: CountTable) -> tuple[Int64Array, Int64Array, Int64Array, Int64Array]:
    """Return each known token's hash slot, field index, frequency and sequence number.

    The frequency is the sum over the classes of max(count, mistakes), since pairs have no count.
    """
    token_count = counts.group_sizes.sum()
    hash_slots = np.zeros(token_count, np.int64)
    field_indexes = np.zeros(token_count, np.int64)
    frequencies = np.zeros(token_count, np.int64)
    sequence_numbers = np.zeros(token_count, np.int64)
    index = 0
    for hash_slot, header in enumerate(counts.headers):
        if header["nonzero_count"]:
            hash_slots[index] = hash_slot
            field_indexes[index] = header["group"] // TOKEN_TYPE_COUNT
            for entry_index in get_block_range(header):
                entry = counts.entries[entry_index]
                frequencies[index] += max(entry["count"], entry["mistakes"])
            sequence_numbers[index] = header["sequence_number"]
            index += 1
    return hash_slots, field_indexes, frequencies, sequence_numbers


@kernel
def _measure_tokens(counts: CountTable, hash_slots: Int64Array) -> Float64Array:
    """Return the bytes that a compacted count table allocates for each of the known tokens."""
    header_bytes, entry_bytes, name_bytes = ALLOCATED_BYTES
    sizes = np.empty(len(hash_slots))
    for index, hash_slot in enumerate(hash_slots):
        header = counts.headers[hash_slot]
        sizes[index] = (
            header_bytes
            + entry_bytes * get_block_capacity(header["nonzero_count"])
            + name_bytes * get_name_size(counts.names, header)
        )
    return sizes


@kernel
def _list_uncounted_keys(
    counts: CountTable, rows: KernelInput, row_indexes: Int64Array
) -> UInt64Array:
    keys = []
    for row in row_indexes:
        token_count = extract_tokens(rows.parsed, row, rows.token_buffer)
        for token in rows.token_buffer.tokens[:token_count]:
            header = find_header(counts, token["key"])
            if header["nonzero_count"] and not header["total_count"]:
                keys.append(token["key"])
    return np.array(keys, np.uint64)


@kernel
def _zero_tokens(counts: CountTable, keys: UInt64Array) -> bool:
    """Set all entries of `keys` to 0. Return False, with no change, if the table must grow."""
    entry_count = 0
    for key in keys:
        entry_count += find_header(counts, key)["block_size"]
    if not has_capacity(counts, 0, 0, 0, entry_count):
        return False
    for key in keys:
        header = find_header(counts, key)
        for entry_index in get_block_range(header):
            entry = counts.entries[entry_index]
            increment_entry(counts, header, entry, -entry["count"], -to_signed(entry["mistakes"]))
    return True
