"""The filter language of --where: conditions on fields, joined by `and` and `or`."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from stream_nb.errors import UsageError
from stream_nb.messages.interning import hash_items
from stream_nb.messages.json_documents import ABSENT, JsonDocuments
from stream_nb.messages.json_syntax import NULL_START
from stream_nb.messages.normalization import format_values
from stream_nb.messages.selectors import Selector
from stream_nb.native.arrays import BoolArray, UInt64Array
from stream_nb.native.columns import NullableBytesColumn, PackedColumn

_LITERAL = r"""(?:"[^"]*"|'[^']*'|[^\s,"'=!<>&|{}][^\s,]*)"""
_CONDITION_PATTERN = re.compile(
    rf"""\s* (?P<selector> "[^"]+" | '[^']+' | [^\s=!<>]+ ) \s* (?P<operator> != | ==? ) \s*
    (?: \{{ (?P<reference> [^}}]+ ) \}} | (?P<literals> {_LITERAL} (?: \s*,\s* {_LITERAL} )* ) )
    (?: \s+ (?P<connective> and | or ) \s+ (?=\S) | \s*$ )""",
    re.VERBOSE | re.IGNORECASE,
)


@dataclass(frozen=True)
class _Condition:
    selector: Selector
    is_negated: bool
    #: Another field to compare with, or the set of matching literals.
    operand: Selector | NullableBytesColumn

    def evaluate(self, hashes: Mapping[Selector, UInt64Array]) -> BoolArray:
        if isinstance(self.operand, Selector):
            matches = hashes[self.selector] == hashes[self.operand]
        else:
            matches = np.isin(hashes[self.selector], hash_items(self.operand))
        return np.asarray(matches ^ self.is_negated)


class MessageFilter:
    """A filter such as `op=c,r or op=u and after.state!={before.state}`.

    As in SQL, `and` has higher precedence than `or`.
    """

    def __init__(self, expression: str, option: str) -> None:
        """Parse `expression`, the value of `option`. Raise UsageError on a syntax error."""
        self._conjunctions: list[list[_Condition]] = [[]]
        position = 0
        while position < len(expression):
            match = _CONDITION_PATTERN.match(expression, position)
            if match is None:
                raise UsageError(
                    f"{option} has a syntax error at {expression[position:]!r}: write PATH=VALUE, "
                    "PATH!=A,B or PATH!={OTHER_PATH}, joined by `and` or `or`, and quote values "
                    "that contain spaces"
                )
            self._conjunctions[-1].append(_parse_condition(match, option))
            if (match["connective"] or "").lower() == "or":
                self._conjunctions.append([])
            position = match.end()

    @property
    def selectors(self) -> set[Selector]:
        """The selectors whose columns `evaluate` requires."""
        return {
            operand
            for conjunction in self._conjunctions
            for condition in conjunction
            for operand in (condition.selector, condition.operand)
            if isinstance(operand, Selector)
        }

    def evaluate(self, cells: Mapping[Selector, PackedColumn]) -> BoolArray:
        """Return a mask of the rows of a table that pass the filter. Each cell is a JSON scalar."""
        return self.evaluate_columns(
            {selector: _normalize_scalars(column) for selector, column in cells.items()}
        )

    def evaluate_columns(self, columns: Mapping[Selector, PackedColumn]) -> BoolArray:
        """Return a mask of the rows that pass the filter. `columns` have normalized text."""
        hashes = {selector: hash_items(columns[selector]) for selector in self.selectors}
        masks = [
            np.all([condition.evaluate(hashes) for condition in conjunction], axis=0)
            for conjunction in self._conjunctions
        ]
        return np.asarray(np.any(masks, axis=0))


def _normalize_scalars(column: PackedColumn) -> NullableBytesColumn:
    documents = JsonDocuments.parse(column, 0)
    is_null = documents.get_text(documents.roots)[1] == NULL_START
    return format_values(documents, np.where(is_null, ABSENT, documents.roots))[0]


def _parse_condition(match: re.Match[str], option: str) -> _Condition:
    selector = Selector.parse(_strip_quotes(match["selector"]), option)
    is_negated = match["operator"] == "!="
    if match["reference"]:
        return _Condition(selector, is_negated, Selector.parse(match["reference"].strip(), option))
    literals = re.findall(_LITERAL, match["literals"])
    values = [
        None if text == "null" else _strip_quotes(text).encode(errors="surrogatepass")
        for text in literals
    ]
    return _Condition(selector, is_negated, NullableBytesColumn.from_items(values))


def _strip_quotes(text: str) -> str:
    return text[1:-1] if text[0] in "\"'" else text
