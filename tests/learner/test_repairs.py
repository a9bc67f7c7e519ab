"""The effect of `undo` and `forget` on the counts and the records, without servers."""

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stream_nb.learner import repairs
from stream_nb.learner.batch import DecodedBatch, RowKind
from stream_nb.learner.offline import OfflineLearner
from stream_nb.records.schema import LabelVersion, Repair, RepairTarget
from stream_nb.settings import Settings
from tests.learner.streams import (
    decode_messages,
    make_event,
    make_example,
    make_label,
    make_retraction,
)


class RepairHarness:
    """An offline learner that has learned `messages`. Its methods can be chained."""

    def __init__(self, *messages, **settings):
        self._offline_learner = OfflineLearner(Settings(**settings))
        self.learn_messages(*messages)

    @property
    def class_counts(self):
        return self._offline_learner.model.get_class_counts()

    def learn_messages(self, *messages):
        list(self._offline_learner.learn(*decode_messages(messages)))
        return self

    def apply_repair(self, *targets, is_forget=False):
        decoded = DecodedBatch.from_ids([target.id for target in targets], RowKind.RETRACTION)
        repair = Repair(is_forget, list(targets), {})
        list(self._offline_learner.learn(decoded, repairs=[(repair, target) for target in targets]))
        return self

    def undo_label(self, message, record_timestamp=1000, was_current=False):
        version = LabelVersion(message.get("label"), message["labeller"], message["origin"][1])
        return self.apply_repair(RepairTarget("1", (version,), record_timestamp, was_current))

    def read_records(self):
        store = self._offline_learner.learner.records
        segments = [segment for log in store.segments for segment in log.values()]
        return [record for segment in segments for record in store.read_segment(segment)]


def attribute_to(labeller, message, timestamp, partition=0):
    return message | {"labeller": labeller, "origin": (partition, timestamp)}


any_version = st.sampled_from([make_label("1", "yes"), make_label("1", "no"), make_retraction("1")])


@given(st.lists(st.tuples(any_version, st.integers(0, 2)), min_size=1, max_size=5), st.data())
def test_undoing_labellers_in_any_order_leaves_the_newest_remaining_label(versions, data):
    messages = [
        attribute_to(f"l{index}", message, index + 1, partition)
        for index, (message, partition) in enumerate(versions)
    ]
    # Partitions are consumed in any order.
    partition_ranks = data.draw(st.permutations(range(3)))
    consumed_messages = sorted(messages, key=lambda message: partition_ranks[message["origin"][0]])
    harness = RepairHarness(make_event("1", "x"), *consumed_messages)

    for reverted_message in data.draw(st.permutations(messages)):
        harness.undo_label(reverted_message)
        messages.remove(reverted_message)
        newest_label = messages[-1].get("label") if messages else None
        assert harness.class_counts == ({newest_label: 1} if newest_label else {})


def test_undo_reverts_an_example_whose_id_arrived_again_with_other_features():
    mislabeled = attribute_to("script", make_example("1", "x", "no"), 1)
    later_example = attribute_to("agent", make_example("1", "y", "yes"), 2)
    harness = RepairHarness(mislabeled, later_example, id_scope="event")

    assert harness.undo_label(mislabeled).class_counts == {"yes": 1}


def test_undo_restores_the_label_that_an_entity_had_with_other_features():
    original = attribute_to("agent", make_example("1", "x", "yes"), 1)
    mislabeled = attribute_to("script", make_label("1", "no"), 2)
    harness = RepairHarness(original, make_event("1", "y"), mislabeled)

    assert harness.undo_label(mislabeled).class_counts == {"yes": 1}


@pytest.mark.parametrize("timestamp_step", [0, 1])
def test_undo_examines_each_version_of_an_id_once(monkeypatch, timestamp_step):
    messages = [
        attribute_to("script", make_example("1", f"v{index}", "no"), 1 + index * timestamp_step)
        for index in range(300)
    ]
    harness = RepairHarness(*messages, id_scope="event")
    examined_records = []
    find_remaining_versions = repairs._find_remaining_versions

    def record_call(record, target):
        examined_records.append(record)
        return find_remaining_versions(record, target)

    monkeypatch.setattr(repairs, "_find_remaining_versions", record_call)
    harness.apply_repair(
        *(
            RepairTarget("1", (record.current_version,), record.timestamp, True)
            for record in harness.read_records()
        )
    )

    assert harness.class_counts == {}
    assert len(examined_records) == len(messages)


def test_replayed_undo_reverts_a_future_label_although_it_is_read_later():
    future_label = attribute_to("script", make_example("1", "x", "no"), 2**50)

    harness = RepairHarness(future_label).undo_label(future_label, record_timestamp=1000)

    assert harness.class_counts == {}


def test_replayed_undo_keeps_a_label_that_was_sent_again_after_the_undo():
    original = attribute_to("script", make_example("1", "x", "no"), 1)
    resent = attribute_to("script", make_label("1", "no"), 9)

    live = RepairHarness(original).undo_label(original, record_timestamp=1).learn_messages(resent)
    replayed = RepairHarness(original, resent).undo_label(original, record_timestamp=1)

    assert live.class_counts == {"no": 1}
    assert replayed.class_counts == {"no": 1}


def test_replayed_undo_reverts_a_repeated_label_whichever_copy_is_read_first():
    example = make_example("1", "x", "no")
    first = attribute_to("script", example, 1, partition=0)
    second = attribute_to("script", example, 2, partition=1)

    for messages in ((first, second), (second, first)):
        harness = RepairHarness(*messages).undo_label(first, record_timestamp=2, was_current=True)
        assert harness.class_counts == {}


def test_reverted_waiting_label_is_not_learned_when_its_event_arrives():
    label = attribute_to("script", make_label("1", "no"), 1)

    harness = RepairHarness(label).undo_label(label).learn_messages(make_event("1", "x"))

    assert harness.class_counts == {}


@pytest.mark.parametrize("id_scope", ["entity", "event"])
def test_forget_deletes_every_version_of_an_id_and_no_other_id(id_scope):
    harness = RepairHarness(
        make_example("1", "x", "no"),
        make_example("1", "y", "yes"),
        make_event("1", "z"),
        make_example("2", "x", "no"),
        make_label("3", "no"),
        id_scope=id_scope,
    )

    harness.apply_repair(*map(RepairTarget, ["1", "3", "unknown"]), is_forget=True)

    assert harness.class_counts == {"no": 1}
    [record] = harness.read_records()
    assert record.id == "2"
    assert msgspec.json.decode(record.features) == {"a": "x"}
