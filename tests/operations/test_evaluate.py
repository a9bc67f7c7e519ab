"""`stream-nb evaluate`, from the file to the report."""

import json
import random

import numpy as np
import pytest
from sklearn import metrics

from stream_nb import NaiveBayes
from stream_nb.cli.app import execute_command
from stream_nb.demo.streams import TENNIS_EXAMPLES
from stream_nb.files import chunks


@pytest.fixture
def run_evaluate(tmp_path, capsys):
    """Evaluate CSV text or a list of messages, and return the exit status, stdout and stderr."""

    def run_command(content, *options):
        is_csv = isinstance(content, str)
        path = tmp_path / ("rows.csv" if is_csv else "rows.jsonl")
        path.write_text(content if is_csv else "\n".join(map(json.dumps, content)))
        return execute_command(["evaluate", str(path), *map(str, options)]), *capsys.readouterr()

    return run_command


@pytest.fixture
def get_evaluation(run_evaluate):
    """Run an evaluation that must succeed, and return its `--json` report."""

    def run_json_command(content, *options):
        exit_status, stdout, stderr = run_evaluate(content, "--json", *options)
        assert exit_status == 0, stderr
        return json.loads(stdout)

    return run_json_command


def generate_noisy_examples(count, **field_factories):
    """Return examples of three classes, whose `hint` field is the label two times in three.

    Each of `field_factories` computes one more field from an example's index and label.
    """
    rng = random.Random(0)
    examples = []
    for index in range(count):
        label = rng.choice("aaabbc")
        features = {"hint": rng.choice([label, rng.choice("abc")]), "load": rng.random()}
        features |= {name: factory(index, label) for name, factory in field_factories.items()}
        examples.append({"id": index, "features": features, "label": label})
    return examples


def test_every_metric_matches_scikit_learn(get_evaluation, monkeypatch):
    monkeypatch.setattr(chunks, "MAX_CHUNK_ROWS", 70)
    examples = generate_noisy_examples(400)
    class_names = list("abc")
    model = NaiveBayes()
    distributions = []
    for example in examples:
        distributions.append(model.predict_proba_one(example["features"]))
        model.learn_one(example["features"], example["label"])
    labels = [example["label"] for example in examples]
    predictions = [next(iter(distribution), "") for distribution in distributions]
    is_correct = np.equal(labels, predictions)
    confidences = np.array(
        [max(distribution.values(), default=0) for distribution in distributions]
    )

    report = get_evaluation(examples, "--min-confidence", 0.65)

    assert report["examples"] == 400
    assert report["accuracy"] == is_correct.mean()

    scores = metrics.precision_recall_fscore_support(
        labels, predictions, labels=class_names, average=None
    )
    keys = ("precision", "recall", "f1", "examples")
    for class_name, *expected in zip(class_names, *scores, strict=True):
        assert [report["classes"][class_name][key] for key in keys] == pytest.approx(expected)
    assert report["macro_f1"] == pytest.approx(scores[2].mean())

    known_class_rows = [row for row in range(400) if labels[row] in distributions[row]]
    expected_log_loss = metrics.log_loss(
        [labels[row] for row in known_class_rows],
        [[distributions[row].get(name, 0) for name in class_names] for row in known_class_rows],
    )
    assert report["log_loss"] == pytest.approx(expected_log_loss)

    # With fewer than two classes, a worker publishes no class and the confidence 0.
    is_trained = np.array([len(distribution) > 1 for distribution in distributions])
    confidences *= is_trained
    bin_masks = [np.minimum(confidences * 10, 9).astype(int) == index for index in range(10)]
    expected_calibration_error = sum(
        mask.mean() * abs((is_correct & is_trained)[mask].mean() - confidences[mask].mean())
        for mask in bin_masks
        if mask.any()
    )
    assert report["calibration_error"] == pytest.approx(expected_calibration_error)

    confusion_matrix = metrics.confusion_matrix(labels, predictions, labels=class_names)
    assert report["confusions"][0]["examples"] == (confusion_matrix * (1 - np.eye(3))).max()

    covered_rows = [
        row for row in range(400) if confidences[row] >= 0.65 and len(distributions[row]) > 1
    ]
    expected_coverage = {
        "min_confidence": 0.65,
        "coverage": len(covered_rows) / 400,
        "accuracy": is_correct[covered_rows].mean(),
    }
    assert expected_coverage in report["coverage"]
    assert report["learning_curve"][-1] == {"examples": 400, "accuracy": is_correct[-40:].mean()}


def test_csv_gets_the_same_report_as_the_equivalent_messages(get_evaluation):
    header = ",".join([*TENNIS_EXAMPLES[0]["features"], "play"])
    lines = [
        ",".join(map(str, [*example["features"].values(), example["label"]]))
        for example in TENNIS_EXAMPLES
    ]

    report = get_evaluation("\n".join([header, *lines]), "--label-at", "play")

    assert report == get_evaluation(TENNIS_EXAMPLES)
    class_counts = {name: score["examples"] for name, score in report["classes"].items()}
    assert class_counts == {"yes": 9, "no": 5}


def test_decimal_option_sets_the_decimal_mark_of_a_csv(get_evaluation):
    csv_text = "size;label\n" + "1,250;small\n9,500;large\n" * 5

    assert get_evaluation(csv_text, "--decimal", ",")["fields"]["size"]["tokens"] == 6
    # Integers also get a token for the exact value.
    assert get_evaluation(csv_text, "--decimal", ".")["fields"]["size"]["tokens"] == 8


@pytest.mark.parametrize("delay", [1, 7, 90])
def test_delay_is_equivalent_to_sending_each_label_later(get_evaluation, monkeypatch, delay):
    monkeypatch.setattr(chunks, "MAX_CHUNK_ROWS", 50)
    examples = generate_noisy_examples(300)
    interleaved = []
    for index in range(300 + delay):
        if index < 300:
            interleaved.append({"id": index, "features": examples[index]["features"]})
        if index >= delay:
            interleaved.append({"id": index - delay, "label": examples[index - delay]["label"]})

    delayed_report = get_evaluation(examples, "--delay", delay)
    interleaved_report = get_evaluation(interleaved)

    for key in ("examples", "accuracy", "classes", "coverage"):
        assert delayed_report[key] == interleaved_report[key]
    assert delayed_report["coverage"][0]["coverage"] < 1 - delay / 300
    assert 0.5 < delayed_report["log_loss"] < 2
    assert delayed_report["unscored"] == {}
    assert interleaved_report["unscored"] == {"predicted": 300}


def test_delay_also_applies_to_the_baselines(get_evaluation):
    examples = [{"features": {"a": "x"}, "label": label} for label in "ab" * 10]

    assert get_evaluation(examples)["baselines"] == {"majority": 9 / 20, "last-label": 0}
    assert get_evaluation(examples, "--delay", 1)["baselines"]["last-label"] == 18 / 20
    assert get_evaluation(examples, "--delay", 99)["accuracy"] == 0


@pytest.mark.parametrize("delay", [0, 5])
def test_each_distinct_example_is_scored_once_and_other_rows_are_counted(get_evaluation, delay):
    examples = [example | {"id": "same"} for example in generate_noisy_examples(30)]
    unscored_rows = [examples[-1], {"features": {"hint": "a"}}, {"features": 3}]

    report = get_evaluation(examples + unscored_rows, "--delay", delay, "--id-scope", "event")

    assert report["examples"] == 30
    assert report["unscored"] == {"duplicate": 1, "predicted": 1, "dead_lettered": 1}
    [row_error] = report["bad_rows"]
    assert row_error.startswith("line 33:")


def test_reused_id_is_one_entity_and_gets_a_hint(run_evaluate):
    examples = [example | {"id": "same"} for example in generate_noisy_examples(30)]

    assert "--id-scope event" in run_evaluate(examples)[1]
    assert "--id-scope" not in run_evaluate(examples, "--id-scope", "event")[1]


def test_only_ids_and_label_leaks_get_a_field_warning(get_evaluation):
    rng = random.Random(1)
    examples = generate_noisy_examples(
        600,
        request=lambda index, label: f"r-{rng.random()}",
        row=lambda index, label: index,
        queue=lambda index, label: f"queue-{label}",
        price=lambda index, label: rng.randrange(10**6),
        note=lambda index, label: f"call {rng.random()} today",
        payee=lambda index, label: f"{rng.choice(['rail', 'pizza'])}.example*{index:06x}",
    )

    fields = get_evaluation(examples)["fields"]

    assert {name: (*field["read_as"], field["warning"]) for name, field in fields.items()} == {
        "hint": ("category", None),
        "load": ("number", None),
        "request": ("category", "looks-like-an-id"),
        "row": ("number", "looks-like-an-id"),
        "queue": ("category", "gives-the-label-away"),
        "price": ("number", None),
        "note": ("text", None),
        "payee": ("text", None),
    }


def test_field_that_only_a_rare_class_has_is_a_label_leak(run_evaluate):
    examples = [{"features": {"shop": f"s{index % 7}"}, "label": "fine"} for index in range(2000)]
    for example in examples[50::150]:
        example["features"]["chargeback"] = True
        example["label"] = "fraud"

    assert "'chargeback' leaks the label" in run_evaluate(examples)[1]
    assert "Warning" not in run_evaluate(examples, "--field", "chargeback:ignore")[1]


def test_file_sorted_by_label_gets_a_warning(run_evaluate):
    examples = sorted(generate_noisy_examples(300), key=lambda example: example["label"])

    assert "sorted by label" in run_evaluate(examples)[1]


def test_printed_report_shows_labels_as_plain_text(run_evaluate):
    examples = [
        example | {"label": f"[red]{example['label']}\x1b[2J"}
        for example in generate_noisy_examples(100)
    ]

    exit_status, stdout, _ = run_evaluate(examples)

    assert exit_status == 0
    assert "[red]a" in stdout
    assert "\x1b" not in stdout
    for title in ("Accuracy", "Learning curve", "Precision", "confusions", "Coverage", "Read as"):
        assert title in stdout


@pytest.mark.parametrize(
    ("content", "options", "expected_hint"),
    [
        ([{"features": {"a": 1}}], [], "--label-at"),
        ([{"id": 1, "label": "x"}], [], "--features-at"),
        ([{"features": {"a": 1}, "label": "x"}], ["--classes", "y,z"], "line 1: the label 'x'"),
        ([{"features": {"a": 1}, "label": "x"}], ["--delay", "-1"], "not an integer"),
    ],
)
def test_nothing_to_score_is_a_one_line_error_with_a_hint(
    run_evaluate, content, options, expected_hint
):
    exit_status, stdout, stderr = run_evaluate(content, *options)

    assert (exit_status, stdout, stderr.count("\n")) == (2, "", 1)
    assert expected_hint in stderr
