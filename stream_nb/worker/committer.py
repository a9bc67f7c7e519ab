"""The committer stage: it publishes a checkpoint to Kafka, then applies it to Redis."""

import time
from concurrent.futures import Future
from enum import Enum, auto
from functools import partial
from queue import SimpleQueue
from threading import Event

from stream_nb.errors import RetriableError
from stream_nb.kafka.output_producer import OutputProducer
from stream_nb.replication.checkpoint import Checkpoint, Publication
from stream_nb.replication.rebase import COMMIT_LOCK_SECONDS, LOCK_RETRY_SECONDS
from stream_nb.store.changelog import ChangelogPosition
from stream_nb.store.client import ModelStore
from stream_nb.worker.batch_limit import BatchLimit
from stream_nb.worker.executor import SerialExecutor
from stream_nb.worker.reporting import CommitReporter

#: Producing holds the GIL, so it waits at most these seconds for the next kernel to release it.
_KERNEL_START_TIMEOUT = 0.015


class CommitResult(Enum):
    APPLIED = auto()
    #: Redis has a newer commit, or another process holds the commit lock. Nothing was written.
    CONFLICT = auto()


class Committer:
    """`submit` commits on the committer thread. The other methods run on the caller's thread."""

    def __init__(
        self,
        producer: OutputProducer,
        store: ModelStore,
        reporter: CommitReporter,
        batch_limit: BatchLimit,
    ) -> None:
        self._producer = producer
        self._store = store
        self._reporter = reporter
        self.batch_limit = batch_limit
        self._executor = SerialExecutor("committer")
        self._delivered_offsets: SimpleQueue[dict[str, int]] = SimpleQueue()
        self._has_committed = False

    @property
    def has_committed(self) -> bool:
        return self._has_committed

    def submit(self, checkpoint: Checkpoint, kernel_started: Event) -> Future[CommitResult]:
        """Commit in the background. The replica is ahead of Redis, so a newer commit raises."""
        return self._executor.submit(partial(self._commit_pipelined, checkpoint, kernel_started))

    def publish(self, publication: Publication) -> None:
        started_at = time.monotonic()
        try:
            self._producer.publish(
                publication.outputs,
                publication.group_offsets,
                publication.group_metadata,
                publication.instance_id,
            )
        finally:
            seconds = time.monotonic() - started_at
            self.batch_limit.record_publication(len(publication.timestamps), seconds)
        if not self._producer.is_transactional:
            self._delivered_offsets.put(publication.group_offsets)

    def store_checkpoint(self, checkpoint: Checkpoint) -> CommitResult:
        if not self._store.commit(checkpoint.parent_position, checkpoint.script):
            return CommitResult.CONFLICT
        self._has_committed = True
        self._reporter.report_commit(checkpoint)
        return CommitResult.APPLIED

    def take_delivered_offsets(self) -> dict[str, int]:
        """Return the offsets that were published without a transaction since the last call."""
        offsets: dict[str, int] = {}
        while not self._delivered_offsets.empty():
            offsets |= self._delivered_offsets.get()
        return offsets

    def join(self) -> None:
        """Wait for the submitted checkpoints, and raise the first failure."""
        self._executor.join()

    def wait_until_idle(self) -> None:
        self._executor.wait_until_idle()

    def close(self) -> None:
        self._executor.close()

    def _commit_pipelined(self, checkpoint: Checkpoint, kernel_started: Event) -> CommitResult:
        kernel_started.wait(_KERNEL_START_TIMEOUT)
        self.publish(checkpoint.publication)
        while self.store_checkpoint(checkpoint) is CommitResult.CONFLICT:
            self._wait_for_lock(checkpoint.parent_position)
        return CommitResult.APPLIED

    def _wait_for_lock(self, position: ChangelogPosition) -> None:
        """Acquire the commit lock from a process that holds it without committing, as `export`."""
        while not (page := self._store.read_changelog(position, COMMIT_LOCK_SECONDS)).entries:
            if page.has_lock:
                return
            time.sleep(LOCK_RETRY_SECONDS)
        raise RetriableError("Redis changed while this worker was the model's only writer.")
