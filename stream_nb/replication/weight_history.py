"""Restores the weights after a burst of unlearning.

Counts unlearn exactly, but the weights keep what wrong labels taught them. Scattered corrections
need nothing, because the labels around them retrain the weights. A burst is unlearning that
outpaces learning. After one, the weights are refitted from the last checkpoint before its oldest
example, in a commit of their own.
"""

import time

import numpy as np
from msgspec.structs import replace

from stream_nb.learner.learner import Learner
from stream_nb.learner.refit import refit_weights, select_examples
from stream_nb.learner.update import PendingUpdate
from stream_nb.model.deltas import ModelDelta
from stream_nb.model.steps import NONE, STEP_DTYPE, Action
from stream_nb.native.arrays import BoolArray
from stream_nb.records.index import get_key_family
from stream_nb.store.changelog import ChangelogEntry, UnlearningBurst
from stream_nb.store.client import ModelSnapshot, ModelStore
from stream_nb.store.commit_script import encode_json
from stream_nb.store.weight_checkpoints import (
    BURST_FIELD,
    FIRST_CHECKPOINT_FIELD,
    WeightCheckpoint,
    read_burst,
    read_checkpoints,
    select_checkpoint_field,
)

#: What a step adds to a burst's level, by `Action`. Traffic in which every label is corrected
#: once, or every second one is retracted, leaves the level where it is.
_LEVEL_CHANGES = np.zeros(len(Action), np.int64)
_LEVEL_CHANGES[[Action.LEARN, Action.LEARN_LATE]] = -1
_LEVEL_CHANGES[Action.UNLEARN] = 2
#: A refit needs this level, or a repair. A burst ends after at most `_MAX_LEVEL` further labels.
_MIN_REFIT_LEVEL = 8
_MAX_LEVEL = 512
#: The weights no longer depend on an example that is followed by this many others, plus this many
#: for each example of its burst.
_MAX_AGE = 1000
_MAX_AGE_PER_UNLEARNED = 16
#: Refits may use this fraction of the time, and this many seconds at once. Further ones wait.
_MAX_REFIT_TIME_FRACTION = 0.05
_MAX_REFIT_BURST_SECONDS = 15.0
#: Without a checkpoint, a refit needs this many examples, or all that the model has learned.
_MIN_EXAMPLES_WITHOUT_CHECKPOINT = 200


class WeightHistory:
    """One replica's view of the weight checkpoints and of the current burst."""

    def __init__(self, store: ModelStore, snapshot: ModelSnapshot, learner: Learner) -> None:
        self._store = store
        self._learner = learner
        #: As of the replica's position; None until a commit stores `_first_checkpoint`.
        self._burst = read_burst(store)
        self._pending_burst = self._burst
        self._first_checkpoint = WeightCheckpoint(
            snapshot.watermarks.next_sequence_number, snapshot.weights
        )
        #: The state that an uncommitted refit started from.
        self._refitted_burst: UnlearningBurst | None = None
        self._next_refit_time = 0.0

    @property
    def is_refit_due(self) -> bool:
        burst = self._burst
        return (
            burst is not None
            and burst.requested_refit != burst.completed_refit
            and time.monotonic() >= self._next_refit_time
        )

    def refit(self) -> bool:
        """Run the requested refit, and return whether it replaced the weights.

        Redis must have all of the replica's commits. The next commit stores the result.
        """
        started_at = time.monotonic()
        self._refitted_burst = burst = self._burst or UnlearningBurst()
        is_replaced = self._refit_before(burst.first_sequence_number)
        earliest_time = started_at - _MAX_REFIT_BURST_SECONDS / _MAX_REFIT_TIME_FRACTION
        delay = (time.monotonic() - started_at) / _MAX_REFIT_TIME_FRACTION
        self._next_refit_time = max(self._next_refit_time, earliest_time) + delay
        return is_replaced

    def apply_entry(self, entry: ChangelogEntry) -> None:
        """Follow another worker's commit."""
        self._burst = entry.burst or self._burst
        if entry.model_delta.replaces_weights:
            self._refitted_burst = None  # the model has discarded this replica's result

    def prepare_commit(
        self, update: PendingUpdate, model_delta: ModelDelta, next_sequence_number: int
    ) -> tuple[UnlearningBurst, dict[str, str]]:
        """Return the state after the commit of `update`, and the fields to set in `meta`."""
        burst = _advance_burst(self._burst or UnlearningBurst(), update, next_sequence_number)
        checkpoints = {}
        discarded_fields = []
        if self._burst is None:
            checkpoints[FIRST_CHECKPOINT_FIELD] = self._first_checkpoint
        if self._refitted_burst is not None:
            burst = replace(burst, completed_refit=self._refitted_burst.requested_refit)
            if model_delta.replaces_weights:
                discarded_fields = [
                    field
                    for field, checkpoint in read_checkpoints(self._store).items()
                    if checkpoint.sequence_number > self._refitted_burst.first_sequence_number
                ]
        if update.has_forget_repair:  # weights name fields and classes
            prune_weights = self._learner.model.prune_weights
            checkpoints |= read_checkpoints(self._store)
            checkpoints = {
                field: WeightCheckpoint(number, weights and prune_weights(weights))
                for field, (number, weights) in checkpoints.items()
            }
        first_sequence_number = self._learner.records.watermarks.next_sequence_number
        if field := select_checkpoint_field(first_sequence_number, next_sequence_number):
            weights = model_delta.weights or self._learner.model.dump_weights()
            checkpoints[field] = WeightCheckpoint(next_sequence_number, weights)

        meta = dict.fromkeys(discarded_fields, "")
        meta |= {field: checkpoint.serialize() for field, checkpoint in checkpoints.items()}
        if burst != self._burst:
            meta[BURST_FIELD] = encode_json(burst)
        self._pending_burst = burst
        return burst, meta

    def mark_committed(self) -> None:
        """Advance to the state that `prepare_commit` returned last."""
        self._burst = self._pending_burst
        self._refitted_burst = None

    def _refit_before(self, sequence_number: int) -> bool:
        """Refit from the last checkpoint that precedes the example with `sequence_number`."""
        learner = self._learner
        checkpoints = [
            checkpoint
            for checkpoint in read_checkpoints(self._store).values()
            if checkpoint.sequence_number <= sequence_number
        ]
        start = max(
            checkpoints,
            key=lambda checkpoint: checkpoint.sequence_number,
            default=WeightCheckpoint(0, None),
        )
        examples = select_examples(learner.records.iter_latest_examples(), start.sequence_number)
        example_count = sum(learner.model.get_class_counts().values())
        if not checkpoints and len(examples) < min(example_count, _MIN_EXAMPLES_WITHOUT_CHECKPOINT):
            return False
        return refit_weights(learner, examples, start.weights, start.sequence_number)


def _advance_burst(
    burst: UnlearningBurst, update: PendingUpdate, next_sequence_number: int
) -> UnlearningBurst:
    """Return `burst` after the steps of `update`, with a new refit requested if they need one."""
    actions = np.concatenate([run.steps["action"] for run in update.runs])
    is_unlearned = actions == Action.UNLEARN
    if not (burst.level or is_unlearned.any()):
        return burst
    # The level never falls below 0, so a burst starts where the running sum has its last minimum.
    running_sums = np.concatenate([[0], _LEVEL_CHANGES[actions]]).cumsum() + burst.level
    start = len(actions) - int(running_sums[::-1].argmin()) if running_sums.min() <= 0 else 0
    level = int(running_sums[-1] - min(running_sums.min(), 0))
    is_pending = burst.requested_refit != burst.completed_refit
    if running_sums.min() <= 0 and not is_pending:
        burst = replace(burst, unlearned_count=0)
    burst = replace(burst, level=min(level, _MAX_LEVEL))

    is_unlearned[:start] = False
    if not is_unlearned.any():
        return burst
    oldest, newest = _get_sequence_number_range(update, is_unlearned)
    burst = replace(
        burst,
        unlearned_count=burst.unlearned_count + int(is_unlearned.sum()),
        first_sequence_number=(
            min(oldest, burst.first_sequence_number) if burst.unlearned_count else oldest
        ),
    )
    max_age = _MAX_AGE + _MAX_AGE_PER_UNLEARNED * burst.unlearned_count
    is_burst = level >= _MIN_REFIT_LEVEL or bool(update.batch.repairs)
    if is_burst and next_sequence_number - newest <= max_age:
        return replace(burst, requested_refit=burst.requested_refit + 1)
    return burst


def _get_sequence_number_range(update: PendingUpdate, is_selected: BoolArray) -> tuple[int, int]:
    """Return bounds of the sequence numbers of the examples that the selected steps unlearn."""
    steps = np.concatenate([run.steps for run in update.runs], dtype=STEP_DTYPE)[is_selected]
    families = get_key_family(steps["example_id"])
    numbers = [
        run.fetched_records[index].sequence_number
        for run in update.runs
        for index in np.flatnonzero(np.isin(get_key_family(run.fetched_keys), families)).tolist()
        if run.fetched_records[index].is_learned
    ]
    if not numbers or (steps["source_step"] != NONE).any():  # learned by this same update
        numbers += [update.first_sequence_number, update.next_sequence_number]
    return min(numbers), max(numbers)
