"""A row gives the same prediction through every interface, whichever of them trained the model."""

import datetime
import io
import json
from dataclasses import replace

import fastavro
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stream_nb import NaiveBayes
from stream_nb.files.reader import read_file
from stream_nb.learner.batch import DecodedBatch
from stream_nb.learner.offline import OfflineLearner
from stream_nb.messages.decoder import Decoder
from stream_nb.native.columns import StringColumn
from stream_nb.settings import Settings
from tests.files.formats import format_csv, format_xlsx
from tests.messages.avro import make_record_schema
from tests.messages.decoding import make_messages
from tests.messages.protobuf import build_message_class, create_serializer
from tests.messages.registry_server import RegistryServer

# Every format has the features in name order, as the estimator has. Another order rounds the sums
# differently, which can break a tie between two negative classes the other way.
AVRO_SCHEMA = make_record_schema(
    "Ticket",
    id="string",
    amount=["null", "double"],
    code="string",
    is_urgent="boolean",
    opened={"type": "long", "logicalType": "timestamp-millis"},
    reply_count="long",
    ticket_text="string",
    label=["null", "string"],
)
PROTOBUF_FILE = """
name: "ticket.proto"
dependency: ["google/protobuf/timestamp.proto", "google/protobuf/wrappers.proto"]
message_type {
  name: "Ticket"
  field { name: "id" number: 1 type: TYPE_STRING }
  field { name: "amount" number: 2 type: TYPE_MESSAGE type_name: ".google.protobuf.DoubleValue" }
  field { name: "code" number: 3 type: TYPE_STRING }
  field { name: "is_urgent" number: 4 type: TYPE_BOOL }
  field { name: "opened" number: 5 type: TYPE_MESSAGE type_name: ".google.protobuf.Timestamp" }
  field { name: "reply_count" number: 6 type: TYPE_INT64 }
  field { name: "ticket_text" number: 7 type: TYPE_STRING }
  field { name: "label" number: 8 type: TYPE_STRING }
}
"""
#: A table spells the fields as people do.
COLUMN_NAMES = [
    "ID",
    "Amount",
    "Code",
    "Is urgent",
    "Opened",
    "Reply-Count",
    "Ticket Text",
    "Label",
]
CLASSES = ["1.1", "1.10", "ops"]

WORDS = st.sampled_from(
    ["refund", "Café", '"down"', "a,b;c", "сервер", "退款", "x\ny", "x\ty", '24"']
)
FEATURES = st.fixed_dictionaries(
    {
        "ticket_text": st.lists(WORDS, min_size=1, max_size=4).map(" ".join),
        "code": st.sampled_from(["007", "0070", "A1", "5-5"]),
        "amount": st.none() | st.sampled_from([0.0, 12.0, 1.234, -20.5, 1e-7, 2.5e20]),
        "reply_count": st.sampled_from([0, 3, -1200, 2**40]),
        "is_urgent": st.booleans(),
        "opened": st.sampled_from(
            [datetime.datetime(2026, 3, 1), datetime.datetime(2026, 3, 1, 9, 15)]
        ),
    }
)


class RowTransport:
    """Serializes rows in each format, and decodes them as `send` or a worker does."""

    def __init__(self, registry, directory):
        self._path = directory / "table"
        self._avro_frame = registry.create_frame(AVRO_SCHEMA)
        self._ticket_class = build_message_class("Ticket", PROTOBUF_FILE)
        self._serialize_protobuf = create_serializer(registry, self._ticket_class)
        self._decoder = Decoder(Settings(schema_registry=registry.url, features_at="."))

    def decode_all_formats(self, rows):
        names = [field["name"] for field in AVRO_SCHEMA["fields"]]
        rows = [{name: row[name] for name in names} for row in rows]
        table = [COLUMN_NAMES, *(list(row.values()) for row in rows)]
        return {
            "csv": self._read_file(format_csv(table).encode()),
            "tsv": self._read_file(format_csv(table, delimiter="\t").encode("utf-16")),
            "xlsx": self._read_file(format_xlsx(table)),
            "json": self._decode(json.dumps(row, default=str).encode() for row in rows),
            "avro": self._decode(map(self._encode_avro, rows)),
            "protobuf": self._decode(map(self._encode_protobuf, rows)),
        }

    def _read_file(self, content):
        self._path.write_bytes(content)
        [batch] = read_file(str(self._path), Settings())
        return batch.decoded

    def _decode(self, values):
        return self._decoder.decode(make_messages(list(values)))

    def _encode_avro(self, row):
        payload = io.BytesIO()
        opened = row["opened"].replace(tzinfo=datetime.UTC)
        fastavro.schemaless_writer(payload, AVRO_SCHEMA, row | {"opened": opened})
        return self._avro_frame + payload.getvalue()

    def _encode_protobuf(self, row):
        amount = None if row["amount"] is None else {"value": row["amount"]}
        return self._serialize_protobuf(self._ticket_class(**row | {"amount": amount}))[0]


@pytest.fixture(scope="module")
def transport(tmp_path_factory):
    with RegistryServer() as registry:
        yield RowTransport(registry, tmp_path_factory.mktemp("formats"))


def predict_with_learner(examples, events):
    """Train the worker's learner on `examples`, and return the probabilities of each event."""
    offline = OfflineLearner(Settings())
    list(offline.learn(examples))
    [update] = offline.learn(events)
    classes = update.scores.classes[update.event_steps].tolist()
    probabilities = update.scores.probabilities[update.event_steps].tolist()
    class_names = offline.model.class_names
    return [
        {class_names[index]: value for index, value in zip(*row, strict=True) if index >= 0}
        for row in zip(classes, probabilities, strict=True)
    ]


def predict_with_estimator(examples, labels, events):
    model = NaiveBayes()
    for features, label in zip(examples, labels, strict=True):
        model.learn_one(features, label)
    return list(map(model.predict_proba_one, events))


def predict_through_all_interfaces(transport, examples, labels, event):
    """Return the probabilities for `event`, by what trained the model and what sent the event."""
    rows = [
        {"id": f"t{index}", **features, "label": label}
        for index, (features, label) in enumerate(
            zip([*examples, event], [*labels, None], strict=True)
        )
    ]
    batches = transport.decode_all_formats(rows)
    event_batch = DecodedBatch.concatenate(
        [batch.take(np.array([len(examples)])) for batch in batches.values()]
    )
    event_batch = replace(event_batch, ids=StringColumn.from_items(batches))
    events = [event, *map(json.loads, event_batch.features)]
    predictions = predict_with_estimator(examples, labels, events)
    results = {
        ("estimator", sender): prediction
        for sender, prediction in zip(["estimator", *batches], predictions, strict=True)
    }
    for trainer, batch in batches.items():
        example_batch = batch.take(np.arange(len(examples)))
        assert example_batch.labels == labels, trainer
        predictions = predict_with_learner(example_batch, event_batch)
        predictions += predict_with_estimator(
            map(json.loads, example_batch.features), labels, [event]
        )
        for sender, prediction in zip([*batches, "estimator"], predictions, strict=True):
            results[trainer, sender] = prediction
    assert len(results) == 7 * 7
    return results


@settings(max_examples=12)
@given(st.lists(FEATURES, min_size=6, max_size=12), FEATURES)
def test_a_row_gives_the_same_probabilities_whichever_format_trained_the_model(
    transport, examples, event
):
    labels = [CLASSES[index % len(CLASSES)] for index in range(len(examples))]
    results = predict_through_all_interfaces(transport, examples, labels, event)
    expected = results["estimator", "estimator"]
    assert expected.keys() == set(CLASSES)
    assert results == dict.fromkeys(results, pytest.approx(expected, abs=1e-6))


@settings(max_examples=8)
@given(FEATURES, st.lists(st.integers(0, 5000), min_size=3, max_size=3, unique=True), st.data())
def test_a_numeric_code_gives_the_same_class_as_a_cell_and_as_a_string(
    transport, features, codes, data
):
    """A cell `55` is a number and "55" is not, so the probabilities differ but the class agrees."""
    examples = [features | {"code": str(code)} for code in codes] * 8
    class_index = data.draw(st.sampled_from(range(len(CLASSES))))
    results = predict_through_all_interfaces(
        transport, examples, CLASSES * 8, examples[class_index]
    )
    predicted_classes = {pair: max(result, key=result.get) for pair, result in results.items()}
    assert predicted_classes == dict.fromkeys(results, CLASSES[class_index])
