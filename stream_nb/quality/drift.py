"""Detection of increases in the error rate, with River's ADWIN."""

import logging
from concurrent.futures import Future, ThreadPoolExecutor
from importlib import import_module
from typing import Any

logger = logging.getLogger(__name__)

# River takes seconds to import, and a starting worker should not wait for that.
#: At this many labels, the import starts in the background.
_START_IMPORT_LABEL_COUNT = 32
#: At this many labels a drift could be detected, so the import is awaited.
_AWAIT_IMPORT_LABEL_COUNT = 128


class DriftDetector:
    """Counts and logs the drifts after which the error rate is higher."""

    def __init__(self) -> None:
        self._adwin_future: Future[Any] | None = None
        self._buffered_losses: list[float] = []

    def add_losses(self, losses: list[float]) -> int:
        """Add the 0-1 `losses` of the next scored labels, and return the number of new drifts."""
        self._buffered_losses += losses
        adwin = self._load_adwin()
        if adwin is None:
            return 0
        losses = self._buffered_losses
        self._buffered_losses = []
        drift_count = 0
        # ADWIN tests once every `clock` labels. After a detection, its estimate covers only the
        # labels that follow the change.
        for start in range(0, len(losses), adwin.clock):
            previous_error_rate = adwin.estimation
            for loss in losses[start : start + adwin.clock]:
                adwin.update(loss)
                if adwin.drift_detected and adwin.estimation > previous_error_rate:
                    drift_count += 1
                    logger.warning(
                        "Drift: errors rose from %.1f%% to %.1f%% of labels.",
                        100 * previous_error_rate,
                        100 * adwin.estimation,
                    )
        return drift_count

    def _load_adwin(self) -> Any | None:
        """Return the ADWIN instance, or None while it is neither imported nor required."""
        label_count = len(self._buffered_losses)
        if self._adwin_future is None:
            if label_count < _START_IMPORT_LABEL_COUNT:
                return None
            executor = ThreadPoolExecutor(1, "import")
            self._adwin_future = executor.submit(lambda: import_module("river.drift").ADWIN())
            executor.shutdown(wait=False)
        if self._adwin_future.done() or label_count >= _AWAIT_IMPORT_LABEL_COUNT:
            return self._adwin_future.result()
        return None
