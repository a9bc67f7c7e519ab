"""A worker in this process, so that a rebalance can be timed to fall inside a commit."""

from concurrent.futures import ThreadPoolExecutor
from threading import Event

from stream_nb.kafka import consumer
from stream_nb.worker.committer import Committer
from stream_nb.worker.executor import SerialExecutor
from stream_nb.worker.worker import Worker
from tests.learner.streams import make_event
from tests.support import wait_until


def test_partitions_are_revoked_only_after_the_commit_in_flight(stack, cleanup, monkeypatch):
    commit_started = Event()
    drain_started = Event()
    publish = Committer.publish
    wait_until_idle = SerialExecutor.wait_until_idle
    read_batch = consumer.BatchConsumer.read_batch

    def publish_during_revocation(committer, publication):
        if publication.outputs:
            commit_started.set()
            drain_started.wait(60)
        publish(committer, publication)

    def signal_drain(executor):
        drain_started.set()
        wait_until_idle(executor)

    def read_after_leaving(batch_consumer, max_count):
        if commit_started.is_set() and not drain_started.is_set():
            batch_consumer.unsubscribe()
            while batch_consumer.is_member:
                batch_consumer.discard_events()
            predictions_at_revocation.append(len(stack.read_predictions()))
            worker.stop()
        return read_batch(batch_consumer, max_count)

    def submit_until_commit_starts(executor, task, submit=SerialExecutor.submit):
        future = submit(executor, task)
        commit_started.wait(60)
        return future

    predictions_at_revocation = []
    monkeypatch.setattr("stream_nb.worker.pipeline._MIN_BACKLOG_MESSAGES", 1)
    monkeypatch.setattr(Committer, "publish", publish_during_revocation)
    monkeypatch.setattr(SerialExecutor, "wait_until_idle", signal_drain)
    monkeypatch.setattr(SerialExecutor, "submit", submit_until_commit_starts)
    monkeypatch.setattr(consumer.BatchConsumer, "read_batch", read_after_leaving)
    stack.produce([make_event("e", "x")])
    worker = Worker(stack.build_settings())
    pool = cleanup.enter_context(ThreadPoolExecutor(1))
    cleanup.callback(worker.stop)

    running = pool.submit(worker.run)
    wait_until(running.done, "the worker to stop", timeout=240)

    running.result()
    assert drain_started.is_set()
    assert stack.redis.hget(stack.get_key("offsets"), f"{stack.input}:0").split()[0] == "1"
    assert predictions_at_revocation == [1]
