"""A cache of dense rows, for the tokens that occur with many classes.

A dense row has a token's entries by class index, so that one SIMD operation scores eight classes.
The cache is direct-mapped and write-through. Whether a token is scored from a row depends on its
counts alone, and a missing row is built on demand, so no result depends on what is cached.
"""

import numpy as np

from stream_nb.native import simd
from stream_nb.native.arrays import Array, StructArray, StructRow, UInt64Array
from stream_nb.native.hashing import get_hash_slot
from stream_nb.native.jit import inline, subroutine, to_signed

#: For each group of eight classes, a row has eight values of each of these planes: the count, the
#: recent count, and sign(mistakes) * log2(1 + |mistakes|). So its used part is contiguous.
COUNT_PLANE, RECENT_PLANE, MISTAKES_PLANE = range(3)
PLANE_COUNT = 3

#: A token is dense from this many nonzero entries, if it also has one for every third class.
_MIN_ENTRIES = 16
_MAX_CLASSES_PER_ENTRY = 3
MAX_CACHE_BYTES = 2**21
_MAX_ROW_COUNT = 2**11


def get_plane_size(class_capacity: int) -> int:
    """Return `class_capacity` rounded up to whole SIMD vectors, or 0 if no token can be dense."""
    if class_capacity < _MIN_ENTRIES:
        return 0
    return class_capacity + -class_capacity % simd.CONTIGUOUS_SIZE


def allocate_cache(class_capacity: int) -> tuple[UInt64Array, Array]:
    """Return an empty cache: each row's token key, and the values by row."""
    plane_size = get_plane_size(class_capacity)
    row_count = 0
    if plane_size:
        row_count = min(MAX_CACHE_BYTES // (4 * PLANE_COUNT * plane_size) + 1, _MAX_ROW_COUNT)
    values = np.zeros((row_count, PLANE_COUNT * plane_size), np.float32)
    return np.zeros(row_count, np.uint64), values


@inline
def get_min_dense_entries(class_count: int) -> int:
    """Return the `nonzero_count` from which a token is scored from its dense row."""
    return max(_MIN_ENTRIES, class_count // _MAX_CLASSES_PER_ENTRY)


@inline
def get_row_offset(
    keys: UInt64Array, values: Array, entries: StructArray, header: StructRow
) -> int:
    """Return the flat offset in `values` of a dense token's row, which is built on a miss."""
    row = to_signed(get_hash_slot(header["key"], len(keys)))
    if keys[np.uint64(row)] != header["key"]:
        keys[row] = header["key"]
        _build_row(values, row, entries, header)
    return row * to_signed(values.shape[1])


@inline
def get_vector_offset(plane: int, first_class: int) -> int:
    """Return the offset in a row of eight values. `first_class` is a multiple of eight."""
    return PLANE_COUNT * first_class + plane * simd.CONTIGUOUS_SIZE


@inline
def update_row(keys: UInt64Array, values: Array, header: StructRow, entry: StructRow) -> None:
    """Copy a changed `entry` to its token's row, if that is cached.

    A block shrinks only when the count table is compacted, which must empty the cache.
    """
    if header["block_size"] >= _MIN_ENTRIES:
        row = to_signed(get_hash_slot(header["key"], len(keys)))
        if keys[np.uint64(row)] == header["key"]:
            _write_entry(values, row, entry)


@subroutine
def _build_row(values: Array, row: int, entries: StructArray, header: StructRow) -> None:
    row_size = values.shape[1]
    for offset in range(row * row_size, (row + 1) * row_size, simd.CONTIGUOUS_SIZE):
        simd.store_contiguous(values, offset, simd.make_contiguous_zeros())
    for index in range(header["block_start"], header["block_start"] + header["block_size"]):
        _write_entry(values, row, entries[index])


@inline
def _write_entry(values: Array, row: int, entry: StructRow) -> None:
    lane = to_signed(entry["class_index"] % simd.CONTIGUOUS_SIZE)
    first_class = to_signed(entry["class_index"]) - lane
    mistakes = simd.from_scalars(entry["mistakes"], 0, 0, 0)
    logarithm = simd.log2(simd.multiply_by_sign(mistakes, mistakes) + 1)
    values[row, get_vector_offset(COUNT_PLANE, first_class) + lane] = entry["all"]
    values[row, get_vector_offset(RECENT_PLANE, first_class) + lane] = entry["recent"]
    values[row, get_vector_offset(MISTAKES_PLANE, first_class) + lane] = simd.get_element(
        simd.multiply_by_sign(logarithm, mistakes), 0
    )
