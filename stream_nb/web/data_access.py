"""How the dashboard reads Redis: one shared client, and caches that limit the cost of reading."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import Lock

from stream_nb.errors import RetriableError
from stream_nb.settings import Settings
from stream_nb.store.client import ModelStore

#: A cached value is kept for this many times the CPU time that loading it took. Redis spends less
#: on a load than this process does, so that also bounds the cost to the workers.
_IDLE_TIME_FACTOR = 300


class StoreProvider:
    """Shares one `ModelStore` among threads, and replaces it after an error to follow failovers."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._store = ModelStore(settings)

    @contextmanager
    def use_store(self) -> Iterator[ModelStore]:
        """Yield the current store, and replace it if the block raises `RetriableError`."""
        store = self._store
        try:
            yield store
        except RetriableError:
            # Other threads may still use the old store. It closes when it is garbage collected.
            self._store = ModelStore(self.settings)
            raise

    def close(self) -> None:
        self._store.close()


class ThrottledCache[T]:
    """Caches the result of `load` for all clients, and reloads it on demand after it expires.

    The value expires after `min_interval` seconds, or later if `load` is expensive.
    """

    def __init__(self, load: Callable[[], T], min_interval: float) -> None:
        self._load = load
        self._min_interval = min_interval
        self._lock = Lock()
        self._expires_at = 0.0
        self._last_cpu_seconds = 0.0

    def get_value(self, *, force_reload: bool = False) -> T:
        with self._lock:
            if force_reload or time.monotonic() >= self._expires_at:
                self._reload_value()
            return self._value

    def _reload_value(self) -> None:
        self._expires_at = 0.0  # if `load` raises, the stale value is never returned
        started_at = time.thread_time()
        self._value = self._load()
        cpu_seconds = time.thread_time() - started_at
        # Use the cheaper of two loads, or one kernel compilation would stall a panel for hours.
        idle_seconds = _IDLE_TIME_FACTOR * min(cpu_seconds, self._last_cpu_seconds)
        self._last_cpu_seconds = cpu_seconds
        self._expires_at = time.monotonic() + max(self._min_interval, idle_seconds)
