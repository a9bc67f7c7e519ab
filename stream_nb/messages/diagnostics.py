"""Warnings about messages that are valid, but probably not interpreted as their sender intended."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import islice

import msgspec
from msgspec import Raw

from stream_nb.messages.connect import resembles_decimals
from stream_nb.settings import TOKENIZER_VERSION, Settings, get_field_kind
from stream_nb.tokenizer.config import UPGRADE_HINT
from stream_nb.tokenizer.fields import get_field_key

_MAX_LISTED_NAMES = 8
_SAMPLE_ROW_COUNT = 200
_MIN_DISTINCT_VALUES = 5


def diagnose_field_names(
    field_names: Iterable[str], token_counts: Mapping[str, int], tokenizer_version: int
) -> str | None:
    """Return a warning if the messages' `field_names` do not match the model's, or else None.

    `token_counts` maps each field of the model to its number of tokens.

    >>> diagnose_field_names(["body"], {"text": 90}, 2).partition(". ")[0]
    "The model knows none of the messages' fields ('body'); it has learned 'text'"
    >>> diagnose_field_names(["ticket_text"], {"Ticket Text": 90}, 2)
    >>> diagnose_field_names(["ticket_text"], {"Ticket Text": 90}, 1).partition(". ")[0]
    "The model has learned the field 'Ticket Text', but messages call it 'ticket_text'"
    """
    model_fields = sorted(filter(None, token_counts), key=token_counts.__getitem__)
    # Among the spellings of one field, the one with the most tokens is kept.
    fields_by_key = {get_field_key(name, TOKENIZER_VERSION): name for name in model_fields}
    message_fields = [name for name in dict.fromkeys(field_names) if name]
    learned_names = {
        name: fields_by_key[key]
        for name in message_fields
        if (key := get_field_key(name, TOKENIZER_VERSION)) in fields_by_key
    }
    if model_fields and message_fields and not learned_names:
        return (
            f"The model knows none of the messages' fields ({format_names(message_fields)}); "
            f"it has learned {format_names(reversed(model_fields))}. "
            "Rename the file's columns and send it again, or fix --features-at."
        )
    for name, learned_name in learned_names.items():
        if tokenizer_version == 1 and token_counts[learned_name] > token_counts.get(name, 0):
            return (
                f"The model has learned the field {learned_name!r}, but messages call it "
                f"{name!r}. {UPGRADE_HINT}"
            )
    return None


def diagnose_base64_decimals(features: Iterable[bytes | Raw], settings: Settings) -> str | None:
    """Return a warning if fields look like Kafka Connect's decimals without a schema, or None."""
    sample = list(map(bytes, islice(features, _SAMPLE_ROW_COUNT)))
    if b'="' not in b"".join(sample):  # no string ends with base64's padding
        return None
    string_fields = _sample_string_fields(sample, settings)
    names = [name for name, values in string_fields.items() if resembles_decimals(values)]
    if not names:
        return None
    return (
        f"the values of {format_names(names)} look like decimals in base64, which are categories "
        "without their schema: set Debezium's decimal.handling.mode=double, or the JSON "
        "converter's decimal.format=NUMERIC"
    )


def format_names(names: Iterable[str]) -> str:
    """Return the first `_MAX_LISTED_NAMES` of `names`, quoted and separated by commas."""
    return ", ".join(map(repr, islice(names, _MAX_LISTED_NAMES)))


def _sample_string_fields(
    features: Iterable[bytes | Raw], settings: Settings
) -> dict[str, set[str]]:
    """Return the distinct strings of each field that has several, and no --field rule."""
    values_by_field: dict[str, set[str]] = defaultdict(set)
    for raw in islice(features, _SAMPLE_ROW_COUNT):
        with suppress(msgspec.DecodeError, RecursionError):
            for name, text in _find_string_fields(msgspec.json.decode(raw), ""):
                values_by_field[name].add(text)
    return {
        name: values
        for name, values in values_by_field.items()
        if len(values) >= _MIN_DISTINCT_VALUES and get_field_kind(name, settings.fields) is None
    }


def _find_string_fields(value: object, name: str) -> Iterator[tuple[str, str]]:
    """Yield the dotted name and the text of each non-empty string in the nested object `value`."""
    if isinstance(value, dict):
        for key, member in value.items():
            yield from _find_string_fields(member, f"{name}.{key}" if name else key)
    elif isinstance(value, str) and value:
        yield name, value
