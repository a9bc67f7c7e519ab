"""The effect of `undo` and `forget` on the records of their ids."""

import numpy as np
from msgspec.structs import replace

from stream_nb.learner.batch import Outcome, TokenizedBatch
from stream_nb.learner.file_rows import copy_file_rows
from stream_nb.learner.labels import set_current_label
from stream_nb.learner.record_table import (
    claim_hash_slot,
    create_entry,
    get_entry_index,
    mark_changed,
    set_entry_index,
)
from stream_nb.learner.rule_state import FetchedRecords, RuleState, RuleStateBuilder
from stream_nb.model.steps import NONE
from stream_nb.native.arrays import Int64Array, StructArray
from stream_nb.native.jit import inline, kernel, to_signed
from stream_nb.records.schema import NO_LABEL_VERSION, LabelVersion, Record, RepairTarget

_OPERATION = np.dtype([("row", "i8"), ("key", "u8"), ("kind", "i8"), ("version", "i8", 3)])
#: Only the label history changes.
_UPDATE_HISTORY = 0
#: The operation's version becomes current.
_SET_CURRENT = 1
#: As `_SET_CURRENT`, and then the record is deleted, or reduced to a tombstone.
_DELETE_RECORD = 2


def plan_repairs(
    batch: TokenizedBatch, rows: Int64Array, fetched: FetchedRecords, builder: RuleStateBuilder
) -> StructArray:
    """Return the operations that `apply_repairs` must run for `rows`.

    Reverted versions that are not current are removed from `builder.table` immediately.
    """
    dictionaries = builder.dictionaries
    targets = _TargetIndex(batch, rows)
    operations = []
    for entry_index, key in enumerate(fetched.keys.tolist()):
        record = fetched.records[entry_index]
        if (forget_row := targets.forget_rows.get(record.id)) is not None:
            no_version = dictionaries.encode_version(NO_LABEL_VERSION)
            operations.append((forget_row, key, _DELETE_RECORD, no_version))
            continue
        for row in targets.find_undo_rows(record):
            if remaining_versions := _find_remaining_versions(record, batch.repairs[row][1]):
                version = remaining_versions[0]
                history = tuple(remaining_versions[1:])
                kind = _UPDATE_HISTORY if version == record.current_version else _SET_CURRENT
                operations.append((row, key, kind, dictionaries.encode_version(version)))
                builder.table.set_history(entry_index, history, dictionaries)
                record = replace(
                    record,
                    label=version.label,
                    labeller=version.labeller,
                    labeled_at=version.timestamp,
                    label_history=history,
                )
    operations.sort(key=lambda operation: operation[0])
    return np.array(operations, _OPERATION)


class _TargetIndex:
    """Finds the rows that concern a record in constant time, however many records its id has."""

    def __init__(self, batch: TokenizedBatch, rows: Int64Array) -> None:
        self.forget_rows: dict[str, int] = {}
        #: By id, label, labeller and timestamp: the target with the greatest record timestamp.
        self._undo_rows: dict[tuple[str, str | None, str | None, int], int] = {}
        #: The same, by the record's timestamp instead of the version's.
        self._copy_rows: dict[tuple[str, str | None, str | None, int], int] = {}
        for row in sorted(rows.tolist(), key=lambda row: batch.repairs[row][1].timestamp):
            repair, target = batch.repairs[row]
            if repair.is_forget:
                self.forget_rows.setdefault(target.id, row)
            for version in target.reverted_versions:
                label_key = (target.id, version.label, version.labeller)
                self._undo_rows[*label_key, version.timestamp] = row
                if target.was_current:
                    self._copy_rows[*label_key, target.timestamp] = row

    def find_undo_rows(self, record: Record) -> list[int]:
        rows = {
            self._undo_rows.get((record.id, version.label, version.labeller, version.timestamp))
            for version in (record.current_version, *record.label_history)
        }
        rows.add(self._copy_rows.get((record.id, record.label, record.labeller, record.timestamp)))
        return sorted(row for row in rows if row is not None)


@kernel
def apply_repairs(state: RuleState, rows: Int64Array, operations: StructArray) -> None:
    """Run `operations`, and set the outcomes of `rows`. A row without effect is a duplicate."""
    table = state.table
    outcomes = state.rows.outcomes
    for row in rows:
        outcomes[row] = Outcome.DUPLICATE.value
    for operation in operations:
        row = operation["row"]
        hash_slot = claim_hash_slot(table, operation["key"])
        mark_changed(table, hash_slot)
        if operation["kind"] != _UPDATE_HISTORY:
            entry_index = get_entry_index(table, hash_slot)
            version = (operation["version"][0], operation["version"][1], operation["version"][2])
            message_source = table.entries[entry_index]["waiting_message"]
            outcomes[row] = set_current_label(
                state, row, entry_index, version, message_source, False
            )
        if operation["kind"] == _DELETE_RECORD:
            set_entry_index(table, hash_slot, _create_tombstone(state, hash_slot))
            outcomes[row] = Outcome.RETRACTED.value


@inline
def _create_tombstone(state: RuleState, hash_slot: int) -> int:
    """Return a new entry with only what a file said about the entry in `hash_slot`, or NONE."""
    table = state.table
    entry_index = get_entry_index(table, hash_slot)
    entry = table.entries[entry_index]
    if not entry["file_digest"]:
        return NONE
    tombstone_index = create_entry(table, entry["source"], False)
    copy_file_rows(table, entry_index, tombstone_index)
    if entry["has_features"] and not state.is_entity_scope:
        table.entries[tombstone_index]["erased_digest"] = to_signed(state.digests[entry["source"]])
    return tombstone_index


def _find_remaining_versions(record: Record, target: RepairTarget) -> list[LabelVersion] | None:
    """Return the versions left by an undo, the current one first, or None if it reverts none."""
    reverted = target.reverted_versions
    remaining = [version for version in record.label_history if version not in reverted]
    # In a replay, the labeller may already have sent the label again, after the undo. A replay also
    # reads a future label later, which advances its record's timestamp, but not past `labeled_at`.
    is_resent = record.timestamp > max(target.timestamp, record.labeled_at) and all(
        version.timestamp != record.timestamp for version in remaining
    )
    # A label that arrived twice has the timestamp of the copy that was read first, and a replay
    # can change which copy that is.
    is_reverted_copy = (
        target.was_current
        and record.timestamp == target.timestamp
        and any(
            version.label == record.label and version.labeller == record.labeller
            for version in reverted
        )
    )
    if is_resent or not (is_reverted_copy or record.current_version in reverted):
        if len(remaining) == len(record.label_history):
            return None
        remaining.insert(0, record.current_version)
    # The label may have been current only because a reverted version set or repeated it.
    if any(version.label == record.label for version in reverted) and not is_resent:
        remaining.sort(key=lambda version: -version.timestamp)
    return remaining or [NO_LABEL_VERSION]
