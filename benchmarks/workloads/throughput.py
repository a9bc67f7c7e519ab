"""Throughput of every consumer on the same backlog, with one message in five labeled."""

import sys
from collections import defaultdict

from benchmarks.chart import render_bar_chart
from benchmarks.consumers import CONSUMERS, KAFKA_STREAMS, RIVER, SCIKIT_LEARN, WORKER
from benchmarks.report import (
    SPEED_COLUMNS,
    Table,
    compute_median_rate,
    format_cpu_costs,
    format_min_target,
    format_rates,
)
from benchmarks.trial import measure_runs

MIN_SPEEDUPS = {SCIKIT_LEARN: 2, RIVER: 25, KAFKA_STREAMS: 2}
MIN_MANY_CLASS_SPEEDUPS = MIN_SPEEDUPS | {KAFKA_STREAMS: 1.4}
MANY_CLASSES = 50


def run_workload(options):
    table = Table(["Stream", "Consumer", *SPEED_COLUMNS, "Speedup", "Target"])
    rates = defaultdict(dict)
    for stream in options.streams:
        runs_by_consumer = measure_alternating_runs(options, stream)
        for consumer, runs in runs_by_consumer.items():
            table.add_row(
                stream.name,
                consumer.name,
                format_rates(runs),
                format_cpu_costs(runs),
                *format_speedup(stream, consumer, runs_by_consumer),
            )
            rates[stream.name][consumer.name] = [run.rate for run in runs]
    table.chart_svg = render_bar_chart(rates, WORKER.name)
    return table


def measure_alternating_runs(options, stream):
    """Run every consumer in each repeat, so that changes in machine speed affect all of them."""
    runs_by_consumer = defaultdict(list)
    for _ in range(options.repeats):
        for consumer in map(CONSUMERS.get, options.consumers):
            [run] = measure_runs(options, consumer, stream, options.messages, repeats=1)
            runs_by_consumer[consumer].append(run)
            print(f"    {consumer.name}: {run}", file=sys.stderr)
    return runs_by_consumer


def format_speedup(stream, consumer, runs_by_consumer):
    """Return the Speedup and Target columns: stream-nb's rate divided by that of `consumer`."""
    if consumer is WORKER or WORKER not in runs_by_consumer:
        return "", ""
    worker_rate = compute_median_rate(runs_by_consumer[WORKER])
    speedup = worker_rate / compute_median_rate(runs_by_consumer[consumer])
    targets = MIN_MANY_CLASS_SPEEDUPS if len(stream.class_names) >= MANY_CLASSES else MIN_SPEEDUPS
    target = format_min_target(speedup, targets[consumer]) if consumer in targets else ""
    return f"{speedup:.2f}x", target
