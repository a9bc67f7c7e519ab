"""Edits of a model in a real Redis, compared with models that were trained that way."""

import json
import random
from dataclasses import replace

import numpy as np
import pytest

from stream_nb.errors import RetriableError
from stream_nb.learner.batch import DecodedBatch, RowKind, RowOrigins, TokenizedBatch
from stream_nb.learner.offline import OfflineLearner
from stream_nb.model.deltas import parse_entries
from stream_nb.model.steps import Action, make_steps
from stream_nb.records.edits import EditState, ModelEdit
from stream_nb.records.schema import Repair, RepairTarget
from stream_nb.records.segments import LABEL_LOG, LogCleanup
from stream_nb.replication.editing.editor import commit_edit
from stream_nb.settings import Settings
from stream_nb.store.changelog import ChangelogGapError
from stream_nb.store.client import ModelStore
from stream_nb.store.lookup import find_records
from tests.learner.streams import decode_messages, make_label, make_retraction
from tests.operations.tickets import dump_model_keys
from tests.replication.harness import NO_OUTPUTS, ReplicaHarness, create_model

CLASS_NAMES = ["red", "green", "blue", "tab\there"]
DROP_SECRET = ModelEdit(dropped_fields=("Secret",))


class EditHarness(ReplicaHarness):
    """Commits messages at increasing offsets, and reloads the replica after an edit."""

    def __init__(self, settings):
        super().__init__(settings)
        self.settings = settings
        self.next_offset = 0

    def commit_messages(self, messages, send_id=0):
        decoded, origins = decode_messages(messages, self.next_offset)
        self.next_offset += len(messages)
        if send_id:
            origins = replace(origins, send_ids=np.full(len(messages), send_id))
        return self._commit_rows(decoded, origins)

    def forget_id(self, id):
        decoded = DecodedBatch.from_ids([id], RowKind.RETRACTION)
        repairs = [(Repair(True, [], {}), RepairTarget(id))]
        return self._commit_rows(decoded, RowOrigins.create_sequential(1), repairs)

    def commit_edit(self, edit):
        no_rows = DecodedBatch.from_ids([], RowKind.RETRACTION)
        [update] = self._process_rows(no_rows, RowOrigins.create_sequential(0))
        commit_edit(self.replica, self.rebaser, edit, update, NO_OUTPUTS, {}, lambda: None)
        super().__init__(self.settings)
        return self

    def _process_rows(self, decoded, origins, repairs=()):
        tokens = self.replica.tokenizer.tokenize(decoded.features)
        batch = TokenizedBatch(decoded, tokens, origins, np.zeros(len(decoded), np.bool_), repairs)
        return self.replica.learner.process(batch)

    def _commit_rows(self, decoded, origins, repairs=()):
        for update in self._process_rows(decoded, origins, repairs):
            self.update = update
            self.commit(cleanup=LogCleanup(cold_segments=self.replica.records.find_cold_segments()))
        return self


def generate_examples(count, seed=0):
    """Return examples of 2 to 12 fields, so that some are narrow only without `secret`."""
    rng = random.Random(seed)
    examples = []
    for index in range(count):
        label = rng.choice(CLASS_NAMES)
        features = {f"f{field}": rng.choice(["x", "y", 3, 70]) for field in range(index % 11)}
        features["text"] = f"{rng.choice([label, 'plain'])} word{rng.randrange(40)} again"
        features["secret"] = rng.choice(["zebedee", "zebedee quince", {"name": "zebedee"}])
        examples.append({"id": f"{seed}-{index}", "features": features, "label": label})
    return examples


def remove_secret(messages):
    return [
        message | {"features": {k: v for k, v in message["features"].items() if k != "secret"}}
        if "features" in message
        else message
        for message in messages
    ]


def rename_labels(messages, aliases):
    return [
        message | {"label": aliases[message["label"]]}
        if message.get("label") in aliases
        else message
        for message in messages
    ]


def get_counts(model):
    return model.get_class_counts(), {
        (table.name, token, class_name): count
        for table in model.dump_tables()
        if table.name.startswith("counts:")
        for token, class_name, count in parse_entries(table.entries)
    }


def train_reference(messages, **overrides):
    offline = OfflineLearner(Settings(**overrides))
    list(offline.learn(*decode_messages(messages)))
    return get_counts(offline.model)


def assert_retractions_empty_the_model(stack, harness, messages):
    harness.commit_messages([make_retraction(id) for id in {item["id"] for item in messages}])
    assert stack.redis.smembers(stack.get_key("tables")) == set()
    assert stack.read_class_counts() == {}


def test_relabel_equals_training_with_the_new_names_and_unlearns_exactly(stack):
    examples = generate_examples(300)
    harness = EditHarness(create_model(stack)).commit_messages(examples)
    reader = ReplicaHarness(harness.settings).replica

    harness.commit_edit(ModelEdit(("red", "tab\there"), "warm"))
    harness.commit_edit(ModelEdit(("warm", "green"), "red"))

    aliases = {"tab\there": "red", "green": "red", "warm": "red"}
    assert get_counts(harness.replica.model) == train_reference(rename_labels(examples, aliases))
    with pytest.raises(ChangelogGapError):
        reader.catch_up()
    later = [
        make_label(item["id"], name)
        for item, name in zip(examples, [*aliases, "blue"] * 75, strict=True)
    ]
    later = later[:100] + generate_examples(50, seed=1)
    harness.commit_messages(later)
    expected = train_reference(rename_labels(examples + later, aliases))
    assert get_counts(ReplicaHarness(harness.settings).replica.model) == expected
    assert_retractions_empty_the_model(stack, harness, examples + later)


def test_drop_field_equals_training_without_it_and_leaves_no_value(stack):
    examples = generate_examples(600)
    events = [{"id": "event", "features": {"secret": "zebedee"}}]
    waiting = [make_label("early", "red") | {"secret": "zebedee"}]
    harness = EditHarness(create_model(stack, remember_size=2**18))
    for start in range(0, len(examples), 60):
        harness.commit_messages(examples[start : start + 60])
    harness.commit_messages(events + waiting)
    segments = harness.replica.records.segments[LABEL_LOG].values()
    assert {bool(segment.compressed_size) for segment in segments} == {False, True}

    harness.commit_edit(DROP_SECRET)

    assert get_counts(harness.replica.model) == train_reference(remove_secret(examples))
    assert "zebedee" not in repr(dump_model_keys(stack))
    ids = [message["id"] for message in examples + events + waiting]
    records = find_records(harness.replica.store, ids)
    assert records.keys() == set(ids)
    assert not any(b"zebedee" in bytes(record.features) for [record] in records.values())
    assert json.loads(records["early"][0].waiting_message.value) == make_label("early", "red")
    later = [make_label(item["id"], "blue") for item in examples[::3] + events]
    later.append({"id": "early", "features": {"f0": "x"}})
    harness.commit_messages(later)
    expected = train_reference(remove_secret(examples + events + waiting + later))
    assert get_counts(harness.replica.model) == expected
    assert_retractions_empty_the_model(stack, harness, examples + later)


def test_events_that_differed_only_in_a_dropped_field_become_one(stack):
    def make_message(value, secret, **label):
        return {"id": "host", "features": {"a": value, "b": "c", "secret": secret}} | label

    messages = [
        make_message("x", "1", label="red"),
        make_message("y", "1", label="red"),
        make_message("x", "2", label="green"),
        make_message("z", "1", label="green"),
        make_message("y", "2"),
    ]
    later = [make_label("host", "blue"), *remove_secret([make_message("z", "", label="blue")])]
    harness = EditHarness(create_model(stack, id_scope="event")).commit_messages(messages)

    harness.commit_edit(DROP_SECRET)

    assert stack.read_class_counts() == {"red": 1, "green": 2}
    harness.commit_messages(later)
    expected = train_reference(remove_secret(messages + later), id_scope="event")
    assert get_counts(harness.replica.model) == expected


def test_a_file_that_is_sent_again_after_edits_reverts_nothing(stack):
    rows = generate_examples(12)
    harness = EditHarness(create_model(stack)).commit_messages(rows, send_id=1)
    harness.commit_messages([make_label("0-0", "other"), make_retraction("0-1")])
    harness.forget_id("0-2")
    harness.commit_edit(ModelEdit(tuple(CLASS_NAMES), "color")).commit_edit(DROP_SECRET)

    harness.commit_messages(remove_secret(rows), send_id=2)
    assert stack.read_class_counts() == {"color": 9, "other": 1}
    harness.commit_edit(ModelEdit(dropped_fields=("unused",)))
    harness.commit_messages(remove_secret([rows[3] | {"label": "other"}]), send_id=3)
    assert stack.read_class_counts() == {"color": 8, "other": 2}


@pytest.mark.parametrize("scorer", ["adaptive", "textbook"])
def test_a_retired_class_is_learned_but_never_predicted(stack, scorer):
    examples = generate_examples(200)
    settings = create_model(stack, scorer=scorer, costs=(("red", 50.0),))
    harness = EditHarness(settings).commit_messages(examples[:100])
    harness.commit_edit(ModelEdit(retired_classes=("red",))).commit_messages(examples[100:])

    def explain_red_event():
        model = harness.replica.model
        tokens = harness.replica.tokenizer.tokenize([b'{"text": "red"}'])
        scores = model.run(tokens, make_steps(Action.PREDICT, [0]))
        explanation = model.explain(tokens, 0)
        names = [model.class_names[index] for index in scores.classes[0] if index >= 0]
        assert names == list(explanation.probabilities)
        assert scores.probabilities.sum() == pytest.approx(1)
        return explanation

    retired = explain_red_event()
    assert retired.probabilities.keys() == set(CLASS_NAMES) - {"red"}
    assert retired.prediction in retired.probabilities
    assert get_counts(harness.replica.model) == train_reference(examples)
    harness.commit_edit(ModelEdit(restored_classes=("red",)))
    assert explain_red_event().prediction == "red"


def test_an_edit_whose_staged_key_expires_changes_nothing(stack, monkeypatch):
    harness = EditHarness(create_model(stack)).commit_messages(generate_examples(20))
    keys_before = dump_model_keys(stack)
    commit = ModelStore.commit

    def expire_key_and_commit(store, *arguments):
        stack.redis.delete(next(stack.redis.scan_iter(stack.get_key("*staged*"), count=10_000)))
        return commit(store, *arguments)

    monkeypatch.setattr(ModelStore, "commit", expire_key_and_commit)
    with pytest.raises(RetriableError, match="expired"):
        harness.commit_edit(DROP_SECRET)

    stack.redis.delete(stack.get_key("turn"))
    assert dump_model_keys(stack) == keys_before


def test_options_follow_a_class_to_its_new_name():
    state = EditState().apply_edit(ModelEdit(("a", "b"), "ab")).apply_edit(ModelEdit(("c",), "d"))
    costs = (("a", 5.0), ("b", 2.0), ("d", 1.5), ("c", 9.0))

    settings = state.apply_to_settings(Settings(classes=("a", "b", "e"), costs=costs))

    assert settings.classes == ("ab", "e", "a", "b")
    assert dict(settings.costs) == {"ab": 5.0, "d": 1.5}
