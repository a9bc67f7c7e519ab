"""The id rule for `--confirm-after`: a published prediction without a label becomes its own label.

Each row is a label made from one message of the output topic, whose timestamp is the time at which
the prediction fell due. Applying a row again changes nothing.
"""

from stream_nb.learner.batch import Outcome
from stream_nb.learner.label_history import add_earlier_version
from stream_nb.learner.labels import apply_label_cold
from stream_nb.learner.record_table import (
    find_hash_slot,
    get_entry_index,
    get_history_version,
    has_label_version,
    mark_changed,
)
from stream_nb.learner.rule_state import (
    RuleState,
    can_learn_class,
    find_previous_slot,
    get_row_version,
)
from stream_nb.model.steps import NONE
from stream_nb.native.arrays import Int64Array
from stream_nb.native.jit import inline, kernel, subroutine
from stream_nb.records.schema import PredictionStatus

#: An event that was served within this fraction of the delay is newer than the due prediction.
#: The remainder allows for a difference between the worker's clock and the output's timestamps.
_MIN_AGE_FRACTION = 0.9
#: The ordering timestamp of a confirmation, so that any label corrects it.
_CONFIRMATION_TIMESTAMP = 0


@kernel
def apply_confirmations(state: RuleState, rows: Int64Array) -> None:
    """Apply `rows` in order, and set their outcomes. A row that confirms nothing is skipped."""
    for row in rows:
        state.rows.outcomes[row] = _apply_confirmation(state, row)


@subroutine
def _apply_confirmation(state: RuleState, row: int) -> int:
    table = state.table
    hash_slot = find_hash_slot(table, state.rows.keys[row])
    entry_index = get_entry_index(table, hash_slot)
    if entry_index == NONE or not table.entries[entry_index]["has_features"]:
        return Outcome.SKIPPED.value
    version = get_row_version(state, row)
    if has_label_version(table, entry_index):
        # A replay reads a late label before the confirmation that it corrected. `undo` needs both.
        if _was_labeled_late(state, row, entry_index):
            add_earlier_version(table, entry_index, version)
            mark_changed(table, hash_slot)
        return Outcome.SKIPPED.value
    if (
        not _is_newest_prediction(state, row, entry_index)
        or _has_previous_label(state, row)
        or not can_learn_class(state, version[0])
    ):
        return Outcome.SKIPPED.value
    origin = (state.rows.partitions[row], state.rows.offsets[row], _CONFIRMATION_TIMESTAMP)
    return apply_label_cold(state, row, hash_slot, version, origin, row)


@inline
def _is_newest_prediction(state: RuleState, row: int, entry_index: int) -> bool:
    """Return whether `row` is the prediction of the entry's event, and not of an earlier one."""
    entry = state.table.entries[entry_index]
    age = state.rows.timestamps[row] - entry["timestamp"]
    # A replay has recomputed the entry's prediction, so only the output has the published one.
    is_replayed = entry["prediction_status"] == PredictionStatus.REPLAYED.value
    is_equal = entry["predicted_class"] == state.rows.labels[row] and not entry["abstention"]
    return bool(age >= _MIN_AGE_FRACTION * state.confirm_after_ms and (is_replayed or is_equal))


@inline
def _has_previous_label(state: RuleState, row: int) -> bool:
    """Return whether the entity has a real label or retraction, which silence must not replace."""
    entry_index = get_entry_index(state.table, find_previous_slot(state, row))
    if not (state.is_entity_scope and has_label_version(state.table, entry_index)):
        return False
    return bool(state.table.entries[entry_index]["timestamp"] != _CONFIRMATION_TIMESTAMP)


@inline
def _was_labeled_late(state: RuleState, row: int, entry_index: int) -> bool:
    """Return whether every label version of the entry is later than the due time of `row`."""
    entry = state.table.entries[entry_index]
    first_timestamp = min(entry["labeled_at"], entry["timestamp"])
    for rank in range(entry["label_history"]):
        timestamp = get_history_version(state.table, entry_index, rank)[2]
        first_timestamp = min(first_timestamp, timestamp)
    return bool(first_timestamp > state.rows.timestamps[row])
