"""The buffer that holds the distinct tokens of one row."""

from typing import NamedTuple, Self

import numpy as np

from stream_nb.native.arrays import Array
from stream_nb.native.hashing import combine_hash
from stream_nb.native.jit import inline, to_signed
from stream_nb.tokenizer.token_types import TokenType

TOKEN_DTYPE = np.dtype(
    [
        # The hash of the token type, the field and each component of the name. Never 0.
        ("key", "u8"),
        # The index in `ParsedValues.values` of the value that produced the token.
        ("value_index", "u4"),
        # The source of the name: a start and end offset in the text, a bucket's multiple and
        # exponent, the indexes of two earlier tokens (a word pair; -1 is the text's boundary), or
        # the indexes of two values (a field pair, or a triple with `value_index` as its third).
        ("first", "i4"),
        ("second", "i4"),
        # The token's slot in `TokenBuffer.hash_set`.
        ("hash_slot", "u4"),
        # The token's index in the model's token table, or -1. The model sets it.
        ("table_index", "i4"),
        # The feature group that has the token's weights. The model sets it.
        ("group", "u4"),
        # Scratch of the model: in the nth row, the index of the nth known token.
        ("known_index", "u4"),
        ("token_type", "u1"),
        # False for a token that is only looked up.
        ("is_learned", "?"),
        # False for a token that is learned only as a mistake balance.
        ("is_counted", "?"),
    ],
    align=True,
)
#: A value that is combined with others: the hashes of its field and of its name in a combination.
_COMPONENT_DTYPE = np.dtype([("field_hash", "u8"), ("hash", "u8"), ("value_index", "i8")])
#: Holds the name of a bucket, and the padding that hashing needs.
_NAME_SCRATCH_BYTES = 64

_LOWEST_BIT = np.uint64(1)


class TokenBuffer(NamedTuple):
    """Reusable storage for the tokens of one row."""

    #: Rows of `TOKEN_DTYPE`.
    tokens: Array
    #: A hash set of indexes into `tokens`. An entry is valid only if the token's `hash_slot` points
    #: back to it, so the set never has to be cleared.
    hash_set: Array
    #: Rows of `_COMPONENT_DTYPE`: the values that form field pairs.
    components: Array
    name_scratch: Array

    @classmethod
    def allocate(cls, capacity: int) -> Self:
        """Return a buffer for a row with at most `capacity` tokens."""
        hash_set = np.zeros(1 << (2 * capacity).bit_length(), np.uint32)
        components = np.zeros(capacity, _COMPONENT_DTYPE)
        name_scratch = np.zeros(_NAME_SCRATCH_BYTES, np.uint8)
        return cls(np.zeros(capacity, TOKEN_DTYPE), hash_set, components, name_scratch)


@inline
def hash_feature_group(token_type: int, field_hash: np.uint64) -> np.uint64:
    """Return the hash that the key of each token of this type and field starts from."""
    return combine_hash(np.uint64(token_type), field_hash)


@inline
def finalize_key(token_hash: np.uint64) -> np.uint64:
    """Return the key for `token_hash`. It is never 0, which marks an empty hash slot."""
    return token_hash | _LOWEST_BIT


@inline
def write_token(
    buffer: TokenBuffer,
    token_index: int,
    token_hash: np.uint64,
    token_type: int,
    value_index: int,
    first: int,
    second: int,
) -> None:
    token = buffer.tokens[token_index]
    token["key"] = finalize_key(token_hash)
    token["token_type"] = token_type
    token["value_index"] = value_index
    token["first"] = first
    token["second"] = second
    token["is_learned"] = True
    token["is_counted"] = token_type < TokenType.WORD_PAIR.value


@inline
def add_token(
    buffer: TokenBuffer,
    token_count: int,
    token_hash: np.uint64,
    token_type: int,
    value_index: int,
    first: int,
    second: int,
    is_learned: bool,
) -> int:
    """Append a token unless the row has it, and return its index: `token_count` if it is new."""
    tokens = buffer.tokens
    hash_set = buffer.hash_set
    mask = len(hash_set) - 1
    hash_slot = to_signed(token_hash >> np.uint64(32)) & mask
    while (
        hash_set[hash_slot] < token_count and tokens[hash_set[hash_slot]]["hash_slot"] == hash_slot
    ):
        token_index = to_signed(hash_set[hash_slot])
        if tokens[token_index]["key"] == finalize_key(token_hash):
            tokens[token_index]["is_learned"] |= is_learned
            return token_index
        hash_slot = (hash_slot + 1) & mask
    write_token(buffer, token_count, token_hash, token_type, value_index, first, second)
    hash_set[hash_slot] = token_count
    tokens[token_count]["hash_slot"] = hash_slot
    tokens[token_count]["is_learned"] = is_learned
    return token_count
