"""The learner stage: it applies input batches to the replica, and turns them into checkpoints."""

import logging
import time
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from threading import Event
from typing import NoReturn

import numpy as np

from stream_nb.kafka.batch import format_partition, parse_partition
from stream_nb.learner.batch import DecodedBatch, RowKind, RowOrigins, TokenizedBatch
from stream_nb.learner.update import PendingUpdate
from stream_nb.monitoring.metrics import Metrics
from stream_nb.quality.counters import Counters
from stream_nb.quality.prequential import PrequentialMetrics, QualityReport
from stream_nb.records.edits import ModelEdit
from stream_nb.records.lookup_state import LookupOutcome
from stream_nb.replication.checkpoint import Checkpoint, Publication, build_checkpoint
from stream_nb.replication.editing.editor import ModelEditedError, commit_edit
from stream_nb.replication.rebase import Rebaser
from stream_nb.replication.replica import Replica
from stream_nb.store.changelog import PartitionOffset
from stream_nb.worker.barrier import RepairBarrier
from stream_nb.worker.cleanup import CleanupPlan, CleanupPlanner
from stream_nb.worker.committer import CommitResult, Committer
from stream_nb.worker.confirmer import Confirmer
from stream_nb.worker.lookup.coordinator import ForgetLookups, LabelLookups
from stream_nb.worker.offsets import Assignment
from stream_nb.worker.outputs import OutputBuilder, Outputs
from stream_nb.worker.preparer import CursorBatch, InputBatch
from stream_nb.worker.reporting import FieldNameMonitor, RateLimiter
from stream_nb.worker.waiting_monitor import WaitingLabelMonitor

logger = logging.getLogger(__name__)

#: Seconds. Before it predicts, a replica that is older than this reads the changelog.
_MAX_STALENESS = 0.05
_EVICTION_POLICY_CHECK_INTERVAL = 10.0
_REFIT_LOG_INTERVAL = 60.0


class LearnerStage:
    """Owns the replica and the quality metrics from one recovery to the next."""

    def __init__(
        self,
        replica: Replica,
        committer: Committer,
        output_builder: OutputBuilder,
        quality: PrequentialMetrics,
        metrics: Metrics,
        stop_requested: Event,
        record_heartbeat: Callable[[], None],
    ) -> None:
        self.replica = replica
        self._rebaser = Rebaser(replica)
        self._committer = committer
        self._output_builder = output_builder
        self._quality = quality
        self._metrics = metrics
        self._stop_requested = stop_requested
        self._record_heartbeat = record_heartbeat
        self._field_name_monitor = FieldNameMonitor()
        self._waiting_monitor = WaitingLabelMonitor(replica, metrics)
        self._cleanup_planner = CleanupPlanner(replica)
        self._label_lookups = LabelLookups(replica)
        self._forget_lookups = ForgetLookups(replica)
        self._repair_barrier = RepairBarrier(replica)
        self._confirmer: Confirmer | None = None
        self._is_throttled = False
        self._policy_check_limiter = RateLimiter(_EVICTION_POLICY_CHECK_INTERVAL)
        self._refit_log_limiter = RateLimiter(_REFIT_LOG_INTERVAL)
        self._assignment = Assignment()
        self._pending_repairs: deque[InputBatch] = deque()
        #: Releases the checkpoint that was submitted last.
        self._next_kernel_started = Event()
        self._synchronized_at = 0.0
        self._registered_class_count = 0
        self._has_backlog = False
        #: Drift is detected after one commit, and stored with the next.
        self._unstored_drift_count = 0
        #: A batch was left unfinished, so no later one may be learned.
        self._is_interrupted = False

    def set_assignment(self, assignment: Assignment) -> None:
        self._assignment = assignment
        self._rebaser.set_owned_partitions(assignment.start_offsets)
        self._pending_repairs.clear()
        self._forget_lookups.cancel()
        if not self._is_leader:
            self._label_lookups.cancel()
            self._waiting_monitor.clear()
            self._stop_confirmer()
        elif self._confirmer is None and (delay := self.replica.settings.confirm_after):
            self._confirmer = Confirmer(self.replica, delay)

    def _stop_confirmer(self) -> None:
        if self._confirmer is not None:
            self._confirmer.close()
            self._confirmer = None

    def close(self) -> None:
        self._stop_confirmer()
        self._label_lookups.cancel()
        self._forget_lookups.cancel()

    @property
    def is_throttled(self) -> bool:
        """Whether input should be read slowly, because too many labels wait. Any thread may ask."""
        return self._is_throttled

    @property
    def _is_leader(self) -> bool:
        """Whether this worker does the work that the model needs only once."""
        return format_partition(self.replica.settings.input[0], 0) in self._assignment.start_offsets

    def report_lag(self, end_offsets: dict[str, int]) -> None:
        lag = {
            parse_partition(name): max(0, end_offset - self._get_next_offset(name))
            for name, end_offset in end_offsets.items()
        }
        self._metrics.set_lag(lag)

    def process_batch(self, batch: InputBatch, kernel_started: Event | None = None) -> None:
        """Learn and commit `batch`. A caller that has a backlog passes `kernel_started`."""
        if self._is_interrupted:
            return
        self._has_backlog = kernel_started is not None
        # Without other writers, the next batch can be learned while this one is committed.
        is_pipelined = (
            self._has_backlog
            and self._assignment.owns_all_partitions
            and self._rebaser.is_uncontended
        )
        if not is_pipelined:
            self._synchronize_replica()
        if self._policy_check_limiter.try_acquire():
            self.replica.store.validate_eviction_policy()
        self._refit_weights_if_due()

        def signal_kernel_start() -> None:
            self._next_kernel_started.set()
            if kernel_started is not None:
                kernel_started.set()

        self._learn_batch(batch, signal_kernel_start, is_pipelined=is_pipelined)
        if self._is_interrupted:
            return
        self._pending_repairs += batch.repairs
        self._apply_repairs(signal_kernel_start, is_pipelined=is_pipelined)
        self._is_throttled = self._cleanup_planner.should_throttle(self._assignment.start_offsets)
        is_urgent = self._cleanup_planner.is_blocked_by_lookup
        if self._is_leader and (lookup := self._label_lookups.poll(is_urgent=is_urgent)):
            rows, outcome = lookup
            for update in self.replica.learner.process(rows, signal_kernel_start):
                self._commit_update(None, update, {}, outcome, is_pipelined=is_pipelined)
        if self._confirmer is not None and (confirmations := self._confirmer.take_batch()):
            self._learn_cursor_batch(confirmations, signal_kernel_start, is_pipelined=is_pipelined)
        self._report_model_state(batch)

    def process_history(self, batch: CursorBatch) -> None:
        """Learn and commit sent rows, unless another worker has done so."""
        self._synchronize_replica()
        if any(value > self.replica.cursors[name] for name, value in batch.cursors.items()):
            self._learn_cursor_batch(batch, None, is_pipelined=False)

    def _learn_cursor_batch(
        self, batch: CursorBatch, on_kernel_start: Callable[[], None] | None, *, is_pipelined: bool
    ) -> None:
        # After a crash between two updates, the rows of the first are applied again without effect.
        for update in self.replica.learner.process(batch.rows, on_kernel_start):
            cursors = batch.cursors if update.rows.stop == len(batch.rows) else None
            self._commit_update(None, update, {}, cursors=cursors, is_pipelined=is_pipelined)

    def _synchronize_replica(self) -> None:
        self._next_kernel_started.set()
        self._committer.join()
        if time.monotonic() - self._synchronized_at > _MAX_STALENESS:
            self._rebaser.catch_up()
            self._synchronized_at = time.monotonic()

    def _get_next_offset(self, partition_name: str) -> int:
        return self.replica.offsets.get(partition_name, PartitionOffset(0)).next_offset

    def _apply_repairs(self, on_kernel_start: Callable[[], None], *, is_pipelined: bool) -> None:
        """Apply the pending repairs in order, up to one that has to wait."""
        while self._pending_repairs:
            batch = self._pending_repairs[0]
            repair = batch.repair
            if repair and not self._repair_barrier.is_reached(repair):
                return
            if repair and repair.edit:
                self._apply_edit(batch, repair.edit)
            outcome = None
            if repair and repair.is_forget:
                if (lookup := self._forget_lookups.poll(batch.rows)) is None:
                    return
                rows, outcome = lookup
                batch = replace(batch, rows=rows)
                self._label_lookups.discard_ids(rows.decoded.ids)
            self._pending_repairs.popleft()
            self._learn_batch(batch, on_kernel_start, outcome, is_pipelined=is_pipelined)

    def _apply_edit(self, batch: InputBatch, edit: ModelEdit) -> NoReturn:
        """Commit the `edit` of the repair message `batch`, which makes the replica obsolete."""
        self._is_interrupted = True
        self._synchronize_replica()
        logger.info("Editing the model. Commits pause until that is done.")
        [update] = self.replica.learner.process(batch.rows)
        offsets = self._filter_offsets(batch.get_next_offsets(0, len(batch.messages)))
        publication, _ = self._build_publication(batch, update, offsets, CleanupPlan())
        self._committer.publish(publication)
        commit_edit(
            self.replica, self._rebaser, edit, update, publication, offsets, self._record_heartbeat
        )
        raise ModelEditedError

    def _learn_batch(
        self,
        batch: InputBatch,
        on_kernel_start: Callable[[], None],
        lookup_outcome: LookupOutcome | None = None,
        *,
        is_pipelined: bool,
    ) -> None:
        if not (
            len(batch.messages) or self._filter_offsets(batch.end_offsets) or self._needs_cleanup()
        ):
            return
        first_message = 0
        for update in self.replica.learner.process(batch.rows, on_kernel_start):
            next_message = len(batch.messages)
            if update.rows.stop < len(batch.rows):
                next_message = int(batch.rows.decoded.message_indexes[update.rows.stop])
            offsets = self._filter_offsets(batch.get_next_offsets(first_message, next_message))
            self._commit_update(batch, update, offsets, lookup_outcome, is_pipelined=is_pipelined)
            self._refit_weights_if_due()
            first_message = next_message
            # With many classes, the commits of one batch can outlast the shutdown timeout.
            if self._stop_requested.is_set() and next_message < len(batch.messages):
                self._is_interrupted = True
                return

    def _needs_cleanup(self) -> bool:
        # A standby worker leaves the eviction of records to the others.
        if not self._assignment.start_offsets:
            return False
        plan = self._cleanup_planner.plan_cleanup(has_backlog=self._has_backlog)
        return not plan.cleanup.is_empty

    def _refit_weights_if_due(self) -> None:
        """Refit the weights after a burst of unlearning, and commit them without any row."""
        replica = self.replica
        if not (replica.weight_history.is_refit_due and self._assignment.start_offsets):
            return
        self._synchronize_replica()
        if replica.weight_history.refit() and self._refit_log_limiter.try_acquire():
            logger.info("Refitted the weights without the labels that were just reverted.")
        decoded = DecodedBatch.from_ids([], RowKind.RETRACTION)
        tokens = replica.tokenizer.tokenize(decoded.features)
        no_rows = TokenizedBatch(
            decoded, tokens, RowOrigins.create_sequential(0), np.zeros(0, np.bool_)
        )
        [update] = replica.learner.process(no_rows)
        self._commit_update(None, update, {}, is_pipelined=False)

    def _filter_offsets(self, next_offsets: dict[str, int]) -> dict[str, PartitionOffset]:
        """Return those of `next_offsets` that differ from the replica's."""
        offsets = {
            name: self._assignment.make_offset(name, next_offset)
            for name, next_offset in next_offsets.items()
            if next_offset
        }
        stored = self.replica.offsets
        return {name: offset for name, offset in offsets.items() if offset != stored.get(name)}

    def _build_publication(
        self,
        batch: InputBatch | None,
        update: PendingUpdate,
        offsets: dict[str, PartitionOffset],
        plan: CleanupPlan,
    ) -> tuple[Publication, Outputs]:
        replica = self.replica
        expired_segments = list(plan.cleanup.expired_segments)
        unmatched_labels = [
            record
            for record in replica.learner.find_unmatched_labels(update, expired_segments)
            if record.id not in plan.retained_ids
        ]
        if batch is None:
            outputs = self._output_builder.build_eviction_outputs(unmatched_labels)
            timestamps = np.zeros(0, np.int64)
        else:
            outputs = self._output_builder.build_outputs(
                batch.messages, update, replica.model.class_names, unmatched_labels
            )
            message_indexes = batch.rows.decoded.message_indexes[update.rows]
            is_published = ~batch.rows.is_replay[update.rows]
            timestamps = batch.messages.timestamps[message_indexes[is_published]]
        # The group's offsets are never lowered, or outputs would be published twice.
        group_offsets = {
            name: offset.next_offset
            for name, offset in offsets.items()
            if offset.next_offset > self._assignment.published_offsets[name]
        }
        publication = Publication(
            outputs.batches,
            group_offsets,
            batch and batch.group_metadata,
            replica.instance_id,
            timestamps,
            outputs.dead_letter_details,
        )
        return publication, outputs

    def _commit_update(
        self,
        batch: InputBatch | None,
        update: PendingUpdate,
        offsets: dict[str, PartitionOffset],
        lookup_outcome: LookupOutcome | None = None,
        *,
        is_pipelined: bool,
        cursors: dict[str, int] | None = None,
    ) -> None:
        """Publish and store `update`. `batch` is None if its rows are not input messages."""
        replica = self.replica
        plan = self._cleanup_planner.plan_cleanup(has_backlog=self._has_backlog)
        publication, outputs = self._build_publication(batch, update, offsets, plan)
        counters = Counters({("drift",): self._unstored_drift_count})
        for reason, count in outputs.dead_letter_counts.items():
            counters["dead_letter", reason] = count

        def prepare_commit() -> tuple[Checkpoint, QualityReport]:
            report = self._quality.evaluate(update, replica.model.class_names)
            checkpoint = build_checkpoint(
                replica,
                update,
                publication,
                offsets=offsets,
                cleanup=plan.cleanup,
                lookup_outcome=lookup_outcome,
                cursors=cursors,
                counters=report.counters + counters,
            )
            return checkpoint, report

        if update.has_forget_repair:
            self._committer.join()  # the commit rewrites the stored weight checkpoints
        if is_pipelined:
            checkpoint, report = prepare_commit()
            self._rebaser.mark_committed(checkpoint)
            self._next_kernel_started = Event()
            future = self._committer.submit(checkpoint, self._next_kernel_started)
            replica.records.track_in_flight(checkpoint.record_write, future)
        else:
            self._committer.publish(publication)
            for _ in self._rebaser.iter_commit_attempts(update):
                checkpoint, report = prepare_commit()
                if self._committer.store_checkpoint(checkpoint) is CommitResult.APPLIED:
                    break
            self._rebaser.mark_committed(checkpoint)
            self._synchronized_at = time.monotonic()
        self._unstored_drift_count = self._quality.record(report)
        self._metrics.record_drifts(self._unstored_drift_count)
        self._metrics.set_accuracy(self._quality.accuracy)

    def _report_model_state(self, batch: InputBatch) -> None:
        model = self.replica.model
        self._field_name_monitor.check_field_names(batch.rows.tokens.field_names, model)
        self._metrics.set_retention_seconds(self.replica.records.get_retention_seconds(time.time()))
        if self._is_leader:
            self._waiting_monitor.poll()
        if len(model.class_names) > self._registered_class_count:
            self._registered_class_count = len(model.class_names)
            self._metrics.register_classes(model.get_class_counts())
