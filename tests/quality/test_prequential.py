import random
from collections import Counter
from typing import NamedTuple

from stream_nb.learner.offline import OfflineLearner
from stream_nb.quality.prequential import PrequentialMetrics
from stream_nb.settings import Settings
from tests.learner.streams import decode_messages, make_example


class StreamResult(NamedTuple):
    counters: Counter
    drift_count: int
    metrics: PrequentialMetrics


def evaluate_stream(pairs, metrics=None):
    """Learn and evaluate the (value, label) `pairs` in batches of 100."""
    learner = OfflineLearner(Settings())
    metrics = metrics or PrequentialMetrics()
    counters = Counter()
    drift_count = 0
    messages = [make_example(str(index), *pair) for index, pair in enumerate(pairs)]
    for start in range(0, len(messages), 100):
        for update in learner.learn(*decode_messages(messages[start : start + 100])):
            # A rejected commit evaluates its update twice.
            discarded_report = metrics.evaluate(update, learner.model.class_names)
            report = metrics.evaluate(update, learner.model.class_names)
            assert report.counters == discarded_report.counters
            counters.update(report.counters)
            drift_count += metrics.record(report)
    return StreamResult(counters, drift_count, metrics)


def test_baselines_predict_the_most_frequent_label_and_the_last_label():
    counters = evaluate_stream(("x", label) for label in "aababbba").counters

    assert counters["baseline", "majority"] == 2
    assert counters["baseline", "last-label"] == 3


def test_new_class_counts_seed_the_majority_baseline_and_keep_the_accuracy():
    metrics = evaluate_stream([("x", "a")] * 4).metrics

    replacement = metrics.with_class_counts({"b": 10})

    assert replacement.accuracy == 0.75
    counters = evaluate_stream([("x", label) for label in "bbba"], replacement).counters
    assert counters["baseline", "majority"] == 3


def test_drift_is_reported_when_errors_rise_but_not_when_they_fall(caplog):
    generator = random.Random(0)
    values = [generator.choice(range(300)) for _ in range(6000)]
    learnable_pairs = [(str(value), "ab"[value % 2]) for value in values]
    noise_pairs = [(str(generator.choice(range(300))), generator.choice("ab")) for _ in range(1000)]

    result = evaluate_stream(learnable_pairs)
    assert result.drift_count == 0
    assert result.metrics.accuracy > 0.99

    result = evaluate_stream(learnable_pairs + noise_pairs)
    assert result.drift_count >= 1
    assert result.metrics.accuracy < 0.6
    assert "Drift: errors rose" in caplog.text
