"""What only Kafka knows while no worker reports: the lag, and whether a missing model existed."""

import time
from collections.abc import Callable
from contextlib import closing
from threading import Lock
from typing import Any

from stream_nb.errors import FatalError, RetriableError
from stream_nb.kafka.scanner import TopicScanner
from stream_nb.operations.progress import fetch_consumer_progress
from stream_nb.settings import Settings, mask_secrets
from stream_nb.store.client import ModelSnapshot
from stream_nb.worker.background import BackgroundTask

_MIN_INTERVAL_SECONDS = 3
#: An older result, from before the page was closed or the workers recovered, is not reported.
_MAX_AGE_SECONDS = 30


class KafkaProbe:
    """Asks Kafka in the background and on demand, so that its outage delays no report."""

    def __init__(self) -> None:
        self._lock = Lock()
        self._task: BackgroundTask[None] | None = None
        self._result: dict[str, Any] = {}
        self._finished_at = -float(_MAX_AGE_SECONDS)

    def poll(self, fetch: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        """Return the last result of `fetch`, or {"error": ...}; {} until there is one."""
        with self._lock:
            age = time.monotonic() - self._finished_at
            if age >= _MIN_INTERVAL_SECONDS and (self._task is None or self._task.future.done()):
                self._task = BackgroundTask("kafka-probe", lambda _: self._run_fetch(fetch))
            return self._result if age < _MAX_AGE_SECONDS else {}

    def _run_fetch(self, fetch: Callable[[], dict[str, Any]]) -> None:
        try:
            result = fetch()
        except (RetriableError, FatalError) as error:
            result = {"error": mask_secrets(str(error))}
        with self._lock:
            self._result = result
            self._finished_at = time.monotonic()


def fetch_lag(settings: Settings, snapshot: ModelSnapshot) -> dict[str, Any]:
    """Return {"lag": offsets}, or an error if this Kafka has none of the model's input."""
    progress = fetch_consumer_progress(settings, snapshot)
    if not progress.end_offsets:
        return {"error": f"The model has read no topic that Kafka at {settings.kafka} has."}
    return {"lag": sum(progress.lags.values())}


def fetch_model_trace(settings: Settings) -> dict[str, Any]:
    """Return {"had_model": whether a worker has committed offsets for a model of this name}."""
    with closing(TopicScanner(settings)) as scanner:
        names = [name for topic in settings.input for name in scanner.cluster.get_partitions(topic)]
        offsets = scanner.get_group_offsets(names) if names else {}
    return {"had_model": any(offset.instance_id for offset in offsets.values())}
