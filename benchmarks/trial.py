"""Black-box timing of a consumer, identical for stream-nb and its peers.

The consumer is already running and idle. A backlog is written inside an open Kafka transaction,
where the consumer cannot see it. The clock runs from that transaction's commit until the consumer's
group has committed the last offset. Then every output is read back and verified.
"""

import re
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec
import psutil
from confluent_kafka import OFFSET_BEGINNING, Consumer, ConsumerGroupState, Producer, TopicPartition

from benchmarks.consumers import WorkerConsumer
from benchmarks.profiling import profile_worker
from benchmarks.streams import MessageKind, generate_backlog
from scripts import servers
from tests.support import Stack, topics, wait_until

DEFAULT_PARTITION_COUNT = 4
PARTITION_BY_KEY = -1
#: Seconds without progress after which a run fails.
STALL_TIMEOUT = 120
BACKLOG_PRODUCER_CONFIG = {
    "transaction.timeout.ms": 600_000,
    "linger.ms": 100,
    "queue.buffering.max.messages": 0,  # no limit
    "delivery.report.only.error": True,
    "retry.backoff.ms": 10,
}


class PublishedPrediction(msgspec.Struct, gc=False):
    prediction: str | None


@dataclass
class RunResult:
    message_count: int
    seconds: float
    #: One value per consumer process, summed over its threads.
    consumer_cpu_seconds: list[float]
    redis_cpu_seconds: float
    #: Over the published predictions, to confirm that the consumer learned. None without events.
    accuracy: float | None

    @property
    def rate(self):
        """Messages per second."""
        return self.message_count / self.seconds

    @property
    def cpu_microseconds_per_message(self):
        return (sum(self.consumer_cpu_seconds) + self.redis_cpu_seconds) / self.message_count * 1e6

    def __str__(self):
        redis_microseconds = self.redis_cpu_seconds / self.message_count * 1e6
        accuracy = "" if self.accuracy is None else f", {self.accuracy:.0%} correct"
        return (
            f"{self.rate:,.0f} msg/s, {self.cpu_microseconds_per_message:.1f} µs "
            f"({redis_microseconds:.1f} in Redis){accuracy}"
        )


class Trial(ExitStack):
    """New topics, an empty Redis and the consumer's processes, all removed on exit.

    With `has_labels_topic`, labels go to a second topic, which the worker reads with --labels.
    """

    def __init__(
        self,
        options,
        consumer,
        stream,
        *,
        partition_count=DEFAULT_PARTITION_COUNT,
        redis_options=(),
        has_labels_topic=False,
    ):
        super().__init__()
        self.stream = stream
        #: The number of labels in all backlogs so far.
        self.label_count = 0
        #: Output topic -> the first offset that has not been verified.
        self.next_output_offsets = {}
        self._consumer = consumer
        self._partition_count = partition_count
        self._should_profile = options.profile and isinstance(consumer, WorkerConsumer)
        self._processes = []
        self._drained_offsets = {}
        with ExitStack() as resources:
            directory = Path(resources.enter_context(tempfile.TemporaryDirectory()))
            redis = resources.enter_context(servers.RedisServer(directory / "redis", redis_options))
            self.stack = Stack(options.kafka, redis.url, directory, partition_count)
            resources.callback(self.stack.delete_topics)
            resources.callback(self._kill_processes)
            self._group_id = self.stack.build_settings().group_id
            self._labels_topic = self.stack.input
            if has_labels_topic:
                self._labels_topic = self.stack.create_topic("labels", partition_count)
                worker_options = (*consumer.options, "--labels", self._labels_topic)
                self._consumer = replace(consumer, options=worker_options)
            # This client only queries offsets, and must not wait for open transactions to do so.
            monitor_config = {
                "group.id": self._group_id,
                "isolation.level": "read_uncommitted",
                "enable.auto.commit": False,
            }
            self._offset_monitor = Consumer(self.stack.client_config | monitor_config)
            resources.callback(self._offset_monitor.close)
            producer_config = BACKLOG_PRODUCER_CONFIG | {"transactional.id": self.stack.model}
            self._producer = Producer(self.stack.client_config | producer_config)
            self._producer.init_transactions()
            self.push(resources.pop_all())

    def start_consumer(self):
        """Start one more process of the consumer."""
        self._processes.append(self._consumer.start_process(self.stack, self.stream))

    def wait_until_balanced(self):
        """Wait until the group is stable and every process owns a partition."""

        def is_balanced():
            futures = self.stack.admin.describe_consumer_groups([self._group_id])
            group = futures[self._group_id].result()
            owner_count = sum(bool(member.assignment.topic_partitions) for member in group.members)
            return group.state is ConsumerGroupState.STABLE and owner_count == len(self._processes)

        wait_until(is_balanced, "a stable consumer group")

    def stop_workers(self):
        for worker in self.stack.workers:
            worker.stop()
        self.stack.workers.clear()
        self._processes.clear()

    def warm_up(self, messages):
        """Start the consumer unless it is running, and have it drain `messages`, untimed."""
        if not self._processes:
            self.start_consumer()
        self._drain_backlog(messages, nullcontext(), PARTITION_BY_KEY)

    def measure_backlog(self, messages, partition=PARTITION_BY_KEY):
        """Have the consumer drain `messages`, and return the RunResult."""
        profiler = nullcontext()
        if self._should_profile:
            profiler = profile_worker(self._processes[0].pid, self.stack)
        return self._drain_backlog(messages, profiler, partition)

    def measure_backlogs(self, generate_messages, repeats):
        return [self.measure_backlog(generate_messages()) for _ in range(repeats)]

    def read_cpu_seconds(self):
        """Return the cumulative CPU seconds of each consumer process, and then of Redis."""
        cpu_times = [psutil.Process(process.pid).cpu_times() for process in self._processes]
        redis_info = self.stack.redis.info("cpu")
        return [
            *(times.user + times.system for times in cpu_times),
            redis_info["used_cpu_user"] + redis_info["used_cpu_sys"],
        ]

    def read_cpu_seconds_since(self, initial_seconds):
        """Return the increase over `initial_seconds`, an earlier result of `read_cpu_seconds`."""
        pairs = zip(self.read_cpu_seconds(), initial_seconds, strict=True)
        return [current - initial for current, initial in pairs]

    def read_resident_bytes(self):
        """Return the resident memory of the first consumer process."""
        return psutil.Process(self._processes[0].pid).memory_info().rss

    def read_peak_resident_bytes(self):
        """Return the peak resident memory of the first consumer process. Linux only."""
        status = Path(f"/proc/{self._processes[0].pid}/status").read_text()
        return int(re.search(r"VmHWM:\s*(\d+) kB", status)[1]) * 1024

    def read_redis_bytes(self):
        return self.stack.redis.info("memory")["used_memory"]

    def _kill_processes(self):
        self.stack.kill_workers()
        for process in self._processes:
            process.kill()
            process.wait()

    def _drain_backlog(self, messages, profiler, partition):
        initial_count = self._count_committed_messages()
        kind_counts, true_classes = self._produce_uncommitted(messages, partition)
        message_count = kind_counts.total()
        expected_count = initial_count + message_count
        end_offsets = self._read_backlog_end_offsets()
        with profiler:
            initial_cpu_seconds = self.read_cpu_seconds()
            start_time = time.perf_counter()
            self._producer.commit_transaction()
            self._wait_until_committed(end_offsets, message_count)
            # stream-nb commits to Redis after Kafka, and only then counts a message.
            while self.stack.workers and self._count_committed_messages() < expected_count:
                self._check_progress(start_time + 11 * STALL_TIMEOUT)
                time.sleep(0.005)
            seconds = time.perf_counter() - start_time
            *consumer_seconds, redis_seconds = self.read_cpu_seconds_since(initial_cpu_seconds)
        self._verify_label_count(kind_counts)
        accuracy = self._verify_outputs(kind_counts, true_classes)
        return RunResult(message_count, seconds, consumer_seconds, redis_seconds, accuracy)

    def _produce_uncommitted(self, messages, partition):
        """Write `messages` in a transaction that stays open.

        Return their counts by kind, and the true class of each key that must get an output.
        """
        kind_counts = Counter()
        true_classes = {}
        has_labels_topic = self._labels_topic != self.stack.input
        self._producer.begin_transaction()
        for kind, key, value, true_class in messages:
            if has_labels_topic and kind is MessageKind.LABEL:
                # Bypass Kafka's partitioner, so a label is not co-partitioned with its event.
                label_partition = hash(key) % self._partition_count
                self._producer.produce(self._labels_topic, value, None, label_partition)
            else:
                self._producer.produce(self.stack.input, value, key, partition)
            kind_counts[kind] += 1
            if kind in (MessageKind.EVENT, MessageKind.INVALID):
                true_classes[key] = true_class
        self._producer.flush()
        return kind_counts, true_classes

    def _read_backlog_end_offsets(self):
        """Return {(topic, partition): end offset} for the partitions that the backlog reached."""
        end_offsets = {}
        for topic in {self.stack.input, self._labels_topic}:
            for partition in self._offset_monitor.list_topics(topic).topics[topic].partitions:
                _, end_offset = self._offset_monitor.get_watermark_offsets(
                    TopicPartition(topic, partition)
                )
                # The previous backlog's commit marker takes an offset that need not be consumed.
                if end_offset > self._drained_offsets.get((topic, partition), -1) + 1:
                    end_offsets[topic, partition] = end_offset
        return end_offsets

    def _wait_until_committed(self, end_offsets, message_count):
        partitions = [TopicPartition(topic, partition) for topic, partition in end_offsets]
        lag = message_count
        deadline = time.perf_counter() + STALL_TIMEOUT
        while lag:
            # Poll less often while the lag is large, to take less CPU from the consumer.
            time.sleep(0.005 if lag < 50_000 else 0.05)
            current_lag = sum(
                max(0, end_offsets[committed.topic, committed.partition] - max(0, committed.offset))
                for committed in self._offset_monitor.committed(partitions)
            )
            if current_lag != lag:
                lag = current_lag
                deadline = time.perf_counter() + STALL_TIMEOUT
            self._check_progress(deadline)
        self._drained_offsets |= end_offsets

    def _check_progress(self, deadline):
        """Raise RuntimeError if a consumer process has exited or `deadline` has passed."""
        has_exited = any(process.poll() is not None for process in self._processes)
        if has_exited or time.perf_counter() > deadline:
            logs = "".join(worker.read_log()[-3000:] for worker in self.stack.workers)
            failure = "exited" if has_exited else "stalled"
            raise RuntimeError(f"{self._consumer.name} {failure}\n{logs}")

    def _count_committed_messages(self):
        return sum(worker.get_metric("messages_total") for worker in self.stack.workers)

    def _verify_label_count(self, kind_counts):
        """Raise RuntimeError unless stream-nb, if it is the consumer, stored each label once."""
        self.label_count += kind_counts[MessageKind.EXAMPLE] + kind_counts[MessageKind.LABEL]
        if not self.stack.workers:
            return
        stored_count = sum(self.stack.read_class_counts().values())
        if stored_count != self.label_count:
            raise RuntimeError(f"Redis holds {stored_count} examples, expected {self.label_count}")

    def _verify_outputs(self, kind_counts, true_classes):
        """Return the accuracy. Raise unless each key of `true_classes` has exactly one output."""
        topic = self.stack.dead_letter if kind_counts[MessageKind.INVALID] else self.stack.output
        decode = msgspec.json.Decoder(PublishedPrediction).decode
        event_count = kind_counts[MessageKind.EVENT]
        correct_count = 0
        start_offset = self.next_output_offsets.get(topic, OFFSET_BEGINNING)
        # Outputs can trail the committed offsets, by a peer's linger or by transaction markers.
        time.sleep(0.2)
        for message in topics.scan_topic(
            self.stack.client_config, topic, timeout=600, start_offset=start_offset
        ):
            true_class = true_classes.pop(message.key(), None)
            if true_class is None:
                raise RuntimeError(
                    f"{self._consumer.name} published a duplicate or unexpected output "
                    f"for key {message.key()}"
                )
            if event_count:
                correct_count += decode(message.value()).prediction == true_class
            self.next_output_offsets[topic] = message.offset() + 1
        if true_classes:
            raise RuntimeError(
                f"{self._consumer.name} published no output for {len(true_classes)} messages"
            )
        return correct_count / event_count if event_count else None


def measure_runs(
    options,
    consumer,
    stream,
    message_count,
    generate_messages=generate_backlog,
    *,
    repeats=None,
    redis_options=(),
):
    """Start `consumer`, warm it up, and return one RunResult per repeat."""
    message_count = max(100, int(message_count * consumer.backlog_fraction))
    with Trial(options, consumer, stream, redis_options=redis_options) as trial:
        trial.warm_up(generate_messages(stream, int(message_count * consumer.warm_up_fraction)))
        return trial.measure_backlogs(
            lambda: generate_messages(stream, message_count), repeats or options.repeats
        )
