"""Unicode normalization and character classes.

Python applies the Unicode rules, and fills the lookup tables that kernels read. A character enters
the tables when it first occurs.
"""

import re
import unicodedata
from functools import cache

import numpy as np

from stream_nb.native.arrays import Array
from stream_nb.native.jit import inline, to_signed

#: The character classes for word segmentation. WHITESPACE and SEPARATOR end a word. UNSPACED is a
#: letter of a script that is written without spaces. A SYMBOL, such as an emoji, is a word.
UNCLASSIFIED, WHITESPACE, SEPARATOR, LETTER, UNSPACED, SYMBOL = range(6)

_CODE_POINT_COUNT = 0x110000
#: The class of each code point.
CHARACTER_CLASSES = np.zeros(_CODE_POINT_COUNT, np.uint8)

# A code point's mapping is one 64-bit integer, so that a kernel on another thread never reads half
# of it. Its low bytes are the normalized character in UTF-8, and the higher bits are these fields.
MAX_MAPPING_BYTES = 6
#: 8 bits: the canonical combining class of the last character of the decomposition.
COMBINING_CLASS_SHIFT = 48
#: 3 bits: the size of the normalized character, in bytes.
SIZE_SHIFT = 56
#: Unset for a character that has not occurred yet, and for one that only Python can normalize.
IS_MAPPED = 1 << 59
IS_COMBINING_MARK = 1 << 60
#: The character may be the second, or the first, of a pair that composes into one character.
COMPOSES_BACKWARD = 1 << 61
COMPOSES_FORWARD = 1 << 62
#: A mapping has at most this many bytes for each byte of its character.
MAX_EXPANSION = 3

_UNSPACED_SCRIPTS = (
    "CJK",
    "IDEOGRAPHIC",
    "HIRAGANA",
    "KATAKANA",
    "THAI",
    "LAO",
    "KHMER",
    "MYANMAR",
)
#: ECMA-48: a control sequence, an operating system command, or any other escape sequence.
_TERMINAL_ESCAPE_PATTERN = re.compile(
    r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(?:\x07|\x1b\\)|[ -/]*[0-~])"
)
#: Unicode's Default_Ignorable_Code_Point property, which `unicodedata` does not expose.
_INVISIBLE_PATTERN = re.compile(
    r"[\xad\u034f\u061c\u115f\u1160\u17b4\u17b5\u180b-\u180f\u200b-\u200f\u202a-\u202e"
    r"\u2060-\u206f\u3164\ufe00-\ufe0f\ufeff\uffa0\ufff0-\ufff8\U0001bca0-\U0001bca3"
    r"\U0001d173-\U0001d17a\U000e0000-\U000e0fff]"
)
#: No character above this one takes part in a canonical composition.
_MAX_COMPOSING_CODE_POINT = 0x1FFFF
_ASCII_CHARACTERS = frozenset(map(chr, range(128)))
_classified_characters: set[str] = set()


def _classify_characters(characters: frozenset[str]) -> None:
    """Add `characters` to `CHARACTER_CLASSES`."""
    for character in characters - _classified_characters:
        category = unicodedata.category(character)
        character_class = SYMBOL if category in ("Sc", "So") else SEPARATOR
        if character.isspace():
            character_class = WHITESPACE
        elif category[0] in "LMN":
            is_unspaced = unicodedata.name(character, "").startswith(_UNSPACED_SCRIPTS)
            character_class = UNSPACED if is_unspaced else LETTER
        CHARACTER_CLASSES[ord(character)] = character_class
        _classified_characters.add(character)


_classify_characters(_ASCII_CHARACTERS)


@cache
def _find_composing_characters() -> tuple[set[str], set[str]]:
    """Return the first characters, and the second characters, of all canonical compositions."""
    # Hangul composes by formula: a leading consonant with a vowel, then with a trailing consonant.
    firsts = set(map(chr, range(0x1100, 0x1113)))
    seconds = set(map(chr, [*range(0x1161, 0x1176), *range(0x11A8, 0x11C3)]))
    for character in filter(unicodedata.decomposition, map(chr, range(_MAX_COMPOSING_CODE_POINT))):
        parts = unicodedata.decomposition(character).split()
        is_canonical_pair = len(parts) == 2 and not parts[0].startswith("<")
        if is_canonical_pair and unicodedata.is_normalized("NFC", character):
            firsts.add(chr(int(parts[0], 16)))
            seconds.add(chr(int(parts[1], 16)))
    return firsts, seconds


class Normalizer:
    """The normalization of one tokenizer version, and the table from which kernels repeat it."""

    def __init__(self, tokenizer_version: int) -> None:
        self._tokenizer_version = tokenizer_version
        #: By code point.
        self.mappings = np.zeros(_CODE_POINT_COUNT, np.int64)
        self._mapped_characters: set[str] = set()

    def normalize_strings(self, strings: list[str]) -> list[bytes]:
        r"""Return `strings` in UTF-8: trimmed, case-folded, and without tabs and newlines.

        Their characters are added to `mappings` and to `CHARACTER_CLASSES`.

        >>> Normalizer(2).normalize_strings([" Straße\n", "a\tB", "\x1b[1mİz\xadmir"])
        [b'strasse', b'a b', b'izmir']
        """
        normalized = [unicodedata.normalize("NFC", self._fold_text(s)).strip() for s in strings]
        _classify_characters(frozenset("".join(normalized)))
        for character in _ASCII_CHARACTERS.union("".join(strings)) - self._mapped_characters:
            self.mappings[ord(character)] = self._build_mapping(character)
            self._mapped_characters.add(character)
        return list(map(str.encode, normalized))

    def _fold_text(self, text: str) -> str:
        """Apply every rule but the final composition, which case folding makes necessary."""
        if self._tokenizer_version >= 2:
            text = _INVISIBLE_PATTERN.sub("", _TERMINAL_ESCAPE_PATTERN.sub("", text))
        text = unicodedata.normalize("NFKC", text).casefold().replace("\n", " ").replace("\t", " ")
        if self._tokenizer_version >= 2:
            # Turkish has a dotted and a dotless i, and case folding assumes another language.
            text = text.replace("i\u0307", "i").replace("\u0131", "i")
        return text

    def _build_mapping(self, character: str) -> int:
        """Return the entry of `mappings` for `character`.

        A string's normalization is the concatenation of its characters' unless marks are reordered
        or characters compose. That can happen before case folding and after it, so the fields
        describe both decompositions.
        """
        folded = self._fold_text(character)
        if not folded:
            return IS_MAPPED
        normalized = unicodedata.normalize("NFC", folded)
        encoded = normalized.encode()
        before = unicodedata.normalize("NFKD", character)
        after = unicodedata.normalize("NFD", folded)
        is_mark = bool(unicodedata.combining(before[0]) or unicodedata.combining(after[0]))
        max_size = min(MAX_MAPPING_BYTES, MAX_EXPANSION * len(character.encode()))
        if len(encoded) > max_size or (is_mark and (before != after or len(before) > 1)):
            return 0
        _classify_characters(frozenset(normalized))
        firsts, seconds = _find_composing_characters()
        combining_class = max(unicodedata.combining(before[-1]), unicodedata.combining(after[-1]))
        return (
            int.from_bytes(encoded, "little")
            | combining_class << COMBINING_CLASS_SHIFT
            | len(encoded) << SIZE_SHIFT
            | IS_MAPPED
            | IS_COMBINING_MARK * is_mark
            | COMPOSES_BACKWARD * (before[0] in seconds or after[0] in seconds)
            | COMPOSES_FORWARD * (not firsts.isdisjoint(before + after))
        )


@cache
def get_normalizer(tokenizer_version: int) -> Normalizer:
    """Return the normalizer that the process's tokenizers of `tokenizer_version` share."""
    return Normalizer(tokenizer_version)


@inline
def decode_utf8(text: Array, offset: int) -> tuple[int, int]:
    """Return the code point that starts at `offset`, and its end offset."""
    first = to_signed(text[np.uint64(offset)])
    if first < 0x80:
        return first, offset + 1
    code_point = first << 6 | text[np.uint64(offset + 1)] & 0x3F
    if first < 0xE0:
        return code_point & 0x7FF, offset + 2
    code_point = code_point << 6 | text[np.uint64(offset + 2)] & 0x3F
    if first < 0xF0:
        return code_point & 0xFFFF, offset + 3
    return (code_point << 6 | text[np.uint64(offset + 3)] & 0x3F) & 0x1FFFFF, offset + 4


@inline
def read_character(text: Array, offset: int, character_classes: Array) -> tuple[int, int]:
    """Return the class of the UTF-8 character that starts at `offset`, and its end offset."""
    code_point, end = decode_utf8(text, offset)
    return character_classes[np.uint64(code_point)], end


@inline
def find_character_start(text: Array, offset: int) -> int:
    """Return the start of the UTF-8 character that contains the byte at `offset`."""
    while text[offset] & 0xC0 == 0x80:
        offset -= 1
    return offset


@inline
def truncate_utf8(text: Array, start: int, end: int, max_bytes: int) -> int:
    """Return the end of `text[start:end]`, truncated to `max_bytes` at a character boundary."""
    return find_character_start(text, start + max_bytes) if end - start > max_bytes else end
