"""Converts values with a Schema Registry frame to JSON. This requires either registry extra."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING
from uuid import UUID

import numpy as np
from confluent_kafka.schema_registry import Schema, SchemaRegistryClient
from confluent_kafka.schema_registry.error import SchemaRegistryError

from stream_nb.errors import InvalidMessageError, RetriableError, UsageError
from stream_nb.extras import require_extra
from stream_nb.messages.batch import HeadersColumn
from stream_nb.messages.headers import find_header
from stream_nb.messages.row_errors import RowErrors
from stream_nb.native.arrays import BoolArray, Int64Array
from stream_nb.native.columns import BytesColumn, NullableBytesColumn
from stream_nb.settings import Settings

if TYPE_CHECKING:
    from stream_nb.messages.avro import AvroConverter
    from stream_nb.messages.protobuf import ProtobufConverter

#: Newer serializers can put the frame in this header and leave the value unframed.
_FRAME_HEADER = "__value_schema_id"
# A frame is a magic byte, followed by the schema's 4-byte id or 16-byte GUID.
_ID_FRAME_SIZE = 5
_FRAME_SIZES = {b"\0": _ID_FRAME_SIZE, b"\1": 17}
_MAX_SCHEMA_ID = 2**31 - 1  # the registry's ids are Java ints
_SCHEMA_NOT_FOUND_CODE = 40403
# An unknown or unusable schema is requested again after this interval, not for every message.
_ERROR_CACHE_SECONDS = 60.0
# An unavailable registry must not block the worker for longer than its shutdown timeout.
_CLIENT_CONFIG = {"timeout": 3, "max.retries": 0}
#: The registry then returns a Protobuf schema as a file descriptor, and not as source text.
_DESCRIPTOR_FORMAT = "serialized"

type _PayloadConverter = Callable[[BytesColumn, RowErrors], BytesColumn]
#: Takes the text of a schema, and of its references by name.
type _ConverterFactory = Callable[[str, dict[str, str]], AvroConverter | ProtobufConverter]


class RegistryDeserializer:
    """Converts Avro, Protobuf and JSON Schema values, and caches a converter for each schema."""

    def __init__(self, settings: Settings) -> None:
        """Raise UsageError if the URL is invalid, or if `settings.format` needs a missing extra."""
        config = {"url": settings.schema_registry, **_CLIENT_CONFIG}
        try:
            # A client caches each schema in the first format in which it was requested.
            self._clients = {
                schema_format: SchemaRegistryClient(config)
                for schema_format in (None, _DESCRIPTOR_FORMAT)
            }
        except ValueError:
            raise UsageError("--schema-registry must be an http:// or https:// URL") from None
        self._format = settings.format
        self._frame_reason = "not-protobuf" if self._format == "protobuf" else "not-avro"
        self._max_size = settings.max_message_size
        self._converters: dict[int | str, _PayloadConverter] = {}
        self._cached_errors: dict[int | str, InvalidMessageError] = {}
        self._error_cache_deadline = 0.0
        if self._format != "json":
            self._load_converter_factory(settings.format)

    def convert_values(
        self, values: NullableBytesColumn, headers: HeadersColumn, errors: RowErrors
    ) -> NullableBytesColumn:
        """Return `values` as JSON. Nulls and the rows in `errors` are skipped.

        Add invalid values to `errors`. Raise RetriableError if the registry fails.
        """
        is_pending = values.sizes >= 0
        is_pending[list(errors)] = False
        columns = [values]
        indexes = np.arange(len(values))
        next_index = len(values)
        for frame, rows, payloads in _group_by_frame(values, headers, is_pending):
            if frame is None and self._format == "json":
                continue
            group_errors: RowErrors = {}
            try:
                converted = self._convert_group(frame, payloads, group_errors)
            except InvalidMessageError as error:
                errors.update(dict.fromkeys(rows.tolist(), error.with_traceback(None)))
                continue
            errors.update({int(rows[index]): error for index, error in group_errors.items()})
            columns.append(NullableBytesColumn(converted.buffer, converted.starts, converted.ends))
            if len(rows) == len(values):
                return columns[-1]
            indexes[rows] = np.arange(next_index, next_index + len(rows))
            next_index += len(rows)
        return NullableBytesColumn.concatenate(columns).take(indexes)

    def _convert_group(
        self, frame: bytes | None, payloads: BytesColumn, errors: RowErrors
    ) -> BytesColumn:
        if frame is None:
            detail = f"the value has no Schema Registry frame (--format {self._format})"
            raise InvalidMessageError(self._frame_reason, detail)
        frame_size = _FRAME_SIZES.get(frame[:1])
        if frame_size is None or len(frame) < frame_size:
            detail = "the Schema Registry frame is truncated or unknown"
            raise InvalidMessageError(self._frame_reason, detail)
        id_bytes = frame[1:frame_size]
        has_id = frame_size == _ID_FRAME_SIZE
        schema_id = int.from_bytes(id_bytes) if has_id else str(UUID(bytes=id_bytes))
        convert = self._converters.get(schema_id) or self._load_converter(schema_id)
        if message_indexes := frame[frame_size:]:  # a header also has Protobuf's message indexes
            payloads = BytesColumn.from_items([message_indexes + payload for payload in payloads])
        return convert(payloads, errors)

    def _load_converter(self, schema_id: int | str) -> _PayloadConverter:
        if time.monotonic() > self._error_cache_deadline:
            self._cached_errors = {}
            self._error_cache_deadline = time.monotonic() + _ERROR_CACHE_SECONDS
        if schema_id not in self._cached_errors:
            try:
                self._converters[schema_id] = self._create_converter(schema_id)
                return self._converters[schema_id]
            except InvalidMessageError as error:
                self._cached_errors[schema_id] = InvalidMessageError(error.reason, error.detail)
        raise self._cached_errors[schema_id]

    def _create_converter(self, schema_id: int | str) -> _PayloadConverter:
        schema, references = self._fetch_schema(schema_id, schema_format=None)
        if schema.schema_type == "JSON":
            return lambda payloads, _errors: payloads
        format_name = "protobuf" if schema.schema_type == "PROTOBUF" else "avro"
        try:
            create_converter = self._load_converter_factory(format_name)
        except UsageError as error:
            raise InvalidMessageError(format_name, f"schema {schema_id}: {error}") from None
        if format_name == "protobuf":
            schema, references = self._fetch_schema(schema_id, _DESCRIPTOR_FORMAT)
        try:
            return create_converter(schema.schema_str or "", references).convert_payloads
        except Exception as error:  # neither library has one exception type for invalid schemas
            detail = f"schema {schema_id} is invalid: {error!r:.200}"
            raise InvalidMessageError("bad-schema", detail) from None

    def _load_converter_factory(self, format_name: str) -> _ConverterFactory:
        with require_extra(format_name, f"Reading {format_name.title()}"):
            if format_name == "protobuf":
                from stream_nb.messages.protobuf import ProtobufConverter

                return ProtobufConverter
            from stream_nb.messages.avro import AvroConverter

            return partial(AvroConverter, max_size=self._max_size)

    def _fetch_schema(
        self, schema_id: int | str, schema_format: str | None
    ) -> tuple[Schema, dict[str, str]]:
        """Return the schema with this id or GUID, and the schemas that it references, by name."""
        not_found = InvalidMessageError("unknown-schema", f"the registry has no schema {schema_id}")
        if isinstance(schema_id, int) and schema_id > _MAX_SCHEMA_ID:
            raise not_found
        client = self._clients[schema_format]
        try:
            if isinstance(schema_id, int):
                schema = client.get_schema(schema_id, fmt=schema_format)
            else:
                schema = client.get_schema_by_guid(schema_id, fmt=schema_format)
            references: dict[str, str] = {}
            if schema.schema_type == "AVRO" or schema_format:
                self._fetch_references(schema, schema_format, references)
            return schema, references
        except SchemaRegistryError as error:
            if error.error_code == _SCHEMA_NOT_FOUND_CODE:
                raise not_found from None
            cause = f"HTTP {error.http_status_code}"
        except Exception as error:  # no other failure here is caused by the message
            cause = type(error).__name__
        raise RetriableError(
            f"the Schema Registry request for schema {schema_id} failed ({cause}): check that "
            "the registry is running, and the address and password in --schema-registry"
        )

    def _fetch_references(
        self, schema: Schema, schema_format: str | None, references: dict[str, str]
    ) -> None:
        """Add the text of each schema that `schema` needs, after the ones that it needs itself."""
        for reference in schema.references or ():
            name = reference.name
            if name and name not in references and reference.subject and reference.version:
                version = self._clients[schema_format].get_version(
                    reference.subject, reference.version, True, schema_format
                )
                self._fetch_references(version.schema, schema_format, references)
                references[name] = version.schema.schema_str or ""


def _group_by_frame(
    values: NullableBytesColumn, headers: HeadersColumn, is_pending: BoolArray
) -> Iterator[tuple[bytes | None, Int64Array, BytesColumn]]:
    """Yield each distinct frame of the pending rows, or None, with its rows and their payloads."""
    payloads = BytesColumn(values.buffer, values.starts, values.ends)
    if headers.has_headers:
        header_frames = find_header(headers, _FRAME_HEADER)
        has_header = is_pending & (header_frames.sizes > 0)
        is_pending = is_pending & ~has_header
        header_rows = np.flatnonzero(has_header)
        rows_by_frame = defaultdict(list)
        for row, frame in zip(header_rows.tolist(), header_frames.take(header_rows), strict=True):
            rows_by_frame[frame].append(row)
        for frame, frame_rows in rows_by_frame.items():
            rows = np.array(frame_rows)
            yield frame, rows, payloads.take(rows)

    buffer = values.spans[0]
    rows = np.flatnonzero(is_pending & (values.sizes >= _ID_FRAME_SIZE))
    rows = rows[buffer[values.starts[rows]] == 0]
    schema_ids = buffer[values.starts[rows, None] + np.arange(1, _ID_FRAME_SIZE)].view(">u4")[:, 0]
    order = np.argsort(schema_ids, kind="stable")
    group_starts = np.flatnonzero(np.diff(schema_ids[order])) + 1
    for group_rows in filter(len, np.split(rows[order], group_starts)):
        group = payloads.take(group_rows)
        frame = group[0][:_ID_FRAME_SIZE]
        yield frame, group_rows, BytesColumn(group.buffer, group.starts + len(frame), group.ends)

    is_unframed = is_pending.copy()
    is_unframed[rows] = False
    if is_unframed.any():
        rows = np.flatnonzero(is_unframed)
        yield None, rows, payloads.take(rows)
