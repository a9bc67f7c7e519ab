"""Which waiting labels a commit may evict."""

import time
from threading import Event

from stream_nb.records.lookup_state import LookupOutcome, LookupState, LookupWatermark, OffsetSample
from stream_nb.records.segments import LABEL_LOG
from stream_nb.store.changelog import PartitionOffset
from stream_nb.store.lookup import find_records
from stream_nb.worker import cleanup
from stream_nb.worker.cleanup import CleanupPlanner
from stream_nb.worker.lookup import passes
from tests.learner.streams import make_event, make_example, make_label
from tests.replication.harness import ReplicaHarness, create_model

NOW = int(time.time() * 1000)


def commit_messages(harness, messages, offsets=None):
    planner = CleanupPlanner(harness.replica)
    harness.learn(messages).commit(offsets, planner.plan_cleanup(has_backlog=True).cleanup)
    return planner


def finish_lookup(harness):
    """Commit the watermark of a lookup that has found no event."""
    position = harness.replica.records.watermarks.end_positions[LABEL_LOG]
    outcome = LookupOutcome(LookupWatermark(position, {"t:0": 1000}))
    harness.learn([make_label("last", "a")]).commit(lookup_outcome=outcome)


def fill_label_log(harness, offsets=None):
    for _ in range(4):
        examples = [
            make_example(f"{time.time_ns()}-{index}", "x" * 200, "a") for index in range(50)
        ]
        commit_messages(harness, examples, offsets)


def test_a_waiting_label_outlives_eviction_until_older_messages_have_been_read(stack):
    harness = ReplicaHarness(create_model(stack, remember_size=2**15))
    stack.produce([make_event("unread", "x")], timestamp=NOW - 1000)
    labels = [
        make_label("early", "a") | {"origin": (0, NOW)},
        make_label("orphan", "a") | {"origin": (0, NOW - 2000)},
    ]
    commit_messages(harness, labels)
    finish_lookup(harness)

    fill_label_log(harness)
    assert find_records(harness.replica.store, ["early", "orphan"]).keys() == {"early"}

    fill_label_log(harness, {f"{stack.input}:0": PartitionOffset(1)})
    assert not find_records(harness.replica.store, ["early"])


def test_input_is_throttled_while_labels_that_await_a_lookup_overflow_the_log(stack, monkeypatch):
    monkeypatch.setattr(cleanup, "MAX_EXCESS_BYTES", 2**15)
    harness = ReplicaHarness(create_model(stack, remember_size=2**15))
    fill_label_log(harness)
    is_throttled = []
    for step in range(8):
        labels = [make_label(f"late{step}-{index}", "a") for index in range(100)]
        is_throttled.append(commit_messages(harness, labels).should_throttle([]))

    segments = harness.replica.records.segments[LABEL_LOG].values()
    assert sum(segment.waiting_count for segment in segments) == 800
    assert (is_throttled[0], is_throttled[-1]) == (False, True)

    finish_lookup(harness)
    assert not commit_messages(harness, [make_label("last", "a")]).should_throttle([])
    assert not find_records(harness.replica.store, ["late0-0"])


def test_more_labels_without_an_event_than_one_pass_takes_are_all_looked_up(stack, monkeypatch):
    monkeypatch.setattr(passes, "MAX_PASS_LABELS", 150)
    monkeypatch.setattr(passes, "_MIN_WAIT_SECONDS", 0)
    harness = ReplicaHarness(create_model(stack, remember_size=2**15))
    fill_label_log(harness)
    for step in range(3):
        commit_messages(harness, [make_label(f"{step}-{index}", "a") for index in range(100)])
    records = harness.replica.records
    end_position = records.watermarks.end_positions[LABEL_LOG]

    positions = []
    for _ in range(3):
        result = passes.look_up_labels(harness.replica.settings, Event())
        harness.learn([make_event("other", "x")])
        harness.commit(lookup_outcome=LookupOutcome(result.watermark))
        positions.append(records.lookup_watermark.label_log_position)

    assert positions[0] < positions[1] < positions[2] == end_position


def test_offset_samples_stay_few_and_bound_the_retention():
    max_age = 1600
    state = LookupState({}, False, (OffsetSample(0, 0, {}),))
    for now in range(1, 10_000, 7):
        state = state.add_sample(OffsetSample(now, now, {"t:0": now}), now - 20, max_age)

    assert len(state.samples) < 40
    assert 0 <= now - max_age - state.get_offsets_before(now - max_age)["t:0"] <= max_age / 16
