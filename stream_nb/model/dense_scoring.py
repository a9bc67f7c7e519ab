"""The adaptive scorer's evidence and gradient for a dense row, eight classes at a time.

`planes` is the scorer's [plane, class] scratch array. It holds the values of the [class, component]
arrays `count_scales`, `sums` and `errors` with each component contiguous. `class_count` is the
number of registered classes.
"""

import numpy as np

from stream_nb.model.dense_rows import (
    COUNT_PLANE,
    MISTAKES_PLANE,
    RECENT_PLANE,
    get_plane_size,
    get_vector_offset,
)
from stream_nb.model.weights import ALL, MISTAKES, RECENT, SHARE
from stream_nb.native import simd
from stream_nb.native.arrays import Array
from stream_nb.native.jit import inline, subroutine, to_signed
from stream_nb.native.simd import Vector

# The components `all` and `share` have one sum and one error, because class mixing treats them
# alike. So do the errors of `recent` and `mistakes`.
_ALL_SCALES, _RECENT_SCALES, _LONG_TERM_SUMS, _RECENT_SUMS, _MISTAKES_SUMS = range(5)
_LONG_TERM_ERRORS, _SHORT_TERM_ERRORS, _PLANE_COUNT = range(5, 8)


def allocate_planes(class_capacity: int) -> Array:
    return np.zeros((_PLANE_COUNT, get_plane_size(class_capacity)), np.float32)


@inline
def copy_count_scales(planes: Array, count_scales: Array, class_indexes: Array) -> None:
    if planes.shape[1]:
        for class_index in class_indexes:
            planes[_ALL_SCALES, class_index] = count_scales[class_index, ALL]
            planes[_RECENT_SCALES, class_index] = count_scales[class_index, RECENT]


@inline
def copy_errors(planes: Array, errors: Array, class_count: int) -> None:
    if planes.shape[1]:
        for class_index in range(np.uint64(class_count)):
            planes[_LONG_TERM_ERRORS, class_index] = errors[class_index, ALL]
            planes[_SHORT_TERM_ERRORS, class_index] = errors[class_index, MISTAKES]


@inline
def _load(planes: Array, plane: int, class_index: int) -> Vector:
    return simd.load_contiguous(planes, plane * planes.shape[1] + class_index)


@inline
def _load_from_row(rows: Array, row_offset: int, plane: int, class_index: int) -> Vector:
    return simd.load_contiguous(rows, row_offset + get_vector_offset(plane, class_index))


@inline
def _store(planes: Array, plane: int, class_index: int, vector: Vector) -> None:
    simd.store_contiguous(planes, plane * planes.shape[1] + class_index, vector)


@inline
def _compute_entry_factors(
    planes: Array, rows: Array, row_offset: int, class_index: int, all_scale: np.float32
) -> tuple[Vector, Vector, Vector, Vector]:
    """Return each component's factor of the evidence that depends on the class."""
    counts = _load_from_row(rows, row_offset, COUNT_PLANE, class_index)
    recent_counts = _load_from_row(rows, row_offset, RECENT_PLANE, class_index)
    return (
        simd.log2(counts * all_scale * _load(planes, _ALL_SCALES, class_index) + 1),
        counts,
        simd.log2(recent_counts * _load(planes, _RECENT_SCALES, class_index) + 1),
        _load_from_row(rows, row_offset, MISTAKES_PLANE, class_index),
    )


@subroutine
def add_evidence(
    planes: Array,
    rows: Array,
    row_offset: int,
    class_count: int,
    all_scale: np.float32,
    weights: Vector,
) -> None:
    """Add weight * entry factor to the sums in `planes`, for each component.

    It is not inlined, so that its constants stay in registers.
    """
    all_weight = simd.get_element(weights, ALL)
    share_weight = simd.get_element(weights, SHARE)
    recent_weight = simd.get_element(weights, RECENT)
    mistakes_weight = simd.get_element(weights, MISTAKES)
    for index in range(0, class_count, simd.CONTIGUOUS_SIZE):
        factors = _compute_entry_factors(planes, rows, row_offset, index, all_scale)
        long_term = factors[SHARE] * share_weight + _load(planes, _LONG_TERM_SUMS, index)
        recent = factors[RECENT] * recent_weight + _load(planes, _RECENT_SUMS, index)
        mistakes = factors[MISTAKES] * mistakes_weight + _load(planes, _MISTAKES_SUMS, index)
        _store(planes, _LONG_TERM_SUMS, index, factors[ALL] * all_weight + long_term)
        _store(planes, _RECENT_SUMS, index, recent)
        _store(planes, _MISTAKES_SUMS, index, mistakes)


@inline
def flush_sums(planes: Array, sums: Array, class_count: int) -> None:
    """Add the sums in `planes` to `sums`, and zero them."""
    for class_index in range(np.uint64(class_count)):
        dense_sums = simd.from_scalars(
            planes[_LONG_TERM_SUMS, class_index],
            0,
            planes[_RECENT_SUMS, class_index],
            planes[_MISTAKES_SUMS, class_index],
        )
        row = to_signed(class_index)
        simd.store(sums, row, simd.load(sums, row) + dense_sums)
    for index in range(0, class_count, simd.CONTIGUOUS_SIZE):
        _store(planes, _LONG_TERM_SUMS, index, simd.make_contiguous_zeros())
        _store(planes, _RECENT_SUMS, index, simd.make_contiguous_zeros())
        _store(planes, _MISTAKES_SUMS, index, simd.make_contiguous_zeros())


@subroutine
def compute_gradient(
    planes: Array, rows: Array, row_offset: int, class_count: int, all_scale: np.float32
) -> Vector:
    """Return the sum over classes of error * entry factor, for each component."""
    all_total = simd.make_contiguous_zeros()
    share_total = simd.make_contiguous_zeros()
    recent_total = simd.make_contiguous_zeros()
    mistakes_total = simd.make_contiguous_zeros()
    for index in range(0, class_count, simd.CONTIGUOUS_SIZE):
        factors = _compute_entry_factors(planes, rows, row_offset, index, all_scale)
        long_term_errors = _load(planes, _LONG_TERM_ERRORS, index)
        short_term_errors = _load(planes, _SHORT_TERM_ERRORS, index)
        all_total = factors[ALL] * long_term_errors + all_total
        share_total = factors[SHARE] * long_term_errors + share_total
        recent_total = factors[RECENT] * short_term_errors + recent_total
        mistakes_total = factors[MISTAKES] * short_term_errors + mistakes_total
    return simd.from_scalars(
        simd.sum_elements(simd.sum_blocks(all_total)),
        simd.sum_elements(simd.sum_blocks(share_total)),
        simd.sum_elements(simd.sum_blocks(recent_total)),
        simd.sum_elements(simd.sum_blocks(mistakes_total)),
    )
