"""The messages that an update publishes. Replayed rows publish nothing."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace

from stream_nb.errors import InvalidMessageError
from stream_nb.kafka.batch import OutputBatch, parse_partition
from stream_nb.learner.batch import Outcome
from stream_nb.learner.update import PendingUpdate
from stream_nb.messages.batch import Headers, MessageBatch
from stream_nb.messages.dead_letters import DEAD_LETTER_HEADERS
from stream_nb.messages.encoder import PredictionEncoder
from stream_nb.messages.headers import prepare_output_headers
from stream_nb.native.columns import take_items
from stream_nb.records.schema import OriginalMessage, Record
from stream_nb.settings import Settings
from stream_nb.worker.review import ReviewSampler
from stream_nb.worker.routing import OutputRouter

_UNMATCHED_LABEL_ERROR = InvalidMessageError(
    "unmatched-label", "no event with this id arrived while the label was waiting"
)
_TRUNCATED_VALUE_BYTES = 64 * 1024
_TRUNCATED_HEADER = ("stream-nb.truncated", b"true")
_MAX_DETAIL_LENGTH = 500


class Outputs(NamedTuple):
    batches: list[OutputBatch]
    #: By reason code: the number of dead letters, and the detail of the first.
    dead_letter_counts: Counter[str]
    dead_letter_details: dict[str, str]


class _DeadLetter(NamedTuple):
    message: OriginalMessage
    partition_name: str
    offset: int
    timestamp: int
    error: InvalidMessageError


class OutputBuilder:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._encoder = PredictionEncoder(settings)
        self._router: OutputRouter | None = None
        self._review_sampler = None
        if settings.review:
            self._review_sampler = ReviewSampler(settings.review, settings, self._encoder)

    def set_router(self, router: OutputRouter) -> None:
        """Set the router of the current pipeline, which `build_outputs` needs."""
        self._router = router

    def build_outputs(
        self,
        messages: MessageBatch,
        update: PendingUpdate,
        class_names: list[str],
        unmatched_labels: list[Record],
    ) -> Outputs:
        dead_letters = _find_invalid_messages(update) + _convert_unmatched_labels(unmatched_labels)
        batches = [
            *self._build_predictions(messages, update, class_names),
            self._build_dead_letters(dead_letters),
        ]
        if self._review_sampler:
            batches.append(self._review_sampler.build_batch(messages, update, class_names))
        return _summarize_outputs(batches, dead_letters)

    def build_eviction_outputs(self, unmatched_labels: list[Record]) -> Outputs:
        """Return the outputs of a commit whose rows are not input messages."""
        dead_letters = _convert_unmatched_labels(unmatched_labels)
        return _summarize_outputs([self._build_dead_letters(dead_letters)], dead_letters)

    def _build_predictions(
        self, messages: MessageBatch, update: PendingUpdate, class_names: list[str]
    ) -> Iterator[OutputBatch]:
        decoded = update.batch.decoded
        should_publish = ~update.batch.is_replay[update.event_rows]
        rows = update.event_rows[should_publish]
        values = self._encoder.encode(
            decoded.ids.take(rows),
            update.scores,
            update.event_steps[should_publish],
            class_names,
            None if decoded.raw_events is None else decoded.raw_events.take(rows),
        )
        message_indexes = decoded.message_indexes[rows]
        keys = messages.keys.take(message_indexes)
        headers = prepare_output_headers(messages.headers.take(message_indexes))
        predictions = OutputBatch(self._settings.output, values, keys, headers, _shrink_prediction)
        assert self._router is not None
        return self._router.route_predictions(predictions, messages, message_indexes)

    def _build_dead_letters(self, dead_letters: list[_DeadLetter]) -> OutputBatch:
        return OutputBatch.from_items(
            self._settings.dead_letter,
            [dead_letter.message.value for dead_letter in dead_letters],
            [dead_letter.message.key for dead_letter in dead_letters],
            list(map(self._build_dead_letter_headers, dead_letters)),
            _shrink_dead_letter,
        )

    def _build_dead_letter_headers(self, dead_letter: _DeadLetter) -> Headers | None:
        topic, partition = parse_partition(dead_letter.partition_name)
        detail = dead_letter.error.detail[:_MAX_DETAIL_LENGTH]
        return [
            *(dead_letter.message.headers or ()),
            ("stream-nb.reason", dead_letter.error.reason.encode()),
            ("stream-nb.detail", detail.encode(errors="replace")),
            ("stream-nb.model", self._settings.model.encode()),
            ("stream-nb.topic", topic.encode()),
            ("stream-nb.partition", b"%d" % partition),
            ("stream-nb.offset", b"%d" % dead_letter.offset),
            ("stream-nb.timestamp", b"%d" % dead_letter.timestamp),
        ]


def _summarize_outputs(batches: list[OutputBatch], dead_letters: list[_DeadLetter]) -> Outputs:
    errors = [dead_letter.error for dead_letter in dead_letters]
    return Outputs(
        [batch for batch in batches if len(batch)],
        Counter(error.reason for error in errors),
        {error.reason: error.detail[:_MAX_DETAIL_LENGTH] for error in reversed(errors)},
    )


def _find_invalid_messages(update: PendingUpdate) -> list[_DeadLetter]:
    is_invalid = update.results.outcomes[update.rows] == Outcome.DEAD_LETTERED
    rows = np.flatnonzero(is_invalid & ~update.batch.is_replay[update.rows]) + update.rows.start
    if not rows.size:
        return []
    origins = update.batch.origins
    # A split message is one dead letter, however many of its rows are invalid.
    rows = rows[np.unique(origins.message_indexes[rows], return_index=True)[1]]
    return list(
        map(
            _DeadLetter,
            map(origins.get_message, rows.tolist()),
            take_items(origins.partition_names, origins.partition_indexes[rows]),
            origins.offsets[rows].tolist(),
            origins.timestamps[rows].tolist(),
            map(update.results.errors.__getitem__, rows.tolist()),
            strict=True,
        )
    )


def _convert_unmatched_labels(records: list[Record]) -> list[_DeadLetter]:
    return [
        _DeadLetter(
            record.waiting_message,
            record.partition,
            record.offset,
            record.timestamp,
            _UNMATCHED_LABEL_ERROR,
        )
        for record in records
        if record.waiting_message is not None and record.partition is not None
    ]


def _shrink_prediction(message: OriginalMessage) -> OriginalMessage | None:
    """Drop the event, then the evidence, then the input's headers, then its key."""
    prediction = msgspec.json.decode(message.value or b"", type=dict[str, msgspec.Raw])
    if prediction.pop("event", None) or prediction.pop("evidence", None):
        return replace(message, value=msgspec.json.encode(prediction))
    if message.headers:
        return replace(message, headers=None)
    return replace(message, key=None) if message.key else None


def _shrink_dead_letter(message: OriginalMessage) -> OriginalMessage | None:
    """Truncate the value. Failing that, keep only the headers that locate the original message."""
    value = message.value or b""
    headers = [*(message.headers or ()), _TRUNCATED_HEADER]
    if len(value) > _TRUNCATED_VALUE_BYTES:
        return replace(message, value=value[:_TRUNCATED_VALUE_BYTES], headers=headers)
    own_headers = {name: value for name, value in headers if name in DEAD_LETTER_HEADERS}
    shrunk = OriginalMessage(None, b"", list(own_headers.items()))
    return None if shrunk == message else shrunk
