import time
from collections import deque
from concurrent.futures import Future

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stream_nb.errors import RetriableError
from stream_nb.learner.learner import Learner
from stream_nb.learner.offline import OfflineLearner
from stream_nb.native.columns import StringColumn
from stream_nb.records.index import hash_ids
from stream_nb.records.record_store import RecordStore
from stream_nb.records.segments import EVENT_LOG, LABEL_LOG, InMemoryRecordLog, LogCleanup
from stream_nb.settings import Settings
from tests.learner.streams import any_message, decode_messages, make_event, make_example, make_label


class PipelineHarness:
    """A learner whose writes stay in flight until `commit_oldest_write` is called."""

    def __init__(self):
        offline_learner = OfflineLearner(Settings())
        self.model = offline_learner.model
        self.records = RecordStore(Settings(), self._read_ranges, seed=0)
        self.in_flight = deque()
        self.requested_ranges = []
        self._tokenize_batch = offline_learner.tokenize_batch
        self._learner = Learner(Settings(), self.model, self.records)
        self._record_log = InMemoryRecordLog()

    def _read_ranges(self, ranges):
        self.requested_ranges += ranges
        return self._record_log.read_ranges(ranges)

    def learn_messages(self, messages, future=None):
        [update] = self._learner.process(self._tokenize_batch(*decode_messages(messages)))
        write = self._learner.prepare_record_write(update, LogCleanup(), 0)
        future = future or Future()
        self.records.apply_delta(write.delta)
        self.records.track_in_flight(write, future)
        self.in_flight.append((write, future))
        return update

    def commit_oldest_write(self):
        write, future = self.in_flight.popleft()
        self._record_log.apply_write(write)
        future.set_result(None)


def learn_in_batches(learner, messages):
    for start in range(0, len(messages), 50):
        list(learner.learn(*decode_messages(messages[start : start + 50])))


def compute_keys(*ids):
    return hash_ids(StringColumn.from_items(ids), seed=0)


def get_ids(records):
    return [record.id for record in records]


def test_unlabeled_events_evict_only_unlabeled_events():
    learner = OfflineLearner(Settings(remember_size=40_000))
    learn_in_batches(learner, [make_example("learned", "x", "yes"), make_label("early", "no")])
    learn_in_batches(learner, [make_event(f"e{index}", "x") for index in range(5000)])
    records = learner.learner.records

    assert sum(segment.size for segment in records.segments[EVENT_LOG].values()) <= 20_000
    assert records.get_retention_seconds(time.time()) < 60
    assert records.get_retention_seconds(time.time(), LABEL_LOG) > 60

    later_messages = [
        make_example("learned", "x", "yes"),
        make_event("early", "x"),
        make_label("e0", "evicted"),
        make_label("e4999", "retained"),
    ]
    learn_in_batches(learner, later_messages)

    assert learner.model.get_class_counts() == {"yes": 1, "no": 1, "retained": 1}


def test_segments_expire_by_age():
    learner = OfflineLearner(Settings(remember=3600))
    learn_in_batches(learner, [make_event("e1", "x"), make_label("e2", "yes")])
    records = learner.learner.records

    assert records.find_expired_segments(time.time() + 3500) == []
    expired_segments = records.find_expired_segments(time.time() + 3700)
    assert [segment.log for segment in expired_segments] == [EVENT_LOG, LABEL_LOG]


@given(st.lists(st.lists(any_message, min_size=1, max_size=8), max_size=8), st.integers(1, 3))
def test_in_flight_writes_count_as_stored(batches, max_in_flight):
    reference = OfflineLearner(Settings())
    harness = PipelineHarness()
    for messages in batches:
        [expected_update] = reference.learn(*decode_messages(messages))
        update = harness.learn_messages(messages)
        if len(harness.in_flight) > max_in_flight:
            harness.commit_oldest_write()

        assert update.results.outcomes.tolist() == expected_update.results.outcomes.tolist()
    assert harness.model.get_class_counts() == reference.model.get_class_counts()


def test_record_whose_erasure_is_in_flight_is_not_fetched():
    learner = OfflineLearner(Settings())
    learn_in_batches(learner, [make_event("e1", "x")])
    records = learner.learner.records
    [_], locations = records.fetch_records(compute_keys("e1"))

    records.track_in_flight(
        records.prepare_write([], locations, LogCleanup(), 0, time.time()), Future()
    )

    assert records.fetch_records(compute_keys("e1"))[0] == []


def test_record_is_read_from_storage_only_after_its_write_has_succeeded():
    harness = PipelineHarness()
    harness.learn_messages([make_event("e1", "x")])

    assert get_ids(harness.records.fetch_records(compute_keys("e1"))[0]) == ["e1"]
    assert harness.requested_ranges == []

    harness.commit_oldest_write()

    assert get_ids(harness.records.fetch_records(compute_keys("e1"))[0]) == ["e1"]
    assert len(harness.requested_ranges) == 1


def test_segment_scan_waits_for_in_flight_writes():
    harness = PipelineHarness()

    class CommitOnWaitFuture(Future):
        def result(self, timeout=None):
            harness.commit_oldest_write()
            return super().result(timeout)

    harness.learn_messages([make_label("early", "yes")], CommitOnWaitFuture())
    harness.learn_messages([make_event("early", "x")], CommitOnWaitFuture())
    [segment] = harness.records.segments[LABEL_LOG].values()

    assert [record.is_learned for record in harness.records.read_segment(segment)] == [True]


def test_failed_write_is_still_served_by_key_and_fails_a_segment_scan():
    harness = PipelineHarness()
    future = Future()
    harness.learn_messages([make_event("e1", "x")], future)

    future.set_exception(RetriableError("The commit was rejected."))

    assert get_ids(harness.records.fetch_records(compute_keys("e1"))[0]) == ["e1"]
    with pytest.raises(RetriableError, match="rejected"):
        harness.records.read_latest_events(1)


def test_newest_records_are_read_without_reading_their_whole_segment():
    harness = PipelineHarness()
    example_ids = [f"e{index}" for index in range(5000)]
    examples = [make_example(id, "x", "yes") for id in example_ids]
    harness.learn_messages([*examples, make_event("long", "x" * 100_000), make_event("last", "x")])
    harness.commit_oldest_write()
    records = harness.records

    assert get_ids(records.read_recent_examples(32)) == example_ids[-32:]
    bytes_read = sum(byte_range.size for byte_range in harness.requested_ranges)
    assert bytes_read < records.watermarks.end_positions[LABEL_LOG] / 4
    assert get_ids(records.read_recent_examples(5000)) == example_ids
    assert get_ids(records.read_latest_events(3)) == ["last", "long"]
