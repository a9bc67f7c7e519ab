"""One `serve` process, against its own framework answering a constant, and around River.

Latency is the round trip on one kept-alive connection; throughput uses many. The client is a bare
socket, so that it adds little to either. Both models learn the first four fifths of a stream, and
are asked about the rest. The servers take turns within each repeat.
"""

import re
import selectors
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from itertools import cycle, islice
from statistics import median
from typing import NamedTuple
from urllib.parse import urlsplit

import msgspec
import psutil

from benchmarks.consumers import WORKER
from benchmarks.report import Table, format_max_target, format_median_and_range, format_min_target
from benchmarks.streams import Stream, encode_json, write_temporary_file
from benchmarks.trial import Trial
from tests.support.api import ApiProcess

CONNECTION_COUNT = 32
CONSTANT, RIVER, SERVE, SERVE_WITH_ID = "Constant", "River", "stream-nb", "stream-nb, with an id"
_REQUEST_TEMPLATE = (
    b"POST /v1/predict HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    b"Content-Length: %d\r\n\r\n%b"
)
_RESPONSE_PATTERN = re.compile(rb"HTTP/1.1 (\d+).*?content-length: (\d+).*?\r\n\r\n", re.S | re.I)


class Server(NamedTuple):
    url: str
    pid: int
    #: (HTTP request, true class) pairs.
    requests: list[tuple[bytes, str]]


class Measurement(NamedTuple):
    latency_microseconds: float
    #: With one connection.
    cpu_microseconds: float
    rate: float
    accuracy: float


def run_workload(options):
    columns = ["Median µs", "CPU µs/request", "Requests/s", "Correct", "Latency", "Throughput"]
    table = Table(["Stream", "Server", *columns])
    request_count = max(2 * CONNECTION_COUNT, options.messages // 200)
    for stream in options.streams:
        with Trial(options, WORKER, stream) as trial:
            servers = start_servers(trial, stream)
            for server in servers.values():
                measure_server(server, 2 * CONNECTION_COUNT)
            results = {name: [] for name in servers}
            for _ in range(options.repeats):
                for name, server in servers.items():
                    results[name].append(measure_server(server, request_count))
        for name, measurements in results.items():
            latencies, cpu_costs, rates, accuracies = zip(*measurements, strict=True)
            table.add_row(
                stream.name,
                name,
                *map(format_median_and_range, (latencies, cpu_costs, rates)),
                "" if name == CONSTANT else f"{median(accuracies):.0%}",
                *(format_targets(results) if name == SERVE else ("", "")),
            )
    return table


def format_targets(results):
    def compute_ratio(peer_name, field):
        pairs = zip(results[SERVE], results[peer_name], strict=True)
        return median(getattr(own, field) / getattr(peer, field) for own, peer in pairs)

    latency_ratio = compute_ratio(CONSTANT, "latency_microseconds")
    rate_ratio = compute_ratio(RIVER, "rate")
    return (
        f"{latency_ratio:.2f}x the constant; {format_max_target(latency_ratio, 2)}",
        f"{rate_ratio:.1f}x River; {format_min_target(rate_ratio, 2)}",
    )


def start_servers(trial, stream):
    training_count = len(stream.rows) * 4 // 5
    training_rows = stream.rows[:training_count]
    trial.stack.produce({"features": features, "label": label} for features, label in training_rows)
    worker = trial.stack.start_worker()
    worker.wait_until_committed(training_count, timeout=600)
    trial.stop_workers()
    api = trial.enter_context(ApiProcess(trial.stack)).wait_until_ready()
    examples_path = trial.enter_context(write_temporary_file(Stream(stream.name, training_rows)))

    def build_requests(has_ids=False):
        requests = []
        for index, (features, label) in enumerate(stream.rows[training_count:]):
            body = encode_json(({"id": f"t{index}"} if has_ids else {}) | {"features": features})
            requests.append((_REQUEST_TEMPLATE % (len(body), body), label))
        return requests

    def start_peer(*arguments):
        command = [sys.executable, "-m", "benchmarks.peers.http_server", *arguments]
        process = trial.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        trial.callback(process.kill)
        return Server(process.stdout.readline().strip(), process.pid, build_requests())

    return {
        CONSTANT: start_peer(),
        RIVER: start_peer(examples_path),
        SERVE: Server(api.url, api.process.pid, build_requests()),
        SERVE_WITH_ID: Server(api.url, api.process.pid, build_requests(has_ids=True)),
    }


def measure_server(server, request_count):
    process = psutil.Process(server.pid)
    initial_cpu_seconds = sum(process.cpu_times()[:2])
    latencies, _ = send_requests(server, request_count, connection_count=1)
    cpu_seconds = sum(process.cpu_times()[:2]) - initial_cpu_seconds
    start_time = time.perf_counter()
    _, answers = send_requests(server, request_count, CONNECTION_COUNT)
    rate = request_count / (time.perf_counter() - start_time)
    correct_count = sum(msgspec.json.decode(body)["prediction"] == label for body, label in answers)
    return Measurement(
        median(latencies) * 1e6,
        cpu_seconds / request_count * 1e6,
        rate,
        correct_count / len(answers),
    )


def send_requests(server, request_count, connection_count):
    """Return each request's seconds, and each reply's body with its true class."""
    address = urlsplit(server.url)
    requests = islice(cycle(server.requests), request_count)
    latencies = []
    answers = []
    #: By connection: the true class, the start time, and the part of the response received so far.
    pending = {}

    def send_next_request(connection):
        if item := next(requests, None):
            pending[connection] = (item[1], time.perf_counter(), bytearray())
            connection.sendall(item[0])

    with ExitStack() as exit_stack, selectors.DefaultSelector() as selector:
        for _ in range(connection_count):
            connection = socket.create_connection((address.hostname, address.port))
            selector.register(exit_stack.enter_context(connection), selectors.EVENT_READ)
            send_next_request(connection)
        while pending:
            for key, _ in selector.select():
                label, start_time, response = pending[key.fileobj]
                if not (chunk := key.fileobj.recv(65536)):
                    raise RuntimeError(f"{server.url} closed a connection")
                response += chunk
                match = _RESPONSE_PATTERN.match(response)
                if match and len(response) == match.end() + int(match[2]):
                    latencies.append(time.perf_counter() - start_time)
                    if match[1] != b"200":
                        raise RuntimeError(f"{server.url} answered {bytes(response)!r}")
                    answers.append((response[match.end() :], label))
                    del pending[key.fileobj]
                    send_next_request(key.fileobj)
    return latencies, answers
