"""The stored form: deltas and snapshots reproduce the model that built them."""

import json
from collections import Counter

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from stream_nb.model.deltas import COUNTS, TableName
from stream_nb.model.model import Model
from stream_nb.model.steps import Action, make_steps
from stream_nb.settings import Settings
from stream_nb.tokenizer.token_types import TokenType
from stream_nb.tokenizer.tokenizer import Tokenizer
from stream_nb.tokenizer.values import FORM_EMPTY, MAX_FULLY_PAIRED_VALUES
from tests.model.harness import parse_tables

TOKENIZER = Tokenizer(Settings())
any_name = st.sampled_from(["a", "b\tc", "d\n", "\\t", "é:\0", "e"])
any_value = st.sampled_from(
    ["x", "x y", "y\tz z", "退款吧", 0, -2.5, 404, 1e-300, True, ["x", "w"]]
)
any_examples = st.lists(
    st.tuples(st.dictionaries(any_name, any_value), any_name), min_size=1, max_size=30
)


def learn_examples(model, examples):
    """Train `model`, and return the tokenized rows and the steps."""
    tokens = TOKENIZER.tokenize([json.dumps(features).encode() for features, _ in examples])
    rows = np.arange(len(examples))
    class_indexes = [model.register_class(label) for _, label in examples]
    steps = make_steps(Action.LEARN, rows, class_indexes, rows)
    model.run(tokens, steps)
    return tokens, steps


def get_pending_entries(model):
    return parse_tables(model.build_delta().tables)


def select_counts(entries):
    return {key: value for key, value in entries.items() if key[0].startswith(COUNTS)}


def is_narrow(features):
    """Return whether the combinations of the fields are counted."""
    forms = TOKENIZER.tokenize([json.dumps(features).encode()]).parsed.values["form"]
    return (forms != FORM_EMPTY).sum() <= MAX_FULLY_PAIRED_VALUES


def compute_expected_counts(examples):
    return Counter(
        (str(TableName(COUNTS, token.token_type, token.field)), token.text, label)
        for features, label in examples
        for token in TOKENIZER.list_tokens(json.dumps(features).encode())
        if token.token_type < TokenType.WORD_PAIR
        or (token.token_type >= TokenType.FIELD_PAIR and is_narrow(features))
    )


@given(any_examples)
def test_a_replica_built_from_the_delta_predicts_exactly_the_same(examples):
    original = Model(Settings())
    replica = Model(Settings())
    tokens, steps = learn_examples(original, examples)

    replica.apply_delta(original.build_delta())
    steps["class_index"] = [replica.register_class(label) for _, label in examples]
    replica.restore_window(tokens, steps)

    assert select_counts(get_pending_entries(original)) == compute_expected_counts(examples)
    for row in range(min(len(examples), 5)):
        assert replica.explain(tokens, row) == original.explain(tokens, row)


@given(any_examples, any_examples)
def test_pending_changes_are_added_to_a_remote_delta(local_examples, remote_examples):
    local = Model(Settings())
    remote = Model(Settings())
    learn_examples(local, local_examples)
    learn_examples(remote, remote_examples)
    local.build_delta()  # as for a commit that is then rejected

    local.apply_delta(remote.build_delta())

    examples = local_examples + remote_examples
    stored_entries = get_pending_entries(remote) | get_pending_entries(local)
    assert select_counts(stored_entries) == compute_expected_counts(examples)
    assert local.get_class_counts() == Counter(label for _, label in examples)


@given(any_examples)
def test_unlearning_deletes_every_stored_entry_from_a_replica(examples):
    model = Model(Settings())
    replica = Model(Settings())
    tokens, steps = learn_examples(model, examples)
    replica.apply_delta(model.build_delta())
    model.mark_committed()

    steps["action"] = Action.UNLEARN
    model.run(tokens, steps)
    replica.apply_delta(model.build_delta())

    assert not get_pending_entries(model)
    assert replica.get_field_sizes() == model.get_field_sizes() == {}
    assert replica.get_class_counts() == model.get_class_counts() == {}


def test_the_indexes_of_evicted_fields_are_reused():
    model = Model(Settings(max_fields=5))
    stored_entries = {}
    for index in range(40):
        learn_examples(model, [({"kept": "x", f"once{index}": "y"}, "yes")])
        stored_entries |= get_pending_entries(model)
        model.mark_committed()

    assert len(model.get_field_sizes().keys() - {""}) <= 5
    assert stored_entries["counts:value:kept", "x", "yes"] == 40
    assert set(select_counts(stored_entries).values()) == {1, 40}


@given(any_examples)
def test_dumped_tables_have_every_entry_before_and_after_a_commit(examples):
    model = Model(Settings())
    learn_examples(model, examples)
    expected = get_pending_entries(model)

    assert parse_tables(model.dump_tables()) == expected
    model.mark_committed()
    assert parse_tables(model.dump_tables()) == expected


@given(any_examples, any_examples)
def test_a_snapshot_with_another_layout_version_is_loaded_from_its_stored_form(
    committed_examples, pending_examples
):
    original = Model(Settings())
    learn_examples(original, committed_examples)
    original.mark_committed()
    tokens, _ = learn_examples(original, pending_examples)
    snapshot = original.dump_snapshot() | {"layout_version": 0, "layout": None}

    restored = Model.from_snapshot(Settings(), snapshot)

    assert restored.dump_snapshot()["window"] == snapshot["window"]
    for row in range(min(len(pending_examples), 5)):
        assert restored.explain(tokens, row) == original.explain(tokens, row)
