"""A single thread that runs tasks in order, and runs none after one has failed."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any


class SerialExecutor:
    def __init__(self, thread_name: str) -> None:
        self._pool = ThreadPoolExecutor(1, thread_name)
        self._last_future: Future[Any] | None = None
        self._previous_future: Future[Any] | None = None

    def submit[Result](self, task: Callable[[], Result]) -> Future[Result]:
        """Queue `task`. One task may wait behind the running one; beyond that, this blocks."""
        if self._previous_future:
            self._previous_future.result()
        self._previous_future = self._last_future
        future = self._pool.submit(_run_after, self._previous_future, task)
        self._last_future = future
        return future

    def join(self) -> None:
        """Wait for all tasks, and raise the first failure."""
        if self._last_future:
            self._last_future.result()

    def wait_until_idle(self) -> None:
        """Wait for all tasks, without raising."""
        if self._last_future:
            wait([self._last_future])

    def close(self) -> None:
        self._pool.shutdown()


def _run_after[Result](predecessor: Future[Any] | None, task: Callable[[], Result]) -> Result:
    if predecessor:
        predecessor.result()
    return task()
