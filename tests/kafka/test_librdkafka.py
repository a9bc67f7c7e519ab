"""The foreign calls, checked against confluent-kafka's own producer and consumer."""

import ctypes
import random
from contextlib import closing

import pytest
from confluent_kafka import Consumer, KafkaError, Producer

from stream_nb.kafka import librdkafka
from stream_nb.kafka.batch import OutputBatch
from stream_nb.kafka.batch_producer import BatchProducer
from stream_nb.kafka.scanner import TopicScanner


def generate_messages(count):
    """Return keys, values and headers, with null, empty and large ones among them."""
    generator = random.Random(1)

    def generate_bytes():
        size = generator.choice([None, 0, 1, 7, 300, 300, 20_000 * (generator.random() < 0.05)])
        return None if size is None else generator.randbytes(size)

    def generate_headers():
        names = generator.choices(["", "trace", "größe"], k=generator.choice([0, 0, 0, 1, 3]))
        return [(name, generate_bytes()) for name in names] or None

    return [(generate_bytes(), generate_bytes(), generate_headers()) for _ in range(count)]


@pytest.mark.parametrize(
    ("client_type", "config", "expected_name"),
    [(Producer, {}, b"probe#producer"), (Consumer, {"group.id": "g"}, b"probe#consumer")],
)
def test_client_handle_is_where_this_confluent_kafka_release_keeps_it(
    client_type, config, expected_name
):
    client = client_type(config | {"client.id": "probe", "log_level": 0})

    name = librdkafka.call_function("rd_kafka_name", librdkafka.get_client_handle(client))

    assert ctypes.string_at(name).startswith(expected_name)


def test_produced_batch_arrives_unchanged_and_in_order_through_a_small_queue(stack):
    messages = generate_messages(2000)
    keys, values, headers = zip(*messages, strict=True)
    producer = BatchProducer(stack.client_config | {"queue.buffering.max.messages": 100})

    producer.enqueue_batch(OutputBatch.from_items(stack.input, values, keys, headers))

    assert producer.flush(60) == 0
    assert producer.collect_failures() == []
    consumed = stack.read_topic(stack.input, len(messages))
    assert [(item.key(), item.value(), item.headers()) for item in consumed] == messages


def test_consumed_batches_hold_every_message_unchanged(stack, monkeypatch):
    monkeypatch.setattr("stream_nb.kafka.scanner._MAX_BATCH_BYTES", 5000)
    messages = generate_messages(2000)
    producer = Producer(stack.client_config)
    for timestamp, (key, value, headers) in enumerate(messages, 1):
        producer.produce(stack.input, value, key, headers=headers, timestamp=timestamp)
    producer.flush()

    with closing(TopicScanner(stack.build_settings())) as scanner:
        first_pass = list(scanner.read_ranges({f"{stack.input}:0": (10, 20)}))
        consumed = list(scanner.read_topic(stack.input))

    assert [message.offset for batch in first_pass for message in batch] == list(range(10, 20))
    assert consumed == [
        (*message, stack.input, 0, offset, offset + 1) for offset, message in enumerate(messages)
    ]


@pytest.mark.parametrize("headers", [None, [[("trace", b"7")]] * 3])
@pytest.mark.parametrize("client_limit", [10_000, 10_000_000])
def test_message_that_the_client_or_the_broker_rejects_is_reported(stack, headers, client_limit):
    topic = stack.create_topic("small", config={"max.message.bytes": "10000"})
    config = {"message.max.bytes": client_limit, "batch.num.messages": 1}
    producer = BatchProducer(stack.client_config | config)

    producer.enqueue_batch(
        OutputBatch.from_items(topic, [b"a", b"b" * 20_000, b"c"], None, headers)
    )

    assert producer.flush(60) == 0
    [failure] = producer.collect_failures()
    assert failure.error_codes.tolist() == [0, KafkaError.MSG_SIZE_TOO_LARGE, 0]
