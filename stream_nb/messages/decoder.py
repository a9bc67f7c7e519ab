"""Decodes Kafka messages into rows. Each message's result is independent of the other messages."""

from dataclasses import replace

import numpy as np

from stream_nb.errors import InvalidMessageError
from stream_nb.learner.batch import DEFAULT_LAYOUT_HEADER, DecodedBatch
from stream_nb.messages.batch import MessageBatch
from stream_nb.messages.deserializer import ValueDeserializer
from stream_nb.messages.features import FieldRules, has_ignore_rule
from stream_nb.messages.headers import find_header
from stream_nb.messages.ids import fill_missing_ids
from stream_nb.messages.interning import hash_items
from stream_nb.messages.layout import MessageLayout, RowMapper
from stream_nb.messages.row_errors import RowErrors
from stream_nb.messages.selectors import parse_value_path
from stream_nb.messages.splitter import ArraySplitter, parse_objects
from stream_nb.native.arrays import Int64Array
from stream_nb.native.columns import BytesColumn
from stream_nb.settings import Settings

__all__ = ["DEFAULT_LAYOUT_HEADER", "Decoder"]

# A message's index in `Decoder._layout_decoders` is 1 on the labels topic and 0 on an input topic,
# plus this offset if the message has DEFAULT_LAYOUT_HEADER.
_DEFAULT_LAYOUT_OFFSET = 2


class Decoder:
    """Decodes the messages of the input and labels topics. Only one thread may use an instance."""

    def __init__(self, settings: Settings) -> None:
        """Raise UsageError if the layout options in `settings` are invalid."""
        self._labels_topic = settings.labels
        self._drops_fields = has_ignore_rule(settings.fields)
        default_settings = Settings(
            max_message_size=settings.max_message_size,
            max_name_size=settings.max_name_size,
            with_event=settings.with_event,
            fields=settings.fields,
            tokenizer_version=settings.tokenizer_version,
        )
        configured_decoders = _create_layout_decoders(settings)
        default_decoders = _create_layout_decoders(default_settings)
        self._has_custom_layout = bool(settings.split or settings.schema_registry) or any(
            configured.layout != default.layout
            for configured, default in zip(configured_decoders, default_decoders, strict=True)
        )
        self._layout_decoders = configured_decoders + default_decoders

    def set_field_rules(self, rules: FieldRules, tokenizer_version: int) -> None:
        """Replace those two settings. Later batches lack the fields that `rules` ignore."""
        self._drops_fields = has_ignore_rule(rules)
        for layout_decoder in self._layout_decoders:
            layout_decoder.set_field_rules(rules, tokenizer_version)

    def decode(self, messages: MessageBatch, *, generate_ids: bool = True) -> DecodedBatch:
        """Return the rows of `messages`, in order. An invalid message becomes an INVALID row.

        A row without an id gets `topic:partition:offset`, or "" if `generate_ids` is false.
        With `settings.with_event`, the result has `raw_events`. Ignored fields are dropped.
        Raise RetriableError if the schema registry is unavailable.
        """
        groups = self._group_by_layout(messages)
        if len(groups) == 1:
            [(layout_decoder, _)] = groups
            batch = layout_decoder.decode(messages)
        else:
            batch = _decode_groups(messages, groups)
        if generate_ids and not batch.ids.sizes.all():
            batch = replace(batch, ids=fill_missing_ids(batch.ids, batch.message_indexes, messages))
        return replace(batch, drops_fields=True) if self._drops_fields else batch

    def _group_by_layout(self, messages: MessageBatch) -> list[tuple[_LayoutDecoder, Int64Array]]:
        """Return each layout's decoder with the indexes of its messages: at least one group."""
        labels_topic_index = messages.get_topic_index(self._labels_topic)
        may_override_layout = self._has_custom_layout and messages.headers.has_headers
        if labels_topic_index < 0 and not may_override_layout:
            return [(self._layout_decoders[0], np.arange(len(messages)))]
        decoder_indexes = (messages.topic_indexes == labels_topic_index).astype(np.int64)
        if may_override_layout:
            name, value = DEFAULT_LAYOUT_HEADER
            is_default = hash_items(find_header(messages.headers, name)) == hash_items(
                BytesColumn.from_items([value])
            )
            decoder_indexes[is_default] += _DEFAULT_LAYOUT_OFFSET
        if not decoder_indexes.any():
            return [(self._layout_decoders[0], np.arange(len(messages)))]
        groups = [
            (layout_decoder, np.flatnonzero(decoder_indexes == index))
            for index, layout_decoder in enumerate(self._layout_decoders)
        ]
        return [(layout_decoder, indexes) for layout_decoder, indexes in groups if len(indexes)]


class _LayoutDecoder:
    """Decodes messages that all have the same layout."""

    def __init__(self, settings: Settings, layout: MessageLayout, split: str | None) -> None:
        self.layout = layout
        self._settings = settings
        self._deserializer = ValueDeserializer(settings)
        self._splitter = ArraySplitter(parse_value_path(split, "--split")) if split else None
        self._mapper = RowMapper(layout, settings)

    def set_field_rules(self, rules: FieldRules, tokenizer_version: int) -> None:
        settings = replace(self._settings, fields=rules, tokenizer_version=tokenizer_version)
        self._mapper = RowMapper(self.layout, settings)

    def decode(self, messages: MessageBatch) -> DecodedBatch:
        errors: RowErrors = {}
        values = self._deserializer.deserialize(messages, errors)
        max_depth = self._mapper.max_depth
        if self._splitter is None:
            objects = parse_objects(values, max_depth, errors)
            return self._mapper.map_objects(messages, objects, errors)
        items, message_indexes, item_errors = self._splitter.split(values, max_depth, errors)
        batch = self._mapper.map_objects(messages.take(message_indexes), items, item_errors)
        batch = replace(batch, message_indexes=message_indexes)
        return _collapse_invalid_messages(batch) if batch.errors else batch


def _create_layout_decoders(settings: Settings) -> list[_LayoutDecoder]:
    labels_settings = settings
    if settings.format == "text":  # a value has only the field `text`, and labels remain JSON
        labels_settings = replace(settings, format="json")
        settings = replace(settings, features_at=".")
    return [
        _LayoutDecoder(settings, MessageLayout.for_input_topics(settings), settings.split),
        _LayoutDecoder(labels_settings, MessageLayout.for_labels_topic(settings), split=None),
    ]


def _decode_groups(
    messages: MessageBatch, groups: list[tuple[_LayoutDecoder, Int64Array]]
) -> DecodedBatch:
    """Decode each group separately, and merge the rows in the order of `messages`."""
    batches = []
    for layout_decoder, indexes in groups:
        batch = layout_decoder.decode(messages.take(indexes))
        batches.append(replace(batch, message_indexes=indexes[batch.message_indexes]))
    merged_batch = DecodedBatch.concatenate(batches)
    return merged_batch.take(np.argsort(merged_batch.message_indexes, kind="stable"))


def _collapse_invalid_messages(batch: DecodedBatch) -> DecodedBatch:
    """Reduce each split message with an invalid item to the row of the first such item.

    A dead letter is a whole message, so none of its other items may take effect.
    """
    first_invalid_rows = {
        int(batch.message_indexes[row]): row for row in sorted(batch.errors, reverse=True)
    }
    is_kept = ~np.isin(batch.message_indexes, list(first_invalid_rows))
    errors = {}
    for message_index, row in first_invalid_rows.items():
        is_kept[row] = True
        error = batch.errors[row]
        item_index = row - int(batch.message_indexes.searchsorted(message_index))
        if item_index:
            error = InvalidMessageError(error.reason, f"item {item_index + 1}: {error.detail}")
        errors[row] = error
    return replace(batch, errors=dict(sorted(errors.items()))).take(np.flatnonzero(is_kept))
