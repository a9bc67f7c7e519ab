"""A three-broker Kafka cluster that tolerates the loss of any one broker."""

import random
import uuid
from concurrent.futures import ThreadPoolExecutor

from confluent_kafka import KafkaException
from confluent_kafka.admin import AdminClient

from scripts.servers import KafkaServer
from tests.support import wait_until

_NODE_IDS = (1, 2, 3)
_REPLICATION_SETTINGS = {
    "default.replication.factor": 3,
    "offsets.topic.replication.factor": 3,
    "transaction.state.log.replication.factor": 3,
    "min.insync.replicas": 2,
    "transaction.state.log.min.isr": 2,
    # Every broker leads some internal partitions, and becomes their leader again after a restart.
    "offsets.topic.num.partitions": 3,
    "transaction.state.log.num.partitions": 3,
    "leader.imbalance.check.interval.seconds": 10,
}


class KafkaCluster:
    """A substitute for `KafkaServer` whose `kill` and `start` act on one broker at a time."""

    def __init__(self, directory, settings, seed):
        """`seed` determines the order in which the brokers are killed."""
        cluster_id = uuid.uuid4().hex[:22]
        self._random = random.Random(seed)
        #: The brokers not yet restarted in this round. The last one is next.
        self._restart_queue = []
        self._brokers = [
            KafkaServer(
                directory / str(node_id),
                _REPLICATION_SETTINGS | settings | {"node.id": node_id},
                cluster_id=cluster_id,
            )
            for node_id in _NODE_IDS
        ]
        voters = ",".join(
            f"{broker.settings['node.id']}@{broker.controller_address}" for broker in self._brokers
        )
        for broker in self._brokers:
            broker.settings["controller.quorum.voters"] = voters
        self.address = ",".join(broker.address for broker in self._brokers)

    def __enter__(self):
        with ThreadPoolExecutor() as pool:  # No broker becomes ready without a quorum.
            list(pool.map(KafkaServer.start, self._brokers))
        return self

    def __exit__(self, *_):
        for broker in self._brokers:
            broker.kill()

    def kill(self):
        """Kill the next broker, once all replicas are in sync."""
        wait_until(self._is_in_sync, "every replica to be in sync", timeout=120)
        if not self._restart_queue:
            self._restart_queue = self._random.sample(self._brokers, len(self._brokers))
        self._restart_queue[-1].kill()

    def start(self):
        """Restart the broker that was killed."""
        self._restart_queue.pop().start()

    def _is_in_sync(self):
        try:
            topics = AdminClient({"bootstrap.servers": self.address}).list_topics(timeout=5).topics
        except KafkaException:
            return False
        return all(
            len(partition.isrs) == len(self._brokers)
            for topic in topics.values()
            for partition in topic.partitions.values()
        )
