"""A row from `send` acts only if it differs from what a file last said about its id.

A file may have several rows with one id, so an entry keeps their digests in order. A row is a
repeat if it equals the last of them, or if its run of `send` has so far repeated the sequence.
"""

from stream_nb.learner.record_table import MAX_EARLIER_FILE_ROWS, RecordTable
from stream_nb.learner.rule_state import RuleState
from stream_nb.model.steps import NONE
from stream_nb.native.jit import inline, subroutine, to_signed

#: Stands for a row whose digest `drop-field` could not update. It matches any row, so that a file
#: that is sent again reverts nothing. A real digest is odd.
UNKNOWN_FILE_DIGEST = 2


@inline
def _matches_row(state: RuleState, row: int, digest: int) -> bool:
    return bool((digest == state.rows.file_digests[row]) | (digest == UNKNOWN_FILE_DIGEST))


@inline
def is_repeated_row(state: RuleState, row: int, entry_index: int) -> bool:
    if entry_index == NONE:
        return False
    is_last_row = _matches_row(state, row, state.table.entries[entry_index]["file_digest"])
    return bool(is_last_row or _repeats_earlier_row(state, row, entry_index))


@inline
def record_file_row(state: RuleState, row: int, entry_index: int) -> None:
    """Advance the entry's sequence past `row`. A row that differs replaces the remainder."""
    entry = state.table.entries[entry_index]
    position = _get_position(state, row, entry_index)
    if _repeats_earlier_row(state, row, entry_index):
        state.table.file_digests[entry_index, position] = state.rows.file_digests[row]
        entry["unrepeated_row_count"] = entry["earlier_file_digests"] - position
    else:
        if entry["earlier_file_digests"] < position <= MAX_EARLIER_FILE_ROWS:
            state.table.file_digests[entry_index, position - 1] = entry["file_digest"]
        entry["earlier_file_digests"] = min(position, MAX_EARLIER_FILE_ROWS)
        entry["file_digest"] = state.rows.file_digests[row]
        entry["unrepeated_row_count"] = 0
    entry["send_id"] = state.rows.send_ids[row]


@subroutine
def copy_file_rows(table: RecordTable, source_index: int, target_index: int) -> None:
    source = table.entries[source_index]
    target = table.entries[target_index]
    target["file_digest"] = source["file_digest"]
    target["send_id"] = source["send_id"]
    target["earlier_file_digests"] = source["earlier_file_digests"]
    target["unrepeated_row_count"] = source["unrepeated_row_count"]
    for index in range(source["earlier_file_digests"]):
        table.file_digests[target_index, index] = table.file_digests[source_index, index]


@inline
def _get_position(state: RuleState, row: int, entry_index: int) -> int:
    """Return the number of rows with this id that precede `row` in its run of `send`."""
    entry = state.table.entries[entry_index]
    if entry["send_id"] != state.rows.send_ids[row]:
        return 0
    return to_signed(entry["earlier_file_digests"] + 1 - entry["unrepeated_row_count"])


@inline
def _repeats_earlier_row(state: RuleState, row: int, entry_index: int) -> bool:
    position = _get_position(state, row, entry_index)
    return bool(
        position < state.table.entries[entry_index]["earlier_file_digests"]
        and _matches_row(state, row, state.table.file_digests[entry_index, position])
    )
