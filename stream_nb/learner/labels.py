"""The id rules for a label or a retraction: which version is current, and what it trains."""

from stream_nb.learner.batch import Outcome, RowFlag
from stream_nb.learner.label_history import (
    add_earlier_version,
    is_in_history,
    merge_history,
    prepend_to_history,
)
from stream_nb.learner.record_table import (
    EncodedVersion,
    find_hash_slot,
    get_current_version,
    get_entry_index,
    has_label_version,
    is_learned,
    mark_changed,
    set_entry_index,
)
from stream_nb.learner.rule_state import (
    MessageOrigin,
    RuleState,
    add_step,
    can_learn_class,
    compute_version_key,
    count_example,
    find_previous_slot,
    resolve_class_index,
)
from stream_nb.model.scores import UNTRAINED
from stream_nb.model.steps import NONE, Action
from stream_nb.native.arrays import StructRow
from stream_nb.native.jit import inline, subroutine
from stream_nb.records.schema import CONFIDENCE_SCALE, TEMPERATURE_LEVEL_UNIT, PredictionStatus

#: Workers' clocks differ by less than this. Only format 1 stored a timestamp that is further ahead.
_MAX_CLOCK_SKEW_MS = 60_000
# What `remove_version` found. The greater value takes precedence.
_NO_VERSION, _UNLEARNED_VERSION, _LEARNED_VERSION = range(3)


@inline
def record_stale_label(
    state: RuleState, row: int, hash_slot: int, version: EncodedVersion, origin: MessageOrigin
) -> bool:
    """Return whether a later version is current for the id. If so, add `version` to its history."""
    table = state.table
    if state.is_entity_scope and not has_label_version(table, get_entry_index(table, hash_slot)):
        hash_slot = find_previous_slot(state, row)
    entry_index = get_entry_index(table, hash_slot)
    if not has_label_version(table, entry_index):
        return False
    if not _is_earlier(state, version, origin, table.entries[entry_index]):
        return False
    if add_earlier_version(table, entry_index, version):
        mark_changed(table, hash_slot)
    return True


@inline
def _is_earlier(
    state: RuleState, version: EncodedVersion, origin: MessageOrigin, entry: StructRow
) -> bool:
    """Return whether `origin` precedes the message that set the current version of `entry`.

    Within a partition, only a replayed dead letter and sent history arrive out of order.
    """
    partition, offset, timestamp = origin
    if partition == entry["partition"]:
        # A recreated topic repeats its offsets, but not its timestamps.
        return bool(offset < entry["offset"] and timestamp <= entry["timestamp"])
    if entry["timestamp"] > state.read_at + _MAX_CLOCK_SKEW_MS:
        return False
    # Future timestamps that are read together are equal, and their original values break the tie.
    original_timestamp = max(entry["timestamp"], entry["labeled_at"])
    return bool(
        (timestamp, max(timestamp, version[2]), partition)
        < (entry["timestamp"], original_timestamp, entry["partition"])
    )


@inline
def apply_label(
    state: RuleState,
    row: int,
    hash_slot: int,
    version: EncodedVersion,
    origin: MessageOrigin,
    message_source: int,
) -> int:
    """Apply a label or a retraction that is not stale to the newest entry. Return the outcome."""
    table = state.table
    entry_index = get_entry_index(table, hash_slot)
    entry = table.entries[entry_index]
    is_first_version = entry["partition"] == NONE
    entry["partition"], entry["offset"], entry["timestamp"] = origin
    mark_changed(table, hash_slot)
    removed = _NO_VERSION
    if state.is_entity_scope and (entry["has_features"] or version[0] == NONE):
        removed = _remove_other_versions(state, row, entry_index)

    # A label waits despite having features only if its class was not admitted.
    awaits_admission = entry["has_features"] and entry["waiting_message"] != NONE
    if not is_first_version and version[0] == entry["label"] and not awaits_admission:
        if version[1] != entry["labeller"] and not is_in_history(table, entry_index, version):
            prepend_to_history(table, entry_index, version)
        if entry["waiting_message"] != NONE:
            entry["waiting_message"] = row
        if is_learned(entry):
            _score_served_prediction(state, row, entry)
        outcome = Outcome.DUPLICATE.value
    else:
        if not is_first_version:
            prepend_to_history(table, entry_index, get_current_version(entry))
        is_first_label = is_first_version and removed == _NO_VERSION
        outcome = set_current_label(
            state, row, entry_index, version, message_source, is_first_label
        )
    if removed == _LEARNED_VERSION:
        if version[0] == NONE:
            return Outcome.RETRACTED.value
        if outcome != Outcome.WAITING.value:
            state.rows.flags[row] |= RowFlag.REPLACED_FEATURES.value
            return Outcome.CORRECTED.value
    return outcome


@subroutine
def apply_label_cold(
    state: RuleState,
    row: int,
    hash_slot: int,
    version: EncodedVersion,
    origin: MessageOrigin,
    message_source: int,
) -> int:
    """Call `apply_label` without inlining it again, which would slow down compilation."""
    return apply_label(state, row, hash_slot, version, origin, message_source)


@inline
def _remove_other_versions(state: RuleState, row: int, entry_index: int) -> int:
    """Call `remove_version` on each other record of the id, and return the greatest result."""
    table = state.table
    removed = _NO_VERSION
    previous_slot = find_previous_slot(state, row)
    if get_entry_index(table, previous_slot) != NONE:
        removed = remove_version(state, row, previous_slot, entry_index)
    versions = state.versions
    if len(versions.keys):
        for index in range(versions.starts[row], versions.ends[row]):
            version_slot = find_hash_slot(table, versions.keys[index])
            if get_entry_index(table, version_slot) == NONE:
                break  # an earlier row has removed all of them
            removed = max(removed, remove_version(state, row, version_slot, entry_index))
    return removed


@subroutine
def remove_version(state: RuleState, row: int, version_slot: int, entry_index: int) -> int:
    """Unlearn and delete any entry in `version_slot`. The entry `entry_index` gets its history."""
    table = state.table
    version_index = get_entry_index(table, version_slot)
    if version_index == NONE:
        return _NO_VERSION
    set_entry_index(table, version_slot, NONE)
    if not has_label_version(table, version_index):
        return _NO_VERSION
    add_earlier_version(table, entry_index, get_current_version(table.entries[version_index]))
    merge_history(table, entry_index, version_index)
    if not is_learned(table.entries[version_index]):
        return _UNLEARNED_VERSION
    _unlearn_label(state, row, version_index)
    return _LEARNED_VERSION


@inline
def set_current_label(
    state: RuleState,
    row: int,
    entry_index: int,
    version: EncodedVersion,
    message_source: int,
    is_first_label: bool,
) -> int:
    """Make `version` current, unlearning the previous label first. Return the outcome.

    If the label has to wait, the message of `message_source` is retained, or that of `row` if
    `message_source` is NONE.
    """
    entry = state.table.entries[entry_index]
    had_label = entry["label"] != NONE
    was_learned = is_learned(entry)
    if was_learned:
        _unlearn_label(state, row, entry_index)
    entry["label"], entry["labeller"], entry["labeled_at"] = version
    entry["negative_class"] = NONE
    entry["waiting_message"] = NONE
    entry["training_step"] = NONE

    if entry["label"] == NONE:
        if had_label:
            return Outcome.RETRACTED.value
        return Outcome.DUPLICATE.value if entry["has_features"] else Outcome.WAITING.value
    if not (entry["has_features"] and can_learn_class(state, entry["label"])):
        entry["waiting_message"] = row if message_source == NONE else message_source
        return Outcome.WAITING.value
    _learn_label(state, row, entry_index, is_first_label)
    return Outcome.CORRECTED.value if was_learned else Outcome.LEARNED.value


@inline
def _unlearn_label(state: RuleState, row: int, entry_index: int) -> None:
    entry = state.table.entries[entry_index]
    step = state.steps[_add_training_step(state, row, entry_index, Action.UNLEARN.value)]
    step["negative_class"] = resolve_class_index(state, entry["negative_class"])
    step["source_step"] = entry["training_step"]
    count_example(state, entry["label"], -1)


@inline
def _learn_label(state: RuleState, row: int, entry_index: int, is_first_label: bool) -> None:
    """Learn the entry's label.

    It is scored against the served prediction or, if it is the id's first label and none was
    served, against the scores of its own training step.
    """
    entry = state.table.entries[entry_index]
    is_new_example = (
        is_first_label and entry["prediction_status"] == PredictionStatus.NOT_SERVED.value
    )
    is_immediate = is_new_example or entry["prediction_row"] == row
    action = Action.LEARN.value if is_immediate else Action.LEARN_LATE.value
    step_index = _add_training_step(state, row, entry_index, action)
    entry["training_step"] = step_index
    count_example(state, entry["label"], 1)
    if is_new_example:
        state.is_prediction_step[step_index] = True
        state.rows.true_classes[row] = state.steps[step_index]["class_index"]
        entry["prediction_row"] = row
    else:
        status = entry["prediction_status"]
        # A replay calibrates too, so that it arrives at the same temperature.
        is_replayed = is_first_label and status == PredictionStatus.REPLAYED.value
        if not is_immediate and (is_replayed or status == PredictionStatus.UNSCORED.value):
            _attach_served_prediction(state, state.steps[step_index], entry)
        _score_served_prediction(state, row, entry)


@inline
def _attach_served_prediction(state: RuleState, step: StructRow, entry: StructRow) -> None:
    """Have the training `step` calibrate the model on the prediction that `entry` was served."""
    if entry["prediction_row"] != NONE:
        step["source_step"] = entry["prediction_step"]
    elif entry["abstention"] != UNTRAINED:
        step["served_class"] = resolve_class_index(state, entry["predicted_class"])
        step["served_confidence"] = _get_served_confidence(entry)
        step["served_level"] = entry["confidence"] // TEMPERATURE_LEVEL_UNIT


@inline
def _get_served_confidence(entry: StructRow) -> float:
    """Return the confidence as it was published. For `untrained`, format 1 stored 1 and not 0."""
    is_trained = entry["abstention"] != UNTRAINED
    return float(is_trained * (entry["confidence"] % TEMPERATURE_LEVEL_UNIT) / CONFIDENCE_SCALE)


@inline
def _score_served_prediction(state: RuleState, row: int, entry: StructRow) -> None:
    """Score the entry's label against its served prediction, unless that has been scored."""
    columns = state.rows
    if entry["prediction_status"] == PredictionStatus.UNSCORED.value:
        entry["prediction_status"] = PredictionStatus.SCORED.value
        columns.true_classes[row] = resolve_class_index(state, entry["label"])
        columns.flags[row] |= RowFlag.SCORED_SERVED.value
        if entry["prediction_row"] == NONE:
            columns.predicted_classes[row] = resolve_class_index(state, entry["predicted_class"])
            columns.confidences[row] = _get_served_confidence(entry)
        else:
            columns.prediction_rows[row] = entry["prediction_row"]


@inline
def _add_training_step(state: RuleState, row: int, entry_index: int, action: int) -> int:
    """Append a step that learns or unlearns the entry's label, and return its index."""
    entry = state.table.entries[entry_index]
    source = entry["source"]
    example_id = compute_version_key(state.rows.keys[row], state.digests[source])
    class_index = resolve_class_index(state, entry["label"])
    return add_step(state, row, action, source, class_index, example_id)
