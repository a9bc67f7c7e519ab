"""The 64-bit keys of records, and a hash table from a key to its newest record in one log.

The key of an id locates its newest event. When the id arrives again with other features, its
previous training example moves to a version key: the one for PREVIOUS_DIGEST under `--id-scope
entity`, and otherwise the one for its features. All keys of one id share their low 32 bits, which
are called the key family. The key functions are part of the stored format.
"""

import numpy as np

from stream_nb.native.arrays import Int64Array, StructArray, UInt64Array
from stream_nb.native.columns import Spans, StringColumn
from stream_nb.native.hashing import get_hash_slot
from stream_nb.native.intrinsics import prefetch
from stream_nb.native.jit import inline, kernel

#: A record's entry in the stored index. Its position is the sum of the preceding sizes.
INDEX_ENTRY = np.dtype([("key", "<u8"), ("size", "<u4")])

#: Stands for any features in the version key of an entity's previous training example.
PREVIOUS_DIGEST = np.uint64(0x5555_5555_5555_5555)

#: A size of 0 marks a hash slot that was never used.
_HASH_SLOT = np.dtype([("key", "u8"), ("position", "i8"), ("size", "u4")])
_MIN_CAPACITY = 1024
_MAX_LOAD_FACTOR = 0.7
_GROWTH_FACTOR = 2.5
_PREFETCH_DISTANCE = 16

_LOW_BITS = 2**32 - 1
_HIGH_BITS = 2**64 - 2**32
_TOP_BIT = 2**63
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def hash_ids(ids: StringColumn, seed: int) -> UInt64Array:
    """Return the key of each id.

    `seed` is the model's secret, so that a producer cannot choose ids that collide.
    """
    return _hash_ids(ids.spans, np.uint64(seed))


def get_version_key[Key: (int, UInt64Array)](key: Key, digest: Key) -> Key:
    """Return the key of the features with `digest` under the id with `key`."""
    return key ^ ((digest | _TOP_BIT) & _HIGH_BITS)  # type: ignore[return-value]


def get_key_family[Key: (int, UInt64Array)](key: Key) -> Key:
    """Return the bits that the key of an id shares with all of its version keys."""
    return key & _LOW_BITS  # type: ignore[return-value]


class RecordIndex:
    """An open-addressing hash table from a key to the position and size of its newest record."""

    def __init__(self) -> None:
        self._min_position = 0
        self._hash_slots = np.zeros(_MIN_CAPACITY, _HASH_SLOT)
        self._used_count = 0

    def add_entries(self, index_entries: StructArray, position: int) -> None:
        """Index consecutive records, the first of which starts at `position`."""
        if self._used_count + len(index_entries) > _MAX_LOAD_FACTOR * len(self._hash_slots):
            live_count = _count_live_slots(self._hash_slots, self._min_position)
            capacity = int(_GROWTH_FACTOR * (live_count + len(index_entries))) + _MIN_CAPACITY
            hash_slots = np.zeros(capacity, _HASH_SLOT)
            _rehash_slots(self._hash_slots, self._min_position, hash_slots)
            self._hash_slots = hash_slots
            self._used_count = live_count
        self._used_count += _insert_entries(self._hash_slots, index_entries, position)

    def evict_before(self, position: int) -> None:
        """Treat the records before `position` as absent. The next rehash frees their hash slots."""
        self._min_position = position

    def find_records(self, keys: UInt64Array) -> tuple[Int64Array, Int64Array]:
        """Return the position and the size for each of `keys`. An absent key has size 0."""
        return _find_records(self._hash_slots, self._min_position, keys)

    def list_keys(self) -> UInt64Array:
        """Return every indexed key, including some whose record was erased or evicted."""
        keys: UInt64Array = self._hash_slots["key"][self._hash_slots["size"] > 0]
        return keys

    def find_family_keys(self, keys: UInt64Array) -> UInt64Array:
        """Return every indexed key in the families of `keys`. This scans the whole table."""
        indexed_keys = self.list_keys()
        is_in_family = np.isin(get_key_family(indexed_keys), get_key_family(keys))
        family_keys: UInt64Array = indexed_keys[is_in_family]
        return family_keys


@kernel
def _hash_ids(ids: Spans, seed: np.uint64) -> UInt64Array:
    buffer, starts, ends = ids
    keys = np.empty(len(starts), np.uint64)
    for row in range(len(keys)):
        key = ~seed * _HASH_MULTIPLIER
        for offset in range(starts[row], ends[row]):
            key = (key ^ np.uint64(buffer[np.uint64(offset)])) * _HASH_MULTIPLIER
            key ^= key >> np.uint64(29)
        key = (key ^ seed) * _HASH_MULTIPLIER
        keys[row] = key ^ (key >> np.uint64(32))
    return keys


@inline
def _find_hash_slot(hash_slots: StructArray, key: np.uint64) -> int:
    """Return the index of the hash slot that holds `key`, or of the free one that would."""
    index = get_hash_slot(key, len(hash_slots))
    while hash_slots[index]["size"] != 0 and hash_slots[index]["key"] != key:
        index = index + 1 if index + 1 < len(hash_slots) else 0
    return index


@kernel
def _insert_entries(hash_slots: StructArray, index_entries: StructArray, position: int) -> int:
    """Insert or overwrite each of `index_entries`, and return the number of new keys."""
    new_key_count = 0
    for row, entry in enumerate(index_entries):
        prefetch_key = index_entries[min(row + _PREFETCH_DISTANCE, len(index_entries) - 1)]["key"]
        prefetch(hash_slots, get_hash_slot(prefetch_key, len(hash_slots)))
        hash_slot = hash_slots[_find_hash_slot(hash_slots, entry["key"])]
        new_key_count += hash_slot["size"] == 0
        hash_slot["key"] = entry["key"]
        hash_slot["position"] = position
        hash_slot["size"] = entry["size"]
        position += entry["size"]
    return new_key_count


@kernel
def _find_records(
    hash_slots: StructArray, min_position: int, keys: UInt64Array
) -> tuple[Int64Array, Int64Array]:
    positions = np.zeros(len(keys), np.int64)
    sizes = np.zeros(len(keys), np.int64)
    for row, key in enumerate(keys):
        prefetch_key = keys[min(row + _PREFETCH_DISTANCE, len(keys) - 1)]
        prefetch(hash_slots, get_hash_slot(prefetch_key, len(hash_slots)))
        hash_slot = hash_slots[_find_hash_slot(hash_slots, key)]
        if hash_slot["position"] >= min_position:
            positions[row] = hash_slot["position"]
            sizes[row] = hash_slot["size"]
    return positions, sizes


@kernel
def _count_live_slots(hash_slots: StructArray, min_position: int) -> int:
    live_count = 0
    for hash_slot in hash_slots:
        live_count += hash_slot["size"] != 0 and hash_slot["position"] >= min_position
    return live_count


@kernel
def _rehash_slots(source: StructArray, min_position: int, target: StructArray) -> None:
    for hash_slot in source:
        if hash_slot["size"] != 0 and hash_slot["position"] >= min_position:
            target[_find_hash_slot(target, hash_slot["key"])] = hash_slot
