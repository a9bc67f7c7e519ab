"""Writes and reads topics with plain Kafka clients, independently of the product's code."""

import json
import time

from confluent_kafka import (
    OFFSET_BEGINNING,
    Consumer,
    KafkaError,
    KafkaException,
    Producer,
    TopicPartition,
)

ISOLATION_LEVELS = ("read_committed", "read_uncommitted")


def produce_values(client_config, topic, values, **options):
    """Deliver `values` in order. Bytes and None are sent unchanged, anything else as JSON."""
    delivery_errors = []
    producer = Producer(
        client_config
        | {
            "enable.idempotence": True,
            "linger.ms": 50,
            "message.max.bytes": 2**25,
            "delivery.report.only.error": True,
            "on_delivery": lambda error, _: delivery_errors.append(error),
        }
    )
    # Without this request, the first message waits half a second for the producer id.
    producer.list_topics(topic, timeout=30)
    for message_count, value in enumerate(values, 1):
        is_serialized = value is None or isinstance(value, bytes)
        producer.produce(topic, value if is_serialized else json.dumps(value).encode(), **options)
        if message_count % 50_000 == 0:
            producer.flush()
    undelivered_count = producer.flush(60)
    assert not undelivered_count, f"{undelivered_count} messages were not delivered to {topic}"
    assert not delivery_errors, delivery_errors[0]


def create_consumer(client_config, topic, start_offset=OFFSET_BEGINNING):
    """Return a `read_committed` consumer at `start_offset` in each partition. It joins no group."""
    consumer = Consumer(
        client_config
        | {
            "group.id": "reader",
            "isolation.level": "read_committed",
            "enable.auto.commit": False,
            "enable.partition.eof": True,
            "fetch.wait.max.ms": 10,
            "fetch.queue.backoff.ms": 10,
        }
    )
    partitions = consumer.list_topics(topic, timeout=30).topics[topic].partitions
    consumer.assign([TopicPartition(topic, partition, start_offset) for partition in partitions])
    return consumer


def scan_topic(client_config, topic, min_count=0, timeout=60, start_offset=OFFSET_BEGINNING):
    """Yield the committed messages of `topic` up to its end, waiting for at least `min_count`."""
    consumer = create_consumer(client_config, topic, start_offset)
    unfinished_partitions = {assigned.partition for assigned in consumer.assignment()}
    deadline = time.monotonic() + timeout
    message_count = 0
    try:
        while unfinished_partitions or message_count < min_count:
            if time.monotonic() > deadline:
                raise TimeoutError(
                    f"Read {message_count} of {min_count} messages from {topic} in {timeout} s"
                )
            for message in consumer.consume(10_000, 0.02):
                error = message.error()
                if error is None:
                    unfinished_partitions.add(message.partition())
                    message_count += 1
                    yield message
                elif error.code() == KafkaError._PARTITION_EOF:
                    unfinished_partitions.discard(message.partition())
                else:
                    raise KafkaException(error)
    finally:
        consumer.close()


def get_end_offset(client_config, topic, isolation_level):
    """Return the end offset of partition 0. For `read_committed` it is the last stable offset."""
    consumer = Consumer(client_config | {"group.id": "reader", "isolation.level": isolation_level})
    try:
        return consumer.get_watermark_offsets(TopicPartition(topic, 0), timeout=30)[1]
    finally:
        consumer.close()
