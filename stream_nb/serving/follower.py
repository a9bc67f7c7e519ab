"""Keeps a predictor's replica current from the changelog, on a background thread."""

import logging
import time
from threading import Event, Thread

from stream_nb.errors import INTERNAL_ERROR_MESSAGE, FatalError, RetriableError
from stream_nb.replication.replica import Replica
from stream_nb.serving.predictor import Predictor
from stream_nb.settings import Settings, mask_secrets
from stream_nb.store.changelog import ChangelogGapError
from stream_nb.store.client import ModelStore

logger = logging.getLogger(__name__)

# Both are in seconds.
_POLL_INTERVAL = 0.1
_RETRY_INTERVAL = 1.0


class ReplicaFollower:
    """After any error it loads a new replica. Until that succeeds, the old one keeps predicting."""

    def __init__(self, settings: Settings, predictor: Predictor) -> None:
        self._settings = settings
        self._predictor = predictor
        #: The replica's store, or None if the replica must be loaded.
        self._store: ModelStore | None = None
        self._updated_at = time.monotonic()
        self._stop_requested = Event()
        self._thread = Thread(target=self._follow_changelog, name="follower", daemon=True)

    @property
    def staleness(self) -> float:
        """Seconds since the replica was last known to equal the stored model."""
        return time.monotonic() - self._updated_at

    def load_replica(self) -> None:
        """Load the model on the calling thread. Call this only before `start`."""
        started_at = time.monotonic()
        store = ModelStore(self._settings)
        try:
            snapshot = store.require_snapshot()
            replica = Replica(self._settings, store, snapshot, index_records=False)
            self._predictor.set_replica(replica)
        except BaseException:
            store.close()
            raise
        self._store = store
        self._updated_at = started_at

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        """End the thread, which closes its connection. This does not wait for a blocked read."""
        self._stop_requested.set()

    def _follow_changelog(self) -> None:
        last_failure = None
        while not self._stop_requested.wait(_RETRY_INTERVAL if last_failure else _POLL_INTERVAL):
            try:
                self._update_replica()
            except ChangelogGapError:
                self._close_store()
            except Exception as error:
                self._close_store()
                if repr(error) != last_failure:
                    _log_failure(error)
                last_failure = repr(error)
            else:
                if last_failure:
                    logger.info("Loaded the model '%s'.", self._settings.model)
                last_failure = None
        self._close_store()

    def _update_replica(self) -> None:
        if self._store is None:
            self.load_replica()
            return
        started_at = time.monotonic()
        page = self._store.read_changelog(self._predictor.replica.position)
        if page.entries:
            self._predictor.apply_page(page)
        self._updated_at = started_at

    def _close_store(self) -> None:
        if self._store is not None:
            self._store.close()
            self._store = None


def _log_failure(error: Exception) -> None:
    if isinstance(error, RetriableError | FatalError):
        logger.warning("The model is not being updated. %s", mask_secrets(str(error)))
    else:
        logger.error(INTERNAL_ERROR_MESSAGE, exc_info=error)
