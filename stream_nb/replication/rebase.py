"""Optimistic concurrency between workers: a pending update is rebased onto their commits."""

import time
from collections.abc import Iterable, Iterator

import numpy as np

from stream_nb.errors import RetriableError
from stream_nb.learner.update import PendingUpdate
from stream_nb.records.index import INDEX_ENTRY
from stream_nb.replication.checkpoint import Checkpoint
from stream_nb.replication.replica import Replica
from stream_nb.store.changelog import ChangelogPage

#: The lock's expiry bounds how long a worker that dies blocks the others.
COMMIT_LOCK_SECONDS = 1.0
LOCK_RETRY_SECONDS = 0.001
_MIN_UNCONTENDED_COMMITS = 3


class Rebaser:
    """Keeps a worker's replica on the newest commit, and detects the loss of its partitions."""

    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._owned_partitions: frozenset[str] = frozenset()
        self._consecutive_commits = 0

    @property
    def is_uncontended(self) -> bool:
        """Whether no other worker has committed between this worker's last few commits."""
        return self._consecutive_commits >= _MIN_UNCONTENDED_COMMITS

    def set_owned_partitions(self, partition_names: Iterable[str]) -> None:
        """From now on, another worker's commit to one of these raises RetriableError."""
        self._owned_partitions = frozenset(partition_names)

    def catch_up(self) -> None:
        self._apply_page(self._replica.store.read_changelog(self._replica.position))

    def iter_commit_attempts(self, update: PendingUpdate) -> Iterator[None]:
        """Yield whenever `update` may be committed. Resume after Redis has rejected the commit."""
        if self.is_uncontended:
            yield  # without the lock: a rejection shows that there is contention again
        lock_seconds = COMMIT_LOCK_SECONDS
        while True:
            page = self._replica.store.read_changelog(self._replica.position, lock_seconds)
            self._rebase_update(update, page)
            if page.has_lock:
                yield
                lock_seconds *= 2  # the lock expired, and a faster worker would starve this one
            else:
                time.sleep(LOCK_RETRY_SECONDS)

    def mark_committed(self, checkpoint: Checkpoint) -> None:
        self._replica.mark_committed(
            checkpoint.position,
            checkpoint.record_write.delta,
            checkpoint.offsets,
            checkpoint.cursors,
        )
        self._consecutive_commits += 1

    def _rebase_update(self, update: PendingUpdate, page: ChangelogPage) -> None:
        """Apply `page` beneath `update`. Ids that both changed are rolled back and reapplied."""
        if not page.entries:
            return
        self._consecutive_commits = 0
        index_entries = b"".join(
            append.index_entries
            for entry in page.entries
            for append in entry.record_log_delta.index_appends
        )
        learner = self._replica.learner
        conflict_rows = learner.roll_back(update, np.frombuffer(index_entries, INDEX_ENTRY)["key"])
        self._apply_page(page)
        learner.reapply(update, conflict_rows)

    def _apply_page(self, page: ChangelogPage) -> None:
        offsets = self._replica.offsets
        expected_offsets = {name: offsets.get(name) for name in self._owned_partitions}
        self._replica.apply_page(page)
        for name, expected in expected_offsets.items():
            if self._replica.offsets.get(name) != expected:
                raise RetriableError(f"Another worker has committed messages of {name}.")
