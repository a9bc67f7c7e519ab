"""The Avro kernel, compared with fastavro."""

import io
import json

import fastavro
import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stream_nb.messages.avro import AvroConverter
from stream_nb.native.columns import BytesColumn
from tests.messages.avro import make_record_schema

SCHEMA = make_record_schema(
    "shop.Order",
    flag="boolean",
    count="int",
    total="long",
    load="double",
    note=["null", "string", "long"],
    raw="bytes",
    code={"type": "fixed", "name": "Code", "size": 2},
    state={"type": "enum", "name": "State", "symbols": ["OPEN", "DONE"]},
    empty=make_record_schema("Empty"),
    tags={"type": "map", "values": {"type": "array", "items": ["State", "double"]}},
    opened={"type": "long", "logicalType": "timestamp-micros"},
    day={"type": "int", "logicalType": "date"},
    key={"type": "string", "logicalType": "uuid"},
    price={"type": "bytes", "logicalType": "decimal", "precision": 9, "scale": 2},
    parent=["null", "Order"],
)
PARSED_SCHEMA = fastavro.parse_schema(SCHEMA)
CONVERTER = AvroConverter(json.dumps(SCHEMA), {}, max_size=2**20)

TEXTS = st.text(st.characters(codec="utf-8"), max_size=5)
LONGS = st.integers(-(2**63), 2**63 - 1) | st.sampled_from([-(2**63), 2**63 - 1])
STATES = st.sampled_from(["OPEN", "DONE"])
FIELD_VALUES = {
    "flag": st.booleans(),
    "count": st.integers(-(2**31), 2**31 - 1),
    "total": LONGS,
    "load": st.floats(),
    "note": st.none() | TEXTS | LONGS,
    "raw": st.binary(max_size=4),
    "code": st.binary(min_size=2, max_size=2),
    "state": STATES,
    "empty": st.just({}),
    "tags": st.dictionaries(TEXTS, st.lists(STATES | st.floats(), max_size=3), max_size=2),
    "opened": st.integers(-(10**15), 10**16),
    "day": st.integers(-100_000, 100_000),
    "key": st.uuids().map(str),
    "price": st.decimals(-1000, 1000, places=2),
}
ROOT_ORDERS = st.fixed_dictionaries(FIELD_VALUES | {"parent": st.none()})
ORDERS = st.fixed_dictionaries(FIELD_VALUES | {"parent": st.none() | ROOT_ORDERS})


def serialize(record, schema=PARSED_SCHEMA):
    output = io.BytesIO()
    fastavro.schemaless_writer(output, schema, record)
    return output.getvalue()


def convert(converter, payloads):
    """Return each payload as a Python value, or as its reason code."""
    errors = {}
    texts = converter.convert_payloads(BytesColumn.from_items(payloads), errors)
    return [
        errors[row].reason if row in errors else json.loads(text.decode(errors="replace"))
        for row, text in enumerate(texts)
    ]


def read_with_fastavro(payload):
    record = fastavro.schemaless_reader(io.BytesIO(payload), PARSED_SCHEMA)
    return json.loads(msgspec.json.Encoder(decimal_format="number").encode(record))


@given(st.lists(ORDERS, max_size=3))
def test_records_are_read_as_fastavro_reads_them(records):
    payloads = list(map(serialize, records))
    assert convert(CONVERTER, payloads) == list(map(read_with_fastavro, payloads))


@given(ROOT_ORDERS, st.binary(min_size=1, max_size=2))
def test_a_corrupt_payload_is_invalid_or_is_json_and_affects_no_other(record, noise):
    payload = serialize(record)
    offsets = range(len(payload))
    truncated = [payload[:offset] for offset in offsets]
    assert set(convert(CONVERTER, truncated)) == {"not-avro"}
    corrupt = [payload[:offset] + noise + payload[offset + 1 :] for offset in offsets]
    assert convert(CONVERTER, [*corrupt, payload])[-1] == read_with_fastavro(payload)


@pytest.mark.parametrize(
    ("avro_type", "payload", "expected_value"),
    [
        (
            {"type": "long", "logicalType": "timestamp-millis"},
            serialize(2**63 - 1, "long"),
            2**63 - 1,
        ),
        (
            {"type": "long", "logicalType": "timestamp-micros"},
            serialize(-(2**63), "long"),
            -(2**63),
        ),
        ({"type": "int", "logicalType": "date"}, serialize(2**31 - 1, "int"), 2**31 - 1),
        ({"type": "int", "logicalType": "time-millis"}, serialize(86_400_000, "int"), 86_400_000),
        ({"type": "string", "logicalType": "uuid"}, serialize("n/a", "string"), "n/a"),
        ({"type": "long", "logicalType": "custom"}, serialize(5, "long"), 5),
        ("float", serialize(0.1, "float"), 0.1),
        # A block with a negative count also has its size in bytes.
        ({"type": "array", "items": "int"}, b"\x03\x04\x02\x04\x02\x06\0", [1, 2, 3]),
    ],
)
def test_an_unusual_value_is_read(avro_type, payload, expected_value):
    converter = AvroConverter(json.dumps(make_record_schema("R", n=avro_type)), {}, 2**20)
    assert convert(converter, [payload]) == [{"n": expected_value}]


def test_a_payload_that_expands_beyond_the_size_limit_is_too_large():
    schema = {"type": "array", "items": make_record_schema("R", **{"n" * 500: "int"})}
    converter = AvroConverter(json.dumps(make_record_schema("All", all=schema)), {}, 10_000)
    payloads = [serialize([0] * count, {"type": "array", "items": "int"}) for count in (50, 1)]
    assert convert(converter, payloads) == ["too-large", {"all": [{"n" * 500: 0}]}]
