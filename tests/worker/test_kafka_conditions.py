"""Fenced members, stalled fetches, quotas and unusual headers, on a real broker."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from confluent_kafka import TopicPartition

from stream_nb.kafka import progress
from stream_nb.kafka.batch import OutputBatch
from stream_nb.kafka.producers import MessageProducer
from stream_nb.messages.batch import HEADER_PREFIX, HeadersColumn
from stream_nb.native.columns import NullableBytesColumn
from stream_nb.settings import Settings
from stream_nb.worker.batch_limit import BatchLimit
from stream_nb.worker.worker import Worker
from tests.learner.streams import make_event
from tests.support import wait_until
from tests.support.quotas import set_produce_quota
from tests.support.topics import scan_topic


def test_worker_whose_group_instance_id_is_taken_over_exits_with_status_1(stack):
    environment = {"STREAM_NB_KAFKA_CONSUMER_GROUP_INSTANCE_ID": "shared"}
    fenced = stack.start_worker(env=environment)

    stack.start_worker(env=environment)

    assert fenced.process.wait(60) == 1
    assert "group.instance.id" in fenced.read_log().splitlines()[-1]
    stack.produce([make_event("e", "x")])
    assert len(stack.read_predictions(1)) == 1


def test_consumer_that_stops_fetching_fails_readiness_and_reports_the_real_lag(
    stack, cleanup, monkeypatch
):
    monkeypatch.setattr(progress, "CHECK_INTERVAL", 0.3)
    worker = Worker(stack.build_settings())
    cleanup.enter_context(ThreadPoolExecutor(1)).submit(worker.run)
    cleanup.callback(worker.stop)
    wait_until(lambda: worker.health.is_ready, "the worker", timeout=240)
    client = worker._consumer._consumer
    partitions = [TopicPartition(stack.input, 0)]

    def get_lag():
        [metric] = [item for item in worker.metrics.collect() if item.name.endswith("consumer_lag")]
        return sum(sample.value for sample in metric.samples)

    client.pause(partitions)
    stack.produce([make_event(f"e{index}", "x") for index in range(3)])

    wait_until(lambda: not worker.health.is_ready and get_lag() == 3, "the stall to be detected")
    assert f"stopped fetching {stack.input}:0" in worker.health.not_ready_reason
    client.resume(partitions)
    wait_until(lambda: worker.health.is_ready and get_lag() == 0, "the worker to recover")


def test_header_name_that_is_not_utf8_stops_no_command_and_no_reader(stack):
    name = b"gr\xf6sse"
    packed = HEADER_PREFIX.pack(len(name), 1) + name + b"7"
    values = NullableBytesColumn.from_items([json.dumps(make_event("e", "x")).encode(), b"{oops"])
    headers = HeadersColumn(packed, np.zeros(2, np.int64), np.full(2, len(packed)))
    producer = MessageProducer(stack.build_settings())
    producer.send_output(
        OutputBatch(stack.input, values, NullableBytesColumn.from_items([None, None]), headers)
    )
    producer.flush()
    encoding_headers = [("stream-nb.shape", b"default"), ("Content-Type", b"application/json")]
    stack.produce([make_event("last", "x")], headers=[*encoding_headers, ("trace", b"8")])

    stack.start_worker().wait_until_committed(3)

    predictions = stack.read_topic(stack.output, 2)
    escaped_header = ("gr\\xf6sse", b"7")
    assert [message.headers() for message in predictions] == [[escaped_header], [("trace", b"8")]]
    [dead_letter] = stack.read_topic(stack.dead_letter, 1)
    assert dead_letter.headers()[0] == escaped_header
    assert json.loads(stack.run_command("doctor", "--json").stdout)


def test_backlog_drains_under_a_produce_quota(stack):
    event_count = 40_000
    set_produce_quota(stack.kafka, stack.model, 250_000)
    stack.produce([make_event(f"e{index}", "x") for index in range(event_count)])

    worker = stack.start_worker(
        env={
            "STREAM_NB_KAFKA_PRODUCER_CLIENT_ID": stack.model,
            "STREAM_NB_KAFKA_PRODUCER_TRANSACTION_TIMEOUT_MS": "3000",
        }
    )

    worker.wait_until_committed(event_count, timeout=200)
    messages = scan_topic(stack.client_config, stack.output, event_count)
    ids = [json.loads(message.value())["id"] for message in messages]
    assert ids == [f"e{index}" for index in range(event_count)]


def test_batch_limit_shrinks_after_a_slow_publication_and_grows_again():
    limit = BatchLimit(Settings(), publish_timeout=10)
    ceiling = limit.max_messages

    limit.record_publication(40_000, seconds=10)
    assert limit.max_messages == 8000
    for _ in range(5):
        limit.record_publication(limit.max_messages, seconds=0.1)
    assert limit.max_messages == ceiling >= 40_000


def test_batch_limit_does_not_collapse_on_a_broker_that_is_slow_for_every_size():
    limit = BatchLimit(Settings(), publish_timeout=10)
    limit.record_publication(5, seconds=10)
    assert limit.max_messages == 1

    for _ in range(50):
        limit.record_publication(limit.max_messages, seconds=3)

    assert limit.max_messages == 1000


@pytest.mark.parametrize("overrides", [{"top": 1000}, {"explain": 1000}])
def test_batch_limit_counts_the_size_of_predictions(overrides):
    assert BatchLimit(Settings(**overrides), publish_timeout=10).max_messages < 400
