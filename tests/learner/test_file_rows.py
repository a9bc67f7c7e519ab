"""A row from `send` acts only if it differs from what a file last said about its id."""

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.learner.streams import (
    any_message,
    make_event,
    make_example,
    make_label,
    make_retraction,
)
from tests.learner.training import TrainingRun


def mark_as_sent(send_id, *messages):
    return [message | {"send": send_id} for message in messages]


@pytest.fixture(params=["entity", "event"])
def id_scope(request):
    return request.param


@given(
    st.lists(any_message, min_size=1, max_size=16),
    st.lists(any_message, max_size=10),
    st.lists(st.sampled_from("123"), max_size=2),
    st.integers(1, 16),
)
def test_sending_any_file_again_changes_nothing(rows, live_messages, forgotten_ids, batch_size):
    run = TrainingRun(mark_as_sent(1, *rows) + live_messages, batch_size)
    for id in forgotten_ids:
        run.forget_id(id)
    expected_entries = dict(run.count_entries)

    run.learn_messages(mark_as_sent(2, *rows) + mark_as_sent(3, *rows))

    assert run.count_entries == expected_entries
    assert set(run.outcomes[-2 * len(rows) :]) == {"duplicate"}


@given(st.lists(any_message, min_size=1, max_size=30), st.sampled_from(["entity", "event"]))
def test_first_send_of_distinct_rows_acts_like_live_messages(rows, id_scope):
    rows = [row | {"labeller": str(index)} for index, row in enumerate(rows) if "label" in row]

    run = TrainingRun(mark_as_sent(1, *rows), id_scope=id_scope)

    assert run.count_entries == TrainingRun(rows, id_scope=id_scope).count_entries


@pytest.mark.parametrize(
    "rows",
    [
        [make_example("1", "x", "yes")],
        [make_event("1", "x"), make_label("1", "yes")],
        [make_event("1", "x"), make_label("1", "no"), make_event("1", "y"), make_label("1", "yes")],
    ],
)
@pytest.mark.parametrize("change", [make_label("1", "maybe"), make_retraction("1"), "forget"])
def test_resent_file_reverts_no_later_change(id_scope, rows, change):
    run = TrainingRun(mark_as_sent(1, *rows), id_scope=id_scope)
    run = run.forget_id("1") if change == "forget" else run.learn_messages([change])
    expected_counts = run.example_counts

    assert run.learn_messages(mark_as_sent(2, *rows)).example_counts == expected_counts


def test_label_that_is_corrected_in_the_file_applies_each_time(id_scope):
    run = TrainingRun([], id_scope=id_scope)
    for send_id, label in enumerate(["yes", "no", "yes"], 1):
        run.learn_messages(mark_as_sent(send_id, make_example("1", "x", label)))

        assert run.class_counts == {label: 1}


def test_row_that_is_appended_to_the_file_applies(id_scope):
    rows = [make_example("1", "x", "yes"), make_label("1", "no")]
    run = TrainingRun(mark_as_sent(1, *rows), id_scope=id_scope)

    run.learn_messages(mark_as_sent(2, *rows, rows[0]))

    assert run.class_counts == {"yes": 1}


def test_tombstone_keeps_no_content_and_does_not_block_new_data(id_scope):
    row = make_example("ana@example.com", "secret", "private") | {"labeller": "desk"}
    run = TrainingRun(mark_as_sent(1, row), id_scope=id_scope).forget_id(row["id"])

    [tombstone] = run.read_records()
    assert tombstone.is_tombstone
    assert not any(
        isinstance(value, str) and value
        for value in msgspec.json.decode(msgspec.json.encode(tombstone))
    )

    run.learn_messages([make_event(row["id"], "secret"), make_label(row["id"], "yes")])
    assert run.example_counts == {("secret", "yes"): 1}
    assert [record.id for record in run.read_records()] == [row["id"]]
