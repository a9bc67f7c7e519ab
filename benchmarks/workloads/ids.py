"""Redis memory per retained id."""

from statistics import fmean

from benchmarks.consumers import WORKER
from benchmarks.report import Table
from benchmarks.streams import encode_json, generate_backlog, generate_late_label_backlog
from benchmarks.trial import Trial


def run_workload(options):
    table = Table(["Stream", "Features alone", "Event", "Example", "Event with late label"])
    id_count = max(100, options.messages // 10)
    for stream in options.streams:
        backlogs = [
            generate_backlog(stream, id_count, label_interval=None),
            generate_backlog(stream, id_count, label_interval=1),
            # The delay puts each label in a later batch than its event.
            generate_late_label_backlog(stream, 2 * id_count, delay=id_count),
        ]
        sizes = [fmean(len(encode_json(features)) for features, _ in stream.rows)]
        sizes += [measure_record_bytes(options, stream, backlog) / id_count for backlog in backlogs]
        table.add_row(stream.name, *(f"{size:.0f}" for size in sizes))
    return table


def measure_record_bytes(options, stream, messages):
    """Return the record store's size by MEMORY USAGE, which includes allocator overhead."""
    with Trial(options, WORKER, stream) as trial:
        trial.warm_up(messages)
        trial.stop_workers()
        redis = trial.stack.redis
        get_key = trial.stack.get_key
        keys = [get_key("segments"), *redis.keys(get_key("ids:*")), *redis.keys(get_key("index:*"))]
        return sum(redis.memory_usage(key, samples=0) for key in keys)
