"""Decoding of the default layout."""

import pytest

from stream_nb.messages.decoder import Decoder
from stream_nb.settings import Settings
from tests.messages.decoding import decode_rows, make_messages

EVENT = {"id": "e1", "features": {"a": "x"}}


def test_each_kind_of_message_is_recognized():
    messages = [
        EVENT,
        {"id": "e2", "features": {"a": "y"}, "label": "yes", "labeller": "ana"},
        {"id": "e1", "label": "no"},
        {"id": "e1", "retract": True},
    ]
    assert decode_rows(*messages, None) == [*messages, "skipped"]


def test_an_empty_batch_has_no_rows():
    assert decode_rows() == decode_rows(split="items", where="a=1", features_at=".") == []


@pytest.mark.parametrize(
    ("literal", "expected_label"),
    [
        ("1", "1"), ("1.0", "1"), ('"1"', "1"), ("10e-1", "1"), ("true", "true"),
        ('"true"', "true"), ("0", "0"), ("-0.0", "0"), ("false", "false"), ("2.50", "2.5"),
        ('" Yes\\n"', "Yes"), ("null", None), ('""', None), ('"  "', None),
        ("1e999999999999999999999", "1e999999999999999999999"),
    ],
)  # fmt: skip
def test_labels_are_normalized(literal, expected_label):
    # The batch also has 1 and true, which are equal in Python.
    *preceding_rows, last_row = decode_rows(
        EVENT | {"label": 1},
        EVENT | {"label": True},
        b'{"features": {}, "label": %b}' % literal.encode(),
    )
    assert [row["label"] for row in preceding_rows] == ["1", "true"]
    assert last_row.get("label") == expected_label


@pytest.mark.parametrize(
    ("literal", "expected_id"),
    [
        ("42", "42"), ('"42"', "42"), ("42.0", "42"), ("0", "0"), ('"007"', "007"),
        ("123456789012345678901234567890", "123456789012345678901234567890"),
        ("9007199254740993.0", "9007199254740993"), ("null", "events:0:0"), ('""', "events:0:0"),
    ],
)  # fmt: skip
def test_ids_are_normalized_without_losing_digits(literal, expected_id):
    assert decode_rows(b'{"features": {}, "id": %b}' % literal.encode())[0]["id"] == expected_id


def test_the_message_key_is_not_the_default_id():
    assert decode_rows(EVENT, {"features": {}}, keys=[b"k", b"k"])[1]["id"] == "events:0:1"


@pytest.mark.parametrize(
    ("value", "reason"),
    [
        (b"{oops", "not-json"),
        (b"", "not-json"),
        (b'{"features": {"a": NaN}}', "not-json"),
        (rb'{"features": {"a": "\ud800 and more"}}', "not-json"),
        (b'{"features": {}} {"features": {}}', "not-json"),
        (b'{"features": {"a":', "not-json"),
        (b'\xef\xbb\xbf{"features": {}}', "not-json"),
        (b'{"features": {"a": "\xff"}}', "not-utf8"),
        (b'{"features": {"a": "\xed\xa0\x80"}}', "not-utf8"),
        (b'{"id": "\xff", "features": {}}', "not-utf8"),
        (b"\0\0\0\0\1\2", "framed"),
        (b"[1]", "not-an-object"),
        (b"null", "not-an-object"),
        (b'{"features": ' + b"[" * 1_000_000, "too-deep"),
        (b'{"features": {}, "id": ' + b"9" * 5000 + b"}", "not-json"),
        ({"id": "e1"}, "no-features"),
        ({"id": "e1", "features": None}, "no-features"),
        ({"id": "e1", "features": "text", "label": "a"}, "bad-features"),
        ({"label": "a"}, "no-id"),
        ({"retract": True}, "no-id"),
        (EVENT | {"id": ["e1"]}, "bad-id"),
        (EVENT | {"label": {"a": 1}}, "bad-label"),
        (EVENT | {"retract": "perhaps"}, "bad-retract"),
    ],
    ids=lambda value: repr(value)[:40],
)
def test_an_invalid_message_gets_a_reason_and_does_not_affect_other_messages(value, reason):
    assert decode_rows(EVENT, value, b"1}}", EVENT) == [EVENT, reason, "not-an-object", EVENT]


def test_retract_false_is_not_a_retraction():
    assert decode_rows(EVENT | {"retract": False}) == [EVENT]


@pytest.mark.parametrize("field", ["id", "label"])
def test_the_name_size_limit_is_in_bytes(field):
    accepted, rejected = decode_rows(EVENT | {field: "é" * 128}, EVENT | {field: "é" * 128 + "x"})
    assert (accepted[field], rejected) == ("é" * 128, f"{field}-too-long")


def test_the_message_size_limit_is_exact():
    value = b'{"id": "e1", "features": {"a": "x"}}'
    assert decode_rows(value, value + b" ", max_message_size=len(value)) == [EVENT, "too-large"]


def test_line_breaks_in_features_become_spaces():
    batch = Decoder(Settings()).decode(make_messages([b'{"features": {\r\n"a":\n"x\\ny"\n}}']))
    assert bytes(batch.features[0]) == b'{  "a": "x\\ny" }'


def test_a_raw_event_is_valid_json_even_in_fields_that_were_not_parsed():
    messages = make_messages([EVENT, b'{"features": {},\n"unread": "\xff"}'])
    batch = Decoder(Settings(with_event=True)).decode(messages)
    assert batch.raw_events[1].decode() == '{"features": {}, "unread": "\ufffd"}'


def test_raw_events_are_kept_only_for_events_and_only_on_request():
    event = b'{"features": {}}'
    messages = make_messages([EVENT | {"label": "a"}, event, {"id": 1, "label": "a"}, b"{", None])
    batch = Decoder(Settings(with_event=True)).decode(messages)
    assert list(batch.raw_events) == [b"", event, b"", b"", b""]
    assert Decoder(Settings()).decode(messages).raw_events is None
