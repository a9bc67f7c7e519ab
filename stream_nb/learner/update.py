"""The learner's output: the results of rows, and the changes that await a commit."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from stream_nb.errors import InvalidMessageError
from stream_nb.learner.batch import DecodedBatch, Outcome, RowKind, TokenizedBatch
from stream_nb.model.scores import Scores
from stream_nb.model.steps import NONE, Action, Steps
from stream_nb.native.arrays import (
    BoolArray,
    Float64Array,
    Int32Array,
    Int64Array,
    StructArray,
    UInt64Array,
)
from stream_nb.records.encoder import RecordBlock
from stream_nb.records.index import get_key_family
from stream_nb.records.schema import Record
from stream_nb.tokenizer.tokenizer import TokenizedRows


@dataclass(frozen=True, slots=True)
class RowResults:
    """The result of each row of a batch. The learner fills the arrays in, one update at a time."""

    #: The decoded kinds, with the rows that the learner rejected changed to INVALID.
    kinds: NDArray[np.int8]
    #: By row, for the INVALID rows.
    errors: dict[int, InvalidMessageError]
    #: The record key of each row's id.
    keys: UInt64Array
    outcomes: NDArray[np.int8]
    #: The row's own prediction or, for a late label, the prediction that it scores.
    predicted_classes: Int32Array
    #: 0 for the abstention `untrained`, which publishes no probability.
    confidences: Float64Array
    temperature_levels: NDArray[np.int8]
    abstentions: NDArray[np.int8]
    #: The class that the prediction is scored against, or NONE.
    true_classes: Int32Array
    #: `RowFlag` bits.
    flags: NDArray[np.int8]

    @classmethod
    def allocate(
        cls, decoded: DecodedBatch, keys: UInt64Array, rejections: dict[int, InvalidMessageError]
    ) -> Self:
        """Return the initial results: invalid rows and `rejections` are dead letters."""
        row_count = len(decoded)
        kinds = decoded.kinds.copy()
        errors = rejections | decoded.errors
        if rejections:
            kinds[list(rejections)] = RowKind.INVALID
        outcomes = np.full(row_count, Outcome.SKIPPED, np.int8)
        outcomes[kinds == RowKind.INVALID] = Outcome.DEAD_LETTERED
        return cls(
            kinds,
            errors,
            keys,
            outcomes,
            predicted_classes=np.full(row_count, NONE, np.int32),
            confidences=np.zeros(row_count),
            temperature_levels=np.zeros(row_count, np.int8),
            abstentions=np.zeros(row_count, np.int8),
            true_classes=np.full(row_count, NONE, np.int32),
            flags=np.zeros(row_count, np.int8),
        )


@dataclass(slots=True)
class ModelRun:
    """One call of the model: the steps that it ran, and the record changes that match them."""

    tokens: TokenizedRows
    steps: Steps
    #: The row that caused each step. Like `scores`, it keeps the steps that are later removed.
    step_rows: Int64Array
    scores: Scores
    blocks: list[RecordBlock]
    #: The locations of the stored records that this run replaces or deletes.
    erased_locations: StructArray
    #: The sequence number that follows the run's last training example.
    next_sequence_number: int
    #: The stored records that the run read, and their keys. Their tokens follow the batch's.
    fetched_records: list[Record]
    fetched_keys: UInt64Array

    def remove_families(self, families: UInt64Array) -> Steps:
        """Remove the training steps and the record changes of the ids in the key `families`.

        Return the inverse steps, which take the removed ones back out of the model.
        """

        def is_in_families(keys: UInt64Array) -> BoolArray:
            return np.isin(get_key_family(keys), families)

        is_removed = is_in_families(self.steps["example_id"])
        is_removed &= self.steps["action"] != Action.PREDICT
        inverse_steps = self.steps[is_removed][::-1].copy()
        inverse_steps["action"] = np.where(
            inverse_steps["action"] == Action.UNLEARN, Action.RESTORE, Action.UNLEARN
        )
        inverse_steps["source_step"] = NONE
        self.steps = self.steps[~is_removed]
        self.blocks = [
            block.filter_records(~is_in_families(block.index_entries["key"]))
            for block in self.blocks
        ]
        self.erased_locations = self.erased_locations[~is_in_families(self.erased_locations["key"])]
        return inverse_steps


@dataclass(frozen=True, slots=True)
class PendingUpdate:
    """Consecutive rows of a batch that the model has learned, and that are not committed yet."""

    batch: TokenizedBatch
    #: For the whole batch, and shared by all of its updates.
    results: RowResults
    rows: slice
    #: The initial run, then one for each rebase on a commit that changed some of the same ids.
    runs: list[ModelRun]
    #: The rows of the events, and the step of the initial run that predicted each.
    event_rows: Int64Array
    event_steps: Int64Array
    #: The sequence number of the first training example.
    first_sequence_number: int

    @property
    def next_sequence_number(self) -> int:
        """The sequence number that follows the last training example."""
        return self.runs[-1].next_sequence_number

    @property
    def scores(self) -> Scores:
        """The scores of the initial run, which `event_steps` indexes."""
        return self.runs[0].scores

    @property
    def has_forget_repair(self) -> bool:
        return any(repair.is_forget for repair, _ in self.batch.repairs[self.rows])

    def get_unlearned_keys(self) -> list[int]:
        """Return the version keys that other workers must remove from their recent window."""
        keys: list[int] = []
        for run in self.runs:
            keys += run.steps["example_id"][run.steps["action"] == Action.UNLEARN].tolist()
        return keys
