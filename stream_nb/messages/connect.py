"""Kafka Connect's JSON converter writes a decimal as its unscaled integer in base64."""

import re
from base64 import b64decode, b64encode
from collections.abc import Collection
from contextlib import suppress
from decimal import Decimal
from functools import lru_cache

import msgspec
from msgspec import Raw

from stream_nb.native.columns import NullableBytesColumn

_DECIMAL_NAME = "org.apache.kafka.connect.data.Decimal"
_VARIABLE_DECIMAL_NAME = "io.debezium.data.VariableScaleDecimal"
#: Both names end with this.
_NAME_SUFFIX = b'Decimal"'
#: Up to 12 bytes, which excludes UUIDs and hashes.
_SHORT_BASE64_PATTERN = re.compile(r"(?=(?:.{4}){1,4}$)[A-Za-z0-9+/]+={0,2}")
# An invalid value or schema is left as it is, for the decoder to read or reject.
_INPUT_EXCEPTIONS = (msgspec.DecodeError, ValueError, ArithmeticError, KeyError, RecursionError)


class _Schema(msgspec.Struct):
    name: str | None = None
    field: str = ""
    parameters: dict[str, str | int] = {}
    fields: list[_Schema] = []
    #: Of an array, and of a map with string keys.
    items: _Schema | None = None
    values: _Schema | None = None


class _VariableDecimal(msgspec.Struct):
    scale: int
    value: bytes


_decode_members = msgspec.json.Decoder(dict[str, Raw]).decode
_decode_items = msgspec.json.Decoder(list[Raw]).decode
_encode_json = msgspec.json.Encoder(decimal_format="number").encode


def decode_decimal(unscaled_value: bytes, scale: int) -> Decimal:
    """Return a Java BigDecimal, from its big-endian unscaled value and its scale.

    >>> decode_decimal(b64decode("BOI="), 2)
    Decimal('12.50')
    """
    return Decimal(f"{int.from_bytes(unscaled_value, signed=True)}e{-scale}")


def convert_decimals(values: NullableBytesColumn) -> NullableBytesColumn:
    """Return `values` with a number for each decimal that a value's own `schema` declares."""
    if _NAME_SUFFIX not in values.buffer:
        return values
    return NullableBytesColumn.from_items(
        [_convert_envelope(value) if value and _NAME_SUFFIX in value else value for value in values]
    )


def resembles_decimals(texts: Collection[str]) -> bool:
    """Return whether the distinct values of a field look like decimals in base64.

    >>> resembles_decimals(["BOI=", "AYag", "Cg=="]), resembles_decimals(["open", "done"])
    (True, False)
    """
    return (
        any(text.endswith("=") for text in texts)
        and all(map(_SHORT_BASE64_PATTERN.fullmatch, texts))
        and all(b64encode(b64decode(text)).decode() == text for text in texts)
    )


def _convert_envelope(value: bytes) -> bytes:
    with suppress(*_INPUT_EXCEPTIONS):
        members = _decode_members(value)
        if schema := _parse_schema(bytes(members["schema"])):
            return _encode_json(members | {"payload": _convert_value(schema, members["payload"])})
    return value


@lru_cache(maxsize=32)
def _parse_schema(text: bytes) -> _Schema | None:
    return _prune_schema(msgspec.json.decode(text, type=_Schema))


def _prune_schema(schema: _Schema | None) -> _Schema | None:
    """Return the part of `schema` that leads to decimals, or None if there is none."""
    if schema is None or schema.name in (_DECIMAL_NAME, _VARIABLE_DECIMAL_NAME):
        return schema
    pruned = _Schema(
        field=schema.field,
        fields=list(filter(None, map(_prune_schema, schema.fields))),
        items=_prune_schema(schema.items),
        values=_prune_schema(schema.values),
    )
    return pruned if pruned.fields or pruned.items or pruned.values else None


def _convert_value(schema: _Schema, raw: Raw) -> object:
    """Return `raw` with its decimals converted. Null, and `decimal.format=NUMERIC`, need none."""
    with suppress(*_INPUT_EXCEPTIONS):
        if schema.name == _DECIMAL_NAME:
            scale = int(schema.parameters["scale"])
            return decode_decimal(msgspec.json.decode(raw, type=bytes), scale)
        if schema.name == _VARIABLE_DECIMAL_NAME:
            decimal = msgspec.json.decode(raw, type=_VariableDecimal)
            return decode_decimal(decimal.value, decimal.scale)
        if schema.items:
            return [_convert_value(schema.items, item) for item in _decode_items(raw)]
        members = _decode_members(raw)
        if schema.values:
            return {key: _convert_value(schema.values, member) for key, member in members.items()}
        return members | {
            field.field: _convert_value(field, members[field.field])
            for field in schema.fields
            if field.field in members
        }
    return raw
