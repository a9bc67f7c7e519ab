"""Replicas of one model that contend for a real Redis, without Kafka."""

from contextlib import closing
from itertools import count

import pytest
import redis

from stream_nb.errors import RetriableError
from stream_nb.replication import rebase
from stream_nb.store.client import ModelStore
from tests.faults.harness import read_count_entries
from tests.faults.instrumentation import dump_replica
from tests.learner.streams import make_example, make_retraction
from tests.replication.harness import ReplicaHarness, create_model
from tests.support import wait_until


def test_slow_worker_is_not_starved_by_a_fast_one(stack, cleanup, monkeypatch):
    monkeypatch.setattr(rebase, "COMMIT_LOCK_SECONDS", 0.02)
    settings = create_model(stack)
    lock_key = stack.get_key("turn")
    slow_worker = ReplicaHarness(settings).learn([make_example("first", "x", "other")]).commit()
    store_without_lock = cleanup.enter_context(closing(ModelStore(settings)))
    original_commit = slow_worker.replica.store.commit
    attempts = count(1)

    def commit_slowly(parent_position, script):
        """Act as if it took 1 s to prepare: a shorter lock expires, and a fast worker commits."""
        attempt = next(attempts)
        assert attempt < 12, "The slow worker is starved"
        if stack.redis.pttl(lock_key) < 1000:
            wait_until(lambda: not stack.redis.exists(lock_key), "the commit lock to expire")
            ReplicaHarness(settings).learn([make_example(f"f{attempt}", "x", "fast")]).commit()
        else:
            assert not store_without_lock.commit(parent_position, script)
        return original_commit(parent_position, script)

    monkeypatch.setattr(slow_worker.replica.store, "commit", commit_slowly)
    slow_worker.learn([make_example("s", "x", "slow")]).commit()

    assert stack.read_class_counts()["slow"] == 1
    assert stack.read_class_counts()["fast"] >= 1


def test_commit_lock_of_a_dead_worker_expires(stack):
    settings = create_model(stack)
    dead_replica = ReplicaHarness(settings).replica
    assert dead_replica.store.read_changelog(dead_replica.position, lock_seconds=0.2).has_lock
    assert stack.redis.pttl(stack.get_key("turn")) != -1

    ReplicaHarness(settings).learn([make_example("a", "x", "yes")]).commit()

    assert stack.read_class_counts() == {"yes": 1}


def test_replica_that_loads_while_another_commits_equals_redis(stack, monkeypatch):
    settings = create_model(stack)
    writer = ReplicaHarness(settings)
    example_count = 50_000  # Enough for a table of several pages.
    for start in range(0, example_count, 5000):
        indexes = range(start, start + 5000)
        writer.learn([make_example(f"{index}", f"v{index}", "yes") for index in indexes]).commit()
    original_read = ModelStore.read_changelog
    unretracted_indexes = count()
    cursors = []

    def commit_after_each_page(store, position, lock_seconds=0, table_name=None, cursor=0):
        page = original_read(store, position, lock_seconds, table_name, cursor)
        if table_name is not None:
            cursors.append(cursor)
            indexes = [next(unretracted_indexes) for _ in range(100)]
            retractions = [make_retraction(f"{index}") for index in indexes]
            examples = [
                make_example(f"new{index}", f"v{-index % example_count}", "no") for index in indexes
            ]
            writer.learn([*retractions, *examples]).commit()
        return page

    monkeypatch.setattr(ModelStore, "read_changelog", commit_after_each_page)
    _, class_counts, count_entries = dump_replica(ReplicaHarness(settings).replica)

    assert any(cursors)
    assert class_counts == stack.read_class_counts()
    assert count_entries == read_count_entries(stack.redis, stack)


def test_commit_is_rejected_by_a_different_history_of_the_same_length(stack):
    settings = create_model(stack)
    binary_client = redis.Redis.from_url(stack.redis_url)
    key_pattern = stack.get_key("*")
    stale_worker = ReplicaHarness(settings)
    dumps = {key: binary_client.dump(key) for key in binary_client.keys(key_pattern)}
    for index in range(5):
        stale_worker.learn([make_example(f"a{index}", "x", "one")]).commit()

    binary_client.delete(*binary_client.keys(key_pattern))
    for key, dump in dumps.items():
        binary_client.restore(key, 0, dump)
    current_worker = ReplicaHarness(settings)
    for index in range(5):
        current_worker.learn([make_example(f"b{index}", "x", "two")]).commit()

    with pytest.raises(RetriableError, match="older state"):
        stale_worker.learn([make_example("c", "x", "one")]).commit()
    assert stack.read_class_counts() == {"two": 5}
