"""`table` and `predict`, on a model that a worker trained from Kafka and stored in Redis."""

import json
import math
import re
import subprocess
import sys

import pytest

from stream_nb.demo.streams import TENNIS_EVENT, TENNIS_EXAMPLES
from tests.support.worker import build_environment

TENNIS_FEATURES = json.dumps(TENNIS_EVENT["features"])
TEXTBOOK_OPTIONS = ("--scorer", "textbook", "--alpha", "0")


def normalize_lines(text):
    """Return the set of lines in `text`, with each run of whitespace collapsed."""
    return {" ".join(line.split()) for line in text.splitlines()}


def read_hashes(stack):
    """Return the model's hashes, except those that a worker's heartbeat writes."""
    keys = set(stack.redis.scan_iter(stack.get_key("*"), 10_000, "hash"))
    keys -= {stack.get_key("workers"), stack.get_key("history")}
    return {key: stack.redis.hgetall(key) for key in keys}


@pytest.fixture
def get_report(run_on_stack):
    """Run a command with --json, assert that it succeeds, and return the parsed report."""

    def run_command(*arguments):
        exit_status, stdout, stderr = run_on_stack(*arguments, "--json")
        assert (exit_status, stdout.count("\n")) == (0, 1), stderr
        return json.loads(stdout)

    return run_command


def test_play_tennis_gives_the_textbook_tables_and_prediction(
    train_model, run_on_stack, get_report, stack
):
    train_model(TENNIS_EXAMPLES)
    tables = get_report("table")
    assert tables["classes"] == {"yes": 9, "no": 5}
    assert tables["fields"]["outlook"] == {
        "sunny": {"yes": 2, "no": 3},
        "overcast": {"yes": 4},
        "rain": {"yes": 3, "no": 2},
    }
    assert tables["fields"]["wind"] == {"false": {"yes": 6, "no": 2}, "true": {"yes": 3, "no": 3}}
    assert set(tables["fields"]) == {"outlook", "temperature", "humidity", "wind"}
    _, stdout, _ = run_on_stack("table", "outlook")
    assert {"yes 9 9/14", "sunny 2 3 2/9 3/5", "overcast 4 0 4/9 0/5"} <= normalize_lines(stdout)
    assert "humidity" not in stdout

    initial_hashes = read_hashes(stack)
    prediction = get_report("predict", TENNIS_FEATURES, *TEXTBOOK_OPTIONS)
    assert prediction | {"evidence": None} == {
        "id": None,
        "prediction": "no",
        "confidence": 0.7954,
        "probabilities": {"no": 0.7954, "yes": 0.2046},
        "novelty": 0,
        "model": stack.model,
        "learned": 14,
        "evidence": None,
    }
    assert len(prediction["evidence"]) == 4
    assert prediction["evidence"][0] == pytest.approx(
        {"field": "outlook", "token": "sunny", "weight": math.log((3 / 5) / (2 / 9))}
    )
    assert len(get_report("predict", TENNIS_FEATURES, "--explain", 1)["evidence"]) == 1
    _, stdout, _ = run_on_stack("predict", TENNIS_FEATURES, *TEXTBOOK_OPTIONS)
    assert {
        "prior 0.3571 0.6429",
        "outlook 0.6 0.2222",
        "product 0.02057 0.005291",
        "posterior 0.7954 0.2046",
    } <= normalize_lines(stdout)
    prediction = get_report("predict", '{"outlook": "Overcast"}', *TEXTBOOK_OPTIONS)
    assert prediction["probabilities"] == {"yes": 1, "no": 0}
    assert get_report("predict", '{"sky": "green"}')["reason"] == "no-evidence"
    assert 'without the "features"' in run_on_stack("predict", json.dumps(TENNIS_EVENT))[1]
    assert run_on_stack("table", "OUTLOOK") == run_on_stack("table", "outlook")
    assert "Did you mean 'outlook'?" in run_on_stack("table", "outlok")[2]
    assert read_hashes(stack) == initial_hashes


def test_words_numbers_and_many_classes_are_printed_as_escaped_text(
    train_model, run_on_stack, get_report, stack
):
    unsafe_name = "[red]\x1b[2J\tx"
    labels = [unsafe_name, *"abcde"]
    examples = [
        {
            "features": {
                "text": f"hello w{index}",
                "size": 3 * index,
                "code": index,
                unsafe_name: "x",
            },
            "label": label,
        }
        for index, label in enumerate(labels)
    ]
    features = {"text": "hello there", "size": 100, "code": "3"}
    train_model([*examples, {"id": "e", "features": features}], fields=(("code", "category"),))
    tables = get_report("table")
    assert tables["words"]["text"]["hello"] == dict.fromkeys(labels, 1)
    assert tables["totals"]["words"]["text"] == dict.fromkeys(labels, 2)
    assert list(tables["ranges"]["size"])[:4] == ["0", "3 to 3.5", "6 to 7", "8 to 10"]
    truncated_tables = get_report("table", "text", "--rows", 1)
    assert list(truncated_tables["words"]["text"]) == ["hello"]
    assert truncated_tables["distinct"]["words"] == {"text": 7}

    [published] = stack.read_predictions(1)
    # `predict` takes the --field rules from the stored model.
    prediction = get_report("predict", json.dumps(features))
    assert prediction == published | {"id": None, "evidence": prediction["evidence"]}
    for arguments in (["table"], ["predict", json.dumps({unsafe_name: "x", "size": 0})]):
        _, stdout, _ = run_on_stack(*arguments)
        assert r"[red]\x1b[2J\tx" in stdout
        assert not re.search("[\x1b\t]", stdout)


def test_characters_outside_the_output_encoding_are_escaped(train_model, stack):
    train_model([{"features": {"a": "x"}, "label": "café"}])
    env = build_environment(stack.get_environment() | {"PYTHONIOENCODING": "ascii"})
    command = [sys.executable, "-m", "stream_nb", "table"]
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    assert r"caf\xe9" in result.stdout


@pytest.mark.parametrize("features", ["{oops", "[1]", '{}, "label": "x"', "", '{"a": "\udcff"}'])
def test_invalid_features_are_rejected_before_connecting_to_redis(run_cli, features, tmp_path):
    redis_url = f"unix://{tmp_path}/missing.sock"
    exit_status, stdout, stderr = run_cli("predict", features, "--redis", redis_url)
    assert (exit_status, stdout, stderr.count("\n")) == (2, "", 1)
    assert "one JSON object" in stderr


def test_a_missing_model_is_reported_with_a_hint(run_on_stack):
    for arguments in (["table"], ["predict", "{}"]):
        exit_status, stdout, stderr = run_on_stack(*arguments, "--json")
        assert (exit_status, stdout) == (1, "")
        assert "Check --model" in stderr
