"""The arrays of the id rules: rows and stored records as input, and model steps as output."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stream_nb.learner.admission import is_allowed_class
from stream_nb.learner.batch import RowKind, TokenizedBatch
from stream_nb.learner.record_table import (
    ENTRY_COUNT,
    EncodedVersion,
    NameDictionaries,
    NameDictionary,
    RecordTable,
    find_hash_slot,
)
from stream_nb.learner.update import RowResults
from stream_nb.model.model import Model
from stream_nb.model.steps import NONE, STEP_DTYPE, Steps
from stream_nb.native.arrays import BoolArray, Float64Array, Int32Array, Int64Array, UInt64Array
from stream_nb.native.columns import BytesColumn, StringColumn, take_items
from stream_nb.native.jit import inline, to_signed
from stream_nb.records.index import PREVIOUS_DIGEST, get_version_key, hash_ids
from stream_nb.records.schema import Record
from stream_nb.settings import Settings

# Indexes into `RuleState.counts`: the steps so far, the classes that have an index in the model,
# the number of classes that can still get their first example, and the rejected rows.
STEP_COUNT, CLASS_COUNT, CLASS_CAPACITY, REJECTED_COUNT = range(4)
#: An example may learn twice, for a label that was waiting and for its own. Both may be unlearned.
_MAX_STEPS_PER_OPERATION = 4
_NO_ROWS = np.zeros(0, np.int64)
_FILE_DIGEST_BITS = 56

#: The partition code, the offset and the ordering timestamp of a message.
type MessageOrigin = tuple[int, int, int]

compute_version_key: Callable[[Any, Any], np.uint64] = inline(get_version_key)


class OtherVersions(NamedTuple):
    """Under entity scope, the fetched records that are under the version key of their features."""

    keys: UInt64Array
    #: By row, the range of `keys` that belongs to its id. Empty if `keys` is.
    starts: Int64Array
    ends: Int64Array


NO_VERSIONS = OtherVersions(np.zeros(0, np.uint64), _NO_ROWS, _NO_ROWS)


class FetchedRecords(NamedTuple):
    """Stored records, with their keys, and their features as input for the tokenizer."""

    records: list[Record]
    keys: UInt64Array
    features: BytesColumn


class RowColumns(NamedTuple):
    """Arrays that are indexed by batch row. Names are codes of the `NameDictionaries`."""

    # Inputs.
    kinds: NDArray[np.int8]
    keys: UInt64Array
    labels: Int64Array
    labellers: Int64Array
    partitions: Int64Array
    offsets: Int64Array
    timestamps: Int64Array
    is_replay: BoolArray
    #: A replay whose prediction is computed again, and so is not the one that was served.
    is_recomputed: BoolArray
    #: See `RowOrigins.send_ids`. Both are empty if no row is from a file.
    send_ids: Int64Array
    file_digests: Int64Array

    # Outputs: the arrays of `RowResults`.
    outcomes: NDArray[np.int8]
    true_classes: Int32Array
    predicted_classes: Int32Array
    confidences: Float64Array
    temperature_levels: NDArray[np.int8]
    abstentions: NDArray[np.int8]
    flags: NDArray[np.int8]

    #: For a label, the row whose prediction it scores, if that prediction has yet to be made.
    prediction_rows: Int64Array


class RuleState(NamedTuple):
    """Everything that the kernels of the id rules read and write during one run."""

    table: RecordTable
    rows: RowColumns
    #: The digest of the features of each source. A source is also a row of the tokens.
    digests: UInt64Array
    versions: OtherVersions
    #: By the code of a class name: whether `--classes` allows it, its examples as of the last
    #: step, and its index in the model or NONE.
    is_allowed_class: BoolArray
    example_counts: Int64Array
    class_indexes: Int64Array
    steps: Steps
    #: By step: the row that caused it, and whether its scores are the prediction of that row.
    step_rows: Int64Array
    is_prediction_step: BoolArray
    counts: Int64Array
    #: The rows are being applied again, so the events already have their predictions.
    is_reapply: bool
    is_entity_scope: bool
    #: When the rows were read, in milliseconds since the Unix epoch.
    read_at: int
    #: 0 without `--confirm-after`.
    confirm_after_ms: int


class RuleStateBuilder:
    """Encodes some rows of a batch, and the records that were fetched for them, as integers."""

    def __init__(
        self,
        settings: Settings,
        model: Model,
        batch: TokenizedBatch,
        results: RowResults,
        rows: Int64Array,
        fetched: FetchedRecords,
    ) -> None:
        self._model = model
        self._settings = settings
        self._read_at = batch.origins.read_at
        records = fetched.records
        partitions = {*batch.origins.partition_names, *(record.partition for record in records)}
        self.dictionaries = NameDictionaries(
            classes=NameDictionary(),
            labellers=NameDictionary(),
            partitions=NameDictionary(sorted(name for name in partitions if name is not None)),
        )
        self._columns = self._encode_rows(batch, results, rows)
        self.table = RecordTable.from_records(
            records, fetched.keys, self.dictionaries, len(batch), len(rows)
        )

    def _encode_rows(
        self, batch: TokenizedBatch, results: RowResults, rows: Int64Array
    ) -> RowColumns:
        decoded = batch.decoded
        origins = batch.origins
        dictionaries = self.dictionaries
        labels, labellers, prediction_rows = np.full((3, len(batch)), NONE)
        label_rows = rows[results.kinds[rows] != RowKind.EVENT.value]
        label_names = take_items(decoded.labels, label_rows)
        # A file's digests have the labels as it spells them, which `relabel` does not change.
        written_labels = NameDictionary()
        labels[label_rows] = written_labels.encode_names(label_names)
        if decoded.labellers:
            labeller_names = map(decoded.labellers.get, label_rows.tolist())
            labellers[label_rows] = dictionaries.labellers.encode_names(labeller_names)
        partition_codes = dictionaries.partitions.encode_names(origins.partition_names)
        send_ids = _NO_ROWS
        file_digests = _NO_ROWS
        if origins.send_ids is not None:
            send_ids = origins.send_ids
            # The code NONE selects the last item.
            file_digests = compute_file_digests(
                results.keys,
                decoded.kinds,
                batch.tokens.digests,
                hash_names([*written_labels.names, None])[labels],
                hash_names([*dictionaries.labellers.names, None])[labellers],
            )
        aliases = dict(self._settings.class_aliases)
        class_names = [aliases.get(name, name) for name in written_labels.names]
        labels = dictionaries.classes.encode_names([*class_names, None])[labels]
        is_recomputed = batch.is_replay
        if batch.served:
            is_recomputed = is_recomputed.copy()
            is_recomputed[list(batch.served)] = False
        return RowColumns(
            kinds=results.kinds,
            keys=results.keys,
            labels=labels,
            labellers=labellers,
            partitions=partition_codes[origins.partition_indexes],
            offsets=origins.offsets,
            timestamps=origins.timestamps,
            is_replay=batch.is_replay,
            is_recomputed=is_recomputed,
            send_ids=send_ids,
            file_digests=file_digests,
            outcomes=results.outcomes,
            true_classes=results.true_classes,
            predicted_classes=results.predicted_classes,
            confidences=results.confidences,
            temperature_levels=results.temperature_levels,
            abstentions=results.abstentions,
            flags=results.flags,
            prediction_rows=prediction_rows,
        )

    def build_state(
        self,
        digests: UInt64Array,
        versions: OtherVersions,
        operation_count: int,
        *,
        is_reapply: bool,
    ) -> RuleState:
        """Return a state with the capacity for `operation_count` rows or repair operations.

        No name may be added to `dictionaries` after this call.
        """
        names = self.dictionaries.classes.names
        class_indexes = self._model.class_indexes
        step_capacity = _MAX_STEPS_PER_OPERATION * operation_count + self.table.counts[ENTRY_COUNT]
        settings = self._settings
        example_counts = self._model.get_class_counts() if names else {}
        class_capacity = settings.max_classes - len(example_counts)
        return RuleState(
            table=self.table,
            rows=self._columns,
            digests=digests,
            versions=versions,
            is_allowed_class=np.array([is_allowed_class(settings, name) for name in names], bool),
            example_counts=np.array([example_counts.get(name, 0) for name in names], np.int64),
            class_indexes=np.array([class_indexes.get(name, NONE) for name in names], np.int64),
            steps=np.empty(step_capacity, STEP_DTYPE),
            step_rows=np.empty(step_capacity, np.int64),
            is_prediction_step=np.empty(step_capacity, np.bool_),
            counts=np.array([0, len(self._model.class_names), class_capacity, 0]),
            is_reapply=is_reapply,
            is_entity_scope=settings.id_scope == "entity",
            read_at=self._read_at,
            confirm_after_ms=round((settings.confirm_after or 0) * 1000),
        )

    def register_new_classes(self, state: RuleState) -> None:
        """Register the classes that the rules gave an index, under the same indexes."""
        names = self.dictionaries.classes.names
        if new_class_count := state.counts[CLASS_COUNT] - len(self._model.class_names):
            for code in np.argsort(state.class_indexes)[-new_class_count:].tolist():
                self._model.register_class(names[code])


def hash_names(names: Iterable[str | None]) -> UInt64Array:
    return hash_ids(StringColumn.from_items(name or "" for name in names), 0)


def compute_file_digests(
    keys: UInt64Array, kinds: NDArray[np.int8], *hash_columns: UInt64Array
) -> Int64Array:
    """Return a positive, odd digest of each row. These are stored.

    `hash_columns` are the digests of the features, and `hash_names` of the labels and labellers.
    """
    digests = keys + kinds.astype(np.uint64)
    for hashes in hash_columns:
        digests = _mix_digests(digests, hashes)
    return (digests >> np.uint64(64 - _FILE_DIGEST_BITS)).astype(np.int64) | 1


def _mix_digests(digests: UInt64Array, values: UInt64Array) -> UInt64Array:
    mixed = (digests ^ (digests >> np.uint64(32)) ^ values) * np.uint64(0x9E3779B97F4A7C15)
    result: UInt64Array = (mixed ^ (mixed >> np.uint64(29))) * np.uint64(0xD6E8FEB86659FD93)
    return result


@inline
def get_row_version(state: RuleState, row: int) -> EncodedVersion:
    return state.rows.labels[row], state.rows.labellers[row], state.rows.timestamps[row]


@inline
def get_row_origin(state: RuleState, row: int) -> MessageOrigin:
    """Return the origin of `row`. A timestamp in the future counts as the time of reading."""
    timestamp = min(state.rows.timestamps[row], state.read_at)
    return state.rows.partitions[row], state.rows.offsets[row], timestamp


@inline
def find_previous_slot(state: RuleState, row: int) -> int:
    """Return the hash slot of the entity's previous training example. It may be free."""
    return find_hash_slot(state.table, compute_version_key(state.rows.keys[row], PREVIOUS_DIGEST))


@inline
def can_learn_class(state: RuleState, code: int) -> bool:
    """Return whether the class with `code` is allowed, and has examples or fits in the limit."""
    fits = state.example_counts[code] > 0 or state.counts[CLASS_CAPACITY] > 0
    return bool(state.is_allowed_class[code] and fits)


@inline
def count_example(state: RuleState, code: int, change: int) -> None:
    """Add `change` to the examples of the class with `code`. Only a class with some takes space."""
    state.counts[CLASS_CAPACITY] += state.example_counts[code] > 0
    state.example_counts[code] += change
    state.counts[CLASS_CAPACITY] -= state.example_counts[code] > 0


@inline
def resolve_class_index(state: RuleState, code: int) -> int:
    """Return the model's index for the class with `code`, assigning the next one at first use.

    Indexes are assigned on demand, so a label that only waits takes no memory in the model.
    """
    if code == NONE:
        return NONE
    if state.class_indexes[code] == NONE:
        state.class_indexes[code] = state.counts[CLASS_COUNT]
        state.counts[CLASS_COUNT] += 1
    return to_signed(state.class_indexes[code])


@inline
def add_step(
    state: RuleState, row: int, action: int, source: int, class_index: int, example_id: np.uint64
) -> int:
    """Append a step on the features of `source` on behalf of `row`, and return its index."""
    step_index = to_signed(state.counts[STEP_COUNT])
    state.counts[STEP_COUNT] = step_index + 1
    step = state.steps[step_index]
    step["action"] = action
    step["row"] = source
    step["class_index"] = class_index
    step["example_id"] = example_id
    step["negative_class"] = NONE
    step["source_step"] = NONE
    step["served_class"] = NONE
    state.step_rows[step_index] = row
    state.is_prediction_step[step_index] = False
    return step_index
