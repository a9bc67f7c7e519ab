"""Kernels over the packed headers of a batch."""

import numpy as np

from stream_nb.messages.batch import HEADER_PREFIX, HeadersColumn
from stream_nb.native.arrays import BoolArray, ByteArray, Int64Array
from stream_nb.native.columns import NullableBytesColumn, Spans, StringColumn
from stream_nb.native.intrinsics import copy_bytes, load_uint64
from stream_nb.native.jit import inline, kernel, to_signed

HEADER_PREFIX_SIZE = HEADER_PREFIX.size

#: Holds the prediction with which `serve` has answered the message's event.
SERVED_HEADER = "stream-nb.served"

#: They describe an input, so a reader would misinterpret a prediction that had them.
#: The comparison ignores letter case.
_ENCODING_HEADERS = StringColumn.from_items(
    [
        "__value_schema_id",
        "__typeid__",
        "content-type",
        "stream-nb.shape",
        "stream-nb.send",
        SERVED_HEADER,
    ]
)
_UPPERCASE_A, _UPPERCASE_Z = b"AZ"


def find_header(headers: HeadersColumn, name: str) -> NullableBytesColumn:
    """Return each message's value of the header `name`, or None where it is absent.

    If a message repeats the header, the last value applies, as in Kafka's own client.
    """
    starts, ends = _find_values(headers.spans, StringColumn.from_items([name]).spans)
    return NullableBytesColumn(headers.buffer, starts, ends)


def prepare_output_headers(headers: HeadersColumn) -> HeadersColumn:
    """Return `headers` without those that describe the input's encoding, and with UTF-8 names."""
    if not headers.has_headers:
        return headers
    # A split message's rows share their headers, which are copied once.
    _, first_rows, row_indexes = np.unique(
        np.where(headers.sizes > 0, headers.starts, -1), return_index=True, return_inverse=True
    )
    buffer, bounds, has_non_ascii_name = _remove_headers(
        headers.take(first_rows).spans, _ENCODING_HEADERS.spans
    )
    filtered = HeadersColumn(buffer.tobytes(), bounds[:-1], bounds[1:])
    if has_non_ascii_name.any():  # decoding escapes invalid names, which crash other clients
        filtered = HeadersColumn.from_items(list(filtered))
    return filtered.take(row_indexes)


@inline
def read_header(buffer: ByteArray, offset: int) -> tuple[int, int, int, int]:
    """Return where a header's name and value start, the value's size, and where the header ends."""
    sizes = to_signed(load_uint64(buffer, offset))
    name_start = offset + HEADER_PREFIX_SIZE
    value_start = name_start + (sizes & 0xFFFFFFFF)
    value_size = sizes >> 32
    return name_start, value_start, value_size, value_start + max(value_size, 0)


@inline
def _is_among_names(
    buffer: ByteArray, start: int, end: int, names: Spans, should_lowercase: bool
) -> bool:
    name_buffer, name_starts, name_ends = names
    for index in range(len(name_starts)):
        if name_ends[index] - name_starts[index] == end - start:
            is_equal = True
            for offset in range(end - start):
                byte = to_signed(buffer[start + offset])
                if should_lowercase and _UPPERCASE_A <= byte <= _UPPERCASE_Z:
                    byte += 32
                is_equal &= byte == name_buffer[name_starts[index] + offset]
            if is_equal:
                return True
    return False


@kernel
def _find_values(headers: Spans, names: Spans) -> tuple[Int64Array, Int64Array]:
    buffer, starts, ends = headers
    value_starts = np.ones(len(starts), np.int64)
    value_ends = np.zeros(len(starts), np.int64)
    for row in range(len(starts)):
        offset = starts[row]
        while offset < ends[row]:
            name_start, value_start, value_size, offset = read_header(buffer, offset)
            if _is_among_names(buffer, name_start, value_start, names, False):
                value_starts[row] = value_start
                value_ends[row] = value_start + value_size
    return value_starts, value_ends


@kernel
def _remove_headers(headers: Spans, names: Spans) -> tuple[ByteArray, Int64Array, BoolArray]:
    """Return the other headers, each row's bounds, and which rows have a name outside ASCII."""
    buffer, starts, ends = headers
    max_size = 0
    for row in range(len(starts)):
        max_size += ends[row] - starts[row]
    output = np.empty(max_size, np.uint8)
    bounds = np.zeros(len(starts) + 1, np.int64)
    has_non_ascii_name = np.zeros(len(starts), np.bool_)
    size = 0
    for row in range(len(starts)):
        offset = starts[row]
        while offset < ends[row]:
            name_start, value_start, _, header_end = read_header(buffer, offset)
            if not _is_among_names(buffer, name_start, value_start, names, True):
                copy_bytes(buffer, offset, output, size, header_end - offset)
                size += header_end - offset
                for name_offset in range(name_start, value_start):
                    has_non_ascii_name[row] |= buffer[name_offset] >= 0x80
            offset = header_end
        bounds[row + 1] = size
    return output[:size], bounds, has_non_ascii_name
