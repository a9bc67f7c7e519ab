"""The offsets in Redis, the group's offsets and the topic's contents are inconsistent."""

import pytest
from confluent_kafka import ConsumerGroupTopicPartitions, TopicPartition

from tests.faults.instrumented_worker import InstrumentedWorker
from tests.learner.streams import make_event, make_example
from tests.support import wait_until

FIRST_MESSAGES = [make_example("a", "x", "yes"), make_event("e1", "x")]
LATER_MESSAGES = [make_example("b", "y", "no"), make_event("e2", "y")]


@pytest.fixture
def worker(stack):
    """A worker that has committed FIRST_MESSAGES."""
    stack.produce(FIRST_MESSAGES)
    worker = InstrumentedWorker(stack).wait_until_ready()
    worker.wait_until_committed(2)
    return worker


def assert_new_worker_resumes(stack, *options):
    """Return a new worker that has committed LATER_MESSAGES, with nothing processed twice."""
    worker = InstrumentedWorker(stack, *options)
    worker.wait_until_committed(2)
    assert stack.read_class_counts() == {"yes": 1, "no": 1}
    assert [prediction["id"] for prediction in stack.read_predictions(2)] == ["e1", "e2"]
    assert worker.get_metric("messages_total") == 2
    return worker


def assert_exits_with_error(worker, *expected_phrases):
    status, last_line = worker.wait_for_exit()
    assert status == 1
    for phrase in expected_phrases:
        assert phrase in last_line


def test_wiped_redis_stops_workers_until_rebuild_replays_the_input(stack, worker):
    stack.redis.delete(*stack.redis.keys(stack.get_key("*")))

    for stopping_worker in (worker, InstrumentedWorker(stack)):
        assert_exits_with_error(stopping_worker, "--rebuild")
    assert not stack.redis.keys(stack.get_key("*"))
    stack.produce(LATER_MESSAGES)
    assert_new_worker_resumes(stack, "--rebuild")


def test_redis_with_another_model_of_the_same_name_stops_the_worker(stack, worker):
    worker.stop()
    stack.redis.hset(stack.get_key("meta"), "instance", "another")

    assert_exits_with_error(InstrumentedWorker(stack), "--redis is wrong")


@pytest.mark.parametrize("offset", [None, 0, 4], ids=["expired", "to earliest", "to latest"])
def test_worker_warns_and_resumes_from_redis_when_the_group_offsets_change(stack, worker, offset):
    worker.stop()
    stack.produce(LATER_MESSAGES)
    group_id = stack.build_settings().group_id
    if offset is None:
        futures = stack.admin.delete_consumer_groups([group_id])
    else:
        reset = ConsumerGroupTopicPartitions(group_id, [TopicPartition(stack.input, 0, offset)])
        futures = stack.admin.alter_consumer_group_offsets([reset])
    futures[group_id].result()

    assert "Following Redis" in assert_new_worker_resumes(stack).read_log()


def test_messages_deleted_unread_stop_the_worker_until_the_gap_is_accepted(stack, worker):
    worker.stop()
    deleted_messages = [make_example(f"deleted{index}", "x", "deleted") for index in range(3)]
    stack.produce(deleted_messages + LATER_MESSAGES)
    for deletion in stack.admin.delete_records([TopicPartition(stack.input, 0, 5)]).values():
        deletion.result()

    assert_exits_with_error(InstrumentedWorker(stack), "messages 2 to 4", "--accept-gap")
    assert_new_worker_resumes(stack, "--accept-gap")


def test_recreated_topic_stops_the_worker_until_the_gap_is_accepted(stack, worker):
    worker.stop()
    stack.admin.delete_topics([stack.input])[stack.input].result()
    wait_until(lambda: stack.input not in stack.admin.list_topics(timeout=30).topics)
    stack.create_topic("events")
    stack.produce(LATER_MESSAGES)  # The end offset is as before, so only the topic id differs.

    assert_exits_with_error(InstrumentedWorker(stack), "recreated", "--accept-gap")
    assert_new_worker_resumes(stack, "--accept-gap")
