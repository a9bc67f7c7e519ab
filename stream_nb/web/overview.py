"""The report on the model's state, its workers and their activity. All of it comes from Redis."""

import logging
import time
from contextlib import suppress
from functools import partial
from typing import Any

import msgspec

from stream_nb.errors import INTERNAL_ERROR_MESSAGE, FatalError, RetriableError
from stream_nb.quality.counters import Counters
from stream_nb.settings import mask_secrets
from stream_nb.store import history
from stream_nb.store.client import ModelSnapshot, ModelStore
from stream_nb.store.history import SPANS
from stream_nb.store.waiting import WaitingLabelCounter
from stream_nb.store.worker_status import read_worker_statuses
from stream_nb.web.data_access import StoreProvider, ThrottledCache
from stream_nb.web.history import build_chart_points, compute_message_rate, find_input_warning
from stream_nb.web.kafka_probe import KafkaProbe, fetch_lag, fetch_model_trace
from stream_nb.web.summaries import summarize_dead_letters, summarize_predictions, summarize_quality

logger = logging.getLogger(__name__)

#: What a client is told about an unexpected exception.
SERVER_ERROR_MESSAGE = "Internal error in the dashboard. Its log has the traceback."

_SERVER_ERROR_STATUS = {"state": "unreadable", "error": SERVER_ERROR_MESSAGE}
#: With fewer events or labels than this in the span, a panel shows the model's all-time counters.
_MIN_SAMPLE_SIZE = 100
_MIN_RELOAD_SECONDS = 0.5


class OverviewReporter:
    """One thread samples the state, so that an outage blocks no request. Any may get a report."""

    def __init__(self, store_provider: StoreProvider) -> None:
        """Raise `FatalError` for invalid settings. An unavailable Redis is only reported."""
        self._store_provider = store_provider
        self._settings = store_provider.settings
        self._status: dict[str, Any] = {}
        #: The last snapshot that was read. It remains if the model disappears.
        self._snapshot: ModelSnapshot | None = None
        self._lag_probe = KafkaProbe()
        self._trace_probe = KafkaProbe()
        self._waiting_counter = WaitingLabelCounter()
        self._create_caches()
        with suppress(RetriableError):
            self._status = self._read_status()

    def take_sample(self) -> None:
        """Read the state of the model and its workers. An error becomes the reported state."""
        try:
            self._status = self._read_status()
        except RetriableError as error:
            self._status = {"state": "down", "error": mask_secrets(str(error))}
        except FatalError as error:
            self._status = {"state": "unreadable", "error": mask_secrets(str(error))}
        except Exception:
            if self._status != _SERVER_ERROR_STATUS:
                logger.exception(INTERNAL_ERROR_MESSAGE)
            self._status = _SERVER_ERROR_STATUS

    def get_report(self, span: int) -> dict[str, Any]:
        """Return the state, and if the model is readable, the activity of the last `span` s."""
        report: dict[str, Any] = {"model": self._settings.model, **self._status}
        snapshot = self._snapshot
        if report["state"] == "no-model":
            trace = self._trace_probe.poll(partial(fetch_model_trace, self._settings))
            return report | {"state": "gone"} if trace.get("had_model") else report
        if snapshot is None or report["state"] not in ("live", "no-data"):
            return report
        states = {worker["state"] for worker in report["workers"]}
        if states == {"ready"}:
            report["backlog"] = {"lag": sum(worker["lag"] for worker in report["workers"])}
        else:
            report["backlog"] = self._lag_probe.poll(partial(fetch_lag, self._settings, snapshot))
        try:
            return report | {
                "chart": self._charts[span].get_value(),
                "waiting": self._waiting_labels.get_value(),
                **self._summaries[span].get_value(),
            }
        except RetriableError as error:
            return {"model": report["model"], "state": "down", "error": mask_secrets(str(error))}

    def _create_caches(self) -> None:
        self._charts = {
            span: ThrottledCache(partial(self._read_chart, span), _MIN_RELOAD_SECONDS)
            for span in SPANS
        }
        self._summaries = {
            span: ThrottledCache(partial(self._read_summaries, span), _MIN_RELOAD_SECONDS)
            for span in SPANS
        }
        self._waiting_labels = ThrottledCache(self._count_waiting_labels, _MIN_RELOAD_SECONDS)

    def _read_status(self) -> dict[str, Any]:
        with self._store_provider.use_store() as store:
            snapshot = store.read_snapshot()
            statuses = read_worker_statuses(store)
            now = time.time()
            failures = [status for status in statuses if status.state == "failed"]
            workers = {
                "time": now,
                "workers": msgspec.to_builtins([item for item in statuses if item.is_running(now)]),
                "failure": max(failures, key=lambda status: status.reported_at, default=None),
            }
            if snapshot is None:
                has_lost_data = self._snapshot is not None and self._snapshot.position.byte_offset
                return workers | {"state": "gone" if has_lost_data else "no-model"}
            activity = _read_activity(store, snapshot, now)
        state = "live" if activity["messages"] or snapshot.class_counts else "no-data"
        if state != self._status.get("state"):
            self._create_caches()
        self._snapshot = snapshot
        return workers | activity | {"state": state}

    def _read_chart(self, span: int) -> dict[str, Any]:
        now = time.time()
        with self._store_provider.use_store() as store:
            samples_by_span = {
                ring_span: history.read_samples(store, ring_span, now)
                for ring_span in SPANS
                if ring_span <= span
            }
        return {"points": build_chart_points(samples_by_span), "end": now}

    def _read_summaries(self, span: int) -> dict[str, Any]:
        now = time.time()
        with self._store_provider.use_store() as store:
            start = history.read_first_snapshot(store, now - span)
            counters = store.read_counters()
        # A counter that has decreased means that the snapshot is from before a rebuild.
        if start is None or start.counters - counters:
            return _summarize_counters(counters, counters, None) | {"counters_read_at": now}
        summaries = _summarize_counters(counters, counters - start.counters, now - start.timestamp)
        return summaries | {"counters_read_at": now}

    def _count_waiting_labels(self) -> dict[str, Any]:
        segments = self._snapshot.segments if self._snapshot else []
        with self._store_provider.use_store() as store:
            label_count, oldest_timestamp = self._waiting_counter.count_labels(store, segments)
        return {"labels": label_count, "oldest_at": oldest_timestamp}


def _read_activity(store: ModelStore, snapshot: ModelSnapshot, now: float) -> dict[str, Any]:
    """Return the values whose cost does not depend on the number of classes."""
    samples = history.read_samples(store, SPANS[0], now)
    current = history.read_current_sample(store, now)
    last_message_at = history.read_last_message_time(store) or max(
        (segment.written_at for segment in snapshot.segments), default=None
    )
    rate = compute_message_rate(samples, current)
    if not samples or samples[0].message_count == current.message_count:
        samples = [
            sample for span in SPANS[1:] for sample in history.read_samples(store, span, now)
        ]
    return {
        "format": snapshot.format_version,
        "learned": sum(snapshot.class_counts.values()),
        "classes": len(snapshot.class_counts),
        "messages": current.message_count,
        "last_message_at": last_message_at,
        "rate": rate,
        "input_warning": find_input_warning(samples, current),
    }


def _summarize_counters(
    all_counters: Counters, recent_counters: Counters, seconds: float | None
) -> dict[str, Any]:
    """Summarize the last `seconds`. A summary without "seconds" covers the model's lifetime."""
    predictions = summarize_predictions(recent_counters)
    predictions["seconds"] = seconds
    if predictions["events"] < _MIN_SAMPLE_SIZE:
        predictions = summarize_predictions(all_counters)
    quality = summarize_quality(recent_counters)
    quality["seconds"] = seconds
    if quality["labels"] < _MIN_SAMPLE_SIZE:
        quality = summarize_quality(all_counters)
    return {
        "dead_letters": {
            "seconds": seconds,
            "reasons": summarize_dead_letters(recent_counters),
            "all_reasons": summarize_dead_letters(all_counters),
        },
        "predictions": predictions,
        "quality": quality,
    }
