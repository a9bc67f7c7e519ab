"""Subroutines that rewrite a date or a date-time in place, in one canonical spelling.

That is the shortest ISO 8601 form, so it is never longer than the original. UTC is not marked,
because spreadsheets have no time zones.
"""

import numpy as np

from stream_nb.native.arrays import Array
from stream_nb.native.jit import inline, subroutine, to_signed
from stream_nb.native.json_writer import copy_range
from stream_nb.native.numbers import is_digit, parse_integer

NOT_A_DATE = -1

_ZERO, _HYPHEN, _PLUS, _COLON, _PERIOD, _COMMA, _SPACE, _TIME_MARKER = b"0-+:., t"
_LOWERCASE_A, _LOWERCASE_Z = b"az"
#: In a pattern, `#` matches any digit.
_ANY_DIGIT = ord("#")


def _build_pattern(pattern: str) -> Array:
    return np.frombuffer(pattern.encode(), np.uint8)


_DATE = _build_pattern("####-##-##")
_TIME = _build_pattern("##:##")
_MIDNIGHT = _build_pattern("00:00")
_TIME_PART = _build_pattern(":##")
_ZERO_TIME_PART = _build_pattern(":00")
_TWO_DIGITS = _build_pattern("##")
_YEAR = _build_pattern(" ####")
_UTC = _build_pattern("utc")
_MONTH_NAME_SIZE = 10
_MONTH_NAMES = _build_pattern(
    "january   february  march     april     may       june      "
    "july      august    september october   november  december  "
)
_MIN_MONTH_NAME_SIZE = 3
_MIN_DATE_SIZE = len(_DATE)
_MAX_DATE_SIZE = len("2026-03-01 09:15:00.123456789 +01:00")


@inline
def normalize_date(text: Array, start: int, end: int) -> int:
    """Rewrite the lowercase date in `text[start:end]`, and return its end, or `NOT_A_DATE`."""
    if not _MIN_DATE_SIZE <= end - start <= _MAX_DATE_SIZE:
        return NOT_A_DATE
    if is_digit(text[np.uint64(start + 3)]):
        return _normalize_iso_date(text, start, end)
    if is_digit(text[np.uint64(end - 1)]):
        return _normalize_named_date(text, start, end)
    return NOT_A_DATE


@subroutine
def _has_pattern(text: Array, offset: int, end: int, pattern: Array) -> bool:
    """Return whether `text[offset:end]` starts with `pattern`."""
    if end - offset < len(pattern):
        return False
    for index, expected in enumerate(pattern):
        byte = text[offset + index]
        if not (is_digit(byte) if expected == _ANY_DIGIT else byte == expected):
            return False
    return True


@subroutine
def _normalize_iso_date(text: Array, start: int, end: int) -> int:
    """`2026-03-01 09:15:00.000 +00:00` becomes `2026-03-01t09:15`, and midnight the date alone."""
    date_end = start + len(_DATE)
    if not _has_pattern(text, start, end, _DATE):
        return NOT_A_DATE
    if date_end == end:
        return end
    has_time_marker = text[date_end] == _SPACE or text[date_end] == _TIME_MARKER
    if not (has_time_marker and _has_pattern(text, date_end + 1, end, _TIME)):
        return NOT_A_DATE
    minutes_end = date_end + 1 + len(_TIME)
    time_end, offset = _scan_seconds(text, minutes_end, end)
    offset += offset + 1 < end and text[offset] == _SPACE
    zone_end = _normalize_time_zone(text, offset, end)
    if zone_end == NOT_A_DATE:
        return NOT_A_DATE
    text[date_end] = _TIME_MARKER
    if zone_end == offset and time_end == minutes_end:
        return date_end if _has_pattern(text, date_end + 1, end, _MIDNIGHT) else time_end
    return copy_range(text, offset, zone_end, text, time_end)


@subroutine
def _scan_seconds(text: Array, offset: int, end: int) -> tuple[int, int]:
    """Return the end of the optional seconds at `offset`: without their zeros, and with them."""
    if not _has_pattern(text, offset, end, _TIME_PART):
        return offset, offset
    is_zero = _has_pattern(text, offset, end, _ZERO_TIME_PART)
    significant_end = offset if is_zero else offset + len(_TIME_PART)
    offset += len(_TIME_PART)
    if offset < end and text[offset] == _PERIOD:
        offset += 1
        while offset < end and is_digit(text[offset]):
            offset += 1
            if text[offset - 1] != _ZERO:
                significant_end = offset
    return significant_end, offset


@subroutine
def _normalize_time_zone(text: Array, start: int, end: int) -> int:
    """Rewrite `text[start:end]` as nothing for UTC, or as `+01` or `+0530`. Return its end."""
    is_utc = end - start == len(_UTC) and _has_pattern(text, start, end, _UTC)
    if start == end or is_utc or (end - start == 1 and text[start] == _LOWERCASE_Z):
        return start
    has_sign = text[start] == _PLUS or text[start] == _HYPHEN
    if not (has_sign and _has_pattern(text, start + 1, end, _TWO_DIGITS)):
        return NOT_A_DATE
    hours_end = start + 3
    if hours_end < end:
        minutes_start = hours_end + (text[hours_end] == _COLON)
        if end - minutes_start != 2 or not _has_pattern(text, minutes_start, end, _TWO_DIGITS):
            return NOT_A_DATE
        if parse_integer(text, minutes_start)[0]:
            return copy_range(text, minutes_start, end, text, hours_end)
    return start if text[start + 1] == _ZERO and text[start + 2] == _ZERO else hours_end


@subroutine
def _normalize_named_date(text: Array, start: int, end: int) -> int:
    """`1 mar 2026` and `march 1, 2026` become `2026-03-01`."""
    year_start = end - len(_YEAR)
    if not _has_pattern(text, year_start, end, _YEAR):
        return NOT_A_DATE
    is_day_first = is_digit(text[start])
    day, offset = parse_integer(text, start) if is_day_first else (0, start)
    offset += is_day_first and text[offset] == _SPACE
    month, offset = _parse_month(text, offset)
    if not is_day_first and text[offset] == _SPACE:
        day, offset = parse_integer(text, offset + 1)
    offset += text[offset] == _COMMA
    if offset != year_start or month == 0 or not 1 <= day <= 31:
        return NOT_A_DATE
    offset = copy_range(text, year_start + 1, end, text, start)
    for number in (month, day):
        text[offset] = _HYPHEN
        text[offset + 1] = _ZERO + number // 10
        text[offset + 2] = _ZERO + number % 10
        offset += 3
    return offset


@subroutine
def _parse_month(text: Array, start: int) -> tuple[int, int]:
    """Return the month, from 1, whose name or abbreviation is at `start`, or 0; and its end."""
    end = start
    while _LOWERCASE_A <= text[end] <= _LOWERCASE_Z:
        end += 1
    if _MIN_MONTH_NAME_SIZE <= end - start < _MONTH_NAME_SIZE:
        for name_start in range(0, len(_MONTH_NAMES), _MONTH_NAME_SIZE):
            if _has_pattern(text, start, end, _MONTH_NAMES[name_start : name_start + end - start]):
                return name_start // _MONTH_NAME_SIZE + 1, end + to_signed(text[end] == _PERIOD)
    return 0, end
