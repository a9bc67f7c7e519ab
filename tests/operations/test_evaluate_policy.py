"""`stream-nb evaluate` with costs, thresholds and the default delay."""

import json

import pytest

from stream_nb.cli.app import execute_command
from stream_nb.operations.evaluate import evaluation
from tests.operations.test_evaluate import generate_noisy_examples


@pytest.fixture
def evaluate_file(tmp_path, capsys):
    """Evaluate 600 examples, and return the `--json` report, or else the printed text."""
    path = tmp_path / "rows.jsonl"
    path.write_text("\n".join(map(json.dumps, generate_noisy_examples(600))))

    def run_command(*options):
        assert execute_command(["evaluate", str(path), *options]) == 0
        output = capsys.readouterr().out
        return json.loads(output) if "--json" in options else output

    return run_command


@pytest.mark.parametrize("delay", ["0", "20"])
def test_a_cost_trades_precision_for_recall_and_lowers_the_mean_cost(evaluate_file, delay):
    plain = evaluate_file("--json", "--delay", delay)

    policy = evaluate_file("--json", "--delay", delay, "--cost", "c=10")["policy"]

    effect = policy["classes"]["c"]
    assert plain["policy"] is None
    assert effect["default_recall"] == pytest.approx(plain["classes"]["c"]["recall"], abs=0.02)
    assert effect["recall"] > effect["default_recall"] + 0.1
    assert effect["precision"] < effect["default_precision"]
    assert policy["mean_cost"] < policy["default_mean_cost"]


def test_a_class_threshold_lowers_only_that_classes_recall(evaluate_file):
    policy = evaluate_file("--json", "--min-confidence", "a=1")["policy"]

    assert policy["classes"]["a"]["recall"] == 0 < policy["classes"]["a"]["default_recall"]
    assert policy["classes"]["b"]["recall"] > policy["classes"]["b"]["default_recall"] - 0.01
    assert policy["coverage"] < 0.6


def test_the_text_report_shows_the_effects_and_warns_of_an_unknown_class(evaluate_file):
    output = evaluate_file("--cost", "typo=3", "--max-novelty", "0.5")

    assert "'typo'" in output
    assert "With labels 12 late" in output
    assert "Mean cost" in output


def test_the_default_late_result_equals_that_of_the_delay_option(evaluate_file, monkeypatch):
    late_labels = evaluate_file("--json")["late_labels"]
    delayed = evaluate_file("--json", "--delay", "12")

    assert late_labels == {key: delayed[key] for key in late_labels}
    assert delayed["late_labels"] is None
    monkeypatch.setattr(evaluation, "_MAX_LATE_ROWS", 100)
    assert evaluate_file("--json")["late_labels"]["examples"] == 100
