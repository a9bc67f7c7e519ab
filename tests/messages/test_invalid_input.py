"""Invalid input through a real worker, on real Kafka and Redis."""

import json
import sys
from pathlib import Path

import pytest

from tests.messages.avro import DECODED_TICKET, serialize_ticket

VALID_EVENT = {"id": "good", "features": {"text": "hello"}}
MIB = 2**20
MAX_HEAP_GROWTH = 400 * MIB


def get_headers(message):
    return dict(message.headers())


def limit_heap(worker):
    """Limit the heap of `worker` to its current size plus MAX_HEAP_GROWTH."""
    import resource

    status_lines = Path(f"/proc/{worker.process.pid}/status").read_text().splitlines()
    heap_kib = next(int(line.split()[1]) for line in status_lines if line.startswith("VmData"))
    limit = heap_kib * 1024 + MAX_HEAP_GROWTH
    resource.prlimit(worker.process.pid, resource.RLIMIT_DATA, (limit, limit))


def serialize_example(features, **overrides):
    return json.dumps({"features": features, "label": "yes"} | overrides).encode()


def make_text(word_count):
    return " ".join(f"w{index}" for index in range(word_count))


@pytest.mark.skipif(sys.platform != "linux", reason="the heap limit requires Linux's prlimit")
def test_messages_over_each_limit_are_rejected_in_bounded_memory_and_do_not_block(stack):
    topic = stack.create_topic("large", config={"max.message.bytes": str(32 * MIB)})
    worker = stack.start_worker("--input", topic, "--max-classes", "2")
    limit_heap(worker)
    nested_template = b'{"label": "yes", "features": {"a": %b}}'
    oversized_value = serialize_example({"text": "x" * 20 * MIB})
    # Each flattened field has a name of 200 KB.
    long_named_features = {"k" * 200_000: {str(index): "x" for index in range(50_001)}}
    cases = [
        (oversized_value, "too-large"),
        (nested_template % (b"[" * 40 + b"1" + b"]" * 40), "too-deep"),
        (nested_template % (b"[" * 400_000 + b"]" * 400_000), "too-deep"),
        (serialize_example({"text": make_text(100_000)}), "too-many-tokens"),
        (serialize_example({str(index): index for index in range(50_000)}), "too-many-tokens"),
        (serialize_example(long_named_features), "too-many-tokens"),
        (serialize_example({"a": 1}, id="x" * 257), "id-too-long"),
        (serialize_example({"a": 1}, label="x" * 257), "label-too-long"),
        (serialize_example({"a": 1}, label="third"), "too-many-classes"),
    ]
    invalid_values, expected_reasons = zip(*cases, strict=True)
    examples = [
        serialize_example({"text": "hello"}),
        serialize_example({"text": "bye"}, label="no"),
    ]
    values = [*examples, *invalid_values, VALID_EVENT]
    stack.produce(values, topic=topic, key=b"k", headers=[("trace", b"t1")])
    worker.wait_until_committed(len(values))

    assert [prediction["id"] for prediction in stack.read_predictions(1)] == ["good"]
    dead_letters = stack.read_topic(stack.dead_letter)
    reasons = [get_headers(message)["stream-nb.reason"].decode() for message in dead_letters]
    assert reasons == list(expected_reasons)
    expected_values = [oversized_value[:65536], *invalid_values[1:]]
    assert [message.value() for message in dead_letters] == expected_values
    truncated = [
        message for message in dead_letters if "stream-nb.truncated" in get_headers(message)
    ]
    assert truncated == dead_letters[:1]
    assert {(message.key(), get_headers(message)["trace"]) for message in dead_letters} == {
        (b"k", b"t1")
    }
    assert stack.read_class_counts() == {"yes": 1, "no": 1}
    assert worker.get_metric("recoveries_total") == 0


def test_unusual_and_invalid_messages_each_get_one_outcome_with_few_log_lines(stack):
    labels = [1, "1", True, 0, False, None]
    template = b'{"features": {"text": "hello", "odd": %b}, "label": "half"}'
    invalid_values = [template % rb'"\ud800"', b"{oops", template % b"1e999"]
    values = [
        *(
            serialize_example({"text": "hello"}, label=label, id=f"e{index}")
            for index, label in enumerate(labels)
        ),
        *invalid_values,
        VALID_EVENT,
        serialize_example({"text": make_text(20_000)}, label="long"),
        *[b"{oops"] * 5000,
        None,
    ]
    stack.produce(values)
    worker = stack.start_worker()
    worker.wait_until_committed(len(values))

    assert stack.read_class_counts() == {"1": 2, "true": 1, "0": 1, "false": 1, "long": 1}
    assert [prediction["id"] for prediction in stack.read_predictions(2)] == ["e5", "good"]
    dead_letters = stack.read_topic(stack.dead_letter)
    assert [message.value() for message in dead_letters] == invalid_values + [b"{oops"] * 5000
    assert get_headers(dead_letters[2]) | {"stream-nb.detail": b""} == {
        "stream-nb.reason": b"bad-number",
        "stream-nb.detail": b"",
        "stream-nb.model": stack.model.encode(),
        "stream-nb.topic": stack.input.encode(),
        "stream-nb.partition": b"0",
        "stream-nb.offset": b"8",
        "stream-nb.timestamp": b"%d" % stack.read_topic(stack.input)[8].timestamp()[1],
    }
    expected_counts = {"learned": 6, "predicted": 2, "dead_lettered": 5003, "skipped": 1}
    assert {
        outcome: worker.get_metric("messages_total", outcome=outcome) for outcome in expected_counts
    } == expected_counts
    # The lag must reach 0 although the partition's last message is a tombstone.
    metric_labels = f'model="{stack.model}",partition="0",topic="{stack.input}"'
    zero_lag_sample = f"stream_nb_consumer_lag{{{metric_labels}}} 0.0"
    worker.wait_until(lambda: zero_lag_sample in worker.http_get("/metrics")[1], "a lag of 0")
    assert "Nearly all messages" in worker.read_log()
    assert len(worker.read_log().splitlines()) < 15


def test_a_worker_retries_during_a_registry_outage_and_produces_no_dead_letters(stack, registry):
    value, _ = serialize_ticket(registry)
    registry.set_failure_status(503)
    initial_lookup_count = registry.lookup_count
    stack.produce([value])
    options = "--format", "avro", "--schema-registry", registry.url, "--features-at", "."
    worker = stack.start_worker(*options, wait=False)
    worker.wait_until(
        lambda: registry.lookup_count > initial_lookup_count + 1, "a retry", timeout=240
    )
    registry.set_failure_status(None)
    worker.wait_until_committed(1)
    assert stack.read_class_counts() == {DECODED_TICKET["label"]: 1}
    assert stack.read_topic(stack.dead_letter) == []
