"""Where a worker resumes. Redis's offsets mark what is learned; the group's, what is published."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from stream_nb.errors import FatalError, RetriableError
from stream_nb.kafka.admin import ClusterClient
from stream_nb.kafka.batch import parse_partition
from stream_nb.kafka.consumer import BatchConsumer
from stream_nb.kafka.offsets import GroupOffset
from stream_nb.kafka.permissions import list_worker_topics
from stream_nb.replication.replica import Replica
from stream_nb.settings import Settings
from stream_nb.store.changelog import PartitionOffset
from stream_nb.worker.sent_history import HistoryRange, find_history, parse_history

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Assignment:
    """The worker's partitions, as of its last seek."""

    #: None is the earliest retained offset.
    start_offsets: dict[str, int | None] = field(default_factory=dict)
    #: Messages below these offsets are replayed: their outputs are already in Kafka.
    published_offsets: dict[str, int] = field(default_factory=dict)
    topic_ids: dict[str, str] = field(default_factory=dict)
    owns_all_partitions: bool = False
    sent_history: dict[str, HistoryRange] = field(default_factory=dict)

    def make_offset(self, partition_name: str, next_offset: int) -> PartitionOffset:
        topic, _ = parse_partition(partition_name)
        return PartitionOffset(next_offset, self.topic_ids.get(topic, ""))


class _AcceptedGap(NamedTuple):
    stored_offset: PartitionOffset
    #: The topic was recreated or truncated, so the group's offset refers to other messages.
    is_log_reset: bool


class OffsetResolver:
    def __init__(self, settings: Settings, consumer: BatchConsumer, cluster: ClusterClient) -> None:
        self._settings = settings
        self._consumer = consumer
        self._cluster = cluster
        self._input_partitions: list[str] = []
        self._accepted_gaps: dict[str, _AcceptedGap] = {}

    def discover_partitions(self) -> None:
        """List the input partitions. Raise if a topic is missing and Kafka does not create it."""
        self._cluster.refresh()
        for use in list_worker_topics(self._settings):
            self._cluster.require_topic(use)
        self._input_partitions = [
            name
            for topic in self._settings.input_topics
            for name in self._cluster.get_partitions(topic)
        ]

    def resolve_initial_offsets(self) -> tuple[dict[str, PartitionOffset], str | None]:
        """Return the offsets, and any instance id to reuse, for a model that is to be created."""
        group_offsets = self._consumer.get_group_offsets(self._input_partitions)
        instance_ids = {offset.instance_id for offset in group_offsets.values()} - {""}
        if self._settings.rebuild:
            # With the group's instance id, a rebuild is an ordinary replay.
            return {}, min(instance_ids, default=None)
        if instance_ids:
            raise self._make_instance_mismatch_error()
        if self._settings.start == "earliest":
            return {}, None
        assignment = Assignment(topic_ids=self._cluster.get_topic_ids(self._settings.input_topics))
        end_offsets = {
            name: assignment.make_offset(name, self._consumer.get_watermarks(name)[1])
            for name in self._input_partitions
        }
        return end_offsets, None

    def resolve_initial_cursors(
        self, initial_offsets: dict[str, PartitionOffset], on_progress: Callable[[], None]
    ) -> dict[str, int]:
        """Return the cursors of the sent rows that a new model must learn first."""
        if self._settings.rebuild:
            return {}
        watermarks = {}
        for name in self._input_partitions:
            if parse_partition(name)[0] in self._settings.input:
                low, high = self._consumer.get_watermarks(name)
                watermarks[name] = (low, initial_offsets.get(name, PartitionOffset(high))[0])
        return find_history(self._settings, watermarks, on_progress)

    def resolve_assignment(self, replica: Replica) -> Assignment:
        """Bring `replica` up to date, and return where to resume each assigned partition."""
        names = sorted(self._consumer.assignment)
        # The group's offsets are read first, because a commit advances them before Redis's.
        group_offsets = self._consumer.get_group_offsets(names)
        replica.catch_up()
        topic_ids = self._cluster.get_topic_ids({parse_partition(name)[0] for name in names})
        start_offsets: dict[str, int | None] = {}
        published_offsets: dict[str, int] = {}
        for name in names:
            stored = replica.offsets.get(name)
            start_offsets[name] = stored.next_offset if stored else None
            published_offsets[name] = self._get_published_offset(
                name, group_offsets.get(name), stored, replica.instance_id
            )
            topic_id = topic_ids.get(parse_partition(name)[0])
            if stored and topic_id and stored.topic_id not in ("", topic_id):
                cause = "the topic was deleted and recreated"
                self._accept_gap(name, stored, cause, is_log_reset=True)
            gap = self._accepted_gaps.get(name)
            if gap and gap.stored_offset == stored:
                start_offsets[name] = None
                if gap.is_log_reset:
                    published_offsets[name] = 0
        replay_ends = {
            name: offset
            for name, offset in published_offsets.items()
            if offset > (start_offsets[name] or 0)
        }
        if replay_ends:
            logger.info(
                "Redis is behind the group: replaying without outputs up to %s.", replay_ends
            )
        owns_all_partitions = start_offsets.keys() >= set(self._input_partitions)
        return Assignment(
            start_offsets,
            published_offsets,
            topic_ids,
            owns_all_partitions,
            parse_history(replica.cursors),
        )

    def handle_out_of_range(self, name: str, stored: PartitionOffset | None) -> None:
        """Accept the gap if --accept-gap allows that, or raise."""
        low, high = self._consumer.get_watermarks(name)
        if stored is None or low <= stored.next_offset <= high:
            raise RetriableError(f"Kafka deleted messages of {name} while they were being read.")
        if stored.next_offset < low:
            cause = f"messages {stored.next_offset} to {low - 1} were deleted unread"
            self._accept_gap(name, stored, cause, is_log_reset=False)
        else:
            self._accept_gap(name, stored, f"Kafka's log ends at {high}", is_log_reset=True)

    def _get_published_offset(
        self,
        name: str,
        group_offset: GroupOffset | None,
        stored: PartitionOffset | None,
        instance_id: str,
    ) -> int:
        if group_offset and group_offset.instance_id:
            if group_offset.instance_id != instance_id and not self._settings.rebuild:
                raise self._make_instance_mismatch_error()
            return group_offset.offset
        if stored and (group_offset or self._settings.start == "earliest"):
            logger.warning(
                "The group's offset for %s expired or was reset. Following Redis, from %d.",
                name,
                stored.next_offset,
            )
        return 0

    def _accept_gap(
        self, name: str, stored: PartitionOffset, cause: str, *, is_log_reset: bool
    ) -> None:
        description = f"The model is at offset {stored.next_offset} of {name}, but {cause}."
        if not self._settings.accept_gap:
            raise FatalError(
                f"{description} Use --accept-gap to resume from the earliest retained message."
            )
        logger.warning("%s Resuming from the earliest retained message.", description)
        self._accepted_gaps[name] = _AcceptedGap(stored, is_log_reset)

    def _make_instance_mismatch_error(self) -> FatalError:
        return FatalError(
            f"The offsets of the group {self._settings.group_id} belong to a model that this Redis "
            "does not hold: Redis was flushed, or --redis is wrong. Correct --redis, restore a "
            "backup, or use --rebuild to replay the retained messages without outputs."
        )
