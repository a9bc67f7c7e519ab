"""stream_nb.NaiveBayes is a River classifier, and the same model as the worker's."""

import json
import pickle
import random
import re
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from river import checks, compose, datasets, evaluate, feature_extraction, metrics, naive_bayes

from stream_nb import NaiveBayes
from stream_nb.files.reader import read_file
from stream_nb.operations.evaluate.evaluation import evaluate_stream
from stream_nb.settings import Settings

SEGMENTS = list(datasets.ImageSegments().take(600))
RIVER_CHECKS = list(checks.yield_checks(NaiveBayes()))


@pytest.mark.parametrize("check", RIVER_CHECKS, ids=lambda check: check.__name__)
def test_rivers_estimator_checks_pass(check):
    check(NaiveBayes())


def test_progressive_validation_matches_evaluate_and_exceeds_gaussian_nb(tmp_path):
    path = tmp_path / "segments.jsonl"
    path.write_text("\n".join(json.dumps({"features": x, "label": y}) for x, y in SEGMENTS))
    accuracy, gaussian_accuracy = (
        evaluate.progressive_val_score(SEGMENTS, model, metrics.Accuracy()).get()
        for model in (NaiveBayes(), naive_bayes.GaussianNB())
    )

    report = evaluate_stream(read_file(str(path), Settings()), Settings())
    assert report.accuracy * 600 == pytest.approx(accuracy * 599)  # River skips the first example
    assert accuracy > gaussian_accuracy + 0.05


def test_a_pipeline_may_name_features_with_tuples():
    model = compose.Pipeline(feature_extraction.BagOfWords(ngram_range=(1, 2)), NaiveBayes())
    model.learn_one("refund my order", "billing")
    model.learn_one("the server is down", "ops")

    assert model.predict_one("is the server up") == "ops"


def test_learn_many_equals_learn_one_on_each_row():
    examples = SEGMENTS * 8
    X = pd.DataFrame([features for features, _ in examples])
    frame_model = NaiveBayes()
    frame_model.learn_many(X, pd.Series([label for _, label in examples]))
    row_model = NaiveBayes()
    for features, label in examples:
        row_model.learn_one(features, label)

    probabilities = frame_model.predict_proba_many(X)
    for row in (0, 4500):
        assert probabilities.loc[row].to_dict() == row_model.predict_proba_one(examples[row][0])
    assert frame_model.predict_many(X).tolist() == probabilities.idxmax(axis=1).tolist()


@pytest.mark.parametrize("column_name", ["plain", 'a "quoted"\nname', 7])
def test_missing_values_and_unusual_column_names_are_read_as_in_a_dict(column_name):
    X = pd.DataFrame(
        {
            column_name: pd.array(["red", None, "blue"], "string"),
            "size": pd.array([None, 3, 900], "Int64"),
            "load": [0.5, np.nan, np.inf],
            "when": pd.to_datetime(["2024-01-01", None, None]),
        },
        index=[10, 20, 30],
    )
    model = NaiveBayes()
    model.learn_many(X, pd.Series([0, 1, 2]))

    assert model.predict_many(X).to_dict() == {10: 0, 20: 1, 30: 2}
    assert model.predict_one({column_name: "Blue"}) == 2
    assert model.predict_one({"size": np.int64(3), "load": np.float32("nan")}) == 1
    assert set(model.explain_one({"size": 3, "load": None}).fields) == {"size"}


def test_an_untrained_model_and_an_empty_frame_give_empty_results():
    model = NaiveBayes()
    X = pd.DataFrame({"a": [1, 2]})

    assert model.predict_proba_one({"a": 1}) == {}
    assert model.predict_proba_many(X).shape == (2, 0)
    assert model.predict_many(X).isna().all()
    model.learn_many(X, pd.Series(["x", "y"]))
    assert model.predict_proba_many(X[:0]).shape == (0, 2)


def assert_unpickled_model_is_identical(model, examples):
    """Check that `model` and its unpickled copy stay equal while both learn `examples`."""
    unpickled = pickle.loads(pickle.dumps(model))
    for features, label in examples:
        assert unpickled.predict_proba_one(features) == model.predict_proba_one(features)
        unpickled.learn_one(features, label)
        model.learn_one(features, label)


def test_a_pickle_has_the_buffered_examples_and_continues_learning():
    model = NaiveBayes()
    for features, label in SEGMENTS[:300]:
        model.learn_one(features, label)

    assert_unpickled_model_is_identical(model, SEGMENTS[300:330])


@pytest.mark.parametrize("scorer", ["adaptive", "textbook"])
def test_an_unpickled_model_stays_identical_through_eviction(scorer):
    rng = random.Random(0)
    examples = [
        ({"text": " ".join(f"w{rng.randrange(300)}" for _ in range(5))}, rng.randrange(9))
        for _ in range(9000)
    ]
    model = NaiveBayes(scorer=scorer, max_tokens=2000)
    for features, label in examples[:7000]:
        model.learn_one(features, label)

    assert_unpickled_model_is_identical(model, examples[7000:])


def test_a_pickle_names_no_module_but_the_estimators():
    model = NaiveBayes(fields={"a": "category"})
    model.learn_one({"a": 1}, "x")
    model.predict_one({"a": 1})

    assert set(re.findall(rb"stream_nb[a-z_.]*", pickle.dumps(model))) == {b"stream_nb.estimator"}


def test_a_pickle_of_an_unknown_version_is_rejected():
    state = NaiveBayes().__getstate__() | {"version": 99}

    with pytest.raises(ValueError, match="expected 1, got 99"):
        NaiveBayes().__setstate__(state)


def test_field_rules_and_max_tokens_apply():
    model = NaiveBayes(fields={"secret*": "ignore"}, max_tokens=100)
    X = pd.DataFrame(
        {"request": [f"r{index}" for index in range(5000)], "sky": ["clear", "gray"] * 2500}
    )
    model.learn_many(X.assign(secret_key="k"), pd.Series(["dry", "wet"] * 2500))

    explanation = model.explain_one({"request": "r0", "sky": "gray", "secret_key": "k"})
    assert list(explanation.fields) == ["sky"]
    assert explanation.probabilities["wet"] > 0.9


@pytest.mark.parametrize(
    ("invalid_call", "expected_message"),
    [
        (lambda: NaiveBayes(scorer="best"), "'adaptive' or 'textbook'"),
        (lambda: NaiveBayes(alpha=-1), "0 or more"),
        (lambda: NaiveBayes(max_tokens=0), "at least 1, got 0"),
        (lambda: NaiveBayes(fields={"a": "words"}), "category, number, text, vector, ignore"),
        (lambda: NaiveBayes().learn_one("some text", "x"), "must be a dict of features"),
        (lambda: NaiveBayes().learn_one({"a": object()}, "x"), "a string or a number"),
        (lambda: NaiveBayes().learn_one({"a": 1}, float("nan")), "label is missing"),
        (lambda: NaiveBayes().learn_many(pd.DataFrame({"a": [1]}), pd.Series([1, 2])), "1 rows"),
    ],
)
def test_an_invalid_argument_is_rejected_with_a_hint(invalid_call, expected_message):
    with pytest.raises((TypeError, ValueError), match=expected_message):
        invalid_call()


def test_an_invalid_row_does_not_discard_the_other_rows():
    model = NaiveBayes()
    for value, label in [(1, "low"), (10**400, "low"), (1000, "high")]:
        model.learn_one({"n": value}, label)

    with pytest.raises(ValueError, match="too large"):
        model.predict_one({"n": 1000})
    assert model.explain_one({"n": 1000}).learned == 2


def test_importing_the_package_loads_neither_river_nor_numba():
    code = "import sys, stream_nb; sys.exit(bool({'river', 'numba'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
