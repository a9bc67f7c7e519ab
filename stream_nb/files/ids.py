"""Deterministic ids for a file's rows that have none, so that resending it is idempotent."""

import zlib
from hashlib import blake2b

import msgspec
import numpy as np

from stream_nb.learner.batch import DecodedBatch
from stream_nb.native.arrays import ByteArray, Int64Array
from stream_nb.native.columns import StringColumn
from stream_nb.native.intrinsics import copy_bytes
from stream_nb.native.jit import kernel
from stream_nb.native.numbers import write_integer

# A file is identified by its leading rows, up to this many distinct ones. If this number changes, a
# file that was already sent gets new ids and is learned again.
_DIGEST_ROW_COUNT = 20
_HEX_DIGITS = np.frombuffer(b"0123456789abcdef", np.uint8)
_HYPHEN = ord("-")
#: An int64, a hyphen and a CRC-32 in hexadecimal.
_MAX_SUFFIX_SIZE = 19 + 1 + 8


def fill_missing_ids(
    decoded: DecodedBatch, file_digest: str, first_row_number: int
) -> StringColumn:
    """Return `decoded.ids` with a generated id for each empty one.

    The id consists of `file_digest`, the row number (so that equal rows are each learned) and a
    checksum of the features.
    """
    row_count = len(decoded)
    checksums = np.fromiter(map(zlib.crc32, decoded.features), np.int64, row_count)
    prefix = np.frombuffer(f"{file_digest}-".encode(), np.uint8)
    output = np.empty(row_count * (len(prefix) + _MAX_SUFFIX_SIZE), np.uint8)
    bounds = np.zeros(row_count + 1, np.int64)
    _write_ids(prefix, first_row_number, checksums, output, bounds)
    ids = StringColumn(output[: bounds[-1]].tobytes(), bounds[:-1], bounds[1:])
    has_id = decoded.ids.sizes > 0
    if not has_id.any():
        return ids
    indexes = np.arange(row_count) + row_count * has_id
    return StringColumn.concatenate([ids, decoded.ids]).take(indexes)


@kernel
def _write_ids(
    prefix: ByteArray,
    first_number: int,
    checksums: Int64Array,
    output: ByteArray,
    bounds: Int64Array,
) -> None:
    for row in range(len(checksums)):
        copy_bytes(prefix, 0, output, bounds[row], len(prefix))
        offset = write_integer(first_number + row, output, bounds[row] + len(prefix))
        output[offset] = _HYPHEN
        for digit in range(8):
            output[offset + 8 - digit] = _HEX_DIGITS[checksums[row] >> 4 * digit & 15]
        bounds[row + 1] = offset + 9


def compute_file_digest(first_batch: DecodedBatch) -> str:
    """Return a digest that identifies a file, and is stable when it grows or is relabeled.

    A file with fewer than `_DIGEST_ROW_COUNT` distinct rows of features in `first_batch` is
    identified by that whole batch, including its labels.
    """
    hashed_items: list[bytes] = []
    distinct_features: set[bytes] = set()
    for features in map(bytes, first_batch.features):
        hashed_items.append(features)
        distinct_features.add(features)
        if len(distinct_features) == _DIGEST_ROW_COUNT:
            break
    else:
        hashed_items.append(msgspec.json.encode(first_batch.labels))
    return blake2b(b"\n".join(hashed_items), digest_size=8).hexdigest()
