"""Kernels that maintain an entry's label history, from which `undo` restores."""

from stream_nb.learner.record_table import (
    MAX_HISTORY_LENGTH,
    EncodedVersion,
    RecordTable,
    get_current_version,
    get_history_version,
    set_history_version,
)
from stream_nb.model.steps import NONE
from stream_nb.native.jit import subroutine


@subroutine
def is_in_history(table: RecordTable, entry_index: int, version: EncodedVersion) -> bool:
    is_present = False
    for rank in range(table.entries[entry_index]["label_history"]):
        is_present |= get_history_version(table, entry_index, rank) == version
    return is_present


@subroutine
def prepend_to_history(table: RecordTable, entry_index: int, version: EncodedVersion) -> None:
    length = table.entries[entry_index]["label_history"]
    for rank in range(length, 0, -1):
        shifted_version = get_history_version(table, entry_index, rank - 1)
        set_history_version(table, entry_index, rank, shifted_version)
    set_history_version(table, entry_index, 0, version)
    table.entries[entry_index]["label_history"] = min(length + 1, MAX_HISTORY_LENGTH)


@subroutine
def _insert_into_history(table: RecordTable, entry_index: int, version: EncodedVersion) -> None:
    """Append `version`, then insertion-sort the whole history by timestamp, newest first."""
    length = table.entries[entry_index]["label_history"]
    set_history_version(table, entry_index, length, version)
    for unsorted_rank in range(1, length + 1):
        inserted_version = get_history_version(table, entry_index, unsorted_rank)
        rank = unsorted_rank
        while rank and get_history_version(table, entry_index, rank - 1)[2] < inserted_version[2]:
            shifted_version = get_history_version(table, entry_index, rank - 1)
            set_history_version(table, entry_index, rank, shifted_version)
            rank -= 1
        set_history_version(table, entry_index, rank, inserted_version)
    table.entries[entry_index]["label_history"] = min(length + 1, MAX_HISTORY_LENGTH)


@subroutine
def add_earlier_version(table: RecordTable, entry_index: int, version: EncodedVersion) -> bool:
    """Insert `version` into the history unless the entry has it. Return whether it was new."""
    is_new = not (
        version == (NONE, NONE, 0)
        or version == get_current_version(table.entries[entry_index])
        or is_in_history(table, entry_index, version)
    )
    if is_new:
        _insert_into_history(table, entry_index, version)
    return is_new


@subroutine
def merge_history(table: RecordTable, entry_index: int, other_index: int) -> None:
    """Add the history of the entry at `other_index` to that of the entry at `entry_index`."""
    for rank in range(table.entries[other_index]["label_history"]):
        add_earlier_version(table, entry_index, get_history_version(table, other_index, rank))
