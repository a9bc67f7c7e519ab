"""Run time for ten times the messages, fields or words, and memory over consecutive backlogs."""

from functools import partial
from statistics import median

from benchmarks.consumers import WORKER
from benchmarks.report import MIB, Table, format_max_target, format_median_and_range
from benchmarks.streams import generate_backlog, generate_tabular_stream, generate_text_stream
from benchmarks.trial import Trial, measure_runs

BACKLOG_COUNT = 10
STREAM_GENERATORS = {
    "fields": generate_tabular_stream,
    "words": partial(generate_text_stream, 10_000, 10),
}


def run_workload(options):
    table = Table(["Dimension", "From", "To", "Seconds before", "Seconds after", "Ratio", "Target"])
    stream = options.streams[0]
    message_count = max(100, options.messages // 10)
    large_runs, memory_table = measure_memory_growth(options, stream)
    small_runs = measure_runs(options, WORKER, stream, message_count)
    add_comparison(table, "messages", message_count, small_runs, large_runs[: options.repeats])
    for dimension, generate_stream in STREAM_GENERATORS.items():
        small_runs = measure_runs(options, WORKER, generate_stream(10), message_count)
        large_runs = measure_runs(options, WORKER, generate_stream(100), message_count)
        add_comparison(table, dimension, 10, small_runs, large_runs)
    table.footer = str(memory_table)
    return table


def add_comparison(table, dimension, small_size, small_runs, large_runs):
    small_seconds = [run.seconds for run in small_runs]
    large_seconds = [run.seconds for run in large_runs]
    ratio = median(large_seconds) / median(small_seconds)
    table.add_row(
        dimension,
        f"{small_size:,}",
        f"{10 * small_size:,}",
        format_median_and_range(small_seconds, ".2f"),
        format_median_and_range(large_seconds, ".2f"),
        f"{ratio:.1f}x",
        format_max_target(ratio, 10),
    )


def measure_memory_growth(options, stream):
    """Return one worker's consecutive runs, and a table of memory use after each."""
    table = Table([f"Messages of {stream.name}", "Worker, MiB", "Redis, MiB", "Msg/s"])
    runs = []
    with Trial(options, WORKER, stream) as trial:
        trial.warm_up(generate_backlog(stream, max(100, options.messages // 100)))
        for _ in range(BACKLOG_COUNT):
            runs.append(trial.measure_backlog(generate_backlog(stream, options.messages)))
            table.add_row(
                f"{len(runs) * options.messages:,}",
                f"{trial.read_resident_bytes() / MIB:,.0f}",
                f"{trial.read_redis_bytes() / MIB:,.0f}",
                f"{runs[-1].rate:,.0f}",
            )
    return runs, table
