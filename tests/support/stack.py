"""A unique model name and topics for one test, on a real Kafka and a real Redis."""

import json
import subprocess
import sys
import uuid

import redis
from confluent_kafka.admin import AdminClient, NewTopic

from stream_nb.settings import Settings
from tests.support import topics
from tests.support.waiting import wait_until
from tests.support.worker import SHORT_SESSION_TIMEOUTS, WorkerProcess, build_environment


class Stack:
    """The topics, Redis keys and workers of one model.

    The input topic has `partitions` partitions. The output and dead-letter topics have one, so
    their messages are totally ordered. Worker logs go to `directory`.
    """

    def __init__(self, kafka, redis_url, directory, partitions=1):
        self.kafka = kafka
        self.redis_url = redis_url
        self.directory = directory
        self.model = f"m{uuid.uuid4().hex[:10]}"
        self.workers = []
        self.client_config = {"bootstrap.servers": kafka, "log_level": 2}
        self.admin = AdminClient(self.client_config)
        self.redis = redis.Redis.from_url(redis_url, decode_responses=True)
        self.input = self.create_topic("events", partitions)
        self.output = self.create_topic("predictions")
        self.dead_letter = self.create_topic("dead-letters")

    def create_topic(self, name, partitions=1, config=None):
        """Create the topic `<model>.<name>` and return that name."""
        topic = f"{self.model}.{name}"
        self.admin.create_topics([NewTopic(topic, partitions, config=config or {})])[topic].result()
        wait_until(lambda: self.admin.list_topics(timeout=30).topics.get(topic), f"topic {topic}")
        return topic

    def build_settings(self, **overrides):
        """Return `Settings` with this stack's servers, model and topics."""
        defaults = {
            "kafka": self.kafka,
            "redis": self.redis_url,
            "model": self.model,
            "input": (self.input,),
            "output": self.output,
            "dead_letter": self.dead_letter,
        }
        return Settings(**(defaults | overrides))

    def get_environment(self):
        """Return the same settings as environment variables, which any option overrides."""
        return {
            "STREAM_NB_KAFKA": self.kafka,
            "STREAM_NB_REDIS": self.redis_url,
            "STREAM_NB_MODEL": self.model,
            "STREAM_NB_INPUT": self.input,
            "STREAM_NB_OUTPUT": self.output,
            "STREAM_NB_DEAD_LETTER": self.dead_letter,
        }

    def start_worker(
        self, *options, wait=True, env=SHORT_SESSION_TIMEOUTS, program=("-m", "stream_nb")
    ):
        """Start `stream-nb run` and, if `wait`, wait until it is ready.

        `env` replaces the short session timeouts.
        """
        worker = WorkerProcess(options, self.directory, self.get_environment() | env, program)
        self.workers.append(worker)
        return worker.wait_until_ready() if wait else worker

    def run_command(self, *arguments, stdin="", env=None):
        """Run a `stream-nb` command on this stack and return its `CompletedProcess`."""
        return subprocess.run(
            [sys.executable, "-m", "stream_nb", *map(str, arguments)],
            env=build_environment(self.get_environment() | (env or {})),
            input=stdin,
            capture_output=True,
            text=True,
        )

    def produce(self, values, topic=None, **options):
        """Deliver `values` to `topic`, by default the input topic.

        `options` apply to every message: key, headers, partition, timestamp.
        """
        topics.produce_values(self.client_config, topic or self.input, values, **options)

    def read_topic(self, topic, min_count=0, timeout=60):
        """Return all committed messages of `topic`, once there are at least `min_count`."""
        return list(topics.scan_topic(self.client_config, topic, min_count, timeout))

    def read_predictions(self, min_count=0, timeout=60):
        messages = self.read_topic(self.output, min_count, timeout)
        return [json.loads(message.value()) for message in messages]

    def get_key(self, name):
        """Return the full Redis key of this model that ends in `name`."""
        return f"stream-nb:{{{self.model}}}:{name}"

    def read_class_counts(self):
        """Return the example count of each class, read directly from Redis."""
        stored_counts = self.redis.hgetall(self.get_key("classes"))
        return {class_name: int(count) for class_name, count in stored_counts.items()}

    def kill_workers(self):
        for worker in self.workers:
            worker.kill()

    def delete_topics(self):
        """Delete every topic whose name contains the model name."""
        names = [name for name in self.admin.list_topics(timeout=30).topics if self.model in name]
        if names:
            for deletion in self.admin.delete_topics(names).values():
                deletion.result()

    def delete_keys(self):
        """Delete the keys of every model whose name starts with this model's name."""
        for key in self.redis.scan_iter(f"stream-nb:{{{self.model}*", count=10_000):
            self.redis.unlink(key)
