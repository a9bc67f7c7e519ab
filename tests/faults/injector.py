"""Injects faults while the stream flows, into three workers or into one worker with a backlog."""

import random
import signal
import time
from collections import Counter
from functools import partial

import redis

from scripts.servers import RedisServer
from tests.faults.cluster import KafkaCluster
from tests.faults.harness import FaultHarness
from tests.faults.instrumentation import PIPELINED_STEP, STEPS
from tests.faults.proxy import CommitFault, RedisProxy
from tests.support import Stack
from tests.support.api import ApiProcess
from tests.support.quotas import set_produce_quota

KAFKA_RESTART_FAULT = "a Kafka broker is killed and restarts"

_PARTITION_COUNT = 6
_WORKER_COUNT = 3
#: The upper bound, in seconds, of the random delay before a fault that has no breakpoint.
_MAX_RANDOM_DELAY = 0.3
#: Bytes per second. One commit exceeds it for longer than the transaction timeout.
_PRODUCE_QUOTA = 1000
_FAST_SYNC_OPTIONS = ("repl-diskless-sync-delay 0", "rdbcompression no", "rdbchecksum no")


class FaultInjector:
    """`faults` maps each fault's name to a function that returns once it has taken effect."""

    def __init__(self, exit_stack, directory, kafka, seed, *options, env=None, **delays):
        """Start a Redis and the workers. `kafka` is a server or cluster that may be killed."""
        self._exit_stack = exit_stack
        self._directory = directory
        self._kafka = kafka
        self._random = random.Random(seed)
        self.fault_counts = Counter()
        self._redis_server = self._start_redis()
        self._proxy = RedisProxy(self._redis_server.port)
        exit_stack.callback(self._proxy.close)
        stack = Stack(kafka.address, self._redis_server.url, directory, _PARTITION_COUNT)
        exit_stack.callback(stack.kill_workers)
        options = ("--redis", self._proxy.url, "--remember-size", "4GiB", *options)
        self.harness = FaultHarness(
            stack, *options, partitions=_PARTITION_COUNT, seed=seed, env=env, **delays
        )
        #: Set only during `inject_into_single_worker`.
        self._single_worker = None
        self.harness.start_workers(_WORKER_COUNT)

        self.faults = {
            "kill at a random moment": self._kill_worker,
            **{f"kill at {step}": partial(self._kill_worker_at, step) for step in STEPS},
            "suspend at a random moment": self._suspend_worker,
            **{f"suspend at {step}": partial(self._suspend_worker, step) for step in STEPS[:-1]},
            "add a worker": self._add_worker,
            "remove a worker": self._remove_worker,
            **{f"Redis {fault}": partial(self._disrupt_commit, fault) for fault in CommitFault},
            "Redis restarts from an old snapshot": self._restart_redis_from_snapshot,
            "Redis fails over": self._fail_over_redis,
            KAFKA_RESTART_FAULT: self._restart_kafka,
            "the topics gain a partition": self._add_partition,
            "a produce quota throttles the workers": self._throttle_workers,
            "a static member is fenced": self._fence_member,
        }

    def start_api(self):
        """Start `serve`, and send part of the stream through it until the audit."""
        api = ApiProcess(self.harness.stack, "--redis", self._proxy.url)
        self.harness.start_api_traffic(self._exit_stack.enter_context(api).wait_until_ready())

    def inject(self, fault_name, message_count):
        """Send `message_count` messages, and inject a fault while the workers process them."""
        harness = self.harness
        # The workers must have recovered from the last fault, or this one would find them idle.
        harness.wait_until_caught_up(messages_per_poll=25, timeout=180)
        harness.send_messages(message_count)
        self.faults[fault_name]()
        self.fault_counts[fault_name] += 1
        while len(harness.workers) < _WORKER_COUNT and fault_name != "remove a worker":
            harness.add_worker()

    def inject_into_single_worker(self, fault_name, message_count):
        """Inject a fault into one worker that has a backlog, and so pipelines its commits."""
        harness = self.harness
        harness.wait_until_caught_up(timeout=180)
        for worker in list(harness.workers):
            assert harness.detach_worker(worker).stop() == 0, worker.read_log()[-3000:]
        harness.send_messages(message_count)
        harness.flush()
        worker = harness.add_worker()
        worker.set_breakpoint(PIPELINED_STEP, 0)
        harness.wait_until(
            lambda: worker.has_reached(PIPELINED_STEP), "a pipelined commit", messages_per_poll=0
        )
        self._single_worker = worker
        self.faults[fault_name]()
        self.fault_counts[fault_name] += 1
        self._single_worker = None
        if not harness.workers:
            harness.add_worker()

    def _choose_worker(self):
        if self._single_worker:
            return self._single_worker

        def get_active_workers():
            workers = self.harness.workers
            return [worker for worker in workers if worker.is_ready and worker.get_partitions()]

        active_workers = self.harness.wait_until(get_active_workers, "a worker with partitions")
        return self._random.choice(active_workers)

    def _wait_random_delay(self):
        deadline = time.monotonic() + self._random.uniform(0, _MAX_RANDOM_DELAY)
        self.harness.wait_until(lambda: time.monotonic() > deadline, "a random delay")

    def _wait_for_commits(self):
        harness = self.harness
        initial_total = harness.read_offsets().total()
        harness.wait_until(
            lambda: harness.read_offsets().total() > initial_total + 100, "more commits"
        )

    def _kill_worker(self):
        worker = self._choose_worker()
        self._wait_random_delay()
        self.harness.detach_worker(worker).kill()

    def _kill_worker_at(self, step):
        worker = self.harness.detach_worker(self._choose_worker())
        worker.set_breakpoint(step, signal.SIGKILL)
        self.harness.wait_until(worker.process.poll, f"a worker to reach {step}")
        assert worker.process.poll() == -signal.SIGKILL, worker.read_log()[-3000:]

    def _suspend_worker(self, step=None):
        """Suspend a worker until others have taken over its partitions and committed in them."""
        harness = self.harness
        worker = self._choose_worker()
        if step:
            worker.set_breakpoint(step, signal.SIGSTOP)
        else:
            self._wait_random_delay()
            worker.suspend()
        harness.wait_until(lambda: worker.is_suspended, f"a worker to be suspended at {step}")
        if self._single_worker:
            harness.add_worker()
        harness.send_messages(200)
        harness.wait_until_caught_up(messages_per_poll=25)
        worker.resume()

    def _add_worker(self):
        worker = self.harness.add_worker()
        self.harness.wait_until(worker.get_partitions, "the new worker to be assigned partitions")
        if len(self.harness.workers) > _WORKER_COUNT + 1:
            self._remove_worker()

    def _remove_worker(self):
        worker = self.harness.detach_worker(self._choose_worker())
        assert worker.stop() == 0, worker.read_log()[-3000:]
        if len(self.harness.workers) < 2:
            self.harness.add_worker()

    def _disrupt_commit(self, fault):
        injected = self._proxy.inject_fault(fault)
        self.harness.wait_until(injected.is_set, f"the commit fault '{fault}'")

    def _restart_redis_from_snapshot(self):
        client = self.harness.redis
        client.bgsave()
        self.harness.wait_until(lambda: not client.info()["rdb_bgsave_in_progress"], "the snapshot")
        self._wait_for_commits()
        self._redis_server.kill()
        self._redis_server.start()
        assert client.info()["rdb_last_load_keys_loaded"] > 0

    def _fail_over_redis(self):
        """Promote a replica that lacks the last commits. As in a managed Redis, the URL stays."""
        replica = self._start_redis(f"replicaof 127.0.0.1 {self._redis_server.port}")
        client = redis.Redis.from_url(replica.url, decode_responses=True)
        self.harness.wait_until(lambda: client.info()["master_link_status"] == "up", "the replica")
        client.replicaof("no", "one")
        replica.options.pop()  # After a restart it must still be a primary.
        self._wait_for_commits()
        self._proxy.set_target_port(replica.port)
        self._redis_server.kill()
        (self._redis_server.directory / "dump.rdb").unlink(missing_ok=True)
        self._redis_server = replica
        self.harness.switch_redis(client)

    def _restart_kafka(self):
        self._wait_random_delay()
        self._kafka.kill()
        if isinstance(self._kafka, KafkaCluster):  # The other brokers must take over.
            self.harness.send_messages(200)
            self.harness.wait_until_caught_up(messages_per_poll=25, timeout=180)
        self._kafka.start()

    def _add_partition(self):
        harness = self.harness
        partition_names = harness.add_partition()
        harness.wait_until(
            lambda: harness.read_offsets().keys() >= partition_names,
            "the new partitions to be read",
        )

    def _throttle_workers(self):
        """Keep a quota until a worker's transaction has timed out."""
        harness = self.harness

        def count_recoveries():
            return sum(worker.get_metric("recoveries_total") for worker in harness.workers)

        initial_count = count_recoveries()
        set_produce_quota(self._kafka.address, "stream-nb", _PRODUCE_QUOTA)
        try:
            harness.send_messages(3000)
            harness.wait_until(lambda: count_recoveries() > initial_count, "a throttled commit")
        finally:
            set_produce_quota(self._kafka.address, "stream-nb", None)

    def _fence_member(self):
        """Start two workers with one group.instance.id. The first must exit."""
        harness = self.harness
        option = f"-Xconsumer.group.instance.id=static-{self.fault_counts.total()}"
        fenced_worker = harness.add_worker(option)
        harness.wait_until(fenced_worker.get_partitions, "the static member to read partitions")
        self._wait_for_commits()
        harness.detach_worker(fenced_worker)
        successor = harness.add_worker(option)
        harness.wait_until(lambda: fenced_worker.process.poll() is not None, "a fenced exit")
        assert fenced_worker.process.poll() == 1, fenced_worker.read_log()[-3000:]
        harness.wait_until(successor.get_partitions, "the successor to read partitions")
        assert harness.detach_worker(successor).stop() == 0, successor.read_log()[-3000:]

    def _start_redis(self, *options):
        directory = self._directory / f"redis-{self.fault_counts.total()}-{len(options)}"
        server = RedisServer(directory, [*_FAST_SYNC_OPTIONS, *options])
        return self._exit_stack.enter_context(server)
