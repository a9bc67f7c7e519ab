"""The throughput that an open dashboard costs a saturated worker.

The client sends the page's requests but is not a browser, because a real page renders on another
machine. Runs with and without the dashboard alternate; its process is suspended for the latter.
"""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from statistics import median
from threading import Event
from urllib.request import urlopen

import psutil

from benchmarks.consumers import WORKER
from benchmarks.report import Table, format_max_target, format_median_and_range, format_rates
from benchmarks.streams import generate_backlog
from benchmarks.trial import Trial
from tests.support.dashboard import run_dashboard

#: Seconds between the page's requests to each endpoint, as in stream_nb/web/static/main.js.
POLL_INTERVALS = {"overview?span=300": 1, "latest": 2, "tokens": 5, "table": 5}


def run_workload(options):
    table = Table(
        ["Stream", "Closed, msg/s", "Open, msg/s", "Loss, %", "Dashboard CPU, %", "Target"]
    )
    for stream in options.streams:
        closed_runs, open_runs, cpu_percentages = measure_alternating_runs(options, stream)
        loss_percentages = [
            100 * (1 - open_run.rate / closed_run.rate)
            for closed_run, open_run in zip(closed_runs, open_runs, strict=True)
        ]
        table.add_row(
            stream.name,
            format_rates(closed_runs),
            format_rates(open_runs),
            format_median_and_range(loss_percentages, ".1f"),
            format_median_and_range(cpu_percentages, ".1f"),
            format_max_target(median(loss_percentages), 3, "%"),
        )
    return table


def measure_alternating_runs(options, stream):
    """Return the runs with the page closed, those with it open, and the dashboard's CPU use."""
    closed_runs = []
    open_runs = []
    cpu_percentages = []
    with Trial(options, WORKER, stream) as trial:
        trial.warm_up(generate_backlog(stream, options.messages // 10))
        server = trial.enter_context(run_dashboard(trial.stack))
        for endpoint in POLL_INTERVALS:
            request_endpoint(server.url, endpoint)  # loads the kernels
        process = psutil.Process(server.pid)
        process.suspend()
        # Each case goes first equally often: a worker's speed changes as its record store fills.
        for is_open in [False, True, True, False] * options.repeats:
            messages = generate_backlog(stream, options.messages)
            if is_open:
                with simulate_open_page(process, server.url, cpu_percentages):
                    open_runs.append(trial.measure_backlog(messages))
            else:
                closed_runs.append(trial.measure_backlog(messages))
    return closed_runs, open_runs, cpu_percentages


@contextmanager
def simulate_open_page(process, url, cpu_percentages):
    """Resume and poll the dashboard, then append its use of one core to `cpu_percentages`."""
    stop_requested = Event()

    def poll_endpoint(endpoint):
        while not stop_requested.wait(POLL_INTERVALS[endpoint]):
            request_endpoint(url, endpoint)

    process.resume()
    initial_cpu_seconds = sum(process.cpu_times()[:2])
    start_time = time.perf_counter()
    with ThreadPoolExecutor(len(POLL_INTERVALS)) as executor:
        results = executor.map(poll_endpoint, POLL_INTERVALS)
        try:
            yield
        finally:
            stop_requested.set()
        list(results)  # raises the error of any failed request
    cpu_seconds = sum(process.cpu_times()[:2]) - initial_cpu_seconds
    cpu_percentages.append(100 * cpu_seconds / (time.perf_counter() - start_time))
    process.suspend()


def request_endpoint(url, endpoint):
    with urlopen(f"{url}api/{endpoint}") as response:
        response.read()
