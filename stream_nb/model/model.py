"""`Model`: the counts, weights and recent window, and their changes since the last commit."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Self

import msgspec
import numpy as np
from numpy.typing import ArrayLike

from stream_nb.errors import InvalidMessageError
from stream_nb.model import delta_codec, kernel
from stream_nb.model.counts import DIRTY_ENTRIES
from stream_nb.model.deltas import ModelDelta, TableDelta
from stream_nb.model.eviction import evict_excess, evict_residue
from stream_nb.model.evidence import (
    EVIDENCE_DTYPE,
    EvidenceFormatter,
)
from stream_nb.model.explanation import build_explanation
from stream_nb.model.prediction import COST, IS_RETIRED, MIN_CONFIDENCE, KernelOutput
from stream_nb.model.scores import (
    PREDICTION_DTYPE,
    Explanation,
    Scores,
)
from stream_nb.model.scoring import ModelArrays
from stream_nb.model.state import LAYOUT_VERSION, GroupStatistics, ModelState
from stream_nb.model.steps import NONE, Action, Steps, make_steps
from stream_nb.model.weights import Weights
from stream_nb.native.arrays import Array
from stream_nb.settings import Settings
from stream_nb.tokenizer.token_buffer import TokenBuffer
from stream_nb.tokenizer.token_types import TokenType
from stream_nb.tokenizer.tokenizer import TokenizedRows
from stream_nb.tokenizer.values import FORM_EMPTY

#: The capacity of the reused token buffer. A run with a longer row allocates its own.
_TOKEN_BUFFER_CAPACITY = 256


class Model:
    """An in-memory model. Not thread-safe: even a prediction writes to its scratch arrays."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.tokenizer_version = settings.tokenizer_version
        self._state = ModelState(settings)
        self._token_buffer = TokenBuffer.allocate(_TOKEN_BUFFER_CAPACITY)
        # All four are since the last commit.
        self._has_trained = False
        self._has_replaced_weights = False
        self._evicted_token_count = 0
        self._evicted_field_count = 0

    @property
    def class_names(self) -> list[str]:
        """The names by class index. An index is never reused, even if its class has no examples."""
        return self._state.class_names

    @property
    def class_indexes(self) -> dict[str, int]:
        return self._state.class_indexes

    @property
    def pending_entry_count(self) -> int:
        """The number of count entries that were written since the last commit."""
        return (
            int(self._state.counts.usage[DIRTY_ENTRIES]) + self._state.vectors.pending_entry_count
        )

    def register_class(self, name: str) -> int:
        """Return the index of the class `name`, which is assigned on first use."""
        return self._state.register_class(name)

    def get_class_counts(self) -> dict[str, int]:
        """Return the example count of each class that has examples."""
        return self._state.get_class_counts()

    def get_field_sizes(self) -> dict[str, int]:
        """Return the number of known tokens of each field that has any."""
        sizes = self._state.get_field_sizes().tolist()
        field_names = self._state.field_names
        return {name: size for name, size in zip(field_names, sizes, strict=True) if size}

    def get_field_name(self, name: str) -> str:
        """Return the model's spelling of the field `name`, or `name` if the model lacks it."""
        return self._state.get_field_name(name)

    def get_group_statistics(self) -> dict[str, dict[TokenType, GroupStatistics]]:
        """Return the statistics of each feature group that has counts, by field and token type."""
        return self._state.get_group_statistics()

    def find_row_errors(self, tokens: TokenizedRows) -> dict[int, InvalidMessageError]:
        """Return `tokens.errors`, and an error for each row with a vector of the wrong length."""
        return self._state.vectors.find_length_errors(tokens.vectors.components) | tokens.errors

    def run(
        self,
        tokens: TokenizedRows,
        steps: Steps,
        on_kernel_start: Callable[[], object] | None = None,
    ) -> Scores:
        """Execute `steps` in order on the rows of `tokens`, and return each step's scores.

        The steps' `negative_class` is written in place. `on_kernel_start` is called once, just
        before the kernel releases the GIL.
        """
        state = self._state
        training_steps = steps["action"].nonzero()[0]
        if training_steps.size:
            self._has_trained = True
            self._register_fields(tokens, steps["row"][training_steps])
        rows = self._build_kernel_input(tokens)
        vectors = state.vectors.build_arrays(tokens.vectors.components)
        top_count = max(1, min(self._settings.top, len(self.class_names)))
        output = self._allocate_output(len(steps), max(top_count, 2))
        formatter = EvidenceFormatter(output.evidence, state)
        if on_kernel_start is not None:
            on_kernel_start()
        next_step = 0
        while True:
            formatter.add_name_buffer(next_step, state.counts.names)
            arrays = self._build_arrays(tokens)
            next_step = kernel.run_steps(
                arrays, state.window, rows, vectors, steps, next_step, output
            )
            if next_step == len(steps):
                break
            state.grow_counts()
        return Scores(
            np.ascontiguousarray(output.classes[:, :top_count]),
            np.ascontiguousarray(output.probabilities[:, :top_count]),
            output.predictions,
            formatter.collect_evidence,
        )

    def explain(
        self, tokens: TokenizedRows, row: int, class_pair: tuple[str, str] | None = None
    ) -> Explanation:
        """Return the prediction for `row` of `tokens`, decomposed by field and token.

        The evidence compares `class_pair`, whose classes must have examples. By default it compares
        the predicted class with the most probable other one.
        """
        state = self._state
        [prediction] = self.run(tokens, make_steps(Action.PREDICT, [row])).predictions
        rows = self._build_kernel_input(tokens)
        vectors = state.vectors.build_arrays(tokens.vectors.components)
        terms, hash_slots, ranking = kernel.decompose_scores(
            self._build_arrays(tokens), rows, vectors, row, self._allocate_output(0, 0)
        )
        return build_explanation(state, prediction, terms, hash_slots, ranking.tolist(), class_pair)

    def restore_window(self, tokens: TokenizedRows, steps: Steps) -> None:
        """Apply LEARN and UNLEARN `steps` to the recent window only."""
        rows = self._build_kernel_input(tokens)
        kernel.restore_window(self._build_arrays(tokens), self._state.window, rows, steps)

    def evict_residue(self, tokens: TokenizedRows, rows: ArrayLike) -> None:
        """Evict the pairs of `rows`, and their tokens that have no count, as a pending change.

        That erases what remains of examples that were unlearned without their negative class.
        """
        kernel_input = self._build_kernel_input(tokens)
        row_indexes = np.array(rows, np.int64)
        self._evicted_token_count += evict_residue(self._state, kernel_input, row_indexes)

    def recount(self, tokens: TokenizedRows, unlearn_steps: Steps, restore_steps: Steps) -> int:
        """Run both sets of steps, and commit them locally. Return the number of evicted tokens."""
        self.run(tokens, unlearn_steps)
        has_evicted = self._state.counts.has_evicted
        had_evicted = has_evicted[0]
        has_evicted[0] = False  # otherwise RESTORE creates no count entry
        self.run(tokens, restore_steps)
        has_evicted[0] = had_evicted
        self._evict_excess()
        evicted_token_count = self._evicted_token_count
        self.mark_committed()
        return evicted_token_count

    def dump_weights(self) -> bytes:
        """Return every learned parameter other than the counts, serialized."""
        return self._state.dump_weights().serialize()

    def replace_weights(self, weights: bytes | None) -> None:
        """Replace all weights, by the initial ones if `weights` is None, as a pending change."""
        self._load_all_weights(weights)
        self._has_trained = True
        self._has_replaced_weights = True

    def prune_weights(self, weights: bytes | None) -> bytes:
        """Return older `weights` without the fields and classes that the model no longer has."""
        current_weights = self.dump_weights()
        self._load_all_weights(weights)
        pruned_weights = self.dump_weights()
        self._load_all_weights(current_weights)
        return pruned_weights

    @contextmanager
    def dry_run(self) -> Iterator[None]:
        """Empty the recent window, and revert every change at exit. Nothing may be pending."""
        state = self._state
        weights = self.dump_weights()
        window_examples = state.window.dump_examples()
        state.window.clear(state.counts, state.classes.example_counts)
        try:
            yield
        finally:
            state.window.clear(state.counts, state.classes.example_counts)
            state.revert_counts()
            state.window.load_examples(window_examples, state.counts, state.classes.example_counts)
            self._load_all_weights(weights)
            self._has_trained = False
            self._has_replaced_weights = False

    def build_delta(self) -> ModelDelta:
        """Enforce the limits, and return all that a commit must store.

        The changes stay pending until `mark_committed`.
        """
        self._evict_excess()
        state = self._state
        return ModelDelta(
            tables=delta_codec.encode_changed_tables(state) if self.pending_entry_count else [],
            class_counts=state.get_changed_class_counts(),
            weights=self.dump_weights() if self._has_trained else None,
            evicted_tokens=self._evicted_token_count,
            evicted_fields=self._evicted_field_count,
            replaces_weights=self._has_replaced_weights,
        )

    def mark_committed(self) -> None:
        """Clear the pending changes: they were stored, or the model has no store."""
        if self._has_trained:
            self._evict_excess()
        self._state.mark_committed()
        self._has_trained = False
        self._has_replaced_weights = False
        self._evicted_token_count = 0
        self._evicted_field_count = 0
        self._release_empty_fields()

    def apply_delta(self, delta: ModelDelta) -> None:
        """Apply a `delta` that another model committed.

        Pending count changes are added to its values. Pending weights take precedence, unless
        `delta.replaces_weights` is set.
        """
        if delta.evicted_tokens:
            self._state.mark_evicted()
        delta_codec.apply_tables(self._state, delta.tables)
        self._state.apply_class_counts(delta.class_counts)
        if delta.replaces_weights:
            self._load_all_weights(delta.weights)
            self._has_replaced_weights = False
        elif delta.weights is not None and not self._has_trained:
            self._state.load_weights(Weights.parse(delta.weights))
        self._release_empty_fields()

    def dump_tables(self, class_aliases: Mapping[str, str] | None = None) -> list[TableDelta]:
        """Return every nonzero value, pending or not, with classes merged by `class_aliases`."""
        return delta_codec.encode_all_tables(self._state, class_aliases or {})

    def dump_snapshot(self) -> dict[str, Any]:
        """Return the whole model as built-in and NumPy objects, which share its memory.

        `delta` (the stored form) and `window` are the model, and do not depend on this release's
        arrays. They omit the order of each token's entries and the tables' capacities, which
        decide the rounding of later gradient sums. `layout` has those, for an exact continuation.
        """
        weights = self.dump_weights()
        evicted_tokens = int(self._state.counts.has_evicted[0])  # only whether it is 0 matters
        delta = ModelDelta(self.dump_tables(), self.get_class_counts(), weights, evicted_tokens)
        return {
            "class_names": self.class_names,
            "delta": msgspec.msgpack.encode(delta),
            "window": self._state.window.dump_examples(),
            "has_trained": self._has_trained,
            "layout_version": LAYOUT_VERSION,
            "layout": self._state.dump_layout(),
        }

    @classmethod
    def from_snapshot(cls, settings: Settings, snapshot: dict[str, Any]) -> Self:
        """Return a copy of the model, with the same `settings`, that dumped `snapshot`.

        A snapshot with another layout version is loaded from its stored form.
        """
        model = cls(settings)
        state = model._state
        for name in snapshot["class_names"]:
            state.register_class(name)
        if snapshot["layout_version"] == LAYOUT_VERSION:
            state.load_layout(snapshot["layout"])
        else:
            model.apply_delta(msgspec.msgpack.decode(snapshot["delta"], type=ModelDelta))
            example_counts = state.classes.example_counts
            state.window.load_examples(snapshot["window"], state.counts, example_counts)
        model._has_trained = snapshot["has_trained"]
        return model

    def _build_arrays(self, tokens: TokenizedRows) -> ModelArrays:
        state = self._state
        is_textbook = self._settings.scorer == "textbook"
        alpha = float(self._settings.alpha)
        version = tokens.parsed.version
        return ModelArrays(state.counts, state.classes, state.scorer, is_textbook, alpha, version)

    def _load_all_weights(self, weights: bytes | None) -> None:
        self._state.reset_weights()
        if weights is not None:
            self._state.load_weights(Weights.parse(weights))

    def _register_fields(self, tokens: TokenizedRows, training_rows: Array) -> None:
        """Register the fields that have a value in `training_rows`. Predictions register none."""
        if self._state.field_indexes.keys() >= {
            *map(self._state.get_field_key, tokens.field_names)
        }:
            return
        values = tokens.parsed.values
        is_training_row = np.zeros(len(tokens), np.bool_)
        is_training_row[training_rows] = True
        is_in_training_row = np.repeat(is_training_row, np.diff(tokens.parsed.row_starts))
        used_fields = values["field_index"][is_in_training_row & (values["form"] != FORM_EMPTY)]
        for field_index in np.flatnonzero(np.bincount(used_fields)).tolist():
            self._state.register_field(tokens.field_names[field_index])

    def _build_kernel_input(self, tokens: TokenizedRows) -> kernel.KernelInput:
        token_buffer = self._token_buffer
        if tokens.max_token_count > _TOKEN_BUFFER_CAPACITY:
            token_buffer = TokenBuffer.allocate(tokens.max_token_count)
        field_indexes = self._state.get_field_indexes(tokens.field_names)
        return kernel.KernelInput(tokens.parsed, field_indexes, token_buffer)

    def _allocate_output(self, step_count: int, rank_count: int) -> KernelOutput:
        settings = self._settings
        predictions = np.zeros(step_count, PREDICTION_DTYPE)
        predictions["predicted_class"] = NONE
        class_policies = np.empty((len(self.class_names), 3))
        for column, default, overrides in (
            (COST, 1.0, settings.costs),
            (MIN_CONFIDENCE, settings.min_confidence, settings.class_min_confidences),
            (IS_RETIRED, 0.0, [(name, 1.0) for name in settings.retired_classes]),
        ):
            class_policies[:, column] = default
            for class_name, value in overrides:
                if class_name in self.class_indexes:
                    class_policies[self.class_indexes[class_name], column] = value
        return KernelOutput(
            classes=np.full((step_count, rank_count), NONE, np.int32),
            probabilities=np.zeros((step_count, rank_count)),
            predictions=predictions,
            evidence=np.zeros((step_count, settings.explain), EVIDENCE_DTYPE),
            compared_classes=np.empty(2, np.int32),
            candidate_classes=np.empty(len(self.class_names), np.uint32),
            class_policies=class_policies,
            has_costs=bool(settings.costs),
            has_retired_classes=bool(settings.retired_classes),
            max_novelty=float(settings.max_novelty),
        )

    def _evict_excess(self) -> None:
        token_count, field_count = evict_excess(
            self._state, self._settings.max_tokens, self._settings.max_fields
        )
        self._evicted_token_count += token_count
        self._evicted_field_count += field_count

    def _release_empty_fields(self) -> None:
        """Bound the number of field indexes, which evicted fields would otherwise keep."""
        max_field_indexes = 2 * self._settings.max_fields + 1
        if len(self._state.field_indexes) > max_field_indexes and not self.pending_entry_count:
            self._state.release_empty_fields()
