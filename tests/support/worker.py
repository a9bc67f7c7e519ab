"""Runs `stream-nb run` as a subprocess and observes it through its log and HTTP endpoints."""

import http.client
import os
import subprocess
import sys

from prometheus_client.parser import text_string_to_metric_families

from scripts.servers import allocate_port
from tests.support.waiting import wait_until

#: A killed worker's partitions are reassigned in a few seconds instead of the default 45.
SHORT_SESSION_TIMEOUTS = {
    "STREAM_NB_KAFKA_CONSUMER_SESSION_TIMEOUT_MS": "4000",
    "STREAM_NB_KAFKA_CONSUMER_HEARTBEAT_INTERVAL_MS": "300",
}


def build_environment(overrides=None):
    """Return this process's environment without its STREAM_NB_ variables, plus `overrides`."""
    inherited = {
        name: value for name, value in os.environ.items() if not name.startswith("STREAM_NB_")
    }
    return inherited | (overrides or {})


class MetricsScrape:
    """The samples of one /metrics response."""

    def __init__(self, text):
        families = text_string_to_metric_families(text)
        self.samples = [sample for family in families for sample in family.samples]

    def get_total(self, name, **labels):
        """Return the sum of the series of `stream_nb_<name>` that have all of `labels`."""
        return sum(
            sample.value
            for sample in self.samples
            if sample.name == f"stream_nb_{name}" and labels.items() <= sample.labels.items()
        )


class WorkerProcess:
    """A worker that logs to a file in `directory`. `program` is the interpreter's arguments."""

    def __init__(self, options, directory, env, program):
        self.port = allocate_port()
        self.listen = f"127.0.0.1:{self.port}"
        self._log_path = directory / f"worker-{self.port}.log"
        self._log_path.write_bytes(b"")
        arguments = ["run", *map(str, options), "--listen", self.listen]
        self.process = self._start_process(program, arguments, build_environment(env))

    def _start_process(self, program, arguments, environment):
        with self._log_path.open("ab") as log_file:
            return subprocess.Popen(
                [sys.executable, *program, *arguments],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log_file,
                stderr=log_file,
            )

    def read_log(self):
        """Return everything that the worker has written to stdout and stderr."""
        return self._log_path.read_text(errors="replace")

    def http_get(self, path):
        """Return the status and body of `GET path`, or (None, "") if the connection fails."""
        connection = http.client.HTTPConnection(self.listen, timeout=10)
        try:
            connection.request("GET", path)
            response = connection.getresponse()
            return response.status, response.read().decode()
        except OSError:
            return None, ""
        finally:
            connection.close()

    def scrape_metrics(self):
        return MetricsScrape(self.http_get("/metrics")[1])

    def get_metric(self, name, **labels):
        """Return `MetricsScrape.get_total(name, **labels)` of a new scrape."""
        return self.scrape_metrics().get_total(name, **labels)

    def wait_until(self, condition, description="the condition", timeout=60):
        """Like `wait_until`, but fail as soon as the worker exits. Failures include its log."""

        def check_condition():
            if self.process.poll() is not None:
                raise AssertionError(
                    f"The worker exited with status {self.process.returncode}:\n{self.read_log()}"
                )
            return condition()

        def describe_timeout():
            return f"{description}. Worker log:\n{self.read_log()[-3000:]}"

        return wait_until(check_condition, describe_timeout, timeout)

    def wait_until_ready(self):
        """Wait until /readyz returns 200, and return this worker."""
        # The first start in a checkout compiles the kernels.
        self.wait_until(lambda: self.http_get("/readyz")[0] == 200, "/readyz", timeout=240)
        return self

    def wait_until_committed(self, message_count, timeout=60):
        """Wait until this worker has committed `message_count` input messages."""
        self.wait_until(
            lambda: self.get_metric("messages_total") >= message_count,
            f"{message_count} committed messages",
            timeout,
        )

    def stop(self, timeout=15):
        """Send SIGTERM and return the exit status."""
        self.process.terminate()
        return self.process.wait(timeout)

    def kill(self):
        self.process.kill()
        self.process.wait()
