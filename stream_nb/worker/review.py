"""Active learning: uncertain and novel events, and a random sample, are sent to be labeled."""

import math
import time
from collections.abc import Callable

import msgspec
import numpy as np
from msgspec.structs import replace

from stream_nb.kafka.batch import OutputBatch
from stream_nb.learner.update import PendingUpdate
from stream_nb.messages.batch import MessageBatch
from stream_nb.messages.encoder import PredictionEncoder
from stream_nb.model.scores import NO_EVIDENCE, NOVEL, NOVELTY_THRESHOLD
from stream_nb.native.arrays import Float64Array, Int64Array, StructArray
from stream_nb.records.schema import OriginalMessage
from stream_nb.settings import Settings

#: A label for an event above this confidence adds little, however much of the rate is unused.
_MAX_UNCERTAIN_CONFIDENCE = 0.95
#: The random sample finds confident mistakes. It gets this fraction of the rate.
_RANDOM_RATE_FRACTION = 0.1
_MAX_RANDOM_EVENT_FRACTION = 0.01
_BURST_SECONDS = 5.0
#: The time constant of the moving averages of traffic and capacity.
_AVERAGING_SECONDS = 30.0
#: The confidence threshold is a quantile of this many recent events.
_QUANTILE_WINDOW = 4096


class TokenBucket:
    def __init__(self, rate: float, initial_tokens: float) -> None:
        self.rate = rate
        self._tokens = initial_tokens

    def take(self, candidates: Int64Array, elapsed_seconds: float) -> Int64Array:
        """Return as many of the first `candidates` as there are tokens for."""
        capacity = max(1.0, self.rate * _BURST_SECONDS)
        self._tokens = min(self._tokens + self.rate * elapsed_seconds, capacity)
        selected = candidates[: int(self._tokens)]
        self._tokens -= len(selected)
        return selected


class ReviewSelector:
    """Selects from each batch as it passes, so the selection commits with the predictions."""

    def __init__(self, rate: float, clock: Callable[[], float] = time.monotonic) -> None:
        uncertain_rate = rate * (1 - _RANDOM_RATE_FRACTION)
        random_rate = rate * _RANDOM_RATE_FRACTION
        self._average_capacity = max(1.0, uncertain_rate) if rate else 0.0
        self._average_traffic = 0.0
        self._uncertain_bucket = TokenBucket(uncertain_rate, self._average_capacity)
        self._random_bucket = TokenBucket(random_rate, random_rate)
        self._recent_confidences = np.empty(0)
        self._clock = clock
        self._selected_at = clock()
        self._generator = np.random.default_rng()

    def select(self, confidences: Float64Array) -> tuple[Int64Array, Int64Array]:
        """Return the indexes of uncertain events, least confident first, and of random ones."""
        now = self._clock()
        elapsed_seconds = now - self._selected_at
        self._selected_at = now
        is_sampled = self._generator.random(len(confidences)) < _MAX_RANDOM_EVENT_FRACTION
        sampled = self._generator.permutation(np.flatnonzero(is_sampled))
        random_indexes = self._random_bucket.take(sampled, elapsed_seconds)

        threshold = self._update_threshold(confidences, elapsed_seconds)
        is_uncertain = (confidences <= threshold) & (confidences < _MAX_UNCERTAIN_CONFIDENCE)
        is_uncertain[random_indexes] = False
        candidates = np.flatnonzero(is_uncertain)
        candidates = candidates[np.argsort(confidences[candidates])]
        return self._uncertain_bucket.take(candidates, elapsed_seconds), random_indexes

    def _update_threshold(self, confidences: Float64Array, elapsed_seconds: float) -> float:
        """Return the confidence below which there are about as many events as the rate allows."""
        decay = math.exp(-elapsed_seconds / _AVERAGING_SECONDS)
        added_capacity = self._uncertain_bucket.rate * _AVERAGING_SECONDS * (1 - decay)
        self._average_capacity = self._average_capacity * decay + added_capacity
        self._average_traffic = self._average_traffic * decay + len(confidences)
        recent = np.concatenate([self._recent_confidences[-_QUANTILE_WINDOW:], confidences])
        self._recent_confidences = recent
        rank = int(len(recent) * self._average_capacity / self._average_traffic)
        return float(np.partition(recent, rank)[rank]) if rank < len(recent) else 1.0


class ReviewSampler:
    def __init__(self, topic: str, settings: Settings, encoder: PredictionEncoder) -> None:
        self._topic = topic
        self._encoder = encoder
        self._selector = ReviewSelector(settings.review_rate)

    def build_batch(
        self, messages: MessageBatch, update: PendingUpdate, class_names: list[str]
    ) -> OutputBatch:
        """Return the selected predictions with their features. Adding a label makes an example."""
        should_publish = ~update.batch.is_replay[update.event_rows]
        if not should_publish.any():
            return OutputBatch.from_items(self._topic, [])
        steps = update.event_steps[should_publish]
        scores = update.scores
        confidences = _compute_review_confidences(scores.predictions[steps])
        uncertain_indexes, random_indexes = self._selector.select(confidences)
        selected = np.concatenate([uncertain_indexes, random_indexes])
        if not selected.size:
            return OutputBatch.from_items(self._topic, [])

        decoded = update.batch.decoded
        rows = update.event_rows[should_publish][selected]
        ids = decoded.ids.take(rows)
        predictions = self._encoder.encode(ids, scores, steps[selected], class_names)
        reasons = [b"uncertain"] * len(uncertain_indexes) + [b"random"] * len(random_indexes)
        values = [
            b'%b,"review":"%b","features":%b}' % (prediction[:-1], reason, features)
            for prediction, reason, features in zip(
                predictions, reasons, decoded.features.take(rows), strict=True
            )
        ]
        keys = messages.keys.take(decoded.message_indexes[rows])
        return OutputBatch.from_items(self._topic, values, keys, shrink=_shrink_review_message)


def _compute_review_confidences(predictions: StructArray) -> Float64Array:
    """Return the confidence by which each event is ranked. A novel event is always uncertain."""
    novelties = predictions["novelty"]
    confidences = predictions["confidence"] * (1 - novelties * (novelties > NOVELTY_THRESHOLD))
    return np.where(np.isin(predictions["abstention"], (NO_EVIDENCE, NOVEL)), 0.0, confidences)


def _shrink_review_message(message: OriginalMessage) -> OriginalMessage | None:
    """Drop the features, then the evidence, then the key. A label needs only the id."""
    fields = msgspec.json.decode(message.value or b"", type=dict[str, msgspec.Raw])
    if fields.pop("features", None) or fields.pop("evidence", None):
        return replace(message, value=msgspec.json.encode(fields))
    return replace(message, key=None) if message.key else None
