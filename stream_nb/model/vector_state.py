"""The vector fields' class sums and weights, and their stored form.

A field's sums are the table `sums:value:FIELD`. Its entries are named `column TAB class`, where a
column is `count`, `lengths`, `squares`, or the index of a component.
"""

from collections.abc import Callable, Mapping, Sequence
from statistics import mode

import numpy as np

from stream_nb.errors import InvalidMessageError
from stream_nb.model.deltas import SUMS, TableDelta, TableName, parse_entries
from stream_nb.model.vector_scoring import (
    COUNT,
    FIRST_COMPONENT,
    INITIAL_WEIGHT,
    LENGTHS,
    VectorArrays,
)
from stream_nb.native.arrays import BoolArray, Float64Array, Int64Array
from stream_nb.native.columns import BytesColumn
from stream_nb.tokenizer.token_types import FIELD_PAIRS_NAME, TokenType, escape_name

_COLUMN_NAMES = ("count", "lengths", "squares")


class VectorState:
    """Owns the arrays of `fields`. Kernels write to their elements."""

    def __init__(self, fields: Sequence[str], class_names: list[str]) -> None:
        """`class_names` is the model's own list, which grows as classes are registered."""
        self.fields = fields
        self._class_names = class_names
        self._weights = np.zeros((len(fields) + 1, 2))
        self._stored_sums = np.zeros((len(fields), 0, FIRST_COMPONENT), np.int64)
        self._arrays = self._allocate_arrays(
            self._stored_sums.copy(), np.zeros((len(fields), 0), bool)
        )
        self.reset_weights()

    @property
    def pending_entry_count(self) -> int:
        arrays = self._arrays
        return int(np.count_nonzero(arrays.is_dirty)) * arrays.sums.shape[2] if self.fields else 0

    def build_arrays(self, components: BytesColumn) -> VectorArrays:
        """Return the kernel's arrays, with the capacity for `components` and for every class."""
        if not self.fields:
            return self._arrays
        self._grow_arrays(FIRST_COMPONENT + int(components.sizes.max(initial=0)))
        return self._arrays._replace(components=components.spans)

    def get_terms(self, size: int) -> dict[str, Float64Array]:
        """Return each field's part of the scores of the row that the kernel scored last.

        Each is padded or truncated to `size`, which must cover the classes.
        """
        fields = zip(self.fields, self._arrays.scales, self._arrays.terms, strict=True)
        return {field: np.resize(terms, size) for field, scale, terms in fields if scale}

    def find_length_errors(self, components: BytesColumn) -> dict[int, InvalidMessageError]:
        """Return an error for each row with a vector that is not as long as the learned ones.

        Until a field has been learned, its most frequent length in `components` is expected.
        """
        errors = {}
        for index, field in enumerate(self.fields):
            lengths = components.sizes[index :: len(self.fields)]
            totals = self._arrays.sums[index, :, :FIRST_COMPONENT].sum(axis=0).tolist()
            if totals[COUNT]:
                expected = round(totals[LENGTHS] / totals[COUNT])
            else:
                expected = mode(lengths[lengths > 0].tolist() or [0])
            for row in np.flatnonzero((lengths > 0) & (lengths != expected)).tolist():
                detail = f"the vector '{field}' has {lengths[row]} numbers, but expected {expected}"
                errors[row] = InvalidMessageError("bad-vector", detail)
        return errors

    def mark_committed(self) -> None:
        if self.fields:
            self._copy_dirty_rows(self._arrays.sums, self._stored_sums)

    def revert_sums(self) -> None:
        self._copy_dirty_rows(self._stored_sums, self._arrays.sums)

    def reset_weights(self) -> None:
        self._weights[:] = (INITIAL_WEIGHT, 0)

    def dump_weights(self) -> dict[str, tuple[float, float]]:
        """Return the trained weights by field. The tokens' weight has the empty name."""
        rows = zip((*self.fields, FIELD_PAIRS_NAME), self._weights.tolist(), strict=True)
        return {field: (weight, squares) for field, (weight, squares) in rows if squares}

    def load_weights(self, weights: Mapping[str, tuple[float, float]]) -> None:
        for index, field in enumerate((*self.fields, FIELD_PAIRS_NAME)):
            if field in weights:
                self._weights[index] = weights[field]

    def encode_changed_tables(self) -> list[TableDelta]:
        """Return the sums that differ from the stored ones."""
        tables = []
        for index, field in enumerate(self.fields):
            class_indexes = np.flatnonzero(self._arrays.is_dirty[index])
            sums = self._arrays.sums[index, class_indexes]
            is_changed = sums != self._stored_sums[index, class_indexes]
            if is_changed.any():
                names = [self._class_names[class_index] for class_index in class_indexes.tolist()]
                tables.append(_encode_table(field, names, sums, is_changed))
        return tables

    def encode_all_tables(self, class_aliases: Mapping[str, str]) -> list[TableDelta]:
        """Return every nonzero sum, committed or not, with classes merged by `class_aliases`."""
        tables = []
        for field, field_sums in zip(self.fields, self._arrays.sums, strict=True):
            merged_sums: dict[str, Int64Array] = {}
            for name, row in zip(self._class_names, field_sums, strict=False):
                new_name = class_aliases.get(name, name)
                merged_sums[new_name] = merged_sums.get(new_name, 0) + row
            if field_sums.any():
                sums = np.array(list(merged_sums.values()))
                tables.append(_encode_table(field, list(merged_sums), sums, sums != 0))
        return tables

    def apply_table(self, table: TableDelta, register_class: Callable[[str], int]) -> None:
        """Replace the stored sums. An entry's uncommitted difference is added to its new value."""
        field = TableName.parse(table.name).field
        if field not in self.fields:  # it is being dropped
            return
        entries = list(parse_entries(table.entries))
        if table.deleted:
            entries += parse_entries(table.deleted.replace(b"\n", b"\n0\n") + b"\n0")
        if not entries:
            return
        column_names, class_names, values = zip(*entries, strict=True)
        columns = list(map(_parse_column, column_names))
        indexes = (self.fields.index(field), list(map(register_class, class_names)), columns)
        self._grow_arrays(max(columns) + 1)
        self._arrays.sums[indexes] += np.array(values) - self._stored_sums[indexes]
        self._stored_sums[indexes] = values

    def dump_layout(self) -> tuple[Int64Array, BoolArray, Int64Array, Float64Array]:
        return self._arrays.sums, self._arrays.is_dirty, self._stored_sums, self._weights

    def load_layout(self, layout: tuple[Int64Array, BoolArray, Int64Array, Float64Array]) -> None:
        sums, is_dirty, self._stored_sums, self._weights = layout
        self._arrays = self._allocate_arrays(sums, is_dirty)

    def _copy_dirty_rows(self, source: Int64Array, target: Int64Array) -> None:
        is_dirty = self._arrays.is_dirty
        target[is_dirty] = source[is_dirty]
        is_dirty[:] = False

    def _grow_arrays(self, column_count: int) -> None:
        _, class_capacity, column_capacity = self._stored_sums.shape
        class_count = len(self._class_names)
        if class_count <= class_capacity and column_count <= column_capacity:
            return
        added_classes = 2 * class_count - class_capacity if class_count > class_capacity else 0
        padding = ((0, 0), (0, added_classes), (0, max(column_count - column_capacity, 0)))
        self._stored_sums = np.pad(self._stored_sums, padding)
        self._arrays = self._allocate_arrays(
            np.pad(self._arrays.sums, padding), np.pad(self._arrays.is_dirty, padding[:2])
        )

    def _allocate_arrays(self, sums: Int64Array, is_dirty: BoolArray) -> VectorArrays:
        field_count, class_capacity, column_capacity = sums.shape
        return VectorArrays(
            np.ascontiguousarray(sums),
            np.ascontiguousarray(is_dirty),
            self._weights,
            BytesColumn.from_items([]).spans,
            scales=np.zeros(field_count),
            log_ratios=np.zeros((field_count, class_capacity)),
            terms=np.zeros((field_count, class_capacity)),
            mean=np.zeros(column_capacity),
            centered=np.zeros(column_capacity),
            errors=np.zeros(class_capacity),
        )


def _parse_column(name: str) -> int:
    return FIRST_COMPONENT + int(name) if name.isdigit() else _COLUMN_NAMES.index(name)


def _encode_table(
    field: str, class_names: list[str], sums: Int64Array, is_selected: BoolArray
) -> TableDelta:
    """Return the selected ones of the [class, column] `sums`. A sum of 0 is a deletion."""
    column_names = [*_COLUMN_NAMES, *range(sums.shape[1] - FIRST_COMPONENT)]
    escaped_names = list(map(escape_name, class_names))
    class_indexes, columns = (indexes.tolist() for indexes in is_selected.nonzero())
    entries = []
    deleted = []
    for class_index, column, value in zip(
        class_indexes, columns, sums[is_selected].tolist(), strict=True
    ):
        name = f"{column_names[column]}\t{escaped_names[class_index]}"
        if value:
            entries.append(f"{name}\n{value}")
        else:
            deleted.append(name)
    table_name = str(TableName(SUMS, TokenType.VALUE, field))
    return TableDelta(table_name, "\n".join(entries).encode(), "\n".join(deleted).encode())
