"""Subroutines that extract the tokens of one row from its parsed values.

A token is identified by a 64-bit key. `token_names` writes its name only when that is needed.
"""

import numpy as np

from stream_nb.native.hashing import combine_hash, hash_bytes
from stream_nb.native.intrinsics import load_uint64
from stream_nb.native.jit import inline, subroutine, to_signed
from stream_nb.native.numbers import get_bucket, parse_float, trim_trailing_zeros
from stream_nb.tokenizer.combinations import add_combinations, set_component
from stream_nb.tokenizer.token_buffer import TokenBuffer, add_token, hash_feature_group
from stream_nb.tokenizer.token_types import TokenType
from stream_nb.tokenizer.unicode import read_character
from stream_nb.tokenizer.values import (
    FORM_CATEGORY,
    FORM_EMPTY,
    FORM_NUMBER,
    FORM_PHRASE,
    FORM_QUOTED_DECIMAL,
    FORM_QUOTED_NUMBER,
    FORM_TEXT,
    LOOK_UP_NUMBERS,
    LOOK_UP_VALUES,
    LOOK_UP_WORDS,
    ParsedValues,
)
from stream_nb.tokenizer.words import MAX_TOKEN_BYTES, find_next_word, mask_word

#: The precision of the COARSE, MIDDLE and FINE buckets.
_BUCKET_MANTISSA_BITS = (0, 2, 5)
#: Integers in this range also get an EXACT token. Each smaller one has a FINE bucket to itself.
_MIN_EXACT_INTEGER = 64
_MAX_EXACT_INTEGER = 99_999
_MAX_EXACT_INTEGER_VERSION_1 = 65_535
_TEXT_BOUNDARY = -1
#: A word without digits that has at least this many characters also gets a STEM token.
_STEM_LENGTH = 5
#: The bit that marks a byte outside ASCII, for each of the first _STEM_LENGTH bytes.
_STEM_HIGH_BITS = np.uint64(0x80_80_80_80_80)


@inline
def encode_bucket(multiple: int, exponent: int) -> np.uint64:
    """Return the integer that is hashed for the bucket `multiple * 2**exponent`."""
    return np.uint64(multiple * 4096 + exponent)


@subroutine
def extract_tokens(parsed: ParsedValues, row: int, buffer: TokenBuffer) -> int:
    """Fill `buffer.tokens` with the distinct tokens of `row`, and return their number."""
    token_count = 0
    category_count = 0
    value_count = 0
    for value_index in range(parsed.row_starts[row], parsed.row_starts[row + 1]):
        value = parsed.values[value_index]
        field = parsed.fields[value["field_index"]]
        form = value["form"]
        value_count += form != FORM_EMPTY
        lookups = field["lookups"]
        start = to_signed(value["start"])
        end = to_signed(value["end"])
        is_category = FORM_CATEGORY <= form < FORM_TEXT
        if is_category or (form == FORM_NUMBER and lookups & LOOK_UP_VALUES):
            value_hash = value["code"]
            if not is_category:
                end = trim_trailing_zeros(parsed.text, start, end)
                value_hash = hash_bytes(parsed.text, start, end)
            token_type = TokenType.VALUE.value
            token_hash = combine_hash(hash_feature_group(token_type, field["hash"]), value_hash)
            token_index = add_token(
                buffer, token_count, token_hash, token_type, value_index, start, end, False
            )
            token_count += token_index == token_count
            if is_category and not buffer.tokens[token_index]["is_learned"]:
                buffer.tokens[token_index]["is_learned"] = True
                set_component(parsed, buffer, category_count, value_index, value_hash)
                category_count += end - start <= MAX_TOKEN_BYTES and form != FORM_QUOTED_DECIMAL
        is_number = (form == FORM_NUMBER) | (form == FORM_QUOTED_DECIMAL)
        if is_number or (form == FORM_QUOTED_NUMBER and lookups & LOOK_UP_NUMBERS):
            bits = value["code"]
            if form != FORM_NUMBER:
                bits = np.float64(parse_float(parsed.text, start, end)).view(np.uint64)
            token_count = _add_buckets(
                buffer, token_count, value_index, field["hash"], bits, is_number, parsed.version
            )
        if form >= FORM_PHRASE or (form > FORM_CATEGORY and lookups & LOOK_UP_WORDS):
            token_count = _add_words(parsed, buffer, token_count, value_index, form >= FORM_PHRASE)
    return add_combinations(parsed, buffer, row, token_count, category_count, value_count)


@inline
def _add_buckets(
    buffer: TokenBuffer,
    token_count: int,
    value_index: int,
    field_hash: np.uint64,
    bits: np.uint64,
    is_learned: bool,
    version: int,
) -> int:
    """Add the tokens of the float64 with `bits`, and return the new token count."""
    for level, mantissa_bits in enumerate(_BUCKET_MANTISSA_BITS):
        token_type = TokenType.COARSE.value + level
        multiple, exponent = get_bucket(bits, mantissa_bits)
        group_hash = hash_feature_group(token_type, field_hash)
        token_hash = combine_hash(group_hash, encode_bucket(multiple, exponent))
        token_index = add_token(
            buffer, token_count, token_hash, token_type, value_index, multiple, exponent, is_learned
        )
        token_count += token_index == token_count
    number = np.uint64(bits).view(np.float64)
    max_integer = _MAX_EXACT_INTEGER if version >= 2 else _MAX_EXACT_INTEGER_VERSION_1
    if _MIN_EXACT_INTEGER <= number <= max_integer and number == int(number):
        integer = int(number)
        group_hash = hash_feature_group(TokenType.EXACT.value, field_hash)
        token_hash = combine_hash(group_hash, encode_bucket(integer, 0))
        token_index = add_token(
            buffer,
            token_count,
            token_hash,
            TokenType.EXACT.value,
            value_index,
            integer,
            0,
            is_learned,
        )
        token_count += token_index == token_count
    return token_count


@subroutine
def _add_words(
    parsed: ParsedValues, buffer: TokenBuffer, token_count: int, value_index: int, is_learned: bool
) -> int:
    """Add a value's words and stems, and its word pairs if `is_learned`. Return the token count."""
    word_type = TokenType.WORD.value
    stem_type = TokenType.STEM.value
    pair_type = TokenType.WORD_PAIR.value
    value = parsed.values[value_index]
    field_hash = parsed.fields[value["field_index"]]["hash"]
    word_group_hash = hash_feature_group(word_type, field_hash)
    stem_group_hash = hash_feature_group(stem_type, field_hash)
    pair_group_hash = hash_feature_group(pair_type, field_hash)
    offset = to_signed(value["start"])
    value_end = to_signed(value["end"])
    # The text's boundaries pair with its first and last word, as if they were empty words.
    boundary_hash = hash_bytes(parsed.text, 0, 0)
    previous_index = _TEXT_BOUNDARY
    prefix_hash = combine_hash(pair_group_hash, boundary_hash)
    while True:
        start, end, offset, digit_count = find_next_word(
            parsed.text, offset, value_end, parsed.character_classes
        )
        if start == end:
            break
        if digit_count and parsed.version >= 2:
            mask, end, offset = mask_word(parsed.text, start, end, offset, value_end, digit_count)
            if mask[0] < mask[1]:
                # The word still counts by itself, and its mask replaces it in the word pairs.
                if start < end:
                    token_hash = combine_hash(word_group_hash, hash_bytes(parsed.text, start, end))
                    token_count += token_count == add_token(
                        buffer,
                        token_count,
                        token_hash,
                        word_type,
                        value_index,
                        start,
                        end,
                        is_learned,
                    )
                start, end = mask
        word_hash = hash_bytes(parsed.text, start, end)
        token_hash = combine_hash(word_group_hash, word_hash)
        word_index = add_token(
            buffer, token_count, token_hash, word_type, value_index, start, end, is_learned
        )
        token_count += word_index == token_count
        if not digit_count and parsed.version >= 2:
            stem_end = _find_stem_end(parsed, start, end)
            if stem_end > start:
                stem_hash = combine_hash(stem_group_hash, hash_bytes(parsed.text, start, stem_end))
                token_count += token_count == add_token(
                    buffer,
                    token_count,
                    stem_hash,
                    stem_type,
                    value_index,
                    start,
                    stem_end,
                    is_learned,
                )
        if is_learned:
            pair_hash = combine_hash(prefix_hash, word_hash)
            pair_index = add_token(
                buffer,
                token_count,
                pair_hash,
                pair_type,
                value_index,
                previous_index,
                word_index,
                True,
            )
            token_count += pair_index == token_count
        previous_index = word_index
        prefix_hash = combine_hash(pair_group_hash, word_hash)
    if previous_index >= 0 and is_learned:
        pair_hash = combine_hash(prefix_hash, boundary_hash)
        pair_index = add_token(
            buffer,
            token_count,
            pair_hash,
            pair_type,
            value_index,
            previous_index,
            _TEXT_BOUNDARY,
            True,
        )
        token_count += pair_index == token_count
    return token_count


@inline
def _find_stem_end(parsed: ParsedValues, start: int, end: int) -> int:
    """Return the end of the first _STEM_LENGTH characters of a word, or `start` if it has fewer."""
    if end - start < _STEM_LENGTH:
        return start
    if not load_uint64(parsed.text, start) & _STEM_HIGH_BITS:
        return start + _STEM_LENGTH
    offset = start
    for _ in range(_STEM_LENGTH):
        if offset >= end:
            return start
        offset = read_character(parsed.text, offset, parsed.character_classes)[1]
    return offset
