"""`promote` leaves exactly one prediction for each event, in both output topics."""

import json
import signal
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count
from threading import Event

import pytest
from confluent_kafka import Producer

from stream_nb.cli.app import execute_command
from stream_nb.errors import FatalError
from stream_nb.kafka.promotions import PromotionLog
from stream_nb.operations.promote import PromotePlan
from tests.faults.instrumented_worker import InstrumentedWorker
from tests.learner.streams import make_event, make_example
from tests.support import wait_until

PARTITION_COUNT = 3


class ModelPair:
    """A champion on the stack's output, and a challenger with the same input."""

    def __init__(self, stack):
        self.stack = stack
        self.champion = stack.model
        self.challenger = f"{stack.model}-next"
        self.shadow_topic = stack.create_topic("shadow")
        self.event_count = 0
        self._producer = Producer(stack.client_config | {"enable.idempotence": True})

    def start_champion(self):
        return InstrumentedWorker(self.stack)

    def start_challenger(self):
        options = ("--model", self.challenger, "--output", self.shadow_topic)
        return InstrumentedWorker(self.stack, *options)

    def send_events(self, event_count):
        for index in range(self.event_count, self.event_count + event_count):
            messages = [make_event(str(index), "x")]
            if index % 10 == 0:
                messages.append(make_example(f"example-{index}", "x", "yes"))
            for message in messages:
                partition = index % PARTITION_COUNT
                self._producer.produce(self.stack.input, json.dumps(message), partition=partition)
        assert not self._producer.flush(60)
        self.event_count += event_count

    @contextmanager
    def generate_load(self):
        stop_requested = Event()

        def send_until_stopped():
            while not stop_requested.wait(0.05):
                self.send_events(30)

        with ThreadPoolExecutor(1) as executor:
            future = executor.submit(send_until_stopped)
            try:
                yield
            finally:
                stop_requested.set()
            future.result()

    def create_plan(self):
        return PromotePlan(self.stack.build_settings(), self.challenger)

    def audit_outputs(self):
        """Check both topics, and return the model that answered each event in the main one."""
        self.send_events(PARTITION_COUNT)
        models_by_topic = []
        for topic in (self.stack.output, self.shadow_topic):
            messages = self.stack.read_topic(topic, self.event_count, timeout=120)
            predictions = [json.loads(message.value()) for message in messages]
            id_counts = Counter(int(prediction["id"]) for prediction in predictions)
            assert id_counts == Counter(range(self.event_count))
            models = {int(prediction["id"]): prediction["model"] for prediction in predictions}
            models_by_topic.append([models[index] for index in range(self.event_count)])
        assert all(main != shadow for main, shadow in zip(*models_by_topic, strict=True))
        return models_by_topic[0]


def test_promotion_under_load_survives_killed_workers_and_a_rollback(make_stack, start_redis):
    server = start_redis()
    stack = make_stack(PARTITION_COUNT, redis_url=server.url)
    pair = ModelPair(stack)
    workers = [pair.start_champion(), pair.start_champion(), pair.start_challenger()]
    for worker in workers:
        worker.wait_until_ready()

    with pair.generate_load(), ThreadPoolExecutor(1) as executor:
        for worker in workers:
            worker.wait_until_committed(100)
        stack.redis.save()
        plan = pair.create_plan()
        promotion = executor.submit(plan.apply)
        # Each dies in the first commit that follows the swap, or in the next.
        for worker, step in ((workers[0], "offsets-sent"), (workers[2], "between")):
            worker.wait_until(lambda worker=worker: "After a promotion" in worker.read_log())
            worker.set_breakpoint(step, signal.SIGKILL)
        for worker in (workers[0], workers[2]):
            assert worker.process.wait(60) == -signal.SIGKILL
        pair.start_challenger().wait_until_committed(100)
        promotion.result()
        assert plan.report.state in ("applied", "no-worker")
        server.kill()
        server.start()  # Redis is back before the promotion
        pair.start_champion().wait_until_ready()

    models = pair.audit_outputs()
    for partition in range(PARTITION_COUNT):
        partition_models = models[partition::PARTITION_COUNT]
        assert (partition_models[0], partition_models[-1]) == (pair.champion, pair.challenger)
        assert partition_models == sorted(partition_models)  # one switch, and no way back
    wait_until(lambda: pair.create_plan().report.state == "nothing-to-do")


def test_promotion_survives_lag_and_a_dead_command_and_can_be_reverted(
    make_stack, monkeypatch, capsys
):
    stack = make_stack(PARTITION_COUNT)
    pair = ModelPair(stack)
    for name, value in stack.get_environment().items():
        monkeypatch.setenv(name, value)
    champion = pair.start_champion()
    challenger = pair.start_challenger().wait_until_ready()
    assert champion.wait_until_ready().stop() == 0
    pair.send_events(300)
    challenger.wait_until_committed(330)

    assert execute_command(["promote", pair.challenger]) == 0
    assert "Nothing was changed" in capsys.readouterr().out
    stale_plan = pair.create_plan()
    with monkeypatch.context() as patch:  # the command dies between its two messages
        patch.setattr(
            PromotionLog, "resolve_decision", lambda *_: signal.raise_signal(signal.SIGINT)
        )
        assert execute_command(["promote", pair.challenger, "--yes"]) == 1
    batch_numbers = count()
    challenger.wait_until(
        lambda: (
            (next(batch_numbers) % 10 or pair.send_events(3))
            and "After a promotion" in challenger.read_log()
        )
    )
    with pytest.raises(FatalError, match="Another promotion"):
        stale_plan.apply()
    assert execute_command(["promote", pair.challenger, "--yes"]) == 1
    assert "has no worker" in capsys.readouterr().err
    pair.send_events(300)
    champion = pair.start_champion().wait_until_ready()
    assert execute_command(["promote", pair.challenger, "--yes"]) == 0
    models = pair.audit_outputs()
    assert set(models[:300]) == {pair.champion}
    assert set(models[-300:]) == {pair.challenger}

    # Now the model that takes over lags.
    assert champion.stop() == 0
    first_lagging_index = pair.event_count
    pair.send_events(300)
    assert execute_command(["promote", pair.champion, "--model", pair.challenger, "--yes"]) == 1
    pair.send_events(300)
    pair.start_champion()
    models = pair.audit_outputs()
    assert models[first_lagging_index:] == [pair.challenger] * 300 + [pair.champion] * 303
