"""The benchmarks run, measure what `evaluate` measures, and reject incorrect consumers."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from river.naive_bayes import CategoricalNB

from benchmarks.consumers import NO_MODEL
from benchmarks.peers.learners import get_river_models
from benchmarks.streams import (
    MessageKind,
    generate_backlog,
    generate_tabular_stream,
    load_stream,
    write_temporary_file,
)
from benchmarks.trial import Trial
from benchmarks.workloads import accuracy, delay, swap


@pytest.fixture(scope="module")
def phishing():
    return load_stream("phishing", data_directory=None)


def test_throughput_compares_the_worker_with_a_peer(kafka):
    size_options = ["--streams=phishing", "--messages=2000", "--repeats=1"]
    consumer_options = ["--consumers", "stream-nb", "scikit-learn"]
    result = subprocess.run(
        [sys.executable, "-m", "benchmarks", "throughput", *size_options, *consumer_options],
        cwd=Path(__file__).parents[1],
        env=os.environ | {"TEST_KAFKA": kafka},
        capture_output=True,
        text=True,
    )

    assert result.returncode == 0, result.stderr
    assert "| phishing | stream-nb |" in result.stdout
    assert "≥ 2x" in result.stdout


def test_a_duplicate_or_missing_prediction_fails_the_run(kafka):
    stream = generate_tabular_stream(field_count=2, row_count=10)
    example, event = generate_backlog(stream, 2)
    event_without_output = example._replace(kind=MessageKind.EVENT)
    for messages, expected_error in [
        ([event, event], "duplicate or unexpected output"),
        ([event_without_output], "no output for 1 messages"),
    ]:
        trial = Trial(SimpleNamespace(kafka=kafka, profile=False), NO_MODEL, stream)
        with trial, pytest.raises(RuntimeError, match=expected_error):
            trial.warm_up(messages)


def test_late_label_accuracy_matches_evaluate(phishing):
    with write_temporary_file(phishing) as path:
        report = accuracy.evaluate_file(path, delay.LABEL_DELAY)
    is_example = np.zeros(len(phishing.rows), np.bool_)

    assert delay.score_predictions(phishing.rows, is_example).mean() == report.accuracy


def test_accuracy_drops_after_a_class_swap_and_recovers(phishing):
    [row] = swap.run_workload(SimpleNamespace(streams=[phishing])).rows
    _, initial_accuracy, _, final_accuracy, *_, target = row

    assert float(initial_accuracy) < float(final_accuracy) - 5
    assert target.endswith("met")


def test_the_cached_categorical_peer_predicts_the_same_as_river(phishing):
    create_model, _ = get_river_models(phishing)["Categorical"]
    cached_model = create_model()
    river_model = CategoricalNB()
    for features, label in phishing.rows[:100]:
        expected = river_model.predict_proba_one(features)
        assert cached_model.predict_proba_one(features) == pytest.approx(expected)
        cached_model.learn_one(features, label)
        river_model.learn_one(features, label)
