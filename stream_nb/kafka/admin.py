"""Cluster and topic metadata. Managed clusters deny much of it, so most of it is optional."""

import time
from collections.abc import Iterable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from confluent_kafka import KafkaError, KafkaException, TopicCollection
from confluent_kafka.admin import (  # type: ignore[attr-defined]
    AdminClient,
    ConfigResource,
    ResourceType,
)
from confluent_kafka.cimpl import NewTopic

from stream_nb.errors import FatalError, RetriableError
from stream_nb.kafka.batch import format_partition
from stream_nb.kafka.clients import (
    REQUEST_TIMEOUT,
    ConnectionMonitor,
    create_client,
    translate_errors,
)
from stream_nb.kafka.config import build_admin_config
from stream_nb.kafka.permissions import TopicUse, describe_denial
from stream_nb.settings import Settings

_ZERO_TOPIC_ID = "AAAAAAAAAAAAAAAAAAAAAA"
_DENIAL_CODES = (KafkaError.TOPIC_AUTHORIZATION_FAILED, KafkaError.GROUP_AUTHORIZATION_FAILED)
#: Seconds within which a topic that is being created appears in the metadata.
_TOPIC_CREATION_TIMEOUT = 2.0
_TOPIC_POLL_INTERVAL = 0.05
#: Kafka has no request for its version. This broker setting was added in 4.3.0.
_KAFKA_4_3_CONFIG_KEY = "cordoned.log.dirs"


@dataclass(frozen=True)
class TopicDescription:
    #: As `topic:partition`. Empty if the topic does not exist, or access to it is denied.
    partitions: list[str]
    is_denied: bool
    is_compacted: bool


class ClusterClient:
    def __init__(self, settings: Settings, *, create_topics: bool = False) -> None:
        """Connect, or raise. `create_topics` lets a lookup auto-create a missing topic."""
        self._group_id = settings.group_id
        self._connection = ConnectionMonitor(settings.kafka)
        overrides = {"error_cb": self._connection, "allow.auto.create.topics": create_topics}
        self._admin = create_client(AdminClient, build_admin_config(settings) | overrides)
        self.refresh()

    def refresh(self) -> None:
        """Fetch the list of brokers and topics again. Raise if Kafka does not answer."""
        metadata = self._connection.fetch_metadata(self._admin)
        self._topics: dict[str, Any] = dict(metadata.topics)
        self.broker_ids: list[int] = sorted(metadata.brokers)
        # librdkafka's mock cluster never answers requests about topics, groups and configuration.
        self._has_admin_api = not str(metadata.cluster_id).startswith("mockCluster")

    @property
    def topic_names(self) -> list[str]:
        return list(self._topics)

    def has_topic(self, topic: str) -> bool:
        return topic in self._topics

    def get_partitions(self, topic: str) -> list[str]:
        """Return the topic's partition names as of the last `refresh` or `look_up_topic`."""
        partitions = self._topics[topic].partitions if self.has_topic(topic) else ()
        return [format_partition(topic, partition) for partition in sorted(partitions)]

    def look_up_topic(self, topic: str) -> KafkaError | None:
        """Request the topic's metadata by name. Return the error for it, if there is one."""
        with translate_errors(f"looking up the topic '{topic}'"):
            metadata = self._admin.list_topics(topic, timeout=REQUEST_TIMEOUT).topics[topic]
        if metadata.partitions:
            self._topics[topic] = metadata
        error: KafkaError | None = metadata.error
        return error

    def require_topic(self, use: TopicUse) -> None:
        """Return once the topic exists. Otherwise raise an error that names it and the fix."""
        deadline = time.monotonic() + _TOPIC_CREATION_TIMEOUT
        while not self.has_topic(use.topic):
            error = self.look_up_topic(use.topic)
            if error is not None and error.code() in _DENIAL_CODES:
                # A worker pauses for an output, as it does when a write is denied.
                raise (FatalError if use.operation == "READ" else RetriableError)(
                    f"{describe_denial(use)} Create the topic if it does not exist."
                )
            if not self.has_topic(use.topic):
                if time.monotonic() > deadline:
                    raise RetriableError(
                        f"The topic '{use.topic}' (for {use.purpose}) does not exist, and Kafka "
                        "does not create it on first use. Create it."
                    )
                time.sleep(_TOPIC_POLL_INTERVAL)

    def find_denied_uses(self, uses: list[TopicUse]) -> list[TopicUse]:
        """Return those of `uses` that Kafka reports as denied. No topic is created."""
        if not self._has_admin_api:
            return []
        futures = self._admin.describe_topics(
            TopicCollection(sorted({use.topic for use in uses})),
            include_authorized_operations=True,
            request_timeout=REQUEST_TIMEOUT,
        )
        return [use for use in uses if _is_denied(futures[use.topic], use.operation)]

    def is_group_denied(self) -> bool:
        """Return whether Kafka reports that this user lacks READ on the model's group."""
        if not self._has_admin_api:
            return False
        futures = self._admin.describe_consumer_groups(
            [self._group_id], include_authorized_operations=True, request_timeout=REQUEST_TIMEOUT
        )
        return _is_denied(futures[self._group_id], "READ")

    def get_version_warning(self) -> str | None:
        """Return a warning if the broker is visibly a version that may lose transactions."""
        broker_id = str(self.broker_ids[0])
        if self._get_config(ResourceType.BROKER, broker_id, _KAFKA_4_3_CONFIG_KEY) is None:
            return None
        return (
            "The broker is Kafka 4.3 or later. Versions 4.3.0 to 4.4.0 can lose transaction "
            "markers when they restart (KAFKA-20734), which loses or repeats outputs. Clients "
            "cannot see the exact version: check it, and use 4.2 or a fixed release."
        )

    def describe_topic(self, topic: str) -> TopicDescription:
        error = self.look_up_topic(topic)
        policy = self._get_config(ResourceType.TOPIC, topic, "cleanup.policy") or ""
        return TopicDescription(
            self.get_partitions(topic),
            is_denied=error is not None and error.code() == KafkaError.TOPIC_AUTHORIZATION_FAILED,
            is_compacted="compact" in policy,
        )

    def get_auto_create_enabled(self) -> bool | None:
        """Return whether the broker creates topics on first use, or None if that is unknown."""
        broker_id = str(self.broker_ids[0])
        value = self._get_config(ResourceType.BROKER, broker_id, "auto.create.topics.enable")
        return None if value is None else value == "true"

    def get_topic_ids(self, topics: Iterable[str]) -> dict[str, str]:
        """Return the ids that Kafka reports. Only its id shows that a topic was recreated."""
        topic_ids: dict[str, str] = {}
        if self._has_admin_api and (names := list(topics)):
            futures = self._admin.describe_topics(
                TopicCollection(names), request_timeout=REQUEST_TIMEOUT
            )
            for topic, future in futures.items():
                with suppress(KafkaException):
                    topic_ids[topic] = str(future.result().topic_id)
        return {topic: value for topic, value in topic_ids.items() if value != _ZERO_TOPIC_ID}

    def get_member_topics(self) -> list[set[str]] | None:
        """Return the topics assigned to each member of the model's group, or None if unknown."""
        if not self._has_admin_api:
            return None
        futures = self._admin.describe_consumer_groups(
            [self._group_id], request_timeout=REQUEST_TIMEOUT
        )
        try:
            members = futures[self._group_id].result().members
        except KafkaException as error:
            return [] if error.args[0].code() == KafkaError.GROUP_ID_NOT_FOUND else None
        return [
            {partition.topic for partition in member.assignment.topic_partitions}
            for member in members
        ]

    def ensure_topic(self, use: TopicUse) -> None:
        """Create a topic with one partition and unlimited retention, unless it exists.

        Raise FatalError if `use` or the creation is denied. Another failure is ignored, because
        producing may still create the topic.
        """
        if self.find_denied_uses([use]):
            raise FatalError(f"{describe_denial(use)} Until it exists, also grant CREATE.")
        if self._has_admin_api and not self.has_topic(use.topic):
            config = {"retention.ms": "-1", "retention.bytes": "-1"}
            futures = self._admin.create_topics(
                [NewTopic(use.topic, 1, config=config)], request_timeout=REQUEST_TIMEOUT
            )
            try:
                futures[use.topic].result()
            except KafkaException as error:
                if error.args[0].code() in _DENIAL_CODES:
                    raise FatalError(
                        f"The topic '{use.topic}' (for {use.purpose}) does not exist. Grant CREATE "
                        "on it, or create it with retention.ms=-1."
                    ) from error

    def _get_config(self, resource_type: Any, name: str, key: str) -> str | None:
        if self._has_admin_api:
            resource = ConfigResource(resource_type, name)
            futures = self._admin.describe_configs([resource], request_timeout=REQUEST_TIMEOUT)
            with suppress(KafkaException, KeyError):
                return str(futures[resource].result()[key].value)
        return None


def _is_denied(future: Future[Any], operation: str) -> bool:
    """Return whether a topic's or a group's description shows that `operation` is denied."""
    try:
        operations = {item.name for item in future.result().authorized_operations or ()}
    except KafkaException as error:
        return error.args[0].code() in _DENIAL_CODES
    # The request succeeded, so a list without DESCRIBE is from a broker that does not report them.
    return "DESCRIBE" in operations and operation not in operations
