"""The worker's threads and its poll loop.

With a backlog, the consumer, learner and committer stages each work on their own batch in their own
thread. Otherwise the consumer thread waits until the others are idle, and runs all three stages.
"""

import logging
import time
from contextlib import closing, suppress
from functools import partial
from threading import Event

from stream_nb.errors import FatalError, RetriableError
from stream_nb.kafka.consumer import BatchConsumer, OffsetOutOfRangeError
from stream_nb.monitoring.health import Health
from stream_nb.worker.committer import Committer
from stream_nb.worker.executor import SerialExecutor
from stream_nb.worker.learner_stage import LearnerStage
from stream_nb.worker.offsets import Assignment, OffsetResolver
from stream_nb.worker.preparer import BatchPreparer, CursorBatch, InputBatch
from stream_nb.worker.reporting import RateLimiter
from stream_nb.worker.sent_history import HistoryRange, read_history

logger = logging.getLogger(__name__)

#: A batch of this many messages indicates a backlog, so the next one is read concurrently.
_MIN_BACKLOG_MESSAGES = 1000
_LAG_REPORT_INTERVAL = 0.25
# While too many labels wait, the worker reads just enough to stay in its group and serve repairs.
_THROTTLED_READ_INTERVAL = 0.1
_THROTTLED_BATCH_MESSAGES = 10


class Pipeline:
    """Lives from one recovery to the next. Its methods run on the consumer thread."""

    def __init__(
        self,
        consumer: BatchConsumer,
        preparer: BatchPreparer,
        offset_resolver: OffsetResolver,
        learner_stage: LearnerStage,
        committer: Committer,
        health: Health,
        sent_history: dict[str, HistoryRange],
    ) -> None:
        self._consumer = consumer
        self._preparer = preparer
        self._offset_resolver = offset_resolver
        self._learner_stage = learner_stage
        self._committer = committer
        self._health = health
        self._sent_history = sent_history
        self._learner_executor = SerialExecutor("learner")
        self._lag_limiter = RateLimiter(_LAG_REPORT_INTERVAL)
        self._assignment = Assignment()

    @property
    def has_committed(self) -> bool:
        return self._committer.has_committed

    def run(self, stop_requested: Event) -> None:
        if self._sent_history:
            self._learn_sent_history(stop_requested)
            self._consumer.subscribe()
        while not stop_requested.is_set():
            self._health.record_heartbeat()
            batch = self._read_batch()
            if batch is None:
                self._seek()
                continue
            end_offsets = None
            if self._lag_limiter.try_acquire():
                end_offsets = self._consumer.get_known_end_offsets()
                self._report_readiness()
            if batch.has_backlog or len(batch.messages) >= _MIN_BACKLOG_MESSAGES:
                self._submit_batch(batch, end_offsets)
            else:
                self._join_stages()
                self._run_learner_stage(batch, end_offsets)
            self._commit_delivered_offsets()
        self._join_stages()

    def drain(self) -> None:
        """Wait for the batches in flight without raising, as before partitions are revoked."""
        self._learner_executor.wait_until_idle()
        self._committer.wait_until_idle()
        # If Kafka no longer accepts these offsets, at-least-once outputs are repeated.
        with suppress(RetriableError, FatalError):
            self._commit_delivered_offsets()

    def close(self) -> None:
        self.drain()
        self._learner_executor.close()
        self._learner_stage.close()
        self._committer.close()

    def _learn_sent_history(self, stop_requested: Event) -> None:
        """Workers that start together may each learn the same rows, which then are duplicates."""
        self._health.set_not_ready("learning the sent rows")
        settings = self._learner_stage.replica.settings
        batches = read_history(settings, self._sent_history, self._preparer.limit_batch_size)
        with closing(batches):
            for messages, cursors in batches:
                self._health.record_heartbeat()
                rows = self._preparer.prepare_history(messages)
                self._learner_stage.process_history(CursorBatch(rows, cursors))
                if stop_requested.is_set():
                    return

    def _read_batch(self) -> InputBatch | None:
        max_count = self._committer.batch_limit.max_messages
        if self._learner_stage.is_throttled:
            time.sleep(_THROTTLED_READ_INTERVAL)
            max_count = _THROTTLED_BATCH_MESSAGES
        try:
            return self._preparer.read_batch(self._assignment, max_count)
        except OffsetOutOfRangeError as error:
            self._join_stages()
            stored_offset = self._learner_stage.replica.offsets.get(error.partition_name)
            self._offset_resolver.handle_out_of_range(error.partition_name, stored_offset)
            return None

    def _seek(self) -> None:
        self._join_stages()
        replica = self._learner_stage.replica
        self._assignment = self._offset_resolver.resolve_assignment(replica)
        self._learner_stage.set_assignment(self._assignment)
        self._consumer.seek(self._assignment.start_offsets)
        self._learner_stage.report_lag({})
        self._report_readiness()
        if self._consumer.is_member:
            logger.info(
                "Ready, with %d examples learned. Reading %s.",
                sum(replica.model.get_class_counts().values()),
                ", ".join(self._assignment.start_offsets) or "no partition: other workers have all",
            )

    def _report_readiness(self) -> None:
        if not self._consumer.is_member:
            self._health.set_not_ready("joining the group")
        elif stalled := self._consumer.stalled_partitions:
            reason = f"the consumer has stopped fetching {', '.join(stalled)}"
            self._health.set_not_ready(reason, is_blocked=True)
        else:
            self._health.set_ready()

    def _submit_batch(self, batch: InputBatch, end_offsets: dict[str, int] | None) -> None:
        """Return when the kernel starts. Reading sooner would take the GIL and delay that."""
        kernel_started = Event()
        task = partial(self._run_learner_stage, batch, end_offsets, kernel_started)
        self._learner_executor.submit(task).add_done_callback(lambda _: kernel_started.set())
        kernel_started.wait()

    def _run_learner_stage(
        self,
        batch: InputBatch,
        end_offsets: dict[str, int] | None,
        kernel_started: Event | None = None,
    ) -> None:
        if end_offsets is not None:
            self._learner_stage.report_lag(end_offsets)
        self._learner_stage.process_batch(batch, kernel_started)

    def _join_stages(self) -> None:
        self._learner_executor.join()
        self._committer.join()
        self._commit_delivered_offsets()

    def _commit_delivered_offsets(self) -> None:
        """Without transactions the consumer commits the group's offsets, from its own thread."""
        if offsets := self._committer.take_delivered_offsets():
            self._consumer.commit_offsets(offsets, self._learner_stage.replica.instance_id)
