"""Kafka Connect's decimals in base64."""

import pytest

from tests.messages.decoding import decode_rows

DECIMAL = {
    "type": "bytes",
    "name": "org.apache.kafka.connect.data.Decimal",
    "parameters": {"scale": "2"},
}
VARIABLE_DECIMAL = {"type": "struct", "name": "io.debezium.data.VariableScaleDecimal", "fields": []}


@pytest.mark.parametrize(
    ("schema", "value", "expected_value"),
    [
        (DECIMAL, "BOI=", 12.5),
        (DECIMAL, "+x4=", -12.5),
        (DECIMAL, None, None),
        (DECIMAL, 12.5, 12.5),
        (DECIMAL, "not base64", "not base64"),
        (DECIMAL | {"parameters": {"scale": "9" * 30}}, "BOI=", "BOI="),
        (VARIABLE_DECIMAL, {"scale": 3, "value": "BOI="}, 1.25),
        ({"type": "array", "items": DECIMAL}, ["BOI=", None], [12.5, None]),
        ({"type": "map", "values": DECIMAL}, {"net": "BOI="}, {"net": 12.5}),
        ({"type": "bytes"}, "BOI=", "BOI="),
    ],
)
def test_a_decimal_that_the_schema_declares_is_a_number(schema, value, expected_value):
    fields = [schema | {"field": "amount"}, {"type": "string", "field": "note"}]
    envelope = {
        "schema": {"type": "struct", "fields": [{"field": "after", "fields": fields}]},
        "payload": {"after": {"amount": value, "note": "BOI="}},
    }
    rows = decode_rows(envelope, None, b'{"Decimal"', features_at="payload.after")
    assert rows[0]["features"] == {"amount": expected_value, "note": "BOI="}
    assert rows[1:] == ["skipped", "not-json"]
