"""Keeps the gauges of waiting labels current."""

import time
from contextlib import closing, suppress
from functools import partial
from threading import Event

from stream_nb.errors import RetriableError
from stream_nb.monitoring.metrics import Metrics
from stream_nb.records.segments import LABEL_LOG, Segment
from stream_nb.replication.replica import Replica
from stream_nb.store.client import ModelStore
from stream_nb.store.waiting import WaitingLabelCounter, WaitingLabels
from stream_nb.worker.background import BackgroundTask

_MIN_INTERVAL = 1.0
_MAX_CPU_SHARE = 0.01


class WaitingLabelMonitor:
    """Belongs to the learner stage. Records are read in the background, by one task at a time."""

    def __init__(self, replica: Replica, metrics: Metrics) -> None:
        self._replica = replica
        self._metrics = metrics
        self._counter = WaitingLabelCounter()
        self._task: BackgroundTask[tuple[WaitingLabels, float]] | None = None
        self._next_start = 0.0

    def poll(self) -> None:
        now = time.monotonic()
        if self._task is None and now >= self._next_start:
            self._next_start = now + _MIN_INTERVAL
            segments = self._replica.records.segments[LABEL_LOG].values()
            if candidates := [segment for segment in segments if segment.may_have_waiting_labels]:
                self._task = BackgroundTask("waiting", partial(self._count_labels, candidates))
            else:
                self._metrics.set_waiting_labels(0, None)
        elif self._task is not None and self._task.future.done():
            with suppress(RetriableError):  # the pipeline reports an outage
                waiting_labels, cpu_seconds = self._task.future.result()
                self._metrics.set_waiting_labels(*waiting_labels)
                self._next_start = now + max(_MIN_INTERVAL, cpu_seconds / _MAX_CPU_SHARE)
            self._task = None

    def clear(self) -> None:
        """Omit the gauges until the next `poll`."""
        self._metrics.set_waiting_labels(None, None)
        self._next_start = 0.0

    def _count_labels(self, segments: list[Segment], _: Event) -> tuple[WaitingLabels, float]:
        with closing(ModelStore(self._replica.settings)) as store:
            initial_seconds = time.thread_time()
            return self._counter.count_labels(store, segments), time.thread_time() - initial_seconds
