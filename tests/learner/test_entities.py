"""Under `--id-scope entity`, an id has one label, which trains on its newest served features."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stream_nb.learner.learner import Learner
from stream_nb.settings import Settings
from tests.learner.streams import any_message, make_event, make_example, make_label, make_retraction
from tests.learner.training import TrainingRun


def count_expected_examples(messages):
    """Return the (value, label) pairs that remain learned after `messages` of one partition."""
    newest_values = {}
    served_ids = set()
    waiting_labels = {}
    learned = {}
    for message in messages:
        id = message["id"]
        is_event = message.keys() == {"id", "features"}
        if "features" in message and (is_event or id not in served_ids):
            newest_values[id] = message["features"]["a"]
        if is_event:
            served_ids.add(id)
        else:
            waiting_labels[id] = message.get("label")
        if id in newest_values and id in waiting_labels:
            learned[id] = (newest_values[id], waiting_labels.pop(id))
    return Counter(example for example in learned.values() if example[1])


@given(st.lists(any_message, min_size=1, max_size=40), st.integers(1, 40))
def test_any_stream_trains_each_entity_once_at_any_batch_size(messages, batch_size):
    unbatched_run = TrainingRun(messages, 1)
    batched_run = TrainingRun(messages, batch_size)

    assert unbatched_run.example_counts == count_expected_examples(messages)
    assert batched_run.count_entries == unbatched_run.count_entries
    assert batched_run.outcomes == unbatched_run.outcomes
    assert batched_run.confidences == unbatched_run.confidences
    assert batched_run.confusion_counts == unbatched_run.confusion_counts


@given(st.lists(any_message, max_size=30), st.sampled_from(["entity", "event"]), st.integers(1, 2))
def test_class_limit_has_the_same_result_at_any_batch_size(messages, id_scope, max_classes):
    unbatched_run = TrainingRun(messages, 1, id_scope=id_scope, max_classes=max_classes)
    batched_run = TrainingRun(messages, id_scope=id_scope, max_classes=max_classes)

    assert len(batched_run.class_counts) <= max_classes
    assert batched_run.outcomes == unbatched_run.outcomes
    assert batched_run.count_entries == unbatched_run.count_entries


def test_each_served_prediction_is_scored_once():
    solved = make_example("1", "solved", "yes")
    messages = [make_event("1", "x"), solved, solved, make_event("1", "y"), solved, solved]

    run = TrainingRun(messages)

    assert run.example_counts == {("y", "yes"): 1}
    assert run.counters["labeled", "label"] == run.counters["served",] == 2
    assert sum(run.confusion_counts.values()) == 2


def test_stale_example_does_not_replace_newer_features():
    newer = make_example("1", "y", "yes") | {"origin": (0, 9)}
    older = make_example("1", "x", "no") | {"origin": (1, 5)}

    assert TrainingRun([newer, older]).example_counts == {("y", "yes"): 1}


def test_stale_label_does_not_apply_to_a_newer_event():
    label = make_example("1", "x", "yes") | {"origin": (0, 9)}
    stale_label = make_label("1", "no") | {"origin": (1, 5)}

    run = TrainingRun([label, make_event("1", "y"), stale_label])

    assert run.example_counts == {("x", "yes"): 1}


@pytest.mark.parametrize("batch_size", [1, 1000])
@pytest.mark.parametrize(
    ("message", "expected_counts"),
    [
        (make_retraction("1"), {}),
        (make_label("1", "maybe"), {("z", "maybe"): 1}),
        (make_label("1", "yes"), {("z", "yes"): 1}),
        (make_example("1", "w", "no"), {("w", "no"): 1}),
    ],
)
def test_label_replaces_every_version_that_event_scope_stored(batch_size, message, expected_counts):
    versions = [make_example("1", value, "yes") for value in "xyz"]
    other_versions = [make_example("2", value, "other") for value in "xy"]
    run = TrainingRun(versions + other_versions, batch_size, id_scope="event")
    offline = run.learner
    offline.learner = Learner(Settings(), offline.model, offline.learner.records)

    run.learn_messages([message, message])

    assert run.example_counts == expected_counts | {("x", "other"): 1, ("y", "other"): 1}
    assert [record.id for record in run.read_records()].count("1") == 1
