"""A model with 100 classes and --messages words, against one with a hundredth of the words.

Words are drawn uniformly from the whole vocabulary, which is the worst case for CPU caches.
"""

import time
from dataclasses import dataclass
from statistics import median

from benchmarks.consumers import WORKER
from benchmarks.report import (
    MIB,
    Table,
    compute_median_rate,
    format_cpu_costs,
    format_max_target,
    format_median_and_range,
    format_min_target,
    format_rates,
)
from benchmarks.streams import generate_all_examples, generate_backlog, generate_text_stream
from benchmarks.trial import RunResult, Trial

CLASS_COUNT = 100


@dataclass
class ModelMeasurement:
    startup_seconds: list[float]
    runs: list[RunResult]
    worker_mib: float
    redis_mib: float


def run_workload(options):
    sizes = (max(CLASS_COUNT, options.messages // 100), max(CLASS_COUNT, options.messages))
    small, large = (measure_model(options, vocabulary_size) for vocabulary_size in sizes)
    table = Table(["", *(f"{size:,} words" for size in sizes), "Target"])

    def add_comparison(title, format_value, target=""):
        table.add_row(title, format_value(small), format_value(large), target)

    add_comparison(
        "Seconds to /readyz",
        lambda model: format_median_and_range(model.startup_seconds, ".1f"),
        format_max_target(median(large.startup_seconds), 10, " s"),
    )
    add_comparison(
        "Worker, peak MiB",
        lambda model: f"{model.worker_mib:,.0f}",
        format_max_target(large.worker_mib, 1024, " MiB"),
    )
    add_comparison("Redis, MiB", lambda model: f"{model.redis_mib:,.0f}")
    add_comparison("Msg/s", lambda model: format_rates(model.runs))
    add_comparison("CPU µs/msg", lambda model: format_cpu_costs(model.runs))
    ratio = compute_median_rate(large.runs) / compute_median_rate(small.runs)
    table.add_row("Relative rate", "", f"{ratio:.2f}x", format_min_target(ratio, 0.5))
    return table


def measure_model(options, vocabulary_size):
    stream = generate_text_stream(vocabulary_size, CLASS_COUNT, words_per_row=20)
    message_count = max(100, options.messages // 5)
    with Trial(options, WORKER, stream) as trial:
        trial.warm_up(generate_all_examples(stream))
        startup_seconds = [time_restart(trial) for _ in range(options.repeats)]
        trial.warm_up(generate_backlog(stream, message_count // 10))
        runs = trial.measure_backlogs(
            lambda: generate_backlog(stream, message_count), options.repeats
        )
        return ModelMeasurement(
            startup_seconds,
            runs,
            worker_mib=trial.read_peak_resident_bytes() / MIB,
            redis_mib=trial.read_redis_bytes() / MIB,
        )


def time_restart(trial):
    """Stop the worker, and return the seconds until a new one is ready."""
    trial.stop_workers()
    start_time = time.perf_counter()
    trial.start_consumer()
    return time.perf_counter() - start_time
