"""A sample Avro record, serialized by confluent-kafka's own serializer."""

import datetime
import decimal
import json

from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroSerializer
from confluent_kafka.serialization import MessageField, SerializationContext


def make_record_schema(name, **field_types):
    fields = [{"name": field, "type": field_type} for field, field_type in field_types.items()]
    return {"type": "record", "name": name, "fields": fields}


TICKET_SCHEMA = make_record_schema(
    "Ticket",
    id="long",
    label=["null", "string"],
    tags={"type": "array", "items": "string"},
    amount={"type": "bytes", "logicalType": "decimal", "precision": 6, "scale": 2},
    opened={"type": "long", "logicalType": "timestamp-millis"},
    load="double",
)
TICKET = {
    "id": 7,
    "label": "billing",
    "tags": ["é"],
    "amount": decimal.Decimal("12.50"),
    "opened": datetime.datetime(2026, 3, 1, tzinfo=datetime.UTC),
    "load": float("nan"),
}
DECODED_TICKET = {
    "id": "7",
    "features": {"tags": ["é"], "amount": 12.5, "opened": "2026-03-01T00:00:00Z", "load": None},
    "label": "billing",
}


def serialize_ticket(registry, serializer_config=None):
    """Register TICKET_SCHEMA, and return the value and the headers of TICKET's message."""
    context = SerializationContext("events", MessageField.VALUE, [])
    client = SchemaRegistryClient({"url": registry.url})
    serializer = AvroSerializer(client, json.dumps(TICKET_SCHEMA), conf=serializer_config)
    return serializer(TICKET, context), context.headers
