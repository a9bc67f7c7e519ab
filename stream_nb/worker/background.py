"""A cancelable task on its own thread, for work that must not delay the pipeline."""

from collections.abc import Callable
from concurrent.futures import Future
from threading import Event, Thread

#: Seconds. A task that waits for an unavailable server is abandoned, and ends when that times out.
_CANCEL_TIMEOUT = 2.0


class BackgroundTask[Result]:
    def __init__(self, name: str, function: Callable[[Event], Result]) -> None:
        """Start `function`. It must return or raise soon after its argument is set."""
        self.future: Future[Result] = Future()
        self._cancel_requested = Event()
        self._thread = Thread(target=self._run, args=[function], name=name, daemon=True)
        self._thread.start()

    def cancel(self) -> None:
        self._cancel_requested.set()
        self._thread.join(_CANCEL_TIMEOUT)

    def _run(self, function: Callable[[Event], Result]) -> None:
        try:
            self.future.set_result(function(self._cancel_requested))
        except Exception as error:
            self.future.set_exception(error)
