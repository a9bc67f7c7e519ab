"""The learner's input, as columns. Importing this module does not load numba."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from itertools import chain
from typing import TYPE_CHECKING, NamedTuple, Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from stream_nb.errors import InvalidMessageError
from stream_nb.native.arrays import BoolArray, Int64Array
from stream_nb.native.columns import BytesColumn, StringColumn
from stream_nb.records.schema import LabelVersion, OriginalMessage, Record, Repair, RepairTarget

if TYPE_CHECKING:
    from stream_nb.tokenizer.tokenizer import TokenizedRows

NO_FEATURES = b"{}"
#: Marks a message as JSON in the default layout, regardless of its topic's layout. `send` sets it,
#: so that a file's columns need not be arranged like the topic's messages.
DEFAULT_LAYOUT_HEADER = ("stream-nb.shape", b"default")
#: The send id of a file row that was learned when the model was created, ahead of older messages.
LEARNED_AS_HISTORY = -1


class RowKind(IntEnum):
    """What a row contains. The rules compare these values, so their order matters."""

    EVENT = 0
    EXAMPLE = 1
    LABEL = 2
    RETRACTION = 3
    SKIPPED = 4
    INVALID = 5


class Outcome(IntEnum):
    """What the learner did with a row. The lowercase names are counter keys and metric labels."""

    PREDICTED = 0
    LEARNED = 1
    #: The row changed nothing: a repeat, or a label version older than the current one.
    DUPLICATE = 2
    CORRECTED = 3
    RETRACTED = 4
    WAITING = 5
    SKIPPED = 6
    DEAD_LETTERED = 7


class RowFlag(IntEnum):
    """Bits that add detail to an outcome."""

    #: The row's label was scored against a published prediction.
    SCORED_SERVED = 1
    #: The row's label replaced what its id had taught with other features.
    REPLACED_FEATURES = 2


@dataclass
class DecodedBatch:
    """Decoded messages in order. A message has one row, or adjacent rows if it is split."""

    #: `RowKind` values.
    kinds: NDArray[np.int8]
    #: The index of each row's message among those that were decoded.
    message_indexes: Int64Array
    #: Never empty for the first four kinds: a message without an id gets `topic:partition:offset`.
    ids: StringColumn
    #: A valid JSON object, in valid UTF-8 and on one line; NO_FEATURES if the row has none.
    features: BytesColumn
    #: Set for EXAMPLE and LABEL rows, and None otherwise.
    labels: list[str | None]
    #: By row, for the rows that name a labeller.
    labellers: dict[int, str]
    #: By row, for the INVALID rows.
    errors: dict[int, InvalidMessageError]
    #: With `--with-event`, the JSON of each EVENT row's input; empty for the other rows.
    raw_events: BytesColumn | None = None
    #: Some fields are ignored. The rows lack them, but the messages may not, so none is stored.
    drops_fields: bool = False

    def __len__(self) -> int:
        return len(self.kinds)

    @classmethod
    def from_ids(cls, ids: list[str], kind: RowKind) -> Self:
        """Return one row of `kind` for each of `ids`, all from one message and without features."""
        return cls(
            kinds=np.full(len(ids), kind, np.int8),
            message_indexes=np.zeros(len(ids), np.int64),
            ids=StringColumn.from_items(ids),
            features=BytesColumn.from_items([NO_FEATURES] * len(ids)),
            labels=[None] * len(ids),
            labellers={},
            errors={},
        )

    @classmethod
    def concatenate(cls, batches: Sequence[Self]) -> Self:
        """Return the rows of all `batches` in order. `message_indexes` are not renumbered."""
        if len(batches) == 1:
            return batches[0]
        labellers: dict[int, str] = {}
        errors: dict[int, InvalidMessageError] = {}
        first_row = 0
        for batch in batches:
            labellers |= {first_row + row: name for row, name in batch.labellers.items()}
            errors |= {first_row + row: error for row, error in batch.errors.items()}
            first_row += len(batch)
        raw_events = None
        if any(batch.raw_events is not None for batch in batches):
            raw_events = BytesColumn.concatenate(
                [
                    batch.raw_events or BytesColumn.from_items([b""] * len(batch))
                    for batch in batches
                ]
            )
        return cls(
            kinds=np.concatenate([batch.kinds for batch in batches]),
            message_indexes=np.concatenate([batch.message_indexes for batch in batches]),
            ids=StringColumn.concatenate([batch.ids for batch in batches]),
            features=BytesColumn.concatenate([batch.features for batch in batches]),
            labels=list(chain.from_iterable(batch.labels for batch in batches)),
            labellers=labellers,
            errors=errors,
            raw_events=raw_events,
            drops_fields=any(batch.drops_fields for batch in batches),
        )

    def take(self, rows: Int64Array) -> Self:
        """Return a batch of `rows`, in that order."""
        row_mapping = np.full(len(self), -1)
        row_mapping[rows] = np.arange(len(rows))
        new_rows = row_mapping.tolist()
        return type(self)(
            kinds=self.kinds[rows],
            message_indexes=self.message_indexes[rows],
            ids=self.ids.take(rows),
            features=self.features.take(rows),
            labels=list(map(self.labels.__getitem__, rows.tolist())),
            labellers=_renumber_rows(self.labellers, new_rows),
            errors=_renumber_rows(self.errors, new_rows),
            raw_events=None if self.raw_events is None else self.raw_events.take(rows),
            drops_fields=self.drops_fields,
        )

    def encode_row(self, row: int) -> bytes:
        """Return a LABEL or EXAMPLE row as a message in the default layout."""
        message: dict[str, object] = {"id": self.ids[row], "label": self.labels[row]}
        if row in self.labellers:
            message["labeller"] = self.labellers[row]
        if self.kinds[row] == RowKind.EXAMPLE:
            message["features"] = msgspec.Raw(self.features[row])
        return msgspec.json.encode(message)


def _renumber_rows[T](values: dict[int, T], new_rows: list[int]) -> dict[int, T]:
    return {new_rows[row]: value for row, value in values.items() if new_rows[row] >= 0}


@dataclass(frozen=True, slots=True)
class RowOrigins:
    """The Kafka message that each row came from."""

    #: `topic:partition`, for each value of `partition_indexes`.
    partition_names: list[str]

    # Indexed by row.
    partition_indexes: Int64Array
    offsets: Int64Array
    #: Milliseconds since the Unix epoch.
    timestamps: Int64Array
    message_indexes: Int64Array

    # Indexed by message.
    keys: Sequence[bytes | None]
    values: Sequence[bytes | None]
    headers: Sequence[list[tuple[str, bytes | None]] | None]

    #: By row: a positive number for the run of `send` that produced it, LEARNED_AS_HISTORY, or 0
    #: if it is not from a file. None if no row is.
    send_ids: Int64Array | None = None
    #: When the rows were read, in milliseconds since the Unix epoch.
    read_at: int = field(default_factory=lambda: time.time_ns() // 1_000_000)

    @classmethod
    def create_sequential(cls, row_count: int) -> Self:
        """Return origins for rows that are not from Kafka: one partition, so a later row wins."""
        zeros = np.zeros(row_count, np.int64)
        return cls([""], zeros, zeros, zeros, zeros, [None], [None], [None])

    def get_message(self, row: int) -> OriginalMessage:
        """Return the message of `row`, as it was consumed."""
        index = self.message_indexes[row]
        return OriginalMessage(self.keys[index], self.values[index], self.headers[index])


class ServedPrediction(NamedTuple):
    """The answer that an event has already been given."""

    #: Class names and probabilities. The first is the predicted class, even after an abstention.
    ranking: Sequence[tuple[str, float]]
    #: An index into ABSTENTION_REASONS.
    abstention: int = 0
    example_count: int = 0
    novelty: float = 0.0


class Restoration(NamedTuple):
    """What a lookup in Kafka has found out about an id's evicted records."""

    #: The labeled record that was evicted, if there was one. The counts already reflect it.
    record: Record | None
    #: The label version that waited when the lookup began. None for a repair.
    waiting_version: LabelVersion | None = None
    #: The id may have an evicted example that could not be rebuilt.
    is_uncertain: bool = False


@dataclass(frozen=True, slots=True)
class TokenizedBatch:
    """Everything that the learner needs for a batch. The learner only reads it."""

    decoded: DecodedBatch
    tokens: TokenizedRows
    origins: RowOrigins
    #: By row: its outputs were published before, so it is only being learned again.
    is_replay: BoolArray
    #: By row, if the rows came from the repairs topic.
    repairs: Sequence[tuple[Repair, RepairTarget]] = ()
    #: The rows are not input, but the predictions that `--confirm-after` has found to be due.
    is_confirmation: bool = False
    #: By EVENT row: the answer to record, publish and score in place of the model's own.
    served: Mapping[int, ServedPrediction] = field(default_factory=dict)
    #: By row, for the events that a lookup has found or for the targets of a `forget`.
    restorations: Mapping[int, Restoration] = field(default_factory=dict)

    @property
    def is_lookup(self) -> bool:
        """Whether the rows are not input, but evicted events whose labels are waiting."""
        return bool(self.restorations) and not self.repairs

    def build_waiting_message(self, row: int) -> OriginalMessage:
        """Return the message to store while the label of `row` waits. It has no ignored field."""
        message = self.origins.get_message(row)
        if not self.decoded.drops_fields:
            return message
        headers = [header for header in message.headers or () if header != DEFAULT_LAYOUT_HEADER]
        value = self.decoded.encode_row(row)
        return OriginalMessage(message.key, value, [*headers, DEFAULT_LAYOUT_HEADER])

    def __len__(self) -> int:
        return len(self.decoded)
