"""`NAME:vector` fields in the tokenizer and the model."""

import math
import pickle

import numpy as np
import pytest

from stream_nb import NaiveBayes
from stream_nb.model.deltas import ModelDelta
from stream_nb.model.steps import Action
from stream_nb.settings import Settings
from stream_nb.tokenizer.tokenizer import Tokenizer
from tests.model.harness import ModelHarness, parse_tables

RULES = (("v", "vector"),)


def make_examples(count, seed=0, noise=1.0):
    """Return examples of five classes, whose vectors are noisy copies of the class's center."""
    centers = np.random.default_rng(99).normal(size=(5, 32))
    generator = np.random.default_rng(seed)
    return [
        (
            {
                "v": (centers[index] + generator.normal(size=32) * noise).tolist(),
                "color": str(generator.choice(["red", "blue"])),
            },
            f"class\t{index}",
        )
        for index in generator.integers(5, size=count).tolist()
    ]


def get_sums(harness, class_aliases=None):
    entries = parse_tables(harness.model.dump_tables(class_aliases))
    return {key[1:]: value for key, value in entries.items() if key[0] == "sums:value:v"}


@pytest.mark.parametrize("scorer", ["adaptive", "textbook"])
def test_a_vector_predicts_its_class_and_is_part_of_the_evidence(scorer):
    harness = ModelHarness(fields=RULES, scorer=scorer, explain=2)
    assert harness.learn(make_examples(200))[50:].mean() > 0.97

    [(event, label)] = make_examples(1, seed=1)
    explanation = harness.explain(event)
    scores = harness.score_event(event)
    assert explanation.prediction == label
    strongest = explanation.evidence[0]
    assert (strongest.field, strongest.token) == ("v", "(embedding)")
    assert scores.get_evidence(0)[0].field == "v"
    assert scores.get_evidence(0)[0].weight == pytest.approx(strongest.weight)
    log_probabilities = np.log(scores.probabilities[0, :2])
    first, second = list(explanation.scores.values())[:2]
    assert first - second == pytest.approx(log_probabilities[0] - log_probabilities[1], rel=1e-4)


def test_a_vector_of_noise_does_not_outweigh_the_tokens():
    examples = [
        (features | {"hint": label}, label) for features, label in make_examples(400, noise=1e6)
    ]
    assert ModelHarness(fields=RULES).learn(examples)[100:].all()


def test_the_sums_are_those_of_the_quantized_unit_vectors():
    harness = ModelHarness([({"v": [3, -4]}, "a"), ({"V": [0, 1e300]}, "a")], fields=RULES)
    assert get_sums(harness) == {
        ("count", "a"): 2,
        ("lengths", "a"): 4,
        ("squares", "a"): 76**2 + 102**2 + 127**2,
        ("0", "a"): 76,
        ("1", "a"): 127 - 102,
    }


def test_unlearning_and_merging_classes_are_exact():
    examples = make_examples(60)
    harness = ModelHarness(examples, fields=RULES)
    merged = [(features, label.replace("1", "0")) for features, label in examples]
    assert get_sums(harness, {"class\t1": "class\t0"}) == get_sums(
        ModelHarness(merged, fields=RULES)
    )

    harness.learn(examples[20:], Action.UNLEARN)
    assert get_sums(harness) == get_sums(ModelHarness(examples[:20], fields=RULES))
    harness.learn(examples[:20], Action.UNLEARN)
    assert get_sums(harness) == {}


def test_pending_sums_are_rebased_onto_another_workers_commit():
    examples = make_examples(60)
    first = ModelHarness(examples[:20], fields=RULES)
    second = ModelHarness(examples[20:], fields=RULES)
    second.model.apply_delta(first.model.build_delta())
    first.model.mark_committed()
    first.model.apply_delta(second.model.build_delta())
    second.model.mark_committed()
    assert get_sums(first) == get_sums(second) == get_sums(ModelHarness(examples, fields=RULES))

    second.learn(examples, Action.UNLEARN)
    first.model.apply_delta(second.model.build_delta())
    assert get_sums(first) == {}


def test_a_model_loaded_from_its_stored_form_predicts_the_same():
    source = ModelHarness(make_examples(100, noise=3), fields=RULES)
    model = source.model
    copy = ModelHarness(fields=RULES)
    copy.model.apply_delta(
        ModelDelta(model.dump_tables(), model.get_class_counts(), model.dump_weights())
    )
    [(event, _)] = make_examples(1, seed=1)
    assert copy.explain(event).fields["v"] == pytest.approx(source.explain(event).fields["v"])


def test_a_dry_run_leaves_the_sums_and_weights_unchanged():
    harness = ModelHarness(make_examples(30), fields=RULES)
    harness.model.mark_committed()
    expected = (get_sums(harness), harness.model.dump_weights())
    with harness.model.dry_run():
        harness.learn(make_examples(30, seed=1))
    assert (get_sums(harness), harness.model.dump_weights()) == expected


@pytest.mark.parametrize(
    "value",
    [
        "1",
        "[1]",
        "[null, 1, 2]",
        "[1, 2, null]",
        "[[1], [2]]",
        '["1", "2"]',
        "[1, 1e999]",
        '"a"',
        "true",
        pytest.param(str([1] * 4097), id="too-long"),
    ],
)
def test_anything_but_a_list_of_numbers_is_rejected(value):
    rows = [b'{"v": [1, 2]}', f'{{"v": {value}}}'.encode()]
    errors = Tokenizer(Settings(fields=RULES)).tokenize(rows).errors
    assert {row: error.reason for row, error in errors.items()} == {1: "bad-vector"}


def test_a_rows_digest_depends_on_its_vector_but_not_on_the_spelling():
    values = ["[1,2]", "[ 1.0 , 2 ]", '"[1, 2]"', "[2,1]", "[]", "null", "[0,0]"]
    rows = [f'{{"v": {value}, "n": 1}}'.encode() for value in values] + [b'{"n": 1}']
    digests = Tokenizer(Settings(fields=RULES)).tokenize(rows).digests.tolist()
    assert [digests.index(digest) for digest in digests] == [0, 0, 0, 3, 4, 4, 4, 4]


def test_the_estimator_takes_arrays_rejects_another_length_and_survives_pickling():
    estimator = NaiveBayes(fields={"v": "vector"})
    for features, label in make_examples(100, noise=3):
        estimator.learn_one({"v": np.array(features["v"], np.float32)}, label)
    [(event, _)] = make_examples(1, seed=1)
    probabilities = estimator.predict_proba_one(event)
    assert math.fsum(probabilities.values()) == pytest.approx(1)
    assert pickle.loads(pickle.dumps(estimator)).predict_proba_one(event) == probabilities
    with pytest.raises(ValueError, match="has 3 numbers, but expected 32"):
        estimator.predict_one({"v": [1, 2, 3]})
