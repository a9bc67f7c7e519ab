"""Trains and queries a bare `Model`, without a learner or a record store."""

import json

import numpy as np

from stream_nb.model.deltas import parse_entries
from stream_nb.model.model import Model
from stream_nb.model.steps import Action, make_steps
from stream_nb.settings import Settings
from stream_nb.tokenizer.tokenizer import Tokenizer


def parse_tables(tables):
    """Return the values of `tables` by (table name, token name, class name)."""
    return {
        (table.name, token_name, class_name): value
        for table in tables
        for token_name, class_name, value in parse_entries(table.entries)
    }


class ModelHarness:
    """A model that has learned `examples`, which are (features, label) pairs."""

    def __init__(self, examples=(), **settings):
        self.settings = Settings(**settings)
        self.model = Model(self.settings)
        self._example_count = 0
        self.learn(examples)

    def tokenize(self, events):
        lines = [json.dumps(event, ensure_ascii=False).encode() for event in events]
        return Tokenizer(self.settings).tokenize(lines)

    def learn(self, examples, action=Action.LEARN):
        """Set `steps` and `scores`, and return whether each example was predicted correctly."""
        class_indexes = [self.model.register_class(label) for _, label in examples]
        rows = np.arange(len(examples))
        self.steps = make_steps(action, rows, class_indexes, self._example_count + rows)
        tokens = self.tokenize([features for features, _ in examples])
        self.scores = self.model.run(tokens, self.steps)
        self._example_count += len(examples)
        return self.scores.classes[:, 0] == class_indexes

    def score_event(self, event):
        return self.model.run(self.tokenize([event]), make_steps(Action.PREDICT, [0]))

    def explain(self, event):
        return self.model.explain(self.tokenize([event]), 0)

    def predict(self, event):
        """Return the predicted class, or the abstention reason."""
        explanation = self.explain(event)
        return explanation.reason or next(iter(explanation.probabilities))

    def get_pending_entries(self):
        return parse_tables(self.model.build_delta().tables)
