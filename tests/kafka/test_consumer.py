from contextlib import closing
from dataclasses import replace
from itertools import accumulate

import pytest
from confluent_kafka import Producer

from stream_nb.errors import RetriableError
from stream_nb.kafka.batch import OutputBatch
from stream_nb.kafka.consumer import BatchConsumer
from stream_nb.kafka.output_producer import OutputProducer
from tests.support import wait_until

GROUP_CONFIGS = [
    {},
    {"group.protocol": "consumer"},
    {"partition.assignment.strategy": "cooperative-sticky"},
]


def join_group(consumer, partition_count):
    consumer.subscribe()
    while len(consumer.assignment) < partition_count:
        consumer.discard_events(timeout=0.001)


def read_offsets_to_end(consumer):
    offsets = []
    finished_partitions = set()

    def read_batch():
        batch = consumer.read_batch()
        offsets.extend(batch.messages.offsets.tolist())
        finished_partitions.update(batch.end_offsets)
        return finished_partitions == consumer.assignment

    wait_until(read_batch, "the end of each partition")
    return offsets


@pytest.mark.parametrize("config", GROUP_CONFIGS)
def test_reading_starts_at_the_requested_offsets_however_soon_after_joining(make_stack, config):
    """The seek happens while librdkafka may still be resolving the earliest offsets."""
    stack = make_stack(partitions=8)
    for partition in range(8):
        stack.produce([b"first", b"second"], partition=partition)

    for attempt in range(6):
        settings = stack.build_settings(kafka_consumer=config)
        settings = replace(settings, model=f"{stack.model}{attempt}")
        with closing(BatchConsumer(settings, lambda: None)) as consumer:
            join_group(consumer, 8)
            consumer.seek(dict.fromkeys(consumer.assignment))
            consumer.seek(dict.fromkeys(consumer.assignment, 1))

            assert read_offsets_to_end(consumer) == [1] * 8


def test_offsets_of_a_stale_generation_are_rejected(stack, cleanup):
    settings = stack.build_settings(kafka_consumer={"heartbeat.interval.ms": "100"})
    consumer = cleanup.enter_context(closing(BatchConsumer(settings, lambda: None)))
    producer = OutputProducer(settings)
    partition = f"{stack.input}:0"
    stack.produce([b"{}"])

    def read_generation():
        join_group(consumer, 1)
        consumer.seek({partition: 0})
        return wait_until(lambda: consumer.read_batch().group_metadata, "the message")

    stale_metadata = read_generation()
    consumer.unsubscribe()
    wait_until(lambda: consumer.discard_events() or not consumer.is_member, "the revocation")
    current_metadata = read_generation()

    with pytest.raises(RetriableError, match=r"Unknown member|generation"):
        producer.publish([], {partition: 1}, stale_metadata, "instance")
    producer.publish([], {partition: 1}, current_metadata, "instance")
    assert consumer.get_group_offsets([partition])[partition].offset == 1


def test_workers_do_not_fence_each_others_transactions(stack):
    producers = [OutputProducer(stack.build_settings()) for _ in range(2)]
    for producer in producers:
        producer.reopen()

    for producer in producers:
        producer.publish([OutputBatch.from_items(stack.output, [b"{}"])], {}, None, "instance")

    assert stack.read_predictions(2) == [{}, {}]


def start_consumer(stack, cleanup, partition_count, **overrides):
    settings = stack.build_settings(**overrides)
    consumer = cleanup.enter_context(closing(BatchConsumer(settings, lambda: None)))
    join_group(consumer, partition_count)
    consumer.seek(dict.fromkeys(consumer.assignment))
    return consumer


def read_messages(consumer, count):
    """Return the batches that hold the next `count` messages."""
    batches = []

    def has_enough():
        batches.append(consumer.read_batch().messages)
        return sum(map(len, batches)) >= count

    wait_until(has_enough, f"{count} messages", timeout=120)
    return batches


def test_batch_limit_counts_keys_and_headers(stack, cleanup):
    stack.produce([b"{}"] * 100, key=b"k" * 25_000, headers=[("padding", b"h" * 25_000)])
    consumer = start_consumer(stack, cleanup, 1, remember_size=16 * 200_000)

    batches = read_messages(consumer, 100)

    assert max(map(len, batches)) == 3


def test_small_labels_are_not_read_far_ahead_of_their_large_events(stack, cleanup):
    labels_topic = stack.create_topic("labels")
    count = 30_000
    producer = Producer(stack.client_config)
    for index in range(count):
        producer.produce(stack.input, b"e" * 700, timestamp=2 * index + 1)
        producer.produce(labels_topic, b"l" * 40, timestamp=2 * index + 2)
    producer.flush()
    consumer = start_consumer(stack, cleanup, 2, labels=labels_topic, remember_size=4 * 2**20)

    messages = [message for batch in read_messages(consumer, 2 * count) for message in batch]

    for topic in (stack.input, labels_topic):
        offsets = [message.offset for message in messages if message.topic == topic]
        assert offsets == list(range(count))
    label_lead = accumulate(1 if message.topic == labels_topic else -1 for message in messages)
    # One fetch brings 20,000 labels. The lead may pass its limit of 3,100 by one batch of 6,600.
    assert max(label_lead) < 10_000
