"""Labels and repairs whose records were evicted, on real Kafka and Redis."""

import json
import time
from collections import Counter

import msgspec
from confluent_kafka import TopicPartition

from stream_nb.records.schema import Repair, RepairTarget
from stream_nb.store.client import ModelStore
from stream_nb.store.lookup import find_records
from tests.learner.streams import make_event, make_example, make_label, make_retraction
from tests.operations.tickets import dump_model_keys
from tests.support import wait_until

SMALL_STORE = ("--remember-size", "128KiB")


def get_class(index):
    return "ab"[index % 2]


def generate_events(prefix, count, padding=0):
    """Return events whose value predicts the class of three in four."""
    values = ("x", "y", "x", "x")
    return [
        make_event(f"{prefix}{index}", values[index % 4] + " word" * (padding // 5))
        for index in range(count)
    ]


def produce_and_wait(stack, worker, messages, **options):
    message_count = worker.get_metric("messages_total") + len(messages)
    stack.produce(messages, **options)
    worker.wait_until_committed(message_count)


def evict_records(stack, worker, ids, *, is_labeled):
    """Send other messages until none of `ids` has a record."""
    store = ModelStore(stack.build_settings())

    def send_filler():
        filler = [{"features": {"b": "filler " * 150}} for _ in range(200)]
        labels = {"label": "filler"} if is_labeled else {}
        produce_and_wait(stack, worker, [message | labels for message in filler])
        return not find_records(store, ids)

    worker.wait_until(send_filler, "eviction")
    store.close()


def wait_for_class_counts(stack, worker, expected):
    def has_expected_counts():
        counts = stack.read_class_counts()
        return {name: count for name, count in counts.items() if name != "filler"} == expected

    worker.wait_until(has_expected_counts, f"the class counts {expected}", timeout=120)


def run_report(stack, *arguments):
    return json.loads(stack.run_command(*arguments, "--json").stdout)


def test_labels_of_evicted_events_are_learned_and_scored_against_what_was_served(stack):
    worker = stack.start_worker(*SMALL_STORE)
    produce_and_wait(stack, worker, [make_example("1", "x", "a"), make_example("2", "y", "b")] * 9)
    events = [*generate_events("e", 199), make_event('quote"\n', "y")]
    produce_and_wait(stack, worker, [*events, make_event("erased", "zebedee")])
    evict_records(stack, worker, [event["id"] for event in events], is_labeled=False)
    assert stack.run_command("forget", "erased", "--yes").returncode == 0
    initial_metrics = worker.scrape_metrics()
    predictions = {item["id"]: item for item in stack.read_predictions()}
    labels = [make_label(event["id"], get_class(index)) for index, event in enumerate(events)]

    stack.produce([make_label("erased", "a"), make_label("orphan", "a"), *labels])

    wait_for_class_counts(stack, worker, {"a": 101, "b": 101})
    worker.wait_until(lambda: worker.get_metric("recovered_labels_total") == 200)
    worker.wait_until(lambda: worker.get_metric("waiting_labels") == 2)
    metrics = worker.scrape_metrics()

    def get_increase(name, **labels):
        return metrics.get_total(name, **labels) - initial_metrics.get_total(name, **labels)

    correct_count = sum(predictions[item["id"]]["prediction"] == item["label"] for item in labels)
    assert 100 < correct_count < 200
    assert get_increase("scores_total", result="right") == correct_count
    assert get_increase("scores_total") == 200
    assert get_increase("messages_total") == 202
    assert get_increase("predictions_total") == get_increase("abstentions_total") == 0
    assert 0 < metrics.get_total("waiting_label_age_seconds") < 600
    assert len(stack.read_predictions()) == len(predictions)
    assert "zebedee" not in repr(dump_model_keys(stack))
    report = run_report(stack, "why", "e1")
    assert report["served"]["confidence"] == predictions["e1"]["confidence"]
    assert "in Kafka found no event" in stack.run_command("why", "orphan").stdout
    assert "2 labels; the oldest" in stack.run_command("status").stdout


def test_an_evicted_example_is_corrected_or_erased_and_never_counted_twice(stack):
    worker = stack.start_worker(*SMALL_STORE)
    ids = ["repeated", "corrected", "retracted", "undone", "forgotten", "edited", "deleted"]
    examples = [make_example(id, f"secret{id} common words", "a") | {"labeller": id} for id in ids]
    # These make the next example a mistake, whose balances `forget` must also remove.
    fillers = [make_example(f"f{index}", "common words", "filler") for index in range(5)]
    fillers.append(make_example("first", "other things", "a"))
    examples.insert(0, examples.pop(ids.index("forgotten")))
    produce_and_wait(stack, worker, [*fillers, *examples, make_example("edited", "other", "a")])
    assert stack.run_command("undo", "--labeller", "undone", "--yes").returncode == 0
    evict_records(stack, worker, ids, is_labeled=True)

    stack.produce(
        [
            make_label("repeated", "a"),
            make_label("corrected", "b"),
            make_retraction("retracted"),
            make_label("undone", "c"),
            make_label("edited", "d"),
        ]
    )

    wait_for_class_counts(stack, worker, {"a": 5, "b": 1, "c": 1})
    assert "secretforgotten" in repr(stack.redis.hgetall(stack.get_key("mistakes:word:a")))
    result = stack.run_command("forget", "forgotten", "never-sent", "--yes")
    assert result.returncode == 0, result.stderr
    assert "secretforgotten" not in repr(dump_model_keys(stack))
    assert stack.run_command("forget", "forgotten", "--yes").returncode == 0
    wait_for_class_counts(stack, worker, {"a": 4, "b": 1, "c": 1})

    # Kafka no longer shows which features "edited" taught, or that "deleted" taught any.
    [deletion] = stack.admin.delete_records(
        [TopicPartition(stack.input, 0, len(fillers + examples))]
    ).values()
    deletion.result()
    result = stack.run_command("forget", "edited", "deleted", "--yes", "--json")
    assert (result.returncode, json.loads(result.stdout)["unerased"]) == (1, ["edited", "deleted"])
    assert "may remain in the counts" in result.stderr
    wait_for_class_counts(stack, worker, {"a": 4, "b": 1, "c": 1})


def test_no_label_of_a_backlog_is_lost_when_waiting_labels_outnumber_the_label_log(make_stack):
    stack = make_stack(partitions=2)
    labels_topic = stack.create_topic("labels", 2)
    now = int(time.time() * 1000)
    late_events = generate_events("late", 3000, padding=100)
    stack.produce(late_events, timestamp=now - 60_000)
    for step in range(4):
        events = generate_events(f"punctual{step}-", 500, padding=700)
        stack.produce(events, timestamp=now - 50_000 + 2 * step)
        labels = [make_label(event["id"], "a") for event in events]
        stack.produce(labels, labels_topic, timestamp=now - 50_000 + 2 * step + 1)
    stack.produce([make_label(event["id"], "b") for event in late_events], labels_topic)

    worker = stack.start_worker(*SMALL_STORE, "--labels", labels_topic)

    wait_for_class_counts(stack, worker, {"a": 2000, "b": 3000})
    worker.wait_until(lambda: worker.get_metric("scores_total") == 5000)
    assert stack.read_topic(stack.dead_letter) == []
    assert Counter(item["id"] for item in stack.read_predictions()).most_common(1)[0][1] == 1


def test_a_repair_for_a_deleted_topic_does_not_block_later_repairs(stack):
    worker = stack.start_worker()
    produce_and_wait(stack, worker, [make_example(f"old{index}", "x", "a") for index in range(50)])
    assert stack.run_command("forget", "old0", "--yes").returncode == 0
    # Format 1 wrote repairs without topic ids.
    old_repair = Repair(True, [RepairTarget("old1")], {f"{stack.input}:0": 50})
    stack.produce([msgspec.json.encode(old_repair)], stack.build_settings().repairs_topic)
    assert worker.stop() == 0
    stack.admin.delete_topics([stack.input])[stack.input].result()
    wait_until(lambda: stack.input not in stack.admin.list_topics(timeout=30).topics)
    stack.create_topic("events")
    stack.delete_keys()
    stack.produce([make_example("new0", "x", "a"), make_example("new1", "y", "b")])
    worker = stack.start_worker("--rebuild")
    wait_for_class_counts(stack, worker, {"a": 1, "b": 1})

    assert stack.run_command("forget", "new0", "--yes").returncode == 0
    assert stack.read_class_counts() == {"b": 1}
