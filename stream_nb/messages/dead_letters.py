"""The wire format of dead letters: reason codes, added headers and the replay header.

A replayed dead letter carries its original partition, offset and timestamp, and is processed as if
it were still there. A message without an id therefore keeps its generated id, and a replayed label
does not replace a newer one.
"""

import re
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # the command line imports this module, and must start without NumPy
    from stream_nb.messages.batch import Headers

REASON_CODES = (
    "too-large",
    "too-deep",
    "too-many-tokens",
    "too-many-items",
    "too-many-classes",
    "not-json",
    "not-utf8",
    "not-an-object",
    "no-features",
    "bad-features",
    "bad-number",
    "bad-vector",
    "no-id",
    "bad-id",
    "id-too-long",
    "no-label",
    "bad-label",
    "label-too-long",
    "unknown-class",
    "unmatched-label",
    "bad-retract",
    "bad-repair",
    "no-array",
    "framed",
    "not-avro",
    "not-protobuf",
    "avro",
    "protobuf",
    "unknown-schema",
    "bad-schema",
)

_ORIGIN_FIELDS = ("topic", "partition", "offset", "timestamp")
#: Maps each header that is added to a dead letter to its short name. A replay removes only these.
DEAD_LETTER_HEADERS = {
    f"stream-nb.{name}": name
    for name in ("reason", "detail", "model", *_ORIGIN_FIELDS, "truncated")
}

REPLAY_HEADER = "stream-nb.replay-of"
_REPLAY_ORIGIN_PATTERN = re.compile(rb"(.+):(\d{1,18})@(\d{1,18})")


def add_replay_header(headers: Headers, partition: str, offset: int, timestamp: int) -> Headers:
    """Return a copy of `headers` that ends with the only replay header."""
    other_headers = [pair for pair in headers if pair[0] != REPLAY_HEADER]
    return [*other_headers, (REPLAY_HEADER, f"{partition}:{offset}@{timestamp}".encode())]


def parse_replay_origin(header_value: bytes) -> tuple[bytes, int, int] | None:
    """Return the original partition, offset and timestamp that a replay header holds.

    >>> [(_, header_value)] = add_replay_header([], "events:0", 41, 1000)
    >>> parse_replay_origin(header_value), parse_replay_origin(b"?")
    ((b'events:0', 41, 1000), None)
    """
    match = _REPLAY_ORIGIN_PATTERN.fullmatch(header_value)
    return (match[1], int(match[2]), int(match[3])) if match else None
