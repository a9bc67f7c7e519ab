"""Unlearning in a model that has evicted tokens.

An eviction loses what an example added, so exact subtraction would leave negative values behind.
Instead, unlearning moves only existing values, and only toward 0. For every entry, that maintains

    0 <= count <= the learned examples that increment it
    -(the learned examples that decrement it) <= mistakes <= those that increment it

so a token is deleted at the latest with the last example that has it.
"""

from stream_nb.model.counts import CountTable, find_entry_index, find_header, increment_entry
from stream_nb.model.steps import NONE
from stream_nb.native.arrays import StructArray, StructRow
from stream_nb.native.jit import inline, subroutine


@subroutine
def update_existing_entries(
    counts: CountTable, tokens: StructArray, true_class: int, negative_class: int, change: int
) -> None:
    """Unlearn an example if `change` is -1, or revert an uncommitted unlearning if it is 1."""
    mistake_change = change * (negative_class != NONE)
    for token in tokens:
        if token["is_learned"]:
            header = find_header(counts, token["key"])
            count_change = change * token["is_counted"]
            _update_entry(counts, header, true_class, count_change, mistake_change, change > 0)
            if mistake_change:
                _update_entry(counts, header, negative_class, 0, -mistake_change, change > 0)


@inline
def _update_entry(
    counts: CountTable,
    header: StructRow,
    class_index: int,
    count_change: int,
    mistake_change: int,
    is_restore: bool,
) -> None:
    """Apply the changes to the entry for `class_index`, as far as they create no value."""
    entry_index = find_entry_index(counts, header, class_index)
    if entry_index < 0:
        return
    entry = counts.entries[entry_index]
    target_mistakes = 0
    if is_restore:
        if not entry["dirty_position"]:
            return  # the unlearning skipped this entry
        target_mistakes = counts.dirty_entries[entry["dirty_position"] - 1]["stored_mistakes"]
    allowed_count_change = max(count_change, -entry["count"])
    is_toward_target = (target_mistakes - entry["mistakes"]) * mistake_change > 0
    if allowed_count_change or is_toward_target:
        increment_entry(
            counts, header, entry, allowed_count_change, mistake_change * is_toward_target
        )


@inline
def rebase_mistakes(counts: CountTable, local: int, old_stored: int, new_stored: int) -> int:
    """Return the mistake balance `local` after another worker has changed its stored value.

    After an eviction, a change toward 0 stays one. Otherwise a balance that one worker evicts and
    another reduces would come back with the opposite sign.
    """
    rebased = new_stored + local - old_stored
    if counts.has_evicted[0] and min(old_stored, 0) <= local <= max(old_stored, 0):
        return min(max(rebased, min(new_stored, 0)), max(new_stored, 0))
    return rebased
