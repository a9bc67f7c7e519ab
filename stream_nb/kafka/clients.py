"""Client creation, connection monitoring, and translation of librdkafka errors."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import Lock
from typing import Any

from confluent_kafka import Consumer, KafkaError, KafkaException

from stream_nb.errors import FatalError, RetriableError, UsageError
from stream_nb.kafka.config import Config
from stream_nb.kafka.permissions import Operation

#: Seconds to wait for a request that a healthy cluster answers immediately.
REQUEST_TIMEOUT = 5.0

_pinned_clients: list[object] = []
_pin_lock = Lock()


def create_client[Client](client_type: Callable[[Config], Client], config: Config) -> Client:
    try:
        client = client_type(config)
    except KafkaException as error:
        if "oauth_cb" in config and error.args[0].code() != KafkaError._INVALID_ARG:
            raise RetriableError(
                f"--oauth-callback gave no token ({error.args[0].str()}). It takes the text of "
                "sasl.oauthbearer.config, and returns a token and its expiry in Unix seconds."
            ) from error
        raise UsageError(f"Invalid Kafka setting: {error.args[0].str()}") from error
    if "oauth_cb" in config and not isinstance(client, Consumer):  # a consumer is closed explicitly
        _pin_client(client)
    return client


def _pin_client(client: object) -> None:
    """Keep `client` from the garbage collector, and free the pinned clients that are unused.

    A token callback runs on its client's own thread. If a collection there destroyed that client,
    librdkafka would abort the process.
    """
    with _pin_lock:
        references = [weakref.ref(pinned) for pinned in _pinned_clients]
        _pinned_clients[:] = [client]
        for reference in references:
            if (used_client := reference()) is not None:
                _pinned_clients.append(used_client)


@contextmanager
def translate_errors(action: str, operation: Operation = "READ") -> Iterator[None]:
    """Re-raise a KafkaException as this package's error. `action` completes "while ..."."""
    try:
        yield
    except KafkaException as error:
        raise translate_error(error.args[0], action, operation) from error


def translate_error(error: KafkaError, action: str, operation: Operation = "READ") -> Exception:
    """`operation` is the permission that `action` needs on its topics."""
    if error.code() == KafkaError._FATAL:
        return FatalError(
            f"The Kafka client cannot continue: {error.str()}. If it was fenced, give each worker "
            "its own group.instance.id."
        )
    if error.code() == KafkaError.GROUP_AUTHORIZATION_FAILED:
        return FatalError(
            "Kafka denies this user the group stream-nb.<model>. Grant READ on that group."
        )
    hint = ""
    if error.code() == KafkaError.TOPIC_AUTHORIZATION_FAILED:
        hint = f" Grant {operation} on the topic."
    elif error.code() == KafkaError.TRANSACTIONAL_ID_AUTHORIZATION_FAILED:
        hint = " Grant WRITE on the transactional ids that start with stream-nb.<model>."
    return RetriableError(f"Kafka failed while {action}: {error.str()}.{hint}")


class ConnectionMonitor:
    """A client's `error_cb`. It keeps the cause that a timed-out request does not report."""

    def __init__(self, bootstrap_servers: str) -> None:
        self._bootstrap_servers = bootstrap_servers
        self._last_error: KafkaError | None = None
        self._fatal_error: KafkaError | None = None
        self._has_connected = False
        self._is_down = False

    def __call__(self, error: KafkaError) -> None:
        if error.code() == KafkaError._ALL_BROKERS_DOWN:
            self._is_down = True
        elif error.fatal() or error.code() == KafkaError._FATAL:
            self._fatal_error = KafkaError(KafkaError._FATAL, error.str())
        else:
            self._last_error = error

    @property
    def is_down(self) -> bool:
        """Whether all brokers have been unreachable since the last `reset`."""
        return self._is_down

    def reset(self) -> None:
        self._is_down = False

    def raise_if_fatal(self) -> None:
        """Raise FatalError if the client has failed permanently."""
        if self._fatal_error is not None:
            raise translate_error(self._fatal_error, "reading")

    def fetch_metadata(self, client: Any) -> Any:
        """Return the cluster's metadata, or raise an error that names why it is unavailable."""
        try:
            metadata = client.list_topics(timeout=REQUEST_TIMEOUT)
        except KafkaException as error:
            client.poll(0)
            cause = self._last_error or error.args[0]
            if cause.code() == KafkaError._AUTHENTICATION and not self._has_connected:
                raise UsageError(
                    f"Kafka rejected the login ({cause.str()}). Check the sasl.* settings."
                ) from error
            raise RetriableError(
                f"Kafka does not answer at {self._bootstrap_servers} ({cause.str()}). "
                "Start it, or check --kafka and the security settings."
            ) from error
        self._has_connected = True
        return metadata
