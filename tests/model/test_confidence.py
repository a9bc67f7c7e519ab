"""Novelty, costs, thresholds, and calibration on served predictions."""

import math
import random

import msgspec
import numpy as np
import pytest

from stream_nb.learner.offline import OfflineLearner
from stream_nb.model.model import Model
from stream_nb.model.steps import Action, make_steps
from stream_nb.model.weights import Weights
from stream_nb.settings import Settings
from tests.learner.streams import decode_messages
from tests.model.harness import ModelHarness
from tests.model.test_adaptive import make_tickets

TICKETS = make_tickets(1000)
KNOWN_TEXT = "w11 w12 w13 w14"
UNSEEN_TEXT = " ".join(f"x{index}" for index in range(12))


def get_confidence(harness, event):
    return max(harness.explain(event).probabilities.values())


def test_novelty_is_the_share_of_unseen_words():
    harness = ModelHarness(TICKETS, fields=(("text", "text"),))
    texts = (KNOWN_TEXT, f"{KNOWN_TEXT} {UNSEEN_TEXT}", UNSEEN_TEXT)

    novelties = [harness.explain({"text": text}).novelty for text in texts]

    assert novelties == pytest.approx([0, 12 / 16, 1])


def test_a_field_of_unique_ids_adds_almost_no_novelty_and_an_unknown_field_does():
    harness = ModelHarness(
        [(features | {"id": f"i{index}"}, label) for index, (features, label) in enumerate(TICKETS)]
    )

    assert harness.explain({"team": "t1", "id": "new"}).novelty < 0.02
    assert harness.explain({"team": "t1", "color": "red"}).novelty == pytest.approx(0.5, abs=0.01)


def test_a_value_that_is_known_in_another_form_is_not_novel():
    harness = ModelHarness([({"size": size}, str(size)) for size in (55, 70) * 20])

    assert harness.explain({"size": "55"}).novelty == 0
    assert harness.explain({"size": "5500"}).novelty == 1


def test_unseen_words_lower_the_confidence_of_the_adaptive_scorer_only():
    known = {"text": KNOWN_TEXT}
    novel = {"text": f"{KNOWN_TEXT} {UNSEEN_TEXT}"}
    adaptive = ModelHarness(TICKETS)
    textbook = ModelHarness(TICKETS, scorer="textbook")

    assert get_confidence(adaptive, novel) < 0.5 < 0.8 < get_confidence(adaptive, known)
    assert get_confidence(textbook, novel) == get_confidence(textbook, known)
    assert textbook.explain(novel).novelty == adaptive.explain(novel).novelty


def test_the_model_abstains_only_above_max_novelty():
    harness = ModelHarness(TICKETS, max_novelty=0.5)

    assert harness.predict({"text": f"{KNOWN_TEXT} x1"}) == "b"
    assert harness.predict({"text": f"{KNOWN_TEXT} {UNSEEN_TEXT}"}) == "novel"


@pytest.mark.parametrize("scorer", ["adaptive", "textbook"])
def test_a_cost_changes_the_prediction_and_not_the_probabilities(scorer):
    plain = ModelHarness(TICKETS, scorer=scorer, top=4)
    costly = ModelHarness(TICKETS, scorer=scorer, top=1, costs=(("d", 30.0), ("absent", 5.0)))

    probabilities = plain.scores.probabilities[100:]
    classes = plain.scores.classes[100:]
    costs = np.where(classes == plain.model.class_indexes["d"], 30, 1)
    ranks = np.argmax(probabilities * costs, axis=1)
    rows = np.arange(len(ranks))
    predictions = costly.scores.predictions[100:]
    assert ranks.max() >= 2
    assert predictions["predicted_class"].tolist() == classes[rows, ranks].tolist()
    assert predictions["confidence"].tolist() == probabilities[rows, ranks].tolist()
    assert costly.scores.probabilities[100:, 0].tolist() == probabilities[:, 0].tolist()


def test_evidence_adds_up_for_a_costly_prediction_of_a_novel_event():
    harness = ModelHarness(TICKETS, costs=(("d", 1000.0),), explain=50)
    event = {"team": "t1", "text": f"{KNOWN_TEXT} x1 x2 x3"}

    explanation = harness.explain(event)
    published_evidence = harness.score_event(event).get_evidence(0)

    probabilities = explanation.probabilities
    assert (explanation.prediction, next(iter(probabilities))) == ("d", "b")
    token_log_odds = math.log(probabilities["d"] / probabilities["b"])
    token_log_odds -= explanation.prior["d"] - explanation.prior["b"]
    for evidence in (explanation.evidence, published_evidence):
        assert sum(item.weight for item in evidence) == pytest.approx(token_log_odds, abs=1e-4)


def test_a_class_threshold_replaces_the_general_one():
    harness = ModelHarness(TICKETS, min_confidence=0.9, class_min_confidences=(("a", 0.6),))

    predictions = harness.scores.predictions[100:]
    is_a = predictions["predicted_class"] == harness.model.class_indexes["a"]
    should_abstain = predictions["confidence"] < np.where(is_a, 0.6, 0.9)
    assert (is_a & ~should_abstain & (predictions["confidence"] < 0.9)).any()
    assert (predictions["abstention"] != 0).tolist() == should_abstain.tolist()


def make_bursts(count):
    """Return examples whose only feature has a new, random label in each burst of 40."""
    rng = random.Random(0)
    examples = []
    while len(examples) < count:
        examples += [({"host": f"h{rng.randrange(20)}"}, rng.choice("ab"))] * 40
    return examples


def serve_with_late_labels(examples, delay, batch_size):
    """Return the learner, and the confidence and the correctness of each served prediction."""
    messages = []
    for index, (features, _) in enumerate(examples):
        messages.append({"id": index, "features": features})
        if index >= delay:
            messages.append({"id": index - delay, "label": examples[index - delay][1]})
    learner = OfflineLearner(Settings())
    predictions = []
    for start in range(0, len(messages), batch_size):
        for update in learner.learn(*decode_messages(messages[start : start + batch_size], start)):
            predictions += update.scores.predictions[update.event_steps].tolist()
    confidences, _, _, _, classes, *_ = zip(*predictions, strict=True)
    class_indexes = learner.model.class_indexes
    is_correct = np.equal(classes, [class_indexes[label] for _, label in examples])
    return learner, np.array(confidences), is_correct


@pytest.mark.parametrize("delay", [200, 4000])
def test_served_confidence_is_calibrated_although_the_stream_drifts_within_the_delay(delay):
    _, confidences, is_correct = serve_with_late_labels(make_bursts(20_000), delay, 10_000)

    assert is_correct[12_000:].mean() == pytest.approx(0.5, abs=0.08)
    assert confidences[delay + 200 : delay + 1000].mean() > 0.65
    assert max(window.mean() for window in np.split(confidences[16_000:], 4)) < 0.6


def test_calibration_does_not_depend_on_batch_boundaries_and_is_stored():
    examples = make_bursts(1200)
    learner, confidences, _ = serve_with_late_labels(examples, 100, 10_000)
    other_learner, other_confidences, _ = serve_with_late_labels(examples, 100, 130)
    weights = learner.model.dump_weights()

    assert confidences.tolist() == other_confidences.tolist()
    assert weights == other_learner.model.dump_weights()
    assert Weights.parse(weights).temperature[0] > 0.1
    other_learner.model.replace_weights(None)
    assert Weights.parse(other_learner.model.dump_weights()).temperature == (0, 0)
    other_learner.model.replace_weights(weights)
    assert other_learner.model.dump_weights() == weights


def test_immediate_labels_never_raise_the_temperature():
    weights = ModelHarness(make_bursts(2000)).model.dump_weights()

    assert Weights.parse(weights).temperature == (0, 0)


def test_weights_with_only_the_fields_of_format_1_load():
    harness = ModelHarness(TICKETS)
    delta = harness.model.build_delta()
    fields = msgspec.json.decode(delta.weights)
    del fields["temperature"], fields["unseen_rates"], fields["bin_values"]
    model = Model(Settings())

    model.apply_delta(msgspec.structs.replace(delta, weights=msgspec.json.encode(fields)))

    scores = model.run(harness.tokenize([{"team": "t1"}]), make_steps(Action.PREDICT, [0]))
    assert model.class_names[scores.classes[0, 0]] == harness.predict({"team": "t1"})
    expected_weights = Weights.parse(delta.weights).get_effective_weights()
    assert Weights.parse(model.dump_weights()).get_effective_weights() == expected_weights
