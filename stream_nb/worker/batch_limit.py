"""How many messages a batch may have, so that its outputs fit in memory and in a transaction."""

import math

from stream_nb.settings import Settings

_MAX_OUTPUT_BYTES = 32 * 2**20
#: Estimates of a prediction's size: its fixed part, and each class or piece of evidence in it.
_PREDICTION_BYTES = 128
_ITEM_BYTES = 96
#: A batch should be published in this fraction of the transaction timeout. A quota delays the
#: requests after the one that exceeded it, so the margin is wide.
_TARGET_TIMEOUT_FRACTION = 0.2
_GROWTH_FACTOR = 1.5
#: On a slow broker, a publication misses the target whatever its size. Batches therefore shrink
#: below this many messages only near the timeout, and grow back within half of it.
_MIN_EFFICIENT_MESSAGES = 1000
_NEAR_TIMEOUT_FRACTION = 0.8
_TARGET_EMBEDDING_SECONDS = 0.5
#: After cheap messages, such as labels, a batch of long texts still takes only a few seconds.
_MAX_EMBEDDED_MESSAGES = 128


class BatchLimit:
    """The committer stage adjusts it. The consumer stage only reads `max_messages`."""

    def __init__(self, settings: Settings, publish_timeout: float) -> None:
        item_count = min(settings.top, settings.max_classes) + settings.explain
        self._ceiling = math.ceil(
            _MAX_OUTPUT_BYTES / (_PREDICTION_BYTES + item_count * _ITEM_BYTES)
        )
        self._max_messages = self._ceiling
        self._timeout = publish_timeout
        self._target_seconds = publish_timeout * _TARGET_TIMEOUT_FRACTION

    @property
    def max_messages(self) -> int:
        return self._max_messages

    def record_publication(self, message_count: int, seconds: float) -> None:
        """Adapt to how long it took to publish, or fail to publish, a batch's outputs."""
        grown_count = math.ceil(message_count * _GROWTH_FACTOR)
        limit = self._max_messages
        if seconds > self._target_seconds and message_count:
            is_near_timeout = seconds > self._timeout * _NEAR_TIMEOUT_FRACTION
            affordable_count = math.ceil(message_count * self._target_seconds / seconds)
            min_count = 1 if is_near_timeout else _MIN_EFFICIENT_MESSAGES
            limit = min(limit, max(affordable_count, min_count))
        if seconds < self._target_seconds / 2:
            limit = max(limit, grown_count)
        elif seconds < self._timeout / 2:
            limit = max(limit, min(grown_count, _MIN_EFFICIENT_MESSAGES))
        self._max_messages = min(limit, self._ceiling)


class EmbeddingLimit:
    """Bounds the time for which embedding keeps the consumer stage from polling.

    Embedding precedes the batch's transaction, so it cannot make that time out.
    """

    def __init__(self) -> None:
        self._max_messages = 1

    @property
    def max_messages(self) -> int:
        return self._max_messages

    def record_batch(self, message_count: int, seconds: float) -> None:
        """Adapt to how long it took to embed a batch."""
        if seconds > _TARGET_EMBEDDING_SECONDS:
            self._max_messages = max(int(message_count * _TARGET_EMBEDDING_SECONDS / seconds), 1)
        elif seconds < _TARGET_EMBEDDING_SECONDS / 2:
            grown_count = min(2 * message_count, _MAX_EMBEDDED_MESSAGES)
            self._max_messages = max(self._max_messages, grown_count)
