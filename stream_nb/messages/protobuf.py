"""Converts Protobuf payloads to JSON. This module requires the `protobuf` extra.

Protobuf's own JSON mapping would quote 64-bit integers and omit zeros, so that a row would have
other tokens than in the other formats.
"""

import io
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import msgspec
import numpy as np
from confluent_kafka.schema_registry.common.protobuf import _init_pool, _str_to_proto
from confluent_kafka.schema_registry.serde import SchemaId
from confluent_kafka.serialization import SerializationError
from google.protobuf import json_format
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message import DecodeError
from google.protobuf.message_factory import GetMessageClass

from stream_nb.errors import InvalidMessageError
from stream_nb.messages.connect import decode_decimal
from stream_nb.messages.row_errors import RowErrors, map_rows
from stream_nb.native.columns import BytesColumn

#: `SchemaId` reads the message indexes only after a frame.
_PLACEHOLDER_FRAME = bytes(5)
_FIRST_MESSAGE_INDEXES = b"\0"

_encode_json = msgspec.json.Encoder(decimal_format="number").encode

type _Converter = Callable[[Any], object]

_CONVERTERS_BY_TYPE_NAME: dict[str, _Converter] = {
    "confluent.type.Decimal": lambda message: decode_decimal(message.value, message.scale),
    "google.type.Date": lambda date: f"{date.year:04}-{date.month:02}-{date.day:02}",
} | {
    f"google.protobuf.{name}": json_format.MessageToDict
    for name in ("Timestamp", "Duration", "FieldMask", "Struct", "Value", "ListValue")
}


class ProtobufConverter:
    """Converts the payloads of one schema. Each starts with the indexes of its message type."""

    def __init__(self, schema_text: str, references: Mapping[str, str]) -> None:
        """Take serialized file descriptors, with each of `references` after its own imports."""
        self._pool: Any = DescriptorPool()
        _init_pool(self._pool)
        for name, text in references.items():
            try:
                self._pool.FindFileByName(name)  # a built-in file cannot be added again
            except KeyError:
                self._pool.Add(_str_to_proto(name, text))
        self._file = _str_to_proto("default", schema_text)
        self._pool.Add(self._file)
        self._message_classes: dict[tuple[int, ...], Any] = {}
        #: By message type: each field's name, whether it can be absent, and its converter.
        self._fields: dict[Any, list[tuple[str, bool, _Converter | None]]] = {}

    def convert_payloads(self, payloads: BytesColumn, errors: RowErrors) -> BytesColumn:
        """Return each payload as JSON, and add the invalid ones to `errors`."""
        return BytesColumn.from_items(map_rows(self._convert_payload, payloads, b"", errors))

    def _convert_payload(self, payload: bytes) -> bytes:
        try:
            indexes, body = _split_message_indexes(payload)
            message_class = self._message_classes.get(indexes) or self._load_class(indexes)
            message = message_class.FromString(body)
            return _encode_json(self._convert_message(message))
        except (DecodeError, SerializationError, EOFError, IndexError) as error:
            detail = f"the value does not match its schema: {error!s:.200}"
            raise InvalidMessageError("not-protobuf", detail) from None

    def _load_class(self, indexes: tuple[int, ...]) -> Any:
        names = [self._file.package]
        message_types = self._file.message_type
        for index in indexes:
            if not 0 <= index < len(message_types):
                raise IndexError(f"there is no message type with the index {index}")
            names.append(message_types[index].name)
            message_types = message_types[index].nested_type
        descriptor = self._pool.FindMessageTypeByName(".".join(filter(None, names)))
        self._message_classes[indexes] = GetMessageClass(descriptor)
        return self._message_classes[indexes]

    def _convert_message(self, message: Any) -> object:
        descriptor = message.DESCRIPTOR
        if convert_type := _CONVERTERS_BY_TYPE_NAME.get(descriptor.full_name):
            # A value that is out of its type's range is read as an ordinary message.
            with suppress(ValueError, ArithmeticError, json_format.Error):
                return convert_type(message)
        if descriptor not in self._fields:
            self._fields[descriptor] = [
                (field.name, field.has_presence, self._create_field_converter(field))
                for field in descriptor.fields
            ]
        members = {}
        for name, has_presence, convert in self._fields[descriptor]:
            value = None if has_presence and not message.HasField(name) else getattr(message, name)
            members[name] = value if convert is None or value is None else convert(value)
        is_wrapper = descriptor.file.name == "google/protobuf/wrappers.proto"
        return members["value"] if is_wrapper else members

    def _create_field_converter(self, field: Any) -> _Converter | None:
        """Return the converter for the value of `field`, or None if it needs none."""
        if field.message_type and field.message_type.GetOptions().map_entry:
            value_field = field.message_type.fields_by_name["value"]
            return partial(_convert_map, self._create_field_converter(value_field))
        convert: _Converter | None = None
        if field.message_type:
            convert = self._convert_message
        elif field.enum_type:
            convert = partial(_convert_enum, field.enum_type.values_by_number)
        elif field.type == FieldDescriptor.TYPE_FLOAT:
            convert = _convert_float32
        return partial(_convert_list, convert) if field.is_repeated else convert


def _split_message_indexes(payload: bytes) -> tuple[tuple[int, ...], bytes]:
    if payload.startswith(_FIRST_MESSAGE_INDEXES):
        return (0,), payload[1:]
    schema_id = SchemaId("PROTOBUF")
    body = schema_id.from_bytes(io.BytesIO(_PLACEHOLDER_FRAME + payload)).read()
    return tuple(schema_id.message_indexes or ()), body


def _convert_list(convert: _Converter | None, items: Any) -> list[object]:
    return list(map(convert, items) if convert else items)


def _convert_map(convert: _Converter | None, entries: Any) -> dict[str, object]:
    """Return `entries` in key order, because a map's own order differs between processes."""
    return {str(key): convert(entries[key]) if convert else entries[key] for key in sorted(entries)}


def _convert_enum(values_by_number: Any, number: int) -> object:
    """Return the name of `number`. By convention, an `UNSPECIFIED` zero means that none is set."""
    if number not in values_by_number:
        return number
    name = values_by_number[number].name
    return None if number == 0 and name.endswith("UNSPECIFIED") else name


def _convert_float32(value: float) -> float:
    """Return the shortest decimal that `value` stands for: 0.1, and not 0.10000000149."""
    return float(str(np.float32(value)))
