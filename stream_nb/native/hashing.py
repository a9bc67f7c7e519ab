"""64-bit hashing. Feature digests are built from these hashes, so they are stored format."""

import numpy as np

from stream_nb.native.arrays import Array
from stream_nb.native.intrinsics import load_uint64
from stream_nb.native.jit import inline, to_signed

# Both multipliers are odd, so multiplying by them loses no bits.
_SEED_MULTIPLIER = np.uint64(0xD6E8FEB86659FD93)
_MIX_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_HALF_WIDTH = np.uint64(32)
_ALL_BITS = np.uint64(2**64 - 1)


@inline
def get_hash_slot(key: np.uint64, capacity: int) -> int:
    """Return the first slot to probe for `key` in a hash table with `capacity` slots.

    The slot is monotonic in `key`.
    """
    return to_signed(((key >> _HALF_WIDTH) * np.uint64(capacity)) >> _HALF_WIDTH)


@inline
def combine_hash(key: np.uint64, value: np.uint64) -> np.uint64:
    """Return the hash of the sequence that `key` hashes, followed by `value`."""
    mixed = key * _SEED_MULTIPLIER + value
    mixed = (mixed ^ (mixed >> _HALF_WIDTH)) * _MIX_MULTIPLIER
    return mixed ^ (mixed >> _HALF_WIDTH)


@inline
def hash_bytes(buffer: Array, start: int, end: int) -> np.uint64:
    """Return the hash of `buffer[start:end]`. `buffer` must end with `PADDING`."""
    key = np.uint64(end - start)
    offset = to_signed(start)
    while offset + 8 < end:
        key = combine_hash(key, load_uint64(buffer, offset))
        offset += 8
    tail_mask = _ALL_BITS >> np.uint64(8 * (offset + 8 - end)) if offset < end else np.uint64(0)
    return combine_hash(key, load_uint64(buffer, offset) & tail_mask)
