"""`--format text`: each value is the field `text`."""

import pytest

from stream_nb.errors import UsageError
from stream_nb.messages.decoder import DEFAULT_LAYOUT_HEADER
from tests.messages.decoding import decode_rows


@pytest.mark.parametrize("features_at", ["features", "."])
def test_a_value_is_text_even_if_it_is_json(features_at):
    lines = ['disk "sda" full\t\\ é\n', '{"features": {"a": 1}, "label": "x"}', "\0\0\0\0\1"]
    rows = decode_rows(
        *map(str.encode, lines), None, b"\xff", format="text", features_at=features_at
    )
    assert [row["features"] for row in rows[:3]] == [{"text": line} for line in lines]
    assert not any("label" in row for row in rows[:3])
    assert rows[3:] == ["skipped", "not-utf8"]


def test_the_id_and_the_label_can_be_in_the_key_and_a_header():
    rows = decode_rows(
        b"disk full",
        keys=[b"k1"],
        headers=[[("level", b"error")]],
        format="text",
        id_at=("@key",),
        label_at="@header.level",
    )
    assert rows == [{"id": "k1", "features": {"text": "disk full"}, "label": "error"}]


def test_the_labels_topic_and_rows_from_send_remain_json():
    label = {"id": "events:0:0", "label": "error"}
    example = {"id": "r1", "features": {"text": "ok"}, "label": "info"}
    rows = decode_rows(
        b"disk full",
        label,
        example,
        topics=["events", "labels", "events"],
        headers=[None, None, [DEFAULT_LAYOUT_HEADER]],
        format="text",
        labels="labels",
    )
    assert rows == [{"id": "events:0:0", "features": {"text": "disk full"}}, label, example]


@pytest.mark.parametrize("option", [{"split": "."}, {"schema_registry": "http://127.0.0.1:1"}])
def test_an_option_that_cannot_apply_to_text_is_rejected(option):
    with pytest.raises(UsageError, match="--format text"):
        decode_rows(b"line", format="text", **option)
