"""Replicas of one model that commit to a real Redis, without Kafka."""

import numpy as np

from stream_nb.learner.batch import TokenizedBatch
from stream_nb.quality.counters import Counters
from stream_nb.records.segments import LogCleanup
from stream_nb.replication.checkpoint import Publication, build_checkpoint
from stream_nb.replication.rebase import Rebaser
from stream_nb.replication.replica import Replica
from stream_nb.store.client import ModelStore
from stream_nb.tokenizer.tokenizer import Tokenizer
from tests.learner.streams import decode_messages

NO_OUTPUTS = Publication([], {}, None, "", np.zeros(0, np.int64), {})


def create_model(stack, **overrides):
    settings = stack.build_settings(**overrides)
    ModelStore(settings).create_model(Tokenizer(settings).config, {}, None)
    return settings


class ReplicaHarness:
    def __init__(self, settings):
        self.replica = Replica.open(settings, index_records=True)
        self.rebaser = Rebaser(self.replica)

    def learn(self, messages):
        decoded, origins = decode_messages(messages)
        tokens = self.replica.tokenizer.tokenize(decoded.features)
        batch = TokenizedBatch(decoded, tokens, origins, np.zeros(len(decoded), np.bool_))
        [self.update] = self.replica.learner.process(batch)
        return self

    def build_checkpoint(self, offsets=None, cleanup=None, lookup_outcome=None):
        return build_checkpoint(
            self.replica,
            self.update,
            NO_OUTPUTS,
            offsets=offsets or {},
            cleanup=cleanup or LogCleanup(),
            counters=Counters(),
            lookup_outcome=lookup_outcome,
        )

    def commit(self, offsets=None, cleanup=None, lookup_outcome=None):
        for _ in self.rebaser.iter_commit_attempts(self.update):
            checkpoint = self.build_checkpoint(offsets, cleanup, lookup_outcome)
            if self.replica.store.commit(checkpoint.parent_position, checkpoint.script):
                break
        self.rebaser.mark_committed(checkpoint)
        return self

    def predict_probabilities(self, value):
        tokens = self.replica.tokenizer.tokenize([b'{"a": "%b"}' % value.encode()])
        return self.replica.model.explain(tokens, 0).probabilities
