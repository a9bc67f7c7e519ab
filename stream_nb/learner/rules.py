"""The id rules: the effect of each row, given the records of its id.

The rules process rows in order, update the entries, and append the steps that the model must run.
This module decides which features are an id's newest, and labels.py what is learned from them.
"""

import numpy as np

from stream_nb.learner.batch import LEARNED_AS_HISTORY, Outcome, RowKind
from stream_nb.learner.file_rows import copy_file_rows, is_repeated_row, record_file_row
from stream_nb.learner.label_history import merge_history
from stream_nb.learner.labels import (
    apply_label,
    apply_label_cold,
    record_stale_label,
    remove_version,
)
from stream_nb.learner.record_table import (
    claim_hash_slot,
    create_entry,
    find_hash_slot,
    get_current_version,
    get_entry_index,
    has_label_version,
    is_learned,
    is_tombstone,
    mark_changed,
    set_entry_index,
)
from stream_nb.learner.rule_state import (
    REJECTED_COUNT,
    STEP_COUNT,
    RuleState,
    add_step,
    can_learn_class,
    compute_version_key,
    find_previous_slot,
    get_row_origin,
    get_row_version,
)
from stream_nb.model.steps import NONE, Action
from stream_nb.native.arrays import Int64Array
from stream_nb.native.jit import inline, kernel, subroutine
from stream_nb.records.index import PREVIOUS_DIGEST
from stream_nb.records.schema import PredictionStatus


@kernel
def apply_rules(state: RuleState, rows: Int64Array) -> None:
    """Apply `rows` in order, and set their outcomes. Skipped and invalid rows are ignored."""
    # The loop is in a subroutine, which counts no references.
    _apply_rows(state, rows)


@subroutine
def _apply_rows(state: RuleState, rows: Int64Array) -> None:
    for row in rows:
        if state.rows.kinds[row] <= RowKind.RETRACTION.value:
            state.rows.outcomes[row] = _apply_row(state, row)


@inline
def _apply_row(state: RuleState, row: int) -> int:
    """Apply one event, example, label or retraction, and return its outcome."""
    columns = state.rows
    label = columns.labels[row]
    # When rows are reapplied the dead letters are already published, so such a label waits instead.
    if label != NONE and not state.is_reapply and not can_learn_class(state, label):
        columns.kinds[row] = RowKind.INVALID.value
        state.counts[REJECTED_COUNT] += 1
        return Outcome.DEAD_LETTERED.value
    send_id = columns.send_ids[row] if len(columns.send_ids) else 0
    if send_id == LEARNED_AS_HISTORY:
        if columns.kinds[row] != RowKind.EVENT.value:
            return Outcome.DUPLICATE.value
        _add_prediction_step(state, row)
        return Outcome.PREDICTED.value
    hash_slot = claim_hash_slot(state.table, columns.keys[row])
    if send_id and _skip_repeated_row(state, row, hash_slot):
        outcome = Outcome.DUPLICATE.value
    else:
        outcome = _apply_message(state, row, hash_slot)
    if send_id:
        _update_file_rows(state, row, hash_slot)
    return outcome


@inline
def _apply_message(state: RuleState, row: int, hash_slot: int) -> int:
    table = state.table
    kind = state.rows.kinds[row]
    version = get_row_version(state, row)
    origin = get_row_origin(state, row)
    if kind == RowKind.EXAMPLE.value and state.is_entity_scope:
        if _has_served_event(state, row, hash_slot):
            # Its own features may have been written after the answer was known.
            kind = RowKind.LABEL.value
        elif _has_features(state, hash_slot) and record_stale_label(
            state, row, hash_slot, version, origin
        ):
            return Outcome.DUPLICATE.value
    if kind <= RowKind.EXAMPLE.value:
        pending_index = _register_features(state, row, hash_slot)
        _restore_tombstone(state, row, hash_slot, True)
        if kind == RowKind.EVENT.value:
            _add_prediction(state, row, hash_slot)
        if has_label_version(table, pending_index):
            _apply_pending_label(state, row, hash_slot, pending_index)
        if kind == RowKind.EVENT.value:
            return Outcome.PREDICTED.value
    if record_stale_label(state, row, hash_slot, version, origin):
        return Outcome.DUPLICATE.value
    if get_entry_index(table, hash_slot) == NONE:
        _create_newest_entry(state, row, hash_slot, False)
    _restore_tombstone(state, row, hash_slot, False)
    return apply_label(state, row, hash_slot, version, origin, row)


@inline
def _has_features(state: RuleState, hash_slot: int) -> bool:
    entry_index = get_entry_index(state.table, hash_slot)
    return bool(entry_index != NONE and state.table.entries[entry_index]["has_features"])


@inline
def _has_served_event(state: RuleState, row: int, hash_slot: int) -> bool:
    table = state.table
    if _has_features(state, hash_slot):
        status = table.entries[get_entry_index(table, hash_slot)]["prediction_status"]
        return bool(status != PredictionStatus.NOT_SERVED.value)
    # Only an event leaves a previous version behind. That event has been evicted.
    return has_label_version(table, get_entry_index(table, find_previous_slot(state, row)))


@inline
def _get_digest(state: RuleState, entry_index: int) -> np.uint64:
    """Return the digest of the entry's features, or of those that its tombstone had."""
    entry = state.table.entries[entry_index]
    if entry["has_features"]:
        return np.uint64(state.digests[entry["source"]])
    return np.uint64(entry["erased_digest"])


@inline
def _awaits_features(state: RuleState, entry_index: int) -> bool:
    entry = state.table.entries[entry_index]
    return bool(not entry["has_features"] and (state.is_entity_scope or not entry["erased_digest"]))


@inline
def _register_features(state: RuleState, row: int, hash_slot: int) -> int:
    """Make the features of `row` the newest of its id.

    Return the index of the entry that was waiting for features, or NONE.
    """
    table = state.table
    digest = state.digests[row]
    newest_index = get_entry_index(table, hash_slot)
    pending_index = NONE
    if newest_index != NONE:
        if _awaits_features(state, newest_index):
            pending_index = newest_index
        elif _get_digest(state, newest_index) == digest:
            return NONE
        elif has_label_version(table, newest_index) or is_tombstone(table.entries[newest_index]):
            _move_to_version_key(state, row, newest_index)
    if not state.is_entity_scope:
        version_slot = find_hash_slot(table, compute_version_key(state.rows.keys[row], digest))
        version_index = get_entry_index(table, version_slot)
        if version_index != NONE and _get_digest(state, version_index) == digest:
            set_entry_index(table, version_slot, NONE)
            set_entry_index(table, hash_slot, version_index)
            return pending_index
    _create_newest_entry(state, row, hash_slot, True)
    return pending_index


@subroutine
def _move_to_version_key(state: RuleState, row: int, entry_index: int) -> None:
    digest = PREVIOUS_DIGEST if state.is_entity_scope else _get_digest(state, entry_index)
    version_slot = claim_hash_slot(state.table, compute_version_key(state.rows.keys[row], digest))
    if state.is_entity_scope:
        # The slot is in use only after `--id-scope` has been changed and changed back.
        remove_version(state, row, version_slot, entry_index)
    set_entry_index(state.table, version_slot, entry_index)


@inline
def _create_newest_entry(state: RuleState, row: int, hash_slot: int, has_features: bool) -> None:
    """Put a blank entry in `hash_slot`. It inherits what a file said about the same entity."""
    table = state.table
    replaced_index = get_entry_index(table, hash_slot)
    if state.is_entity_scope and replaced_index == NONE:
        replaced_index = get_entry_index(table, find_previous_slot(state, row))
    entry_index = create_entry(table, row, has_features)
    set_entry_index(table, hash_slot, entry_index)
    if replaced_index != NONE and (
        state.is_entity_scope or _awaits_features(state, replaced_index)
    ):
        copy_file_rows(table, replaced_index, entry_index)


@inline
def _restore_tombstone(state: RuleState, row: int, hash_slot: int, has_features: bool) -> None:
    """If `hash_slot` holds a tombstone, give it the id, and perhaps the features, of `row`."""
    entry = state.table.entries[get_entry_index(state.table, hash_slot)]
    if is_tombstone(entry):
        entry["source"] = row
        entry["has_features"] = has_features
        entry["erased_digest"] = 0
        mark_changed(state.table, hash_slot)


@inline
def _add_prediction_step(state: RuleState, row: int) -> None:
    if not state.is_reapply:
        step_index = add_step(state, row, Action.PREDICT.value, row, NONE, np.uint64(0))
        state.is_prediction_step[step_index] = True


@inline
def _add_prediction(state: RuleState, row: int, hash_slot: int) -> None:
    """Predict the event of `row`, and record the prediction unless its label has been scored."""
    _add_prediction_step(state, row)
    entry = state.table.entries[get_entry_index(state.table, hash_slot)]
    is_first_served = entry["prediction_status"] == PredictionStatus.NOT_SERVED.value
    if not is_learned(entry) or (is_first_served and state.is_entity_scope):
        is_replay = state.rows.is_replay[row]
        entry["prediction_status"] = PredictionStatus.UNSCORED.value
        if state.rows.is_recomputed[row]:
            entry["prediction_status"] = PredictionStatus.REPLAYED.value
        entry["prediction_row"] = row
        entry["prediction_step"] = NONE if state.is_reapply else state.counts[STEP_COUNT] - 1
        if state.confirm_after_ms and entry["partition"] == NONE:
            # A replayed event was served at some time after its own timestamp.
            entry["timestamp"] = get_row_origin(state, row)[2] if is_replay else state.read_at
        mark_changed(state.table, hash_slot)


@subroutine
def _apply_pending_label(state: RuleState, row: int, hash_slot: int, pending_index: int) -> None:
    """Apply the label version that arrived before its event, from the entry at `pending_index`."""
    table = state.table
    pending_entry = table.entries[pending_index]
    version = get_current_version(pending_entry)
    origin = (pending_entry["partition"], pending_entry["offset"], pending_entry["timestamp"])
    if not record_stale_label(state, row, hash_slot, version, origin):
        apply_label_cold(state, row, hash_slot, version, origin, pending_entry["waiting_message"])
    merge_history(table, get_entry_index(table, hash_slot), pending_index)


@inline
def _find_file_slot(state: RuleState, row: int, hash_slot: int) -> int:
    """Return the hash slot of the entry that has what a file said about `row`. It may be free."""
    newest_index = get_entry_index(state.table, hash_slot)
    if state.is_entity_scope:
        return find_previous_slot(state, row) if newest_index == NONE else hash_slot
    digest = state.digests[row]
    if state.rows.kinds[row] > RowKind.EXAMPLE.value or (
        newest_index != NONE
        and (_awaits_features(state, newest_index) or _get_digest(state, newest_index) == digest)
    ):
        return hash_slot
    return find_hash_slot(state.table, compute_version_key(state.rows.keys[row], digest))


@subroutine
def _skip_repeated_row(state: RuleState, row: int, hash_slot: int) -> bool:
    """Return whether a file has already said what the file row `row` says."""
    file_slot = _find_file_slot(state, row, hash_slot)
    is_repeat = is_repeated_row(state, row, get_entry_index(state.table, file_slot))
    if state.rows.kinds[row] == RowKind.EVENT.value:
        if is_repeat and file_slot != hash_slot and not state.is_entity_scope:
            _register_features(state, row, hash_slot)  # the file's next label refers to this event
        if state.is_reapply:  # whether it has a prediction was decided when it was first applied
            return bool(state.rows.outcomes[row] == Outcome.DUPLICATE.value)
    return is_repeat


@subroutine
def _update_file_rows(state: RuleState, row: int, hash_slot: int) -> None:
    file_slot = _find_file_slot(state, row, hash_slot)
    entry_index = get_entry_index(state.table, file_slot)
    if entry_index != NONE:
        record_file_row(state, row, entry_index)
        mark_changed(state.table, file_slot)
