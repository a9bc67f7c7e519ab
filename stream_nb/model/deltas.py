"""The stored form of a model, or of a change to one, in Redis and in exports. Loads no numba.

Every value is absolute, not an increment. A table holds one feature group's count entries, each
named `token TAB class`: UTF-8, with no newline. delta_codec.py converts to and from the arrays.
"""

from collections.abc import Iterator
from typing import NamedTuple, Self

import msgspec

from stream_nb.tokenizer.token_types import TokenType, unescape_name

#: A table holds either how often each token occurred with each class, or their mistake balance.
TABLE_KINDS = ("counts", "mistakes")
COUNTS, MISTAKES = TABLE_KINDS
#: The kind of a table that holds a vector field's class sums instead: see vector_state.py.
SUMS = "sums"


class TableName(NamedTuple):
    """The parts of a table's name.

    >>> str(TableName(COUNTS, TokenType.VALUE, "outlook"))
    'counts:value:outlook'
    """

    kind: str
    token_type: TokenType
    field: str

    def __str__(self) -> str:
        return f"{self.kind}:{self.token_type.external_name}:{self.field}"

    @classmethod
    def parse(cls, name: str) -> Self:
        kind, token_type, field = name.split(":", 2)
        return cls(kind, TokenType.from_external_name(token_type), field)


class TableDelta(msgspec.Struct):
    """The entries to set and to delete in one table, which is one Redis hash."""

    name: str
    #: `name NEWLINE value NEWLINE name NEWLINE value`, or empty. No value is 0.
    entries: bytes = msgspec.field(default=b"", name="cells")
    #: `name NEWLINE name`, or empty: the entries that became 0 or were evicted.
    deleted: bytes = msgspec.field(default=b"", name="gone")


class ModelDelta(msgspec.Struct):
    """What one commit changes in the model. It is false if there is nothing to store."""

    tables: list[TableDelta] = []
    #: The example count of each class that changed; 0 deletes the class.
    class_counts: dict[str, int] = msgspec.field(default_factory=dict, name="classes")
    #: All the serialized `Weights`, or None if they did not change.
    weights: bytes | None = None
    evicted_tokens: int = msgspec.field(default=0, name="forgotten_tokens")
    evicted_fields: int = msgspec.field(default=0, name="forgotten_fields")
    #: `weights` were restored after an undo, so they replace even a replica's pending weights.
    replaces_weights: bool = False

    def __bool__(self) -> bool:
        return bool(self.tables or self.class_counts or self.weights)


def parse_entries(entries: bytes) -> Iterator[tuple[str, str, int]]:
    r"""Yield the token name, class name and value of each of a `TableDelta`'s `entries`.

    >>> list(parse_entries(b"sunny\tno\n3"))
    [('sunny', 'no', 3)]
    """
    lines = entries.decode().split("\n") if entries else []
    for name, value in zip(lines[::2], lines[1::2], strict=True):
        token_name, _, class_name = name.rpartition("\t")
        yield token_name, unescape_name(class_name), int(value)
