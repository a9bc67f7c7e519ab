"""`--confirm-after`: reads the output topic with that delay, and turns predictions into labels.

The output topic, unlike a record, has what was published even if Redis was rolled back since. The
position in it is a cursor that is committed with the labels, so a replay confirms the same ones.
"""

import logging
import time
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from queue import Full, Queue
from threading import Event
from typing import NamedTuple

import msgspec
import numpy as np

from stream_nb.kafka.batch import get_next_offsets, index_partitions
from stream_nb.kafka.promotions import PromotionLog
from stream_nb.kafka.scanner import TopicScanner
from stream_nb.learner.batch import DecodedBatch, RowKind, RowOrigins, TokenizedBatch
from stream_nb.messages.batch import MessageBatch
from stream_nb.records.schema import CONFIRMED_LABELLER
from stream_nb.records.segments import EVENT_LOG
from stream_nb.replication.replica import Replica
from stream_nb.store.changelog import CONFIRMATION_CURSOR_PREFIX
from stream_nb.tokenizer.tokenizer import Tokenizer
from stream_nb.worker.background import BackgroundTask
from stream_nb.worker.preparer import CursorBatch
from stream_nb.worker.reporting import RateLimiter

logger = logging.getLogger(__name__)

#: The output is checked this many times for each delay, within these bounds in seconds.
_CHECKS_PER_DELAY = 100
_MIN_INTERVAL = 0.25
_MAX_INTERVAL = 5.0
_WARNING_INTERVAL = 600.0


class _Prediction(msgspec.Struct, gc=False):
    id: str
    model: str
    prediction: str | None


class _DuePredictions(NamedTuple):
    messages: MessageBatch
    decoded: DecodedBatch
    cursors: dict[str, int]
    #: The input's end offsets after they fell due. A label that came in time is below these.
    barrier: dict[str, int]


class Confirmer:
    """Belongs to the learner stage of one worker. Kafka is read in the background."""

    def __init__(self, replica: Replica, delay: float) -> None:
        self._replica = replica
        self._settings = replica.settings
        self._delay = delay
        self._tokenizer = Tokenizer(replica.settings)  # the consumer thread uses the replica's
        self._queue: Queue[_DuePredictions] = Queue(maxsize=1)
        self._next_predictions: _DuePredictions | None = None
        self._warning_limiter = RateLimiter(_WARNING_INTERVAL)
        evicted_until = replica.records.watermarks.evicted_until[EVENT_LOG]
        self._task = BackgroundTask(
            "confirmer", partial(self._read_output, dict(replica.cursors), evicted_until)
        )

    def close(self) -> None:
        self._task.cancel()

    def take_batch(self) -> CursorBatch | None:
        """Return due predictions, once the model has read every label that they got in time."""
        if self._task.future.done():
            self._task.future.result()
        if self._next_predictions is None and not self._queue.empty():
            self._next_predictions = self._queue.get()
        due = self._next_predictions
        offsets = self._replica.offsets
        if due is None or any(
            end_offset > (offsets[name].next_offset if name in offsets else 0)
            for name, end_offset in due.barrier.items()
        ):
            return None
        self._next_predictions = None
        self._check_retention()
        return self._build_batch(due)

    def _check_retention(self) -> None:
        retention = self._replica.records.get_retention_seconds(time.time())
        if retention < self._delay and self._warning_limiter.try_acquire():
            logger.warning(
                "Events are evicted after %.0f s, so predictions are not confirmed after %.0f s. "
                "Raise --remember-size, or lower --confirm-after.",
                retention,
                self._delay,
            )

    def _build_batch(self, due: _DuePredictions) -> CursorBatch:
        messages = due.messages
        indexes = due.decoded.message_indexes
        partition_names, partition_indexes = index_partitions(messages)
        origins = RowOrigins(
            partition_names,
            partition_indexes[indexes],
            messages.offsets[indexes],
            messages.timestamps[indexes] + round(self._delay * 1000),
            indexes,
            messages.keys,
            messages.values,
            messages.headers,
        )
        tokens = self._tokenizer.tokenize(due.decoded.features)
        is_replay = np.zeros(len(indexes), np.bool_)
        rows = TokenizedBatch(due.decoded, tokens, origins, is_replay, is_confirmation=True)
        return CursorBatch(rows, due.cursors)

    # The background task

    def _read_output(self, cursors: dict[str, int], evicted_until: float, canceled: Event) -> None:
        interval = min(max(self._delay / _CHECKS_PER_DELAY, _MIN_INTERVAL), _MAX_INTERVAL)
        with closing(TopicScanner(self._settings)) as scanner:
            promotion_log = PromotionLog(self._settings, scanner)
            positions: dict[str, dict[str, int]] = {}
            while not canceled.is_set():
                promotion_log.refresh()
                for topic in promotion_log.list_output_topics():
                    if topic not in positions:
                        positions[topic] = _find_positions(scanner, topic, cursors, evicted_until)
                    positions[topic] |= self._read_due_predictions(
                        scanner, topic, positions[topic], canceled
                    )
                canceled.wait(interval)

    def _read_due_predictions(
        self, scanner: TopicScanner, topic: str, positions: dict[str, int], canceled: Event
    ) -> dict[str, int]:
        """Queue the predictions after `positions` that are due, and return the new positions."""
        due_offsets = scanner.get_offsets_at(topic, time.time() - self._delay)
        ends = {name: end for name, end in due_offsets.items() if end > positions.get(name, 0)}
        if ends:
            barrier = scanner.get_end_offsets(self._settings.input_topics)
            ranges = {name: (positions.get(name, 0), end) for name, end in ends.items()}
            for messages in scanner.read_ranges(ranges):
                cursors = {
                    CONFIRMATION_CURSOR_PREFIX + name: offset
                    for name, offset in get_next_offsets(messages).items()
                }
                due = _DuePredictions(messages, self._decode(messages), cursors, barrier)
                if not self._enqueue(due, canceled):
                    break
        return ends

    def _enqueue(self, due: _DuePredictions, canceled: Event) -> bool:
        while not canceled.is_set():
            with suppress(Full):
                self._queue.put(due, timeout=_MIN_INTERVAL)
                return True
        return False

    def _decode(self, messages: MessageBatch) -> DecodedBatch:
        """Return a label for each of this model's predictions. An abstention confirms nothing."""
        decode = msgspec.json.Decoder(_Prediction).decode
        predictions: dict[int, _Prediction] = {}
        for index, value in enumerate(messages.values):
            try:
                prediction = decode(value or b"")
            except msgspec.DecodeError, UnicodeDecodeError:
                continue  # another producer's message
            if prediction.prediction is not None and prediction.model == self._settings.model:
                predictions[index] = prediction
        ids = [prediction.id for prediction in predictions.values()]
        return replace(
            DecodedBatch.from_ids(ids, RowKind.LABEL),
            message_indexes=np.fromiter(predictions, np.int64),
            labels=[prediction.prediction for prediction in predictions.values()],
            labellers=dict.fromkeys(range(len(ids)), CONFIRMED_LABELLER),
        )


def _find_positions(
    scanner: TopicScanner, topic: str, cursors: dict[str, int], evicted_until: float
) -> dict[str, int]:
    """Return where to start in each partition of the output `topic`."""
    # No earlier prediction has a record that could be confirmed.
    positions = scanner.get_offsets_at(topic, evicted_until)
    for name, end_offset in scanner.get_end_offsets([topic]).items():
        cursor = cursors.get(CONFIRMATION_CURSOR_PREFIX + name)
        if cursor is not None and cursor <= end_offset:  # else the topic was recreated
            positions[name] = cursor
    return positions
