"""The worker's learner with in-memory storage, for training without Kafka or Redis."""

import time
from collections.abc import Iterator, Sequence

import numpy as np

from stream_nb.learner.batch import DecodedBatch, RowOrigins, TokenizedBatch
from stream_nb.learner.learner import Learner
from stream_nb.learner.update import PendingUpdate
from stream_nb.model.model import Model
from stream_nb.records.record_store import RecordStore
from stream_nb.records.schema import Repair, RepairTarget
from stream_nb.records.segments import InMemoryRecordLog, LogCleanup
from stream_nb.settings import Settings
from stream_nb.tokenizer.tokenizer import Tokenizer


class OfflineLearner:
    """Tokenizes batches, learns them, and commits each update to an in-memory record log."""

    def __init__(self, settings: Settings, model: Model | None = None) -> None:
        self.model = model or Model(settings)
        self.tokenizer = Tokenizer(settings)
        self._record_log = InMemoryRecordLog()
        records = RecordStore(settings, self._record_log.read_ranges, seed=0)
        self.learner = Learner(settings, self.model, records)

    def tokenize_batch(
        self,
        decoded: DecodedBatch,
        origins: RowOrigins | None = None,
        repairs: Sequence[tuple[Repair, RepairTarget]] = (),
    ) -> TokenizedBatch:
        """Return `decoded` as input for a learner. Without `origins`, a later row wins."""
        return TokenizedBatch(
            decoded,
            self.tokenizer.tokenize(decoded.features),
            origins or RowOrigins.create_sequential(len(decoded)),
            is_replay=np.zeros(len(decoded), np.bool_),
            repairs=repairs,
        )

    def learn(
        self,
        decoded: DecodedBatch,
        origins: RowOrigins | None = None,
        repairs: Sequence[tuple[Repair, RepairTarget]] = (),
    ) -> Iterator[PendingUpdate]:
        """Learn the rows of `decoded` as the iterator advances, and yield each update.

        All updates of one batch share their `results`. The model's delta for an update stays
        pending until the iterator advances again.
        """
        return self.learn_batch(self.tokenize_batch(decoded, origins, repairs))

    def learn_batch(self, batch: TokenizedBatch) -> Iterator[PendingUpdate]:
        """As `learn`, for rows that are already tokenized."""
        records = self.learner.records
        for update in self.learner.process(batch):
            now = time.time()
            cleanup = LogCleanup(records.find_expired_segments(now))
            write = self.learner.prepare_record_write(update, cleanup, now)
            self._record_log.apply_write(write)
            records.apply_delta(write.delta)
            yield update
            self.model.mark_committed()
