"""Avro and framed JSON values."""

import json
import sys

import pytest
from confluent_kafka.schema_registry import header_schema_id_serializer
from hypothesis import given
from hypothesis import strategies as st

from scripts.servers import allocate_port
from stream_nb.errors import RetriableError
from stream_nb.messages.decoder import Decoder
from stream_nb.settings import Settings
from tests.messages.avro import DECODED_TICKET, make_record_schema, serialize_ticket
from tests.messages.decoding import decode_rows, describe_rows, make_messages
from tests.messages.registry_server import RegistryServer


def make_avro_options(url):
    return {"format": "avro", "schema_registry": url, "features_at": "."}


def create_avro_decoder(registry):
    return Decoder(Settings(**make_avro_options(registry.url)))


@pytest.mark.parametrize("config", [None, {"schema.id.serializer": header_schema_id_serializer}])
def test_avro_is_decoded_with_its_schema_id_in_the_value_or_a_header(registry, config):
    value, headers = serialize_ticket(registry, config)
    assert bool(headers) == bool(config)
    initial_lookup_count = registry.lookup_count
    rows = decode_rows(
        value, None, value, headers=[headers, None, headers], **make_avro_options(registry.url)
    )
    assert rows == [DECODED_TICKET, "skipped", DECODED_TICKET]
    assert registry.lookup_count == initial_lookup_count + 1


@pytest.mark.parametrize("reference_name", ["shop.Customer", "Customer", "customer.avsc"])
def test_a_schema_can_reference_another_schema_under_any_name(registry, reference_name):
    registry.create_frame(make_record_schema("Customer", n="int") | {"namespace": "shop"})
    references = [{"name": reference_name, "subject": "Customer", "version": 1}]
    schema = make_record_schema("Order", buyer="shop.Customer", payer="shop.Customer")
    frame = registry.create_frame(schema, references=references)
    [row] = decode_rows(frame + b"\x06\x08", **make_avro_options(registry.url))
    assert row["features"] == {"buyer": {"n": 3}, "payer": {"n": 4}}


def test_framed_and_unframed_json_can_share_a_topic(registry):
    event = {"id": "e1", "features": {"a": 1}}
    framed = registry.create_frame({"type": "object"}, "JSON") + json.dumps(event).encode()
    assert decode_rows(framed, event, schema_registry=registry.url) == [event, event]


def test_a_schema_of_another_format_without_its_extra_is_a_dead_letter(registry, monkeypatch):
    monkeypatch.setitem(sys.modules, "stream_nb.messages.protobuf", None)
    value = registry.create_frame({}, "PROTOBUF") + b"\0\x08\x01"
    error = create_avro_decoder(registry).decode(make_messages([value])).errors[0]
    assert error.reason == "protobuf"
    assert "requires the protobuf extra" in error.detail


def test_values_that_do_not_match_a_valid_schema_are_dead_letters(registry):
    valid_value, _ = serialize_ticket(registry)
    null_array_frame = registry.create_frame(
        make_record_schema("Nulls", all={"type": "array", "items": "null"})
    )
    recursive_frame = registry.create_frame(make_record_schema("Link", next=["null", "Link"]))
    expected_rows = {
        valid_value[:-3]: "not-avro",
        valid_value + b"\0": "not-avro",
        b"\0\0": "not-avro",
        b'{"a": 1}': "not-avro",
        null_array_frame + b"\xfe\xff\xff\xff\xff\x01\0": "not-avro",
        recursive_frame + b"\2" * 100_000 + b"\0": "too-deep",
        registry.create_frame({"type": "nonsense"}): "bad-schema",
        b"\0\0\0\1\0": "unknown-schema",
        b"\0\xff\xff\xff\xff": "unknown-schema",
        valid_value: DECODED_TICKET,
    }
    rows = decode_rows(*expected_rows, **make_avro_options(registry.url))
    assert rows == list(expected_rows.values())


def test_an_unknown_schema_is_not_requested_for_every_message(registry):
    rows = decode_rows(*[b"\0\0\0\0\x09"] * 100, **make_avro_options(registry.url))
    assert set(rows) == {"unknown-schema"}
    assert registry.lookup_count == 1


@pytest.mark.parametrize("status", [401, 403, 404, 429, 500, 503])
def test_a_registry_failure_is_retriable_and_invalidates_no_message(registry, status):
    messages = make_messages([serialize_ticket(registry)[0]])
    decoder = create_avro_decoder(registry)
    registry.set_failure_status(status)
    with pytest.raises(RetriableError, match=f"HTTP {status}"):
        decoder.decode(messages)
    registry.set_failure_status(None)
    assert describe_rows(decoder.decode(messages)) == [DECODED_TICKET]


def test_an_unavailable_registry_is_retriable_and_the_error_omits_its_password():
    url = f"http://app:hunter2@127.0.0.1:{allocate_port()}"
    with pytest.raises(RetriableError, match="Schema Registry") as exception_info:
        decode_rows(b"\0\0\0\0\1", **make_avro_options(url))
    assert "hunter2" not in str(exception_info.value)


def test_arbitrary_bytes_after_a_frame_give_exactly_one_row():
    with RegistryServer() as registry:
        valid_value, _ = serialize_ticket(registry)
        decoder = create_avro_decoder(registry)

        @given(st.integers(5, len(valid_value)), st.binary(max_size=30))
        def check_corrupt_value(prefix_size, suffix):
            messages = make_messages([valid_value[:prefix_size] + suffix, valid_value])
            assert describe_rows(decoder.decode(messages))[1:] == [DECODED_TICKET]

        check_corrupt_value()
