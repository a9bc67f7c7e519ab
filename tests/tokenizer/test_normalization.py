"""Kernels normalize text from tables exactly as Python's Unicode functions do."""

import json
import random
import unicodedata
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stream_nb.settings import Settings
from stream_nb.tokenizer.tokenizer import Tokenizer
from stream_nb.tokenizer.unicode import Normalizer, get_normalizer

#: Characters that compose, are reordered, expand, disappear or are trimmed.
CONTEXT_DEPENDENT_CHARACTERS = (
    'aAiIsS<= \t\n\r\x1c\x85\xa0\u2028"\\/\x1b[]0;m\x07\xad\u200b\u200d\ufe0f'
    "\u0301\u0307\u0316\u0323\u0327\u0338\u0344\u0345\u0130\u0131\xdf\u1e9e\xe9\u01f0\u0390\u1fb3"
    "\u03b1\u03a3\u0438\u0306\u0928\u093c\u094d\u0958\u09c7\u09be\u0995\u0e01\u0e33\u0e38\u0e48"
    "\u0f71\u0f73\u1100\u1161\u11a8\uac00\u314f\u304b\u3099\uff76\uff9e\xa8\xbd\ufb01\ufdfa\u212b"
    "\U0001d15e\U0001d165\U0001f389\U00016d63\U00016d67"
)


def normalize_in_tokenizer(strings, version, *, is_escaped=False):
    rows = [json.dumps({"f": string}, ensure_ascii=is_escaped).encode() for string in strings]
    settings = Settings(tokenizer_version=version, fields=(("f", "ignore"),))
    parsed = Tokenizer(settings).tokenize(rows).parsed
    spans = parsed.values[["start", "end"]].tolist()
    return [parsed.text[start:end].tobytes().strip(b" ") for start, end in spans]


def normalize_as_version_1(text):
    text = unicodedata.normalize("NFKC", text).strip().replace("\n", " ").replace("\t", " ")
    return unicodedata.normalize("NFC", text.casefold()).encode()


@given(st.lists(st.text(max_size=12), max_size=20), st.sampled_from([1, 2]), st.booleans())
def test_tables_equal_python_on_any_text(strings, version, is_escaped):
    expected = get_normalizer(version).normalize_strings(strings)  # this fills the tables

    assert normalize_in_tokenizer(strings, version, is_escaped=is_escaped) == expected


@pytest.mark.parametrize("version", [1, 2])
def test_tables_equal_python_where_characters_interact(version):
    generator = random.Random(version)
    strings = [
        "".join(generator.choices(CONTEXT_DEPENDENT_CHARACTERS, k=generator.randint(1, 5)))
        for _ in range(30_000)
    ]
    expected = get_normalizer(version).normalize_strings(strings)

    assert normalize_in_tokenizer(strings, version, is_escaped=version == 1) == expected
    if version == 1:
        assert expected == list(map(normalize_as_version_1, strings))


def test_common_scripts_and_escapes_need_no_python_once_their_characters_are_known():
    strings = [
        "Верните ДЕНЬГИ, пожалуйста…",
        "请给我退款！",
        "환불해 주세요",
        "返金してください",
        "नमस्ते दुनिया",
        "আমার টাকা",
        "น้ำที่สั่ง",
        "مَرْحَبًا",
        'İade "ÜCRETİ"\n\x1b[1;32mok\x1b[0m ❤️🎉',
    ]
    expected = normalize_in_tokenizer(strings, 2)

    with patch.object(Normalizer, "normalize_strings", side_effect=AssertionError):
        assert normalize_in_tokenizer(strings, 2) == expected
        assert normalize_in_tokenizer(strings, 2, is_escaped=True) == expected


@pytest.mark.parametrize(
    "text",
    [
        "cl\xadaim pr\xadize",
        "\ufeffcla\u200bim \u202epri\u2060ze\U000e0041",
        "\x1b[32mclaim\x1b[0m \x1b[38;5;1mprize\x1b(B\x1b[m",
        "\x1b]8;;https://example.com\x1b\\claim\x1b]8;;\x07 prize",
        "CLAİM PRİZE",
        "cla\u0131m pri\u0307ze",
    ],
)
def test_invisible_characters_escapes_and_turkish_i_do_not_change_words(text):
    for _ in range(2):  # in Python, and then from the tables
        assert normalize_in_tokenizer([text], 2) == [b"claim prize"]
    assert normalize_in_tokenizer([text], 1) == [normalize_as_version_1(text)]
