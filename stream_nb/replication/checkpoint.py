"""Everything that one commit writes, as an immutable value that another thread can apply."""

import time
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from stream_nb.kafka.batch import OutputBatch
from stream_nb.learner.update import PendingUpdate
from stream_nb.native.arrays import Int64Array
from stream_nb.quality.counters import Counters
from stream_nb.quality.daily import select_daily_counters
from stream_nb.records.lookup_state import LookupOutcome
from stream_nb.records.segments import LogCleanup, RecordLogWrite
from stream_nb.replication.offset_samples import advance_lookup_state
from stream_nb.replication.replica import Replica
from stream_nb.store.changelog import (
    ChangelogEntry,
    ChangelogPosition,
    PartitionOffset,
    encode_entry,
    format_cursors,
    generate_id,
)
from stream_nb.store.commit_script import CommitScriptBuilder, encode_json
from stream_nb.store.daily_totals import add_daily_counters, get_day_cursor
from stream_nb.store.record_times import build_time_marks

_MIN_CHANGELOG_BYTES = 8 * 2**20
_MAX_CHANGELOG_BYTES = 64 * 2**20


@dataclass(frozen=True, slots=True)
class Publication:
    """The Kafka phase of a commit. A rebase does not change it."""

    outputs: list[OutputBatch]
    group_offsets: dict[str, int]
    #: The consumer group's generation when the input was read.
    group_metadata: Any
    instance_id: str
    #: Of the input messages, in milliseconds, for the latency metric.
    timestamps: Int64Array
    #: One example for each reason code, for the log.
    dead_letter_details: dict[str, str]


@dataclass(frozen=True, slots=True)
class Checkpoint:
    publication: Publication
    #: Redis applies `script` only if this is its newest commit.
    parent_position: ChangelogPosition
    script: CommitScriptBuilder
    position: ChangelogPosition
    record_write: RecordLogWrite
    offsets: dict[str, PartitionOffset]
    counters: Counters
    cursors: dict[str, int]


def build_checkpoint(
    replica: Replica,
    update: PendingUpdate,
    publication: Publication,
    *,
    offsets: dict[str, PartitionOffset],
    cleanup: LogCleanup,
    counters: Counters,
    lookup_outcome: LookupOutcome | None = None,
    cursors: dict[str, int] | None = None,
) -> Checkpoint:
    """Return the commit of `update` on top of the replica's position, which does not advance."""
    model_delta = replica.model.build_delta()
    now = time.time()
    daily_counters = select_daily_counters(counters)
    cursors = (cursors or {}) | get_day_cursor(daily_counters, now)
    record_write = replica.learner.prepare_record_write(update, cleanup, now)
    if lookup_state := advance_lookup_state(replica, offsets, lookup_outcome, now):
        delta = replace(record_write.delta, lookup_state=lookup_state)
        record_write = replace(record_write, delta=delta)
    counters = counters.copy()
    counters["forgotten", "token"] = model_delta.evicted_tokens
    counters["forgotten", "field"] = model_delta.evicted_fields
    counters["forgotten", "id"] = record_write.evicted_record_count

    burst, history_meta = replica.weight_history.prepare_commit(
        update, model_delta, record_write.delta.watermarks.next_sequence_number
    )

    parent = replica.position
    entry = ChangelogEntry(
        generate_id(),
        parent.commit_id,
        model_delta,
        record_write.delta,
        offsets,
        update.first_sequence_number,
        update.get_unlearned_keys(),
        burst=burst,
        cursors=cursors,
    )
    encoded_entry = encode_entry(entry)
    position = ChangelogPosition(entry.commit_id, parent.byte_offset + len(encoded_entry))

    meta = {
        "stamp": position.commit_id,
        "position": str(position.byte_offset),
        "marks": encode_json(record_write.delta.watermarks),
        **format_cursors(cursors),
    }
    if offsets and any(count for key, count in counters.items() if key[0] == "outcome"):
        meta["message_at"] = f"{now:.3f}"
    if lookup_state:
        meta["lookup"] = encode_json(lookup_state)
    if model_delta.tables:
        meta["tokens"] = encode_json(replica.model.get_field_sizes())
    script = CommitScriptBuilder(replica.store.keys)
    script.set_meta(meta | history_meta)
    script.add_model_delta(model_delta)
    script.add_record_log_write(record_write)
    script.append_time_marks(build_time_marks(replica.records.segments, record_write.delta))
    script.set_offsets(offsets)
    script.increment_counters(counters)
    add_daily_counters(script, daily_counters, replica.cursors, now)
    if update.has_forget_repair:
        script.clear_changelog()  # its entries name tokens; other replicas reload instead
    else:
        retention_bytes = replica.settings.remember_size // 8
        retention_bytes = min(max(retention_bytes, _MIN_CHANGELOG_BYTES), _MAX_CHANGELOG_BYTES)
        script.append_changelog(encoded_entry, position.byte_offset, retention_bytes)
    return Checkpoint(
        publication, parent, script, position, record_write, offsets, counters, cursors
    )
