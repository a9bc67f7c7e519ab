import uuid
from collections import Counter
from concurrent.futures import Future

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from stream_nb.errors import FatalError, RetriableError
from stream_nb.records.segments import LABEL_LOG
from stream_nb.store.changelog import ChangelogGapError, PartitionOffset
from stream_nb.store.client import ModelStore
from tests.learner.streams import (
    any_class,
    count_expected_examples,
    make_event,
    make_example,
    make_label,
    make_retraction,
)
from tests.replication.harness import ReplicaHarness, create_model

any_id = st.sampled_from("123")
conflicting_message = st.one_of(
    any_id.map(lambda id: make_event(id, f"v{id}")),
    st.builds(lambda id, label: make_example(id, f"v{id}", label), any_id, any_class),
    st.builds(make_label, any_id, any_class),
    st.builds(make_retraction, any_id),
)
#: Each item is a worker's index and its next batch.
any_schedule = st.lists(
    st.tuples(st.integers(0, 2), st.lists(conflicting_message, min_size=1, max_size=4)), max_size=12
)


def read_tables(stack, model_name):
    prefix = f"stream-nb:{{{model_name}}}:"
    table_names = stack.redis.smembers(prefix + "tables")
    return {name: stack.redis.hgetall(prefix + name) for name in table_names}


def read_counts(stack, model_name):
    return {
        tuple(entry_name.split("\t")): int(count)
        for table_name, entries in read_tables(stack, model_name).items()
        if table_name.startswith("counts:")
        for entry_name, count in entries.items()
    }


@settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(any_schedule)
def test_workers_that_race_for_the_same_ids_count_each_once(stack, schedule):
    model_settings = create_model(stack, model=f"{stack.model}.{uuid.uuid4().hex}")
    workers = [ReplicaHarness(model_settings) for _ in range(3)]
    uncommitted = set()
    sent = []
    for worker_index, messages in schedule:
        if worker_index in uncommitted:
            workers[worker_index].commit()
        batch = [
            message | {"origin": (worker_index, timestamp)}
            for timestamp, message in enumerate(messages, len(sent))
        ]
        workers[worker_index].learn(batch)
        uncommitted.add(worker_index)
        sent += batch
    for worker_index in uncommitted:
        workers[worker_index].commit()

    expected = count_expected_examples(sent)
    assert read_counts(stack, model_settings.model) == expected
    for worker in workers:
        worker.replica.catch_up()
        class_counts = worker.replica.model.get_class_counts()
        assert class_counts == Counter(label for _, label in expected.elements())
    workers[0].learn([make_retraction(id) | {"origin": (3, 999)} for id in "123"]).commit()
    assert read_tables(stack, model_settings.model) == {}


def test_loaded_and_following_replicas_predict_as_the_one_that_learned(stack):
    model_settings = create_model(stack)
    leader = ReplicaHarness(model_settings)
    follower = ReplicaHarness(model_settings)
    for start in range(0, 3000, 500):
        examples = [
            make_example(str(index), f"v{index % 7}", f"c{index % 7 * index // 1000 % 3}")
            for index in range(start, start + 500)
        ]
        leader.learn(examples).commit()
        follower.replica.catch_up()

    expected = pytest.approx(leader.predict_probabilities("v3"), abs=1e-5)
    assert ReplicaHarness(model_settings).predict_probabilities("v3") == expected
    assert follower.predict_probabilities("v3") == expected


def test_labels_erase_their_events_and_keep_the_others_and_every_newline(stack):
    worker = ReplicaHarness(create_model(stack))
    worker.learn([make_event(str(index), "x" * 100 * index) for index in range(30)]).commit()
    lines = stack.redis.get(stack.get_key("ids:events:0")).splitlines()
    labeled = [29, 0, 1, 2, 4, 20, 22, 21]

    worker.learn([make_label(str(index), "yes") for index in labeled]).commit()

    expected = [" " * len(line) if index in labeled else line for index, line in enumerate(lines)]
    assert stack.redis.get(stack.get_key("ids:events:0")) == "\n".join([*expected, ""])
    assert stack.read_class_counts() == {"yes": len(labeled)}


def test_label_whose_event_is_in_an_in_flight_commit_is_not_read_as_waiting(stack):
    worker = ReplicaHarness(create_model(stack))
    worker.learn([make_label("early", "yes")]).commit().learn([make_event("early", "x")])
    checkpoint = worker.build_checkpoint()
    worker.rebaser.mark_committed(checkpoint)

    class CommitWhenAwaited(Future):
        def result(self, timeout=None):
            if not self.done():
                store = worker.replica.store
                self.set_result(store.commit(checkpoint.parent_position, checkpoint.script))
            return super().result(timeout)

    records = worker.replica.records
    records.track_in_flight(checkpoint.record_write, CommitWhenAwaited())
    [segment] = records.segments[LABEL_LOG].values()

    assert [record.is_learned for record in records.read_segment(segment)] == [True]


def test_commit_is_rejected_once_another_worker_has_advanced_the_offset(stack):
    model_settings = create_model(stack)
    stale_owner = ReplicaHarness(model_settings)
    new_owner = ReplicaHarness(model_settings)
    stale_owner.rebaser.set_owned_partitions(["t:0"])
    stale_owner.learn([make_example("a", "x", "yes")])
    new_owner.learn([make_example("b", "x", "yes")]).commit({"t:0": PartitionOffset(1)})

    with pytest.raises(RetriableError, match="t:0"):
        stale_owner.commit({"t:0": PartitionOffset(1)})
    assert stack.read_class_counts() == {"yes": 1}


def test_replica_detects_a_gap_in_the_changelog(stack):
    model_settings = create_model(stack)
    lagging = ReplicaHarness(model_settings)
    leader = ReplicaHarness(model_settings)
    leader.learn([make_example("a", "x", "yes")]).commit().learn([make_label("a", "no")]).commit()
    stack.redis.xtrim(stack.get_key("log"), 1, approximate=False)

    with pytest.raises(ChangelogGapError):
        lagging.replica.catch_up()


def test_key_of_another_type_stops_a_commit_before_its_first_write(stack):
    worker = ReplicaHarness(create_model(stack))
    stack.redis.set(stack.get_key("log"), "something else")
    meta = stack.redis.hgetall(stack.get_key("meta"))

    with pytest.raises(FatalError, match="log is a string"):
        worker.learn([make_example("a", "x", "yes")]).commit()
    assert stack.read_class_counts() == {}
    assert stack.redis.hgetall(stack.get_key("meta")) == meta


@pytest.mark.parametrize("version", ["99", "banana", None])
def test_newer_or_unknown_format_is_rejected(stack, version):
    meta = {"format": version} if version else {"other": 1}
    stack.redis.hset(stack.get_key("meta"), mapping=meta)

    with pytest.raises(FatalError, match=f"format version {version or 'unknown'}"):
        ModelStore(stack.build_settings()).read_snapshot()
