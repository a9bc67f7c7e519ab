"""Labels whose events were evicted, so that a lookup in Kafka has to find them."""

import time
from itertools import chain, islice

from confluent_kafka import Producer

from benchmarks.consumers import WORKER, WorkerConsumer
from benchmarks.report import Table, format_max_target
from benchmarks.streams import BacklogMessage, MessageKind, encode_json, generate_backlog
from benchmarks.trial import Trial
from benchmarks.workloads.latency import MESSAGES_PER_SECOND, send_at_constant_rate
from tests.support import wait_until

SMALL_STORE_WORKER = WorkerConsumer(("--remember-size", "8MiB"))
#: Seconds after which labels that are still not learned fail the run.
LOOKUP_TIMEOUT = 1800
_BASELINE_SECONDS = 20
#: One label for this many events, in the live traffic.
_LABEL_INTERVAL = 10
#: The CPU share is measured over this many passes, each with the pause that follows it.
_MEASURED_PASSES = 2
_PASS_LOG_TEXT = "waiting labels in Kafka"


def run_workload(options):
    table = Table(["Store", "Events", "Labels", "Result", "Target"])
    stream = options.streams[0]
    event_count = options.messages * 3 // 5
    for name, is_backlog in (("live", False), ("in one backlog", True)):
        seconds = measure_small_store(options, stream, event_count, is_backlog=is_backlog)
        result = f"all learned in {seconds:.0f} s"
        target = format_max_target(seconds, 120, " s")
        table.add_row("8 MiB", f"{event_count:,}", f"all, {name}", result, target)
    delay = options.messages * 20
    label_count, share = measure_cpu_share(options, stream, delay)
    result = f"all learned; lookups use {share:.0%} of a core"
    target = format_max_target(100 * share, 20, "%")
    table.add_row("default", f"{delay:,}", f"{label_count:,}, for the oldest", result, target)
    return table


def make_label(event):
    value = encode_json({"id": event.key.decode(), "label": event.true_class})
    return BacklogMessage(MessageKind.LABEL, event.key, value, event.true_class)


def produce_messages(stack, messages):
    producer = Producer(stack.client_config | {"queue.buffering.max.messages": 0})
    for message in messages:
        producer.produce(stack.input, message.value, message.key)
    producer.flush()


def wait_until_learned(trial, label_count):
    """Raise unless exactly `label_count` labels are learned and scored."""
    [worker] = trial.stack.workers

    def is_learned():
        time.sleep(0.2)
        return worker.get_metric("scores_total") >= label_count

    wait_until(is_learned, f"{label_count} learned labels", LOOKUP_TIMEOUT)
    learned_count = sum(trial.stack.read_class_counts().values())
    if learned_count != label_count:
        raise RuntimeError(f"Redis holds {learned_count} examples, expected {label_count}")


def measure_small_store(options, stream, event_count, *, is_backlog):
    """Return the seconds from the labels' delivery, or from the start, until all are learned."""
    events = list(generate_backlog(stream, event_count, label_interval=None))
    with Trial(options, SMALL_STORE_WORKER, stream) as trial:
        if is_backlog:
            produce_messages(trial.stack, chain(events, map(make_label, events)))
            start_time = time.perf_counter()
            trial.start_consumer()
        else:
            trial.warm_up(events)
            start_time = time.perf_counter()
            produce_messages(trial.stack, map(make_label, events))
        wait_until_learned(trial, event_count)
        return time.perf_counter() - start_time


def measure_cpu_share(options, stream, delay):
    """Return the label count, and the worker's CPU share beyond that of the same live events."""
    with Trial(options, WORKER, stream) as trial:
        oldest_events = list(generate_backlog(stream, options.messages, label_interval=None))
        trial.warm_up(oldest_events)
        for _ in range(delay // options.messages):
            trial.warm_up(generate_backlog(stream, options.messages, label_interval=None))
        [worker] = trial.stack.workers
        producer = Producer(trial.stack.client_config)
        labels = map(make_label, oldest_events)
        label_count = 0

        def send_for_one_second(*, has_labels):
            nonlocal label_count
            events = generate_backlog(stream, MESSAGES_PER_SECOND, label_interval=None)
            if has_labels:
                late_labels = list(islice(labels, MESSAGES_PER_SECOND // _LABEL_INTERVAL))
                produce_messages(trial.stack, late_labels)
                label_count += len(late_labels)
            send_at_constant_rate(producer, trial.stack.input, events)

        def measure_share(is_done, *, has_labels):
            initial_seconds = trial.read_cpu_seconds()
            start_time = time.perf_counter()
            while not is_done(elapsed := time.perf_counter() - start_time):
                if elapsed > _MEASURED_PASSES * LOOKUP_TIMEOUT:
                    raise RuntimeError(f"No lookup ran. Are {delay} events enough for eviction?")
                send_for_one_second(has_labels=has_labels)
            return trial.read_cpu_seconds_since(initial_seconds)[0] / elapsed

        def count_passes():
            return worker.read_log().count(_PASS_LOG_TEXT)

        def has_baseline(elapsed):
            return elapsed > _BASELINE_SECONDS

        measure_share(has_baseline, has_labels=False)  # cold segments are compressed meanwhile
        baseline_share = measure_share(has_baseline, has_labels=False)
        measure_share(lambda _: count_passes() >= 1, has_labels=True)
        share = measure_share(lambda _: count_passes() > _MEASURED_PASSES, has_labels=True)
        wait_until_learned(trial, label_count)
        return label_count, share - baseline_share
