"""The textbook scorer agrees with a manual calculation, with River and with scikit-learn."""

import math
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from river import naive_bayes as river_nb
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.naive_bayes import CategoricalNB, MultinomialNB

from stream_nb.demo.streams import TENNIS_EVENT, TENNIS_EXAMPLES
from tests.model.harness import ModelHarness

any_seed = st.integers(0, 2**32)
any_example_count = st.integers(3, 150)
any_alpha = st.floats(0.01, 5)
any_cardinalities = st.lists(st.integers(1, 4), min_size=1, max_size=4)


def test_play_tennis_matches_the_manual_calculation():
    examples = [(message["features"], message["label"]) for message in TENNIS_EXAMPLES]
    harness = ModelHarness(examples, scorer="textbook", alpha=0)

    explanation = harness.explain(TENNIS_EVENT["features"])

    products = {name: math.exp(score) for name, score in explanation.scores.items()}
    assert products == pytest.approx({"no": 18 / 875, "yes": 1 / 189})
    assert explanation.probabilities["no"] == pytest.approx(0.7954, abs=5e-5)
    overcast = TENNIS_EVENT["features"] | {"outlook": "Overcast"}
    assert harness.explain(overcast).probabilities == {"yes": 1, "no": 0}


def test_the_model_abstains_if_every_class_has_probability_zero():
    examples = [({"a": "x", "b": "x"}, "one"), ({"a": "y", "b": "y"}, "two")]

    explanation = ModelHarness(examples, scorer="textbook", alpha=0).explain({"a": "x", "b": "y"})

    assert explanation.reason == "no-evidence"
    assert explanation.probabilities == {"one": 0.5, "two": 0.5}


def make_features(codes):
    return {f"f{index}": f"v{code}" for index, code in enumerate(codes)}


@settings(max_examples=25)
@given(any_seed, any_example_count, any_alpha, any_cardinalities)
def test_categories_agree_with_river_and_scikit_learn(seed, example_count, alpha, cardinalities):
    rng = random.Random(seed)
    # The first four rows contain every value of every field.
    rows = [[code % size for size in cardinalities] for code in range(4)]
    rows += [[rng.randrange(size) for size in cardinalities] for _ in range(example_count)]
    labels = [*"abc", *(rng.choice("abc"[: 2 + row[0]]) for row in rows[3:])]
    examples = list(zip(map(make_features, rows), labels, strict=True))
    harness = ModelHarness(examples, scorer="textbook", alpha=alpha)
    river_model = river_nb.CategoricalNB(alpha)
    for features, label in examples:
        river_model.learn_one(features, label)
    sklearn_model = CategoricalNB(alpha=alpha).fit(rows, labels)

    for row in rows[:10]:
        actual = pytest.approx(harness.explain(make_features(row)).probabilities, abs=1e-9)
        assert river_model.predict_proba_one(make_features(row)) == actual
        assert dict(zip("abc", sklearn_model.predict_proba([row])[0], strict=True)) == actual


@settings(max_examples=25)
@given(any_seed, any_example_count, any_alpha)
def test_text_agrees_with_river_and_scikit_learn_on_binary_counts(seed, example_count, alpha):
    rng = random.Random(seed)
    labels = ["a", "b", *rng.choices("ab", k=example_count)]
    texts = [
        " ".join(f"w{rng.randrange(20 + 9 * (label == 'a'))}" for _ in range(6)) for label in labels
    ]
    examples = [({"text": text}, label) for text, label in zip(texts, labels, strict=True)]
    harness = ModelHarness(examples, scorer="textbook", alpha=alpha, fields=(("text", "text"),))
    matrix = CountVectorizer(binary=True).fit_transform(texts)
    sklearn_model = MultinomialNB(alpha=alpha).fit(matrix, labels)
    river_model = river_nb.MultinomialNB(alpha)
    bags = [dict.fromkeys(text.split(), 1) for text in texts]
    for bag, label in zip(bags, labels, strict=True):
        river_model.learn_one(bag, label)

    actual = [harness.explain(features).probabilities["a"] for features, _ in examples[:10]]
    for expected in (
        sklearn_model.predict_proba(matrix[:10])[:, 0],
        [river_model.predict_proba_one(bag)["a"] for bag in bags[:10]],
    ):
        assert actual == pytest.approx(expected, abs=1e-9)
