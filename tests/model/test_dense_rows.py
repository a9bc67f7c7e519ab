"""With many classes, frequent tokens are scored from cached dense rows."""

import random

import numpy as np
import pytest

from stream_nb.model import dense_rows
from stream_nb.model.steps import Action
from tests.model.harness import ModelHarness


def make_queries(count, seed=0):
    """Return texts of 30 classes. Each has words of its class, and words that all classes share."""
    rng = random.Random(seed)
    queries = []
    for _ in range(count):
        class_index = rng.randrange(30)
        words = [f"c{(class_index + rng.randrange(3)) % 30}", f"d{class_index // 3}"]
        words += [f"s{rng.randrange(12)}" for _ in range(4)]
        features = {"text": " ".join(words), "app": rng.choice("xy"), "os": rng.choice("xy")}
        queries.append((features, f"class{class_index}"))
    return queries


def assert_dense_scores_match_the_entries(harness):
    """An explanation's scores come from the count entries, and its probabilities from the rows."""
    for event, _ in make_queries(10, seed=9):
        explanation = harness.explain(event)
        exponentials = np.exp(list(explanation.scores.values()))
        expected = exponentials / exponentials.sum()
        assert list(explanation.probabilities.values()) == pytest.approx(expected, rel=1e-3)


def test_dense_rows_follow_learning_unlearning_and_the_deltas_of_other_workers():
    harness = ModelHarness(make_queries(600))
    harness.model.mark_committed()
    assert_dense_scores_match_the_entries(harness)

    examples = make_queries(40, seed=1)
    harness.learn(examples)
    assert_dense_scores_match_the_entries(harness)

    harness.steps["action"] = Action.UNLEARN
    harness.model.run(harness.tokenize([features for features, _ in examples]), harness.steps)
    assert_dense_scores_match_the_entries(harness)

    harness.model.mark_committed()
    harness.model.apply_delta(ModelHarness(make_queries(500, seed=2)).model.build_delta())
    assert_dense_scores_match_the_entries(harness)


def test_no_result_depends_on_the_size_of_the_cache(monkeypatch):
    examples = make_queries(1000)
    harness = ModelHarness(examples)
    monkeypatch.setattr(dense_rows, "_MAX_ROW_COUNT", 2)

    thrashing_harness = ModelHarness(examples)

    assert thrashing_harness.scores.probabilities.tolist() == harness.scores.probabilities.tolist()
    assert thrashing_harness.model.build_delta() == harness.model.build_delta()
