"""The effect of each sequence of events, labels and retractions on the model."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stream_nb.learner import learner as learner_module
from stream_nb.learner.batch import Outcome, RowKind
from stream_nb.learner.offline import OfflineLearner
from stream_nb.settings import Settings
from tests.learner.streams import (
    any_message,
    count_expected_examples,
    decode_messages,
    make_event,
    make_example,
    make_label,
    make_retraction,
)
from tests.learner.training import TrainingRun


@pytest.fixture(params=[1, 1000], ids=["one message per batch", "one batch"])
def learn_messages(request):
    return lambda messages, **settings: TrainingRun(messages, request.param, **settings)


def test_correction_is_applied_once(learn_messages):
    run = learn_messages([make_example("e1", "x", "yes")] * 2 + [make_example("e1", "x", "no")] * 3)

    assert run.class_counts == {"no": 1}
    assert run.outcomes == ["learned", "duplicate", "corrected", "duplicate", "duplicate"]


def test_confident_mistake_can_be_corrected(learn_messages):
    examples = [make_example(str(index), "hello", "yes") for index in range(100)]

    run = learn_messages([*examples, make_label("7", "no")])

    assert run.class_counts == {"yes": 99, "no": 1}


def test_second_retraction_changes_nothing(learn_messages):
    retractions = [make_retraction("e1")] * 2

    run = learn_messages([make_example("e1", "x", "yes"), *retractions, make_event("e2", "x")])

    assert run.class_counts == {}
    assert run.count_entries == {}
    assert run.outcomes == ["learned", "retracted", "duplicate", "predicted"]
    assert run.counters["abstained", "untrained"] == 1


def test_late_label_scores_the_prediction_that_was_served(learn_messages):
    messages = [
        make_example("a", "x", "no"),
        make_example("b", "y", "yes"),
        make_example("c", "x", "no"),
        make_event("e1", "x"),
        *(make_example(f"n{index}", "x", "yes") for index in range(50)),
        make_event("e2", "x"),
    ]

    unlabeled_run = learn_messages(messages)
    run = learn_messages([*messages, make_label("e1", "yes")])

    assert run.counters["predicted", "no"] == 1
    assert run.counters["predicted", "yes"] == 1
    added_confusions = Counter(run.confusion_counts) - Counter(unlabeled_run.confusion_counts)
    assert added_confusions == {("yes", "no"): 1}


def test_label_waits_for_its_event(learn_messages):
    run = learn_messages([make_label("e1", "yes"), make_label("e1", "yes"), make_event("e1", "x")])

    assert run.outcomes == ["waiting", "duplicate", "predicted"]
    assert run.example_counts == {("x", "yes"): 1}
    assert sum(run.confusion_counts.values()) == 1


def test_same_id_with_other_features_is_a_new_event_under_event_scope(learn_messages):
    first = make_example("e1", "x", "yes")
    second = make_example("e1", "y", "yes")

    run = learn_messages([first, second, make_label("e1", "no"), first], id_scope="event")

    assert run.example_counts == {("x", "yes"): 1, ("y", "no"): 1}
    assert run.outcomes[-1] == "duplicate"


@pytest.mark.parametrize(
    ("later_message", "expected_counts"),
    [(make_label("e1", "no"), {"no": 1}), (make_retraction("e1"), {})],
)
@pytest.mark.parametrize("order", [(0, 1, 2), (0, 2, 1), (1, 2, 0), (2, 1, 0), (2, 0, 1)])
def test_later_timestamp_wins_between_partitions(
    learn_messages, later_message, expected_counts, order
):
    messages = [
        make_event("e1", "x"),
        make_label("e1", "yes") | {"origin": (1, 5)},
        later_message | {"origin": (2, 6)},
    ]

    assert learn_messages([messages[index] for index in order]).class_counts == expected_counts


def test_file_rows_are_learned_once_although_their_partition_name_is_empty():
    learner = OfflineLearner(Settings())
    for expected_outcome in (Outcome.LEARNED, Outcome.DUPLICATE):
        decoded, _ = decode_messages([make_example("e1", "x", "yes")])

        [update] = learner.learn(decoded)

        assert update.results.outcomes.tolist() == [expected_outcome]


def test_later_offset_wins_within_a_partition(learn_messages):
    messages = [
        make_example("e1", "x", "yes") | {"origin": (0, 9)},
        make_label("e1", "no") | {"origin": (0, 1)},
    ]

    assert learn_messages(messages).class_counts == {"no": 1}


def test_label_outside_the_allow_list_creates_no_class(learn_messages):
    messages = [make_example("a", "x", "yes"), make_example("b", "x", "yse")]

    run = learn_messages(messages, classes=("yes", "no"))

    assert run.class_counts == {"yes": 1}
    assert run.error_reasons == ["unknown-class"]


def test_rejected_row_is_reported_in_the_results_and_leaves_the_input_unchanged():
    decoded, origins = decode_messages([make_example("a", "x", "yse")])

    [update] = OfflineLearner(Settings(classes=("yes", "no"))).learn(decoded, origins)

    assert update.results.outcomes.tolist() == [Outcome.DEAD_LETTERED]
    assert update.results.errors[0].reason == "unknown-class"
    assert decoded.kinds.tolist() == [RowKind.EXAMPLE]
    assert decoded.errors == {}


def test_class_beyond_the_limit_is_rejected(learn_messages):
    messages = [make_example(id, "x", id[0]) for id in ["a1", "b1", "c1", "a2"]]

    run = learn_messages(messages, max_classes=2)

    assert run.class_counts == {"a": 2, "b": 1}
    assert run.error_reasons == ["too-many-classes"]


def test_waiting_labels_take_no_class_capacity(learn_messages):
    messages = [make_label("a", "a"), make_label("b", "b"), make_example("c", "x", "c")]

    assert learn_messages(messages, max_classes=2).outcomes == ["waiting", "waiting", "learned"]


def test_class_without_examples_frees_its_capacity(learn_messages):
    messages = [make_example("a", "x", "a"), make_retraction("a"), make_example("b", "x", "b")]

    assert learn_messages(messages, max_classes=1).class_counts == {"b": 1}


def test_future_timestamp_counts_as_the_time_of_reading():
    future_label = make_example("e1", "x", "yes") | {"origin": (0, 1_800_000)}
    run = TrainingRun([]).learn_messages([future_label], read_at=1000)

    run.learn_messages([make_label("e1", "stale") | {"origin": (1, 999)}], read_at=2000)
    assert run.class_counts == {"yes": 1}
    run.learn_messages([make_label("e1", "no") | {"origin": (1, 1001)}], read_at=2000)
    assert run.class_counts == {"no": 1}


def test_future_timestamps_that_are_read_together_keep_their_order():
    messages = [
        make_example("e1", "x", "yes") | {"origin": (1, 5000)},
        make_label("e1", "no") | {"origin": (0, 5001)},
    ]

    assert TrainingRun([]).learn_messages(messages, read_at=1000).class_counts == {"no": 1}


def test_waiting_labels_cannot_create_classes_beyond_the_limit(learn_messages):
    labels = [make_label(id, id) for id in "abcd"]
    events = [make_event(id, "x") for id in "abcd"]

    assert learn_messages(labels + events, max_classes=2).class_counts == {"a": 1, "b": 1}


def test_remaining_class_capacity_goes_to_the_waiting_labels_whose_events_arrive_first():
    learner = OfflineLearner(Settings(max_classes=2))
    batches = [
        [make_label(id, id) for id in "ab"],
        [make_label(id, id) for id in "cd"],
        [make_event(id, "x") for id in "dbca"],
    ]
    for messages in batches:
        list(learner.learn(*decode_messages(messages)))

    assert learner.model.get_class_counts() == {"d": 1, "b": 1}
    assert learner.model.class_names == ["d", "b"]  # a label that only waits gets no class index


@pytest.mark.parametrize("scorer", ["adaptive", "textbook"])
@given(st.lists(any_message, min_size=1, max_size=40), st.integers(1, 40))
def test_any_stream_trains_each_id_once_at_any_batch_size(scorer, messages, batch_size):
    unbatched_run = TrainingRun(messages, 1, scorer=scorer, id_scope="event")
    batched_run = TrainingRun(messages, batch_size, scorer=scorer, id_scope="event")

    assert unbatched_run.example_counts == count_expected_examples(messages)
    assert batched_run.count_entries == unbatched_run.count_entries
    assert batched_run.outcomes == unbatched_run.outcomes
    assert batched_run.confidences == unbatched_run.confidences
    assert batched_run.confusion_counts == unbatched_run.confusion_counts


def test_batch_that_changes_many_count_entries_is_split_into_updates(monkeypatch):
    messages = [
        make_example(str(index % 70), f"v{index % 9}", f"c{index % 4}") for index in range(100)
    ]
    unsplit_run = TrainingRun(messages)
    monkeypatch.setattr(learner_module, "MAX_COUNT_ENTRIES_PER_UPDATE", 10)

    assert len(list(OfflineLearner(Settings()).learn(*decode_messages(messages)))) >= 10
    assert TrainingRun(messages).count_entries == unsplit_run.count_entries
