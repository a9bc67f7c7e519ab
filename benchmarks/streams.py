"""Labeled rows (from files, from River or synthetic), and the backlogs sampled from them."""

import gzip
import itertools
import json
import math
import random
import tempfile
from collections import deque
from contextlib import contextmanager
from dataclasses import dataclass
from enum import IntEnum
from functools import cache
from typing import NamedTuple

import msgspec

DEFAULT_STREAMS = ("adult", "sms_spam", "banking77")
#: Stream name -> class name in river.datasets.
BUNDLED_STREAMS = {"phishing": "Phishing", "segment": "ImageSegments", "shuttle": "Shuttle"}
#: Serializers write this where the id goes. It has a real id's length, so replacing it keeps the
#: length prefix of an Avro string valid.
ID_PLACEHOLDER = "{id-placeholder}"

encode_json = msgspec.json.encode
#: Unique, unordered ids of 16 hex digits.
_unique_ids = (b"%016x" % (serial * 0x9E3779B97F4A7C15 % 2**64) for serial in itertools.count(1))


class MessageKind(IntEnum):
    EVENT = 1
    EXAMPLE = 2
    LABEL = 3
    INVALID = 4


class BacklogMessage(NamedTuple):
    kind: MessageKind
    #: The Kafka key, which is also the id.
    key: bytes
    value: bytes
    true_class: str


@dataclass
class Stream:
    name: str
    #: (features, label) pairs.
    rows: list[tuple[dict, str]]

    @property
    def class_names(self):
        return sorted({label for _, label in self.rows})

    @property
    def is_text(self):
        return list(self.rows[0][0]) == ["text"]


def load_stream(name, data_directory):
    """Load `data_directory/name.jsonl.gz`, or River's bundled data if the directory is None."""
    if data_directory is None:
        from river import datasets

        dataset = getattr(datasets, BUNDLED_STREAMS[name])()
        return Stream(name, [(features, str(label)) for features, label in dataset])
    with gzip.open(data_directory / f"{name}.jsonl.gz") as lines:
        examples = map(json.loads, lines)
        return Stream(name, [(example["features"], str(example["label"])) for example in examples])


@contextmanager
def write_temporary_file(stream):
    """Yield the path of a gzipped JSON Lines file of the stream's examples."""
    lines = (encode_json({"features": features, "label": label}) for features, label in stream.rows)
    with tempfile.NamedTemporaryFile(suffix=".jsonl.gz") as file:
        file.write(gzip.compress(b"\n".join(lines), 1))
        file.flush()
        yield file.name


def generate_text_stream(vocabulary_size, class_count, words_per_row, min_row_count=5000):
    """Return synthetic text that uses every word of the vocabulary.

    Four fifths of a row's words are specific to its class. The rest are from 100 shared words.
    """
    rng = random.Random(0)
    shared_word_count = words_per_row // 5
    class_word_count = words_per_row - shared_word_count
    vocabularies = [
        list(range(first, vocabulary_size, class_count)) for first in range(class_count)
    ]
    for vocabulary in vocabularies:
        rng.shuffle(vocabulary)
    rows_per_class = math.ceil(len(vocabularies[0]) / class_word_count)
    rows = []
    for row_index in range(max(min_row_count, rows_per_class * class_count)):
        class_row_index, class_index = divmod(row_index, class_count)
        vocabulary = vocabularies[class_index]
        start = class_row_index * class_word_count
        word_ids = [
            vocabulary[index % len(vocabulary)] for index in range(start, start + class_word_count)
        ]
        word_ids += [vocabulary_size + rng.randrange(100) for _ in range(shared_word_count)]
        rows.append(({"text": " ".join(map(_format_word, word_ids))}, f"class{class_index}"))
    return Stream(f"{words_per_row} words", rows)


def _format_word(word_id):
    """Return `word_id` as five base-26 letters."""
    return "".join(chr(ord("a") + word_id // 26**exponent % 26) for exponent in range(5))


def generate_tabular_stream(field_count, row_count=5000):
    """Return two classes of rows whose weakly predictive fields alternate category and number."""
    rng = random.Random(0)
    rows = []
    for row_index in range(row_count):
        class_index = row_index % 2
        samples = (rng.gauss(10 + class_index, 3) for _ in range(field_count))
        features = {
            f"f{index}": round(sample, 2) if index % 2 else f"v{sample:.0f}"
            for index, sample in enumerate(samples)
        }
        rows.append((features, f"class{class_index}"))
    return Stream(f"{field_count} fields", rows)


def serialize_default(features, label):
    """Return a message in the default layout, with ID_PLACEHOLDER as its id."""
    label_field = {"label": label} if label else {}
    return encode_json({"id": ID_PLACEHOLDER, "features": features} | label_field)


def generate_backlog(stream, message_count, label_interval=5, serialize=serialize_default):
    """Yield rows sampled with replacement, each under a new id.

    One message in `label_interval` is an example, and the rest are events. With None, all are
    events.
    """
    row_indexes = random.Random(message_count).choices(range(len(stream.rows)), k=message_count)
    return _generate_messages(stream, row_indexes, label_interval, serialize)


def generate_all_examples(stream):
    """Yield each row once, as an example."""
    return _generate_messages(stream, range(len(stream.rows)), 1, serialize_default)


def _generate_messages(stream, row_indexes, label_interval, serialize):
    @cache
    def serialize_row(row_index, kind):
        features, label = stream.rows[row_index]
        return serialize(features, label if kind is MessageKind.EXAMPLE else None), label

    kinds = [MessageKind.EVENT] * (label_interval or 1)
    if label_interval:
        kinds[0] = MessageKind.EXAMPLE
    placeholder = ID_PLACEHOLDER.encode()
    for row_index, kind, key in zip(row_indexes, itertools.cycle(kinds), _unique_ids):
        template, label = serialize_row(row_index, kind)
        yield BacklogMessage(kind, key, template.replace(placeholder, key), label)


def generate_late_label_backlog(stream, message_count, delay=1000, *, is_shuffled=False):
    """Yield events, each followed by its label `delay` events later; `message_count` in total.

    If `is_shuffled`, each label is drawn at random from those that are still pending.
    """
    pending_labels = deque()
    rng = random.Random(0)
    for event in generate_backlog(stream, message_count // 2, label_interval=None):
        yield event
        value = encode_json({"id": event.key.decode(), "label": event.true_class})
        pending_labels.append(BacklogMessage(MessageKind.LABEL, event.key, value, event.true_class))
        if len(pending_labels) > delay:
            if is_shuffled:
                index = rng.randrange(len(pending_labels))
                selected_label = pending_labels[index]
                pending_labels[index] = pending_labels[0]
                pending_labels[0] = selected_label
            yield pending_labels.popleft()
    if is_shuffled:
        yield from rng.sample(list(pending_labels), len(pending_labels))
    else:
        yield from pending_labels
