"""Maps JSON objects with a known layout to batch rows: their kinds, ids, features and labels."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from stream_nb.errors import InvalidMessageError, UsageError
from stream_nb.learner.batch import NO_FEATURES, DecodedBatch, RowKind
from stream_nb.messages.batch import MessageBatch
from stream_nb.messages.features import DEFAULT_FEATURES_PATH, FeatureExtractor
from stream_nb.messages.filters import MessageFilter
from stream_nb.messages.ids import IdBuilder
from stream_nb.messages.json_documents import ABSENT, JsonDocuments
from stream_nb.messages.json_paths import JsonPath
from stream_nb.messages.json_syntax import NULL_START, OBJECT_START
from stream_nb.messages.normalization import NameParser, parse_distinct
from stream_nb.messages.row_errors import RowChecks, RowErrors, add_errors
from stream_nb.messages.selectors import Selection, Selector, SelectorReader, parse_value_path
from stream_nb.native.arrays import BoolArray
from stream_nb.native.columns import BytesColumn
from stream_nb.settings import Settings

_NO_FEATURES_COLUMN = BytesColumn.from_items([NO_FEATURES])

_NO_ID_ERROR = InvalidMessageError(
    "no-id", "the message has neither features nor an id: check --features-at and --id-at"
)
_NO_FEATURES_ERROR = InvalidMessageError(
    "no-features",
    "the message has neither features nor a label: check --features-at ('.' for flat JSON)",
)
_NO_LABEL_ERROR = InvalidMessageError(
    "no-label", "the message has no label field: check --labels-label-at"
)
_BAD_RETRACT_ERROR = InvalidMessageError("bad-retract", "retract must be true or false")
_RETRACT_VALUES = {b"true": True, b"1": True, b"false": False, b"0": False, b"": False}


@dataclass(frozen=True)
class MessageLayout:
    """The locations of the id, the label and the features in a topic's messages."""

    id_selectors: tuple[Selector, ...]
    label_selector: Selector
    #: None for the labels topic.
    features_path: JsonPath | None
    filter: MessageFilter | None

    @classmethod
    def for_input_topics(cls, settings: Settings) -> Self:
        return cls(
            tuple(Selector.parse(text, "--id-at") for text in settings.id_at),
            Selector.parse(settings.label_at, "--label-at"),
            parse_value_path(settings.features_at, "--features-at"),
            MessageFilter(settings.where, "--where") if settings.where else None,
        )

    @classmethod
    def for_labels_topic(cls, settings: Settings) -> Self:
        id_at = settings.labels_id_at or settings.id_at
        expression = settings.labels_where
        return cls(
            tuple(Selector.parse(text, "--labels-id-at") for text in id_at),
            Selector.parse(settings.labels_label_at or settings.label_at, "--labels-label-at"),
            None,
            MessageFilter(expression, "--labels-where") if expression else None,
        )

    def get_label_siblings(self, name: str) -> list[Selector]:
        """Return the selectors of the field `name`: next to the label, then at the top level."""
        parent_path = self.label_selector.path[:-1] if self.label_selector.source == "value" else ()
        return [Selector("value", (*path, name)) for path in dict.fromkeys([parent_path, ()])]


class RowMapper:
    """Converts the JSON objects of one `MessageLayout` to the rows of a `DecodedBatch`."""

    def __init__(self, layout: MessageLayout, settings: Settings) -> None:
        self._layout = layout
        self._keeps_raw_events = settings.with_event
        self._input_kinds = _build_kind_table(layout.features_path)
        max_size = settings.max_name_size
        has_json_label = layout.label_selector.is_json
        self._id_builder = IdBuilder(len(layout.id_selectors), max_size)
        self._parse_label = NameParser("label", max_size, is_json=has_json_label).parse_name
        self._parse_labeller = NameParser("labeller", max_size, is_json=True).parse_name
        self._labeller_selectors = layout.get_label_siblings("labeller")
        self._retract_selectors = layout.get_label_siblings("retract")
        reserved_selectors = {
            *layout.id_selectors,
            layout.label_selector,
            *self._labeller_selectors,
            *self._retract_selectors,
        }
        reserved_paths = {
            selector.path for selector in reserved_selectors if selector.source == "value"
        }
        if layout.features_path in reserved_paths:
            raise UsageError(
                f"--features-at {'.'.join(layout.features_path)!r} selects the id or the label, "
                "which are never features"
            )
        self._extractor = None
        main_path = layout.features_path
        if layout.features_path is not None:
            self._extractor = FeatureExtractor(layout.features_path, reserved_paths, settings)
        elif layout.label_selector.source == "value":
            # On the labels topic, a null label differs from a missing one.
            main_path = layout.label_selector.path
        filter_selectors = layout.filter.selectors if layout.filter else set()
        self._reader = SelectorReader(
            reserved_selectors | filter_selectors,
            main_path or (),
            is_main_container=self._extractor is not None,
        )
        #: The depth to which the documents of `map_objects` must be indexed.
        self.max_depth = self._reader.max_depth
        if self._extractor:
            self.max_depth = max(self.max_depth, self._extractor.max_depth)

    def map_objects(
        self, messages: MessageBatch, documents: JsonDocuments, errors: RowErrors
    ) -> DecodedBatch:
        """Return one row for each of `documents`. A row without an id gets an empty one.

        `messages` has the message of each document, and `errors` the rows known to be invalid.
        Any other row whose root is ABSENT is skipped.
        """
        layout = self._layout
        selection = self._reader.select(messages, documents, errors)
        row_count = len(documents.roots)
        is_unparsable = np.zeros(row_count, np.bool_)
        if errors:
            is_unparsable[list(errors)] = True
        ids, checks = self._id_builder.build_ids(
            [selection.columns[selector] for selector in layout.id_selectors], is_unparsable
        )
        labels = None
        if layout.label_selector not in selection.absent_selectors:
            label_column = selection.get_unescaped_column(layout.label_selector)
            labels, label_checks = parse_distinct(label_column, self._parse_label)
            checks += label_checks
        has_label = labels.build_truthy_mask() if labels else None
        features, kinds = self._classify_rows(selection, has_label, checks)

        # Later assignments take precedence. A row that is filtered out need not match the layout,
        # but it must be parsable.
        self._mark_retractions(selection, kinds, checks)
        labellers = self._read_labellers(selection, kinds, checks)
        for has_failed, _ in checks:
            kinds[has_failed] = RowKind.INVALID.value
        if layout.filter:
            kinds[~layout.filter.evaluate_columns(selection.columns)] = RowKind.SKIPPED.value
        if not documents.has_only_objects:
            kinds[documents.roots == ABSENT] = RowKind.SKIPPED.value
        if errors:
            kinds[is_unparsable] = RowKind.INVALID.value

        is_featureless = kinds > RowKind.EXAMPLE.value
        if np.count_nonzero(is_featureless):
            features = _clear_features(features, is_featureless)
            self._reject_incomplete_rows(kinds, is_featureless & (ids.sizes == 0), checks, errors)
        raw_events = None
        if self._keeps_raw_events and self._extractor:
            is_event = kinds == RowKind.EVENT.value
            raw_events = self._extractor.extract_events(selection.matches.documents, is_event)
        return DecodedBatch(
            kinds=kinds,
            message_indexes=np.arange(row_count),
            ids=ids,
            features=features,
            labels=labels.list_values(kinds <= RowKind.LABEL.value)
            if labels
            else [None] * row_count,
            labellers=labellers,
            errors=dict(sorted(errors.items())),
            raw_events=raw_events,
        )

    def _classify_rows(
        self, selection: Selection, has_label: BoolArray | None, checks: RowChecks
    ) -> tuple[BytesColumn, NDArray[np.int8]]:
        """Return the features, and the kinds that follow from them and from `has_label`."""
        if self._extractor:
            features, first_bytes, feature_checks = self._extractor.extract_features(
                selection.matches, selection.main_nodes
            )
            checks += feature_checks
            kinds = self._input_kinds.take(first_bytes)
            if has_label is not None:
                kinds[has_label] = RowKind.LABEL.value
                kinds[has_label & (first_bytes == OBJECT_START)] = RowKind.EXAMPLE.value
            return features, kinds
        # A null or empty label is not assigned yet. A missing field is a layout error.
        kinds = np.full(len(selection.main_nodes), RowKind.SKIPPED.value, np.int8)
        kinds[selection.main_nodes == ABSENT] = RowKind.INVALID.value
        if has_label is not None:
            kinds[has_label] = RowKind.LABEL.value
        return _NO_FEATURES_COLUMN.take(np.zeros(len(kinds), np.int64)), kinds

    def _mark_retractions(
        self, selection: Selection, kinds: NDArray[np.int8], checks: RowChecks
    ) -> None:
        column = selection.coalesce_columns(self._retract_selectors)
        if column is not None:
            flags, retract_checks = parse_distinct(column, _parse_retract)
            checks += retract_checks
            kinds[flags.build_truthy_mask()] = RowKind.RETRACTION.value

    def _read_labellers(
        self, selection: Selection, kinds: NDArray[np.int8], checks: RowChecks
    ) -> dict[int, str]:
        column = selection.coalesce_columns(self._labeller_selectors)
        if column is None:
            return {}
        labellers, labeller_checks = parse_distinct(column, self._parse_labeller)
        uses_labeller = (kinds > RowKind.EVENT.value) & (kinds < RowKind.SKIPPED.value)
        checks += [(mask & uses_labeller, error) for mask, error in labeller_checks]
        has_labeller = labellers.build_truthy_mask()
        names = filter(None, labellers.list_values(has_labeller))
        return dict(zip(np.flatnonzero(has_labeller).tolist(), names, strict=True))

    def _reject_incomplete_rows(
        self, kinds: NDArray[np.int8], lacks_id: BoolArray, checks: RowChecks, errors: RowErrors
    ) -> None:
        """Mark labels and retractions without an id as invalid; add every invalid row's error."""
        is_invalid = kinds == RowKind.INVALID.value
        if is_invalid.any():
            default_error = _NO_FEATURES_ERROR if self._extractor else _NO_LABEL_ERROR
            is_invalid[list(errors)] = False
            add_errors(errors, [*checks, (is_invalid, default_error)], is_invalid)
        requires_id = lacks_id & (kinds < RowKind.SKIPPED.value)
        kinds[requires_id] = RowKind.INVALID.value
        add_errors(errors, [(requires_id, _NO_ID_ERROR)])


def _build_kind_table(features_path: JsonPath | None) -> NDArray[np.int8]:
    """Return the kind of an unlabeled input row, by the first byte of its features."""
    kinds = np.full(256, RowKind.INVALID.value, np.int8)
    kinds[OBJECT_START] = RowKind.EVENT.value
    if features_path != DEFAULT_FEATURES_PATH:
        # Envelopes (Kafka Connect, Debezium) encode a tombstone or a delete as a null payload.
        kinds[NULL_START] = RowKind.SKIPPED.value
    return kinds


def _parse_retract(text: bytes) -> bool | InvalidMessageError:
    return _RETRACT_VALUES.get(text.lower(), _BAD_RETRACT_ERROR)


def _clear_features(features: BytesColumn, is_featureless: BoolArray) -> BytesColumn:
    """Return `features` with NO_FEATURES in the rows where `is_featureless` is set."""
    indexes = np.where(is_featureless, len(features), np.arange(len(features)))
    return BytesColumn.concatenate([features, _NO_FEATURES_COLUMN]).take(indexes)
