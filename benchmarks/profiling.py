"""Profiling a worker during a timed run. Sampling slows the worker, so ignore that run's rate."""

import signal
import subprocess
import sys
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import psutil


@contextmanager
def profile_worker(pid, stack):
    """Print CPU time by thread, Redis time by command and py-spy's hottest lines. Linux only."""
    samples_path = stack.directory / "samples"
    py_spy = [Path(sys.executable).with_name("py-spy"), "record", "--nonblocking", "--threads"]
    options = ["--format=raw", "--rate=200", f"--pid={pid}", f"--output={samples_path}"]
    sampler = subprocess.Popen([*py_spy, *options], stdout=subprocess.DEVNULL)
    initial_seconds = _read_thread_seconds(pid)
    stack.redis.config_resetstat()
    try:
        yield
    finally:
        sampler.send_signal(signal.SIGINT)
        sampler.wait()
    _print_breakdown("CPU seconds by thread", _read_thread_seconds(pid) - initial_seconds)
    command_seconds = {
        f"{command} x{statistics['calls']}": statistics["usec"] / 1e6
        for command, statistics in stack.redis.info("commandstats").items()
    }
    _print_breakdown(
        "Redis seconds by command (a script includes its commands)", Counter(command_seconds)
    )
    _print_breakdown("Python samples by line, in percent", _read_line_percentages(samples_path))


def _read_thread_seconds(pid):
    seconds = Counter()
    for thread in psutil.Process(pid).threads():
        name = Path(f"/proc/{pid}/task/{thread.id}/comm").read_text().strip()
        seconds[f"{name} {thread.id}"] = thread.user_time + thread.system_time
    return seconds


def _read_line_percentages(samples_path):
    """Return the percentage of samples for each thread and pair of innermost frames."""
    sample_counts = Counter()
    for entry in samples_path.read_text().splitlines():
        call_stack, _, count = entry.rpartition(" ")
        thread, *frames = call_stack.split(";")
        sample_counts[f"{thread.rpartition(': ')[2]}: {' < '.join(frames[:-3:-1])}"] += int(count)
    total = sample_counts.total()
    return Counter({line: 100 * count / total for line, count in sample_counts.items()})


def _print_breakdown(title, amounts):
    """Print the entries of `amounts` that make up at least 1% of the total."""
    print(f"\n{title}", file=sys.stderr)
    for name, amount in amounts.most_common():
        if amount >= 0.01 * amounts.total():
            print(f"{amount:8.2f}  {name}", file=sys.stderr)
