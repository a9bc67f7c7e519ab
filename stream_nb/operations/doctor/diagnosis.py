"""Run every check in order. No check moves an offset or creates a topic or a model."""

from contextlib import closing
from dataclasses import dataclass

from stream_nb.kafka.batch import parse_partition
from stream_nb.kafka.config import build_consumer_config, build_producer_config
from stream_nb.kafka.scanner import TopicScanner
from stream_nb.operations.doctor.kafka import (
    check_offsets,
    check_permissions,
    check_topics,
    check_transactions,
)
from stream_nb.operations.doctor.messages import MessageChecker, TopicSample
from stream_nb.operations.doctor.redis import check_redis
from stream_nb.operations.doctor.results import CheckResult, ResultCollector
from stream_nb.settings import Settings
from stream_nb.tokenizer.config import serialize_tokenizer_config

#: The number of messages to sample from each input topic, if it has that many.
_MIN_SAMPLE_SIZE = 100


@dataclass
class DoctorReport:
    checks: list[CheckResult]
    #: The newest messages of each input topic.
    samples: list[TopicSample]


def run_checks(settings: Settings) -> DoctorReport:
    """Check Redis, Kafka and the newest input messages.

    Only invalid `settings` raise an error. Every other failure is a result in the report.
    """
    settings.validate_topics()
    # Building the client configs validates the Kafka properties.
    build_consumer_config(settings)
    build_producer_config(settings)
    collector = ResultCollector()
    samples: list[TopicSample] = []

    stored_model = check_redis(settings, serialize_tokenizer_config(settings), collector)
    if stored_model is not None and stored_model.snapshot is not None:
        settings = stored_model.snapshot.apply_to_settings(settings)
    message_checker = MessageChecker(settings)
    with collector.capture_errors("Kafka"), closing(TopicScanner(settings)) as scanner:
        broker_count = len(scanner.cluster.broker_ids)
        collector.add_result(
            "Kafka", "ok", f"Connected to {settings.kafka}. Brokers: {broker_count}."
        )
        watermarks = check_topics(settings, scanner, collector)
        check_permissions(settings, scanner.cluster, collector)
        if settings.delivery == "exactly-once" and (
            warning := scanner.cluster.get_version_warning()
        ):
            collector.add_result("Kafka version", "warning", warning)
        with collector.capture_errors("transactions"):
            check_transactions(settings, collector)
        if stored_model is not None and watermarks:
            with collector.capture_errors("offsets"):
                check_offsets(settings, scanner, watermarks, stored_model.snapshot, collector)
        for topic in settings.input_topics:
            topic_watermarks = {
                partition: offset_range
                for partition, offset_range in watermarks.items()
                if parse_partition(partition)[0] == topic
            }
            if topic_watermarks:
                with collector.capture_errors(f"messages of {topic}"):
                    batches = scanner.read_newest(topic_watermarks, _MIN_SAMPLE_SIZE)
                    samples.append(message_checker.decode_sample(topic, batches))
        token_counts = stored_model.token_counts if stored_model else {}
        message_checker.check_samples(samples, token_counts, collector)
    return DoctorReport(collector.results, samples)
