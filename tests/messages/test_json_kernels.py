"""The decoder's kernels, compared with msgspec and the standard library, and fuzzed."""

import json
import os
import subprocess
import sys
from decimal import Decimal
from pathlib import Path
from random import Random

import msgspec
import pytest

from stream_nb.messages.decoder import Decoder
from stream_nb.messages.json_documents import ABSENT, MAX_DEPTH, JsonDocuments
from stream_nb.native.columns import BytesColumn
from stream_nb.settings import Settings
from tests.messages.decoding import decode_rows, make_messages
from tests.messages.fuzzing import (
    CORRUPTIONS,
    STRING_PARTS,
    generate_number,
    generate_object,
    generate_values,
)


def is_valid_for_msgspec(value):
    try:
        msgspec.json.decode(value, type=msgspec.Raw)
    except msgspec.DecodeError:
        return False
    return True


def format_number(literal):
    number = Decimal(literal)
    if not number:
        return "0"
    if abs(number.adjusted()) > 300:
        return literal
    text = format(number, "f")
    return text.rstrip("0").rstrip(".") if "." in text else text


def test_the_parser_accepts_exactly_what_msgspec_accepts():
    values = generate_values(Random(1), 30_000)
    expected = list(map(is_valid_for_msgspec, values))
    assert 0.1 < expected.count(False) / len(values) < 0.5
    for max_depth in (0, 2, MAX_DEPTH):
        accepted = JsonDocuments.parse(BytesColumn.from_items(values), max_depth).roots != ABSENT
        rows = zip(values, accepted.tolist(), expected, strict=True)
        assert [value for value, is_accepted, is_valid in rows if is_accepted != is_valid] == []


def test_a_truncated_value_is_not_completed_by_the_next_one():
    value = rb'{"features": {"a": [true, -1.5e3, "long enough for a vector \ud83d\ude00"]}}'
    halves = [half for size in range(1, len(value)) for half in (value[:size], value[size:])]
    assert set(decode_rows(*halves)) == {"not-json", "not-an-object"}


def test_strings_are_decoded_as_msgspec_decodes_them():
    random = Random(2)
    parts = STRING_PARTS * 5 + [part for part in CORRUPTIONS if part[0] >= 0x80]
    strings = [b'"x%b"' % b"".join(random.choices(parts, k=3)) for _ in range(5000)]

    def get_expected_row(string, build_row):
        try:
            return build_row(msgspec.json.decode(string))
        except UnicodeDecodeError, msgspec.DecodeError:
            return "not-utf8"

    assert decode_rows(*(b'{"features": {}, "id": %b}' % string for string in strings)) == [
        get_expected_row(string, lambda text: {"id": text, "features": {}}) for string in strings
    ]
    assert decode_rows(*(b'{"id": 1, "features": {"a": %b}}' % string for string in strings)) == [
        get_expected_row(string, lambda text: {"id": "1", "features": {"a": text}})
        for string in strings
    ]


def test_numbers_are_formatted_as_decimal_formats_them():
    random = Random(3)
    literals = [generate_number(random) for _ in range(5000)]
    values = [b'{"features": {}, "id": %b}' % literal for literal in literals]
    assert [row["id"] for row in decode_rows(*values, max_name_size=1000)] == [
        format_number(literal.decode()) for literal in literals
    ]


def test_binary_keys_are_escaped_as_python_escapes_them():
    random = Random(4)
    keys = [b"".join(random.choices(STRING_PARTS + CORRUPTIONS, k=4)) for _ in range(2000)]
    rows = decode_rows(*[b'{"features": {}}'] * len(keys), keys=keys, id_at=("@key",))
    assert [row["id"] for row in rows] == [key.decode(errors="backslashreplace") for key in keys]


def test_flat_features_are_the_members_that_msgspec_finds_except_the_reserved_ones():
    random = Random(5)
    values = [generate_object(random) for _ in range(5000)]
    rows = zip(values, decode_rows(*values, features_at="."), strict=True)
    events = [(value, row) for value, row in rows if isinstance(row, dict) and "features" in row]
    assert len(events) > 2000
    for value, row in events:
        members = msgspec.json.decode(value, type=dict[str, msgspec.Raw])
        assert row["features"] == {
            key: json.loads(bytes(raw))
            for key, raw in members.items()
            if key not in ("id", "label", "labeller", "retract")
        }


def test_no_kernel_reads_or_writes_out_of_bounds(cache):
    # numba's cache key does not include the bounds-check flag.
    cache_directory = cache.mkdir("numba-boundscheck")
    result = subprocess.run(
        [sys.executable, "-m", "tests.messages.fuzzing", "200"],
        env=os.environ | {"NUMBA_BOUNDSCHECK": "1", "NUMBA_CACHE_DIR": str(cache_directory)},
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stderr
    assert int(result.stdout) > 1000


def test_the_last_of_two_equal_keys_applies_however_they_are_written():
    value = rb'{"id": 1, "\u0069d": 2, "m": {"label": "a"}, "features": 0, "m": {}, "features": {}}'
    assert decode_rows(value, label_at="m.label") == [{"id": "2", "features": {}}]


def test_the_nesting_limit_is_exact():
    values = [
        b'{"id": "e1", "features": {}, "unread": %b}' % (b"[" * depth + b"]" * depth)
        for depth in (MAX_DEPTH - 1, MAX_DEPTH)
    ]
    assert decode_rows(*values) == [{"id": "e1", "features": {}}, "too-deep"]


@pytest.mark.parametrize("constant", ["NaN", "Infinity", "-Infinity"])
def test_the_error_for_a_non_finite_number_names_its_cause_and_the_fix(constant):
    messages = make_messages([{"features": {"text": "NaN", "load": float(constant)}}])
    error = Decoder(Settings()).decode(messages).errors[0]
    assert error.reason == "not-json"
    assert all(word in error.detail for word in (constant.lstrip("-"), "json.dumps", "null"))


def test_a_path_continues_into_a_string_that_holds_json():
    document = {"id": {"$oid": "a1"}, "subject": 'a "refund", é\n', "queue": "billing"}
    rows = decode_rows(
        {"after": json.dumps(document, indent=1)},
        {"after": document},
        {"after": json.dumps(document | {"id": json.dumps(document["id"])})},
        {"after": "{not JSON"},
        {"after": "[]"},
        None,
        features_at="after",
        id_at=("after.id.$oid",),
        label_at="after.queue",
    )
    example = {"id": "a1", "features": {"subject": document["subject"]}, "label": "billing"}
    assert rows == [example] * 3 + ["bad-features", "bad-features", "skipped"]


def test_an_array_in_a_string_is_split_and_a_feature_that_holds_json_stays_text():
    item = {"id": "e1", "features": {"body": '{"a": 1}'}}
    assert decode_rows({"all": json.dumps([item, item])}, split="all") == [item, item]


def test_an_invalid_labeller_rejects_a_label_but_not_an_event():
    label = {"id": "e1", "label": "a"}
    event = {"id": "e1", "features": {}}
    values = [label | {"labeller": ["ana"]}, label | {"labeller": "x" * 257}]
    assert decode_rows(*values, event | {"labeller": {}}) == ["bad-label", "label-too-long", event]
    errors = Decoder(Settings()).decode(make_messages(values)).errors
    assert all("labeller" in error.detail for error in errors.values())
