"""Reports the worker's status and the counters' history to Redis, for the dashboard.

It has its own thread and connection, so it reports while the pipeline is blocked, and no commit
waits for it.
"""

import os
import socket
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from threading import Event

from stream_nb.errors import INTERNAL_ERROR_MESSAGE, FatalError, RetriableError
from stream_nb.monitoring.health import Health
from stream_nb.monitoring.metrics import Metrics
from stream_nb.settings import Settings, mask_secrets
from stream_nb.store.changelog import generate_id
from stream_nb.store.client import ModelStore
from stream_nb.store.history import HistoryWriter, write_final_sample
from stream_nb.store.worker_status import (
    HEARTBEAT_INTERVAL,
    WorkerState,
    WorkerStatus,
    write_worker_status,
)
from stream_nb.worker.background import BackgroundTask

#: A worker with lag is blocked if its loop has not iterated for this many seconds.
_MAX_LOOP_SECONDS = 30
#: A failure explains why a worker makes no progress for this many seconds.
_MAX_FAILURE_AGE_SECONDS = 120


class Heartbeat:
    """The consumer thread calls its methods."""

    def __init__(self, settings: Settings, health: Health, metrics: Metrics) -> None:
        self._settings = settings
        self._health = health
        self._metrics = metrics
        self._worker_id = generate_id()
        self._name = f"{socket.gethostname()}:{os.getpid()}"
        self._history_writer = HistoryWriter()
        #: The Unix time and the cause of the last retriable error.
        self._failure = (0.0, "")
        self._exit_error: str | None = None
        self._has_started_history = False

    @contextmanager
    def run_in_background(self) -> Iterator[None]:
        """Report until the block exits. An error that it raises remains as the worker's status."""
        task = BackgroundTask("heartbeat", self._report_until_stopped)
        try:
            yield
        except Exception as error:
            is_expected = isinstance(error, FatalError)
            self._exit_error = mask_secrets(str(error)) if is_expected else INTERNAL_ERROR_MESSAGE
            raise
        finally:
            task.cancel()

    def start_history(self, store: ModelStore) -> None:
        """Sample the counters before this worker's first commit, so that the history covers it."""
        if not self._has_started_history:
            self._has_started_history = True
            HistoryWriter().write_due_slots(store, time.time())

    def record_failure(self, cause: str) -> None:
        self._failure = (time.time(), mask_secrets(cause))

    def _report_until_stopped(self, stop_requested: Event) -> None:
        while not stop_requested.is_set():
            # The pipeline logs Redis's errors. A new store follows a failover.
            with suppress(RetriableError, FatalError), closing(ModelStore(self._settings)) as store:
                while not stop_requested.is_set():
                    self._report_status(store)
                    # Half an interval from the slots' bounds, so that jitter skips no slot.
                    phase = (time.time() + HEARTBEAT_INTERVAL / 2) % HEARTBEAT_INTERVAL
                    stop_requested.wait(HEARTBEAT_INTERVAL - phase)
            stop_requested.wait(HEARTBEAT_INTERVAL)
        with suppress(RetriableError, FatalError), closing(ModelStore(self._settings)) as store:
            self._report_exit(store)

    def _report_status(self, store: ModelStore) -> None:
        now = time.time()
        lag = self._metrics.total_lag
        state, reason = self._get_state(now, lag)
        status = WorkerStatus(self._name, now, state, reason, lag)
        if write_worker_status(store, self._worker_id, status, now) and state == "ready":
            self._history_writer.write_due_slots(store, now)

    def _report_exit(self, store: ModelStore) -> None:
        now = time.time()
        status = None
        if self._exit_error is not None:
            status = WorkerStatus(self._name, now, "failed", self._exit_error)
        if write_worker_status(store, self._worker_id, status, now) and self._has_started_history:
            write_final_sample(store, now)

    def _get_state(self, now: float, lag: int) -> tuple[WorkerState, str | None]:
        not_ready_reason = self._health.not_ready_reason
        failed_at, cause = self._failure
        # A worker whose commits fail is briefly ready before each retry.
        is_failing = failed_at > max(self._metrics.last_commit_time, now - _MAX_FAILURE_AGE_SECONDS)
        if is_failing and (not_ready_reason or lag):
            return "blocked", cause
        if self._health.is_stalled or (lag and self._health.heartbeat_age > _MAX_LOOP_SECONDS):
            return "blocked", f"Its loop has been stuck for {self._health.heartbeat_age:.0f} s."
        if not_ready_reason:
            return ("blocked" if self._health.is_blocked else "starting"), not_ready_reason
        return "ready", None
