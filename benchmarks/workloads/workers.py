"""Two workers: labels on a second topic, replication delay, and the cost of each added worker.

Two cores cannot show scaling. So one worker receives all messages while a second only follows the
changelog, and the capacity of a larger group is projected from each process's CPU time.
"""

import json
import time
from itertools import cycle
from statistics import median
from typing import NamedTuple

from confluent_kafka import Producer

from benchmarks.consumers import WORKER
from benchmarks.report import (
    SPEED_COLUMNS,
    Table,
    compute_median_rate,
    format_cpu_costs,
    format_max_target,
    format_median_and_range,
    format_min_target,
    format_rates,
)
from benchmarks.streams import generate_backlog, generate_late_label_backlog
from benchmarks.trial import STALL_TIMEOUT, Trial
from tests.support import topics

WORKER_COUNTS = (1, 2, 4, 8, 16, 32)
#: Seconds within which a follower applies a commit, and so has spent the CPU time for it.
MAX_REPLICATION_DELAY = 1


class LabelCosts(NamedTuple):
    """CPU seconds per label and its four accompanying events."""

    owner: float
    redis: float
    follower: float
    redis_per_follower: float


def run_workload(options):
    stream = options.streams[0]
    message_count = max(100, options.messages // 5)
    table = Table([f"Two workers on {stream.name}", *SPEED_COLUMNS, "Ratio", "Target"])
    baseline_runs = measure_late_labels(options, stream, message_count, has_labels_topic=False)
    runs = measure_late_labels(options, stream, message_count, has_labels_topic=True)
    ratio = compute_median_rate(runs) / compute_median_rate(baseline_runs)
    table.add_row("One topic", format_rates(baseline_runs), format_cpu_costs(baseline_runs), "", "")
    table.add_row(
        "Separate labels topic",
        format_rates(runs),
        format_cpu_costs(runs),
        f"{ratio:.2f}x",
        format_min_target(ratio, 0.5),
    )

    delays = [seconds * 1000 for seconds in measure_propagation_delays(options, stream)]
    delay_table = Table(["Propagation to another worker", "ms", "Target"])
    delay_table.add_row(
        f"{len(delays)} labels",
        format_median_and_range(delays, ".0f"),
        format_max_target(max(delays), 1000, " ms"),
    )

    cost_table = Table(["Stream", "Owner", "Redis", "Follower", "Redis per follower"])
    capacity_table = Table(["Stream", *map(str, WORKER_COUNTS)])
    for stream in options.streams:
        costs = measure_label_costs(options, stream, message_count)
        cost_table.add_row(stream.name, *(f"{seconds * 1e6:.2f}" for seconds in costs))
        capacity_table.add_row(
            stream.name, *(format_capacity(worker_count, costs) for worker_count in WORKER_COUNTS)
        )
    table.footer = (
        f"{delay_table}\n\n"
        f"CPU µs per label and four events:\n\n{cost_table}\n\n"
        f"Projected labels/s by worker count (* limited by Redis):\n\n{capacity_table}"
    )
    return table


def measure_late_labels(options, stream, message_count, *, has_labels_topic):
    with Trial(options, WORKER, stream, has_labels_topic=has_labels_topic) as trial:
        trial.start_consumer()
        trial.start_consumer()
        trial.wait_until_balanced()
        trial.warm_up(generate_late_label_backlog(stream, message_count // 10))
        return trial.measure_backlogs(
            lambda: generate_late_label_backlog(stream, message_count), options.repeats
        )


def measure_propagation_delays(options, stream):
    """Return the seconds from sending each example until the other worker predicts with it.

    Each worker owns one partition. Examples go to partition 0, and events to partition 1.
    """
    with Trial(options, WORKER, stream, partition_count=2) as trial:
        trial.start_consumer()
        trial.start_consumer()
        trial.wait_until_balanced()
        trial.warm_up(generate_backlog(stream, 1000))
        stack = trial.stack
        producer = Producer(stack.client_config | {"linger.ms": 0})
        output_consumer = topics.create_consumer(
            stack.client_config, stack.output, trial.next_output_offsets[stack.output]
        )
        trial.callback(output_consumer.close)
        events = cycle(generate_backlog(stream, 1000, label_interval=None))
        examples = generate_backlog(stream, 50, label_interval=1)
        delays = []
        for expected_count, example in enumerate(examples, trial.label_count + 1):
            start_time = time.perf_counter()
            learned_count = 0
            producer.produce(stack.input, example.value, partition=0)
            while learned_count < expected_count:
                producer.produce(stack.input, next(events).value, partition=1)
                learned_count = poll_learned_count(output_consumer)
                if time.perf_counter() - start_time > STALL_TIMEOUT:
                    raise RuntimeError(
                        f"example {expected_count} was not replicated within {STALL_TIMEOUT} s"
                    )
            delays.append(time.perf_counter() - start_time)
        return delays


def poll_learned_count(output_consumer):
    """Return the largest `learned` among the available predictions, or 0 if there are none."""
    outputs = [output for output in output_consumer.consume(100, 0.01) if not output.error()]
    return max((json.loads(output.value())["learned"] for output in outputs), default=0)


def measure_label_costs(options, stream, message_count):
    with Trial(options, WORKER, stream, partition_count=2) as trial:
        trial.warm_up(generate_backlog(stream, message_count // 10))
        owner_cost, redis_cost = measure_cpu_per_label(trial, message_count, options.repeats)
        trial.start_consumer()
        trial.wait_until_balanced()
        trial.warm_up(generate_backlog(stream, message_count // 10))
        *worker_costs, total_redis_cost = measure_cpu_per_label(
            trial, message_count, options.repeats
        )
    return LabelCosts(
        owner_cost,
        redis_cost,
        follower=min(worker_costs),
        redis_per_follower=max(0, total_redis_cost - redis_cost),
    )


def measure_cpu_per_label(trial, message_count, repeats):
    """Return the median CPU seconds per label of each worker, and then of Redis.

    All messages go to one partition. CPU time after the run counts where it exceeds idle use.
    """
    label_count = message_count / 5
    costs_by_run = []
    for _ in range(repeats):
        idle_seconds = measure_background_cpu(trial)
        run = trial.measure_backlog(generate_backlog(trial.stream, message_count), partition=0)
        run_seconds = [*run.consumer_cpu_seconds, run.redis_cpu_seconds]
        samples = zip(run_seconds, measure_background_cpu(trial), idle_seconds, strict=True)
        costs_by_run.append(
            [(active + max(0, trailing - idle)) / label_count for active, trailing, idle in samples]
        )
    return [median(process_costs) for process_costs in zip(*costs_by_run, strict=True)]


def measure_background_cpu(trial):
    initial_seconds = trial.read_cpu_seconds()
    time.sleep(MAX_REPLICATION_DELAY)
    return trial.read_cpu_seconds_since(initial_seconds)


def format_capacity(worker_count, costs):
    """Return the projected labels per second, with `*` if Redis is the bottleneck.

    Each worker and Redis have one core. One worker learns each label, and all others apply it.

    >>> format_capacity(2, LabelCosts(owner=20e-6, redis=5e-6, follower=5e-6, redis_per_follower=0))
    '80,000'
    """
    worker_capacity = worker_count / (costs.owner + (worker_count - 1) * costs.follower)
    redis_capacity = 1 / (costs.redis + (worker_count - 1) * costs.redis_per_follower)
    marker = "*" if redis_capacity <= worker_capacity else ""
    return f"{round(min(worker_capacity, redis_capacity), -2):,.0f}{marker}"
