"""A worker accepts only the answers that its own model's `serve` can have given."""

import json

from confluent_kafka import TopicPartition

from stream_nb.learner.batch import ServedPrediction
from stream_nb.messages.batch import MessageBatch
from stream_nb.messages.decoder import Decoder
from stream_nb.messages.served_header import ServedHeaderReader
from stream_nb.settings import Settings
from tests.worker.test_late_labels import SMALL_STORE, evict_records, produce_and_wait

ANSWER = {
    "id": "t1",
    "prediction": "a",
    "confidence": 0.75,
    "probabilities": {"a": 0.75, "b": 0.25},
    "model": "default",
    "learned": 9,
}


def test_a_foreign_or_malformed_answer_is_ignored():
    settings = Settings(max_classes=2)
    invalid_answers = [
        ANSWER | {"model": "other"},
        ANSWER | {"id": "t2"},
        ANSWER | {"learned": 2**63},
        ANSWER | {"confidence": 7},
        ANSWER | {"prediction": "a" * 300},
        ANSWER | {"prediction": None, "probabilities": {}},
        ANSWER | {"probabilities": dict.fromkeys("cdefg", 0.2)},
        "text",
    ]
    headers = [[("stream-nb.served", json.dumps(item).encode())] for item in invalid_answers]
    headers += [[("stream-nb.served", json.dumps(ANSWER).encode())], [("stream-nb.served", None)]]
    values = [b'{"id": "t1", "features": {}}'] * len(headers)
    messages = MessageBatch.from_values(values, headers=headers)

    decoded = Decoder(settings).decode(messages)

    assert ServedHeaderReader(settings).read_predictions(messages.headers, decoded) == {
        len(invalid_answers): ServedPrediction([("a", 0.75), ("b", 0.25)], example_count=9)
    }


def test_a_lookup_finds_the_answer_of_an_evicted_event_in_its_header(stack):
    worker = stack.start_worker(*SMALL_STORE)
    header = ("stream-nb.served", json.dumps(ANSWER | {"model": stack.model}).encode())
    produce_and_wait(stack, worker, [{"id": "t1", "features": {"x": 1}}], headers=[header])
    evict_records(stack, worker, ["t1"], is_labeled=False)
    [deletion] = stack.admin.delete_records([TopicPartition(stack.output, 0, 1)]).values()
    deletion.result()

    stack.produce([{"id": "t1", "label": "b"}])

    worker.wait_until(lambda: stack.read_class_counts() == {"b": 1}, "the lookup")
    assert stack.redis.hget(stack.get_key("tally"), '["scored","b","a"]') == "1"
