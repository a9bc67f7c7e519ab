"""A server is unavailable, full or misconfigured. The worker waits or exits, and logs the cause."""

import re
import signal
from threading import Event

import pytest

from stream_nb.errors import RetriableError
from stream_nb.kafka import output_producer
from tests.faults.harness import AuditReport
from tests.faults.instrumented_worker import InstrumentedWorker

MIB = 2**20


def start_active_worker(harness):
    """Start a worker, and return it once it has committed 500 messages."""
    [worker] = harness.start_workers()
    harness.send_messages(500)
    harness.wait_until_caught_up()
    return worker


def assert_pauses(harness, worker, cause, messages_per_poll=25):
    """Wait until the worker's backoff is 1 s, and check that it is live but not ready."""
    harness.wait_until(
        lambda: re.search(f"{cause}.* Retrying in 1 s", worker.read_log()),
        f"'{cause}' in the log",
        messages_per_poll=messages_per_poll,
    )
    status, body = worker.http_get("/readyz")
    assert status == 503
    assert cause in body
    assert worker.http_get("/livez")[0] == 200


def assert_resumes(harness, worker):
    harness.send_messages(500)
    assert harness.audit() == AuditReport()
    harness.wait_until(lambda: worker.is_ready, "/readyz", messages_per_poll=0)


def test_redis_outage_pauses_the_worker_without_buffering_the_backlog(make_harness, start_redis):
    server = start_redis(["appendonly yes"])
    harness = make_harness(redis_url=server.url)
    backlog_topic = harness.stack.create_topic("backlog")
    worker = harness.add_worker("--input", harness.stack.input, "--input", backlog_topic)
    worker.wait_until_ready()
    harness.send_messages(500)
    harness.wait_until_caught_up()
    initial_bytes = worker.resident_bytes

    server.kill()
    large_value = b'{"retract": true, "id": "none", "padding": "%b"}' % (b"p" * (MIB // 2))
    harness.stack.produce([large_value] * 800, backlog_topic)
    assert_pauses(harness, worker, "Redis does not answer")
    # Of a 400 MiB backlog, the worker holds only the batches in flight.
    assert worker.resident_bytes - initial_bytes < 200 * MIB

    server.start()
    assert_resumes(harness, worker)


def test_kafka_outage_pauses_running_and_starting_workers(make_harness, secured_kafka):
    harness = make_harness(partitions=2)
    running_worker = start_active_worker(harness)
    cause = "Kafka does not answer"

    secured_kafka.kill()
    try:
        starting_worker = harness.add_worker()
        for worker in (running_worker, starting_worker):
            harness.wait_until(
                lambda worker=worker: cause in worker.http_get("/readyz")[1],
                f"'{cause}' in /readyz",
            )
            assert worker.http_get("/readyz")[0] == 503
            assert worker.http_get("/livez")[0] == 200
            assert cause in worker.read_log()
        assert harness.detach_worker(starting_worker).stop() == 0
    finally:
        secured_kafka.start()

    assert_resumes(harness, running_worker)


def test_unresponsive_redis_pauses_the_worker(make_harness, start_redis):
    server = start_redis()
    harness = make_harness("--redis", f"{server.url}?socket_timeout=0.5", redis_url=server.url)
    worker = start_active_worker(harness)

    server.process.send_signal(signal.SIGSTOP)
    assert_pauses(harness, worker, "Redis does not answer")
    server.process.send_signal(signal.SIGCONT)

    assert_resumes(harness, worker)


def test_full_redis_pauses_the_worker_with_no_partial_commit(make_harness, start_redis):
    harness = make_harness(redis_url=start_redis().url)
    worker = start_active_worker(harness)

    harness.redis.config_set("maxmemory", harness.redis.info()["used_memory"] + MIB)
    assert_pauses(harness, worker, "Redis is full", messages_per_poll=200)
    harness.redis.config_set("maxmemory", 0)

    assert_resumes(harness, worker)


def test_unsafe_eviction_policy_is_rejected_at_startup_and_later(make_stack, start_redis):
    server = start_redis(["maxmemory 1gb", "maxmemory-policy allkeys-lru"])
    stack = make_stack(redis_url=server.url)
    status, last_line = InstrumentedWorker(stack).wait_for_exit()
    assert status == 2
    assert "noeviction" in last_line
    assert stack.redis.dbsize() == 0

    stack.redis.config_set("maxmemory-policy", "volatile-lru")  # Safe: counts have no expiry.
    worker = InstrumentedWorker(stack).wait_until_ready()
    stack.redis.config_set("maxmemory-policy", "allkeys-random")
    status, last_line = worker.wait_for_exit()
    assert status == 2
    assert "allkeys-random" in last_line


def test_unresponsive_group_coordinator_does_not_block_the_worker(stack, monkeypatch):
    """After some broker restarts, librdkafka blocks in this call regardless of its timeout."""
    released = Event()

    class BlockingProducer(output_producer.BatchProducer):
        def send_offsets_to_transaction(self, *_):
            released.wait(20)

    producer = output_producer.OutputProducer(stack.build_settings())
    monkeypatch.setattr(output_producer, "BatchProducer", BlockingProducer)
    producer.reopen()
    monkeypatch.setattr(producer, "_call_timeout", 0.1)

    with pytest.raises(RetriableError, match="coordinator did not answer"):
        producer.publish([], {f"{stack.input}:0": 1}, None, "instance")
    released.set()
