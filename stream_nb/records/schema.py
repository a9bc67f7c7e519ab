"""The stored record of one id, and the messages of the repairs topic.

Structs with `array_like=True` are stored as JSON arrays, so their field order is part of the
stored format.
"""

from enum import IntEnum

import msgspec
from msgspec import Raw, Struct

from stream_nb.errors import RetriableError

#: The features of a record whose event has not arrived yet.
MISSING_FEATURES = Raw(b"null")

#: A confidence is stored as the integer `round(confidence * CONFIDENCE_SCALE)`.
CONFIDENCE_SCALE = 10_000
#: `Record.confidence` adds the prediction's temperature level times this; format 1 has level 0.
#: A trailing field would make each unlabeled record spell out all the defaults before it.
TEMPERATURE_LEVEL_UNIT = 100_000

#: The labeller of the predictions that `--confirm-after` turns into labels.
CONFIRMED_LABELLER = "confirmed"


class PredictionStatus(IntEnum):
    """Whether a record's prediction was published, and whether it has been scored."""

    #: Published, and waiting for a label to be scored against.
    UNSCORED = 0
    SCORED = 1
    #: Recomputed during a replay. No consumer received this prediction, so it is never scored.
    REPLAYED = 2
    #: No prediction was published for these features.
    NOT_SERVED = 3


class LabelVersion(Struct, array_like=True):
    """One label of an id, or a retraction if `label` is None."""

    label: str | None
    labeller: str | None
    timestamp: int


#: The current version of a record that never had one, or whose last one was reverted.
NO_LABEL_VERSION = LabelVersion(None, None, 0)


class OriginalMessage(Struct, array_like=True):
    """A message as it was consumed, retained in case it has to become a dead letter."""

    key: bytes | None
    value: bytes | None
    headers: list[tuple[str, bytes | None]] | None


class Record(Struct, array_like=True, omit_defaults=True, gc=False):
    """The features, prediction and label versions that are retained for one id."""

    id: str
    features: Raw = MISSING_FEATURES

    #: The predicted class, even if the worker abstained.
    predicted_class: str | None = None
    #: The confidence and the temperature level. Read `served_confidence`.
    confidence: int = 0
    abstention: int = 0
    #: A `PredictionStatus`.
    prediction_status: int = 0

    #: The label of the current version.
    label: str | None = None
    #: The class that the training example counted against.
    negative_class: str | None = None
    #: The example's position in training order, by which the recent window is restored.
    sequence_number: int = 0
    labeled_at: int = 0

    # The last message that set or repeated the current version. Without a partition, the record
    # has no label version yet, and under `--confirm-after` the timestamp is when it was served.
    # The timestamp orders labels: it is never after the time of reading, and 0 for a confirmation.
    partition: str | None = None
    offset: int = 0
    timestamp: int = 0

    labeller: str | None = None
    #: Versions that the current one replaced or that agree with it, newest first. `undo` restores
    #: from these.
    label_history: tuple[LabelVersion, ...] = ()
    #: The label's message, while the label waits to be learned.
    waiting_message: OriginalMessage | None = None

    # What a file last said about the id. learner/file_rows.py has the rule.
    #: The digest of the file's last row with this id, or 0 if no file had one.
    file_digest: int = 0
    #: Identifies the run of `send` that last had such a row.
    send_id: int = 0
    #: The digests of the file's other rows with this id, in order.
    earlier_file_digests: tuple[int, ...] = ()
    #: How many of all these rows the run `send_id` has not repeated yet.
    unrepeated_row_count: int = 0
    #: In a tombstone, the digest of the erased features.
    erased_digest: int = 0

    @property
    def is_tombstone(self) -> bool:
        """Whether `forget` erased everything, the id included, except what a file last said."""
        return not self.has_features and self.partition is None

    @property
    def served_confidence(self) -> float:
        return self.confidence % TEMPERATURE_LEVEL_UNIT / CONFIDENCE_SCALE

    @property
    def has_features(self) -> bool:
        return self.features != MISSING_FEATURES

    @property
    def awaits_event(self) -> bool:
        """Whether a label or a retraction has arrived, and no features."""
        return self.partition is not None and not self.has_features

    @property
    def has_labeled_features(self) -> bool:
        return self.partition is not None and self.has_features

    @property
    def is_learned(self) -> bool:
        return self.label is not None and self.waiting_message is None

    @property
    def current_version(self) -> LabelVersion:
        return LabelVersion(self.label, self.labeller, self.labeled_at)


class RepairTarget(Struct, array_like=True):
    """One id that a repair applies to."""

    id: str
    #: The label versions to revert. The newest remaining version becomes current.
    reverted_versions: tuple[LabelVersion, ...] = ()
    #: The record's timestamp when the repair was requested.
    timestamp: int = 0
    #: Whether one of `reverted_versions` was current when the repair was requested.
    was_current: bool = False


class Repair(Struct):
    """A message of the repairs topic: a `forget` or an `undo`."""

    is_forget: bool = msgspec.field(name="forget")
    targets: list[RepairTarget]
    #: The model's offsets when the repair was requested. The repair is deferred until the model
    #: has reached them, so that a replay does not apply it before the labels that it refers to.
    barrier: dict[str, int]
    #: The ids of the barrier's topics, by topic, if Kafka reports them. Format 1 has none.
    topic_ids: dict[str, str] = {}

    def filter_barrier(
        self, topic_ids: dict[str, str], end_offsets: dict[str, int]
    ) -> dict[str, int]:
        """Return `barrier` without the offsets that refer to a deleted or truncated log."""
        recreated_topics = {
            topic
            for topic, topic_id in self.topic_ids.items()
            if topic_ids.get(topic, topic_id) != topic_id
        }
        return {
            name: offset
            for name, offset in self.barrier.items()
            if offset <= end_offsets.get(name, 0)
            and name.rpartition(":")[0] not in recreated_topics
        }


_record_decoder = msgspec.json.Decoder(Record)


def parse_records(lines: bytes) -> list[Record]:
    """Return the records in `lines`, which holds one JSON array per line, skipping erased lines.

    Raise RetriableError if a line is malformed, which a concurrent commit can cause.
    """
    try:
        records: list[Record] = _record_decoder.decode_lines(lines)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise RetriableError("The stored records changed while they were being read.") from error
    return records
