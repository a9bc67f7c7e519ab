"""When the weights are refitted, and from which checkpoint, commit by commit on a real Redis."""

import json
from random import Random

import numpy as np
import pytest

from stream_nb.model.steps import Action, make_steps
from stream_nb.records.segments import LABEL_LOG, LogCleanup
from tests.model.harness import parse_tables
from tests.operations.mislabeling import (
    TEST_EXAMPLES,
    compute_accuracy,
    generate_examples,
    generate_mislabeled,
    make_retractions,
)
from tests.replication.harness import ReplicaHarness, create_model

ANY_EVENT = {"features": {"text": "w1"}}


class RefittingHarness(ReplicaHarness):
    """Commits as the learner stage does, with a refit whenever one is due."""

    refit_count = 0

    def process(self, messages):
        for start in range(0, len(messages), 1000):
            self.learn(messages[start : start + 1000]).commit().refit_if_due()
        return self

    def refit_if_due(self):
        if self.replica.weight_history.is_refit_due:
            self.refit_count += 1
            self.replica.weight_history.refit()
            self.learn([ANY_EVENT]).commit()
        return self

    def measure_accuracy(self):
        model = self.replica.model
        features = [json.dumps(example["features"]).encode() for example in TEST_EXAMPLES]
        steps = make_steps(Action.PREDICT, np.arange(len(features)))
        scores = model.run(self.replica.tokenizer.tokenize(features), steps)
        return compute_accuracy([model.class_names[index] for index in scores.classes[:, 0]])


@pytest.fixture
def settings(stack):
    return create_model(stack)


@pytest.fixture
def harness(settings):
    return RefittingHarness(settings).process(generate_examples("good", 3000))


def test_retractions_one_at_a_time_in_any_order_restore_the_accuracy(harness):
    min_accuracy = harness.measure_accuracy() - 0.01
    mislabeled = generate_mislabeled("bad")
    for example in mislabeled:
        harness.process([example])
    assert harness.measure_accuracy() < 0.5

    for retraction in Random(0).sample(make_retractions(mislabeled), len(mislabeled)):
        harness.process([retraction])

    assert harness.measure_accuracy() >= min_accuracy


def test_a_refit_that_a_crash_left_undone_is_run_by_the_next_worker_and_changes_no_count(
    settings, harness
):
    min_accuracy = harness.measure_accuracy() - 0.01
    mislabeled = generate_mislabeled("bad")
    harness.process(mislabeled).learn(make_retractions(mislabeled)).commit()
    assert harness.measure_accuracy() < 0.5

    successor = RefittingHarness(settings).refit_if_due()

    assert RefittingHarness(settings).refit_if_due().refit_count == 0
    assert RefittingHarness(settings).measure_accuracy() >= min_accuracy
    expected_entries = parse_tables(harness.replica.model.dump_tables())
    assert parse_tables(successor.replica.model.dump_tables()) == expected_entries


def test_a_worker_that_trained_on_the_damaged_weights_does_not_bring_them_back(settings, harness):
    min_accuracy = harness.measure_accuracy() - 0.01
    mislabeled = generate_mislabeled("bad")
    harness.process(mislabeled)
    stale_worker = RefittingHarness(settings).learn(generate_examples("concurrent", 1))

    harness.process(make_retractions(mislabeled))
    stale_worker.commit()

    assert RefittingHarness(settings).measure_accuracy() >= min_accuracy


def test_the_checkpoint_suffices_when_no_good_example_is_retained(harness):
    expected_weights = harness.replica.model.dump_weights()
    segments = list(harness.replica.records.segments[LABEL_LOG].values())
    harness.learn([ANY_EVENT]).commit(cleanup=LogCleanup(segments))
    mislabeled = generate_mislabeled("bad")

    harness.process(mislabeled).process(make_retractions(mislabeled))

    assert harness.replica.model.dump_weights() == expected_weights


def test_scattered_corrections_and_retractions_cause_no_refit(harness):
    random = Random(0)
    messages = []
    for example in generate_examples("ordinary", 2000):
        messages.append(example)
        earlier = random.choice([message for message in messages[-200:] if "features" in message])
        if random.random() < 0.15:
            messages.append({"id": earlier["id"], "label": f"c{random.randrange(4)}"})
        elif random.random() < 0.05:
            messages += make_retractions([earlier])

    for start in range(0, len(messages), 10):
        harness.process(messages[start : start + 10])

    assert harness.refit_count == 0
