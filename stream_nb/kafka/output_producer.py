"""The first phase of a commit: a batch's outputs and the group's offsets are written to Kafka."""

import secrets
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from threading import Thread
from typing import Any

import numpy as np
from confluent_kafka import KafkaError, KafkaException, Producer, TopicPartition

from stream_nb.errors import FatalError, InvalidMessageError, RetriableError, UsageError
from stream_nb.kafka.batch import OutputBatch
from stream_nb.kafka.batch_producer import BatchProducer, FailedBatch
from stream_nb.kafka.clients import (
    REQUEST_TIMEOUT,
    ConnectionMonitor,
    create_client,
    translate_error,
)
from stream_nb.kafka.config import TRANSACTION_TIMEOUT, Config, build_producer_config
from stream_nb.kafka.offsets import make_commit_offsets
from stream_nb.native.arrays import Int64Array
from stream_nb.settings import Settings

_TRANSACTIONS_DENIED_CODES = (
    KafkaError.TRANSACTIONAL_ID_AUTHORIZATION_FAILED,
    KafkaError.CLUSTER_AUTHORIZATION_FAILED,
    KafkaError.UNSUPPORTED_VERSION,
    KafkaError.UNSUPPORTED_FOR_MESSAGE_FORMAT,
    KafkaError._UNSUPPORTED_FEATURE,
)
_AT_LEAST_ONCE_HINT = "or disable transactions with --delivery at-least-once"


class OutputProducer:
    def __init__(self, settings: Settings) -> None:
        self._group_id = settings.group_id
        self._output_topic = settings.output
        self.is_transactional = settings.delivery == "exactly-once"
        defaults: Config = {"batch.size": 1_000_000, "error_cb": ConnectionMonitor(settings.kafka)}
        if self.is_transactional:
            defaults["transactional.id"] = f"{settings.group_id}.{secrets.token_hex(8)}"
            defaults["transaction.timeout.ms"] = TRANSACTION_TIMEOUT * 1000
        else:
            defaults["message.timeout.ms"] = TRANSACTION_TIMEOUT * 1000
        self._config = defaults | build_producer_config(settings)
        timeout_key = "transaction.timeout.ms" if self.is_transactional else "message.timeout.ms"
        #: Seconds after which Kafka gives a batch's outputs up.
        self.timeout = _parse_milliseconds(timeout_key, self._config[timeout_key])
        self._call_timeout = max(self.timeout, TRANSACTION_TIMEOUT)
        self._producer: BatchProducer | None = None

    def reopen(self) -> None:
        """Replace the client. After an outage, the old one may wait for a broker that has left."""
        self.close()
        self._ensure_producer()

    def close(self) -> None:
        """Abort any open transaction, so that consumers need not wait for its timeout."""
        producer = self._producer
        self._producer = None
        if producer is not None:
            with suppress(KafkaException):
                if self.is_transactional:
                    producer.abort_transaction(REQUEST_TIMEOUT)
            producer.purge()
            with suppress(KafkaException):  # a fenced producer raises its error once more
                producer.poll(0)

    def publish(
        self,
        outputs: list[OutputBatch],
        offsets: dict[str, int],
        group_metadata: Any,
        instance_id: str,
    ) -> None:
        """Return once `outputs` are durable. A message that Kafka rejects as too large is shrunk.

        A transaction also commits `offsets`. Without one, the caller must commit them afterwards.
        """
        partitions = make_commit_offsets(offsets, instance_id) if self.is_transactional else []
        while outputs or partitions:
            producer = self._ensure_producer()
            try:
                self._try_publish(producer, outputs, partitions, group_metadata)
                return
            except KafkaException as error:
                self.close()
                failures = producer.collect_failures()
                if not any(_find_too_large(failure).size for failure in failures):
                    topics = ", ".join(f"'{batch.topic}'" for batch in outputs)
                    action = f"publishing to {topics}" if outputs else "committing offsets"
                    raise translate_error(error.args[0], action, "WRITE") from error
            outputs = self._reduce_rejected_sizes(outputs, failures)

    def _ensure_producer(self) -> BatchProducer:
        """Return the client. Creating one ends any transaction that its predecessor left open."""
        if self._producer is None:
            producer = create_client(BatchProducer, self._config)
            try:
                if self.is_transactional:
                    producer.init_transactions(TRANSACTION_TIMEOUT)
            except KafkaException as error:
                raise self._translate_init_error(error.args[0]) from error
            with suppress(KafkaException):  # prefetch the metadata for the first prediction
                producer.list_topics(self._output_topic, timeout=REQUEST_TIMEOUT)
            self._producer = producer
        return self._producer

    def _translate_init_error(self, error: KafkaError) -> Exception:
        if error.code() in _TRANSACTIONS_DENIED_CODES:
            return FatalError(
                f"Kafka denies transactions ({error.str()}). Grant WRITE on the transactional ids "
                f"that start with '{self._group_id}.', {_AT_LEAST_ONCE_HINT}."
            )
        return RetriableError(
            f"Kafka did not start transactions ({error.str()}). If this persists, check the "
            f"broker's transaction.state.log.replication.factor, {_AT_LEAST_ONCE_HINT}."
        )

    def _try_publish(
        self,
        producer: BatchProducer,
        outputs: list[OutputBatch],
        partitions: list[TopicPartition],
        group_metadata: Any,
    ) -> None:
        if self.is_transactional:
            producer.begin_transaction()
        for batch in outputs:
            producer.enqueue_batch(batch)
        if partitions:
            _send_offsets(producer, partitions, group_metadata, self._call_timeout)
        # A message that was never enqueued does not fail the transaction by itself.
        _raise_on_failure(producer)
        if self.is_transactional:
            producer.commit_transaction(self._call_timeout)
        elif producer.flush(self._call_timeout + REQUEST_TIMEOUT):
            raise KafkaException(KafkaError(KafkaError._MSG_TIMED_OUT))
        _raise_on_failure(producer)

    def _reduce_rejected_sizes(
        self, outputs: list[OutputBatch], failures: list[FailedBatch]
    ) -> list[OutputBatch]:
        """Shrink the messages that were rejected individually, or else the producer's `batch.size`.

        Kafka rejects a whole record batch without identifying the message that is too large.
        """
        rejected = [
            (size, failure.batch)
            for failure in failures
            for size in failure.batch.sizes[_find_too_large(failure)].tolist()
        ]
        batch_size = int(self._config["batch.size"])
        if len(rejected) > 1:
            rejected = [(size, batch) for size, batch in rejected if size >= batch_size]
        if not rejected:
            if batch_size == 1:
                raise RetriableError(
                    "Kafka rejects messages as too large. Raise max.message.bytes."
                )
            self._config["batch.size"] = max(1, batch_size // 4)
            return outputs
        min_size, rejected_batch = min(rejected, key=lambda entry: entry[0])
        try:
            shrunk_batch = rejected_batch.shrink_messages(min_size)
        except InvalidMessageError as error:
            raise RetriableError(f"{error}. Raise its max.message.bytes.") from error
        return [shrunk_batch if batch is rejected_batch else batch for batch in outputs]


def _parse_milliseconds(key: str, value: str | int) -> float:
    """Return `value` in seconds. librdkafka takes 0 as no timeout, which a commit cannot have."""
    if not str(value).isdecimal():
        raise UsageError(f"The Kafka setting {key}={value} must be an integer.")
    return int(value) / 1000 or TRANSACTION_TIMEOUT


def _find_too_large(failure: FailedBatch) -> Int64Array:
    return np.flatnonzero(failure.error_codes == KafkaError.MSG_SIZE_TOO_LARGE)


def _raise_on_failure(producer: BatchProducer) -> None:
    for failure in producer.collect_failures():
        raise KafkaException(failure.first_error)


def check_producer(settings: Settings) -> None:
    """Start a producer as a worker would, or raise. Its new transactional id fences no worker."""
    overrides = settings.kafka_producer | {"allow.auto.create.topics": "false"}
    producer = OutputProducer(replace(settings, kafka_producer=overrides))
    producer.reopen()
    producer.close()


def _send_offsets(
    producer: Producer, partitions: list[TopicPartition], group_metadata: Any, timeout: float
) -> None:
    """Add the offsets to the transaction, and enforce `timeout`.

    librdkafka ignores the timeout while it waits for the group coordinator, possibly forever:
    https://github.com/confluentinc/librdkafka/issues/5456
    """
    future: Future[None] = Future()

    def send_offsets() -> None:
        try:
            producer.send_offsets_to_transaction(partitions, group_metadata, timeout)
            future.set_result(None)
        except Exception as error:
            future.set_exception(error)

    Thread(target=send_offsets, name="offsets", daemon=True).start()
    try:
        future.result(timeout + 1)
    except TimeoutError:
        error = KafkaError(KafkaError._TIMED_OUT, "the group coordinator did not answer")
        raise KafkaException(error) from None
