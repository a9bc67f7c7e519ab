"""Token types, and the stored and displayed forms of token names. This does not import numba."""

import re
from collections.abc import Callable
from enum import IntEnum
from typing import Self

#: The field name under which field pairs and triples are stored. No real field has it.
FIELD_PAIRS_NAME = ""

_BUCKET_PATTERN = re.compile(r"-?[1-9]\d?\*2\^(-\d{1,4}|\d{1,3}|10[01]\d|1020)")
_ESCAPED_CHARACTERS = {"t": "\t", "n": "\n"}


class TokenType(IntEnum):
    """How a token is derived from a value. A field and a token type form a feature group.

    The numbers are hashed into token keys, and the member names form Redis keys.
    """

    VALUE = 0
    WORD = 1
    #: A number's sign, binary exponent and first 0, 2 and 5 mantissa bits.
    COARSE = 2
    MIDDLE = 3
    FINE = 4
    EXACT = 5
    #: The first characters of a word, which its inflections share.
    STEM = 6
    # The following types are combinations. They do not enter the recent window, and most of them
    # are stored in the `mistakes` tables only.
    WORD_PAIR = 7
    FIELD_PAIR = 8
    FIELD_TRIPLE = 9

    @property
    def external_name(self) -> str:
        """The name in Redis keys, exports and reports, such as `word-pair`."""
        return self.name.lower().replace("_", "-")

    @classmethod
    def from_external_name(cls, external_name: str) -> Self:
        return cls[external_name.upper().replace("-", "_")]


TOKEN_TYPE_COUNT = len(TokenType)


def escape_name(name: str) -> str:
    """Return a class or field `name` as it is written inside the name of a count entry."""
    return name.replace("\\", "\\\\").replace("\t", "\\t").replace("\n", "\\n")


def unescape_name(name: str) -> str:
    """Return the inverse of `escape_name`."""
    if "\\" not in name:
        return name
    return re.sub(r"\\(.)", lambda match: _ESCAPED_CHARACTERS.get(match[1], match[1]), name)


def format_token(
    token_type: TokenType, name: str, get_field_name: Callable[[str], str] = str
) -> str:
    r"""Return the display text of the token with the stored `name`.

    `get_field_name` maps a field key in the name of a field pair to its display text.

    >>> format_token(TokenType.MIDDLE, "4*2^3")
    '32 to 40'
    >>> format_token(TokenType.FIELD_PAIR, "sky\tsunny\twind\ttrue")
    'sky = sunny, wind = true'
    >>> format_token(TokenType.FIELD_PAIR, "age\t9*2^2\tpets\t1")
    'age = 36 to 40, pets = 1'
    """
    if token_type >= TokenType.FIELD_PAIR:
        components = name.split("\t")
        terms = []
        for field, value in zip(components[::2], components[1::2], strict=True):
            value_type = TokenType.MIDDLE if _BUCKET_PATTERN.fullmatch(value) else TokenType.VALUE
            field_name = get_field_name(unescape_name(field))
            terms.append(f"{field_name} = {format_token(value_type, value)}")
        return ", ".join(terms)
    if token_type == TokenType.STEM:
        return f"{name}*"
    if TokenType.COARSE <= token_type <= TokenType.FINE and name != "0":
        lower_bound, upper_bound = get_bucket_range(name)
        return f"{lower_bound:.10g} to {upper_bound:.10g}"
    if token_type == TokenType.WORD_PAIR:
        first_word, second_word = name.split("\t")
        return f"{first_word or '(start)'} {second_word or '(end)'}"
    return name


def get_bucket_range(name: str) -> tuple[float, float]:
    """Return the lower and upper bound of the bucket with the stored `name`.

    The bucket `m*2^e` extends from that number, away from zero, to the next multiple of `2^e`.
    """
    multiple, _, exponent = name.partition("*2^")
    width = 2.0 ** int(exponent or 0)
    inner_multiple = int(multiple)
    outer_multiple = inner_multiple + (inner_multiple > 0) - (inner_multiple < 0)
    return min(inner_multiple, outer_multiple) * width, max(inner_multiple, outer_multiple) * width
