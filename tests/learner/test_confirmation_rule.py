"""Which due predictions become labels under `--confirm-after`."""

import pytest

from tests.learner.streams import make_event, make_example, make_label, make_retraction
from tests.learner.training import TrainingRun

DELAY_MS = 10_000
SERVED_AT = 1_000_000


@pytest.fixture
def run():
    """A model that has served "yes" for the id "1"."""
    examples = [make_example("a", "x", "yes"), make_example("b", "y", "no")]
    run = TrainingRun(examples, scorer="textbook", confirm_after=DELAY_MS / 1000)
    return run.learn_messages([make_event("1", "x")], read_at=SERVED_AT)


def confirm_prediction(run, label, served_at=SERVED_AT):
    message = make_label("1", label) | {"origin": (3, served_at + DELAY_MS)}
    run.learn_messages([message | {"labeller": "confirmed"}], is_confirmation=True)
    return run.outcomes[-1]


def test_prediction_is_confirmed_once(run):
    assert [confirm_prediction(run, "yes") for _ in range(2)] == ["learned", "skipped"]
    assert run.counters["labeled", "confirmation"] == 1
    assert run.class_counts == {"yes": 2, "no": 1}


@pytest.mark.parametrize("message", [make_label("1", "no"), make_retraction("1")])
def test_silence_never_replaces_a_label_or_a_retraction(run, message):
    run.learn_messages([message | {"origin": (0, SERVED_AT + 1)}])
    assert confirm_prediction(run, "yes") == "skipped"

    run.learn_messages([make_event("1", ["x", "z"])], read_at=SERVED_AT + 2)
    assert confirm_prediction(run, "yes", SERVED_AT + 2) == "skipped"


def test_newer_event_gets_its_own_delay_and_replaces_an_earlier_confirmation(run):
    assert confirm_prediction(run, "yes") == "learned"
    run.learn_messages([make_event("1", "y")], read_at=SERVED_AT + DELAY_MS)

    assert confirm_prediction(run, "no") == "skipped"
    assert confirm_prediction(run, "no", SERVED_AT + DELAY_MS) == "corrected"
    assert run.example_counts == {("x", "yes"): 1, ("y", "no"): 2}


def test_forgotten_id_is_not_confirmed(run):
    assert confirm_prediction(run.forget_id("1"), "yes") == "skipped"
    assert {record.id for record in run.read_records()} == {"a", "b"}


def test_replay_keeps_the_confirmation_that_a_late_label_corrected(run):
    run.learn_messages([make_label("1", "no") | {"origin": (0, SERVED_AT + 2 * DELAY_MS)}])

    confirm_prediction(run, "yes")

    [record] = [record for record in run.read_records() if record.id == "1"]
    assert record.label == "no"
    assert [version.labeller for version in record.label_history] == ["confirmed"]
