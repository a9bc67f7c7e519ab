"""Compiles the kernels of the Kafka clients, with clients that connect to no broker."""

from contextlib import closing

from confluent_kafka import Consumer

from stream_nb.kafka.batch import OutputBatch
from stream_nb.kafka.batch_producer import BatchProducer
from stream_nb.kafka.message_queue import MessageQueue
from stream_nb.kafka.ordering import TimestampMerger
from stream_nb.messages.batch import HeadersColumn
from stream_nb.messages.headers import find_header, prepare_output_headers


def warm_up_kafka() -> None:
    with (
        closing(Consumer({"group.id": "warm", "log_level": 0})) as consumer,
        closing(MessageQueue(consumer)) as queue,
    ):
        TimestampMerger((), 0).merge_batch(queue.read(2, 1, timeout=0).messages, ())
    BatchProducer({"log_level": 0}).enqueue_batch(OutputBatch.from_items("warm", []))
    find_header(prepare_output_headers(HeadersColumn.from_items([[("name", None)]])), "name")
