"""Fully labeled streams, with inline or late labels. River scores and retains events too."""

from dataclasses import replace
from functools import partial

from benchmarks.consumers import RIVER, WORKER
from benchmarks.report import (
    SPEED_COLUMNS,
    Table,
    compute_median_rate,
    format_cpu_costs,
    format_min_target,
    format_rates,
)
from benchmarks.streams import generate_backlog, generate_late_label_backlog
from benchmarks.trial import measure_runs

BACKLOG_GENERATORS = {
    "inline": partial(generate_backlog, label_interval=1),
    "1,000 later": partial(generate_late_label_backlog, delay=1000),
    "100,000 later": partial(generate_late_label_backlog, delay=100_000),
    "100,000, shuffled": partial(generate_late_label_backlog, delay=100_000, is_shuffled=True),
}
LABEL_TRACKING_RIVER = replace(RIVER, options=("--thorough",))


def run_workload(options):
    table = Table(["Stream", "Labels", *SPEED_COLUMNS, "River msg/s", "Ratio", "Target"])
    for stream in options.streams:
        for name, generate_messages in BACKLOG_GENERATORS.items():
            worker_runs, river_runs = (
                measure_runs(options, consumer, stream, options.messages // 5, generate_messages)
                for consumer in (WORKER, LABEL_TRACKING_RIVER)
            )
            ratio = compute_median_rate(worker_runs) / compute_median_rate(river_runs)
            table.add_row(
                stream.name,
                name,
                format_rates(worker_runs),
                format_cpu_costs(worker_runs),
                format_rates(river_runs),
                f"{ratio:.1f}x",
                format_min_target(ratio, 10),
            )
    return table
