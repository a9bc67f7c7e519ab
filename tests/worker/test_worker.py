"""`stream-nb run` as a process, on real Kafka and Redis."""

import json
import time

from confluent_kafka import Producer

from stream_nb.demo.streams import TENNIS_EVENT, TENNIS_EXAMPLES
from tests.learner.streams import make_event, make_example, make_label

EXPECTED_OUTCOME_COUNTS = {
    "predicted": 1,
    "learned": 5,
    "duplicate": 1,
    "corrected": 1,
    "retracted": 1,
    "waiting": 1,
    "skipped": 1,
    "dead_lettered": 1,
}

#: Runs the command line, and prints each kernel that is compiled after the warm-up.
REPORT_LATE_COMPILATION = """
from numba.core.dispatcher import Dispatcher
from stream_nb.cli import main
from stream_nb.worker import worker

def report_compilation(dispatcher, signature, compile=Dispatcher.compile):
    print("late:", dispatcher, flush=True)
    return compile(dispatcher, signature)

def warm_up(settings, warm_up=worker.warm_up):
    warm_up(settings)
    print("warm", flush=True)
    Dispatcher.compile = report_compilation

worker.warm_up = warm_up
main()
"""


def decode_headers(message):
    return {name: value.decode() for name, value in message.headers()}


def test_every_kind_of_message_has_one_outcome(stack):
    worker = stack.start_worker()
    samples = worker.scrape_metrics().samples
    outcomes = {sample.labels["outcome"] for sample in samples if "outcome" in sample.labels}
    assert outcomes == EXPECTED_OUTCOME_COUNTS.keys()
    assert "stream_nb_accuracy_ratio" not in {sample.name for sample in samples}
    assert [worker.http_get(path)[0] for path in ("/livez", "/readyz", "/")] == [200, 200, 404]

    long_text = " ".join(f"w{index}" for index in range(20_000))
    messages = [
        make_example("a", "x", "yes"),
        make_example("b", "y", "no"),
        make_example("c", "z", "no"),
        make_example("a", "x", "yes"),
        make_label("c", "yes"),
        {"id": "c", "retract": True},
        make_label("d", "no"),
        b"{oops",
        make_event("e", "x"),
        make_label("e", "yes"),
        {"id": "w", "features": {"t": long_text}, "label": "no"},
        None,
    ]
    stack.produce(messages, key=b"k", headers=[("trace", b"7")])
    worker.wait_until_committed(12)

    metrics = worker.scrape_metrics()
    for outcome, expected_count in EXPECTED_OUTCOME_COUNTS.items():
        assert metrics.get_total("messages_total", outcome=outcome) == expected_count, outcome
    assert metrics.get_total("scored_total") == metrics.get_total("scored_as_total") + 1 == 5
    assert metrics.get_total("latency_seconds_count") == 12
    assert stack.read_class_counts() == {"yes": 2, "no": 2}
    [prediction] = stack.read_topic(stack.output)
    assert (prediction.key(), prediction.headers()) == (b"k", [("trace", b"7")])
    assert json.loads(prediction.value()).items() >= {"prediction": "yes", "learned": 2}.items()
    [dead_letter] = stack.read_topic(stack.dead_letter)
    assert (dead_letter.key(), dead_letter.value()) == (b"k", b"{oops")
    expected_headers = {"trace": "7", "stream-nb.reason": "not-json", "stream-nb.offset": "7"}
    assert decode_headers(dead_letter).items() >= expected_headers.items()


def test_restart_resumes_exactly(make_stack):
    examples = [
        make_example(f"l{index}", f"v{index % 5}", f"c{index % 5 * index // 70 % 3}")
        for index in range(300)
    ]
    before_restart = [make_event("early", "v1"), *examples]
    events = [make_event(f"e{index}", f"v{index}") for index in range(5)]
    after_restart = [examples[0], make_label("early", "c0"), *events]
    uninterrupted = make_stack()
    uninterrupted.start_worker(wait=False)
    uninterrupted.produce(before_restart + after_restart)
    restarted = make_stack()
    worker = restarted.start_worker()
    restarted.produce(before_restart)
    worker.wait_until_committed(301)

    assert worker.stop(timeout=10) == 0
    restarted.produce(after_restart)
    worker = restarted.start_worker()
    worker.wait_until_committed(7)

    assert worker.get_metric("messages_total") == 7
    expected = [prediction["probabilities"] for prediction in uninterrupted.read_predictions(6)]
    assert [prediction["probabilities"] for prediction in restarted.read_predictions(6)] == expected
    assert restarted.read_class_counts() == uninterrupted.read_class_counts()


def test_workers_share_a_model_and_two_models_share_nothing(make_stack):
    stack = make_stack(partitions=2)
    challenger_stack = make_stack()
    labels_topic = stack.create_topic("labels", 2)
    challenger = challenger_stack.start_worker("--input", stack.input, wait=False)
    workers = [stack.start_worker("--labels", labels_topic, wait=False) for _ in range(2)]

    def count_partitions(worker):
        samples = worker.scrape_metrics().samples
        return sum(sample.name == "stream_nb_consumer_lag" for sample in samples)

    workers[0].wait_until(lambda: list(map(count_partitions, workers)) == [2, 2], timeout=240)
    stack.produce([make_example("a", "x", "yes"), make_event("b", "y")], partition=0)
    stack.produce([make_label("b", "no")], labels_topic, partition=1)
    workers[0].wait_until(lambda: stack.read_class_counts() == {"yes": 1, "no": 1})
    for partition in (0, 1):
        stack.produce([make_event(f"e{partition}", "y")], partition=partition)

    predictions = {output["id"]: output["prediction"] for output in stack.read_predictions(3)}
    assert (predictions["e0"], predictions["e1"]) == ("no", "no")
    challenger.wait_until_ready().wait_until_committed(4)
    assert challenger_stack.read_class_counts() == {"yes": 1}
    assert challenger.get_metric("messages_total", model=challenger_stack.model) == 4


def test_start_latest_skips_history_only_for_a_new_model(stack):
    stack.produce([make_example("old", "x", "old")])
    stack.start_worker("--start", "latest").stop()
    stack.produce([make_example("new", "x", "new")])
    stack.start_worker("--start", "latest").wait_until_committed(1)

    assert stack.read_class_counts() == {"new": 1}

    result = stack.run_command("run", "--field", "a:text", "--listen", "127.0.0.1:0")
    assert result.returncode == 2
    assert "--field" in result.stderr


def test_lag_reaches_zero_past_markers_and_aborted_messages_are_not_learned(stack):
    worker = stack.start_worker()
    producer = Producer(stack.client_config | {"transactional.id": stack.model})
    producer.init_transactions()
    endings = {"yes": producer.commit_transaction, "no": producer.abort_transaction}
    for label, end_transaction in endings.items():
        producer.begin_transaction()
        producer.produce(stack.input, json.dumps(make_example(label, "x", label)))
        producer.produce(stack.input, None)
        producer.flush()
        end_transaction()

    def is_caught_up():
        offset = stack.redis.hget(stack.get_key("offsets"), f"{stack.input}:0") or ""
        return offset.startswith("6 ") and worker.get_metric("consumer_lag") == 0

    worker.wait_until(is_caught_up)
    assert stack.read_class_counts() == {"yes": 1}


def test_label_without_an_event_is_dead_lettered_unchanged(stack):
    worker = stack.start_worker("--remember", "1s")
    value = json.dumps(make_label("nobody", "yes")).encode()
    stack.produce([value] * 25, key=b"k", timestamp=int(time.time() * 1000))
    stack.produce([make_label(f"other{index}", "yes") for index in range(300)])

    dead_letters = stack.read_topic(stack.dead_letter, min_count=301)[:301]
    [dead_letter] = [message for message in dead_letters if message.key() == b"k"]
    assert dead_letter.value() == value
    assert decode_headers(dead_letter)["stream-nb.reason"] == "unmatched-label"
    worker.wait_until(lambda: worker.get_metric("forgotten_total", kind="id") == 301)
    assert not stack.redis.keys(stack.get_key("ids:*"))
    assert "waiting for an event" in worker.read_log()


def test_outputs_that_kafka_rejects_as_too_large_are_shrunk(stack):
    config = {"max.message.bytes": "100000"}
    output_topic = stack.create_topic("small-output", config=config)
    dead_letter_topic = stack.create_topic("small-dead-letters", config=config)
    large_event = {"id": "large", "features": {"a": "x"}, "padding": "p" * 200_000}
    small_events = [make_event(f"e{index}", "x") | {"padding": "p" * 5000} for index in range(100)]
    stack.produce([large_event, b"{" + b"x" * 200_000, b"{", *small_events])
    stack.start_worker("--with-event", "--output", output_topic, "--dead-letter", dead_letter_topic)

    messages = stack.read_topic(output_topic, min_count=101)
    assert ["event" in json.loads(message.value()) for message in messages] == [False] + [
        True
    ] * 100
    truncated, intact = stack.read_topic(dead_letter_topic)
    assert len(truncated.value()) == 64 * 1024
    assert "stream-nb.truncated" in decode_headers(truncated)
    assert intact.value() == b"{"
    assert "stream-nb.truncated" not in decode_headers(intact)


def test_play_tennis_is_published_with_the_textbook_probabilities(stack):
    overcast = {"id": "overcast", "features": TENNIS_EVENT["features"] | {"outlook": "Overcast"}}
    stack.produce([*TENNIS_EXAMPLES, TENNIS_EVENT, overcast])

    stack.start_worker("--scorer", "textbook", "--alpha", "0").wait_until_committed(16)

    published = [
        (output["prediction"], output["confidence"]) for output in stack.read_predictions(2)
    ]
    assert published == [("no", 0.7954), ("yes", 1)]
    assert stack.read_class_counts() == {"yes": 9, "no": 5}
    assert stack.redis.hget(stack.get_key("counts:value:outlook"), "sunny\tno") == "3"


def test_no_kernel_is_compiled_while_partitions_wait(stack):
    worker = stack.start_worker(program=("-c", REPORT_LATE_COMPILATION))
    examples = [make_example("a", "x", "yes"), make_example("b", "é", "no")]
    stack.produce([*examples, make_event("c", 1), b"{oops"])
    worker.wait_until_committed(4)
    labels = [make_label("c", "yes"), make_label("a", "no"), make_label("d", "no")]
    stack.produce([*labels, make_event("b", "z")])
    worker.wait_until_committed(8)

    assert stack.run_command("forget", "a", "--yes").returncode == 0
    assert "warm\n" in worker.read_log()
    assert "late:" not in worker.read_log()
