"""`doctor`, on real Kafka and Redis."""

import json

import pytest
from confluent_kafka import Consumer, TopicPartition

from scripts.servers import allocate_port
from stream_nb.kafka import clients

EXAMPLE = {"id": "e1", "features": {"text": "Disk full", "load": 3}, "label": "ops"}


@pytest.fixture
def run_doctor(run_on_stack):
    """Return the JSON report, plus "problem" and "warning", which map check names to details."""

    def get_report(*options):
        exit_status, stdout, stderr = run_on_stack("doctor", "--json", *options)
        assert stdout, stderr
        report = json.loads(stdout)
        for status in ("problem", "warning"):
            report[status] = {
                result["check"]: result["detail"]
                for result in report["checks"]
                if result["status"] == status
            }
        assert (exit_status, report["ok"]) == ((1, False) if report["problem"] else (0, True))
        return report

    return get_report


def get_committed_offset(stack):
    consumer = Consumer(stack.client_config | {"group.id": stack.build_settings().group_id})
    [partition] = consumer.committed([TopicPartition(stack.input, 0)], 30)
    consumer.close()
    return partition.offset


def test_a_valid_setup_passes_and_no_offset_or_topic_changes(
    stack, train_model, run_doctor, run_on_stack
):
    train_model([EXAMPLE])
    stack.produce([{"features": {"text": "\x1b[2J[red]"}}, b"\xff{oops", None, EXAMPLE])
    missing_topic = f"{stack.model}.absent"
    report = run_doctor("--output", missing_topic, "--labels", f"{missing_topic}2")
    assert report["problem"] == {}
    assert {"Kafka", "Redis", "transactions", "eviction", "persistence", "model", "offsets"} <= {
        result["check"] for result in report["checks"]
    }
    assert "does not exist" in report["warning"][f"topic {missing_topic}2"]
    assert "1 of the last 5" in report["warning"][f"messages of {stack.input}"]
    [sample] = report["samples"]
    assert sample["kinds"] == {"example": 2, "event": 1, "dead letter": 1, "skipped": 1}
    assert sample["rows"][-1]["tokens"] == {
        "text": ["disk full", "disk", "full"],
        "load": ["3 to 3.5"],
    }
    _, stdout, _ = run_on_stack("doctor", "-X", "consumer.group.protocol=consumer")
    assert "not-json" in stdout
    assert "\x1b" not in stdout
    assert get_committed_offset(stack) == 1
    assert stack.read_class_counts() == {"ops": 1}
    topics = stack.admin.list_topics(timeout=30).topics
    assert not [topic for topic in topics if topic.startswith(missing_topic)]


def test_a_wrong_mapping_is_reported_and_the_suggested_options_fix_it(stack, run_doctor):
    stack.produce([{"ticket": index, "sum": f"{index}.5", "queue": "ops"} for index in range(300)])
    detail = run_doctor()["problem"][f"messages of {stack.input}"]
    assert "--features-at" in detail
    assert "ticket, sum, queue" in detail
    flat_options = ("--features-at", ".")
    report = run_doctor(*flat_options)
    assert report["problem"] == {}
    assert "--label-at" in report["warning"]["labels"]
    assert "fields" not in report["warning"]  # a quoted decimal is read as a number
    fixed_options = (*flat_options, "--label-at", "queue", "--field", "sum:number")
    report = run_doctor(*fixed_options)
    assert set(report["warning"]) <= {"persistence"}
    assert report["samples"][0]["rows"][-1]["place"] == f"{stack.input}:0:299"
    assert "unknown-class" in str(run_doctor(*fixed_options, "--classes", "Ops")["problem"])
    report = run_doctor("--label-at", "queue", "--id-at", "ticket")
    assert "--features-at" in report["warning"]["labels"]
    assert stack.redis.keys(stack.get_key("*")) == []


def test_each_fatal_condition_is_reported_with_its_fix(stack, train_model, run_doctor):
    train_model([EXAMPLE])
    assert "original --field" in run_doctor("--field", "load:category")["problem"]["model"]
    stack.produce([EXAMPLE] * 3)
    for future in stack.admin.delete_records([TopicPartition(stack.input, 0, 3)]).values():
        future.result()
    assert "--accept-gap" in run_doctor()["problem"]["offsets"]
    assert run_doctor("--accept-gap")["problem"] == {}
    stack.redis.hset(stack.get_key("meta"), "format", "99")
    assert "format version 99" in run_doctor()["problem"]["model"]
    stack.delete_keys()
    compacted_topic = stack.create_topic("compacted", config={"cleanup.policy": "compact"})
    report = run_doctor("--output", compacted_topic)
    assert "--rebuild" in report["problem"]["offsets"]
    assert "without a key" in report["warning"][f"topic {compacted_topic}"]


def test_redis_eviction_and_missing_persistence_are_reported_with_the_password_masked(
    start_redis, run_doctor
):
    redis = start_redis(["maxmemory 64mb", "maxmemory-policy allkeys-lru"])
    report = run_doctor("--redis", redis.url.replace("//", "//default:hunter2@"))
    assert "noeviction" in report["problem"]["eviction"]
    assert "appendonly yes" in report["warning"]["persistence"]
    assert "default:***@" in str(report)
    assert "hunter2" not in str(report)


def test_both_servers_are_checked_when_neither_responds(run_doctor, monkeypatch):
    monkeypatch.setattr(clients, "REQUEST_TIMEOUT", 0.2)
    unused_address = f"127.0.0.1:{allocate_port()}"
    report = run_doctor("--kafka", unused_address, "--redis", f"redis://{unused_address}")
    assert "--kafka" in report["problem"]["Kafka"]
    assert "--redis" in report["problem"]["Redis"]


def test_decimals_in_base64_without_their_schema_get_a_hint(stack, run_doctor):
    codes = {"BOI=": "open", "AYag": "done", "Cg==": "hold", "+x4=": "lost", "Jw8=": "paid"}
    stack.produce([{"features": {"amount": key, "code": code}} for key, code in codes.items()])
    warning = run_doctor()["warning"]["decimals"]
    assert "of 'amount' look like" in warning
    assert "decimal.handling.mode" in warning
