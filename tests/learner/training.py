"""Trains an offline learner on messages, and collects what it reports."""

from collections import Counter
from dataclasses import replace

import numpy as np

from stream_nb.learner.batch import DecodedBatch, Outcome, RowKind
from stream_nb.learner.offline import OfflineLearner
from stream_nb.quality.prequential import PrequentialMetrics
from stream_nb.records.schema import Repair, RepairTarget
from stream_nb.settings import Settings
from tests.learner.streams import decode_messages


class TrainingRun:
    """Learns `messages` in batches of `batch_size`, and collects the results.

    A message with the key `send` is a file row from that run of `send`.
    """

    def __init__(self, messages, batch_size=1000, **settings):
        self.learner = OfflineLearner(Settings(**settings))
        self.outcomes = []
        self.confidences = []
        self.error_reasons = []
        self.counters = Counter()
        self.count_entries = {}
        self._batch_size = batch_size
        self._metrics = PrequentialMetrics()
        self._next_offset = 0
        self.learn_messages(messages)

    def learn_messages(self, messages, read_at=None, is_confirmation=False):
        for start in range(0, len(messages), self._batch_size):
            batch = messages[start : start + self._batch_size]
            decoded, origins = decode_messages(batch, self._next_offset)
            self._next_offset += len(batch)
            send_ids = np.array([message.get("send", 0) for message in batch])
            origins = replace(
                origins,
                send_ids=send_ids if send_ids.any() else None,
                read_at=read_at or origins.read_at,
            )
            rows = self.learner.tokenize_batch(decoded, origins)
            self._collect_results(
                self.learner.learn_batch(replace(rows, is_confirmation=is_confirmation))
            )
        return self

    def forget_id(self, id):
        decoded = DecodedBatch.from_ids([id], RowKind.RETRACTION)
        repairs = [(Repair(True, [], {}), RepairTarget(id))]
        self._collect_results(self.learner.learn(decoded, repairs=repairs))
        return self

    def read_records(self):
        store = self.learner.learner.records
        segments = [segment for log in store.segments for segment in log.values()]
        return [record for segment in segments for record in store.read_segment(segment)]

    def _collect_results(self, updates):
        model = self.learner.model
        for update in updates:
            report = self._metrics.evaluate(update, model.class_names)
            self._metrics.record(report)
            self.counters.update(report.counters)
            outcomes = update.results.outcomes[update.rows]
            self.outcomes += [Outcome(outcome).name.lower() for outcome in outcomes]
            self.confidences += update.scores.probabilities[update.event_steps, 0].tolist()
            self._apply_delta(model.build_delta())
        self.error_reasons += [error.reason for error in update.results.errors.values()]

    @property
    def class_counts(self):
        return self.learner.model.get_class_counts()

    def _apply_delta(self, delta):
        for table in delta.tables:
            items = table.entries.decode().split("\n") if table.entries else []
            for name, count in zip(items[::2], items[1::2], strict=True):
                self.count_entries[table.name, name] = int(count)
            for name in table.deleted.decode().split("\n"):
                self.count_entries.pop((table.name, name), None)

    @property
    def example_counts(self):
        return {
            tuple(entry_name.split("\t")): count
            for (table_name, entry_name), count in self.count_entries.items()
            if table_name.startswith("counts:")
        }

    @property
    def confusion_counts(self):
        return {key[1:]: count for key, count in self.counters.items() if key[0] == "scored"}
