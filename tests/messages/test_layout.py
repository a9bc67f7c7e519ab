"""Decoding of custom layouts. test_documentation.py covers the layouts in the docs."""

import json

import pytest

from stream_nb.errors import UsageError
from stream_nb.messages.decoder import DEFAULT_LAYOUT_HEADER, Decoder
from stream_nb.settings import Settings
from tests.messages.decoding import decode_rows, describe_rows, make_messages


@pytest.mark.parametrize(
    "value",
    [
        {"a": {"b": {"c": "yes", "n": 1}}},
        {"a.b": {"c": "yes", "n": 1}},
        {"a": {"b.c": "yes", "b.n": 1}},
        {"a.b.c": "yes", "a.b.n": 1},
        {"a.b.c": "yes", "a": {"b": {"n": 1}}},
        {"a.b.n": 1, "a": {"b": {"c": "yes"}}},
    ],
)
def test_dotted_and_nested_keys_are_equivalent(value):
    [row] = decode_rows(value, features_at="a.b", label_at="a.b.c")
    assert (row["features"], row["label"]) == ({"n": 1}, "yes")


def test_the_label_is_not_a_feature_even_if_its_key_is_escaped():
    value = rb'{"l\u0061bel": "a", "label": "a", "id": 1, "labeller": "ana", "retract": 0, "x": 1}'
    assert decode_rows(value, features_at=".")[0]["features"] == {"x": 1}


def test_a_labeled_message_with_no_other_field_is_a_label():
    value = {"meta": {"id": "e1", "label": "a"}}
    rows = decode_rows(value, features_at=".", id_at=("meta.id",), label_at="meta.label")
    assert rows == [{"id": "e1", "label": "a"}]


def test_a_path_through_a_non_object_matches_nothing():
    [row] = decode_rows({"meta": "text", "features": {}}, label_at="meta.label")
    assert "label" not in row


def test_composite_ids_never_collide():
    pairs = [("a|b", "c"), ("a", "b|c"), ("a\\", "|c"), ("a\\|", "c")]
    messages = [{"x": first, "y": second, "features": {}} for first, second in pairs]
    assert len({row["id"] for row in decode_rows(*messages, id_at=("x", "y"))}) == len(pairs)


def test_a_composite_id_requires_all_of_its_parts_or_none():
    rows = decode_rows({"x": 1, "features": {}}, {"features": {}}, id_at=("x", "y"))
    assert rows == ["bad-id", {"id": "events:0:1", "features": {}}]


def test_keys_and_headers_can_provide_ids_and_labels():
    rows = decode_rows(
        *[{"features": {}}] * 3,
        keys=[b"k1", b"\xff\x01", None],
        headers=[[("class", b"old"), ("class", b" new ")], [("class", None)], [("class", b"\xff")]],
        id_at=("@key",),
        label_at="@header.class",
    )
    assert rows == [
        {"id": "k1", "features": {}, "label": "new"},
        {"id": "\\xff\x01", "features": {}},
        "not-utf8",
    ]


def test_a_selector_can_name_a_field_of_a_json_key():
    rows = decode_rows(*[{"features": {}}] * 2, keys=[b'{"id": 7}', b"plain"], id_at=("@key.id",))
    assert [row["id"] for row in rows] == ["7", "events:0:1"]


@pytest.mark.parametrize(
    ("expression", "expected_ids"),
    [
        ("n=1", "ab"),
        ("n == 1", "ab"),
        ("n!=1", "cd"),
        ("n=1, 2.5", "abc"),
        ("n=null", "d"),
        ("features!=null", "abcd"),
        ("ok=true", "a"),
        ('team="x, and y"', "b"),
        ("team='null'", "c"),
        ("n={m}", "ad"),
        ("id=d OR n=1 AND ok=true", "ad"),
    ],
)
def test_a_filter_keeps_the_matching_messages(expression, expected_ids):
    messages = [
        {"id": "a", "n": 1, "m": "1", "ok": True},
        {"id": "b", "n": 1.0, "m": 2, "team": "x, and y"},
        {"id": "c", "n": 2.5, "team": "null"},
        {"id": "d"},
    ]
    rows = decode_rows(*[message | {"features": {}} for message in messages], where=expression)
    assert "".join(row["id"] for row in rows if row != "skipped") == expected_ids


def test_a_filter_skips_other_layouts_but_still_rejects_invalid_json():
    assert decode_rows({"id": [], "features": 1}, b"{oops", where="a=1") == ["skipped", "not-json"]


@pytest.mark.parametrize(
    "settings",
    [
        {"where": "status"},
        {"where": "n>1"},
        {"where": "n>=1"},
        {"where": "a=1 and"},
        {"where": "a=1 && b=2"},
        {"where": "a=two words"},
        {"where": " "},
        {"features_at": "@key"},
        {"features_at": "label"},
        {"label_at": "."},
        {"id_at": ('a"b',)},
        {"split": "@header.x"},
        {"format": "avro"},
    ],
    ids=str,
)
def test_an_invalid_layout_is_rejected_with_the_name_of_its_option(settings):
    with pytest.raises(UsageError, match="--" + next(iter(settings)).replace("_", "-")):
        Decoder(Settings(**settings))


def test_a_split_gives_each_message_one_or_more_adjacent_rows():
    item = {"features": {"a": 1}}
    empty_values = [{"all": []}, None, {"all": None}]
    invalid_values = [{"all": 1}, {}, b"{"]
    values = [{"all": [item, item]}, *empty_values, *invalid_values, {"all": [item]}]
    batch = Decoder(Settings(split="all")).decode(make_messages(values))
    assert batch.message_indexes.tolist() == [0, 0, 1, 2, 3, 4, 5, 6, 7]
    assert [row if isinstance(row, str) else row["id"] for row in describe_rows(batch)] == [
        "events:0:0", "events:0:0:1", "skipped", "skipped", "skipped",
        "no-array", "no-array", "not-json", "events:0:7",
    ]  # fmt: skip


def test_a_split_message_with_an_invalid_item_is_one_dead_letter():
    item = {"id": "a", "features": {}, "label": "yes", "labeller": "ana"}
    batch = Decoder(Settings(split=".")).decode(make_messages([[item, 1, 2], [item]]))
    assert describe_rows(batch) == ["not-an-object", item]
    assert batch.errors[0].detail.startswith("item 2: ")


def test_the_number_of_items_in_a_split_is_limited():
    assert decode_rows([{}] * 10_001, split=".") == ["too-many-items"]


def test_the_raw_event_of_a_split_row_is_its_item():
    items = [{"features": {"n": index}} for index in range(3)]
    messages = make_messages([items[:1], items[1:]])
    batch = Decoder(Settings(split=".", with_event=True)).decode(messages)
    assert list(map(json.loads, batch.raw_events)) == items


def test_raw_events_stay_aligned_with_rows_across_layouts_and_invalid_items():
    items = [{"features": {"n": index}} for index in range(3)]
    messages = make_messages(
        [{"id": "e1", "label": "yes"}, [items[0], 1], items[1], [items[2]]],
        headers=[None, None, [DEFAULT_LAYOUT_HEADER], None],
        topics=["reviews", "events", "events", "events"],
    )
    batch = Decoder(Settings(split=".", labels="reviews", with_event=True)).decode(messages)
    raw_events = [json.loads(raw_event) if raw_event else None for raw_event in batch.raw_events]
    assert raw_events == [None, None, items[1], items[2]]


def test_the_labels_topic_provides_only_ids_and_labels_and_keeps_the_message_order():
    example = {"id": "e1", "features": {"a": 1}, "label": "yes"}
    cases = [
        ("reviews", example, {"id": "e1", "label": "yes"}),
        ("events", example, example),
        ("reviews", {"id": "e1", "features": 5, "label": None}, "skipped"),
        ("events", b"{", "not-json"),
        ("reviews", {"id": "e1", "retract": True}, {"id": "e1", "retract": True}),
        ("reviews", {"id": "e1", "category": "yes"}, "no-label"),
        ("reviews", {"label": "yes"}, "no-id"),
    ]
    topics, values, expected_rows = zip(*cases, strict=True)
    assert decode_rows(*values, topics=list(topics), labels="reviews") == list(expected_rows)


def test_the_default_layout_header_overrides_any_configured_layout():
    example = {"id": "e1", "features": {"a": 1}, "label": "yes"}
    rows = decode_rows(
        example,
        {"items": [{"kind": "x", "b": 2}]},
        example,
        headers=[[DEFAULT_LAYOUT_HEADER], None, [DEFAULT_LAYOUT_HEADER]],
        topics=["events", "events", "reviews"],
        split="items",
        features_at=".",
        where="kind=x",
        labels="reviews",
        labels_label_at="category",
    )
    assert rows == [
        example,
        {"id": "events:0:1", "features": {"kind": "x", "b": 2}},
        {"id": "e1", "label": "yes"},
    ]
