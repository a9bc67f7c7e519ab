"""Parses the numbers in a table's cells, with either a decimal point or a decimal comma.

Only forms such as `1,234` and `1.234` are ambiguous. The decimal mark is inferred from the other
cells of the column, or else of the file. If that fails, the file is rejected.
"""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

import msgspec
import numpy as np

from stream_nb.errors import UsageError
from stream_nb.native.arrays import BoolArray, Int64Array
from stream_nb.native.columns import StringColumn

type DecimalMark = Literal[".", ","]
#: A cell's value under each decimal mark with which it can be parsed.
type _ValuesByMark = dict[str, int | float]

_GROUP_SEPARATORS = " '\u2019\u00a0\u2009\u202f"
# Any three capitals would also match ticket keys and product codes.
_CURRENCY_CODES = (
    "AED|ARS|AUD|BDT|BGN|BHD|BRL|CAD|CHF|CLP|CNY|COP|CZK|DKK|EGP|EUR|GBP|GHS|HKD|HUF|IDR|ILS|INR|"
    "ISK|JOD|JPY|KES|KRW|KWD|KZT|LKR|MAD|MXN|MYR|NGN|NOK|NZD|OMR|PEN|PHP|PKR|PLN|QAR|RMB|RON|RSD|"
    "RUB|SAR|SEK|SGD|THB|TND|TRY|TWD|TZS|UAH|UGX|USD|UYU|VND|XAF|XOF|ZAR|"
    r"[Kk]r\.?|Rs\.?|Rp|RM|S?Fr\.|zł|Kč|Ft|lei|TL|円|元|원"
)
_CURRENCY_SIGN = r"(?:[A-Z]{0,2}\$|[£¥฿\u20a0-\u20c0\uffe1\uffe5])"
# A code that is joined to a minus sign is an issue key, such as CAD-12.
_UNIT_PATTERN = re.compile(rf"{_CURRENCY_SIGN}|(?:{_CURRENCY_CODES})(?!-#)|%(?!.*#)")
_AMOUNT_PATTERN = re.compile(
    r"(?P<prefix>\D{0,10}?)(?P<digits>(?:(?<![^\W\d])[.,])?\d(?:.{0,60}\d)?)(?P<suffix>\D{0,10})"
)
#: By what surrounds the digits, without the currency and whitespace.
_SIGNS = {"#": 1, "+#": 1, "#CR": 1, "-#": -1, "#-": -1, "(#)": -1, "#DR": -1}
# A leading zero marks a code, such as a postal code, so these patterns reject it.
_NUMBER_PATTERNS = {
    mark: re.compile(
        r"(?=[.,]?\d)"
        rf"(?P<integer>0|[1-9]\d*|[1-9]\d{{0,2}}(?:[{separator}{_GROUP_SEPARATORS}]\d{{3}})+"
        rf"|[1-9]\d?(?:,\d\d)+,\d{{3}})?"  # Indian grouping
        rf"(?P<fraction>[{mark}]\d+)?(?P<exponent>[eE][-+]?\d{{1,3}})?",
        re.ASCII,
    )
    for mark, separator in (".,", ",.")
}
# East Asian input methods produce full-width digits and signs, and word processors other dashes.
_TO_ASCII = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}
_TO_ASCII |= dict.fromkeys([0x2013, 0x2212], ord("-"))
_IP_ADDRESS_PATTERN = re.compile(r"[12]?\d?\d(\.[012]\d\d){3}")  # such as 192.168.100.200

_decode_numbers = msgspec.json.Decoder(list[int | float]).decode


def parse_amount(cell: str) -> _ValuesByMark:
    """Return the value of `cell` under each decimal mark with which it is a valid number.

    >>> [parse_amount(cell) for cell in ("3,5 EUR", "1,234", "($1,234.50)", "007")]
    [{',': 3.5}, {'.': 1234, ',': 1.234}, {'.': -1234.5}, {}]
    """
    amount = _AMOUNT_PATTERN.fullmatch(cell if cell.isascii() else cell.translate(_TO_ASCII))
    if amount is None or _IP_ADDRESS_PATTERN.fullmatch(cell):
        return {}
    affixes = f"{amount['prefix']}#{amount['suffix']}"
    sign = _SIGNS.get(affixes) or _parse_sign(affixes)
    if sign is None:
        return {}
    is_percentage = "%" in affixes
    values: _ValuesByMark = {}
    for mark, pattern in _NUMBER_PATTERNS.items():
        if number := pattern.fullmatch(amount["digits"]):
            integer_digits = "".join(filter(str.isdigit, number["integer"] or "0"))
            value: int | float = int(integer_digits)
            if number["fraction"] or number["exponent"] or is_percentage:
                fraction_digits = (number["fraction"] or ".0")[1:]
                exponent = int((number["exponent"] or "e0")[1:]) - 2 * is_percentage
                value = float(f"{integer_digits}.{fraction_digits}e{exponent}")
            if math.isfinite(value):
                values[mark] = sign * value
    return values


@lru_cache(maxsize=256)
def _parse_sign(affixes: str) -> int | None:
    """Return the sign of an amount whose digits are replaced by #, or None if it is no amount."""
    return _SIGNS.get("".join(_UNIT_PATTERN.sub("", affixes, count=2).upper().split()))


@dataclass(frozen=True)
class ColumnSample:
    """The cells of one column in one chunk."""

    name: str
    first_line_number: int
    #: The cells that may be numbers in a notation other than JSON's, or have an ambiguous mark.
    undecided_cells: list[str]
    undecided_line_numbers: Int64Array
    cells: StringColumn
    #: By row: whether the cell is plain text, and whether it is a plain number.
    is_text: BoolArray
    is_number: BoolArray
    #: Whether any plain number has a fraction.
    has_decimal_point: bool

    def count_distinct(self, is_selected: BoolArray) -> int:
        return len(set(self.cells.take(np.flatnonzero(is_selected))))


class NumberParser:
    """Parses the columns of one file, and keeps each column's decimal mark across chunks."""

    def __init__(self, decimal_mark: DecimalMark | None, delimiter: str | None) -> None:
        """Infer the decimal mark from the cells if `decimal_mark` is None."""
        self._decimal_mark = decimal_mark
        # Locales with a decimal comma delimit with semicolons, so there 1.234 is ambiguous.
        self._defaults_to_point = delimiter != ";"
        # By column index: the marks of its unambiguous cells, and the one applied to the others.
        self._observed_marks: dict[int, set[str]] = {}
        self._inferred_marks: dict[int, str] = {}

    def parse_columns(self, samples: Mapping[int, ColumnSample]) -> dict[int, dict[str, object]]:
        """Return, for each column, the value of each undecided cell that is a number.

        Raise UsageError if a column's decimal mark is ambiguous or inconsistent.
        """
        # All columns are classified first, because any of them can determine the decimal mark.
        classified = {column: self._classify_cells(column, samples[column]) for column in samples}
        for column, (values, ambiguous_cells) in classified.items():
            if ambiguous_cells or column in self._inferred_marks:
                mark = self._decimal_mark or self._infer_mark(column, ambiguous_cells)
                if mark is None:
                    raise _create_mark_error(samples[column], ambiguous_cells)
                values |= {cell: by_mark[mark] for cell, by_mark in ambiguous_cells.items()}
        return {column: values for column, (values, _) in classified.items()}

    def _classify_cells(
        self, column: int, sample: ColumnSample
    ) -> tuple[dict[str, object], dict[str, _ValuesByMark]]:
        """Return the values of the unambiguous cells, and the candidate values of the others."""
        marks = self._observed_marks.setdefault(column, set())
        cells = list(set(sample.undecided_cells))
        uses_point = self._decimal_mark == "." if self._decimal_mark else marks == {"."}
        if json_numbers := _parse_json_numbers(cells, allows_point=uses_point):
            return dict(zip(cells, json_numbers, strict=True)), {}
        amounts = {cell: by_mark for cell in cells if (by_mark := parse_amount(cell))}
        if not amounts and (not sample.has_decimal_point or "." in marks):
            return {}, {}
        text_count = len(cells) - len(amounts) + sample.count_distinct(sample.is_text)
        if text_count and text_count > len(amounts) + sample.count_distinct(sample.is_number):
            # A column of mostly text is no evidence of the file's decimal mark.
            return {
                cell: by_mark["."]
                for cell, by_mark in amounts.items()
                if _parse_json_numbers([cell], allows_point=True)
            }, {}
        if sample.has_decimal_point:
            marks.add(".")
        values: dict[str, object] = {}
        ambiguous_cells = {}
        for cell, by_mark in amounts.items():
            if len(set(by_mark.values())) > 1:
                ambiguous_cells[cell] = by_mark
            else:
                values[cell] = next(iter(by_mark.values()))
                if len(by_mark) == 1:
                    marks.update(by_mark)
        return values, ambiguous_cells

    def _infer_mark(self, column: int, ambiguous_cells: dict[str, _ValuesByMark]) -> str | None:
        """Return the decimal mark of `column`, or None if it has none or two."""
        marks = self._observed_marks[column] | set(self._inferred_marks.get(column, ""))
        marks = marks or set().union(*self._observed_marks.values())
        has_comma = any("," in cell for cell in ambiguous_cells)
        if not marks and self._defaults_to_point and not has_comma:
            marks = {"."}
        if len(marks) != 1:
            return None
        [self._inferred_marks[column]] = marks
        return self._inferred_marks[column]


def _parse_json_numbers(cells: list[str], *, allows_point: bool) -> list[int | float] | None:
    """Parse all of `cells` in one call if each is a JSON number; otherwise return None."""
    text = ",".join(cells)
    if text.count(",") != len(cells) - 1 or ("." in text and not allows_point):
        return None
    try:
        return _decode_numbers(f"[{text}]")
    except msgspec.DecodeError:
        return None


def _create_mark_error(
    sample: ColumnSample, ambiguous_cells: dict[str, _ValuesByMark]
) -> UsageError:
    hint = "set the decimal mark with --decimal . or --decimal ,"
    name = sample.name
    for line_number, cell in zip(
        sample.undecided_line_numbers, sample.undecided_cells, strict=True
    ):
        if cell in ambiguous_cells:
            smaller, larger = sorted(ambiguous_cells[cell].values())
            return UsageError(
                f"line {line_number}: {cell!r} in {name!r} may be {smaller} or {larger}: {hint}"
            )
    return UsageError(
        f"from line {sample.first_line_number} on, {name!r} has another decimal mark: {hint}"
    )
