"""Input messages for the learner, and a reference implementation of what it should learn."""

import json
from collections import Counter

import numpy as np
from hypothesis import strategies as st

from stream_nb.learner.batch import RowOrigins
from stream_nb.messages.batch import MessageBatch
from stream_nb.messages.decoder import Decoder
from stream_nb.settings import Settings


def make_event(id, value):
    return {"id": id, "features": {"a": value}}


def make_example(id, value, label):
    return make_event(id, value) | {"label": label}


def make_label(id, label):
    return {"id": id, "label": label}


def make_retraction(id):
    return {"id": id, "retract": True}


def decode_messages(messages, first_offset=0):
    """Return a decoded batch and its origins.

    A message may have the key `origin`, with its partition and its timestamp.
    """
    count = len(messages)
    values = [json.dumps(message).encode() for message in messages]
    message_origins = np.array([message.get("origin", (0, 0)) for message in messages])
    partitions, timestamps = message_origins.reshape(-1, 2).T
    offsets = first_offset + np.arange(count)
    batch = MessageBatch.from_values(
        values, "t", partitions=partitions, offsets=offsets, timestamps=timestamps
    )
    origins = RowOrigins(
        partition_names=[f"t:{partition}" for partition in range(4)],
        partition_indexes=partitions,
        offsets=offsets,
        timestamps=timestamps,
        message_indexes=np.arange(count),
        keys=batch.keys,
        values=values,
        headers=batch.headers,
    )
    return Decoder(Settings()).decode(batch), origins


def count_expected_examples(messages):
    """Return the (value, label) pairs that remain learned after `messages` of one partition."""
    newest_values = {}
    labels = {}
    for message in messages:
        id = message["id"]
        if "features" in message:
            newest_values[id] = message["features"]["a"]
            if (id, None) in labels:
                labels[id, newest_values[id]] = labels.pop((id, None))
        if "label" in message or "retract" in message:
            labels[id, newest_values.get(id)] = message.get("label")
    return Counter((value, label) for (_, value), label in labels.items() if value and label)


any_id = st.sampled_from(["1", "2", "3", "é\n"]) | st.uuids().map(str)
any_value = st.sampled_from("xyz")
any_class = st.sampled_from(["yes", "no", "maybe"])
any_message = st.one_of(
    st.builds(make_event, any_id, any_value),
    st.builds(make_example, any_id, any_value, any_class),
    st.builds(make_label, any_id, any_class),
    st.builds(make_retraction, any_id),
)
