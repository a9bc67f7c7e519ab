"""Advances a model's `LookupState` with a commit."""

from stream_nb.records.lookup_state import LookupOutcome, LookupState, OffsetSample
from stream_nb.records.segments import LABEL_LOG
from stream_nb.replication.replica import Replica
from stream_nb.store.changelog import PartitionOffset


def advance_lookup_state(
    replica: Replica, offsets: dict[str, PartitionOffset], outcome: LookupOutcome | None, now: float
) -> LookupState | None:
    """Return the state after the commit of `offsets` and `outcome`, or None if it is unchanged."""
    records = replica.records
    max_age_seconds = replica.settings.remember
    end_position = records.watermarks.end_positions[LABEL_LOG]
    state = records.lookup_state
    if state is None:
        sample = _take_sample(replica)
        # A new model has cursors only if it learns sent rows, which may precede its offsets.
        has_unknown_history = replica.position.byte_offset > 0 or bool(
            replica.cursors and sample.offsets
        )
        state = LookupState(sample.offsets, has_unknown_history, (sample,))
    elif state.is_sample_due(
        end_position, replica.settings.remember_size // 2, now, max_age_seconds
    ):
        sample = _take_sample(replica)
        if sample.written_at > state.samples[-1].written_at:
            segments = records.segments[LABEL_LOG].values()
            evicted_position = min((segment.start for segment in segments), default=end_position)
            state = state.add_sample(sample, evicted_position, max_age_seconds)
    if reset_names := [
        name for name in offsets if _is_reset(replica.offsets.get(name), offsets[name])
    ]:
        state = state.reset_partitions(reset_names)
    if outcome is not None:
        state = state.add_outcome(outcome)
    return None if state is records.lookup_state else state


def _take_sample(replica: Replica) -> OffsetSample:
    watermarks = replica.records.watermarks
    write_times = [
        segment.written_at for segments in replica.records.segments for segment in segments.values()
    ]
    return OffsetSample(
        max(*write_times, *watermarks.evicted_until),
        watermarks.end_positions[LABEL_LOG],
        {name: offset.next_offset for name, offset in replica.offsets.items()},
    )


def _is_reset(previous: PartitionOffset | None, current: PartitionOffset) -> bool:
    if previous is None:
        return False
    is_recreated = len({previous.topic_id, current.topic_id} - {""}) > 1
    return is_recreated or current.next_offset < previous.next_offset
