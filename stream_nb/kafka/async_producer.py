"""A producer for asyncio, whose callers each wait for their own messages' acknowledgments."""

import asyncio
import logging
from collections.abc import Sequence
from concurrent.futures import Future
from threading import Event, Thread
from typing import NamedTuple

from confluent_kafka import KafkaError, KafkaException, Producer

from stream_nb.errors import FatalError, InvalidMessageError, RetriableError
from stream_nb.kafka.clients import ConnectionMonitor, create_client, translate_error
from stream_nb.kafka.config import build_producer_config
from stream_nb.messages.batch import Headers
from stream_nb.settings import Settings, mask_secrets

logger = logging.getLogger(__name__)

#: Seconds after which a message that Kafka has not acknowledged fails.
DELIVERY_TIMEOUT = 5
#: librdkafka checks its timeouts once a second.
_REPORT_TIMEOUT = DELIVERY_TIMEOUT + 2
_POLL_TIMEOUT = 0.25
_RETRY_INTERVAL = 1.0


class OutgoingMessage(NamedTuple):
    value: bytes
    key: bytes | None
    headers: Headers


class AsyncProducer:
    """Idempotent, without transactions. A thread receives the delivery reports and reconnects."""

    def __init__(self, settings: Settings) -> None:
        """Raise UsageError if a Kafka setting is invalid. Kafka may be unavailable."""
        self._settings = settings
        self._create_producer()
        #: Set while Kafka is known to be unavailable, so that nothing is queued for it.
        self._outage_message: str | None = None
        self._stop_requested = Event()
        self._thread = Thread(target=self._poll_producer, name="producer", daemon=True)
        self._thread.start()

    @property
    def is_available(self) -> bool:
        return self._outage_message is None

    async def deliver_messages(self, topic: str, messages: Sequence[OutgoingMessage]) -> None:
        """Return once Kafka has all of `messages`. After an error it may have some of them.

        Raise InvalidMessageError if one is too large for `topic`, or else RetriableError.
        """
        if outage_message := self._outage_message:
            raise RetriableError(outage_message)
        delivery = _Delivery(len(messages))
        producer = self._producer
        try:
            for value, key, headers in messages:
                producer.produce(topic, value, key, on_delivery=delivery, headers=list(headers))
            async with asyncio.timeout(_REPORT_TIMEOUT):
                error = await asyncio.wrap_future(delivery.first_error)
        except KafkaException as exception:
            error = exception.args[0]
        except BufferError:
            error = KafkaError(KafkaError._QUEUE_FULL)
        except TimeoutError:
            error = KafkaError(KafkaError._MSG_TIMED_OUT)
        if error is None:
            return
        if error.code() == KafkaError.MSG_SIZE_TOO_LARGE:
            detail = f"the message is larger than the max.message.bytes of the topic '{topic}'"
            raise InvalidMessageError("too-large", detail)
        raise RetriableError(str(translate_error(error, f"writing to '{topic}'", "WRITE")))

    def close(self) -> None:
        """Stop the thread. A message that is still queued has not been confirmed to its caller."""
        self._stop_requested.set()
        self._thread.join(2 * _POLL_TIMEOUT)

    def _create_producer(self) -> None:
        connection = ConnectionMonitor(self._settings.kafka)
        defaults = {"message.timeout.ms": DELIVERY_TIMEOUT * 1000}
        config = defaults | build_producer_config(self._settings) | {"error_cb": connection}
        self._producer = create_client(Producer, config)
        self._connection = connection

    def _poll_producer(self) -> None:
        is_connected = False
        while not self._stop_requested.is_set():
            try:
                if not is_connected or self._connection.is_down:
                    self._check_connection()
                    is_connected = True
                self._producer.poll(_POLL_TIMEOUT)
                self._connection.raise_if_fatal()
            except (RetriableError, FatalError, KafkaException) as error:
                is_connected = False
                if self.is_available:
                    logger.warning("Requests that must be recorded fail. %s", error)
                self._outage_message = mask_secrets(str(error))
                self._stop_requested.wait(_RETRY_INTERVAL)

    def _check_connection(self) -> None:
        try:
            self._connection.raise_if_fatal()
        except FatalError:
            self._create_producer()
        self._connection.reset()
        self._connection.fetch_metadata(self._producer)
        if not self.is_available:
            logger.info("Kafka is available again.")
        self._outage_message = None


class _Delivery:
    """The delivery callback of one call's messages. Only the polling thread calls it."""

    def __init__(self, message_count: int) -> None:
        self._pending_count = message_count
        #: Its result is None if all messages were delivered.
        self.first_error: Future[KafkaError | None] = Future()
        self.first_error.set_running_or_notify_cancel()  # a timeout must not cancel it

    def __call__(self, error: KafkaError | None, _message: object) -> None:
        self._pending_count -= 1
        if (error is not None or not self._pending_count) and not self.first_error.done():
            self.first_error.set_result(error)
