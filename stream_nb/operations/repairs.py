"""Submit a repair to the model's repairs topic, and wait for a worker to apply it."""

import time
from collections.abc import Iterable
from contextlib import closing
from typing import Literal, NamedTuple

import msgspec

from stream_nb.errors import FatalError
from stream_nb.kafka.admin import ClusterClient
from stream_nb.kafka.batch import format_partition, parse_partition
from stream_nb.kafka.permissions import TopicUse
from stream_nb.kafka.producers import MessageProducer
from stream_nb.kafka.scanner import TopicScanner
from stream_nb.operations.batching import batch_by_size
from stream_nb.operations.progress import (
    ConsumerProgress,
    fetch_consumer_progress,
    get_input_offsets,
)
from stream_nb.records.edits import ModelEdit, RepairMessage
from stream_nb.records.schema import Repair, RepairTarget
from stream_nb.settings import Settings
from stream_nb.store.changelog import CONFIRMATION_CURSOR_PREFIX
from stream_nb.store.client import ModelStore

#: With `no-worker` and `timed-out`, the repair is in Kafka and has not been applied yet.
type RepairState = Literal["previewed", "nothing-to-do", "applied", "no-worker", "timed-out"]

#: Seconds to wait for workers that make no progress.
_PROGRESS_TIMEOUT = 60
_POLL_INTERVAL = 0.05
_WORKER_CHECK_INTERVAL = 1
#: A repair message is applied in one commit, so this limits both the message and the features
#: that it unlearns.
_MAX_REPAIR_BYTES = 500_000
#: Using one partition keeps repairs in order, however many partitions the topic has.
_REPAIRS_PARTITION = 0


class SizedTarget(NamedTuple):
    target: RepairTarget
    #: The size of the features that the repair unlearns.
    feature_bytes: int


def fetch_validated_progress(settings: Settings, store: ModelStore) -> ConsumerProgress:
    """Return the model's progress. Raise FatalError if this Kafka has none of its topics."""
    progress = fetch_consumer_progress(settings, store.require_snapshot())
    if progress.offsets and not progress.end_offsets:
        raise FatalError(
            f"Kafka at {settings.kafka} has none of the topics that the model has read, so no "
            "worker would receive a repair. Check --kafka, and grant DESCRIBE on them."
        )
    return progress


def submit_repair(
    settings: Settings,
    sized_targets: Iterable[SizedTarget],
    barrier: dict[str, int],
    *,
    is_forget: bool,
    extra_timeout: float = 0,
) -> RepairState:
    """Publish a repair, and wait until it is applied or the workers stop making progress.

    A worker applies it only once the model has reached the offsets in `barrier`. The wait for
    progress is longer by `extra_timeout` seconds.
    """
    # A replay must also have made the confirmations that an undo may revert.
    stored_barrier = barrier if is_forget else barrier | _read_confirmation_cursors(settings)
    repairs = (
        Repair(is_forget, [target for target, _ in batch], stored_barrier)
        for batch in batch_by_size(sized_targets, _estimate_size, _MAX_REPAIR_BYTES)
    )
    return _submit_messages(settings, repairs, barrier, extra_timeout)


def submit_edit(
    settings: Settings, edit: ModelEdit, barrier: dict[str, int], extra_timeout: float
) -> RepairState:
    """As `submit_repair`, for an edit of the whole model."""
    message = RepairMessage(False, [], barrier, edit=edit)
    return _submit_messages(settings, [message], barrier, extra_timeout)


def _submit_messages(
    settings: Settings, repairs: Iterable[Repair], barrier: dict[str, int], extra_timeout: float
) -> RepairState:
    cluster = ClusterClient(settings)
    topic_ids = cluster.get_topic_ids({parse_partition(name)[0] for name in barrier})
    cluster.ensure_topic(TopicUse(settings.repairs_topic, "WRITE", "repairs"))
    producer = MessageProducer(settings)
    for repair in repairs:
        value = msgspec.json.encode(msgspec.structs.replace(repair, topic_ids=topic_ids))
        producer.send_batch(settings.repairs_topic, [value], [None], [None], _REPAIRS_PARTITION)
    producer.flush()
    with closing(TopicScanner(settings)) as scanner, closing(ModelStore(settings)) as store:
        return _wait_until_applied(
            settings, scanner, store, barrier, _PROGRESS_TIMEOUT + extra_timeout
        )


def _read_confirmation_cursors(settings: Settings) -> dict[str, int]:
    with closing(ModelStore(settings)) as store:
        cursors = store.require_snapshot().cursors.items()
    return {name: value for name, value in cursors if name.startswith(CONFIRMATION_CURSOR_PREFIX)}


def _estimate_size(sized_target: SizedTarget) -> int:
    return max(sized_target.feature_bytes, len(msgspec.json.encode(sized_target.target)))


def _wait_until_applied(
    settings: Settings,
    scanner: TopicScanner,
    store: ModelStore,
    barrier: dict[str, int],
    timeout: float,
) -> RepairState:
    repairs_partition = format_partition(settings.repairs_topic, _REPAIRS_PARTITION)
    end_offset = scanner.get_end_offsets([settings.repairs_topic])[repairs_partition]
    last_progress = -1
    deadline = 0.0
    last_worker_check = 0.0
    while True:
        snapshot = store.require_snapshot()
        now = time.monotonic()
        stored_offset = snapshot.offsets.get(repairs_partition)
        next_repair_offset = 0 if stored_offset is None else stored_offset.next_offset
        if next_repair_offset >= end_offset:
            return "applied"

        # Input beyond the barrier brings the repair no closer, so it does not extend the deadline.
        input_offsets = get_input_offsets(settings, snapshot)
        progress = next_repair_offset + sum(
            min(input_offsets.get(partition, 0), barrier_offset)
            for partition, barrier_offset in barrier.items()
        )
        if progress > last_progress:
            last_progress = progress
            deadline = now + timeout
        if now > deadline:
            return "timed-out"
        if now > last_worker_check + _WORKER_CHECK_INTERVAL:
            last_worker_check = now
            if scanner.cluster.get_member_topics() == []:
                return "no-worker"
        time.sleep(_POLL_INTERVAL)
