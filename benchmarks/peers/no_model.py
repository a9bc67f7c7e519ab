"""Consume, decode, encode and produce without a model: the cost of a plain Python loop."""

import sys
import time

from benchmarks.peers.consumer import (
    BATCH_SIZE,
    Prediction,
    commit_offsets,
    create_clients,
    decode_row,
    parse_config,
    publish_predictions,
)

MAX_COMMIT_INTERVAL = 0.2


def process_until_commit(config, consumer, producer, messages):
    """Process `messages`, then further batches until the input is empty or a commit is due."""
    deadline = time.monotonic() + MAX_COMMIT_INTERVAL
    messages += consumer.consume(BATCH_SIZE, 0)
    while True:
        rows = [decode_row(message.value()) for message in messages]
        predictions = [
            None if row.label else Prediction(row.id, config.class_names[0], 1.0) for row in rows
        ]
        publish_predictions(producer, config.output_topic, messages, predictions)
        if len(messages) < BATCH_SIZE or time.monotonic() > deadline:
            return
        messages = consumer.consume(BATCH_SIZE, 0)


def run_exactly_once(config):
    producer_overrides = {"transactional.id": config.group_id, "linger.ms": 1}
    consumer, producer = create_clients(config, producer_overrides)
    producer.init_transactions()
    while True:
        if messages := consumer.consume(1, 0.1):
            producer.begin_transaction()
            process_until_commit(config, consumer, producer, messages)
            offsets = consumer.position(consumer.assignment())
            producer.send_offsets_to_transaction(offsets, consumer.consumer_group_metadata())
            producer.commit_transaction()


def run_at_least_once(config):
    # flush() waits for delivery reports, so this mode needs all of them.
    consumer, producer = create_clients(config, {"delivery.report.only.error": False})
    while True:
        if messages := consumer.consume(1, 0.1):
            process_until_commit(config, consumer, producer, messages)
            producer.flush()
            commit_offsets(consumer)


if __name__ == "__main__":
    run_loop = run_at_least_once if "--at-least-once" in sys.argv else run_exactly_once
    run_loop(parse_config())
