"""A producer that takes columnar batches, without a Python object per message."""

from typing import NamedTuple

import numpy as np
from confluent_kafka import KafkaError, Producer

from stream_nb.kafka import librdkafka
from stream_nb.kafka.batch import OutputBatch
from stream_nb.kafka.config import Config
from stream_nb.native.arrays import Int32Array

_QUEUE_FULL_BACKOFF = 0.01


class FailedBatch(NamedTuple):
    batch: OutputBatch
    #: By message: 0 if it was delivered or is still pending.
    error_codes: Int32Array

    @property
    def first_error(self) -> KafkaError:
        return KafkaError(int(self.error_codes[np.flatnonzero(self.error_codes)[0]]))


class BatchProducer(Producer):
    """`enqueue_batch` replaces `produce`. `poll`, `flush` and transactions work as usual."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        librdkafka.record_deliveries_in_place(self)
        #: librdkafka writes to each array of statuses until none of them is pending.
        self._in_flight: list[tuple[OutputBatch, Int32Array]] = []

    def enqueue_batch(self, batch: OutputBatch) -> None:
        """Enqueue every message, in order, blocking while the queue is full."""
        statuses = np.full(len(batch), librdkafka.DELIVERY_PENDING, np.int32)
        self._in_flight.append((batch, statuses))
        client = librdkafka.get_client_handle(self)
        topic_name = np.frombuffer(f"{batch.topic}\0".encode(), np.uint8)
        columns = batch.values.spans, batch.keys.spans, batch.headers.spans
        index = 0
        while True:
            index = librdkafka.produce_messages(
                client, topic_name, batch.partition, columns, statuses, index
            )
            if index == len(batch):
                return
            self.poll(_QUEUE_FULL_BACKOFF)

    def collect_failures(self) -> list[FailedBatch]:
        """Return the batches with a reported failure, and release those that were delivered."""
        failures = []
        incomplete: list[tuple[OutputBatch, Int32Array]] = []
        for batch, statuses in self._in_flight:
            is_pending = statuses == librdkafka.DELIVERY_PENDING
            error_codes = np.where(is_pending, 0, statuses)
            if error_codes.any():
                failures.append(FailedBatch(batch, error_codes))
            if statuses.any():
                incomplete.append((batch, statuses))
        self._in_flight = incomplete
        return failures
