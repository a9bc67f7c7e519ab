"""The worker's Prometheus metrics, which are built from its running totals at each scrape."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from threading import Lock

import numpy as np
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from stream_nb.learner.batch import Outcome
from stream_nb.model.scores import ABSTENTION_REASONS, NOVELTY_THRESHOLD
from stream_nb.monitoring.health import Health
from stream_nb.native.arrays import Int64Array
from stream_nb.quality.counters import BASELINES, EVICTION_KINDS, LABEL_SOURCES, Counters

#: Upper bounds of the latency histogram's buckets, in seconds.
_BUCKETS = (0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 3600)

#: Each counter metric's label name and help text.
_COUNTER_DEFINITIONS = {
    "messages": ("outcome", "Input messages, by outcome."),
    "predictions": ("class", "Predictions published."),
    "abstentions": ("reason", "Events that got no prediction."),
    "novel_events": (None, f"Events with a novelty above {NOVELTY_THRESHOLD}."),
    "labeled_predictions": ("source", "Predictions and abstentions that got a label."),
    "dead_letters": ("reason", "Messages sent to the dead-letter topic."),
    "scored": ("class", "Labels scored, by true class."),
    "correct": ("class", "Labels that were predicted correctly, by true class."),
    "scored_as": ("class", "Labels scored, by predicted class."),
    # A class's series appear with their first counts, which rate() misses. These start at zero.
    "scores": ("result", "Labels scored, by whether the prediction was correct."),
    "baseline_correct": ("baseline", "Scored labels that a baseline predicted correctly."),
    "forgotten": ("kind", "Tokens, fields and ids evicted to stay within the limits."),
    "recovered_labels": (None, "Waiting labels whose evicted event was found in Kafka."),
    "drifts": (None, "Detected increases of the error rate."),
    "recoveries": (None, "Times that the worker discarded its batch and reloaded from Redis."),
}
_CLASS_METRICS = [name for name, (label, _) in _COUNTER_DEFINITIONS.items() if label == "class"]
#: The metric for the first element of a `Counters` key.
_METRIC_BY_COUNTER_KIND = {
    "outcome": "messages",
    "predicted": "predictions",
    "abstained": "abstentions",
    "labeled": "labeled_predictions",
    "dead_letter": "dead_letters",
    "baseline": "baseline_correct",
    "forgotten": "forgotten",
}
#: The label value shared by classes beyond `max_classes`, which appear when new classes replace
#: old ones. No class has an empty name.
_OVERFLOW_CLASS = ""
#: The key of the only series of a counter that has no label.
_NO_LABEL = ""


class Metrics(Collector):
    """A collector for one worker. Any thread may call its methods."""

    def __init__(
        self,
        model_name: str,
        max_classes: int,
        dead_letter_reasons: Iterable[str],
        health: Health | None = None,
    ) -> None:
        self._model_name = model_name
        self._max_classes = max_classes
        self._health = health or Health()
        initial_label_values = {
            "messages": [outcome.name.lower() for outcome in Outcome],
            "abstentions": [str(reason) for reason in ABSTENTION_REASONS[1:]],
            "labeled_predictions": list(LABEL_SOURCES),
            "dead_letters": list(dead_letter_reasons),
            "scores": ["right", "wrong"],
            "baseline_correct": list(BASELINES),
            "forgotten": list(EVICTION_KINDS),
            "recovered_labels": [_NO_LABEL],
            "novel_events": [_NO_LABEL],
            "drifts": [_NO_LABEL],
            "recoveries": [_NO_LABEL],
        }

        #: Guards the counters and the histogram. A gauge is replaced by one atomic assignment.
        self._lock = Lock()
        self._counts = {
            name: Counter(dict.fromkeys(initial_label_values.get(name, ()), 0))
            for name in _COUNTER_DEFINITIONS
        }
        self._latency_counts = np.zeros(len(_BUCKETS) + 1, np.int64)
        self._latency_sum = 0.0

        self._accuracy: float | None = None
        self._retention_seconds: float | None = None
        self._waiting_labels: tuple[int | None, float | None] = (None, None)
        self._last_commit_time = 0.0
        self._lag: Mapping[tuple[str, int], int] = {}

    @property
    def accuracy(self) -> float | None:
        return self._accuracy

    @property
    def total_lag(self) -> int:
        return sum(self._lag.values())

    @property
    def last_commit_time(self) -> float:
        """Unix time; 0 before the first commit."""
        return self._last_commit_time

    def set_accuracy(self, accuracy: float | None) -> None:
        """Set the accuracy gauge. None omits its sample."""
        self._accuracy = accuracy

    def set_retention_seconds(self, seconds: float | None) -> None:
        """Set the gauge of how long events stay in the record store. None omits its sample."""
        self._retention_seconds = seconds

    def set_waiting_labels(self, count: int | None, oldest_timestamp: float | None) -> None:
        """Set the model's waiting labels. A `count` of None omits both of their samples."""
        self._waiting_labels = (count, oldest_timestamp)

    def set_lag(self, lag: Mapping[tuple[str, int], int]) -> None:
        """Replace the consumer lag, by topic and partition. `lag` must not be modified later."""
        self._lag = lag

    def register_classes(self, class_names: Iterable[str]) -> None:
        """Create the series of `class_names` with the value zero, unless they exist."""
        with self._lock:
            for class_name in class_names:
                self._register_class(class_name)

    def record_commit(self, counters: Counters, timestamps: Int64Array) -> None:
        """Add a commit's `counters`, and the latencies since its messages' `timestamps` in ms."""
        commit_time = time.time()
        self._last_commit_time = commit_time
        latencies = np.maximum(commit_time - timestamps / 1000, 0)
        buckets = np.searchsorted(_BUCKETS, latencies)
        latency_counts = np.bincount(buckets, minlength=len(_BUCKETS) + 1)
        with self._lock:
            self._latency_counts += latency_counts
            self._latency_sum += float(latencies.sum())
            for (kind, *names), count in counters.items():
                if kind == "scored":
                    self._add_scored_labels(names[0], names[1], count)
                elif kind == "recovered":
                    self._counts["recovered_labels"][_NO_LABEL] += count
                elif kind == "novel":
                    self._counts["novel_events"][_NO_LABEL] += count
                elif kind in _METRIC_BY_COUNTER_KIND:
                    value = self._register_class(names[0]) if kind == "predicted" else names[0]
                    self._counts[_METRIC_BY_COUNTER_KIND[kind]][value] += count

    def record_drifts(self, count: int) -> None:
        with self._lock:
            self._counts["drifts"][_NO_LABEL] += count

    def record_recovery(self) -> None:
        with self._lock:
            self._counts["recoveries"][_NO_LABEL] += 1

    def collect(self) -> list[Metric]:
        with self._lock:
            return [*self._collect_counters(), self._collect_latency(), *self._collect_gauges()]

    def _register_class(self, class_name: str) -> str:
        """Return the label value of `class_name`, and create its series if they are missing."""
        registered = self._counts["scored"]
        if class_name in registered:
            return class_name
        label_value = class_name if len(registered) < self._max_classes else _OVERFLOW_CLASS
        for name in _CLASS_METRICS:
            self._counts[name].setdefault(label_value, 0)
        return label_value

    def _add_scored_labels(self, true_class: str, predicted_class: str, count: int) -> None:
        """Count `count` scored labels. `predicted_class` is empty if there was no prediction."""
        is_correct = predicted_class == true_class
        self._counts["scores"]["right" if is_correct else "wrong"] += count
        self._counts["scored"][self._register_class(true_class)] += count
        if predicted_class:
            self._counts["scored_as"][self._register_class(predicted_class)] += count
        if is_correct:
            self._counts["correct"][self._register_class(true_class)] += count

    def _collect_counters(self) -> Iterator[Metric]:
        for name, (label, help_text) in _COUNTER_DEFINITIONS.items():
            labels = ["model", label] if label else ["model"]
            family = CounterMetricFamily(f"stream_nb_{name}", help_text, labels=labels)
            for label_value, count in self._counts[name].items():
                family.add_metric([self._model_name, label_value][: len(labels)], count)
            yield family

    def _collect_latency(self) -> Metric:
        family = HistogramMetricFamily(
            "stream_nb_latency_seconds",
            "Time from a message's timestamp to its commit.",
            labels=["model"],
        )
        bounds = [*(str(float(bound)) for bound in _BUCKETS), "+Inf"]
        buckets = list(zip(bounds, np.cumsum(self._latency_counts).tolist(), strict=True))
        family.add_metric([self._model_name], buckets, self._latency_sum)
        return family

    def _collect_gauges(self) -> Iterator[Metric]:
        waiting_count, oldest_timestamp = self._waiting_labels
        waiting_age = None if waiting_count is None else 0.0
        if oldest_timestamp is not None:
            waiting_age = max(0.0, time.time() - oldest_timestamp)
        for name, value, help_text in (
            ("ready", int(self._health.is_ready), "1 while /readyz returns 200."),
            (
                "accuracy_ratio",
                self._accuracy,
                "Accuracy over this worker's last 1,000 scored labels.",
            ),
            (
                "remembered_seconds",
                self._retention_seconds,
                "How long event records stay in Redis.",
            ),
            ("waiting_labels", waiting_count, "The model's labels that wait to be learned."),
            ("waiting_label_age_seconds", waiting_age, "Age of the oldest waiting label."),
            (
                "last_commit_timestamp_seconds",
                self._last_commit_time,
                "Unix time of the last commit; 0 before the first.",
            ),
        ):
            family = GaugeMetricFamily(f"stream_nb_{name}", help_text, labels=["model"])
            if value is not None:
                family.add_metric([self._model_name], value)
            yield family
        lag_family = GaugeMetricFamily(
            "stream_nb_consumer_lag",
            "Offsets not yet committed.",
            labels=["model", "topic", "partition"],
        )
        for (topic, partition), lag in self._lag.items():
            lag_family.add_metric([self._model_name, topic, str(partition)], lag)
        yield lag_family
