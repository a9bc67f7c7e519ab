"""Commits one edit.

The editor holds the commit lock, and stages the new tables and record segments in small requests.
One script then renames them and clears the changelog, so every replica reloads, and none ever sees
a partly edited model. After a crash the staged keys expire, and the edit is read from Kafka again.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from threading import Event, Thread

from msgspec import structs

from stream_nb.errors import RetriableError
from stream_nb.learner.update import PendingUpdate
from stream_nb.model.deltas import ModelDelta
from stream_nb.quality.counters import Counters
from stream_nb.records.edits import EDITS_FIELD, EditState, ModelEdit
from stream_nb.records.segments import LABEL_LOG, LogCleanup
from stream_nb.replication.checkpoint import Checkpoint, Publication, build_checkpoint
from stream_nb.replication.editing.redaction import RecordRedactor
from stream_nb.replication.editing.tables import DroppedFields, merge_class_counts
from stream_nb.replication.editing.weights import edit_weights
from stream_nb.replication.rebase import LOCK_RETRY_SECONDS, Rebaser
from stream_nb.replication.replica import Replica
from stream_nb.store.changelog import PartitionOffset, UnlearningBurst
from stream_nb.store.commit_script import encode_json
from stream_nb.store.staging import StagingArea
from stream_nb.store.weight_checkpoints import (
    BURST_FIELD,
    FIRST_CHECKPOINT_FIELD,
    WeightCheckpoint,
    read_burst,
    read_checkpoints,
)

_LOCK_SECONDS = 10.0
_LOCK_RENEWAL_INTERVAL = 1.0


class ModelEditedError(RetriableError):
    """This worker has committed an edit, and must reload the model."""


def commit_edit(
    replica: Replica,
    rebaser: Rebaser,
    edit: ModelEdit,
    update: PendingUpdate,
    publication: Publication,
    offsets: dict[str, PartitionOffset],
    on_progress: Callable[[], object],
) -> None:
    """Commit `edit` together with `offsets`. Discard `replica` afterwards.

    `update` must have no rows, and `replica` no other uncommitted change.
    """
    store = replica.store
    with closing(StagingArea(store)) as staging:
        with _hold_commit_lock(replica, rebaser, on_progress):
            checkpoint = build_checkpoint(
                replica,
                update,
                publication,
                offsets=offsets,
                cleanup=LogCleanup(),
                counters=Counters(),
            )
            _EditWriter(replica, edit, checkpoint, staging).write_changes()
        if not store.commit(checkpoint.parent_position, checkpoint.script):
            raise RetriableError("The commit lock or a staged key expired during an edit.")


@contextmanager
def _hold_commit_lock(
    replica: Replica, rebaser: Rebaser, on_progress: Callable[[], object]
) -> Iterator[None]:
    """Acquire the lock, bring `replica` up to date, and renew the lock until the block exits."""
    store = replica.store
    has_lock = False
    while not has_lock:
        has_lock = store.read_changelog(replica.position, _LOCK_SECONDS).has_lock
        rebaser.catch_up()
        time.sleep(LOCK_RETRY_SECONDS)
    position = replica.position
    is_finished = Event()

    def renew_lock() -> None:
        with suppress(RetriableError):  # if the lock is lost, the commit is rejected
            while not is_finished.wait(_LOCK_RENEWAL_INTERVAL):
                on_progress()
                if store.read_changelog(position).entries:
                    return
                store.read_changelog(position, _LOCK_SECONDS)

    thread = Thread(target=renew_lock, name="commit-lock", daemon=True)
    thread.start()
    try:
        yield
    finally:
        is_finished.set()
        thread.join()


class _EditWriter:
    """Stages what an edit changes, and adds the commands that apply it to a checkpoint's script."""

    def __init__(
        self, replica: Replica, edit: ModelEdit, checkpoint: Checkpoint, staging: StagingArea
    ) -> None:
        self._replica = replica
        self._checkpoint = checkpoint
        self._script = checkpoint.script
        self._staging = staging
        self._snapshot = replica.store.require_snapshot()
        self._state: EditState = self._snapshot.edits.apply_edit(edit)
        self._dropped_fields = DroppedFields(self._state, replica.model)

    def write_changes(self) -> None:
        state = self._state
        previous_state = self._snapshot.edits
        self._script.set_meta({EDITS_FIELD: encode_json(state)})
        drops_fields = state.dropped_fields != previous_state.dropped_fields
        if drops_fields:
            self._redact_records()
        if drops_fields or state.class_aliases != previous_state.class_aliases:
            class_counts = self._replica.model.get_class_counts()
            merged_counts = merge_class_counts(class_counts, state)
            self._replace_counts(merged_counts)
            self._replace_weights(
                needs_refit=drops_fields or len(merged_counts) < len(class_counts)
            )
        self._script.rename_staged_keys(self._staging.staged_keys)
        self._script.clear_changelog()

    def _redact_records(self) -> None:
        replica = self._replica
        settings = replace(replica.settings, fields=self._state.field_rules)
        redactor = RecordRedactor(replica, settings, self._staging)
        delta = self._checkpoint.record_write.delta
        write = redactor.rewrite_logs(delta.lookup_state or replica.records.lookup_state)
        self._script.add_record_log_write(write)
        self._script.set_meta(
            {
                "marks": encode_json(write.delta.watermarks),
                "lookup": encode_json(write.delta.lookup_state),
            }
        )
        # The combinations of evicted examples were not recounted. Unlearning one that a lookup
        # rebuilds is therefore like unlearning after a token's eviction.
        has_evicted_examples = bool(delta.watermarks.evicted_until[LABEL_LOG])
        evicted_count = max(redactor.evicted_token_count, has_evicted_examples)
        self._script.increment_counters(Counters({("forgotten", "token"): int(evicted_count)}))

    def _replace_counts(self, class_counts: dict[str, int]) -> None:
        model = self._replica.model
        for table in model.dump_tables(self._state.class_aliases):
            if (remaining := self._dropped_fields.filter_table(table)).entries:
                self._staging.stage_table(remaining)
        self._script.replace_tables(self._snapshot.table_names, self._staging.table_names)
        deleted_classes = dict.fromkeys(self._snapshot.class_counts, 0)
        self._script.add_model_delta(ModelDelta(class_counts=deleted_classes | class_counts))
        field_sizes = {
            field: size
            for field, size in model.get_field_sizes().items()
            if not self._dropped_fields.is_dropped(field)
        }
        self._script.set_meta({"tokens": encode_json(field_sizes)})

    def _replace_weights(self, *, needs_refit: bool) -> None:
        """Edit the weights and their checkpoints, which name classes and fields."""
        snapshot = self._snapshot
        store = self._replica.store

        def edit(weights: bytes | None) -> bytes | None:
            return weights and edit_weights(
                weights, self._state, snapshot.class_counts, self._dropped_fields
            )

        self._script.add_model_delta(ModelDelta(weights=edit(snapshot.weights)))
        current = WeightCheckpoint(snapshot.watermarks.next_sequence_number, snapshot.weights)
        checkpoints = read_checkpoints(store) or {FIRST_CHECKPOINT_FIELD: current}
        meta = {
            field: WeightCheckpoint(number, edit(weights)).serialize()
            for field, (number, weights) in checkpoints.items()
        }
        if needs_refit and snapshot.class_counts:
            # A field that gave the label away has left the other fields' weights untrained.
            burst = read_burst(store) or UnlearningBurst()
            meta[BURST_FIELD] = encode_json(
                structs.replace(
                    burst, first_sequence_number=0, requested_refit=burst.requested_refit + 1
                )
            )
        self._script.set_meta(meta)
