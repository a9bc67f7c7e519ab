"""The header that marks a message as a row of a file, and names the run of `send` that sent it."""

import secrets

import numpy as np

from stream_nb.messages.batch import HeadersColumn
from stream_nb.messages.headers import find_header
from stream_nb.native.arrays import Int64Array
from stream_nb.native.columns import StringColumn
from stream_nb.records.index import hash_ids

#: Kafka preserves order only within a partition, and a model's predictions depend on the order of
#: all its input. One partition is enough, because one worker consumes faster than `send` produces.
SEND_PARTITION = 0

_HEADER_NAME = "stream-nb.send"
_SEND_ID_BITS = 32


def create_send_header() -> tuple[str, bytes]:
    return _HEADER_NAME, secrets.token_hex(4).encode()


def read_send_ids(headers: HeadersColumn) -> Int64Array | None:
    """Return a positive hash of each message's header, or 0 without one. None if none has it."""
    if not headers.has_headers:
        return None
    values = find_header(headers, _HEADER_NAME)
    is_sent = values.sizes > 0
    if not is_sent.any():
        return None
    hashes = hash_ids(StringColumn(values.buffer, values.starts, values.ends), 0)
    return np.where(is_sent, (hashes >> np.uint64(64 - _SEND_ID_BITS)).astype(np.int64) + 1, 0)
