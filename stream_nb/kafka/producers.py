"""Producers for the commands that write to a worker's input topics."""

from confluent_kafka import KafkaError

from stream_nb.errors import FatalError
from stream_nb.kafka.batch import ANY_PARTITION, OutputBatch
from stream_nb.kafka.batch_producer import BatchProducer
from stream_nb.kafka.clients import (
    REQUEST_TIMEOUT,
    ConnectionMonitor,
    create_client,
    translate_errors,
)
from stream_nb.kafka.config import TRANSACTION_TIMEOUT, build_producer_config
from stream_nb.kafka.offsets import UNKNOWN_TOPIC_CODES
from stream_nb.messages.batch import Headers
from stream_nb.settings import Settings

#: Seconds. A blocking call does not handle signals, so `flush` is called in short steps.
_FLUSH_STEP = 0.2
_REPLAY_MESSAGE_TIMEOUT = 6 * TRANSACTION_TIMEOUT
_HINTS_BY_ERROR_CODE = {
    KafkaError.MSG_SIZE_TOO_LARGE: " Raise its max.message.bytes.",
    KafkaError.TOPIC_AUTHORIZATION_FAILED: " Grant WRITE on it, and CREATE if it does not exist.",
    **dict.fromkeys(UNKNOWN_TOPIC_CODES, " Create that topic."),
}


class MessageProducer:
    """An idempotent producer without transactions. A failed delivery raises FatalError."""

    def __init__(self, settings: Settings) -> None:
        connection = ConnectionMonitor(settings.kafka)
        defaults = {"message.timeout.ms": 30_000}
        config = defaults | build_producer_config(settings) | {"error_cb": connection}
        self.producer = create_client(BatchProducer, config)
        connection.fetch_metadata(self.producer)

    def send(
        self,
        topic: str,
        value: bytes | None,
        key: bytes | None = None,
        headers: Headers | None = None,
    ) -> None:
        self.send_batch(topic, [value], [key], [headers])

    def send_batch(
        self,
        topic: str,
        values: list[bytes | None],
        keys: list[bytes | None],
        headers: list[Headers | None],
        partition: int = ANY_PARTITION,
    ) -> None:
        """Enqueue the messages, blocking while the producer's queue is full."""
        self.send_output(OutputBatch.from_items(topic, values, keys, headers, partition=partition))

    def send_output(self, batch: OutputBatch) -> None:
        with translate_errors(f"sending to '{batch.topic}'", "WRITE"):
            self.producer.enqueue_batch(batch)
            self.producer.poll(0)
        _raise_on_failure(self.producer)

    def flush(self) -> None:
        """Wait until every message is delivered, or raise."""
        with translate_errors("sending", "WRITE"):
            _flush_producer(self.producer)


class ReplayProducer:
    """Replays dead letters. A new instance fences any other of the same model."""

    def __init__(self, settings: Settings) -> None:
        self._is_transactional = settings.delivery == "exactly-once"
        config = build_producer_config(settings) | {
            "message.timeout.ms": _REPLAY_MESSAGE_TIMEOUT * 1000,
            "error_cb": ConnectionMonitor(settings.kafka),
        }
        if self._is_transactional:
            config["transactional.id"] = f"{settings.group_id}.replay"
        self._producer = create_client(BatchProducer, config)
        if self._is_transactional:
            with translate_errors("starting transactions (--delivery at-least-once uses none)"):
                self._producer.init_transactions(TRANSACTION_TIMEOUT)

    def send(self, batches: list[OutputBatch], progress_marker: OutputBatch) -> None:
        """Send `batches`, then `progress_marker`: atomically, if transactions are enabled."""
        with translate_errors("replaying", "WRITE"):
            if not self._is_transactional:
                self._deliver_batches(batches)
                self._deliver_batches([progress_marker])
                return
            self._producer.begin_transaction()
            try:
                self._deliver_batches([*batches, progress_marker])
            except BaseException:
                # An open transaction would block the workers until it timed out.
                self._producer.abort_transaction(REQUEST_TIMEOUT)
                raise
            self._producer.commit_transaction(TRANSACTION_TIMEOUT)

    def _deliver_batches(self, batches: list[OutputBatch]) -> None:
        for batch in batches:
            self._producer.enqueue_batch(batch)
        _flush_producer(self._producer)


def _flush_producer(producer: BatchProducer) -> None:
    while producer.flush(_FLUSH_STEP):
        _raise_on_failure(producer)
    _raise_on_failure(producer)


def _raise_on_failure(producer: BatchProducer) -> None:
    for failure in producer.collect_failures():
        error = failure.first_error
        raise FatalError(
            f"Kafka did not accept a message for '{failure.batch.topic}': {error.str()}."
            + _HINTS_BY_ERROR_CODE.get(error.code(), "")
        )
