"""The configuration, Kafka tuning and poll loop that the Python peers share.

The peers do less than stream-nb. They are given the class names and the kind of stream, publish
only the most probable class, keep their model in memory, and ignore delivery reports.
"""

import gc
import sys
from itertools import repeat

import msgspec
from confluent_kafka import Consumer, Producer

BATCH_SIZE = 5000


class PeerConfig(msgspec.Struct):
    bootstrap_servers: str
    group_id: str
    input_topic: str
    output_topic: str
    class_names: list[str]
    #: True if the only feature is "text"; False for tabular features.
    is_text: bool


class InputRow(msgspec.Struct, gc=False):
    id: str
    features: dict[str, str | int | float | bool | None] | None = None
    label: str | None = None


class Prediction(msgspec.Struct, gc=False):
    id: str
    prediction: str | None
    confidence: float | None


decode_row = msgspec.json.Decoder(InputRow).decode
encode_prediction = msgspec.json.Encoder().encode


def parse_config():
    return msgspec.json.decode(sys.argv[1], type=PeerConfig)


def tokenize_text(features):
    return features["text"].lower().split()


def tokenize_fields(features):
    return [f"{name}={value}" for name, value in features.items()]


def create_clients(config, producer_overrides=None):
    """Return a subscribed consumer and a producer. Call this last: it freezes the GC."""
    client_config = {
        "bootstrap.servers": config.bootstrap_servers,
        "socket.nagle.disable": True,
        "log_level": 3,
    }
    consumer_config = {
        "group.id": config.group_id,
        "auto.offset.reset": "earliest",
        "enable.auto.commit": False,
        "fetch.queue.backoff.ms": 10,
        "fetch.wait.max.ms": 100,
    }
    producer_config = {
        "linger.ms": 20,
        "queue.buffering.max.messages": 1_000_000,
        "delivery.report.only.error": True,
        "retry.backoff.ms": 1,
    }
    consumer = Consumer(client_config | consumer_config)
    consumer.subscribe([config.input_topic])
    producer = Producer(client_config | producer_config | (producer_overrides or {}))
    gc.freeze()
    gc.set_threshold(1_000_000)
    return consumer, producer


def publish_predictions(producer, topic, messages, predictions):
    """Produce each prediction that is not None under the key of its message."""
    produce = producer.produce
    for message, prediction in zip(messages, predictions, strict=True):
        if prediction is not None:
            produce(topic, encode_prediction(prediction), message.key())


def commit_offsets(consumer):
    # Without explicit offsets, an asynchronous commit could also cover the next batch.
    positions = consumer.position(consumer.assignment())
    offsets = [position for position in positions if position.offset >= 0]
    consumer.commit(offsets=offsets, asynchronous=True)


def run_poll_loop(config, process_batch):
    """Run forever. `process_batch` maps a list of InputRow to a Prediction or None for each."""
    consumer, producer = create_clients(config)
    while True:
        if messages := consumer.consume(BATCH_SIZE, 0.02):
            # No local holds the rows, so they are freed before the next batch is decoded.
            publish_predictions(
                producer,
                config.output_topic,
                messages,
                process_batch([decode_row(message.value()) for message in messages]),
            )
            commit_offsets(consumer)


def run_mini_batch_loop(config, learn_examples, predict_events):
    """Learn all of a batch's examples, then predict all of its events: fast, but out of order.

    `predict_events` maps a list of InputRow to their predicted classes and their confidences.
    """
    is_trained = False

    def process_batch(rows):
        nonlocal is_trained
        if examples := [row for row in rows if row.label]:
            learn_examples(examples)
            is_trained = True
        events = [row for row in rows if not row.label]
        columns = predict_events(events) if events and is_trained else (repeat(None), repeat(None))
        predictions = map(Prediction, [event.id for event in events], *columns, strict=False)
        return [None if row.label else next(predictions) for row in rows]

    run_poll_loop(config, process_batch)
