"""Protobuf values with a Schema Registry frame."""

import pytest
from confluent_kafka.schema_registry import header_schema_id_serializer

from tests.messages.decoding import decode_rows
from tests.messages.protobuf import build_message_class, create_serializer

CUSTOMER_FILE = """
name: "customer.proto" package: "shop"
message_type { name: "Customer" field { name: "city" number: 1 type: TYPE_STRING } }
"""
TICKET_FILE = """
name: "ticket.proto" package: "shop"
dependency: ["customer.proto", "google/protobuf/timestamp.proto", "google/protobuf/wrappers.proto",
             "confluent/type/decimal.proto"]
enum_type {
  name: "Queue" value { name: "QUEUE_UNSPECIFIED" number: 0 } value { name: "OPS" number: 1 }
}
message_type { name: "Other" }
message_type { name: "Outer" nested_type {
  name: "Ticket"
  field { name: "id" number: 1 type: TYPE_INT64 }
  field { name: "label" number: 2 type: TYPE_ENUM type_name: ".shop.Queue" }
  field { name: "reply_count" number: 3 type: TYPE_UINT64 }
  field { name: "load" number: 4 type: TYPE_FLOAT }
  field { name: "tags" number: 5 type: TYPE_STRING label: LABEL_REPEATED }
  field { name: "customer" number: 6 type: TYPE_MESSAGE type_name: ".shop.Customer" }
  field { name: "opened" number: 7 type: TYPE_MESSAGE type_name: ".google.protobuf.Timestamp" }
  field { name: "age" number: 8 type: TYPE_MESSAGE type_name: ".google.protobuf.Int64Value" }
  field { name: "amount" number: 9 type: TYPE_MESSAGE type_name: ".confluent.type.Decimal" }
  field { name: "flags" number: 10 type: TYPE_MESSAGE type_name: "FlagsEntry"
          label: LABEL_REPEATED }
  nested_type {
    name: "FlagsEntry" options { map_entry: true }
    field { name: "key" number: 1 type: TYPE_INT32 }
    field { name: "value" number: 2 type: TYPE_BOOL }
  }
} }
"""
Ticket = build_message_class("shop.Outer.Ticket", CUSTOMER_FILE, TICKET_FILE)
EMPTY_FEATURES = {"reply_count": 0, "load": 0.0, "tags": [], "flags": {}} | dict.fromkeys(
    ["customer", "opened", "age", "amount"]
)


def decode_protobuf(registry, *values, headers=None):
    options = {"format": "protobuf", "schema_registry": registry.url, "features_at": "."}
    return decode_rows(*values, headers=headers, **options)


@pytest.mark.parametrize("config", [None, {"schema.id.serializer": header_schema_id_serializer}])
def test_a_message_is_read_as_the_equivalent_json(registry, config):
    features = {
        "reply_count": 2**60,
        "load": 0.1,
        "tags": ["é", "b"],
        "customer": {"city": "Oslo"},
    }
    ticket = Ticket(
        id=7,
        label="OPS",
        opened={"seconds": 1772356500},
        age={"value": 0},
        amount={"value": b"\x04\xe2", "scale": 2},
        flags={2: True},
        **features,
    )
    features |= {"opened": "2026-03-01T09:15:00Z", "age": 0, "amount": 12.5, "flags": {"2": True}}
    value, headers = create_serializer(registry, Ticket, config)(ticket)
    assert bool(headers) == bool(config)
    expected_row = {"id": "7", "features": features, "label": "OPS"}
    rows = decode_protobuf(registry, value, None, value, headers=[headers, None, headers])
    assert rows == [expected_row, "skipped", expected_row]


def test_zeros_are_values_and_an_unspecified_enum_is_no_label(registry):
    value, _ = create_serializer(registry, Ticket)(Ticket(id=7))
    assert decode_protobuf(registry, value) == [{"id": "7", "features": EMPTY_FEATURES}]


def test_a_timestamp_out_of_range_is_read(registry):
    value, _ = create_serializer(registry, Ticket)(Ticket(opened={"seconds": 2**63 - 1}))
    [row] = decode_protobuf(registry, value)
    assert row["features"]["opened"] == {"seconds": 2**63 - 1, "nanos": 0}


def test_values_that_do_not_match_a_valid_schema_are_dead_letters(registry):
    value, _ = create_serializer(registry, Ticket)(Ticket(id=7, tags=["abc"]))
    frame = value[:5]
    invalid_values = [
        value[:-1],
        value[:-1] + b"\xff",
        frame,
        frame + b"\x02\x08",
        frame + b"\x02\x01",
        frame + b"\x01",
        b'{"a": 1}',
    ]
    invalid_schema_value = registry.create_frame({"not": "base64"}, "PROTOBUF") + b"\0"
    *reasons, row = decode_protobuf(registry, *invalid_values, invalid_schema_value, value)
    assert reasons == ["not-protobuf"] * len(invalid_values) + ["bad-schema"]
    assert row["features"]["tags"] == ["abc"]
