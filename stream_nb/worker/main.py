"""The worker process: signal handling, the monitoring server and memory tuning."""

import ctypes
import gc
import logging
import math
import os
import platform
import signal
import time
from concurrent.futures import ThreadPoolExecutor, wait

from stream_nb.monitoring.health import serve_monitoring
from stream_nb.settings import Settings
from stream_nb.worker.worker import Worker

logger = logging.getLogger(__name__)

#: Seconds in which a worker must finish its batch after SIGTERM or SIGINT.
_SHUTDOWN_TIMEOUT = 8

#: Values for glibc's `mallopt`, by parameter number.
_MALLOC_OPTIONS = {
    -3: 16 * 2**20,  # M_MMAP_THRESHOLD
    -1: 64 * 2**20,  # M_TRIM_THRESHOLD
    -2: 32 * 2**20,  # M_TOP_PAD
}


def tune_memory() -> None:
    """Configure the process for batches: many short-lived objects without reference cycles."""
    gc.freeze()
    gc.set_threshold(500_000)
    if platform.libc_ver()[0] == "glibc":
        # Keep freed buffers for the next batch: mapping new pages costs more than filling them.
        for parameter, size in _MALLOC_OPTIONS.items():
            ctypes.CDLL(None).mallopt(parameter, size)


def run_worker(settings: Settings) -> None:
    """Run a worker until SIGTERM or SIGINT."""
    worker = Worker(settings)
    deadline = math.inf

    def handle_signal(*_: object) -> None:
        nonlocal deadline
        deadline = min(deadline, time.monotonic() + _SHUTDOWN_TIMEOUT)
        worker.stop()

    signal.signal(signal.SIGTERM, handle_signal)
    signal.signal(signal.SIGINT, handle_signal)
    tune_memory()

    # A blocking Kafka call does not handle signals, so the poll loop runs in its own thread.
    with (
        serve_monitoring(settings.listen, worker.health, worker.metrics),
        ThreadPoolExecutor(1, "consumer") as pool,
    ):
        future = pool.submit(worker.run)
        while not wait([future], 0.1).done:
            if time.monotonic() > deadline:
                logger.warning("Stopped without finishing the batch. It will be processed again.")
                os._exit(0)
        future.result()
    logger.info("Stopped.")
