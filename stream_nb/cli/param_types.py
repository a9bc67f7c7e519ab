"""Parsers for option values. Each raises a ValueError whose message shows the valid form."""

import math
import re
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from typing import get_args
from urllib.parse import urlsplit

import click

from stream_nb.settings import FieldKind

#: Seconds or bytes per unit, largest unit first.
DURATION_UNITS = {"w": 7 * 86400, "d": 86400, "h": 3600, "m": 60, "s": 1}
SIZE_UNITS = {"TiB": 2**40, "GiB": 2**30, "MiB": 2**20, "KiB": 2**10, "B": 1}
_DECIMAL_SIZE_UNITS = {"TB": 10**12, "GB": 10**9, "MB": 10**6, "kB": 10**3}

# The kernels index classes, fields and tokens with 32-bit integers.
_MAX_INTEGER = 2**31 - 1
_QUANTITY_PATTERN = re.compile(r"(\d{1,18}(?:\.\d+)?) ?([a-zA-Z]*)")


def parse_duration(text: str) -> float:
    """Return a positive duration in seconds.

    >>> parse_duration("1.5h")
    5400.0
    """
    # Units are lower case only, because M is ambiguous between months and minutes.
    match = _QUANTITY_PATTERN.fullmatch(text.strip())
    if not match or match[2] not in DURATION_UNITS or not float(match[1]):
        raise ValueError(f"'{text}' is not a duration. Write it like 90s, 15m, 12h, 30d or 2w.")
    return float(match[1]) * DURATION_UNITS[match[2]]


def parse_timestamp(text: str) -> float:
    """Return the Unix time of an ISO 8601 date and time, or of a duration before now.

    >>> parse_timestamp("1970-01-02T01:00+01:00")
    86400.0
    """
    with suppress(ValueError):
        return time.time() - parse_duration(text)
    with suppress(ValueError, OverflowError):
        return datetime.fromisoformat(text.strip()).timestamp()
    raise ValueError(
        f"'{text}' is not a time. Write a duration before now, like 90m or 2d, or a date and time, "
        "like 2026-03-01T14:00 (local) or 2026-03-01T14:00Z."
    )


def parse_encoding(text: str) -> str:
    """Return the name of a text encoding, which Python's codecs must know."""
    try:
        "a".encode(text)
    except LookupError, ValueError:
        raise ValueError(
            f"'{text}' is not an encoding. Write it like cp1252, latin-1, shift_jis or utf-16le."
        ) from None
    return text


def parse_size(text: str) -> int:
    """Return a positive size in bytes. Units are binary or decimal, in any case.

    >>> parse_size("512MiB"), parse_size("1 gb"), parse_size("100")
    (536870912, 1000000000, 100)
    """
    units = SIZE_UNITS | _DECIMAL_SIZE_UNITS | {"": 1}
    factors = {unit.lower(): factor for unit, factor in units.items()}
    match = _QUANTITY_PATTERN.fullmatch(text.strip().lower())
    byte_count = int(float(match[1]) * factors.get(match[2], 0)) if match else 0
    if not byte_count:
        raise ValueError(f"'{text}' is not a size. Write it like 4096, 64KiB, 512MiB or 2GB.")
    return byte_count


def format_quantity(value: float, units: dict[str, int]) -> str:
    """Return `value` as option text, in the largest of `units` that divides it.

    >>> format_quantity(30 * 86400, DURATION_UNITS), format_quantity(2**20, SIZE_UNITS)
    ('30d', '1MiB')
    """
    return next(
        f"{value // factor:.0f}{unit}" for unit, factor in units.items() if value % factor == 0
    )


def make_integer_parser(min_value: int) -> Callable[[str], int]:
    """Return a parser for integers of at least `min_value` that fit in 32 signed bits."""

    def parse_integer(text: str) -> int:
        is_integer = re.fullmatch(r"\d+(_\d+)*", text.strip())
        if not is_integer or not min_value <= int(text) <= _MAX_INTEGER:
            raise ValueError(f"'{text}' is not an integer from {min_value} to {_MAX_INTEGER}.")
        return int(text)

    return parse_integer


def make_float_parser(min_value: float, max_value: float = math.inf) -> Callable[[str], float]:
    """Return a parser for finite numbers from `min_value` to `max_value`, inclusive."""
    if max_value == math.inf:
        valid_range = f"of {min_value:g} or more"
    else:
        valid_range = f"from {min_value:g} to {max_value:g}"

    def parse_float(text: str) -> float:
        try:
            value = float(text)
        except ValueError:
            value = math.nan
        if not (math.isfinite(value) and min_value <= value <= max_value):
            raise ValueError(f"'{text}' is not a number {valid_range}.")
        return value

    return parse_float


def make_choice(*choices: str) -> click.ParamType[str]:
    return click.Choice(choices, case_sensitive=False)


def parse_model_name(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,99}", text):
        raise ValueError(
            f"'{text}' cannot be part of Redis keys and Kafka topics. "
            "Use up to 100 of A-Z, a-z, 0-9, '.', '_' and '-', with a letter or digit first."
        )
    return text


def parse_topic(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9._-]{1,249}", text) or text in (".", ".."):
        raise ValueError(
            f"'{text}' is not a valid Kafka topic. "
            "Use up to 249 of A-Z, a-z, 0-9, '.', '_' and '-'."
        )
    return text


def parse_nonempty(text: str) -> str:
    if not text.strip():
        raise ValueError("the value is empty. Provide one, or omit the option.")
    return text.strip()


def parse_event_id(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError("the id is not UTF-8. Check the terminal's encoding.") from None
    return text


def parse_name(text: str) -> str:
    """Return the name of a class or a field, without surrounding whitespace."""
    if not text.strip():
        raise ValueError("the name is empty. Provide one.")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError("the name is not UTF-8. Check the terminal's encoding.") from None
    return text.strip()


def parse_host_name(text: str) -> str:
    if not text or set(text) & set(":/*@ "):
        raise ValueError(
            f"'{text}' is not a host name. Write it like wall.example.com, with no scheme or port."
        )
    return text


def parse_address(text: str) -> str:
    """Return `text` as HOST:PORT. The host defaults to loopback.

    >>> parse_address("[::1]:9464"), parse_address("9000")
    ('[::1]:9464', '127.0.0.1:9000')
    """
    match = re.fullmatch(r"(?:([\w.-]+|\[[0-9a-fA-F:.]+\]):)?(\d{1,5})", text)
    if not match or int(match[2]) > 65535:
        raise ValueError(
            f"'{text}' is not HOST:PORT. "
            "Write it like 127.0.0.1:9464, or 0.0.0.0:9464 for every interface."
        )
    return f"{match[1] or '127.0.0.1'}:{match[2]}"


def make_url_parser(example_url: str) -> Callable[[str], str]:
    """Return a URL parser whose error message shows `example_url`.

    Its errors never include the value, because a password in a malformed URL cannot be masked.
    """

    def parse_url(text: str) -> str:
        if not re.fullmatch(r"[a-z][a-z+-]*://\S+", text):
            raise ValueError(
                f"the value is not a URL. Write it like {example_url}, with %20 for a space."
            )
        credentials = text.partition("://")[2].rpartition("@")[0]
        if re.search(r"[/?#\[\]]", credentials):
            raise ValueError(
                "the password contains one of / ? # [ ]. Write these as %2F %3F %23 %5B %5D."
            )
        urlsplit(text)
        return text

    return parse_url


def parse_field_rule(text: str) -> tuple[str, str]:
    """Return the glob and the lower-case kind of a NAME:KIND rule.

    >>> parse_field_rule("k8s:pod.*:Ignore")
    ('k8s:pod.*', 'ignore')
    """
    name, _, kind = (part.strip() for part in text.rpartition(":"))
    if not name or kind.lower() not in get_args(FieldKind):
        kinds = ", ".join(get_args(FieldKind))
        raise ValueError(f"'{text}' is not NAME:KIND, where KIND is one of {kinds}.")
    return name, kind.lower()


def parse_min_confidence(text: str) -> tuple[str | None, float]:
    """Return the class, or None for all classes, and the fraction of [CLASS=]FRACTION.

    >>> parse_min_confidence("0.8"), parse_min_confidence("<=50K=0.9")
    ((None, 0.8), ('<=50K', 0.9))
    """
    class_name, separator, fraction = (part.strip() for part in text.rpartition("="))
    if separator and not class_name:
        raise ValueError(f"'{text}' has no class. Write it like 0.8 or refund=0.95.")
    return class_name or None, make_float_parser(0, 1)(fraction)


def parse_cost(text: str) -> tuple[str, float]:
    """Return the class and the positive number of CLASS=NUMBER."""
    class_name, _, number = (part.strip() for part in text.rpartition("="))
    with suppress(ValueError):
        if class_name and (cost := make_float_parser(0)(number)):
            return class_name, cost
    raise ValueError(f"'{text}' is not CLASS=NUMBER with a number above 0. Write it like fraud=20.")


def parse_key_value(text: str) -> tuple[str, str]:
    """Split a KEY=VALUE property. The error omits `text`, which may contain a password."""
    key, separator, value = text.partition("=")
    if not separator or not re.fullmatch(r"[\w.]+", key.strip()):
        raise ValueError("the value is not KEY=VALUE. Write it like -X security.protocol=ssl.")
    return key.strip(), value
