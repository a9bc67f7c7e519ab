"""Start-up time: of --help, and of a restarted worker until its first prediction."""

import time
from statistics import median

from confluent_kafka import OFFSET_END, Consumer

from benchmarks.consumers import WORKER
from benchmarks.report import Table, format_max_target, format_median_and_range
from benchmarks.streams import generate_backlog
from benchmarks.trial import Trial
from tests.support import topics


def run_workload(options):
    stream = options.streams[0]
    with Trial(options, WORKER, stream) as trial:
        trial.warm_up(generate_backlog(stream, max(100, options.messages // 10)))
        start_seconds = [time_first_prediction(trial) for _ in range(options.repeats)]
        trial.stop_workers()
        join_seconds = [time_group_join(trial.stack) for _ in range(options.repeats)]
        help_seconds = [time_help(trial.stack) for _ in range(options.repeats)]
    overhead_seconds = [seconds - median(join_seconds) for seconds in start_seconds]
    table = Table(["", "Seconds", "Target"])
    for title, seconds, max_seconds in [
        ("`--help`", help_seconds, 0.3),
        ("Warm start to first prediction", start_seconds, None),
        ("Bare group join", join_seconds, None),
        ("Start minus join", overhead_seconds, 3),
    ]:
        target = format_max_target(median(seconds), max_seconds, " s") if max_seconds else ""
        table.add_row(title, format_median_and_range(seconds, ".2f"), target)
    return table


def time_help(stack):
    start_time = time.perf_counter()
    stack.run_command("--help").check_returncode()
    return time.perf_counter() - start_time


def time_first_prediction(trial):
    stack = trial.stack
    trial.stop_workers()
    [event] = generate_backlog(trial.stream, 1, label_interval=None)
    stack.produce([event.value], key=event.key)
    output_consumer = topics.create_consumer(stack.client_config, stack.output, OFFSET_END)
    trial.callback(output_consumer.close)

    def has_prediction():
        return any(output.key() == event.key for output in output_consumer.consume(10, 0))

    start_time = time.perf_counter()
    stack.start_worker(wait=False, env={}).wait_until(has_prediction, "a prediction")
    return time.perf_counter() - start_time


def time_group_join(stack):
    start_time = time.perf_counter()
    consumer = Consumer(stack.client_config | {"group.id": f"{stack.model}.bare"})
    consumer.subscribe([stack.input])
    while not consumer.assignment():
        consumer.poll(0.005)
    seconds = time.perf_counter() - start_time
    consumer.close()
    return seconds
