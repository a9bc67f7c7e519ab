"""The `workers` hash, in which each worker reports its state at a fixed interval."""

from typing import Literal

import msgspec
from msgspec import Struct

from stream_nb.store.client import ModelStore
from stream_nb.store.connection import translate_errors
from stream_nb.store.keys import FORMAT_VERSION

#: Seconds.
HEARTBEAT_INTERVAL = 2.0
#: A worker that has not reported for this many seconds is not running.
HEARTBEAT_TIMEOUT = 10.0

#: A worker that has exited with an error is "failed". One that was stopped has no status.
type WorkerState = Literal["ready", "starting", "blocked", "failed"]


class WorkerStatus(Struct, frozen=True):
    """The field names are part of the stored format."""

    #: `host:pid`.
    name: str
    reported_at: float
    state: WorkerState
    #: Why the worker is not ready. It holds no secret.
    reason: str | None = None
    #: The uncommitted offsets of its partitions.
    lag: int = 0

    def is_running(self, now: float) -> bool:
        return self.state != "failed" and now - self.reported_at < HEARTBEAT_TIMEOUT


def write_worker_status(
    store: ModelStore, worker_id: str, status: WorkerStatus | None, now: float
) -> bool:
    """Store `status`, or delete the worker's if it is None. Return whether the model exists."""
    arguments = [
        FORMAT_VERSION,
        worker_id,
        b"" if status is None else msgspec.json.encode(status),
        int(status is None or status.state == "failed"),
        now - HEARTBEAT_TIMEOUT,
    ]
    return bool(store.run_script("heartbeat", [store.keys.meta, store.keys.workers], arguments))


def read_worker_statuses(store: ModelStore) -> list[WorkerStatus]:
    """Return the last status of each worker, by name. The last ones to run remain after expiry."""
    with translate_errors():
        values = store.redis.hvals(store.keys.workers)
    statuses = [msgspec.json.decode(value, type=WorkerStatus) for value in values]
    return sorted(statuses, key=lambda status: status.name)
