"""Records as rows of integers, called entries, for the kernels that apply the id rules."""

from collections.abc import Iterable
from typing import NamedTuple, Self

import numpy as np
from msgspec.structs import astuple

from stream_nb.model.steps import NONE
from stream_nb.native.arrays import BoolArray, Int64Array, StructArray, StructRow, UInt64Array
from stream_nb.native.hashing import get_hash_slot
from stream_nb.native.jit import inline, kernel, to_signed
from stream_nb.records.schema import LabelVersion, PredictionStatus, Record

#: The fields of a record after its id and features. In an entry, a name is its code in
#: `NameDictionaries`, `label_history` and `earlier_file_digests` are lengths, and
#: `waiting_message` is the source that has the message.
STORED_FIELDS = Record.__struct_fields__[2:]
_TRANSIENT_FIELDS = (
    # Where the id and the features are: a batch row or, after the last row, a fetched record.
    "source",
    "has_features",
    # The step that learns the entry and the row that predicts it, if those have yet to run.
    "training_step",
    "prediction_row",
    # The step of `prediction_row`, or NONE if the row is being applied again.
    "prediction_step",
)
_ENTRY = np.dtype([(field, "i8") for field in STORED_FIELDS + _TRANSIENT_FIELDS])

#: For each field that holds a name, the member of `NameDictionaries` that encodes it.
DICTIONARY_BY_FIELD = {
    "predicted_class": "classes",
    "label": "classes",
    "negative_class": "classes",
    "labeller": "labellers",
    "partition": "partitions",
}
#: The fields that are NONE, and not 0, until they are set.
NULLABLE_FIELDS = (*DICTIONARY_BY_FIELD, "waiting_message", "training_step", "prediction_row")

MAX_HISTORY_LENGTH = 4
MAX_EARLIER_FILE_ROWS = 15

_BLANK_ENTRY = np.zeros(1, _ENTRY)
_BLANK_ENTRY[list(NULLABLE_FIELDS)] = NONE
_BLANK_ENTRY["prediction_status"] = PredictionStatus.NOT_SERVED

#: `entry_number` is the index of the entry plus one, so that a zeroed hash slot has no entry.
_HASH_SLOT = np.dtype(
    [("key", "u8"), ("entry_number", "i4"), ("is_used", "?"), ("is_changed", "?")], align=True
)
# Indexes into `RecordTable.counts`.
ENTRY_COUNT, CHANGED_COUNT = range(2)

#: A label version: the codes of its label and labeller, and its timestamp.
type EncodedVersion = tuple[int, int, int]


class NameDictionary(dict[str | None, int]):
    """A dictionary encoding that assigns the next code to a name at its first lookup.

    >>> NameDictionary().encode_names(["b", None, "a", "b"]).tolist()
    [0, -1, 1, 0]
    """

    def __init__(self, names: Iterable[str] = ()) -> None:
        self.names = list(names)
        super().__init__({None: NONE} | {name: code for code, name in enumerate(self.names)})

    def __missing__(self, name: str) -> int:
        self[name] = len(self.names)
        self.names.append(name)
        return self[name]

    def get_name(self, code: int) -> str | None:
        return None if code == NONE else self.names[code]

    def encode_names(self, names: Iterable[str | None]) -> Int64Array:
        return np.fromiter(map(self.__getitem__, names), np.int64)


class NameDictionaries(NamedTuple):
    """The codes of the names in one `RecordTable`."""

    classes: NameDictionary
    labellers: NameDictionary
    #: Sorted, so that the codes compare as the names do.
    partitions: NameDictionary

    def encode_version(self, version: LabelVersion) -> EncodedVersion:
        return self.classes[version.label], self.labellers[version.labeller], version.timestamp

    def decode_version(self, version: EncodedVersion) -> LabelVersion:
        label, labeller, timestamp = version
        return LabelVersion(
            self.classes.get_name(label), self.labellers.get_name(labeller), timestamp
        )


class RecordTable(NamedTuple):
    """Entries by key, with a list of the keys whose stored record must be replaced."""

    #: The fetched records come first. The last entry stays blank, as the template of a new one.
    entries: StructArray
    #: [entry, rank, item of an EncodedVersion], with one spare rank for insertions.
    histories: Int64Array
    #: [entry, index]: the values of `earlier_file_digests`.
    file_digests: Int64Array
    #: An open-addressing hash table from a key to its entry.
    hash_slots: StructArray
    #: The hash slots whose entry was changed or deleted, in the order of the first change.
    changed_slots: Int64Array
    counts: Int64Array

    @classmethod
    def from_records(
        cls,
        records: list[Record],
        keys: UInt64Array,
        dictionaries: NameDictionaries,
        first_source: int,
        row_count: int,
    ) -> Self:
        """Return a table of `records` under `keys`, with sources from `first_source` on.

        It has the capacity for `row_count` rows, each of which may add one entry and two keys, and
        for a tombstone in place of each record.
        """
        entry_capacity = 2 * len(records) + row_count + 1
        max_key_count = len(records) + 2 * row_count
        table = cls(
            entries=np.empty(entry_capacity, _ENTRY),
            histories=np.empty((entry_capacity, MAX_HISTORY_LENGTH + 1, 3), np.int64),
            file_digests=np.empty((entry_capacity, MAX_EARLIER_FILE_ROWS), np.int64),
            hash_slots=np.zeros(max_key_count + max_key_count // 4 + 1, _HASH_SLOT),
            changed_slots=np.empty(max_key_count, np.int64),
            counts=np.zeros(2, np.int64),
        )
        table.entries[-1:] = _BLANK_ENTRY
        if records:
            _insert_keys(table, keys, first_source)
            table._fill_entries(records, dictionaries)
        return table

    def _fill_entries(self, records: list[Record], dictionaries: NameDictionaries) -> None:
        entries = self.entries[: len(records)]
        _ids, _features, *columns = zip(*map(astuple, records), strict=True)
        entries["has_features"] = [record.has_features for record in records]
        for field, column in zip(STORED_FIELDS, columns, strict=True):
            if column[0] in (None, 0, ()) and column.count(column[0]) == len(column):
                entries[field] = NONE if field in NULLABLE_FIELDS else 0
            elif field in DICTIONARY_BY_FIELD:
                dictionary = getattr(dictionaries, DICTIONARY_BY_FIELD[field])
                entries[field] = dictionary.encode_names(column)
            elif field == "waiting_message":
                is_null = [message is None for message in column]
                entries[field] = np.where(is_null, NONE, entries["source"])
            elif field == "label_history":
                for entry_index, history in enumerate(column):
                    self.set_history(entry_index, history, dictionaries)
            elif field == "earlier_file_digests":
                entries[field] = list(map(len, column))
                for entry_index in np.flatnonzero(entries[field]).tolist():
                    self.file_digests[entry_index, : len(column[entry_index])] = column[entry_index]
            else:
                entries[field] = column

    def set_history(
        self, entry_index: int, history: tuple[LabelVersion, ...], dictionaries: NameDictionaries
    ) -> None:
        """Replace the entry's label history with the first MAX_HISTORY_LENGTH of `history`."""
        if history := history[:MAX_HISTORY_LENGTH]:
            versions = list(map(dictionaries.encode_version, history))
            self.histories[entry_index, : len(history)] = versions
        self.entries["label_history"][entry_index] = len(history)


@inline
def find_hash_slot(table: RecordTable, key: np.uint64) -> int:
    """Return the hash slot of `key`, or a free one.

    A free hash slot has no entry, and must not get one except through `claim_hash_slot`.
    """
    hash_slots = table.hash_slots
    index = get_hash_slot(key, len(hash_slots))
    while hash_slots[index]["is_used"] and hash_slots[index]["key"] != key:
        index = index + 1 if index + 1 < len(hash_slots) else 0
    return index


@inline
def claim_hash_slot(table: RecordTable, key: np.uint64) -> int:
    """Return the hash slot of `key`, inserting the key if it is absent."""
    hash_slot = find_hash_slot(table, key)
    table.hash_slots[hash_slot]["key"] = key
    table.hash_slots[hash_slot]["is_used"] = True
    return hash_slot


@inline
def get_entry_index(table: RecordTable, hash_slot: int) -> int:
    """Return the index of the entry in `hash_slot`, or NONE."""
    return to_signed(table.hash_slots[hash_slot]["entry_number"]) - 1


@inline
def mark_changed(table: RecordTable, hash_slot: int) -> None:
    """Schedule the stored record of `hash_slot` to be erased, and its entry to be written."""
    if not table.hash_slots[hash_slot]["is_changed"]:
        table.hash_slots[hash_slot]["is_changed"] = True
        table.changed_slots[table.counts[CHANGED_COUNT]] = hash_slot
        table.counts[CHANGED_COUNT] += 1


@inline
def set_entry_index(table: RecordTable, hash_slot: int, entry_index: int) -> None:
    """Point `hash_slot` at `entry_index`. NONE deletes its record."""
    table.hash_slots[hash_slot]["entry_number"] = entry_index + 1
    mark_changed(table, hash_slot)


@inline
def create_entry(table: RecordTable, source: int, has_features: bool) -> int:
    """Append a blank entry for `source`, and return its index."""
    entry_index = to_signed(table.counts[ENTRY_COUNT])
    table.counts[ENTRY_COUNT] = entry_index + 1
    table.entries[entry_index] = table.entries[len(table.entries) - 1]
    table.entries[entry_index]["source"] = source
    table.entries[entry_index]["has_features"] = has_features
    return entry_index


@inline
def get_current_version(entry: StructRow) -> EncodedVersion:
    return entry["label"], entry["labeller"], entry["labeled_at"]


@inline
def is_learned(entry: StructRow) -> bool:
    return bool(entry["label"] != NONE and entry["waiting_message"] == NONE)


@inline
def has_label_version(table: RecordTable, entry_index: int) -> bool:
    """Return whether there is an entry at `entry_index`, and it has had a label or a retraction."""
    return bool(entry_index != NONE and table.entries[entry_index]["partition"] != NONE)


@inline
def is_tombstone(entry: StructRow) -> bool:
    return bool(not entry["has_features"] and entry["partition"] == NONE)


@inline
def get_history_version(table: RecordTable, entry_index: int, rank: int) -> EncodedVersion:
    return (
        table.histories[entry_index, rank, 0],
        table.histories[entry_index, rank, 1],
        table.histories[entry_index, rank, 2],
    )


@inline
def set_history_version(
    table: RecordTable, entry_index: int, rank: int, version: EncodedVersion
) -> None:
    table.histories[entry_index, rank, 0] = version[0]
    table.histories[entry_index, rank, 1] = version[1]
    table.histories[entry_index, rank, 2] = version[2]


@kernel
def _insert_keys(table: RecordTable, keys: UInt64Array, first_source: int) -> None:
    """Create one entry for each of `keys`, without marking it as changed."""
    for index, key in enumerate(keys):
        entry_index = create_entry(table, first_source + index, True)
        table.hash_slots[claim_hash_slot(table, key)]["entry_number"] = entry_index + 1


@kernel
def get_changed_mask(table: RecordTable, keys: UInt64Array) -> BoolArray:
    """Return, for each of `keys`, whether its record was changed or deleted."""
    return np.array(
        [table.hash_slots[find_hash_slot(table, key)]["is_changed"] for key in keys], np.bool_
    )
