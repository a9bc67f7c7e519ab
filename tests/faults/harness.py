"""Sends the seeded stream through a group of workers, and audits the results."""

import json
import time
from collections import Counter
from contextlib import closing
from dataclasses import dataclass
from functools import partial

import msgspec
import redis
from confluent_kafka import Producer, TopicPartition
from confluent_kafka.admin import NewPartitions

from stream_nb.records.lookup_state import parse_lookup_state
from stream_nb.records.segments import Segment
from stream_nb.store.lookup_candidates import may_need_lookup
from tests.faults.api_traffic import FIRST_API_KEY, ApiTraffic
from tests.faults.instrumented_worker import InstrumentedWorker
from tests.faults.stream import FIELD_OPTIONS, SeededStream
from tests.support import topics

#: Below librdkafka's default queue limit of 100,000 messages.
_MAX_QUEUED_MESSAGES = 90_000
_POLL_INTERVAL = 0.05


@dataclass
class AuditReport:
    """Differences from the stream's expected results. All are 0 if every guarantee held."""

    lost_counts: int = 0
    duplicate_counts: int = 0
    lost_outputs: int = 0
    duplicate_outputs: int = 0
    diverged_replicas: int = 0
    mismatched_http_answers: int = 0


def read_count_entries(client, stack):
    """Return the count entries that `client`'s Redis holds, by (table name, token, class name)."""
    return {
        (table_name, *entry_name.rsplit("\t", 1)): int(count)
        for table_name in client.smembers(stack.get_key("tables"))
        for entry_name, count in client.hgetall(stack.get_key(table_name)).items()
    }


class FaultHarness:
    def __init__(self, stack, *options, partitions=1, seed=1, env=None, **delays):
        """`partitions` must match the input topic. `options` and `env` apply to every worker.

        `delays` are those of `SeededStream`.
        """
        self.stack = stack
        self.stream = SeededStream(seed, partitions, **delays)
        #: The workers that must stay alive. A wait fails as soon as one of them exits.
        self.workers = []
        self.labels_topic = stack.create_topic("labels", partitions)
        #: The client through which the harness reads the model.
        self.redis = stack.redis
        self._options = (*FIELD_OPTIONS, "--labels", self.labels_topic, *options)
        self._env = env
        self._api_traffic = None
        #: By `topic:partition`.
        self._sent_counts = Counter()
        self._delivery_errors = []
        self._producer = Producer(
            stack.client_config
            | {
                "delivery.report.only.error": True,
                "on_delivery": lambda error, _: self._delivery_errors.append(error),
                # Retry through any broker outage, without duplicates.
                "enable.idempotence": True,
                "message.timeout.ms": 0,
                "log_level": 0,
                "linger.ms": 10,
                "reconnect.backoff.max.ms": 500,
            }
        )
        self._producer.list_topics(timeout=30)

    def switch_redis(self, client):
        """Read the model through `client`, after it has moved to another server."""
        self.redis = client

    def start_api_traffic(self, api):
        """From now on, also post an event and a label to `api` whenever messages are sent."""
        self._api_traffic = ApiTraffic(api, self.stream)

    def _drain_api_traffic(self):
        """Post the remaining labels, and add what `serve` has written to the sent counts."""
        self._api_traffic.drain()
        with closing(
            topics.create_consumer(self.stack.client_config, self.stack.input)
        ) as consumer:
            for partition in range(self.stream.partition_count):
                location = TopicPartition(self.stack.input, partition)
                _, end_offset = consumer.get_watermark_offsets(location, timeout=30)
                assert end_offset >= self._sent_counts[f"{self.stack.input}:{partition}"]
                self._sent_counts[f"{self.stack.input}:{partition}"] = end_offset

    def add_partition(self):
        """Add a partition to both topics and to the stream. Return the `topic:partition` names."""
        topic_names = (self.stack.input, self.labels_topic)
        count = self.stream.partition_count + 1
        requests = [NewPartitions(topic, count) for topic in topic_names]
        for creation in self.stack.admin.create_partitions(requests).values():
            creation.result()
        self.wait_until(
            lambda: all(
                len(self._producer.list_topics(topic, 30).topics[topic].partitions) == count
                for topic in topic_names
            ),
            "the new partitions",
        )
        self.stream.add_partition()
        return {f"{topic}:{count - 1}" for topic in topic_names}

    def add_worker(self, *options):
        """Start a worker and return it without waiting for it."""
        worker = InstrumentedWorker(self.stack, *self._options, *options, env=self._env)
        self.workers.append(worker)
        return worker

    def detach_worker(self, worker):
        """Allow `worker` to exit, and return it."""
        self.workers.remove(worker)
        return worker

    def start_workers(self, count=1):
        """Start `count` workers, wait for the rebalance to end and return them."""
        new_workers = [self.add_worker() for _ in range(count)]
        self.wait_until(self._is_balanced, "the rebalance", timeout=240, messages_per_poll=0)
        return new_workers

    def _is_balanced(self):
        """Return whether every worker is ready and has partitions that no other worker has."""
        assignments = [worker.get_partitions() for worker in self.workers if worker.is_ready]
        owner_counts = Counter(partition for assigned in assignments for partition in assigned)
        return (
            len(assignments) == len(self.workers)
            and all(assignments)
            and max(owner_counts.values()) == 1
        )

    def send_messages(self, count):
        """Produce the stream's next `count` messages, without waiting for their delivery."""
        self._produce_messages(self.stream.take(count))
        if count and self._api_traffic:
            self._api_traffic.send_requests()

    def _produce_messages(self, messages):
        for message in messages:
            topic = self.labels_topic if message.is_for_labels_topic else self.stack.input
            while len(self._producer) > _MAX_QUEUED_MESSAGES:
                self._producer.poll(_POLL_INTERVAL)
            key = b"%d" % message.sequence_number
            self._producer.produce(
                topic,
                message.value,
                key,
                message.partition,
                timestamp=message.timestamp,
                headers=message.headers,
            )
            self._sent_counts[f"{topic}:{message.partition}"] += 1
        self._producer.poll(0)

    def flush(self):
        assert self._producer.flush(120) == 0
        assert not self._delivery_errors

    def wait_until(self, condition, description, timeout=90, messages_per_poll=25):
        """Return the first truthy `condition()`, sending `messages_per_poll` between polls."""
        deadline = time.monotonic() + timeout
        while not (value := condition()):
            for worker in self.workers:
                status = worker.process.poll()
                assert status is None, (
                    f"A worker exited with status {status}:\n{worker.read_log()[-3000:]}"
                )
            if time.monotonic() > deadline:
                logs = "\n\n".join(worker.read_log()[-2000:] for worker in self.workers)
                raise TimeoutError(
                    f"Timed out after {timeout} s waiting for {description}. Worker logs:\n{logs}"
                )
            self.send_messages(messages_per_poll)
            time.sleep(_POLL_INTERVAL)
        return value

    def read_offsets(self):
        """Return the offsets in Redis by `topic:partition`, or none while it is unavailable."""
        try:
            fields = self.redis.hgetall(self.stack.get_key("offsets"))
        except redis.ConnectionError, redis.TimeoutError:
            return Counter()
        return Counter({partition: int(text.split()[0]) for partition, text in fields.items()})

    def wait_until_caught_up(self, messages_per_poll=0, timeout=90):
        """Wait until every message that was sent before this call is committed to Redis."""
        sent_counts = self._sent_counts.copy()
        self.wait_until(
            lambda: self.read_offsets() >= sent_counts,
            "Redis to catch up",
            timeout,
            messages_per_poll,
        )

    def _expect_confirmations(self, timeout):
        """Expect each unlabeled event as an example of its published class, and wait for that."""
        last_offset = 0
        for message in self._scan_outputs(self.stack.output, timeout):
            last_offset = message.offset()
            features = self.stream.unlabeled_features.pop(int(message.key()), None)
            if features and (class_name := json.loads(message.value())["prediction"]):
                self.stream.expect_example(features, class_name)
        cursor_field = f"cursor:confirmed:{self.stack.output}:0"
        self.wait_until(
            lambda: (
                int(self.redis.hget(self.stack.get_key("meta"), cursor_field) or 0) > last_offset
            ),
            "the last confirmation",
            timeout,
            messages_per_poll=0,
        )

    def count_recovered_labels(self):
        """Return the number of waiting labels and retractions that lookups have resolved."""
        return int(self.redis.hget(self.stack.get_key("tally"), '["recovered"]') or 0)

    def _has_finished_lookups(self):
        with self.redis.pipeline() as transaction:
            transaction.hmget(self.stack.get_key("meta"), "marks", "lookup")
            (marks, state), segments = transaction.hvals(self.stack.get_key("segments")).execute()
        watermark = parse_lookup_state(state).watermark
        evicted_until = json.loads(marks)["forgotten_until"]
        return not any(
            may_need_lookup(msgspec.json.decode(segment, type=Segment), watermark, evicted_until)
            for segment in segments
        )

    def audit(self, timeout=90):
        """Drain the stream, and compare Redis, the outputs and the replicas with its results."""
        stream = self.stream
        stack = self.stack
        report = AuditReport()
        self._produce_messages(stream.drain())
        self.flush()
        if self._api_traffic:
            self._drain_api_traffic()
        self.wait_until_caught_up(timeout=timeout)
        offsets = self.read_offsets()
        assert all(offsets[partition] == count for partition, count in self._sent_counts.items())
        self.wait_until(self._has_finished_lookups, "the lookups", timeout, messages_per_poll=0)
        if "--confirm-after" in self._options:
            self._expect_confirmations(timeout)

        count_entries = read_count_entries(self.redis, stack)
        class_fields = self.redis.hgetall(stack.get_key("classes"))
        class_counts = {class_name: int(count) for class_name, count in class_fields.items()}
        token_counts = {
            key: count for key, count in count_entries.items() if key[0].startswith("counts:")
        }
        for actual, expected in [
            (Counter(token_counts), stream.expected_count_entries),
            (Counter(class_counts), stream.expected_class_counts),
        ]:
            report.lost_counts += (expected - actual).total()
            report.duplicate_counts += (actual - expected).total()
        assert min([*token_counts.values(), *class_counts.values()]) > 0

        for topic, expected in [
            (stack.output, Counter(stream.expected_predictions)),
            (stack.dead_letter, Counter(stream.expected_dead_letters)),
        ]:
            actual = self._count_outputs(topic, timeout)
            report.lost_outputs += (expected - actual).total()
            report.duplicate_outputs += (actual - expected).total()

        if self._api_traffic:
            address = self.redis.get_connection_kwargs()
            report.mismatched_http_answers = self._api_traffic.count_mismatches(
                self._scan_outputs(stack.output, timeout),
                stack.build_settings(redis=f"redis://{address['host']}:{address['port']}"),
            )

        for worker in self.workers:
            replica_counts = self.wait_until(
                partial(self._dump_replica_if_current, worker),
                "a replica to catch up",
                timeout=30,
                messages_per_poll=0,
            )
            report.diverged_replicas += replica_counts != (class_counts, count_entries)
        return report

    def _dump_replica_if_current(self, worker):
        """Return `worker`'s class counts and count entries, or None if it is behind Redis."""
        commit_id, class_counts, count_entries = worker.dump_replica()
        if commit_id != self.redis.hget(self.stack.get_key("meta"), "stamp"):
            return None
        return class_counts, count_entries

    def _count_outputs(self, topic, timeout):
        """Return the number of committed outputs in `topic` for each input sequence number."""
        keys = (int(message.key()) for message in self._scan_outputs(topic, timeout))
        return Counter(key for key in keys if key < FIRST_API_KEY)

    def _scan_outputs(self, topic, timeout):
        client_config = self.stack.client_config

        def has_no_open_transaction():
            end_offsets = {
                topics.get_end_offset(client_config, topic, isolation_level)
                for isolation_level in topics.ISOLATION_LEVELS
            }
            return len(end_offsets) == 1

        self.wait_until(
            has_no_open_transaction, f"transactions on {topic} to end", timeout, messages_per_poll=0
        )
        return topics.scan_topic(client_config, topic, timeout=timeout)
