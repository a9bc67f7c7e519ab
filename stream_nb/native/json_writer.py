"""Subroutines that write JSON, and lines of text, into a byte array.

Each writer starts at `offset` and returns the offset after the last byte that it wrote. None
checks bounds: the caller allocates enough.
"""

import numpy as np

from stream_nb.native.arrays import Array
from stream_nb.native.columns import Spans
from stream_nb.native.intrinsics import copy_bytes
from stream_nb.native.jit import inline, to_signed

TAB, NEWLINE = b"\t\n"

_QUOTE, _BACKSLASH, _SPACE = b'"\\ '
_HEX_DIGITS = np.frombuffer(b"0123456789abcdef", np.uint8)
_ESCAPE_PREFIX = tuple(b"\\u00")


@inline
def write_item(column: Spans, row: int, output: Array, offset: int) -> int:
    """Copy item `row` of `column` unchanged, for an item that is already JSON."""
    buffer, starts, ends = column
    copy_bytes(buffer, starts[row], output, offset, ends[row] - starts[row])
    return offset + to_signed(ends[row] - starts[row])


@inline
def write_string(column: Spans, row: int, output: Array, offset: int) -> int:
    """Write item `row` of `column` as a JSON string. `get_max_strings_size` bounds the size."""
    buffer, starts, ends = column
    output[offset] = _QUOTE
    offset += 1
    for byte in buffer[starts[row] : ends[row]]:
        if byte < _SPACE:
            output[offset], output[offset + 1], output[offset + 2], output[offset + 3] = (
                _ESCAPE_PREFIX
            )
            output[offset + 4] = _HEX_DIGITS[byte >> 4]
            byte = _HEX_DIGITS[byte & 15]
            offset += 5
        elif byte == _QUOTE or byte == _BACKSLASH:  # noqa: SIM109
            output[offset] = _BACKSLASH
            offset += 1
        output[np.uint64(offset)] = byte
        offset += 1
    output[offset] = _QUOTE
    return offset + 1


@inline
def get_max_strings_size(column: Spans) -> int:
    """Return an upper bound on the bytes that `write_string` writes for all items of `column`.

    The bound assumes a 6-byte escape for every byte, since memory pages that are never written
    cost nothing.
    """
    return 6 * get_items_size(column) + 2 * len(column[1])


@inline
def get_items_size(column: Spans) -> int:
    """Return the total size of the items of `column`, in bytes."""
    _, starts, ends = column
    size = 0
    for row in range(len(starts)):
        size += ends[row] - starts[row]
    return size


@inline
def copy_range(source: Array, start: int, end: int, target: Array, offset: int) -> int:
    """Copy `source[start:end]` to `target[offset:]`, one element at a time."""
    for index in range(end - to_signed(start)):
        target[offset + index] = source[start + index]
    return offset + (end - to_signed(start))


@inline
def find_line_end(buffer: Array, offset: int) -> int:
    """Return the offset of the first newline at or after `offset`. There must be one."""
    while buffer[offset] != NEWLINE:
        offset += 1
    return offset
