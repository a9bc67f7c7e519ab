"""Run Apache Kafka and Redis on loopback, without Docker or root.

    python scripts/servers.py start    # both, in the background, on their default ports
    python scripts/servers.py stop     # their data stays in .servers/data

Tests and benchmarks use `KafkaServer` and `RedisServer`. An instance always keeps its port and its
directory, so `kill()` followed by `start()` simulates a crash and a restart.
"""

import argparse
import fcntl
import hashlib
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Self

SERVERS_DIRECTORY = Path(__file__).resolve().parents[1] / ".servers"
POM_PATH = Path(__file__).with_name("kafka-pom.xml")
JVM_LOG_ERRORS_ONLY = "-Dorg.slf4j.simpleLogger.defaultLogLevel=error"
PORTS_PER_BLOCK = 100

SINGLE_NODE_SETTINGS = {
    "offsets.topic.replication.factor": 1,
    "offsets.topic.num.partitions": 1,
    "transaction.state.log.replication.factor": 1,
    "transaction.state.log.min.isr": 1,
    "transaction.state.log.num.partitions": 1,
    "log.cleaner.dedupe.buffer.size": 2**22,
    # Short timeouts for group joins, dead members, abandoned transactions and broker restarts.
    "group.initial.rebalance.delay.ms": 0,
    "group.min.session.timeout.ms": 500,
    "group.consumer.assignment.interval.ms": 0,
    "group.consumer.min.heartbeat.interval.ms": 200,
    "group.consumer.heartbeat.interval.ms": 500,
    "group.consumer.min.session.timeout.ms": 1000,
    "group.consumer.session.timeout.ms": 6000,
    "transaction.abort.timed.out.transaction.cleanup.interval.ms": 1000,
    "broker.heartbeat.interval.ms": 500,
    "broker.session.timeout.ms": 4000,
}


class UnavailableError(Exception):
    """A server or program is not available on this machine. The message gives the fix."""


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def _generate_unused_ports() -> Iterator[int]:
    """Yield unused ports, each at most once across all concurrent test processes.

    A server binds its port seconds after the allocation and releases it during a restart, so a
    port without a listener is not necessarily free. A process reserves a block of ports by binding
    the first one for UDP until it exits. All blocks are below the ephemeral port range.
    """
    with ExitStack() as reservations:
        for first_port in range(10_000, 32_000, PORTS_PER_BLOCK):
            reservation = socket.socket(type=socket.SOCK_DGRAM)
            try:
                reservation.bind(("127.0.0.1", first_port))
            except OSError:
                reservation.close()
                continue
            reservations.enter_context(reservation)
            block = range(first_port, first_port + PORTS_PER_BLOCK)
            yield from (port for port in block if not is_listening(port))


_unused_ports = _generate_unused_ports()


def allocate_port() -> int:
    """Return a loopback port that no other caller, in any test process, receives."""
    return next(_unused_ports)


def poll_until(condition: Callable[[], bool], timeout: float) -> bool:
    """Return True once `condition` holds, or False after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.02)
    return True


def find_program(name: str, hint: str) -> str:
    """Return the path of `name` on PATH, or raise UnavailableError with `hint`."""
    if path := shutil.which(name):
        return path
    raise UnavailableError(f"{name} is not on PATH: {hint}")


@contextmanager
def _acquire_lock(name: str) -> Iterator[None]:
    """Hold the file lock `name`, so that only one test process downloads at a time."""
    SERVERS_DIRECTORY.mkdir(exist_ok=True)
    with (SERVERS_DIRECTORY / f"{name}.lock").open("w") as lock_file:
        fcntl.flock(lock_file, fcntl.LOCK_EX)
        yield


def _run_download(command: Sequence[str | Path], package: str) -> None:
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        output = result.stdout + result.stderr
        raise UnavailableError(f"could not download {package}: {output[:500]}")


def install_conda_program(package: str, program_name: str) -> str:
    """Return the path of `program_name` in the conda-forge `package`, installed on first use.

    `package` may have a version constraint, as in "redis-server=8".
    """
    prefix = SERVERS_DIRECTORY / package.replace("=", "-")
    program_path = prefix / "bin" / program_name
    with _acquire_lock(prefix.name):
        if not program_path.exists():
            micromamba = find_program("micromamba", f"install it, so that it can fetch {package}")
            command = [micromamba, "create", "-qy", "-p", prefix, "-c", "conda-forge", package]
            with _acquire_lock("micromamba"):
                _run_download(command, package)
    return str(program_path)


def find_redis_server() -> str:
    """Return the path of redis-server on PATH, falling back to conda-forge's build."""
    if path := shutil.which("redis-server"):
        return path
    try:
        return install_conda_program("redis-server=8", "redis-server")
    except UnavailableError as error:
        hint = "apt install redis-server, or brew install redis"
        raise UnavailableError(f"redis-server is not on PATH: {hint} (also, {error})") from None


def find_java() -> str:
    return find_program("java", "install Java 17 or later (apt install default-jdk-headless)")


def get_kafka_classpath(version: str | None = None) -> str:
    """Return the classpath of Kafka's jars, which Maven downloads once for each POM.

    `version` replaces the Kafka version in the POM.
    """
    pom = POM_PATH.read_text()
    if version is not None:
        pom = re.sub(r"(>kafka[^<]*</artifactId>\s*<version>)[^<]+", rf"\g<1>{version}", pom)
    jar_directory = SERVERS_DIRECTORY / f"kafka-{hashlib.sha256(pom.encode()).hexdigest()[:8]}"
    with _acquire_lock("kafka"):
        if not jar_directory.exists():
            maven = find_program("mvn", "install Maven, which fetches Kafka (apt install maven)")
            partial_directory = jar_directory.with_suffix(".partial")
            pom_path = jar_directory.with_suffix(".xml")
            pom_path.write_text(pom)
            goal = ["dependency:copy-dependencies", f"-DoutputDirectory={partial_directory}"]
            _run_download([maven, "-B", "-q", "-f", pom_path, *goal], "Kafka")
            partial_directory.rename(jar_directory)
    return str(jar_directory / "*")


class Server:
    """A process that listens on a loopback port and keeps all of its files in one directory."""

    process: subprocess.Popen[bytes]

    def __init__(self, directory: Path, port: int | None) -> None:
        self.directory = directory.resolve()
        self.directory.mkdir(parents=True, exist_ok=True)
        self.port = port or allocate_port()
        self.log_path = self.directory / "server.log"

    def prepare_command(self) -> Sequence[str | Path]:
        """Write the configuration, and return the command that runs the server."""
        raise NotImplementedError

    def is_ready(self) -> bool:
        return is_listening(self.port)

    def start(self, *, detached: bool = False) -> Self:
        """Start the process and wait until it is ready. `detached` gives it its own session."""
        if is_listening(self.port):
            raise UnavailableError(f"port {self.port} is already in use: stop its listener")
        command = self.prepare_command()
        with self.log_path.open("wb") as log_file:
            self.process = subprocess.Popen(
                command,
                cwd=self.directory,
                stdin=subprocess.DEVNULL,
                stdout=log_file,
                stderr=log_file,
                start_new_session=detached,
            )
        if not poll_until(lambda: self.process.poll() is not None or self.is_ready(), timeout=120):
            self.kill()
        if self.process.poll() is not None:
            # Kafka logs hundreds of shutdown lines after the cause.
            log = self.log_path.read_text()
            cause = log[log.index(" ERROR ") :][:1500] if " ERROR " in log else log[-1500:]
            raise RuntimeError(f"{command[0]} did not start; from {self.log_path}:\n{cause}")
        return self

    def stop(self) -> None:
        """Shut down gracefully."""
        self.process.terminate()
        self.process.wait(60)

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.kill()


class KafkaServer(Server):
    """One KRaft node. `listeners` adds ports by protocol, such as {"SASL_SSL": 19093}."""

    def __init__(
        self,
        directory: Path,
        settings: Mapping[str, object] | None = None,
        *,
        port: int | None = None,
        listeners: Mapping[str, int] | None = None,
        format_options: Sequence[str] = (),
        heap_size: str = "512m",
        cluster_id: str | None = None,
        version: str | None = None,
    ) -> None:
        super().__init__(directory, port)
        self.version = version
        self.address = f"127.0.0.1:{self.port}"
        self.format_options = format_options
        self.heap_size = heap_size
        self.cluster_id = cluster_id or uuid.uuid4().hex[:22]
        self.controller_address = f"127.0.0.1:{allocate_port()}"
        ports = {"PLAINTEXT": self.port, **(listeners or {})}
        advertised_listeners = ",".join(
            f"{protocol}://127.0.0.1:{port}" for protocol, port in ports.items()
        )
        self.settings = {
            **SINGLE_NODE_SETTINGS,
            "process.roles": "broker,controller",
            "node.id": 1,
            "controller.listener.names": "CONTROLLER",
            "inter.broker.listener.name": "PLAINTEXT",
            "log.dirs": self.directory / "logs",
            "listeners": f"{advertised_listeners},CONTROLLER://{self.controller_address}",
            "advertised.listeners": advertised_listeners,
            "listener.security.protocol.map": ",".join(
                ["CONTROLLER:PLAINTEXT", *(f"{protocol}:{protocol}" for protocol in ports)]
            ),
            "controller.quorum.voters": f"1@{self.controller_address}",
            **(settings or {}),
        }

    def prepare_command(self) -> Sequence[str | Path]:
        config_path = self.directory / "server.properties"
        config_path.write_text("".join(f"{key}={value}\n" for key, value in self.settings.items()))
        jvm_options = [f"-Xmx{self.heap_size}", "-XX:+UseSerialGC"]
        jvm_command = [find_java(), *jvm_options, "-cp", get_kafka_classpath(self.version)]
        if not (self.directory / "logs" / "meta.properties").exists():
            format_command = [
                *jvm_command,
                *(JVM_LOG_ERRORS_ONLY, "-XX:TieredStopAtLevel=1", "kafka.tools.StorageTool"),
                *("format", "-t", self.cluster_id, "-c", str(config_path), *self.format_options),
            ]
            subprocess.run(format_command, check=True, stdout=subprocess.DEVNULL)
        return [*jvm_command, "kafka.Kafka", config_path]

    def is_ready(self) -> bool:
        return b"Kafka Server started" in self.log_path.read_bytes()


class RedisServer(Server):
    """Redis or Valkey. `options` are lines of redis.conf; `binary` may be redis-sentinel."""

    def __init__(
        self,
        directory: Path,
        options: Sequence[str] = (),
        *,
        port: int | None = None,
        binary: str | None = None,
    ) -> None:
        super().__init__(directory, port)
        self.url = f"redis://127.0.0.1:{self.port}/0"
        self.options = list(options)
        self.binary = binary or find_redis_server()

    def prepare_command(self) -> Sequence[str | Path]:
        config_path = self.directory / "redis.conf"
        lines = ["bind 127.0.0.1", f"port {self.port}", 'save ""', *self.options]
        config_path.write_text("\n".join(lines) + "\n")
        # `find_running_pid` identifies the process by its command line, so Redis must keep it.
        return [self.binary, config_path, "--set-proc-title", "no"]

    def is_ready(self) -> bool:
        # Redis listens while it loads its data, but rejects commands until it logs this line.
        log = self.log_path.read_bytes()
        return b"Ready to accept" in log or (b"Sentinel ID" in log and super().is_ready())


def find_running_pid(directory: Path) -> int | None:
    """Return the PID of the detached server in `directory`, or None if it has exited.

    A PID that another process has reused counts as exited.
    """
    pid_path = directory / "pid"
    if not pid_path.exists():
        return None
    pid = pid_path.read_text()
    result = subprocess.run(["ps", "-ww", "-o", "args=", "-p", pid], capture_output=True, text=True)
    return int(pid) if str(directory.resolve()) in result.stdout else None


def start_detached(data_directory: Path, kafka_port: int, redis_port: int) -> None:
    """Start each server that is not running, and print the variables that tests read."""
    kafka = KafkaServer(data_directory / "kafka", {"num.partitions": 4}, port=kafka_port)
    redis = RedisServer(data_directory / "redis", ["appendonly yes"], port=redis_port)
    for server in (redis, kafka):
        if find_running_pid(server.directory) is None:
            server.start(detached=True)
            (server.directory / "pid").write_text(str(server.process.pid))
    print(f"export TEST_KAFKA={kafka.address} TEST_REDIS={redis.url}")


def stop_detached(directory: Path) -> None:
    if pid := find_running_pid(directory):
        os.kill(pid, signal.SIGTERM)
        if not poll_until(lambda: find_running_pid(directory) is None, timeout=60):
            sys.exit(f"process {pid} is still running: see {directory / 'server.log'}")


def main() -> None:
    parser = argparse.ArgumentParser(description="Run Apache Kafka and Redis on loopback.")
    parser.add_argument("action", choices=["start", "stop"])
    parser.add_argument(
        "--data", type=Path, default=SERVERS_DIRECTORY / "data", help="the data directory"
    )
    parser.add_argument("--kafka-port", type=int, default=9092)
    parser.add_argument("--redis-port", type=int, default=6379)
    arguments = parser.parse_args()
    try:
        if arguments.action == "start":
            start_detached(arguments.data, arguments.kafka_port, arguments.redis_port)
        else:
            stop_detached(arguments.data / "kafka")
            stop_detached(arguments.data / "redis")
    except UnavailableError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
