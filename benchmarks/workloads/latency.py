"""Latency from a send until a `read_committed` consumer has the prediction, at a constant rate."""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from statistics import median, quantiles

from confluent_kafka import OFFSET_END, Producer

from benchmarks.consumers import NO_MODEL, WORKER, WorkerConsumer
from benchmarks.report import Table, format_max_target, format_median_and_range
from benchmarks.streams import MessageKind, generate_backlog
from benchmarks.trial import Trial
from tests.support import topics

MESSAGES_PER_SECOND = 1000
PREDICTION_TIMEOUT = 30
#: A new broker is several times slower at small transactions, which would bias the first consumer.
BROKER_WARM_UP_RUNS = 3
MAX_MEDIAN_RATIOS = {"exactly-once": 1.3, "at-least-once": 3}
CONSUMERS_BY_DELIVERY = {
    "exactly-once": (WORKER, NO_MODEL),
    "at-least-once": (
        WorkerConsumer(("--delivery", "at-least-once")),
        replace(NO_MODEL, options=("--at-least-once",)),
    ),
}


def run_workload(options):
    table = Table(["Delivery", "Quantile", "stream-nb, ms", "No model, ms", "Ratio", "Target"])
    for _ in range(BROKER_WARM_UP_RUNS):
        measure_percentiles(options, NO_MODEL)
    for delivery, (worker, peer) in CONSUMERS_BY_DELIVERY.items():
        worker_runs = measure_percentiles(options, worker)
        peer_runs = measure_percentiles(options, peer)
        for percentile in (50, 99):
            worker_milliseconds = [run[percentile - 1] * 1000 for run in worker_runs]
            peer_milliseconds = [run[percentile - 1] * 1000 for run in peer_runs]
            ratio = median(worker_milliseconds) / median(peer_milliseconds)
            table.add_row(
                delivery,
                f"p{percentile}",
                format_median_and_range(worker_milliseconds, ".1f"),
                format_median_and_range(peer_milliseconds, ".1f"),
                f"{ratio:.2f}x",
                format_max_target(ratio, MAX_MEDIAN_RATIOS[delivery]) if percentile == 50 else "",
            )
    return table


def measure_percentiles(options, consumer):
    """Return the 1st to 99th latency percentiles of each repeat, in seconds."""
    stream = options.streams[0]
    message_count = max(MESSAGES_PER_SECOND, options.messages // 250)
    with Trial(options, consumer, stream) as trial:
        stack = trial.stack
        trial.warm_up(generate_backlog(stream, 10 * MESSAGES_PER_SECOND))
        producer = Producer(stack.client_config | {"linger.ms": 0, "socket.nagle.disable": True})
        output_consumer = topics.create_consumer(stack.client_config, stack.output, OFFSET_END)
        trial.callback(output_consumer.close)
        while output_consumer.poll(1) is None:  # The first result is the end-of-partition event.
            pass
        _warm_up_run, *runs = (
            measure_latencies(
                producer, stack.input, output_consumer, list(generate_backlog(stream, size))
            )
            for size in [MESSAGES_PER_SECOND] + [message_count] * options.repeats
        )
    return [quantiles(latencies, n=100) for latencies in runs]


def measure_latencies(producer, input_topic, output_consumer, messages):
    pending_keys = {message.key for message in messages if message.kind is MessageKind.EVENT}
    receive_times = {}
    with ThreadPoolExecutor(1) as executor:
        send_future = executor.submit(send_at_constant_rate, producer, input_topic, messages)
        while pending_keys:
            if (output := output_consumer.poll(PREDICTION_TIMEOUT)) is None:
                raise RuntimeError(
                    f"{len(pending_keys)} events got no prediction within {PREDICTION_TIMEOUT} s"
                )
            if not output.error():
                receive_times[output.key()] = time.perf_counter()
                pending_keys.remove(output.key())
    send_times = send_future.result()
    return [receive_time - send_times[key] for key, receive_time in receive_times.items()]


def send_at_constant_rate(producer, topic, messages):
    """Return each key's send time. The loop is open: its rate does not depend on the outputs."""
    send_times = {}
    start_time = time.perf_counter()
    for index, message in enumerate(messages):
        time.sleep(max(0, start_time + index / MESSAGES_PER_SECOND - time.perf_counter()))
        send_times[message.key] = time.perf_counter()
        producer.produce(topic, message.value, message.key)
    producer.flush()
    return send_times
