"""The consumer stage: it reads, decodes and tokenizes. Nothing here depends on the counts."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import msgspec
import numpy as np

from stream_nb.errors import InvalidMessageError
from stream_nb.kafka.batch import format_partition, get_next_offsets, index_partitions
from stream_nb.kafka.consumer import BatchConsumer
from stream_nb.learner.batch import (
    LEARNED_AS_HISTORY,
    DecodedBatch,
    RowKind,
    RowOrigins,
    TokenizedBatch,
)
from stream_nb.messages.batch import MessageBatch
from stream_nb.messages.dead_letters import REPLAY_HEADER, parse_replay_origin
from stream_nb.messages.decoder import Decoder
from stream_nb.messages.headers import find_header
from stream_nb.messages.send_header import read_send_ids
from stream_nb.messages.served_header import ServedHeaderReader
from stream_nb.native.arrays import Int64Array
from stream_nb.records.edits import RepairMessage
from stream_nb.records.schema import Repair, RepairTarget
from stream_nb.settings import Settings
from stream_nb.tokenizer.config import apply_tokenizer_config
from stream_nb.tokenizer.tokenizer import TokenizedRows, Tokenizer
from stream_nb.worker.batch_limit import EmbeddingLimit
from stream_nb.worker.offsets import Assignment
from stream_nb.worker.sent_history import HistoryRange


@dataclass(frozen=True, slots=True)
class InputBatch:
    """What the consumer stage hands to the learner stage."""

    messages: MessageBatch
    rows: TokenizedBatch
    #: The partitions that were read to their end offset, which may follow transaction markers.
    end_offsets: dict[str, int]
    #: The consumer group's generation when the messages were read.
    group_metadata: Any
    #: More messages have already been fetched.
    has_backlog: bool = False
    #: One batch for each message of the repairs topic that was read with these messages.
    repairs: Sequence[InputBatch] = ()
    #: In one of those, its message, if that is valid.
    repair: RepairMessage | None = None

    def get_next_offsets(self, start: int, stop: int) -> dict[str, int]:
        """Return each partition's next offset once messages `start` to `stop` are processed."""
        next_offsets = get_next_offsets(self.messages.take(np.arange(start, stop)))
        if stop == len(self.messages):
            for name, end_offset in self.end_offsets.items():
                next_offsets[name] = max(end_offset, next_offsets.get(name, 0))
        return next_offsets


class CursorBatch(NamedTuple):
    """Rows that were read outside the consumer group, and the cursors that follow them."""

    rows: TokenizedBatch
    cursors: dict[str, int]


class BatchPreparer:
    def __init__(self, settings: Settings, consumer: BatchConsumer) -> None:
        self._consumer = consumer
        self._decoder = Decoder(settings)
        self._tokenizer = Tokenizer(settings)
        self._served_reader = ServedHeaderReader(settings)
        self._embedding_limit = EmbeddingLimit() if settings.embed else None

    def set_tokenizer(self, tokenizer: Tokenizer) -> None:
        """Tokenize later batches with `tokenizer`, and drop the fields that it ignores."""
        self._tokenizer = tokenizer
        settings = apply_tokenizer_config(Settings(), tokenizer.config)
        self._decoder.set_field_rules(settings.fields, settings.tokenizer_version)

    def read_batch(self, assignment: Assignment, max_count: int) -> InputBatch | None:
        """Return the next batch, which may be empty, or None if the consumer needs a seek."""
        consumed = self._consumer.read_batch(self.limit_batch_size(max_count))
        if consumed is None:
            return None
        messages, repair_messages, end_offsets, group_metadata, has_backlog = consumed
        decoded = self._decoder.decode(restore_replay_origins(messages))
        batch = self._build_batch(messages, decoded, assignment, group_metadata)
        repairs = [
            self._build_repair_batch(message, assignment, group_metadata)
            for message in repair_messages
        ]
        return replace(batch, end_offsets=end_offsets, has_backlog=has_backlog, repairs=repairs)

    def prepare_history(self, messages: MessageBatch) -> TokenizedBatch:
        """Return sent rows as a replay: the ordinary read publishes and counts them."""
        decoded = self._decoder.decode(restore_replay_origins(messages))
        origins = build_origins(messages, decoded.message_indexes, *index_partitions(messages))
        tokens = self._tokenize_rows(decoded, len(messages))
        return TokenizedBatch(decoded, tokens, origins, np.ones(len(decoded), np.bool_))

    def limit_batch_size(self, message_count: int) -> int:
        """Return how many of `message_count` messages the next batch has time to embed."""
        limit = self._embedding_limit
        return message_count if limit is None else min(message_count, limit.max_messages)

    def _tokenize_rows(self, decoded: DecodedBatch, message_count: int) -> TokenizedRows:
        started_at = time.monotonic()
        tokens = self._tokenizer.tokenize(decoded.features)
        if self._embedding_limit is not None:
            self._embedding_limit.record_batch(message_count, time.monotonic() - started_at)
        return tokens

    def _build_repair_batch(
        self, message: MessageBatch, assignment: Assignment, group_metadata: Any
    ) -> InputBatch:
        """Return one message of the repairs topic as a batch with a row for each target."""
        try:
            repair = msgspec.json.decode(message.values[0] or b"", type=RepairMessage)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            decoded = DecodedBatch.from_ids([""], RowKind.INVALID)
            decoded.errors[0] = InvalidMessageError("bad-repair", str(error))
            return self._build_batch(message, decoded, assignment, group_metadata)
        decoded = DecodedBatch.from_ids(
            [target.id for target in repair.targets], RowKind.RETRACTION
        )
        repairs = [(repair, target) for target in repair.targets]
        batch = self._build_batch(message, decoded, assignment, group_metadata, repairs)
        return replace(batch, repair=repair)

    def _build_batch(
        self,
        messages: MessageBatch,
        decoded: DecodedBatch,
        assignment: Assignment,
        group_metadata: Any,
        repairs: Sequence[tuple[Repair, RepairTarget]] = (),
    ) -> InputBatch:
        partition_names, partition_indexes = index_partitions(messages)
        message_indexes = decoded.message_indexes
        origins = build_origins(messages, message_indexes, partition_names, partition_indexes)
        if assignment.sent_history:
            origins = _mark_sent_history(origins, messages, assignment.sent_history)
        published = [assignment.published_offsets[name] for name in partition_names]
        is_replay = messages.offsets < np.array(published, np.int64)[partition_indexes]
        tokens = self._tokenize_rows(decoded, len(messages))
        served = self._served_reader.read_predictions(messages.headers, decoded)
        rows = TokenizedBatch(
            decoded, tokens, origins, is_replay[message_indexes], repairs, served=served
        )
        return InputBatch(messages, rows, {}, group_metadata)


def build_origins(
    messages: MessageBatch,
    message_indexes: Int64Array,
    partition_names: list[str],
    partition_indexes: Int64Array,
) -> RowOrigins:
    """Return the origins of rows that come from `message_indexes`, given `index_partitions`."""
    original_messages = restore_replay_origins(messages)
    send_ids = read_send_ids(messages.headers)
    return RowOrigins(
        partition_names,
        partition_indexes[message_indexes],
        original_messages.offsets[message_indexes],
        original_messages.timestamps[message_indexes],
        message_indexes,
        messages.keys,
        messages.values,
        messages.headers,
        None if send_ids is None else send_ids[message_indexes],
    )


def _mark_sent_history(
    origins: RowOrigins, messages: MessageBatch, sent_history: dict[str, HistoryRange]
) -> RowOrigins:
    """Return `origins` with LEARNED_AS_HISTORY for the file rows that the model began with."""
    if origins.send_ids is None:
        return origins
    ranges = [sent_history.get(name, HistoryRange(0, 0, 0)) for name in origins.partition_names]
    _, end_offsets, max_timestamps = np.array(ranges)[origins.partition_indexes].T
    is_history = (
        (origins.send_ids > 0)
        & (messages.offsets[origins.message_indexes] < end_offsets)
        & (messages.timestamps[origins.message_indexes] <= max_timestamps)
    )
    return replace(origins, send_ids=np.where(is_history, LEARNED_AS_HISTORY, origins.send_ids))


def restore_replay_origins(messages: MessageBatch) -> MessageBatch:
    """Give each replayed dead letter the offset and timestamp of its first delivery."""
    if not messages.headers.has_headers:
        return messages
    header_values = find_header(messages.headers, REPLAY_HEADER)
    offsets = messages.offsets.copy()
    timestamps = messages.timestamps.copy()
    for index in np.flatnonzero(header_values.sizes > 0).tolist():
        origin = parse_replay_origin(header_values[index] or b"")
        # Predictions keep their input's headers, and may be another model's input.
        partition_name = format_partition(messages.get_topic(index), messages.partitions[index])
        if origin and origin[0] == partition_name.encode():
            _, offsets[index], timestamps[index] = origin
    return replace(messages, offsets=offsets, timestamps=timestamps)
