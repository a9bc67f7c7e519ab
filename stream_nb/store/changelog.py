"""The changelog: one entry per commit, chained by random commit ids.

Sequence numbers would repeat after Redis reverts to an older state. Random ids do not, so a replica
that can follow the chain from its own commit id to the latest one is known to equal Redis.
"""

import secrets
from typing import NamedTuple, Self

import msgspec
from msgspec import Struct, field

from stream_nb.errors import RetriableError
from stream_nb.model.deltas import ModelDelta
from stream_nb.records.segments import RecordLogDelta

#: A cursor is a named position in Kafka, other than the group's, that is committed with the model.
#: With this prefix and a partition name, it is the next prediction for `--confirm-after`.
CONFIRMATION_CURSOR_PREFIX = "confirmed:"
_CURSOR_FIELD_PREFIX = "cursor:"


class ChangelogPosition(NamedTuple):
    """The position in the changelog just after one commit."""

    commit_id: str
    #: The total size of the entries up to this one. It is also the entry's id in the Redis stream,
    #: so that the stream can be trimmed by size.
    byte_offset: int


class PartitionOffset(NamedTuple):
    """The offset at which a model resumes reading a Kafka partition."""

    next_offset: int
    #: Empty if the broker does not report topic ids.
    topic_id: str = ""

    def __str__(self) -> str:
        return f"{self.next_offset} {self.topic_id}".rstrip()

    @classmethod
    def parse(cls, text: str) -> Self:
        """Parse a value of the `offsets` hash. This is the inverse of `str()`."""
        next_offset, _, topic_id = text.partition(" ")
        return cls(int(next_offset), topic_id)


class UnlearningBurst(Struct, frozen=True):
    """Recent unlearning by all workers. replication/weight_history.py has the rules."""

    #: How far unlearning is ahead of learning. The burst ends when this falls to 0.
    level: int = 0
    unlearned_count: int = 0
    #: Of the oldest unlearned example.
    first_sequence_number: int = 0
    #: Serial numbers. A refit of the weights is due while they differ.
    requested_refit: int = 0
    completed_refit: int = 0


class ChangelogEntry(Struct):
    """Everything that a replica needs to apply one commit. The encoded field names are stored."""

    commit_id: str = field(name="stamp")
    previous_commit_id: str = field(name="previous")
    model_delta: ModelDelta = field(name="changes")
    record_log_delta: RecordLogDelta = field(name="tapes")
    #: By `topic:partition`.
    offsets: dict[str, PartitionOffset]
    #: For the recent window: the first sequence number of the commit's training examples, and the
    #: record keys of the examples that it unlearned.
    first_sequence_number: int = field(name="first_serial")
    unlearned_keys: list[int] = field(name="unlearned")
    #: The cursors that changed.
    cursors: dict[str, int] = {}
    burst: UnlearningBurst | None = None


class ChangelogPage(NamedTuple):
    """The result of one atomic read of the changelog."""

    entries: list[ChangelogEntry]
    #: The position after `entries`, which is that of the latest commit.
    position: ChangelogPosition
    #: Whether the commit lock was requested and acquired.
    has_lock: bool
    #: The cursor of the scanned table's next page; 0 after the last page.
    cursor: int
    #: One page of the scanned table, in the format of `TableDelta.entries`.
    count_entries: bytes


class ChangelogGapError(RetriableError):
    """The changelog cannot bring a replica up to date, so the model must be reloaded."""


_decoder = msgspec.msgpack.Decoder(ChangelogEntry)
_encoder = msgspec.msgpack.Encoder()


def generate_id() -> str:
    """Return a random 96-bit id, for a commit, a model instance or a lock owner."""
    return secrets.token_hex(12)


def format_cursors(cursors: dict[str, int]) -> dict[str, str]:
    """Return the fields of the `meta` hash that store `cursors`."""
    return {_CURSOR_FIELD_PREFIX + name: str(value) for name, value in cursors.items()}


def parse_cursors(meta: dict[str, str]) -> dict[str, int]:
    return {
        name.removeprefix(_CURSOR_FIELD_PREFIX): int(value)
        for name, value in meta.items()
        if name.startswith(_CURSOR_FIELD_PREFIX)
    }


def encode_entry(entry: ChangelogEntry) -> bytes:
    """Return the stored form of `entry`, which is MessagePack."""
    return _encoder.encode(entry)


def decode_entries(
    position: ChangelogPosition, encoded_entries: list[bytes], latest_commit_id: str
) -> tuple[list[ChangelogEntry], ChangelogPosition]:
    """Return the decoded entries and the position after them.

    Raises `ChangelogGapError` unless they form an unbroken chain from `position` to
    `latest_commit_id`.
    """
    entries = [_decoder.decode(encoded_entry) for encoded_entry in encoded_entries]
    expected_ids = [position.commit_id, *(entry.commit_id for entry in entries)]
    actual_ids = [*(entry.previous_commit_id for entry in entries), latest_commit_id]
    if actual_ids != expected_ids:
        raise ChangelogGapError(
            f"The changelog does not continue from this replica's commit {position.commit_id}: "
            "Redis reverted to an older state, `forget` or an edit cleared the changelog, "
            "or the replica fell too far behind."
        )
    byte_offset = position.byte_offset + sum(map(len, encoded_entries))
    return entries, ChangelogPosition(latest_commit_id, byte_offset)
