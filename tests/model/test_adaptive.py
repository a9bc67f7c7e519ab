"""The default scorer: its formula, its accuracy, and its adaptation to drift."""

import json
import math
import random
from collections import Counter, defaultdict

import numpy as np
import pytest
from river import datasets

from stream_nb.learner.offline import OfflineLearner
from stream_nb.model.deltas import TableName
from stream_nb.model.steps import RECENT_WINDOW_SIZE, Action, make_steps
from stream_nb.model.weights import Weights
from stream_nb.quality.prequential import PrequentialMetrics
from stream_nb.settings import Settings
from stream_nb.tokenizer.token_types import TokenType
from stream_nb.tokenizer.tokenizer import Tokenizer
from tests.learner.streams import decode_messages
from tests.model.harness import ModelHarness


def make_tickets(count, seed=0):
    """Return examples of four classes, with an informative category, number and text."""
    rng = random.Random(seed)
    examples = []
    for _ in range(count):
        class_index = rng.choice([0, 0, 0, 1, 1, 2, 3])
        words = [
            f"w{rng.choice([class_index, rng.randrange(4)])}{rng.randrange(9)}" for _ in range(3)
        ]
        features = {
            "team": f"t{class_index if rng.random() < 0.5 else rng.randrange(4)}",
            "size": rng.gauss(10 + 3 * class_index, 4),
            "text": " ".join(words),
        }
        examples.append((features, "abcd"[class_index]))
    return examples


def swap_labels(examples):
    return [(features, {"a": "b", "b": "a"}.get(label, label)) for features, label in examples]


#: After these examples, every evidence component and class mixing are in use.
DRIFTED_EXAMPLES = make_tickets(1000) + swap_labels(make_tickets(300, seed=2))


def get_weights(harness):
    return Weights.parse(harness.model.build_delta().weights)


def list_tokens(features):
    return Tokenizer(Settings()).list_tokens(json.dumps(features).encode())


def compute_prior(examples, class_name):
    return (sum(label == class_name for _, label in examples) + 1) / (len(examples) + 4)


def test_evidence_follows_the_documented_formula():
    harness = ModelHarness(DRIFTED_EXAMPLES)
    event, _ = DRIFTED_EXAMPLES[-40]  # it has no novelty, which would scale the evidence
    window = DRIFTED_EXAMPLES[-RECENT_WINDOW_SIZE:]
    weights = get_weights(harness)
    effective_weights = weights.get_effective_weights()
    tables = defaultdict(Counter)
    for (table, token_name, class_name), value in harness.get_pending_entries().items():
        kind, token_type, field = TableName.parse(table)
        tables[kind, (field, token_type, token_name)][class_name] = value

    expected = defaultdict(Counter)
    long_term = defaultdict(Counter)
    for token in list_tokens(event):
        counts = tables["counts", token]
        mistakes = tables["mistakes", token]
        recent = Counter(label for features, label in window if token in list_tokens(features))
        class_names = counts.keys() | mistakes.keys()
        if not class_names:
            continue
        is_field_combination = token.token_type >= TokenType.FIELD_PAIR
        weighted_field = token.text.split("\t")[-2] if is_field_combination else token.field
        group_weights = effective_weights[weighted_field, token.token_type.external_name]
        is_combination = token.token_type >= TokenType.WORD_PAIR
        bin_row = 2 * math.ceil(math.log2(len(class_names))) + is_combination
        bin_weights = weights.bin_weights[7 * bin_row + int(math.log2(counts.total() + 1) / 2), 0]
        smoothing = 3 * math.sqrt(4) / (12 if is_field_combination else 1)
        field = token.field or "(pairs)"
        for name in class_names:
            rarity = len(class_names) ** -0.25
            prior = compute_prior(DRIFTED_EXAMPLES, name)
            recent_prior = compute_prior(window, name)
            balance = mistakes[name]
            components = {
                "all": rarity * math.log1p(counts[name] / (smoothing * prior)),
                "share": 3 * counts[name] / (counts.total() + 8),
                "recent": rarity * math.log1p(recent[name] / (2 * recent_prior)),
                "mistakes": rarity**2 * math.copysign(math.log1p(abs(balance)), balance),
            }
            if is_combination:
                components["recent"] = 0
            weighted = {
                key: group_weights[key] * bin_weight * value
                for (key, value), bin_weight in zip(components.items(), bin_weights, strict=True)
            }
            expected[field][name] += sum(weighted.values())
            long_term[field][name] += weighted["all"] + weighted["share"]

    assert weights.class_weights["mixing_weight"].max() > 0.2
    for name, parameters in zip(weights.class_names, weights.class_weights, strict=True):
        source_class = weights.class_names[parameters["source_position"] - 1]
        for field, scores in long_term.items():
            margin = scores[source_class] - scores[name]
            expected[field][name] += parameters["mixing_weight"] * margin

    explanation = harness.explain(event)
    assert explanation.fields.keys() == {"team", "size", "text", "(pairs)"}
    for field, scores in explanation.fields.items():
        assert scores == pytest.approx({name: expected[field][name] for name in "abcd"}, abs=0.02)


@pytest.mark.parametrize("scorer", ["adaptive", "textbook"])
def test_the_evidence_adds_up_to_the_published_prediction(scorer):
    harness = ModelHarness(DRIFTED_EXAMPLES, scorer=scorer, explain=3)
    for event, _ in make_tickets(20, seed=1):
        explanation = harness.explain(event)
        scores = harness.score_event(event)

        probabilities = explanation.probabilities
        first, second, *_ = probabilities
        log_odds = explanation.prior[first] - explanation.prior[second]
        log_odds += sum(evidence.weight for evidence in explanation.evidence)
        expected_log_odds = math.log(probabilities[first] / probabilities[second])
        assert log_odds == pytest.approx(expected_log_odds, abs=1e-4)
        assert scores.probabilities[0].tolist() == list(probabilities.values())
        published_weights = [evidence.weight for evidence in scores.get_evidence(0)]
        expected_weights = [evidence.weight for evidence in explanation.evidence[:3]]
        assert published_weights == pytest.approx(expected_weights, abs=1e-5)


def test_the_model_abstains_exactly_below_min_confidence():
    harness = ModelHarness(make_tickets(300), min_confidence=0.8)
    harness.learn(make_tickets(300, seed=1))

    is_below_threshold = harness.scores.probabilities[:, 0] < 0.8
    assert 0 < is_below_threshold.sum() < 300
    assert (harness.scores.abstentions != 0).tolist() == is_below_threshold.tolist()


@pytest.mark.parametrize(
    ("dataset_name", "min_accuracy"), [("Phishing", 0.895), ("ImageSegments", 0.92)]
)
def test_public_streams_are_learned_with_calibrated_confidence(dataset_name, min_accuracy):
    harness = ModelHarness()
    examples = [(features, str(label)) for features, label in getattr(datasets, dataset_name)()]

    accuracy = harness.learn(examples).mean()

    assert accuracy > min_accuracy
    assert harness.scores.probabilities[:, 0].mean() == pytest.approx(accuracy, abs=0.02)


def test_copies_of_a_field_do_not_make_the_model_overconfident():
    examples = [
        ({f"copy{index}": features["team"] for index in range(10)}, label)
        for features, label in make_tickets(3000)
    ]
    calibration_errors = {}
    for scorer in ("adaptive", "textbook"):
        harness = ModelHarness(scorer=scorer)
        accuracy = harness.learn(examples).mean()
        calibration_errors[scorer] = abs(harness.scores.probabilities[:, 0].mean() - accuracy)

    assert calibration_errors["adaptive"] < 0.03 < 0.3 < calibration_errors["textbook"]


def test_three_numbers_are_learned_in_combination():
    rng = random.Random(0)
    rows = [[rng.choice([0.5, 200]) for _ in range(3)] for _ in range(600)]

    is_correct = ModelHarness().learn(
        [(dict(zip("abc", row, strict=True)), str(row.count(200) % 2)) for row in rows]
    )

    assert is_correct[300:].mean() > 0.95


@pytest.mark.parametrize(
    ("learned", "inflected"), [("refunds please", "refunded"), ("возвраты товара", "возврату")]
)
def test_an_unseen_inflection_is_evidence_through_its_stem(learned, inflected):
    harness = ModelHarness([({"text": learned}, "billing"), ({"text": "it is down"}, "ops")] * 5)

    explanation = harness.explain({"text": inflected})

    assert explanation.prediction == "billing"
    assert [evidence.token for evidence in explanation.evidence] == [f"{inflected[:5]}*"]


def test_field_pairs_learn_exclusive_or():
    rng = random.Random(0)
    bits = [(rng.random() < 0.5, rng.random() < 0.5) for _ in range(600)]

    is_correct = ModelHarness().learn([({"a": a, "b": b}, str(a != b)) for a, b in bits])

    assert is_correct[300:].mean() > 0.95


@pytest.mark.parametrize("action", [Action.LEARN, Action.LEARN_LATE])
def test_accuracy_recovers_within_1000_labels_of_a_swap(action):
    harness = ModelHarness()
    initial_accuracy = harness.learn(make_tickets(20_000), action)[-2000:].mean()

    is_correct = harness.learn(swap_labels(make_tickets(1500, seed=1)), action)

    assert is_correct[:30].mean() < initial_accuracy - 0.3
    assert is_correct[1000:].mean() > initial_accuracy - 0.05


def test_mixing_ends_when_the_source_class_is_unlearned():
    examples = make_tickets(3000)
    harness = ModelHarness(examples)
    steps = harness.steps[harness.steps["class_index"] == harness.model.class_indexes["a"]]
    harness.learn(
        [(features, "renamed") for features, label in make_tickets(600, seed=1) if label == "a"]
    )

    def get_mixing_weight():
        weights = get_weights(harness)
        return weights.class_weights[weights.class_names.index("renamed")]["mixing_weight"]

    assert get_mixing_weight() > 0
    steps["action"] = Action.UNLEARN
    harness.model.run(harness.tokenize([features for features, _ in examples]), steps)

    assert get_mixing_weight() == 0
    assert harness.predict({"team": "t0", "text": "w01 w02"}) == "renamed"


def test_requesting_evidence_does_not_change_what_is_learned():
    with_evidence = ModelHarness(DRIFTED_EXAMPLES, explain=2)
    without_evidence = ModelHarness(DRIFTED_EXAMPLES)

    assert with_evidence.model.build_delta() == without_evidence.model.build_delta()


def test_a_swap_is_reported_as_drift_and_a_stationary_stream_is_not():
    learner = OfflineLearner(Settings())
    metrics = PrequentialMetrics()
    examples = make_tickets(5000) + swap_labels(make_tickets(500, seed=1))
    messages = [{"features": features, "label": label} for features, label in examples]
    drift_counts = []
    for start in range(0, len(messages), 500):
        [update] = learner.learn(*decode_messages(messages[start : start + 500], start))
        drift_counts.append(metrics.record(metrics.evaluate(update, learner.model.class_names)))

    assert sum(drift_counts[:-1]) == 0 < drift_counts[-1]


def test_late_labels_never_raise_the_recent_weight_and_decay_an_existing_one():
    examples = [({"a": "x"}, "ab"[index // 100 % 2]) for index in range(3000)]
    late_only = ModelHarness()
    pretrained = ModelHarness(examples)

    def get_recent_weights(harness):
        weights = get_weights(harness).get_effective_weights()
        return {group: components["recent"] for group, components in weights.items()}

    initial_weight = get_recent_weights(pretrained)["a", "value"]
    for harness in (late_only, pretrained):
        harness.learn(examples, Action.LEARN_LATE)

    assert set(get_recent_weights(late_only).values()) == {0}
    assert abs(get_recent_weights(pretrained)["a", "value"]) < initial_weight / 10


def test_unlearning_reverts_every_count_and_mistake():
    harness = ModelHarness(make_tickets(200))
    expected_entries = harness.get_pending_entries()
    expected_class_counts = harness.model.get_class_counts()
    examples = swap_labels(make_tickets(200, seed=1))
    harness.learn(examples)
    assert (harness.steps["negative_class"] >= 0).any()

    steps = harness.steps[np.random.default_rng(0).permutation(200)]
    steps["action"] = Action.UNLEARN
    harness.model.run(harness.tokenize([features for features, _ in examples]), steps)

    assert harness.get_pending_entries() == expected_entries
    assert harness.model.get_class_counts() == expected_class_counts


def test_a_replica_from_the_delta_and_the_recent_examples_predicts_the_same():
    original = ModelHarness(DRIFTED_EXAMPLES)
    replica = ModelHarness()
    replica.model.register_class("d")  # so that its class indexes differ
    replica.model.apply_delta(original.model.build_delta())
    window = DRIFTED_EXAMPLES[-RECENT_WINDOW_SIZE:]
    class_indexes = [replica.model.register_class(label) for _, label in window]
    rows = np.arange(RECENT_WINDOW_SIZE)
    steps = make_steps(Action.LEARN, rows, class_indexes, rows)
    replica.model.restore_window(replica.tokenize([features for features, _ in window]), steps)

    for event, _ in make_tickets(20, seed=1):
        assert replica.explain(event).scores == pytest.approx(original.explain(event).scores)
