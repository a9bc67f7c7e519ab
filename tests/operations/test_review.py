"""`--review`."""

import json
from unittest import mock

import numpy as np
import pytest

from stream_nb.worker.review import ReviewSelector
from tests.operations.tickets import generate_tickets, produce_and_wait


def select_confidences(rate, confidences, batch_size, duration):
    """Return the confidences of the events that are selected as uncertain, and at random.

    The batches arrive at a constant rate over `duration` simulated seconds.
    """
    batches = confidences.reshape(-1, batch_size)
    clock = iter(np.linspace(0, duration, len(batches) + 1)).__next__
    with mock.patch("numpy.random.default_rng", return_value=np.random.default_rng(1)):
        selector = ReviewSelector(rate, clock)
    selections = [[batch[rows] for rows in selector.select(batch)] for batch in batches]
    return [np.concatenate(selected) for selected in zip(*selections, strict=True)]


@pytest.mark.parametrize("batch_size", [1, 50, 1000])
def test_least_confident_events_are_selected_within_the_rate_at_any_batch_size(batch_size):
    confidences = np.random.default_rng(2).uniform(0.5, 1, 20_000)
    uncertain, sampled = select_confidences(2, confidences, batch_size, duration=100)
    assert 120 < len(uncertain) + len(sampled) <= 2 * 101
    assert np.quantile(uncertain, 0.95) < np.quantile(confidences, 0.02)
    assert 10 < len(sampled) <= 21
    assert sampled.mean() > 0.65


def test_confident_predictions_are_selected_only_at_random():
    uncertain, sampled = select_confidences(1000, np.full(10_000, 0.99), 100, duration=100)
    assert len(uncertain) == 0
    assert 50 < len(sampled) < 150


def test_rate_of_zero_selects_nothing():
    uncertain, sampled = select_confidences(0, np.zeros(1000), 10, duration=100)
    assert len(uncertain) == len(sampled) == 0


def test_review_message_with_a_label_is_a_training_example(stack):
    review_topic = stack.create_topic("review")
    worker = stack.start_worker("--review", review_topic, "--review-rate", "100")
    produce_and_wait(stack, generate_tickets("a", 600))
    typical_event = {"features": {"text": "invoice refund charge card", "channel": "mail"}}
    novel_event = {"id": "novel", "features": {"text": "quince"}}
    produce_and_wait(stack, [typical_event] * 100 + [novel_event])

    messages = stack.read_topic(review_topic, min_count=1)
    reviews = [json.loads(message.value()) for message in messages]
    [novel_review] = [
        review for review in reviews if review["review"] == "uncertain" or review["id"] == "novel"
    ]
    assert novel_review["id"] == "novel"
    assert novel_review["features"] == {"text": "quince"}
    assert novel_review["reason"] == "no-evidence"
    produce_and_wait(stack, [novel_review | {"label": "fruit"}])
    assert stack.read_class_counts()["fruit"] == 1
    worker.wait_until(lambda: worker.get_metric("scored_total", **{"class": "fruit"}) == 1)


def test_a_novel_event_is_reviewed_counted_and_refused_above_max_novelty(stack):
    review_topic = stack.create_topic("review")
    options = ("--review", review_topic, "--review-rate", "100", "--max-novelty", "0.5")
    worker = stack.start_worker(*options)
    produce_and_wait(stack, generate_tickets("a", 600))
    texts = ["invoice refund charge card", "invoice refund one two six ten"]
    produce_and_wait(stack, [{"id": text, "features": {"text": text}} for text in texts])

    reviews = [
        json.loads(message.value()) for message in stack.read_topic(review_topic, min_count=1)
    ]
    [review] = [review for review in reviews if review["id"] == texts[1]]
    assert (review["prediction"], review["reason"]) == (None, "novel")
    assert review["novelty"] == pytest.approx(4 / 6, abs=0.03)
    worker.wait_until(lambda: worker.get_metric("novel_events_total") == 1)
