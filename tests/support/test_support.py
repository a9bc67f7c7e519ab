"""Guarantees of the servers and fixtures on which the fault tests depend."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import redis
from confluent_kafka import Producer

from scripts import servers

REPOSITORY_ROOT = Path(__file__).parents[2]


def test_read_topic_returns_committed_messages_only(stack):
    producer = Producer(stack.client_config | {"transactional.id": stack.model})
    producer.init_transactions()
    for value, end_transaction in [
        (b"aborted", producer.abort_transaction),
        (b"committed", producer.commit_transaction),
    ]:
        producer.begin_transaction()
        producer.produce(stack.input, value)
        producer.flush()
        end_transaction()
    stack.produce([{"id": 1}, None])

    values = [message.value() for message in stack.read_topic(stack.input, min_count=3)]

    assert values == [b"committed", b'{"id": 1}', None]


def test_killed_redis_restarts_from_its_last_snapshot(start_redis):
    server = start_redis()
    client = redis.Redis.from_url(server.url)
    client.set("key", "saved")
    client.save()
    client.set("key", "unsaved")

    server.kill()
    server.start()

    assert redis.Redis.from_url(server.url).get("key") == b"saved"


def test_allocated_ports_are_unique_within_and_across_processes():
    parent_ports = [servers.allocate_port() for _ in range(500)]
    script = "from scripts import servers; print(*(servers.allocate_port() for _ in range(500)))"
    output = subprocess.check_output([sys.executable, "-c", script], cwd=REPOSITORY_ROOT)
    child_ports = map(int, output.split())

    assert len({*parent_ports, *child_ports}) == 1000


def test_kafka_startup_failure_reports_its_cause(start_kafka):
    with socket.create_server(("127.0.0.1", servers.allocate_port())) as bound_socket:
        controller = f"CONTROLLER://127.0.0.1:{bound_socket.getsockname()[1]}"
        port = servers.allocate_port()
        settings = {"listeners": f"PLAINTEXT://127.0.0.1:{port},{controller}"}
        with pytest.raises(RuntimeError, match="Address already in use"):
            start_kafka(settings, port=port)


@pytest.mark.parametrize(
    ("ci_value", "expected_status", "expected_summary"),
    [("", 0, "1 skipped"), ("true", 1, "1 error")],
)
def test_missing_server_skips_with_an_installation_hint_except_in_ci(
    ci_value, expected_status, expected_summary
):
    test_id = f"{__file__}::{test_read_topic_returns_committed_messages_only.__name__}"
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", test_id],
        cwd=REPOSITORY_ROOT,
        env=os.environ | {"PATH": "", "CI": ci_value, "TEST_KAFKA": "", "TEST_SERVERS": "local"},
        capture_output=True,
        text=True,
    )

    assert result.returncode == expected_status
    assert expected_summary in result.stdout
    assert "apt install default-jdk-headless" in result.stdout
