"""The worker's recovery loop: after any retriable error, it reloads the model from Redis."""

import gc
import logging
import time
from contextlib import ExitStack, closing
from functools import cached_property, partial
from threading import Event

from stream_nb.errors import RetriableError
from stream_nb.kafka.batch import format_partition
from stream_nb.kafka.consumer import BatchConsumer
from stream_nb.kafka.output_producer import OutputProducer
from stream_nb.kafka.scanner import TopicScanner
from stream_nb.messages.dead_letters import REASON_CODES
from stream_nb.monitoring.health import Health
from stream_nb.monitoring.metrics import Metrics
from stream_nb.quality.prequential import PrequentialMetrics
from stream_nb.replication.editing.editor import ModelEditedError
from stream_nb.replication.replica import Replica
from stream_nb.settings import Settings, mask_secrets
from stream_nb.store.client import ModelSnapshot, ModelStore
from stream_nb.store.keys import FORMAT_VERSION
from stream_nb.tokenizer.config import serialize_tokenizer_config
from stream_nb.worker.background import BackgroundTask
from stream_nb.worker.batch_limit import BatchLimit
from stream_nb.worker.committer import Committer
from stream_nb.worker.erasures import follow_erasures
from stream_nb.worker.heartbeat import Heartbeat
from stream_nb.worker.learner_stage import LearnerStage
from stream_nb.worker.offsets import OffsetResolver
from stream_nb.worker.outputs import OutputBuilder
from stream_nb.worker.pipeline import Pipeline
from stream_nb.worker.preflight import connect_cluster
from stream_nb.worker.preparer import BatchPreparer
from stream_nb.worker.reporting import CommitReporter
from stream_nb.worker.routing import OutputRouter
from stream_nb.worker.sent_history import find_unlearned_history
from stream_nb.worker.warm import warm_up

logger = logging.getLogger(__name__)

#: The delay after each consecutive failure. The last one repeats.
_BACKOFF_SECONDS = (0, 0.25, 0.5, 1, 2, 4)
#: The backoff resets after a commit, or after this long without a failure.
_BACKOFF_RESET_SECONDS = 30
#: From this delay on, the worker releases its partitions while it waits.
_MIN_UNSUBSCRIBE_DELAY = 1


class Worker:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.health = Health()
        self.metrics = Metrics(settings.model, settings.max_classes, REASON_CODES, self.health)
        self._consumer = BatchConsumer(settings, before_revoke=self._drain_pipeline)
        self._preparer = BatchPreparer(settings, self._consumer)
        self._producer = OutputProducer(settings)
        self._batch_limit = BatchLimit(settings, self._producer.timeout)
        self._output_builder = OutputBuilder(settings)
        self._quality = PrequentialMetrics()
        self._reporter = CommitReporter(self.metrics)
        self._heartbeat = Heartbeat(settings, self.health, self.metrics)
        self._pipeline: Pipeline | None = None
        self._stop_requested = Event()
        self._failure_count = 0
        self._failed_at = 0.0

    def stop(self) -> None:
        """Ask `run` to finish its batch and return."""
        self._stop_requested.set()

    def run(self) -> None:
        with closing(self._consumer), self._heartbeat.run_in_background(), ExitStack() as cleanup:
            warm_up(self._settings)
            copy_erasures = partial(follow_erasures, self._settings, self._owns_first_partition)
            cleanup.callback(BackgroundTask("erasures", copy_erasures).cancel)
            while not self._stop_requested.is_set():
                try:
                    self._run_pipeline()
                except ModelEditedError:
                    continue
                except RetriableError as error:
                    cause = str(error)
                else:
                    continue
                # Outside the except block, whose traceback keeps the replica alive.
                self._back_off(cause)

    def _owns_first_partition(self) -> bool:
        """Any thread may call this."""
        return format_partition(self._settings.input[0], 0) in self._consumer.assignment

    @cached_property
    def _offset_resolver(self) -> OffsetResolver:
        """Created on first use, because connecting can fail and must then be retried."""
        return OffsetResolver(self._settings, self._consumer, connect_cluster(self._settings))

    def _run_pipeline(self) -> None:
        with closing(ModelStore(self._settings)) as store, ExitStack() as cleanup:
            self._pipeline = pipeline = self._build_pipeline(store, cleanup)
            try:
                pipeline.run(self._stop_requested)
            finally:
                self._pipeline = None
                pipeline.close()
                if pipeline.has_committed:
                    self._failure_count = 0

    def _build_pipeline(self, store: ModelStore, cleanup: ExitStack) -> Pipeline:
        """Load what Redis holds. A first start and a recovery take this same path."""
        gc.collect()  # free the previous replica first
        snapshot = self._open_model(store)
        self._heartbeat.start_history(store)
        self._producer.reopen()
        scanner = cleanup.enter_context(closing(TopicScanner(self._settings)))
        self._output_builder.set_router(OutputRouter(self._settings, scanner, store))
        sent_history = find_unlearned_history(snapshot.cursors)
        if not sent_history:  # otherwise the pipeline subscribes once it has learned that
            self._consumer.subscribe()
        replica = Replica(self._settings, store, snapshot, index_records=True)
        self._preparer.set_tokenizer(replica.tokenizer)
        self._quality = self._quality.with_class_counts(snapshot.class_counts)
        committer = Committer(self._producer, store, self._reporter, self._batch_limit)
        learner_stage = LearnerStage(
            replica,
            committer,
            self._output_builder,
            self._quality,
            self.metrics,
            self._stop_requested,
            self.health.record_heartbeat,
        )
        return Pipeline(
            self._consumer,
            self._preparer,
            self._offset_resolver,
            learner_stage,
            committer,
            self.health,
            sent_history,
        )

    def _open_model(self, store: ModelStore) -> ModelSnapshot:
        """Check both servers, and return the stored model, which is created if it is missing."""
        store.validate_eviction_policy()
        snapshot = store.read_snapshot()
        store.check_writable()
        self._offset_resolver.discover_partitions()
        tokenizer_config = serialize_tokenizer_config(self._settings)
        if snapshot is None:
            offsets, instance_id = self._offset_resolver.resolve_initial_offsets()
            cursors = self._offset_resolver.resolve_initial_cursors(offsets, self._report_scan)
            store.create_model(tokenizer_config, offsets, instance_id, cursors)
            snapshot = store.require_snapshot()
        snapshot.validate_tokenizer_config(tokenizer_config)
        if snapshot.format_version < FORMAT_VERSION:
            store.migrate_model()
            snapshot = store.require_snapshot()
        return snapshot

    def _report_scan(self) -> None:
        if self._stop_requested.is_set():
            raise RetriableError("The search for sent rows was interrupted.")
        self.health.record_heartbeat()
        self.health.set_not_ready("searching the input for sent rows")

    def _drain_pipeline(self) -> None:
        if self._pipeline is not None:
            self._pipeline.drain()

    def _back_off(self, cause: str) -> None:
        self.health.set_not_ready(mask_secrets(cause), is_blocked=True)
        self._heartbeat.record_failure(cause)
        self.metrics.set_lag({})  # unknown until the consumer fetches again
        self.metrics.record_recovery()
        if time.monotonic() - self._failed_at > _BACKOFF_RESET_SECONDS:
            self._failure_count = 0
        delay = _BACKOFF_SECONDS[min(self._failure_count, len(_BACKOFF_SECONDS) - 1)]
        logger.warning("%s Retrying %s.", cause, f"in {delay} s" if delay else "now")
        if delay >= _MIN_UNSUBSCRIBE_DELAY:
            self._consumer.unsubscribe()
        self._failure_count += 1
        deadline = time.monotonic() + delay
        while time.monotonic() < deadline and not self._stop_requested.is_set():
            self._consumer.discard_events()
        self.health.record_heartbeat()
        self._failed_at = time.monotonic()
