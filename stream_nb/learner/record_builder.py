"""After a model run: copy its scores to the rows and entries, and serialize the changed entries."""

from collections.abc import Mapping, Sequence

import msgspec
import numpy as np
from numpy.typing import NDArray

from stream_nb.learner.batch import TokenizedBatch
from stream_nb.learner.record_table import (
    CHANGED_COUNT,
    DICTIONARY_BY_FIELD,
    ENTRY_COUNT,
    NULLABLE_FIELDS,
    STORED_FIELDS,
    NameDictionaries,
    RecordTable,
    get_entry_index,
    is_tombstone,
)
from stream_nb.learner.rule_state import STEP_COUNT, FetchedRecords, RuleState
from stream_nb.model.scores import Scores
from stream_nb.model.steps import NONE, Action
from stream_nb.native.arrays import (
    BoolArray,
    Int64Array,
    StructArray,
    StructRow,
    UInt64Array,
)
from stream_nb.native.columns import BytesColumn, StringColumn
from stream_nb.native.jit import inline, kernel, to_signed
from stream_nb.records.encoder import FieldEncoding, RecordBlock, RecordSources, encode_records
from stream_nb.records.schema import (
    CONFIDENCE_SCALE,
    TEMPERATURE_LEVEL_UNIT,
    LabelVersion,
    OriginalMessage,
)
from stream_nb.records.segments import EVENT_LOG, LABEL_LOG

_encode_json = msgspec.json.Encoder().encode
_FIELD_DEFAULTS = np.array([NONE if field in NULLABLE_FIELDS else 0 for field in STORED_FIELDS])
#: For each dictionary-encoded field, the name of the list that its values index.
_VALUE_LIST_BY_FIELD = DICTIONARY_BY_FIELD | {
    "label_history": "histories",
    "waiting_message": "messages",
    "earlier_file_digests": "file_digests",
}


def apply_scores(
    state: RuleState, rows: Int64Array, scores: Scores, first_sequence_number: int
) -> int:
    """Copy the results of the steps to `rows` and to the changed entries.

    Number the training examples from `first_sequence_number`, and return the next number.
    """
    return _apply_scores(state, rows, scores.predictions, first_sequence_number)


@kernel
def _apply_scores(
    state: RuleState,
    rows: Int64Array,
    predictions: StructArray,
    sequence_number: int,
) -> int:
    columns = state.rows
    table = state.table
    sequence_numbers = np.empty(state.counts[STEP_COUNT], np.int64)
    for step_index in range(len(sequence_numbers)):
        sequence_numbers[step_index] = sequence_number
        action = state.steps[step_index]["action"]
        sequence_number += action in (Action.LEARN.value, Action.LEARN_LATE.value)
        if state.is_prediction_step[step_index]:
            row = state.step_rows[step_index]
            prediction = predictions[step_index]
            columns.predicted_classes[row] = prediction["predicted_class"]
            columns.confidences[row] = prediction["confidence"]
            columns.temperature_levels[row] = prediction["temperature_level"]
            columns.abstentions[row] = prediction["abstention"]
    for row in rows:
        prediction_row = columns.prediction_rows[row]
        if prediction_row != NONE:
            columns.predicted_classes[row] = columns.predicted_classes[prediction_row]
            columns.confidences[row] = columns.confidences[prediction_row]
    for hash_slot in table.changed_slots[: table.counts[CHANGED_COUNT]]:
        entry_index = get_entry_index(table, hash_slot)
        if entry_index != NONE:
            _complete_entry(state, table.entries[entry_index], sequence_numbers)
    return sequence_number


@inline
def _complete_entry(state: RuleState, entry: StructRow, sequence_numbers: Int64Array) -> None:
    step_index = entry["training_step"]
    if step_index != NONE:
        entry["negative_class"] = _get_class_code(state, state.steps[step_index]["negative_class"])
        entry["sequence_number"] = sequence_numbers[step_index]
    row = entry["prediction_row"]
    if row != NONE:
        entry["predicted_class"] = _get_class_code(state, state.rows.predicted_classes[row])
        entry["confidence"] = np.rint(state.rows.confidences[row] * CONFIDENCE_SCALE)
        entry["confidence"] += state.rows.temperature_levels[row] * TEMPERATURE_LEVEL_UNIT
        entry["abstention"] = state.rows.abstentions[row]


@inline
def _get_class_code(state: RuleState, class_index: int) -> int:
    """Return the code of a model's class. `build_blocks` lists these after the run's own codes."""
    return NONE if class_index == NONE else len(state.class_indexes) + to_signed(class_index)


def build_blocks(
    table: RecordTable,
    batch: TokenizedBatch,
    fetched: FetchedRecords,
    dictionaries: NameDictionaries,
    class_names: list[str],
) -> list[RecordBlock]:
    """Return the changed entries of `table`, serialized, as at most one block per log.

    `class_names` are the model's. This overwrites fields of the entries, so call it only once.
    """
    keys, entry_indexes, logs, nested_indexes = _collect_changed_entries(table)
    histories = _extract_histories(table, nested_indexes, dictionaries)
    messages = _extract_waiting_messages(table, nested_indexes, batch, fetched)
    encoding = _build_encoding(
        {
            "classes": dictionaries.classes.names + class_names,
            "labellers": dictionaries.labellers.names,
            "partitions": dictionaries.partitions.names,
            "histories": histories,
            "messages": messages,
            "file_digests": _extract_file_digests(table, nested_indexes),
        }
    )
    sources = RecordSources(
        batch_ids=batch.decoded.ids.spans,
        batch_features=batch.tokens.vectors.append_embeddings(batch.decoded.features).spans,
        fetched_ids=StringColumn.from_items(_get_fetched_ids(table, batch, fetched)).spans,
        fetched_features=fetched.features.spans,
    )
    blocks = []
    for log in (EVENT_LOG, LABEL_LOG):
        selection = np.flatnonzero(logs == log)
        if selection.size:
            lines, index_entries = encode_records(
                table.entries, entry_indexes[selection], keys[selection], sources, encoding
            )
            waiting_mask = None
            if log == LABEL_LOG:
                waiting_mask = _get_waiting_mask(table, entry_indexes[selection])
            blocks.append(RecordBlock(log, lines, index_entries, waiting_mask))
    return blocks


def _get_waiting_mask(table: RecordTable, entry_indexes: Int64Array) -> BoolArray | None:
    """Return which entries are waiting labels, or None if no label or retraction waits."""
    is_waiting: BoolArray = table.entries["waiting_message"][entry_indexes] != NONE
    if is_waiting.any() or not table.entries["has_features"][entry_indexes].all():
        return is_waiting
    return None


def _extract_histories(
    table: RecordTable, entry_indexes: Int64Array, dictionaries: NameDictionaries
) -> list[list[LabelVersion]]:
    """Return the entries' label histories, and make `label_history` an index into that list.

    Index 0 is the empty history.
    """
    histories: list[list[LabelVersion]] = [[]]
    if entry_indexes.size:
        lengths = table.entries["label_history"]
        entry_indexes = entry_indexes[lengths[entry_indexes] > 0]
        histories += [
            list(map(dictionaries.decode_version, versions[:length]))
            for versions, length in zip(
                table.histories[entry_indexes].tolist(),
                lengths[entry_indexes].tolist(),
                strict=True,
            )
        ]
        lengths[entry_indexes] = np.arange(1, len(histories))
    return histories


def _extract_file_digests(table: RecordTable, entry_indexes: Int64Array) -> list[list[int]]:
    """Return the entries' `earlier_file_digests`, and make that field an index into the list."""
    digest_lists: list[list[int]] = [[]]
    if entry_indexes.size:
        lengths = table.entries["earlier_file_digests"]
        for entry_index in entry_indexes[lengths[entry_indexes] > 0].tolist():
            digest_lists.append(table.file_digests[entry_index, : lengths[entry_index]].tolist())
            lengths[entry_index] = len(digest_lists) - 1
    return digest_lists


def _get_fetched_ids(
    table: RecordTable, batch: TokenizedBatch, fetched: FetchedRecords
) -> list[str]:
    """Return the id of each fetched record, or "" if a repair has replaced it by a tombstone."""
    ids = [record.id for record in fetched.records]
    if batch.repairs:  # they create no other entries
        for source in table.entries["source"][len(ids) : table.counts[ENTRY_COUNT]].tolist():
            ids[source - len(batch)] = ""
    return ids


def _extract_waiting_messages(
    table: RecordTable, entry_indexes: Int64Array, batch: TokenizedBatch, fetched: FetchedRecords
) -> list[OriginalMessage | None]:
    """Return the entries' waiting messages, and make `waiting_message` an index into that list."""
    if not entry_indexes.size:
        return []
    sources = table.entries["waiting_message"]
    entry_indexes = entry_indexes[sources[entry_indexes] != NONE]
    row_count = len(batch)
    messages = [
        batch.build_waiting_message(source)
        if source < row_count
        else fetched.records[source - row_count].waiting_message
        for source in sources[entry_indexes].tolist()
    ]
    sources[entry_indexes] = np.arange(len(messages))
    return messages


def _build_encoding(value_lists: Mapping[str, Sequence[object]]) -> FieldEncoding:
    """Return the encoding for `value_lists`, whose keys are the values of _VALUE_LIST_BY_FIELD."""
    dictionary: list[bytes] = []
    list_starts = {}
    for list_name, values in value_lists.items():
        list_starts[list_name] = len(dictionary) + 1
        dictionary += [b"null", *map(_encode_json, values)]
    dictionary_starts = [
        list_starts[_VALUE_LIST_BY_FIELD[field]] if field in _VALUE_LIST_BY_FIELD else 0
        for field in STORED_FIELDS
    ]
    return FieldEncoding(
        _FIELD_DEFAULTS, np.array(dictionary_starts), BytesColumn.from_items(dictionary).spans
    )


@kernel
def _collect_changed_entries(
    table: RecordTable,
) -> tuple[UInt64Array, Int64Array, NDArray[np.int8], Int64Array]:
    """Return the keys, the indexes and the logs of the changed entries.

    The fourth array has the indexes of those with a field that is a list or a message.
    """
    capacity = table.counts[CHANGED_COUNT]
    keys = np.empty(capacity, np.uint64)
    entry_indexes = np.empty(capacity, np.int64)
    logs = np.empty(capacity, np.int8)
    nested_indexes = np.empty(capacity, np.int64)
    count = 0
    nested_count = 0
    for hash_slot in table.changed_slots[:capacity]:
        entry_index = get_entry_index(table, hash_slot)
        if entry_index != NONE:
            entry = table.entries[entry_index]
            keys[count] = table.hash_slots[hash_slot]["key"]
            entry_indexes[count] = entry_index
            is_unlabeled = entry["partition"] == NONE and not is_tombstone(entry)
            logs[count] = EVENT_LOG if is_unlabeled else LABEL_LOG
            count += 1
            nested_indexes[nested_count] = entry_index
            has_list = entry["label_history"] != 0 or entry["earlier_file_digests"] != 0
            nested_count += has_list or entry["waiting_message"] != NONE
    return keys[:count], entry_indexes[:count], logs[:count], nested_indexes[:nested_count]
