"""Subroutines that split a normalized string into words, and mask ids, addresses and times."""

import numpy as np

from stream_nb.native.arrays import Array
from stream_nb.native.jit import inline, subroutine
from stream_nb.native.numbers import is_digit
from stream_nb.tokenizer.unicode import LETTER, SEPARATOR, UNSPACED, read_character, truncate_utf8

#: A longer string has word tokens only, and a longer word is truncated.
MAX_TOKEN_BYTES = 64
#: The punctuation within a compound such as `never-married`, which is one category.
CONNECTORS = b"-_'"

#: The masks' names. Every text starts with them, so that a token can refer to one by its offsets.
MASK_NAMES = np.frombuffer(b"<number><id><numbers>", np.uint8)
_NUMBER_MASK = (0, 8)
_ID_MASK = (8, 12)
_NUMBER_RUN_MASK = (12, 21)
_NO_MASK = (0, 0)

#: A shorter word with digits, such as a status code, is not masked.
_MIN_MASKED_BYTES = 5
_MIN_RUN_NUMBERS = 3
#: A run of numbers up to the size of an IPv4 address is a word too, unless it is a time.
_MAX_RUN_WORD_BYTES = 15
_MAX_COMPOUND_WORDS = 3
#: A shorter value, such as `n/a`, is an abbreviation.
_MIN_JOINED_BYTES = 5
_COLON, _NINE = b":9"
_IS_RUN_SEPARATOR = np.isin(np.arange(256), list(b":.-/,t"))
_IS_CONNECTOR = np.isin(np.arange(256), list(CONNECTORS))


@inline
def find_next_word(
    text: Array, offset: int, end: int, character_classes: Array
) -> tuple[int, int, int, int]:
    """Find the first word in `text[offset:end]`, which is empty if there is none.

    Return its start, its end, the next offset, and its number of ASCII digits.
    """
    start = offset
    character_class = SEPARATOR
    while character_class <= SEPARATOR:
        if offset >= end:
            return end, end, end, 0
        start = offset
        character_class, offset = read_character(text, offset, character_classes)
    digit_count = int(text[np.uint64(start)] <= _NINE and character_class == LETTER)
    if character_class == LETTER:
        while offset < end:
            character_class, next_offset = read_character(text, offset, character_classes)
            if character_class != LETTER:
                break
            digit_count += text[np.uint64(offset)] <= _NINE
            offset = next_offset
    elif character_class == UNSPACED and offset < end:
        # Overlapping character bigrams. The last character of a run occurs only in its bigram.
        character_class, next_offset = read_character(text, offset, character_classes)
        if character_class == UNSPACED:
            has_next_bigram = (
                next_offset < end
                and read_character(text, next_offset, character_classes)[0] == UNSPACED
            )
            return start, next_offset, offset if has_next_bigram else next_offset, 0
    return start, truncate_utf8(text, start, offset, MAX_TOKEN_BYTES), offset, digit_count


@subroutine
def mask_word(
    text: Array, start: int, end: int, next_offset: int, value_end: int, digit_count: int
) -> tuple[tuple[int, int], int, int]:
    """Classify a word with digits that `find_next_word` returned.

    Return the offsets of its mask's name, which are equal if it has none; the word's new end,
    which is `start` if only the mask counts; and the new next offset.
    """
    number_count = 1
    is_time = False
    offset = start
    while offset < value_end:
        if not is_digit(text[offset]):
            has_next_number = offset + 1 < value_end and is_digit(text[offset + 1])
            if offset == start or not (has_next_number and _IS_RUN_SEPARATOR[text[offset]]):
                break
            number_count += 1
            is_time |= text[offset] == _COLON
        offset += 1
    if number_count >= _MIN_RUN_NUMBERS and offset >= next_offset:
        is_word = not is_time and offset - start <= _MAX_RUN_WORD_BYTES
        return _NUMBER_RUN_MASK, offset if is_word else start, offset
    if end - start < _MIN_MASKED_BYTES:
        return _NO_MASK, end, next_offset
    return _NUMBER_MASK if digit_count == next_offset - start else _ID_MASK, end, next_offset


@subroutine
def has_joined_words(text: Array, start: int, end: int, character_classes: Array) -> bool:
    """Return whether a value without spaces has several words, as a path or a payee does.

    A short compound has not, and neither has a value in which every word has a digit.
    """
    word_count = 0
    has_plain_word = False
    is_compound = True
    offset = start
    while offset < end:
        word_start, _, word_end, digit_count = find_next_word(text, offset, end, character_classes)
        if word_start == end:
            break
        if word_count:
            is_compound &= word_start == offset + 1 and _IS_CONNECTOR[text[offset]]
        is_compound &= digit_count == 0
        is_letter = read_character(text, word_start, character_classes)[0] == LETTER
        has_plain_word |= is_letter and digit_count == 0
        word_count += 1
        offset = word_end
    min_word_count = _MAX_COMPOUND_WORDS + 1 if is_compound else 2
    return has_plain_word and word_count >= min_word_count and end - start >= _MIN_JOINED_BYTES
