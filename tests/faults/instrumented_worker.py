"""A worker process that starts quickly and can be killed or suspended at a step of a commit."""

import multiprocessing
import os
import pickle
import signal

import psutil

from tests.faults.instrumentation import run_instrumented_worker
from tests.support import WorkerProcess

_SESSION_TIMEOUTS = {
    "STREAM_NB_KAFKA_CONSUMER_SESSION_TIMEOUT_MS": "2000",
    "STREAM_NB_KAFKA_CONSUMER_HEARTBEAT_INTERVAL_MS": "200",
}
#: With these, Kafka reassigns a dead worker's partitions and aborts its transaction in seconds.
SHORT_TIMEOUTS = _SESSION_TIMEOUTS | {
    "STREAM_NB_KAFKA_PRODUCER_TRANSACTION_TIMEOUT_MS": "3000",
    # A restarted broker sometimes fails to expire its former group members, and waits this long.
    "STREAM_NB_KAFKA_CONSUMER_MAX_POLL_INTERVAL_MS": "20000",
}

_forkserver = multiprocessing.get_context("forkserver")
_forkserver.set_forkserver_preload(["tests.faults.preloaded", "tests.faults.instrumentation"])


class _ForkedProcess(_forkserver.Process):
    """Adds the parts of `Popen`'s interface that `WorkerProcess` uses."""

    @property
    def returncode(self):
        return self.exitcode

    def poll(self):
        return self.exitcode

    def wait(self, timeout=None):
        self.join(timeout)
        assert self.exitcode is not None, f"The worker did not exit within {timeout} s"
        return self.exitcode


class InstrumentedWorker(WorkerProcess):
    """A worker on `stack` that is controlled through files, as instrumentation.py describes."""

    def __init__(self, stack, *options, env=None):
        self.control_directory = stack.directory / f"worker-{stack.model}-{len(stack.workers)}"
        self.control_directory.mkdir()
        variables = stack.get_environment() | SHORT_TIMEOUTS | (env or {})
        if variables.get("STREAM_NB_KAFKA_CONSUMER_GROUP_PROTOCOL") == "consumer":
            for name in _SESSION_TIMEOUTS:  # With that protocol the broker sets them.
                del variables[name]
        super().__init__(options, self.control_directory, variables, program=())
        stack.workers.append(self)

    def _start_process(self, program, arguments, environment):
        process = _ForkedProcess(
            target=run_instrumented_worker,
            args=(arguments, environment, self._log_path, self.control_directory),
            daemon=True,
        )
        process.start()
        return process

    @property
    def is_ready(self):
        return self.http_get("/readyz")[0] == 200

    @property
    def is_suspended(self):
        return psutil.Process(self.process.pid).status() == psutil.STATUS_STOPPED

    @property
    def resident_bytes(self):
        return psutil.Process(self.process.pid).memory_info().rss

    def get_partitions(self):
        """Return the partitions that the worker is reading, as `topic:partition`."""
        return {
            f"{sample.labels['topic']}:{sample.labels['partition']}"
            for sample in self.scrape_metrics().samples
            if sample.name == "stream_nb_consumer_lag"
        }

    def set_breakpoint(self, step, signal_number):
        """Make the worker send itself `signal_number` when it next reaches `step`."""
        temporary_path = self.control_directory / "breakpoint.tmp"
        temporary_path.write_text(str(int(signal_number)))
        temporary_path.rename(self.control_directory / step)

    def has_reached(self, step):
        """Return whether the worker has consumed the breakpoint at `step`."""
        return not (self.control_directory / step).exists()

    def suspend(self):
        os.kill(self.process.pid, signal.SIGSTOP)

    def resume(self):
        os.kill(self.process.pid, signal.SIGCONT)

    def dump_replica(self):
        """Return the replica's commit id, class counts and count entries, between two batches."""
        request_path = self.control_directory / "dump-request"
        request_path.touch()
        self.wait_until(lambda: not request_path.exists(), "the replica dump")
        return pickle.loads((self.control_directory / "replica-dump").read_bytes())

    def wait_for_exit(self):
        """Wait until the worker exits by itself, and return its status and last log line."""
        return self.process.wait(240), self.read_log().splitlines()[-1]
