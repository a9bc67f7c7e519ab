"""Numbers the distinct items of a column, so that Python runs once for each and not per row.

Items are compared by a 64-bit hash. Its seed is random, so input cannot be chosen to collide.
"""

import secrets

import numpy as np

from stream_nb.native.arrays import Array, ByteArray, Int32Array, Int64Array, UInt64Array
from stream_nb.native.columns import PackedColumn, Spans
from stream_nb.native.hashing import combine_hash, get_hash_slot
from stream_nb.native.intrinsics import load_uint64
from stream_nb.native.jit import inline, kernel, to_signed

#: Pass it to kernels as an argument: a global would be compiled into the cached code.
HASH_SEED = np.uint64(secrets.randbits(64))

_ALL_BITS = np.uint64(2**64 - 1)


def hash_items(column: PackedColumn) -> UInt64Array:
    """Return the hash of each item. Null and empty items have different hashes."""
    hashes = np.empty(len(column), np.uint64)
    _hash_items(column.spans, HASH_SEED, hashes)
    return hashes


def intern_items(column: PackedColumn) -> tuple[Int64Array, Int64Array]:
    """Return each item's index among the distinct items, and the first row of each of those."""
    codes = np.empty(len(column), np.int64)
    first_rows = np.empty(len(column), np.int64)
    table = allocate_hash_table(len(column))
    return codes, first_rows[: _intern_hashes(hash_items(column), table, codes, first_rows)]


def allocate_hash_table(max_count: int) -> Int32Array:
    """Return an empty table for `intern_hash`. The pages that it never uses cost nothing."""
    return np.zeros(2 * max_count + 1, np.int32)


@inline
def hash_span(text: ByteArray, start: int, end: int, seed: np.uint64) -> np.uint64:
    """Return the hash of `text[start:end]`. Unlike `hash_bytes`, this needs no padding."""
    key = combine_hash(seed, np.uint64(end - start))
    while start < end:
        size = min(end - start, 8)
        if start + 8 <= len(text):
            word = load_uint64(text, start) & (_ALL_BITS >> np.uint64(64 - 8 * size))
        else:
            word = np.uint64(0)
            while size:
                size -= 1
                word = word << np.uint64(8) | np.uint64(text[start + size])
        key = combine_hash(key, word)
        start += 8
    return key


@inline
def intern_hash(key: np.uint64, table: Int32Array, keys: Array, count: int) -> int:
    """Return the index of `key` in `keys[:count]`. A new key is stored at, and returns, `count`.

    `table` uses linear probing, and holds each key's index plus 1.
    """
    hash_slot = get_hash_slot(key, len(table))
    while table[hash_slot]:
        index = to_signed(table[hash_slot]) - 1
        if keys[index] == key:
            return index
        hash_slot = hash_slot + 1 if hash_slot + 1 < len(table) else 0
    table[hash_slot] = count + 1
    keys[count] = key
    return count


@kernel
def _hash_items(column: Spans, seed: np.uint64, hashes: UInt64Array) -> None:
    text, starts, ends = column
    for row in range(len(starts)):
        hashes[row] = hash_span(text, starts[row], ends[row], seed)


@kernel
def _intern_hashes(
    hashes: UInt64Array, table: Int32Array, codes: Int64Array, first_rows: Int64Array
) -> int:
    """Fill `codes` and `first_rows`, and return the distinct count. `hashes` is overwritten."""
    count = 0
    for row in range(len(hashes)):
        codes[row] = intern_hash(hashes[row], table, hashes, count)
        if codes[row] == count:
            first_rows[count] = row
            count += 1
    return count
