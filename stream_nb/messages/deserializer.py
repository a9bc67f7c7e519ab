"""Converts message values to JSON text: the size limit and --format."""

from typing import TYPE_CHECKING

import numpy as np

from stream_nb.errors import InvalidMessageError, UsageError
from stream_nb.extras import require_extra
from stream_nb.messages.batch import MessageBatch
from stream_nb.messages.connect import convert_decimals
from stream_nb.messages.json_rows import CellMatrix, CellReference, JsonRowWriter
from stream_nb.messages.row_errors import RowErrors
from stream_nb.native.columns import BytesColumn, NullableBytesColumn
from stream_nb.settings import Settings

if TYPE_CHECKING:
    from stream_nb.messages.registry import RegistryDeserializer

_TEXT_LAYOUT = {"text": CellReference(0)}


class ValueDeserializer:
    """Converts the values of a batch to JSON text. Plain JSON is neither parsed nor copied."""

    def __init__(self, settings: Settings) -> None:
        """Raise UsageError if `settings.format` conflicts with an option or lacks its extra."""
        self._max_size = settings.max_message_size
        self._too_large_error = InvalidMessageError(
            "too-large", f"the message is larger than {self._max_size} bytes (--max-message-size)"
        )
        if settings.format == "text" and (settings.schema_registry or settings.split):
            raise UsageError("--format text cannot be combined with --schema-registry or --split")
        self._text_writer = JsonRowWriter(_TEXT_LAYOUT) if settings.format == "text" else None
        self._registry = _create_registry_deserializer(settings)
        # Kafka Connect's envelope has the schema beside the payload.
        self._has_envelopes = (settings.split or settings.features_at).split(".")[0] == "payload"

    def deserialize(self, messages: MessageBatch, errors: RowErrors) -> NullableBytesColumn:
        """Return the JSON text of each message, or None for a tombstone.

        Invalid messages are added to `errors`, and their items are unspecified.
        """
        values = self._reject_oversized(messages.values, errors)
        if self._text_writer:
            values = _wrap_text(self._text_writer, values)
        elif self._registry:
            values = self._registry.convert_values(values, messages.headers, errors)
        if self._has_envelopes:
            values = convert_decimals(values)
        return self._reject_oversized(values, errors)

    def _reject_oversized(
        self, values: NullableBytesColumn, errors: RowErrors
    ) -> NullableBytesColumn:
        """Return `values` with those over the size limit emptied and added to `errors`."""
        if len(values.buffer) <= self._max_size:
            return values
        is_oversized = values.sizes > self._max_size
        if not is_oversized.any():
            return values
        errors.update(dict.fromkeys(np.flatnonzero(is_oversized).tolist(), self._too_large_error))
        ends = np.where(is_oversized, values.starts, values.ends)
        return NullableBytesColumn(values.buffer, values.starts, ends)


def _wrap_text(writer: JsonRowWriter, values: NullableBytesColumn) -> NullableBytesColumn:
    is_null = values.sizes < 0
    texts = BytesColumn(values.buffer, values.starts, values.ends + is_null)
    objects = writer.write_rows(CellMatrix.from_columns([texts], is_json=[False]))
    ends = np.where(is_null, objects.starts - 1, objects.ends)
    return NullableBytesColumn(objects.buffer, objects.starts, ends)


def _create_registry_deserializer(settings: Settings) -> RegistryDeserializer | None:
    is_framed = settings.format in ("avro", "protobuf")
    if not settings.schema_registry:
        if is_framed:
            raise UsageError(f"--format {settings.format} requires --schema-registry URL")
        return None
    with require_extra(settings.format if is_framed else "avro", "--schema-registry"):
        from stream_nb.messages.registry import RegistryDeserializer
    return RegistryDeserializer(settings)
