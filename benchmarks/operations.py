"""Accuracy after `undo`, and command latency: python -m benchmarks.operations [undo] [large]

Each benchmark runs two workers on real servers. Kafka is selected as it is for the tests.
"""

import json
import os
import random
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median
from threading import Event, Thread

from scripts import servers
from tests.operations.tickets import (
    compute_expected_counts,
    generate_tickets,
    produce_and_wait,
    read_counts,
    start_two_workers,
)
from tests.support import Stack, services

LARGE_MODEL_TOKEN_COUNT = 1_000_000


@contextmanager
def run_stack(kafka):
    """Yield a Stack with its own Redis and two running workers."""
    with ExitStack() as resources:
        directory = Path(resources.enter_context(tempfile.TemporaryDirectory()))
        redis = resources.enter_context(servers.RedisServer(directory))
        stack = Stack(kafka, redis.url, directory, partitions=2)
        resources.callback(stack.delete_topics)
        resources.callback(stack.kill_workers)
        start_two_workers(stack)
        yield stack


def run_json_command(stack, *arguments):
    result = stack.run_command(*arguments, "--json")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def measure_accuracy(stack, examples):
    """Send `examples`, and return the workers' prequential accuracy on them, in percent."""

    def sum_metric(name):
        return sum(worker.get_metric(name) for worker in stack.workers)

    def are_metrics_current():
        scored_count = sum_metric("scored_total")
        counters = stack.redis.hgetall(stack.get_key("tally"))
        return scored_count == sum(
            int(count) for name, count in counters.items() if name.startswith('["scored"')
        )

    stack.workers[0].wait_until(are_metrics_current, "metrics that match Redis")
    initial_correct_count = sum_metric("correct_total")
    examples = produce_and_wait(stack, examples)
    stack.workers[0].wait_until(are_metrics_current, "metrics that match Redis")
    return 100 * (sum_metric("correct_total") - initial_correct_count) / len(examples)


def benchmark_undo(kafka, trial_count=2):
    """Print the accuracy on the 500 labels after an undo, and on the 2,000 after those."""
    for trial in range(trial_count):
        for scenario in ("never poisoned", "poisoned", "undone"):
            with run_stack(kafka) as stack:
                examples = produce_and_wait(stack, generate_tickets(f"early{trial}", 1000))
                if scenario != "never poisoned":
                    mislabeled = generate_tickets(f"bad{trial}", 300, "script", is_mislabeled=True)
                    produce_and_wait(stack, mislabeled)
                examples += produce_and_wait(stack, generate_tickets(f"late{trial}", 1000))
                if scenario == "undone":
                    run_json_command(stack, "undo", "--labeller", "script", "--yes")
                is_exact = read_counts(stack) == compute_expected_counts(examples)
                accuracies = [
                    f"{measure_accuracy(stack, generate_tickets(f'next{trial}.{size}', size)):.1f}"
                    for size in (500, 2000)
                ]
                print(f"{trial} {scenario:15} exact: {is_exact!s:5}", *accuracies)


def generate_rare_word_tickets(prefix, count, labeller="user"):
    """Yield tickets with ten random words each, to grow the vocabulary."""
    rng = random.Random(prefix)
    for example in generate_tickets(prefix, count, labeller):
        rare_words = " ".join(f"w{rng.getrandbits(22):x}" for _ in range(10))
        example["features"]["text"] += f" {rare_words}"
        yield example


@contextmanager
def produce_background_traffic(stack):
    """Produce examples and late corrections, so that the workers keep committing."""
    stop_requested = Event()

    def produce_until_stopped():
        while not stop_requested.wait(0.05):
            correction = {"id": f"0-{random.randrange(20_000)}", "label": "billing"}
            stack.produce([*generate_tickets(f"live{time.time_ns()}", 50), correction])

    thread = Thread(target=produce_until_stopped)
    thread.start()
    try:
        yield
    finally:
        stop_requested.set()
        thread.join()


def time_command(stack, *arguments, repeats=3):
    """Print the median wall time, and the CPU time, which is less sensitive to machine load.

    A `#` in `arguments` is replaced by the index of the repeat.
    """
    wall_seconds = []
    cpu_seconds = []
    for index in range(repeats):
        start = os.times()
        run_json_command(stack, *(str(argument).replace("#", str(index)) for argument in arguments))
        end = os.times()
        wall_seconds.append(end.elapsed - start.elapsed)
        cpu_seconds.append(
            end.children_user + end.children_system - start.children_user - start.children_system
        )
    name = " ".join(map(str, arguments))[:40]
    print(f"  {name:42}{median(wall_seconds):.1f} s, {median(cpu_seconds):.1f} s CPU", flush=True)


def time_all_commands(stack):
    export_path = stack.directory / "model.zip"
    status = run_json_command(stack, "status")
    print({key: status[key] for key in ("examples", "tokens", "cells", "redis_bytes")})
    time_command(stack, "status")
    time_command(stack, "why", "0-5")
    time_command(stack, "predict", '{"text": "refund my card"}')
    time_command(stack, "dead-letters")
    time_command(stack, "undo", "--labeller", "script")
    time_command(stack, "forget", "0-5")
    with produce_background_traffic(stack):
        time_command(stack, "export", export_path)
    time_command(stack, "import", export_path, "--model", "copy#")
    print(f"  export size: {export_path.stat().st_size / 2**20:.1f} MiB")


def benchmark_commands(kafka):
    """Time each command on a small model, and then on a large one."""
    with run_stack(kafka) as stack:
        produce_and_wait(stack, generate_rare_word_tickets(0, 1000))
        time_all_commands(stack)
    with run_stack(kafka) as stack:
        produce_and_wait(stack, generate_rare_word_tickets("bad", 10_000, "script"))
        for batch_index in range(100):
            produce_and_wait(stack, generate_rare_word_tickets(batch_index, 10_000))
            if run_json_command(stack, "status")["tokens"] >= LARGE_MODEL_TOKEN_COUNT:
                break
        time_all_commands(stack)
        time_command(stack, "undo", "--labeller", "script", "--yes", repeats=1)
        time_command(stack, "forget", "0-#", "--yes")


def main():
    benchmarks = {"undo": benchmark_undo, "large": benchmark_commands}
    with (
        tempfile.TemporaryDirectory() as directory,
        services.provide_kafka(Path(directory)) as kafka,
    ):
        for name in sys.argv[1:] or benchmarks:
            benchmarks[name](kafka)


if __name__ == "__main__":
    main()
