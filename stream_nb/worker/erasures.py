"""Applies a `forget` to every model that reads the same topics, however late it is created.

The erased id's messages stay in Kafka, so another model would learn them. Each model therefore
copies the other models' `forget` messages to its own repairs topic. There they wait for their
barrier, survive a rollback and guide lookups like its own, and outlast the other model.
"""

import hashlib
import logging
import re
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from threading import Event

import msgspec

from stream_nb.errors import FatalError, RetriableError
from stream_nb.kafka.batch import format_partition, parse_partition
from stream_nb.kafka.permissions import TopicUse
from stream_nb.kafka.producers import MessageProducer
from stream_nb.kafka.scanner import TopicScanner
from stream_nb.records.schema import Repair
from stream_nb.settings import Settings
from stream_nb.worker.reporting import RateLimiter

logger = logging.getLogger(__name__)

_REPAIRS_TOPIC_PATTERN = re.compile(r"stream-nb\..+\.repairs")
_REPAIRS_PARTITION = 0
#: Seconds between passes. Listing a large cluster's topics is costly, and lengthens the interval.
_MIN_INTERVAL = 3.0
_MAX_INTERVAL = 60.0
_MAX_CPU_SHARE = 0.005
_LEADER_POLL_INTERVAL = 0.5
_WARNING_INTERVAL = 600.0


class ErasureCopier:
    """A copy is verbatim, so its digest shows that it was made. A second one erases nothing new."""

    def __init__(self, settings: Settings, scanner: TopicScanner) -> None:
        self._settings = settings
        self._scanner = scanner
        #: By topic name and topic id.
        self._next_offsets: dict[tuple[str, str | None], int] = {}
        self._own_digests: set[bytes] = set()
        self._missing_values: dict[bytes, bytes] = {}

    def copy_erasures(self) -> int:
        """Copy the `forget` messages that the model lacks, and return their number.

        If another model's topic cannot be read, the rest are copied before this raises.
        """
        cluster = self._scanner.cluster
        cluster.refresh()
        own_topic = self._settings.repairs_topic
        topics = list(filter(_REPAIRS_TOPIC_PATTERN.fullmatch, cluster.topic_names))
        if not set(topics) - {own_topic}:
            return 0
        topic_ids = cluster.get_topic_ids([*topics, *self._settings.input_topics])
        errors = []
        for topic in set(topics) - {own_topic}:
            try:
                for value in self._read_new_erasures(topic, topic_ids):
                    self._missing_values[_compute_digest(value)] = value
            except RetriableError as error:
                errors.append(error)
        if self._missing_values and own_topic in topics:
            for value in self._read_new_erasures(own_topic, topic_ids):
                self._own_digests.add(_compute_digest(value))
        copied_count = self._send_missing_values()
        if errors:
            raise errors[0]
        return copied_count

    def _read_new_erasures(self, topic: str, topic_ids: dict[str, str]) -> Iterator[bytes]:
        """Yield the `forget` messages that refer to one of this model's input topics."""
        name = format_partition(topic, _REPAIRS_PARTITION)
        key = (topic, topic_ids.get(topic))
        start_offset = self._next_offsets.get(key, 0)
        end_offset = self._scanner.get_end_offsets([topic]).get(name, 0)
        if end_offset <= start_offset:
            return
        for messages in self._scanner.read_ranges({name: (start_offset, end_offset)}):
            for value in filter(None, messages.values):
                if self._is_shared_erasure(value, topic_ids):
                    yield value
        self._next_offsets[key] = end_offset

    def _is_shared_erasure(self, value: bytes, topic_ids: dict[str, str]) -> bool:
        try:
            repair = msgspec.json.decode(value, type=Repair)
        except msgspec.DecodeError, UnicodeDecodeError:
            return False
        return repair.is_forget and any(
            parse_partition(name)[0] in self._settings.input_topics
            for name in repair.filter_barrier(topic_ids, end_offsets=repair.barrier)
        )

    def _send_missing_values(self) -> int:
        values: list[bytes | None] = [
            value
            for digest, value in self._missing_values.items()
            if digest not in self._own_digests
        ]
        if values:
            topic = self._settings.repairs_topic
            self._scanner.cluster.ensure_topic(TopicUse(topic, "WRITE", "other models' erasures"))
            producer = MessageProducer(self._settings)
            producer.send_batch(
                topic, values, [None] * len(values), [None] * len(values), _REPAIRS_PARTITION
            )
            producer.flush()
        self._own_digests.update(self._missing_values)
        self._missing_values.clear()
        return len(values)


def _compute_digest(value: bytes) -> bytes:
    return hashlib.sha256(value).digest()


def follow_erasures(settings: Settings, is_leader: Callable[[], bool], canceled: Event) -> None:
    """Copy erasures while `is_leader()`, until `canceled` is set. Failures are retried."""
    warning_limiter = RateLimiter(_WARNING_INTERVAL)
    failed_at = None
    while not canceled.wait(_LEADER_POLL_INTERVAL):
        if not is_leader():
            continue
        try:
            with closing(TopicScanner(settings)) as scanner:
                copier = ErasureCopier(settings, scanner)
                while is_leader() and not canceled.is_set():
                    interval = _run_pass(copier)
                    failed_at = None
                    canceled.wait(interval)
        except (RetriableError, FatalError) as error:
            # One failure is normal: a topic may be deleted while it is read.
            if failed_at is not None and warning_limiter.try_acquire():
                logger.warning("Ids that other models erased may remain in this one. %s", error)
            failed_at = failed_at or time.monotonic()
            canceled.wait(min(_MIN_INTERVAL + time.monotonic() - failed_at, _MAX_INTERVAL))


def _run_pass(copier: ErasureCopier) -> float:
    """Return the seconds until the next pass."""
    initial_cpu_seconds = time.thread_time()
    if copied_count := copier.copy_erasures():
        logger.info("Copied %d `forget` messages of models with the same input.", copied_count)
        return _MIN_INTERVAL
    interval = (time.thread_time() - initial_cpu_seconds) / _MAX_CPU_SHARE
    return min(max(interval, _MIN_INTERVAL), _MAX_INTERVAL)
