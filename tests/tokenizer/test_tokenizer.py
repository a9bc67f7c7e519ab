"""The tokens, digests and errors that the tokenizer produces."""

import json
import math
import re
import unicodedata

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from stream_nb.settings import Settings
from stream_nb.tokenizer.token_types import TokenType, get_bucket_range
from stream_nb.tokenizer.tokenizer import Tokenizer

json_scalars = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(-(10**6), 10**6),
    st.text(max_size=20),
    st.text('ab C,\\"\t\n:{}[]é', max_size=30),
)
json_values = st.recursive(
    json_scalars,
    lambda children: st.lists(children) | st.dictionaries(st.text(min_size=1), children),
)
json_objects = st.dictionaries(st.text(min_size=1, max_size=10), json_values, max_size=5)
six_digit_floats = (
    st.floats(-1e30, 1e30)
    .map(lambda number: float(f"{number:.6g}"))
    .filter(lambda number: abs(number) > 1e-15)
)


def list_tokens(features, *token_types, **settings):
    """Return the field and the name of each token of `features` that has one of `token_types`."""
    tokens = Tokenizer(Settings(**settings)).list_tokens(json.dumps(features).encode())
    return [(token.field, token.text) for token in tokens if token.token_type in token_types]


def list_token_names(value, *token_types, **settings):
    """Return the token names of `value` in the field `f`."""
    return [name for _, name in list_tokens({"f": value}, *token_types, **settings)]


def flatten_strings(value, path=None):
    """Yield the dotted path and the text of each string and boolean in `value`."""
    if isinstance(value, dict):
        for key, child in value.items():
            yield from flatten_strings(child, key if path is None else f"{path}.{key}")
    elif isinstance(value, list):
        for child in value:
            yield from flatten_strings(child, path)
    elif isinstance(value, str | bool):
        yield path, str(value)


def normalize_text(text):
    text = re.sub("[\t\n]", " ", unicodedata.normalize("NFKC", text).strip())
    return unicodedata.normalize("NFC", text.casefold()).strip(" ")


@given(json_objects, st.booleans())
def test_value_tokens_do_not_depend_on_json_escapes_or_whitespace(features, is_escaped):
    values = {(field, normalize_text(text)) for field, text in flatten_strings(features)}
    assume(all(len(field.encode()) <= 256 for field, _ in values))  # longer names are truncated
    separators = (" , ", " : ") if is_escaped else (",", ":")
    features_json = json.dumps(features, ensure_ascii=is_escaped, separators=separators).encode()

    tokens = Tokenizer(Settings(tokenizer_version=1)).list_tokens(features_json)

    actual = [(token.field, token.text) for token in tokens if token.token_type == TokenType.VALUE]
    expected = [(field, text) for field, text in values if 0 < len(text.encode()) <= 64]
    assert sorted(actual) == sorted(expected)


@given(six_digit_floats)
def test_buckets_contain_their_number_at_three_widths(number):
    names = list_token_names(number, TokenType.COARSE, TokenType.MIDDLE, TokenType.FINE)
    ranges = [get_bucket_range(name) for name in names]

    power = 2.0 ** (math.frexp(number)[1] - 1)
    assert [upper - lower for lower, upper in ranges] == [power, power / 4, power / 32]
    assert all(min(map(abs, bounds)) <= abs(number) < max(map(abs, bounds)) for bounds in ranges)
    assert all(lower * number > 0 for lower, _ in ranges)


@pytest.mark.parametrize(
    ("number", "expected"),
    [(63, []), (64, ["64"]), (404.0, ["404"]), (404.5, []), (94103, ["94103"]), (100_000, [])],
)
def test_integers_that_share_a_bucket_also_get_an_exact_token(number, expected):
    assert list_token_names(number, TokenType.EXACT) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Refund my  ORDER, my order!", ["refund", "my", "order"]),
        ("Straße ＡＢ café", ["strasse", "ab", "café"]),
        ("नमस्ते दुनिया", ["नमस्ते", "दुनिया"]),
        ("请给我退款", ["请给", "给我", "我退", "退款"]),
        ("win £5 🎉", ["win", "£", "5", "🎉"]),
        ("one-word", []),
        ("n/a", []),
        ("10.0.0.1", []),
        ("Rail.example*6f98bc", ["rail", "example", "6f98bc", "<id>"]),
        ("/api/users", ["api", "users"]),
        ("a|b|c", ["a", "b", "c"]),
        ("café_12", ["café", "12"]),
        ("disk-is-almost-full", ["disk", "is", "almost", "full"]),
        ("error 404 in 123456", ["error", "404", "in", "123456", "<number>"]),
        ("2026-03-01T09:15:00.123 from 10.0.0.1", ["<numbers>", "from", "10.0.0.1"]),
        ("é" * 40, ["é" * 32]),
    ],
)
def test_text_is_split_into_distinct_normalized_words(text, expected):
    assert list_token_names(text, TokenType.WORD) == expected


@pytest.mark.parametrize(
    ("kind", "value", "expected"),
    [
        ("category", 404.0, ["404"]),
        ("category", "New York", ["new york"]),
        ("text", "New York", ["new", "york"]),
        ("number", " 3.9E1 ", ["4*2^3"]),
        ("number", "N/A", ["n/a"]),
        ("ignore", "x", []),
    ],
)
def test_field_rules_override_the_inferred_kind(kind, value, expected):
    rules = (("*", "ignore"), ("f", kind))
    token_types = (TokenType.VALUE, TokenType.WORD, TokenType.MIDDLE)

    assert list_token_names(value, *token_types, fields=rules) == expected


def test_digest_depends_on_the_values_but_not_on_their_order_or_encoding():
    equal = [b'{"a":1.50,"b":"X"}', b'{"b":" x","c":null,"a":15e-1}', b'{"\\u0061":1.5,"b":"x"}']
    different = [b'{"a":1.501,"b":"x"}', b'{"a":"x","b":1.5}', b'{"a":1.5}']

    digests = Tokenizer(Settings()).tokenize(equal + different).digests.tolist()

    assert len(set(digests[:3])) == 1
    assert len(set(digests)) == 4


def test_digest_matches_the_stored_format():
    features = '{"sky":"Grey","note":{"text":"a phrase of several café words"},"n":-1.5}'.encode()

    assert Tokenizer(Settings()).tokenize([features]).digests.tolist() == [0x685B91A057E05C96]


def test_field_pairs_ignore_key_order_and_grow_linearly():
    def list_pairs(field_names):
        return sorted(list_tokens(dict.fromkeys(field_names, "v"), TokenType.FIELD_PAIR))

    assert list_pairs("abcde") == list_pairs("edcab")
    assert len(list_pairs("abcde")) == 10
    assert len(list_pairs(map(str, range(500)))) == 500


def test_row_over_a_limit_is_rejected_without_affecting_other_rows():
    tokenizer = Tokenizer(Settings(max_nesting=2, max_message_tokens=4))
    rows = [b'{"a":[[1]]}', b'{"a":[1]}', b'{"a":1e999}', b'{"a":"b c d e"}', b'{"a":"b c d b"}']

    tokenized = tokenizer.tokenize(rows)

    reasons = {row: error.reason for row, error in tokenized.errors.items()}
    assert reasons == {0: "too-deep", 2: "bad-number", 3: "too-many-tokens"}
    assert tokenized.digests[1] == tokenizer.tokenize([rows[1]]).digests[0]


@pytest.mark.parametrize("features", [b'{"a":1e999,"b":"x"}', b'{"a":"b c d e f g"}'])
def test_rejected_row_has_no_tokens(features):
    assert Tokenizer(Settings(max_message_tokens=4)).list_tokens(features) == []


def test_long_field_names_are_truncated_and_stay_distinct():
    tokens = list_tokens({"k" * 100_000: {"a": "x", "b": "x"}}, TokenType.VALUE)

    assert len({field for field, _ in tokens}) == 2
    assert all(len(field) <= 256 for field, _ in tokens)


def test_word_pairs_do_not_depend_on_ids_addresses_or_times():
    first = list_token_names("09:15:00 job a81f3 on 10.0.0.1 took 12345", TokenType.WORD_PAIR)
    second = list_token_names("23:01:59 job 77bc0 on 10.9.8.7 took 98765", TokenType.WORD_PAIR)

    assert first == second
    assert "job\t<id>" in first


@pytest.mark.parametrize(
    ("expected", "spellings"),
    [
        (
            "2026-03-01t09:15",
            [
                "2026-03-01 09:15:00",
                "2026-03-01T09:15:00Z",
                "2026-03-01 09:15",
                "2026-03-01T09:15:00.000000+00:00",
                "2026-03-01 09:15:00 UTC",
            ],
        ),
        ("2026-03-01", ["2026-03-01T00:00:00Z", "1 Mar 2026", "March 1, 2026", "Mar. 01 2026"]),
        ("2026-03-01t09:15:10.5+01", ["2026-03-01 09:15:10.500 +0100", "2026-03-01T09:15:10.5+01"]),
        ("2026-03-01t00:00-0330", ["2026-03-01 00:00:00-03:30", "2026-03-01T00:00-0330"]),
    ],
)
def test_all_spellings_of_a_date_time_are_one_category(expected, spellings):
    for spelling in spellings:
        assert list_token_names(spelling, *TokenType) == [expected]


@pytest.mark.parametrize("text", ["12 eggs 2026", "2026-03-01 09:15 ok", "32 mar 2026"])
def test_text_that_resembles_a_date_is_unchanged(text):
    assert list_token_names(text, TokenType.VALUE) == [text]


def test_version_1_keeps_its_tokens():
    features = {"Id": 94103, "at": "2026-03-01 09:15", "sum": "1.5", "to": "a.b/12345"}
    token_types = (TokenType.VALUE, TokenType.WORD, TokenType.MIDDLE, TokenType.EXACT)

    assert list_tokens(features, *token_types, tokenizer_version=1) == [
        ("Id", "5*2^14"),
        ("at", "2026-03-01 09:15"),
        *[("at", word) for word in ("2026", "03", "01", "09", "15")],
        ("sum", "1.5"),
        ("to", "a.b/12345"),
    ]


def test_rows_with_many_keys_and_short_values_are_scanned_whole():
    features = {f"k{index}": [1] * 20 for index in range(600)}

    tokenized = Tokenizer(Settings()).tokenize([json.dumps(features).replace(" ", "").encode()] * 2)

    assert tokenized.field_names == list(features)
    assert tokenized.parsed.row_starts.tolist() == [0, 12_000, 24_000]
