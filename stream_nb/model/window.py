"""The recent window: a ring buffer of the latest training examples.

It keeps each example's token keys, so that its recent counts can be subtracted when it leaves.
"""

from typing import NamedTuple, Self

import numpy as np

from stream_nb.model.counts import (
    RECENT_EXAMPLES,
    CountTable,
    find_entry_index,
    find_header,
    update_dense_row,
)
from stream_nb.model.steps import NONE, RECENT_WINDOW_SIZE
from stream_nb.native.arrays import Int64Array, StructArray, StructRow, UInt64Array
from stream_nb.native.jit import inline, kernel, subroutine
from stream_nb.tokenizer.token_types import TokenType

#: Only this many of an example's tokens enter the window, so that its memory is bounded.
_MAX_EXAMPLE_TOKENS = 250

_EXAMPLE_DTYPE = np.dtype([("example_id", "u8"), ("class_index", "i4"), ("token_count", "i4")])

#: An example as plain data: its id, its class index and its token keys.
type WindowExample = tuple[int, int, list[int]]


class RecentWindow(NamedTuple):
    #: An unused position, or that of an unlearned example, has the class index NONE.
    examples: StructArray
    #: [position, token].
    token_keys: UInt64Array
    #: One element: the number of examples that were ever pushed.
    push_count: Int64Array

    @classmethod
    def create_empty(cls) -> Self:
        examples = np.zeros(RECENT_WINDOW_SIZE, _EXAMPLE_DTYPE)
        examples["class_index"] = NONE
        token_keys = np.zeros((RECENT_WINDOW_SIZE, _MAX_EXAMPLE_TOKENS), np.uint64)
        return cls(examples, token_keys, np.zeros(1, np.int64))

    def dump_examples(self) -> list[WindowExample]:
        """Return every position's example, oldest first."""
        positions = np.roll(np.arange(RECENT_WINDOW_SIZE), -self.push_count[0])
        return [
            (example_id, class_index, keys[:token_count].tolist())
            for (example_id, class_index, token_count), keys in zip(
                self.examples[positions].tolist(), self.token_keys[positions], strict=True
            )
        ]

    def load_examples(
        self, examples: list[WindowExample], counts: CountTable, example_counts: Int64Array
    ) -> None:
        """Fill an empty window from `dump_examples`, and add to the recent counts."""
        for position, (example_id, class_index, keys) in enumerate(examples):
            self.examples[position] = (example_id, class_index, len(keys))
            self.token_keys[position, : len(keys)] = keys
        _add_all_recent_counts(self, counts, example_counts, 1)

    def clear(self, counts: CountTable, example_counts: Int64Array) -> None:
        """Remove every example, and subtract it from the recent counts."""
        _add_all_recent_counts(self, counts, example_counts, -1)
        self.examples["class_index"] = NONE
        self.push_count[0] = 0


@inline
def is_single(token: StructRow) -> bool:
    """Return whether `token` is learned, and is no combination. Only those enter the window."""
    return bool(token["is_learned"] and token["token_type"] < TokenType.WORD_PAIR.value)


@subroutine
def push_example(
    window: RecentWindow,
    counts: CountTable,
    example_counts: Int64Array,
    tokens: StructArray,
    class_index: int,
    example_id: np.uint64,
) -> None:
    """Replace the oldest example with one whose `tokens` are already in `counts`."""
    position = window.push_count[0] % RECENT_WINDOW_SIZE
    _add_recent_counts(window, counts, example_counts, position, -1)
    token_count = 0
    for token in tokens:
        if is_single(token) and token_count < _MAX_EXAMPLE_TOKENS:
            window.token_keys[position, token_count] = token["key"]
            token_count += 1
    example = window.examples[position]
    example["example_id"] = example_id
    example["class_index"] = class_index
    example["token_count"] = token_count
    _add_recent_counts(window, counts, example_counts, position, 1)
    window.push_count[0] += 1


@subroutine
def remove_example(
    window: RecentWindow, counts: CountTable, example_counts: Int64Array, example_id: np.uint64
) -> None:
    """Remove the example with `example_id`, if the window has it. Its position stays empty."""
    for position in range(RECENT_WINDOW_SIZE):
        example = window.examples[position]
        if example["example_id"] == example_id and example["class_index"] != NONE:
            _add_recent_counts(window, counts, example_counts, position, -1)
            example["class_index"] = NONE
            return


@kernel
def _add_all_recent_counts(
    window: RecentWindow, counts: CountTable, example_counts: Int64Array, change: int
) -> None:
    for position in range(RECENT_WINDOW_SIZE):
        _add_recent_counts(window, counts, example_counts, position, change)


@inline
def _add_recent_counts(
    window: RecentWindow, counts: CountTable, example_counts: Int64Array, position: int, change: int
) -> None:
    """Add `change` to the recent counts of the class and the tokens of one example."""
    class_index = window.examples[position]["class_index"]
    if class_index == NONE:
        return
    example_counts[class_index, RECENT_EXAMPLES] += change
    for key in window.token_keys[position, : window.examples[position]["token_count"]]:
        # An evicted token has no entry, or one that has restarted from zero.
        header = find_header(counts, key)
        entry_index = find_entry_index(counts, header, class_index)
        if entry_index >= 0 and counts.entries[entry_index]["count"]:
            entry = counts.entries[entry_index]
            entry["recent"] = max(0, entry["recent"] + change)
            update_dense_row(counts, header, entry)
