"""The consumers under test, and how each is started."""

import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from scripts import servers


@dataclass(frozen=True)
class WorkerConsumer:
    """`stream-nb run` with default settings, except for `options`."""

    options: tuple[str, ...] = ()
    name = "stream-nb"
    backlog_fraction = 1
    warm_up_fraction = 0.1

    def start_process(self, stack, _stream):
        return stack.start_worker(*self.options, env={}).process


@dataclass(frozen=True)
class PeerConsumer:
    name: str
    #: A module of benchmarks.peers, or a Java source file in that directory.
    program: str
    #: A slow peer is timed on this fraction of the backlog.
    backlog_fraction: float = 1
    #: The size of the untimed first backlog, relative to a timed one.
    warm_up_fraction: float = 0.1
    options: tuple[str, ...] = ()

    def start_process(self, stack, stream):
        config = {
            "bootstrap_servers": stack.kafka,
            "group_id": stack.build_settings().group_id,
            "input_topic": stack.input,
            "output_topic": stack.output,
            "class_names": stream.class_names,
            "is_text": stream.is_text,
        }
        return subprocess.Popen(self._build_command(json.dumps(config), stack.directory))

    def _build_command(self, config_json, state_directory):
        if not self.program.endswith(".java"):
            module_name = f"benchmarks.peers.{self.program}"
            return [sys.executable, "-m", module_name, config_json, *self.options]
        return [
            servers.find_java(),
            *("-Xmx2g", "-XX:+UseParallelGC", servers.JVM_LOG_ERRORS_ONLY),
            *("-cp", servers.get_kafka_classpath()),
            Path(__file__).parent / "peers" / self.program,
            config_json,
            state_directory,
        ]


WORKER = WorkerConsumer()
SCIKIT_LEARN = PeerConsumer("scikit-learn", "scikit_learn")
# The JIT compiler needs several seconds of load to reach full speed, hence the long warm-up.
KAFKA_STREAMS = PeerConsumer(
    "Kafka Streams", "StreamsNaiveBayes.java", backlog_fraction=1 / 2, warm_up_fraction=1
)
VOWPAL_WABBIT = PeerConsumer("Vowpal Wabbit", "vowpal_wabbit", backlog_fraction=1 / 20)
RIVER = PeerConsumer("River", "river_nb", backlog_fraction=1 / 100)
RIVER_BATCHES = PeerConsumer("River batches", "river_batches", backlog_fraction=1 / 20)
NO_MODEL = PeerConsumer("no model", "no_model")

#: Keyed by the names that --consumers accepts.
CONSUMERS = {
    consumer.name.lower().replace(" ", "-"): consumer
    for consumer in (
        WORKER,
        SCIKIT_LEARN,
        KAFKA_STREAMS,
        VOWPAL_WABBIT,
        RIVER_BATCHES,
        RIVER,
        NO_MODEL,
    )
}
