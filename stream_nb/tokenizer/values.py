"""Kernels that classify and hash each scanned value, and compute each row's digest."""

from string import ascii_lowercase, digits
from typing import NamedTuple

import numpy as np

from stream_nb.native.arrays import Array, StructRow
from stream_nb.native.hashing import combine_hash, hash_bytes
from stream_nb.native.jit import inline, kernel, subroutine, to_signed
from stream_nb.native.numbers import is_digit, parse_float, trim_trailing_zeros
from stream_nb.tokenizer.dates import NOT_A_DATE, normalize_date
from stream_nb.tokenizer.json_scanner import NUMBER_LITERAL
from stream_nb.tokenizer.token_types import TokenType
from stream_nb.tokenizer.unicode import UNSPACED, read_character, truncate_utf8
from stream_nb.tokenizer.words import CONNECTORS, MAX_TOKEN_BYTES, has_joined_words

#: The kinds that `--field` can assign. With None, each value's form is inferred from the value.
FIELD_KINDS = (None, "category", "number", "text", "ignore")
_KIND_INFERRED, _KIND_CATEGORY, _KIND_NUMBER, _KIND_TEXT, _KIND_IGNORE = range(len(FIELD_KINDS))

#: `start` and `end` locate the field's escaped key in the text. `kind` indexes `FIELD_KINDS`.
#: `lookups` has a bit for each token type that the field learns, in these rows or in the model.
#: A value of another form is also looked up, but not learned, as those types.
FIELD_DTYPE = np.dtype(
    [("hash", "u8"), ("start", "u4"), ("end", "u4"), ("kind", "u1"), ("lookups", "u1")], align=True
)
LOOK_UP_VALUES = 1 << TokenType.VALUE
LOOK_UP_WORDS = 1 << TokenType.WORD
LOOK_UP_NUMBERS = 1 << TokenType.COARSE

# The form of a value determines its tokens. Kernels rely on the order of these constants.
#: No tokens: the value is blank, or its field is ignored.
FORM_EMPTY = 0
#: Bucket tokens. The number is also looked up among its field's values.
FORM_NUMBER = 1
#: One VALUE token.
FORM_CATEGORY = 2
#: As FORM_SINGLE_WORD, with bucket tokens: a string such as "12.50" may be an amount or a code.
FORM_QUOTED_DECIMAL = 3
#: As FORM_SINGLE_WORD, and also looked up among its field's numbers.
FORM_QUOTED_NUMBER = 4
#: One VALUE token. The value is also looked up among its field's words.
FORM_SINGLE_WORD = 5
#: One VALUE token, and word tokens.
FORM_PHRASE = 6
#: Word tokens only.
FORM_TEXT = 7

#: By form, the lookups that can find the tokens that a value learns.
_LOOKUPS_BY_FORM = np.zeros(FORM_TEXT + 1, np.uint8)
_LOOKUPS_BY_FORM[[FORM_NUMBER, FORM_QUOTED_DECIMAL]] |= LOOK_UP_NUMBERS
_LOOKUPS_BY_FORM[FORM_CATEGORY:FORM_TEXT] |= LOOK_UP_VALUES
_LOOKUPS_BY_FORM[FORM_PHRASE:] |= LOOK_UP_WORDS

_MAX_CATEGORY_BYTES = 1024
#: In a row with at most this many values, all categories are paired. In a wider row, each category
#: starts one pair.
MAX_FULLY_PAIRED_VALUES = 8

_SPACE, _ZERO, _MINUS, _DECIMAL_POINT = b" 0-."

# Summed over a short string, `_BYTE_COUNTERS` counts each class of bytes in one byte of the sum.
_SPACE_UNIT, _NON_ASCII_UNIT, _DIGIT_UNIT, _PUNCTUATION_UNIT, _CONNECTOR_UNIT = (
    1 << 8 * index for index in range(5)
)
_BYTE_COUNTERS = np.full(256, _PUNCTUATION_UNIT, np.int64)
_BYTE_COUNTERS[: _SPACE + 1] = _SPACE_UNIT
_BYTE_COUNTERS[0x80:] = _NON_ASCII_UNIT
_BYTE_COUNTERS[list(digits.encode())] = _DIGIT_UNIT
_BYTE_COUNTERS[list(CONNECTORS)] = _CONNECTOR_UNIT
_BYTE_COUNTERS[list(ascii_lowercase.encode())] = 0


class ParsedValues(NamedTuple):
    """The values of a batch of rows, as kernels take them."""

    #: `MASK_NAMES`, the fields' keys, the normalized values, and 8 bytes of padding.
    text: Array
    #: Rows of `VALUE_DTYPE`. The `code` of a number is its bits, and that of a string its hash.
    values: Array
    #: The index of each row's first value, followed by the number of values.
    row_starts: Array
    #: Rows of `FIELD_DTYPE`.
    fields: Array
    character_classes: Array
    #: The tokenizer version.
    version: int


@kernel
def parse_values(parsed: ParsedValues) -> tuple[Array, Array, Array, Array]:
    """Complete the scanned values and the fields of `parsed` in place, and summarize each row.

    Return, per row: the digest, an estimate of the token count, an upper bound on the token count,
    and whether a number is infinite.
    """
    text = parsed.text
    row_count = len(parsed.row_starts) - 1
    for field in parsed.fields:
        field["hash"] = hash_bytes(text, field["start"], field["end"])
    digests = np.zeros(row_count, np.uint64)
    estimated_counts = np.zeros(row_count, np.int64)
    max_counts = np.zeros(row_count, np.int64)
    has_infinity = np.zeros(row_count, np.bool_)
    _parse_rows(parsed, digests, estimated_counts, max_counts, has_infinity)
    return digests, estimated_counts, max_counts, has_infinity


@subroutine
def _parse_rows(
    parsed: ParsedValues,
    digests: Array,
    estimated_counts: Array,
    max_counts: Array,
    has_infinity: Array,
) -> None:
    for row in range(len(digests)):
        digest = np.uint64(0)
        estimated_count = 0
        max_count = 0
        for value in parsed.values[parsed.row_starts[row] : parsed.row_starts[row + 1]]:
            field = parsed.fields[value["field_index"]]
            form = _parse_value(parsed, value, field["kind"])
            value["form"] = form
            if form == FORM_EMPTY:
                continue
            # A sum, so that the digest does not depend on the order of the values.
            digest += combine_hash(field["hash"], value["code"])
            size = value["end"] - to_signed(value["start"])
            estimated_count += 4 + (form >= FORM_PHRASE) * size // 4
            # A value token, 4 bucket tokens, a triple, the field pairs, and 2 text tokens per byte.
            max_count += 6 + MAX_FULLY_PAIRED_VALUES // 2 + (form > FORM_CATEGORY) * 2 * size
            field["lookups"] |= _LOOKUPS_BY_FORM[form]
            if form == FORM_NUMBER and np.isinf(np.uint64(value["code"]).view(np.float64)):
                has_infinity[row] = True
        value_count = parsed.row_starts[row + 1] - parsed.row_starts[row]
        if parsed.version >= 2 and value_count <= MAX_FULLY_PAIRED_VALUES:
            estimated_count += value_count * (value_count - 1) // 2  # the counted combinations
        digests[row] = digest
        estimated_counts[row] = estimated_count
        max_counts[row] = max_count


@inline
def _parse_value(parsed: ParsedValues, value: StructRow, field_kind: int) -> int:
    """Trim `value`, set its `code`, and return its `FORM_*` constant."""
    text = parsed.text
    start = to_signed(value["start"])
    end = to_signed(value["end"])
    while start < end and text[np.uint64(start)] == _SPACE:
        start += 1
    while start < end and text[np.uint64(end - 1)] == _SPACE:
        end -= 1
    if start == end or field_kind == _KIND_IGNORE:
        return FORM_EMPTY
    value["start"] = start
    value["end"] = end
    is_number_literal = value["form"] == NUMBER_LITERAL
    if field_kind == _KIND_NUMBER or (field_kind == _KIND_INFERRED and is_number_literal):
        number = parse_float(text, start, end)
        if not np.isnan(number):
            value["code"] = np.float64(number).view(np.uint64)
            return FORM_NUMBER
    date_end = NOT_A_DATE
    if is_number_literal:
        end = trim_trailing_zeros(text, start, end)
    elif parsed.version >= 2:
        date_end = normalize_date(text, start, end)
        end = end if date_end == NOT_A_DATE else date_end
    if field_kind == _KIND_CATEGORY:
        end = truncate_utf8(text, start, end, _MAX_CATEGORY_BYTES)
    value["end"] = end
    value["code"] = hash_bytes(text, start, end)
    if field_kind == _KIND_CATEGORY:
        return FORM_CATEGORY
    if field_kind == _KIND_TEXT or end - start > MAX_TOKEN_BYTES:
        return FORM_TEXT
    return _classify_short_string(parsed, start, end) if date_end == NOT_A_DATE else FORM_CATEGORY


@inline
def _classify_short_string(parsed: ParsedValues, start: int, end: int) -> int:
    """Return the form of a trimmed string of 1 to `MAX_TOKEN_BYTES` bytes."""
    text = parsed.text
    counters = 0
    for offset in range(start, end):
        counters += _BYTE_COUNTERS[text[np.uint64(offset)]]
    if counters & 0xFF * _SPACE_UNIT:
        return FORM_PHRASE
    if counters in (0, _CONNECTOR_UNIT, 2 * _CONNECTOR_UNIT):  # ASCII words, or a short compound
        return FORM_SINGLE_WORD
    if counters & 0xFF * _NON_ASCII_UNIT:
        offset = start
        while offset < end:
            character_class, offset = read_character(text, offset, parsed.character_classes)
            if character_class == UNSPACED:
                return FORM_PHRASE
    elif _is_number(text, start, end):
        has_fraction = counters & 0xFF * _PUNCTUATION_UNIT != 0
        return FORM_QUOTED_DECIMAL if has_fraction and parsed.version >= 2 else FORM_QUOTED_NUMBER
    if parsed.version >= 2 and has_joined_words(text, start, end, parsed.character_classes):
        return FORM_PHRASE
    return FORM_SINGLE_WORD


@subroutine
def _is_number(text: Array, start: int, end: int) -> bool:
    """Return whether `text[start:end]` is a finite number. A leading zero marks a code: `007`."""
    first = start + (text[start] == _MINUS)
    if not (is_digit(text[end - 1]) and is_digit(text[first])):
        return False
    if text[first] == _ZERO and first + 1 < end and text[first + 1] != _DECIMAL_POINT:
        return False
    return bool(np.isfinite(parse_float(text, start, end)))
