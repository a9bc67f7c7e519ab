"""Detects a consumer that has stopped fetching although its partitions have unread messages."""

import time
from collections.abc import Callable, Collection

from stream_nb.errors import RetriableError

#: Seconds between two comparisons of the idle partitions' positions with their end offsets.
CHECK_INTERVAL = 5.0
#: Seconds for which a stall of the whole consumer is tolerated before it is restarted.
_RESTART_TIMEOUT = 30.0


class ProgressMonitor:
    """It asks the broker, because librdkafka's cached end offsets freeze when fetching stops."""

    def __init__(
        self,
        start_offsets: dict[str, int],
        fetch_end_offsets: Callable[[Collection[str]], dict[str, int]],
    ) -> None:
        self._positions = dict(start_offsets)
        self._fetch_end_offsets = fetch_end_offsets
        self._checked_at = self._progressed_at = time.monotonic()
        self._checked_positions = dict(start_offsets)
        self._was_drained = False
        self._suspects: set[str] = set()
        self._stalled: set[str] = set()
        self._end_offsets: dict[str, int] = {}

    @property
    def stalled_partitions(self) -> list[str]:
        return sorted(self._stalled)

    @property
    def end_offsets(self) -> dict[str, int]:
        """As the broker last reported them, for the partitions that were idle."""
        return self._end_offsets

    def record_read(self, next_offsets: dict[str, int], *, is_drained: bool) -> None:
        self._positions |= next_offsets
        self._stalled -= next_offsets.keys()
        self._was_drained |= is_drained
        if next_offsets:
            self._progressed_at = time.monotonic()

    def check_progress(self, paused_partitions: Collection[str]) -> None:
        """A partition is stalled if it has unread messages and no progress at two checks in a row.

        Raise RetriableError if no partition has made progress for `_RESTART_TIMEOUT`.
        """
        now = time.monotonic()
        if now - self._checked_at < CHECK_INTERVAL:
            return
        # Until the queue has been drained, an idle partition's messages may be waiting in it.
        idle = [
            name
            for name, position in self._positions.items()
            if self._was_drained
            and position == self._checked_positions[name]
            and name not in paused_partitions
        ]
        try:
            self._end_offsets = self._fetch_end_offsets(idle)
            suspects = {name for name in idle if self._end_offsets[name] > self._positions[name]}
        except RetriableError:
            suspects = set(idle)
        self._stalled = suspects & self._suspects
        self._suspects = suspects
        self._checked_at = time.monotonic()
        self._checked_positions = dict(self._positions)
        self._was_drained = False
        if not suspects:
            self._progressed_at = now
        elif self._stalled and now - self._progressed_at > _RESTART_TIMEOUT:
            names = ", ".join(self.stalled_partitions)
            raise RetriableError(f"The consumer has stopped fetching {names}.")
