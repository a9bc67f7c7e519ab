"""Scans the input, output, dead-letter and repairs topics for the messages of some ids."""

import logging
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import CancelledError
from contextlib import suppress
from threading import Event
from typing import NamedTuple

import msgspec
import numpy as np

from stream_nb.kafka.batch import format_partition, index_partitions
from stream_nb.kafka.promotions import fetch_output_topics
from stream_nb.kafka.scanner import TopicDeniedError, TopicScanner
from stream_nb.learner.batch import RowKind, ServedPrediction
from stream_nb.messages.batch import MessageBatch
from stream_nb.messages.decoder import Decoder
from stream_nb.messages.headers import find_header
from stream_nb.messages.predictions import find_prediction_ids, parse_prediction
from stream_nb.messages.served_header import ServedHeaderReader
from stream_nb.native.arrays import Int64Array, UInt64Array
from stream_nb.native.columns import StringColumn, take_items
from stream_nb.records.index import hash_ids
from stream_nb.records.schema import Repair, RepairTarget
from stream_nb.settings import Settings
from stream_nb.worker.preparer import build_origins, restore_replay_origins

logger = logging.getLogger(__name__)

#: Roughly the memory of an `ArchivedRow`, without its features.
_ROW_OVERHEAD_BYTES = 400
_SERVED_PREDICTION_BYTES = 1000
_MIN_MEMORY_BYTES = 128 * 2**20


class ArchivedRow(NamedTuple):
    """A decoded row that the model has read."""

    kind: int
    features: bytes
    label: str | None
    labeller: str | None
    partition: str
    #: Those of the first delivery, if the message is a replayed dead letter.
    offset: int
    timestamp: int
    delivery_offset: int
    delivery_timestamp: int
    send_id: int
    #: The answer that `serve` gave to an event.
    served: ServedPrediction | None = None

    def is_below(self, offsets: Mapping[str, int]) -> bool:
        return self.delivery_offset < offsets.get(self.partition, 0)


class ArchivedRepair(NamedTuple):
    """A repair of one id. Its barrier has only offsets of the current input topics."""

    repair: Repair
    target: RepairTarget


class DeadLetter(NamedTuple):
    reason: bytes
    timestamp: int


class _IdFilter:
    def __init__(self, ids: Collection[str], seed: int) -> None:
        self._seed = seed
        self._keys: UInt64Array = np.sort(hash_ids(StringColumn.from_items(ids), seed))

    def find_rows(self, ids: StringColumn) -> Int64Array:
        """Return the rows of `ids` whose key is in the filter, which must not be empty."""
        keys = hash_ids(ids, self._seed)
        indexes = np.minimum(np.searchsorted(self._keys, keys), len(self._keys) - 1)
        return np.flatnonzero(self._keys[indexes] == keys)


class Archive:
    """Reads for one lookup. Its methods raise CancelledError once `cancel_requested` is set."""

    def __init__(
        self, settings: Settings, scanner: TopicScanner, seed: int, cancel_requested: Event
    ) -> None:
        self._settings = settings
        self._scanner = scanner
        self._seed = seed
        self._cancel_requested = cancel_requested
        self.scanned_count = 0

    def read_input_rows(
        self, ids: Collection[str], ranges: dict[str, tuple[int, int]]
    ) -> dict[str, list[ArchivedRow]]:
        """Return the valid rows of each id, each partition's in offset order.

        If they would take too much memory, the result has only the first of `ids`.
        """
        decoder = Decoder(self._settings)
        served_reader = ServedHeaderReader(self._settings)
        rows_by_id: dict[str, list[ArchivedRow]] = {id: [] for id in ids}
        id_filter = _IdFilter(ids, self._seed)
        max_bytes = max(_MIN_MEMORY_BYTES, self._settings.remember_size // 2)
        size = 0
        for messages in self._read_ranges(ranges):
            for id, row in _decode_matching_rows(decoder, served_reader, messages, id_filter):
                if (rows := rows_by_id.get(id)) is not None:
                    rows.append(row)
                    size += _get_row_size(row)
            while size > max_bytes and len(rows_by_id) > 1:
                size -= sum(map(_get_row_size, rows_by_id.popitem()[1]))
        return rows_by_id

    def read_predictions(
        self, ids: Collection[str], min_timestamp: int
    ) -> dict[str, ServedPrediction]:
        """Return the last prediction since `min_timestamp` of those `ids` that have one."""
        end_offsets = self._scanner.get_end_offsets(
            fetch_output_topics(self._settings, self._scanner)
        )
        start_offsets = self._scanner.find_offsets(end_offsets, min_timestamp)
        ranges = {name: (start_offsets[name], end) for name, end in end_offsets.items()}
        id_filter = _IdFilter(ids, self._seed)
        predictions = {}
        timestamps: dict[str, int] = {}
        try:
            for batch in self._read_ranges(ranges):
                messages = batch.take(id_filter.find_rows(find_prediction_ids(batch.values)))
                for value, timestamp in zip(
                    messages.values, messages.timestamps.tolist(), strict=True
                ):
                    if parsed := parse_prediction(value, self._settings.model):
                        id, prediction = parsed
                        if timestamp >= timestamps.get(id, timestamp):
                            predictions[id] = prediction
                            timestamps[id] = timestamp
        except TopicDeniedError as error:
            logger.warning("%s Until then, labels of evicted events are not scored.", error)
        return predictions

    def read_dead_letters(
        self, origins: Collection[tuple[str, int]]
    ) -> dict[tuple[str, int], DeadLetter] | None:
        """Return the last dead letter of each (partition, offset), or None if access is denied."""
        end_offsets = self._scanner.get_end_offsets([self._settings.dead_letter])
        names = ("model", "topic", "partition", "offset", "reason")
        model = self._settings.model.encode()
        dead_letters: dict[tuple[str, int], DeadLetter] = {}
        try:
            for batch in self._read_ranges({name: (0, end) for name, end in end_offsets.items()}):
                columns = [find_header(batch.headers, f"stream-nb.{name}") for name in names]
                for timestamp, *headers in zip(batch.timestamps.tolist(), *columns, strict=True):
                    with suppress(ValueError):  # another program's message
                        if headers[0] == model and all(headers):
                            _, topic, partition, offset, reason = headers
                            origin = (format_partition(topic.decode(), int(partition)), int(offset))
                            previous = dead_letters.get(origin)
                            if origin in origins and not (previous and previous[1] > timestamp):
                                dead_letters[origin] = DeadLetter(reason, timestamp)
        except TopicDeniedError as error:
            logger.warning("%s Until then, evicted examples cannot be corrected or erased.", error)
            return None
        return dead_letters

    def read_repairs(
        self, ids: Collection[str], next_offsets: Mapping[str, int]
    ) -> dict[str, list[ArchivedRepair]]:
        """Return the repairs of `ids` that the model has applied, in order."""
        input_topics = self._settings.input_topics
        names = self._scanner.cluster.get_partitions(self._settings.repairs_topic)
        topic_ids = self._scanner.cluster.get_topic_ids(input_topics)
        end_offsets = self._scanner.get_end_offsets(input_topics)
        repairs: dict[str, list[ArchivedRepair]] = {}
        for batch in self._read_ranges({name: (0, next_offsets.get(name, 0)) for name in names}):
            for value in batch.values:
                with suppress(msgspec.DecodeError, UnicodeDecodeError):  # it was a dead letter
                    repair = msgspec.json.decode(value or b"", type=Repair)
                    repair.barrier = repair.filter_barrier(topic_ids, end_offsets)
                    for target in repair.targets:
                        if target.id in ids:
                            repairs.setdefault(target.id, []).append(ArchivedRepair(repair, target))
        return repairs

    def _read_ranges(self, ranges: dict[str, tuple[int, int]]) -> Iterator[MessageBatch]:
        nonempty_ranges = {name: (low, high) for name, (low, high) in ranges.items() if low < high}
        for messages in self._scanner.read_ranges(nonempty_ranges):
            if self._cancel_requested.is_set():
                raise CancelledError
            self.scanned_count += len(messages)
            yield messages


def _get_row_size(row: ArchivedRow) -> int:
    return len(row.features) + _ROW_OVERHEAD_BYTES + _SERVED_PREDICTION_BYTES * bool(row.served)


def _decode_matching_rows(
    decoder: Decoder,
    served_reader: ServedHeaderReader,
    messages: MessageBatch,
    id_filter: _IdFilter,
) -> Iterator[tuple[str, ArchivedRow]]:
    all_rows = decoder.decode(restore_replay_origins(messages))
    rows = id_filter.find_rows(all_rows.ids)
    decoded = all_rows.take(rows[all_rows.kinds[rows] <= RowKind.RETRACTION])
    origins = build_origins(messages, decoded.message_indexes, *index_partitions(messages))
    archived_rows = map(
        ArchivedRow,
        decoded.kinds.tolist(),
        decoded.features,
        decoded.labels,
        map(decoded.labellers.get, range(len(decoded))),
        take_items(origins.partition_names, origins.partition_indexes),
        origins.offsets.tolist(),
        origins.timestamps.tolist(),
        messages.offsets[decoded.message_indexes].tolist(),
        messages.timestamps[decoded.message_indexes].tolist(),
        [0] * len(decoded) if origins.send_ids is None else origins.send_ids.tolist(),
        map(served_reader.read_predictions(messages.headers, decoded).get, range(len(decoded))),
        strict=True,
    )
    return zip(decoded.ids, archived_rows, strict=True)
