"""The worker's consumer: a member of the model's group that reads from explicit offsets."""

import logging
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

import numpy as np
from confluent_kafka import (
    OFFSET_BEGINNING,
    OFFSET_END,
    Consumer,
    KafkaError,
    KafkaException,
    TopicPartition,
)

from stream_nb.errors import FatalError, RetriableError
from stream_nb.kafka.batch import get_next_offsets, parse_partition
from stream_nb.kafka.clients import (
    ConnectionMonitor,
    create_client,
    translate_error,
    translate_errors,
)
from stream_nb.kafka.config import build_consumer_config
from stream_nb.kafka.message_queue import MessageQueue
from stream_nb.kafka.offsets import (
    UNKNOWN_TOPIC_CODES,
    GroupOffset,
    fetch_group_offsets,
    fetch_watermarks,
    get_partition_name,
    make_commit_offsets,
    make_topic_partition,
    resolve_logical_offset,
)
from stream_nb.kafka.ordering import TimestampMerger
from stream_nb.kafka.permissions import describe_denial, get_repairs_use
from stream_nb.kafka.progress import ProgressMonitor
from stream_nb.messages.batch import MessageBatch
from stream_nb.settings import Settings

logger = logging.getLogger(__name__)

MAX_BATCH_MESSAGES = 40_000
_MAX_BATCH_BYTES = 16 * 2**20
_POLL_TIMEOUT = 0.1
#: Seconds. The progress check blocks the poll loop, so it does not wait for a missing leader.
_PROGRESS_REQUEST_TIMEOUT = 2.0


class ConsumedBatch(NamedTuple):
    messages: MessageBatch
    #: One batch for each message of the repairs topic.
    repairs: list[MessageBatch]
    #: The partitions that were read to their end offset, which may follow transaction markers.
    end_offsets: dict[str, int]
    #: The group's generation, or None if nothing was read. Kafka rejects a stale one in a commit.
    group_metadata: Any
    #: More messages have already been fetched.
    has_backlog: bool


class OffsetOutOfRangeError(Exception):
    """Kafka does not have the offset from which a partition was to be read."""

    def __init__(self, partition_name: str) -> None:
        super().__init__(partition_name)
        self.partition_name = partition_name


class BatchConsumer:
    def __init__(self, settings: Settings, before_revoke: Callable[[], object]) -> None:
        """`before_revoke` runs inside a read, before partitions are lost. It must not raise."""
        self._settings = settings
        self._before_revoke = before_revoke
        self._connection = ConnectionMonitor(settings.kafka)
        config = build_consumer_config(settings)
        strategy = config.get("partition.assignment.strategy", "cooperative")
        self._is_cooperative = "cooperative" in strategy
        self._consumer: Any = create_client(Consumer, config | {"error_cb": self._connection})
        self._queue = MessageQueue(self._consumer)
        # A batch, and the lead of one partition over another, are fractions of the record store.
        self._max_batch_bytes = min(_MAX_BATCH_BYTES, settings.remember_size // 16)
        self._max_lead_bytes = settings.remember_size // 8
        self._merger = TimestampMerger((), self._max_lead_bytes)
        self._progress = ProgressMonitor({}, self._fetch_end_offsets)
        self._paused_partitions: frozenset[str] = frozenset()
        self._assignment: frozenset[str] = frozenset()
        self._is_subscribed = False
        self._is_member = False
        self._has_logged_denial = False
        self._needs_seek = True

    @property
    def assignment(self) -> frozenset[str]:
        return self._assignment

    @property
    def is_member(self) -> bool:
        return self._is_member

    @property
    def stalled_partitions(self) -> list[str]:
        """The partitions that have unread messages which are not being fetched."""
        return self._progress.stalled_partitions

    def subscribe(self) -> None:
        self._needs_seek = True
        self.discard_events(timeout=0)  # those of a past outage
        self._connection.reset()
        if not self._is_subscribed:
            topics = [*self._settings.input_topics, self._settings.repairs_topic]
            with translate_errors("joining the group"):
                self._consumer.subscribe(
                    topics, on_assign=self._handle_assign, on_revoke=self._handle_revoke
                )
            self._is_subscribed = True

    def unsubscribe(self) -> None:
        """Release the partitions to other workers."""
        if self._is_subscribed:
            with translate_errors("leaving the group"):
                self._consumer.unsubscribe()
            self._is_subscribed = False

    def discard_events(self, timeout: float = _POLL_TIMEOUT) -> None:
        """Serve rebalances for `timeout` seconds, and ignore all but fatal errors."""
        self._needs_seek = True
        for event in self._poll_events(timeout):
            if event.error() is not None and event.error().code() == KafkaError._FATAL:
                raise translate_error(event.error(), "reading")

    def close(self) -> None:
        self._queue.close()
        self._consumer.close()

    def seek(self, offsets: dict[str, int | None]) -> None:
        """Read each assigned partition from its entry in `offsets`. None is the earliest offset."""
        # Only absolute offsets are assigned. librdkafka resolves logical ones asynchronously, and
        # a late response overrides a newer assignment: messages are then skipped or read twice.
        unresolved = [name for name, offset in offsets.items() if offset is None]
        start_offsets = {name: offset for name, offset in offsets.items() if offset is not None}
        start_offsets |= resolve_logical_offset(self._consumer, unresolved, OFFSET_BEGINNING)
        self._queue.set_partitions(start_offsets)
        with translate_errors("seeking"):
            self._set_paused_partitions(frozenset())
            if start_offsets:
                self._unassign(start_offsets)
                self._assign([make_topic_partition(*entry) for entry in start_offsets.items()])
        input_partitions = filter(self._is_input_partition, start_offsets)
        self._merger = TimestampMerger(input_partitions, self._max_lead_bytes)
        self._progress = ProgressMonitor(start_offsets, self._fetch_end_offsets)
        self._needs_seek = False

    def read_batch(self, max_count: int = MAX_BATCH_MESSAGES) -> ConsumedBatch | None:
        """Return what has arrived, after a short wait if nothing has. None means: call `seek`."""
        if self._needs_seek or not self._assignment:
            self._serve_events(0 if self._needs_seek else _POLL_TIMEOUT)
            if self._needs_seek:
                return None
        messages, events, is_drained = self._queue.read(
            min(max_count, MAX_BATCH_MESSAGES),
            self._max_batch_bytes,
            _POLL_TIMEOUT if self._assignment else 0,
        )
        # The generation is taken first: any rebalance that preceded it then invalidates the batch.
        with translate_errors("reading"):
            has_progress = len(messages) or events
            group_metadata = self._consumer.consumer_group_metadata() if has_progress else None
        self._serve_events(0)
        if self._needs_seek:
            return None

        end_offsets = {}
        for name, offset, error in events:
            if error.code() == KafkaError._PARTITION_EOF:
                end_offsets[name] = offset
            else:
                self._handle_error(error, name)
        next_offsets = get_next_offsets(messages)
        finished = [name for name, end in end_offsets.items() if end >= next_offsets.get(name, 0)]
        next_offsets |= {name: end_offsets[name] for name in finished}
        self._progress.record_read(next_offsets, is_drained=is_drained)
        self._progress.check_progress(self._paused_partitions)

        messages, repairs = self._separate_repairs(messages)
        messages = self._merger.merge_batch(messages, filter(self._is_input_partition, finished))
        with translate_errors("pausing partitions"):
            self._set_paused_partitions(self._merger.paused_partitions)
        # A repair's offset is committed when it is applied, which may be later.
        end_offsets = {
            name: end for name, end in end_offsets.items() if self._is_input_partition(name)
        }
        return ConsumedBatch(messages, repairs, end_offsets, group_metadata, not is_drained)

    def get_group_offsets(self, names: Iterable[str]) -> dict[str, GroupOffset]:
        return fetch_group_offsets(self._consumer, names)

    def get_watermarks(self, name: str) -> tuple[int, int]:
        return fetch_watermarks(self._consumer, name)

    def get_known_end_offsets(self) -> dict[str, int]:
        """Return the assigned partitions' end offsets as of their last fetch or progress check."""
        end_offsets = {}
        for name in self._assignment:
            _, high = self._consumer.get_watermark_offsets(make_topic_partition(name), cached=True)
            end_offsets[name] = max(high, self._progress.end_offsets.get(name, high))
        return {name: offset for name, offset in end_offsets.items() if offset >= 0}

    def commit_offsets(self, offsets: dict[str, int], instance_id: str) -> None:
        """Commit the group's offsets outside a transaction."""
        requested = make_commit_offsets(offsets, instance_id)
        with translate_errors("committing offsets"):
            for partition in self._consumer.commit(offsets=requested, asynchronous=False):
                if partition.error is not None:
                    raise KafkaException(partition.error)

    def _handle_assign(self, _: Consumer, partitions: list[TopicPartition]) -> None:
        # Resolving the offsets can fail, and a callback must not raise. `seek` assigns them.
        self._assign([])
        self._assignment |= set(map(get_partition_name, partitions))
        self._is_member = True
        self._needs_seek = True

    def _handle_revoke(self, _: Consumer, partitions: list[TopicPartition]) -> None:
        self._before_revoke()
        names = set(map(get_partition_name, partitions))
        self._unassign(names)
        self._assignment -= names
        self._is_member = bool(self._assignment)
        self._needs_seek = True

    def _assign(self, partitions: list[TopicPartition]) -> None:
        if self._is_cooperative:
            self._consumer.incremental_assign(partitions)
        else:
            self._consumer.assign(partitions)

    def _unassign(self, names: Iterable[str]) -> None:
        if self._is_cooperative:
            name_set = set(names)
            assigned = self._consumer.assignment()
            self._consumer.incremental_unassign(
                [partition for partition in assigned if get_partition_name(partition) in name_set]
            )

    def _set_paused_partitions(self, names: frozenset[str]) -> None:
        """A pause outlasts the partition's assignment, so `seek` ends every pause."""
        if resumed := self._paused_partitions - names:
            self._consumer.resume(list(map(make_topic_partition, resumed)))
        if paused := names - self._paused_partitions:
            self._consumer.pause(list(map(make_topic_partition, paused)))
        self._paused_partitions = names

    def _is_input_partition(self, name: str) -> bool:
        return parse_partition(name)[0] != self._settings.repairs_topic

    def _fetch_end_offsets(self, names: Collection[str]) -> dict[str, int]:
        return resolve_logical_offset(self._consumer, names, OFFSET_END, _PROGRESS_REQUEST_TIMEOUT)

    def _poll_events(self, timeout: float) -> list[Any]:
        """Run the rebalance callbacks, and return the errors that belong to no fetch."""
        with translate_errors("reading"):
            events: list[Any] = self._consumer.consume(100, timeout)
        self._connection.raise_if_fatal()
        return events

    def _serve_events(self, timeout: float) -> None:
        for event in self._poll_events(timeout):
            if event.error() is None:  # its partition was recreated, and bypassed the queue
                self._needs_seek = True
            else:
                self._handle_error(event.error(), f"{event.topic()}:{event.partition() or 0}")
        if self._connection.is_down:
            raise RetriableError(f"Kafka does not answer at {self._settings.kafka}.")

    def _handle_error(self, error: KafkaError, partition_name: str) -> None:
        """Raise, unless the error is about a topic that does not exist yet."""
        topic, _ = parse_partition(partition_name)
        if error.code() == KafkaError._AUTO_OFFSET_RESET:
            self._needs_seek = True
            raise OffsetOutOfRangeError(partition_name)
        if topic == self._settings.repairs_topic:
            if (
                error.code() == KafkaError.TOPIC_AUTHORIZATION_FAILED
                and not self._has_logged_denial
            ):
                self._has_logged_denial = True
                logger.warning("%s", describe_denial(get_repairs_use(self._settings)))
            return  # the worker runs without that topic until it exists
        if error.code() in UNKNOWN_TOPIC_CODES:
            logger.warning("The topic '%s' does not exist. Waiting for it.", topic)
        elif error.code() == KafkaError.TOPIC_AUTHORIZATION_FAILED:
            topics = ", ".join([*self._settings.input_topics, self._settings.repairs_topic])
            raise FatalError(
                f"Kafka rejected the consumer: {error.str()}. Grant READ on the topics {topics}."
            )
        else:
            raise translate_error(error, "reading")

    def _separate_repairs(self, messages: MessageBatch) -> tuple[MessageBatch, list[MessageBatch]]:
        is_repair = messages.topic_indexes == messages.get_topic_index(self._settings.repairs_topic)
        if not is_repair.any():
            return messages, []
        repairs = [messages.take(index) for index in np.flatnonzero(is_repair)[:, np.newaxis]]
        return messages.take(np.flatnonzero(~is_repair)), repairs
