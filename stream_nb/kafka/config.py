"""librdkafka configuration: tuned defaults, then user settings, then the required settings."""

import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

from stream_nb.errors import UsageError
from stream_nb.kafka.oauth import build_oauth_config
from stream_nb.settings import Settings

type Config = dict[str, Any]

#: Seconds. A worker that dies in a transaction blocks `read_committed` consumers for this long.
TRANSACTION_TIMEOUT = 10

_CLIENT_DEFAULTS: Config = {
    "client.id": "stream-nb",
    "logger": logging.getLogger("stream_nb.librdkafka"),
    "log_level": 2,  # errors are raised and logged once, with their fix
    "socket.nagle.disable": True,
    "reconnect.backoff.max.ms": 1000,
    "retry.backoff.ms": 10,
}
_CONSUMER_DEFAULTS: Config = {
    "group.protocol": "classic",
    # An eager strategy: the rebalance completes only after each worker has finished its commit.
    "partition.assignment.strategy": "range",
    "session.timeout.ms": 10_000,
    "heartbeat.interval.ms": 1000,
    "fetch.queue.backoff.ms": 5,
    "fetch.wait.max.ms": 100,
    # New topics and partitions, such as the repairs topic, are discovered at this interval.
    "topic.metadata.refresh.interval.ms": 3000,
}
_CLASSIC_PROTOCOL_KEYS = (
    "partition.assignment.strategy",
    "session.timeout.ms",
    "heartbeat.interval.ms",
)
_PRODUCER_DEFAULTS: Config = {
    "linger.ms": 1,  # outputs are sent while the offsets request is in flight
    "retry.backoff.ms": 1,  # Kafka rejects a transaction while it completes the previous one
    "partitioner": "murmur2_random",  # the Java producer's partitioner
    "message.max.bytes": 100_000_000,  # leave the size limit to the broker
    "queue.buffering.max.kbytes": 65_536,
}
_KEY_ALIASES = {
    "metadata.broker.list": "bootstrap.servers",
    "request.required.acks": "acks",
    "auto.commit.enable": "enable.auto.commit",
}


class _Requirement(NamedTuple):
    #: None if the key must not be set.
    value: str | None
    #: Why another value is rejected.
    reason: str


def build_consumer_config(settings: Settings) -> Config:
    # Pausing a partition discards its prefetched messages, so they must be few beside its lead.
    prefetch_kibibytes = min(max(settings.remember_size // 16 // 1024, 1024), 32_768)
    defaults = _build_client_defaults(settings, settings.kafka_consumer) | _CONSUMER_DEFAULTS
    defaults["queued.max.messages.kbytes"] = prefetch_kibibytes
    if settings.kafka_consumer.get("group.protocol") == "consumer":
        defaults = {key: defaults[key] for key in defaults if key not in _CLASSIC_PROTOCOL_KEYS}
    requirements = {
        "bootstrap.servers": _Requirement(settings.kafka, "use --kafka"),
        "group.id": _Requirement(
            settings.group_id, "a model's workers must share the group that --model names"
        ),
        "enable.auto.commit": _Requirement(
            "false", "offsets would be committed before their outputs"
        ),
        "isolation.level": _Requirement("read_committed", "aborted messages would be learned"),
        "auto.offset.reset": _Requirement(
            "error", "it would hide lost messages; see --start and --accept-gap"
        ),
        "enable.partition.eof": _Requirement("true", "offsets would stall at transaction markers"),
    }
    return _merge_config(defaults, settings.kafka_consumer, requirements)


def build_producer_config(settings: Settings) -> Config:
    requirements = {
        "bootstrap.servers": _Requirement(settings.kafka, "use --kafka"),
        "enable.idempotence": _Requirement("true", "a retry could duplicate or reorder messages"),
        "acks": _Requirement("all", "an acknowledged message could be lost"),
        "transactional.id": _Requirement(None, "each worker generates its own"),
    }
    defaults = _build_client_defaults(settings, settings.kafka_producer) | _PRODUCER_DEFAULTS
    return _merge_config(defaults, settings.kafka_producer, requirements)


def build_admin_config(settings: Settings) -> Config:
    defaults = _build_client_defaults(settings, settings.kafka_consumer)
    return defaults | settings.kafka_consumer | {"bootstrap.servers": settings.kafka}


def _build_client_defaults(settings: Settings, properties: dict[str, str]) -> Config:
    return _CLIENT_DEFAULTS | build_oauth_config(settings.oauth_callback, properties)


def _merge_config(
    defaults: Config, overrides: dict[str, str], requirements: Mapping[str, _Requirement]
) -> Config:
    """Return the merged configuration, or raise UsageError if an override breaks a requirement."""
    for key, value in overrides.items():
        canonical_key = key.removeprefix("topic.")
        requirement = requirements.get(_KEY_ALIASES.get(canonical_key, canonical_key))
        if requirement is None:
            continue
        normalized_value = "all" if value == "-1" else value.lower()
        if requirement.value is None or normalized_value != requirement.value.lower():
            raise UsageError(
                f"The Kafka setting {key}={value} is not allowed: {requirement.reason}. Remove it."
            )
    required = {key: value for key, (value, _) in requirements.items() if value is not None}
    return defaults | overrides | required
