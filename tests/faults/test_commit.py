"""One failure at a time, at a known step of a commit."""

import signal

import pytest
from confluent_kafka import ConsumerGroupTopicPartitions

from tests.faults.harness import AuditReport
from tests.faults.instrumentation import (
    BATCH_SIZE_VARIABLE,
    GROUP_OFFSETS_TIMEOUT_VARIABLE,
    PIPELINED_STEP,
)
from tests.faults.instrumented_worker import InstrumentedWorker
from tests.faults.proxy import CommitFault, RedisProxy
from tests.learner.streams import make_event, make_example, make_label
from tests.replication.harness import ReplicaHarness


def read_group_offsets(stack):
    request = [ConsumerGroupTopicPartitions(stack.build_settings().group_id)]
    [future] = stack.admin.list_consumer_group_offsets(request).values()
    return {
        f"{partition.topic}:{partition.partition}": partition.offset
        for partition in future.result().topic_partitions
    }


def read_stored_offset(stack):
    return int(stack.redis.hget(stack.get_key("offsets"), f"{stack.input}:0").split()[0])


def read_predicted_ids(stack, min_count=0):
    return [prediction["id"] for prediction in stack.read_predictions(min_count)]


def crash_and_recover(stack, step, *, label_shares_batch=True):
    """Kill a worker in the commit of one event, label that event, and return the next worker."""
    crashing = InstrumentedWorker(stack).wait_until_ready()
    stack.produce([make_example("a", "x", "yes"), make_example("b", "y", "no")])
    crashing.wait_until_committed(2)
    crashing.set_breakpoint(step, signal.SIGKILL)
    stack.produce([make_event("e", "x")])
    assert crashing.process.wait(60) == -signal.SIGKILL
    if label_shares_batch:
        stack.produce([make_label("e", "yes")])
    successor = InstrumentedWorker(stack)
    if not label_shares_batch:
        successor.wait_until(lambda: read_stored_offset(stack) == 3)
        stack.produce([make_label("e", "yes")])
    successor.wait_until(lambda: successor.get_metric("messages_total", outcome="learned"))
    assert read_predicted_ids(stack, 1) == ["e"]
    assert stack.read_class_counts() == {"yes": 2, "no": 1}
    return successor


def test_crash_before_kafka_commits_has_the_batch_processed_again(stack):
    successor = crash_and_recover(stack, "offsets-sent")

    assert successor.get_metric("messages_total", outcome="predicted") == 1
    assert successor.get_metric("scored_total") == 1


@pytest.mark.parametrize("label_shares_batch", [True, False])
def test_crash_between_kafka_and_redis_has_the_batch_replayed(stack, label_shares_batch):
    successor = crash_and_recover(stack, "between", label_shares_batch=label_shares_batch)

    # The served prediction was lost with the worker, and no other is scored instead.
    assert successor.get_metric("messages_total", outcome="predicted") == 0
    assert successor.get_metric("scored_total") == 0


@pytest.mark.parametrize("fault", CommitFault)
def test_commit_with_an_unknown_result_is_applied_once(make_harness, start_redis, cleanup, fault):
    server = start_redis()
    proxy = RedisProxy(server.port)
    cleanup.callback(proxy.close)
    harness = make_harness("--redis", proxy.url, redis_url=server.url)
    [worker] = harness.start_workers()
    harness.send_messages(100)
    harness.wait_until_caught_up()

    injected = proxy.inject_fault(fault)
    harness.wait_until(injected.is_set, "the failed commit")

    assert harness.audit() == AuditReport()
    assert worker.get_metric("recoveries_total") >= 1


@pytest.mark.parametrize(
    ("step", "expected_log"),
    [
        ("before-kafka", "Kafka failed while publishing"),
        ("between", "Another worker has committed"),
    ],
)
def test_stalled_worker_is_fenced_when_it_resumes(stack, step, expected_log):
    stalled = InstrumentedWorker(stack).wait_until_ready()
    stalled.set_breakpoint(step, signal.SIGSTOP)
    stack.produce([make_example("a", "x", "stale"), make_event("e", "x")])
    stalled.wait_until(lambda: stalled.is_suspended)
    stack.produce([make_label("a", "corrected")])
    new_owner = InstrumentedWorker(stack)
    new_owner.wait_until(lambda: stack.read_class_counts() == {"corrected": 1})

    stalled.resume()
    stalled.wait_until(
        lambda: expected_log in stalled.read_log() and stalled.is_ready, "the fencing", timeout=30
    )

    assert stack.read_class_counts() == {"corrected": 1}
    assert read_predicted_ids(stack, 1) == ["e"]


def test_new_partition_owner_waits_for_the_open_transaction_of_a_stalled_worker(stack):
    long_timeout = {"STREAM_NB_KAFKA_PRODUCER_TRANSACTION_TIMEOUT_MS": "60000"}
    stalled = InstrumentedWorker(stack, env=long_timeout).wait_until_ready()
    stalled.set_breakpoint("offsets-sent", signal.SIGSTOP)
    stack.produce([make_event("e", "x")])
    stalled.wait_until(lambda: stalled.is_suspended)
    new_owner = InstrumentedWorker(stack, env={GROUP_OFFSETS_TIMEOUT_VARIABLE: "1.5"})

    # Once it has requested the group's offsets, it has either timed out or proceeded.
    new_owner.wait_until(
        lambda: (
            "reading the group's offsets" in new_owner.read_log()
            or new_owner.get_metric("messages_total")
        )
    )
    stalled.resume()  # its offsets have already passed the fencing, so its transaction commits
    stack.produce([make_event("last", "x")])

    new_owner.wait_until(lambda: "last" in read_predicted_ids(stack))
    assert read_predicted_ids(stack) == ["e", "last"]


def test_idle_workers_detect_an_old_snapshot_and_replay_the_gap(make_harness, start_redis):
    server = start_redis()
    harness = make_harness(partitions=2, redis_url=server.url)
    workers = harness.start_workers(2)
    harness.send_messages(2000)
    harness.wait_until_caught_up()
    harness.redis.save()
    harness.send_messages(2000)
    assert harness.audit() == AuditReport()

    # Suspended workers see no outage, so only the commit ids can reveal the rollback.
    for worker in workers:
        worker.suspend()
    server.kill()
    server.start()
    assert harness.read_offsets().total() == 2000
    for worker in workers:
        worker.resume()

    assert harness.audit() == AuditReport()
    message_count = sum(worker.get_metric("messages_total") for worker in workers)
    assert message_count == harness.stream.sent_count


def test_replay_never_lowers_the_groups_offsets(make_stack, start_redis):
    server = start_redis()
    stack = make_stack(redis_url=server.url)
    # A small record store makes the batches small.
    worker = InstrumentedWorker(stack, "--remember-size", "4MiB").wait_until_ready()
    stack.redis.save()
    stack.produce(
        [make_event(f"e{index}", "x") | {"padding": "p" * 100_000} for index in range(20)]
    )
    worker.wait_until_committed(20)

    worker.set_breakpoint("after-redis", signal.SIGKILL)
    server.kill()
    server.start()
    assert worker.process.wait(60) == -signal.SIGKILL

    assert read_stored_offset(stack) < 20
    assert read_group_offsets(stack) == {f"{stack.input}:0": 20}


def test_pipelined_batch_that_redis_rejects_is_not_reported_as_committed(make_harness):
    harness = make_harness(env={BATCH_SIZE_VARIABLE: "2000"})
    harness.send_messages(30_000)
    harness.flush()
    worker = harness.add_worker()
    worker.set_breakpoint(PIPELINED_STEP, signal.SIGSTOP)
    harness.wait_until(lambda: worker.is_suspended, "a pipelined commit", messages_per_poll=0)

    ReplicaHarness(harness.stack.build_settings()).learn([make_event("other", "x")]).commit()
    worker.resume()

    assert harness.audit() == AuditReport()
    assert "Redis changed while this worker was the model's only writer" in worker.read_log()
    # The rejected batch had been published, so it was replayed without outputs.
    assert worker.get_metric("messages_total") < harness.stream.sent_count
