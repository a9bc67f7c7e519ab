"""Kafka and Redis on loopback for the duration of the demo, without Docker, Java or root."""

import logging
import shutil
import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path

from confluent_kafka import Producer

from stream_nb.errors import FatalError

_HOST = "127.0.0.1"
_START_TIMEOUT = 20

# Runs its arguments, and terminates them when its stdin closes. The operating system closes that
# pipe however the demo exits, so Redis never outlives it.
_SUPERVISOR_SCRIPT = '"$@" & read _; kill $!; wait'


@dataclass(frozen=True)
class Service:
    address: str
    #: The program or library that serves `address`, for display.
    implementation: str
    is_simulated: bool


@contextmanager
def run_kafka() -> Iterator[Service]:
    """Run librdkafka's mock cluster, which lives in the threads of the client that owns it."""
    owner = Producer(
        {"test.mock.num.brokers": 1, "log_level": 3}, logger=logging.getLogger(__name__)
    )
    try:
        (broker,) = owner.list_topics(timeout=_START_TIMEOUT).brokers.values()
        address = f"{broker.host}:{broker.port}"
        yield Service(address, "librdkafka's mock cluster", is_simulated=True)
    finally:
        owner.close()


def run_redis() -> AbstractContextManager[Service]:
    """Run redis-server if it is on PATH, or else fakeredis."""
    program = shutil.which("redis-server")
    return _run_redis_server(program) if program else _run_fakeredis()


@contextmanager
def _run_redis_server(program: str) -> Iterator[Service]:
    with socket.create_server((_HOST, 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory(prefix="stream-nb-demo-") as directory:
        log_path = Path(directory, "redis.log")
        options = ["--bind", _HOST, "--port", str(port), "--save", "", "--dir", directory]
        with (
            log_path.open("wb") as log_file,
            # A separate session, so that Ctrl-C does not stop Redis before the workers.
            subprocess.Popen(
                ["/bin/sh", "-c", _SUPERVISOR_SCRIPT, "sh", program, *options],
                stdin=subprocess.PIPE,
                stdout=log_file,
                stderr=log_file,
                start_new_session=True,
            ),
        ):
            _wait_until_listening(port, log_path)
            yield Service(f"redis://{_HOST}:{port}/0", "redis-server", is_simulated=False)


def _wait_until_listening(port: int, log_path: Path) -> None:
    deadline = time.monotonic() + _START_TIMEOUT
    while time.monotonic() < deadline:
        with socket.socket() as probe:
            if probe.connect_ex((_HOST, port)) == 0:
                return
        time.sleep(0.02)
    log_tail = log_path.read_text(errors="replace").strip()[-200:]
    raise FatalError(
        f"redis-server did not start: {log_tail}. "
        "Fix it, or remove it from PATH so that the demo uses fakeredis."
    )


@contextmanager
def _run_fakeredis() -> Iterator[Service]:
    from fakeredis import TcpFakeServer

    with TcpFakeServer((_HOST, 0)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            url = f"redis://{_HOST}:{server.server_address[1]}/0"
            yield Service(url, "fakeredis, since redis-server is not on PATH", is_simulated=True)
        finally:
            server.shutdown()
