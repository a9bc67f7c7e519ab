"""Chooses each prediction's topic: --output, unless `promote` has swapped it for another."""

import logging
import time
from collections.abc import Iterator

import numpy as np

from stream_nb.errors import FatalError, RetriableError
from stream_nb.kafka.batch import OutputBatch, index_partitions, parse_partition
from stream_nb.kafka.clients import REQUEST_TIMEOUT
from stream_nb.kafka.promotions import (
    DECISION_DELAY,
    LEASE_SECONDS,
    PROMOTIONS_TOPIC,
    Decision,
    ModelIdentity,
    PromotionLog,
)
from stream_nb.kafka.scanner import TopicScanner
from stream_nb.messages.batch import MessageBatch
from stream_nb.native.arrays import Int64Array
from stream_nb.settings import Settings
from stream_nb.store.client import ModelStore
from stream_nb.store.registration import (
    Registration,
    get_registration_key,
    read_registration,
    write_registration,
)

logger = logging.getLogger(__name__)

_RETRY_INTERVAL = 0.2


class OutputRouter:
    """Belongs to the learner stage from one recovery to the next. See kafka/promotions.py."""

    def __init__(self, settings: Settings, scanner: TopicScanner, store: ModelStore) -> None:
        self._settings = settings
        self._scanner = scanner
        self._store = store
        self._log = PromotionLog(settings, scanner)
        self._model = ModelIdentity(settings.model, store.require_snapshot().instance_id)
        self._registration = read_registration(store, self._model.instance_id)
        self._topic_ids: dict[str, str] = {}
        #: One more topic than decisions: each decision leads to the next topic.
        self._topics = [settings.output]
        self._decisions: list[Decision] = []
        self._lease_end = 0.0
        self._renew_lease()

    def route_predictions(
        self, predictions: OutputBatch, messages: MessageBatch, message_indexes: Int64Array
    ) -> Iterator[OutputBatch]:
        """Split `predictions`, which answer those `messages`, by topic and without reordering."""
        if len(predictions) and time.monotonic() >= self._lease_end:
            self._renew_lease()
        if not self._decisions:
            yield predictions
            return
        names, partition_indexes = index_partitions(messages)
        topic_indexes = np.zeros(len(messages), np.int64)
        for topic_index, decision in enumerate(self._decisions, 1):
            offsets = np.array([self._get_offset(decision, name) for name in names], np.int64)
            topic_indexes[messages.offsets >= offsets[partition_indexes]] = topic_index
        topic_indexes = topic_indexes[message_indexes]
        for topic_index in np.flatnonzero(np.bincount(topic_indexes)).tolist():
            rows = np.flatnonzero(topic_indexes == topic_index)
            yield OutputBatch(
                self._topics[topic_index],
                predictions.values.take(rows),
                predictions.keys.take(rows),
                predictions.headers.take(rows),
                predictions.shrink,
            )

    def _get_offset(self, decision: Decision, partition_name: str) -> int:
        topic, _ = parse_partition(partition_name)
        topic_ids = {decision.topic_ids.get(topic), self._topic_ids.get(topic)} - {None}
        is_recreated = len(topic_ids) > 1
        return 0 if is_recreated else decision.offsets.get(partition_name, 0)

    def _renew_lease(self) -> None:
        """Afterwards, the routes are final for all input that was read before this call."""
        started_at = time.monotonic()
        self._refresh_log()
        promotions = self._log.get_effective_promotions(self._model, self._settings.output)
        self._validate_log({promotion.proposal.id for promotion in promotions})
        if promotions:
            try:
                # The command decides, unless it has died.
                decisions = [
                    self._log.resolve_decision(item, DECISION_DELAY) for item in promotions
                ]
            except FatalError as error:
                raise RetriableError(f"{error} Or run the interrupted `promote` again.") from error
            self._topic_ids |= self._scanner.cluster.get_topic_ids(self._settings.input)
            outputs = [item.proposal.get_outputs(self._model.name) for item in promotions]
            if decisions != self._decisions:
                logger.info("After a promotion, new predictions go to '%s'.", outputs[-1][1])
            self._topics = [outputs[0][0], *(new_output for _, new_output in outputs)]
            self._decisions = decisions
        self._register_worker()
        self._lease_end = started_at + LEASE_SECONDS

    def _refresh_log(self) -> None:
        """Retry a request that failed at once: one broker's restart should not reload the model."""
        deadline = time.monotonic() + REQUEST_TIMEOUT
        while True:
            try:
                self._log.refresh()
                return
            except RetriableError:
                if time.monotonic() + _RETRY_INTERVAL >= deadline:
                    raise
            time.sleep(_RETRY_INTERVAL)

    def _validate_log(self, promotion_ids: set[str]) -> None:
        """Raise if a promotion was followed before, and the log no longer shows it."""
        previous = self._registration
        if (
            previous is not None
            and previous.promotion_id is not None
            and previous.output == self._settings.output
            and (self._log.is_denied or previous.promotion_id not in promotion_ids)
        ):
            raise RetriableError(
                f"A promotion changed this model's output, but it cannot be read from the topic "
                f"'{PROMOTIONS_TOPIC}'. Grant READ on that topic. If the topic is lost, give both "
                f"models their current --output and delete the Redis key "
                f"{get_registration_key(self._store)}."
            )

    def _register_worker(self) -> None:
        settings = self._settings
        registration = Registration(
            self._model.instance_id,
            settings.input,
            settings.labels,
            settings.where,
            settings.split,
            settings.output,
            can_read_promotions=not self._log.is_denied,
            promotion_id=self._decisions[-1].id if self._decisions else None,
        )
        if registration != self._registration:
            write_registration(self._store, registration)
            self._registration = registration
