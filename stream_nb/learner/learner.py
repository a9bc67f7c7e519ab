"""From a batch to pending updates: the id rules choose the steps, and the model runs them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
from msgspec import Raw

from stream_nb.learner.admission import make_rejection_error
from stream_nb.learner.aliases import rename_batch_classes
from stream_nb.learner.batch import NO_FEATURES, Outcome, RowKind, TokenizedBatch
from stream_nb.learner.confirmations import apply_confirmations
from stream_nb.learner.record_builder import apply_scores, build_blocks
from stream_nb.learner.record_table import get_changed_mask
from stream_nb.learner.repairs import apply_repairs, plan_repairs
from stream_nb.learner.restoration import apply_served_predictions, mark_restored, restore_records
from stream_nb.learner.rule_state import (
    NO_VERSIONS,
    REJECTED_COUNT,
    STEP_COUNT,
    FetchedRecords,
    OtherVersions,
    RuleStateBuilder,
)
from stream_nb.learner.rules import apply_rules
from stream_nb.learner.update import ModelRun, PendingUpdate, RowResults
from stream_nb.learner.versions import VersionIndex, group_versions
from stream_nb.model.model import Model
from stream_nb.model.steps import NONE, STEP_DTYPE, Action, Steps, make_steps
from stream_nb.native.arrays import BoolArray, Int64Array, StructArray, UInt64Array
from stream_nb.native.columns import BytesColumn, StringColumn
from stream_nb.records.index import PREVIOUS_DIGEST, get_key_family, get_version_key, hash_ids
from stream_nb.records.locations import LOCATION, NO_LOCATIONS
from stream_nb.records.record_store import RecordStore
from stream_nb.records.schema import Record
from stream_nb.records.segments import LogCleanup, RecordLogWrite, Segment
from stream_nb.settings import Settings
from stream_nb.tokenizer.tokenizer import TokenizedRows, Tokenizer

#: An update aims to change at most this many count entries, so that Redis is never busy for long.
MAX_COUNT_ENTRIES_PER_UPDATE = 100_000
# Examples share count entries, so an update can have more tokens than entries. These two bound
# the ratio that is estimated from the previous update.
_MIN_TOKENS_PER_ENTRY = 0.5
_MAX_TOKENS_PER_ENTRY = 8
#: For estimating the tokens of a stored record from its size.
_BYTES_PER_TOKEN = 6
_NO_KEYS = np.zeros(0, np.uint64)
_NO_RECORDS = FetchedRecords([], _NO_KEYS, BytesColumn.from_items([]))


class Learner:
    """Applies batches to a model, and computes the matching changes to its record store."""

    def __init__(self, settings: Settings, model: Model, records: RecordStore) -> None:
        self.model = model
        self.records = records
        self._settings = settings
        # An example that was learned under other limits must still be unlearned completely.
        self._record_tokenizer = Tokenizer(
            replace(settings, max_nesting=2**10, max_message_tokens=2**30)
        )
        self._tokens_per_entry = 1.0
        #: The tokens of the largest recent update. The ratio holds only up to about that size.
        self._recent_token_count = 0

    def process(
        self, batch: TokenizedBatch, on_kernel_start: Callable[[], object] | None = None
    ) -> Iterator[PendingUpdate]:
        """Learn `batch` in consecutive ranges of rows, and yield an update for each: at least one.

        Commit each update to the model and to the record store before requesting the next.
        `on_kernel_start` is called for each update, just before the model releases the GIL.
        """
        if self._settings.class_aliases:
            batch = rename_batch_classes(batch, dict(self._settings.class_aliases))
        keys = hash_ids(batch.decoded.ids, self.records.seed)
        results = RowResults.allocate(batch.decoded, keys, self.model.find_row_errors(batch.tokens))
        start = 0
        while True:
            record_sizes = self._get_record_sizes(batch, results, np.arange(start, len(batch)))
            row_count, token_count = self._size_next_update(batch, results, start, record_sizes)
            end = start + row_count
            run = self._run_rows(
                batch,
                results,
                np.arange(start, end),
                record_sizes[:row_count],
                is_reapply=False,
                on_kernel_start=on_kernel_start,
            )
            ratio = token_count / (self.model.pending_entry_count + 1)
            self._tokens_per_entry = min(max(ratio, _MIN_TOKENS_PER_ENTRY), _MAX_TOKENS_PER_ENTRY)
            self._recent_token_count = max(token_count, self._recent_token_count // 2)
            event_steps = np.flatnonzero(run.steps["action"] == Action.PREDICT)
            yield PendingUpdate(
                batch,
                results,
                rows=slice(start, end),
                runs=[run],
                event_rows=run.step_rows[event_steps],
                event_steps=event_steps,
                first_sequence_number=self.records.watermarks.next_sequence_number,
            )
            if end == len(batch):
                return
            start = end

    def roll_back(self, update: PendingUpdate, keys: UInt64Array) -> Int64Array:
        """Revert all effects of `update` on the ids of `keys`, and return the rows of those ids."""
        families = get_key_family(update.results.keys[update.rows])
        conflict_indexes = np.flatnonzero(np.isin(families, get_key_family(keys)))
        if conflict_indexes.size:
            for run in reversed(update.runs):
                self.model.run(run.tokens, run.remove_families(families[conflict_indexes]))
        rows: Int64Array = conflict_indexes + update.rows.start
        return rows

    def reapply(self, update: PendingUpdate, rows: Int64Array) -> None:
        """Apply the rolled-back `rows` again, against the current records.

        Their predictions are kept, because they are already published.
        """
        if rows.size:
            batch = update.batch
            results = update.results
            results.true_classes[rows] = NONE
            results.flags[rows] = 0
            record_sizes = self._get_record_sizes(batch, results, rows)
            update.runs.append(self._run_rows(batch, results, rows, record_sizes, is_reapply=True))

    def find_unmatched_labels(
        self, update: PendingUpdate, expired_segments: list[Segment]
    ) -> list[Record]:
        """Return the labels that wait in `expired_segments` and that `update` does not replace."""
        waiting_records = [
            record
            for segment in expired_segments
            if segment.had_waiting_labels
            for record in self.records.read_segment(segment)
            if record.waiting_message
        ]
        if not waiting_records:
            return []
        keys = self._hash_record_ids(waiting_records).tolist()
        replaced_keys = set(update.runs[0].erased_locations["key"].tolist())
        return [
            record
            for key, record in zip(keys, waiting_records, strict=True)
            if key not in replaced_keys
        ]

    def prepare_record_write(
        self, update: PendingUpdate, cleanup: LogCleanup, now: float
    ) -> RecordLogWrite:
        """Return the write that stores the records of `update` and applies `cleanup`."""
        blocks = [block for run in update.runs for block in run.blocks]
        erased_locations = np.concatenate(
            [run.erased_locations for run in update.runs], dtype=LOCATION
        )
        next_sequence_number = max(
            update.next_sequence_number, self.records.watermarks.next_sequence_number
        )
        return self.records.prepare_write(
            blocks, erased_locations, cleanup, next_sequence_number, now
        )

    def restore_window(self, examples: list[Record], unlearned_keys: list[int]) -> None:
        """Remove `unlearned_keys` from the model's recent window, then add `examples` to it.

        The counts must already include `examples`, and do not change.
        """
        tokens = self.tokenize_records(examples)
        learn_steps = self._build_steps(Action.LEARN, examples, tokens)
        unlearn_steps = make_steps(
            Action.UNLEARN,
            np.full(len(unlearned_keys), NONE),
            NONE,
            np.array(unlearned_keys, np.uint64),
        )
        steps = np.concatenate([unlearn_steps, learn_steps], dtype=STEP_DTYPE)
        self.model.restore_window(tokens, steps)

    def tokenize_records(self, records: list[Record]) -> TokenizedRows:
        """Return the tokens of `records`, without the limits that apply to new messages."""
        return self.tokenize_features([record.features for record in records])

    def tokenize_features(self, features: Sequence[Raw | bytes]) -> TokenizedRows:
        return self._record_tokenizer.tokenize(features)

    def recount_examples(self, old_examples: list[Record], new_examples: list[Record]) -> int:
        """Replace the counts of `old_examples` by those of `new_examples`, as `Model.recount`."""
        examples = old_examples + new_examples
        tokens = self.tokenize_records(examples)
        steps = self._build_steps(Action.UNLEARN, examples, tokens)
        unlearn_steps, restore_steps = np.split(steps, [len(old_examples)])
        restore_steps["action"] = Action.RESTORE
        return self.model.recount(tokens, unlearn_steps, restore_steps)

    def _build_steps(self, action: Action, examples: list[Record], tokens: TokenizedRows) -> Steps:
        steps = make_steps(
            action,
            np.arange(len(examples)),
            [self._register_class(record.label) for record in examples],
            get_version_key(self._hash_record_ids(examples), tokens.digests),
        )
        steps["negative_class"] = [self._register_class(item.negative_class) for item in examples]
        return steps

    @cached_property
    def _version_index(self) -> VersionIndex:
        is_entity_scope = self._settings.id_scope == "entity"
        return VersionIndex(self.records.list_label_keys() if is_entity_scope else _NO_KEYS)

    def _get_version_keys(
        self, batch: TokenizedBatch, results: RowResults, rows: Int64Array
    ) -> UInt64Array:
        """Return the key, other than its id's, under which each row may have a record."""
        if self._settings.id_scope == "entity":
            return get_version_key(results.keys[rows], np.array([PREVIOUS_DIGEST]))
        return get_version_key(results.keys[rows], batch.tokens.digests[rows])

    def _get_record_sizes(
        self, batch: TokenizedBatch, results: RowResults, rows: Int64Array
    ) -> Int64Array:
        """Return the bytes that are stored under each row's key and its version key."""
        version_keys = self._get_version_keys(batch, results, rows)
        return self.records.get_record_sizes(results.keys[rows], version_keys)

    def _size_next_update(
        self, batch: TokenizedBatch, results: RowResults, start: int, record_sizes: Int64Array
    ) -> tuple[int, int]:
        """Return the row count of the update at `start`, and an estimate of its trained tokens."""
        is_example = results.kinds[start:] == RowKind.EXAMPLE
        example_tokens = batch.tokens.estimated_token_counts[start:] * is_example
        cumulative_tokens = np.cumsum(example_tokens + record_sizes // _BYTES_PER_TOKEN)
        max_tokens = min(
            MAX_COUNT_ENTRIES_PER_UPDATE * self._tokens_per_entry,
            max(MAX_COUNT_ENTRIES_PER_UPDATE, 2 * self._recent_token_count),
        )
        row_count = int(np.searchsorted(cumulative_tokens, max_tokens))
        if row_count < len(cumulative_tokens):
            # All rows of one message are committed together.
            message_indexes = batch.decoded.message_indexes[start:]
            last_message = message_indexes[row_count]
            row_count = int(np.searchsorted(message_indexes, last_message, side="right"))
        return row_count, int(cumulative_tokens[row_count - 1]) if row_count else 0

    def _run_rows(
        self,
        batch: TokenizedBatch,
        results: RowResults,
        rows: Int64Array,
        record_sizes: Int64Array,
        *,
        is_reapply: bool,
        on_kernel_start: Callable[[], object] | None = None,
    ) -> ModelRun:
        """Apply the id rules to `rows`, run the resulting steps, and serialize changed records."""
        fetched, locations, versions = self._fetch_records(batch, results, rows, record_sizes > 0)
        if batch.restorations:
            version_keys = self._get_version_keys(batch, results, rows)
            fetched = restore_records(batch, results, rows, version_keys, fetched)
        tokens = batch.tokens
        if fetched.records:
            tokens = tokens.concatenate(self._record_tokenizer.tokenize(fetched.features))
        builder = RuleStateBuilder(self._settings, self.model, batch, results, rows, fetched)
        operations = plan_repairs(batch, rows, fetched, builder) if batch.repairs else None
        operation_count = len(rows if operations is None else operations)
        state = builder.build_state(
            tokens.digests, versions, operation_count, is_reapply=is_reapply
        )
        if batch.restorations:
            mark_restored(state.table, fetched.keys[len(locations) :])
        if operations is not None:
            apply_repairs(state, rows, operations)
        elif batch.is_confirmation:
            apply_confirmations(state, rows)
        else:
            apply_rules(state, rows)
        if state.counts[REJECTED_COUNT]:
            self._add_rejection_errors(batch, results, rows)
        builder.register_new_classes(state)
        step_count = state.counts[STEP_COUNT]
        steps = state.steps[:step_count]
        step_rows = state.step_rows[:step_count]

        if batch.is_lookup:  # the label follows its event in the batch, but not in the stream
            steps["action"][steps["action"] == Action.LEARN] = Action.LEARN_LATE
        scores = self.model.run(tokens, steps, on_kernel_start)
        if batch.repairs and batch.restorations:
            # A rebuilt record lacks its negative class, so unlearning leaves its mistake balances.
            restored_rows = len(batch) + np.arange(len(locations), len(fetched.records))
            self.model.evict_residue(tokens, restored_rows)
        if batch.served:
            apply_served_predictions(batch, self.model, steps, step_rows, scores)
        next_sequence_number = apply_scores(
            state, rows, scores, self.records.watermarks.next_sequence_number
        )
        blocks = build_blocks(
            state.table, batch, fetched, builder.dictionaries, self.model.class_names
        )
        if locations.size:
            locations = locations[get_changed_mask(state.table, fetched.keys[: len(locations)])]
        return ModelRun(
            tokens,
            steps,
            step_rows,
            scores,
            blocks,
            locations,
            next_sequence_number,
            fetched.records,
            fetched.keys,
        )

    def _add_rejection_errors(
        self, batch: TokenizedBatch, results: RowResults, rows: Int64Array
    ) -> None:
        for row in rows[results.outcomes[rows] == Outcome.DEAD_LETTERED].tolist():
            if row not in results.errors:
                label = batch.decoded.labels[row] or ""
                results.errors[row] = make_rejection_error(self._settings, label)

    def _fetch_records(
        self, batch: TokenizedBatch, results: RowResults, rows: Int64Array, is_stored: BoolArray
    ) -> tuple[FetchedRecords, StructArray, OtherVersions]:
        """Return the records that `rows` need, their locations, and those that a label replaces.

        `is_stored` tells which of `rows` have a record under their key or their version key.
        """
        stored_rows = rows[is_stored]
        keys = np.concatenate(
            [results.keys[stored_rows], self._get_version_keys(batch, results, stored_rows)]
        )
        other_keys = _NO_KEYS
        if batch.repairs:
            keys = self.records.find_family_keys(results.keys[rows])
        elif len(self._version_index):
            # An event with a record may release a label that waits.
            label_rows = rows[is_stored | (results.kinds[rows] != RowKind.EVENT)]
            other_keys = self._version_index.find_keys(results.keys[label_rows])
            other_keys = other_keys[~np.isin(other_keys, keys)]
        if not (keys.size or other_keys.size):
            return _NO_RECORDS, NO_LOCATIONS, NO_VERSIONS
        records, locations = self.records.fetch_records(np.concatenate([keys, other_keys]))
        features = BytesColumn.from_items(
            [record.features if record.has_features else NO_FEATURES for record in records]
        )
        fetched = FetchedRecords(records, locations["key"].copy(), features)
        if not other_keys.size:
            return fetched, locations, NO_VERSIONS
        self._version_index.remove_keys(other_keys[~np.isin(other_keys, fetched.keys)])
        versions = group_versions(fetched.keys, self._hash_record_ids(records), results.keys)
        return fetched, locations, versions

    def _hash_record_ids(self, records: list[Record]) -> UInt64Array:
        ids = StringColumn.from_items(record.id for record in records)
        return hash_ids(ids, self.records.seed)

    def _register_class(self, name: str | None) -> int:
        return NONE if name is None else self.model.register_class(name)
