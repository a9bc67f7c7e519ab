"""Builds message batches, and converts decoded rows to plain values for assertions."""

import json

from stream_nb.learner.batch import RowKind
from stream_nb.messages.batch import MessageBatch
from stream_nb.messages.decoder import Decoder
from stream_nb.settings import Settings


def make_messages(values, keys=None, headers=None, topics=None):
    """Return a MessageBatch. Values other than bytes and None are serialized as JSON."""
    payloads = [
        value if value is None or isinstance(value, bytes) else json.dumps(value).encode()
        for value in values
    ]
    return MessageBatch.from_values(payloads, topics or "events", keys=keys, headers=headers)


def describe_rows(batch):
    """Return each row as its reason code, "skipped", or a message in the default layout."""
    return [_describe_row(batch, row) for row in range(len(batch))]


def _describe_row(batch, row):
    kind = batch.kinds[row]
    if kind == RowKind.INVALID:
        return batch.errors[row].reason
    if kind == RowKind.SKIPPED:
        return "skipped"
    message = {"id": batch.ids[row]}
    if kind in (RowKind.EVENT, RowKind.EXAMPLE):
        message["features"] = json.loads(bytes(batch.features[row]))
    if kind in (RowKind.EXAMPLE, RowKind.LABEL):
        message["label"] = batch.labels[row]
    if kind == RowKind.RETRACTION:
        message["retract"] = True
    if row in batch.labellers:
        message["labeller"] = batch.labellers[row]
    return message


def decode_rows(*values, keys=None, headers=None, topics=None, **settings):
    """Decode `values` with `settings`, and return the result of `describe_rows`."""
    messages = make_messages(values, keys, headers, topics)
    return describe_rows(Decoder(Settings(**settings)).decode(messages))
