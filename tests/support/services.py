"""Provides the Kafka and Redis that all tests share.

In order of precedence: the servers named by TEST_KAFKA and TEST_REDIS; containers, if a Docker
engine responds and TEST_SERVERS is not `local`; local processes.
"""

import os
from contextlib import contextmanager
from functools import cache

from scripts import servers

#: Tests produce messages with old timestamps, which time-based retention would delete.
KAFKA_SETTINGS = {"log.retention.ms": -1}


@cache
def should_use_containers():
    if os.environ.get("TEST_SERVERS") == "local":
        return False
    import docker

    try:
        return docker.from_env(timeout=5).ping()
    except docker.errors.DockerException, OSError:
        return False


@contextmanager
def provide_kafka(directory):
    """Yield a Kafka bootstrap address. A local server keeps its data in `directory`."""
    if address := os.environ.get("TEST_KAFKA"):
        yield address
    elif should_use_containers():
        from testcontainers.community.kafka import KafkaContainer

        container = KafkaContainer("confluentinc/cp-kafka:8.0.0").with_kraft()
        for key, value in (servers.SINGLE_NODE_SETTINGS | KAFKA_SETTINGS).items():
            container.with_env(f"KAFKA_{key.upper().replace('.', '_')}", str(value))
        with container:
            yield container.get_bootstrap_server()
    else:
        with servers.KafkaServer(directory, KAFKA_SETTINGS) as server:
            yield server.address


@contextmanager
def provide_redis(directory):
    """Yield a Redis URL. A local server keeps its data in `directory`."""
    if url := os.environ.get("TEST_REDIS"):
        yield url
    elif should_use_containers():
        from testcontainers.community.redis import RedisContainer

        with RedisContainer("redis:7.4") as container:
            yield f"redis://{container.get_container_host_ip()}:{container.get_exposed_port(6379)}"
    else:
        with servers.RedisServer(directory) as server:
            yield server.url
