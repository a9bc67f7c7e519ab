"""A Kafka like a managed one: OAUTHBEARER, no auto-created topics, and no right without an ACL.

It is version 4.4.0, which is never restarted here, so that the version warning is tested too.
"""

import json

import pytest
from confluent_kafka.admin import (
    AclBinding,
    AclBindingFilter,
    AclOperation,
    AclPermissionType,
    ResourcePatternType,
    ResourceType,
)

from scripts import servers
from stream_nb.cli import app
from tests.faults.instrumented_worker import InstrumentedWorker
from tests.learner.streams import make_event, make_example
from tests.support import wait_until

BROKER_SETTINGS = {
    "auto.create.topics.enable": "false",
    "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
    "super.users": "User:ANONYMOUS",
    "sasl.enabled.mechanisms": "OAUTHBEARER",
    "listener.name.sasl_plaintext.oauthbearer.sasl.jaas.config": (
        "org.apache.kafka.common.security.oauthbearer.OAuthBearerLoginModule required "
        'unsecuredLoginStringClaim_sub="broker";'
    ),
}


@pytest.fixture(scope="module")
def oauth_port():
    return servers.allocate_port()


@pytest.fixture(scope="module")
def broker(tmp_path_factory, oauth_port):
    with servers.KafkaServer(
        tmp_path_factory.mktemp("kafka"),
        BROKER_SETTINGS,
        listeners={"SASL_PLAINTEXT": oauth_port},
        version="4.4.0",
    ) as server:
        yield server


@pytest.fixture
def stack(make_stack, broker):
    """Its user has rights on the three topics, the group and the transactional ids only."""
    stack = make_stack(kafka=broker.address)
    group_id = stack.build_settings().group_id
    grant(stack, ResourceType.TOPIC, stack.input, "READ")
    grant(stack, ResourceType.TOPIC, stack.output, "WRITE")
    grant(stack, ResourceType.TOPIC, stack.dead_letter, "WRITE")
    grant(stack, ResourceType.GROUP, group_id, "READ")
    grant(stack, ResourceType.TRANSACTIONAL_ID, f"{group_id}.", "WRITE")
    return stack


@pytest.fixture
def call_log_path(stack, tmp_path):
    return tmp_path / stack.model


@pytest.fixture
def oauth_environment(oauth_port, call_log_path):
    return {
        "STREAM_NB_KAFKA": f"127.0.0.1:{oauth_port}",
        "STREAM_NB_OAUTH_CALLBACK": "tests.faults.oauth:create_token",
        "STREAM_NB_KAFKA_SECURITY_PROTOCOL": "SASL_PLAINTEXT",
        "STREAM_NB_KAFKA_SASL_OAUTHBEARER_CONFIG": str(call_log_path),
    }


@pytest.fixture
def run_command(stack, oauth_environment, monkeypatch, capsys):
    """Run a command in this process as the stack's user. Return its status and all its output."""
    for name, value in (stack.get_environment() | oauth_environment).items():
        monkeypatch.setenv(name, value)

    def execute_command(*arguments):
        return app.execute_command(list(map(str, arguments))), *capsys.readouterr()

    return execute_command


@pytest.fixture
def run_doctor(run_command):
    """Return the status and detail of each check that is not ok, by name."""

    def get_findings(*options):
        checks = json.loads(run_command("doctor", "--json", *options)[1])["checks"]
        return {
            check["check"]: f"{check['status']}: {check['detail']}"
            for check in checks
            if check["status"] != "ok" and check["check"] != "persistence"
        }

    return get_findings


def grant(stack, resource_type, prefix, *operations):
    is_cluster = resource_type == ResourceType.BROKER
    pattern_type = ResourcePatternType.LITERAL if is_cluster else ResourcePatternType.PREFIXED
    for operation in operations:
        acl = (
            *(resource_type, prefix, pattern_type, f"User:{stack.model}", "*"),
            *(AclOperation[operation], AclPermissionType.ALLOW),
        )
        [creation] = stack.admin.create_acls([AclBinding(*acl)]).values()
        creation.result()
        wait_until(
            lambda acl=acl: stack.admin.describe_acls(AclBindingFilter(*acl)).result(), "the ACL"
        )


def test_documented_rights_and_a_token_callback_suffice_for_every_command(
    stack, oauth_environment, call_log_path, run_command, run_doctor, tmp_path
):
    grant(stack, ResourceType.TOPIC, stack.input, "WRITE")
    grant(stack, ResourceType.TOPIC, stack.output, "READ")
    grant(stack, ResourceType.TOPIC, stack.dead_letter, "READ")
    grant(stack, ResourceType.TOPIC, f"stream-nb.{stack.model}.", "READ", "WRITE", "CREATE")
    rows_path = tmp_path / "rows.jsonl"
    rows = [make_example("a", "x", "yes"), make_example("b", "y", "no"), make_event("c", "x")]
    rows_path.write_text("\n".join(map(json.dumps, rows)))
    assert run_command("send", rows_path)[0] == 0
    assert run_doctor() == {}
    stack.produce([b"{oops"])

    worker = InstrumentedWorker(stack, env=oauth_environment).wait_until_ready()
    worker.wait_until_committed(4)
    call_count = call_log_path.stat().st_size
    worker.wait_until(lambda: call_log_path.stat().st_size >= call_count + 3, "token refreshes")

    for arguments in [("status",), ("forget", "a", "--yes"), ("dead-letters", "--replay")]:
        status, _, stderr = run_command(*arguments)
        assert status == 0, stderr
    assert stack.read_class_counts() == {"no": 1}
    assert len(stack.read_predictions(1)) == 1
    assert len(stack.read_topic(stack.dead_letter, 2)) == 2
    assert worker.stop() == 0
    assert "Grant" not in worker.read_log()


def test_doctor_the_worker_and_each_command_name_the_missing_right(
    stack, oauth_environment, run_command, run_doctor
):
    settings = stack.build_settings()
    repairs = f"on the topic '{settings.repairs_topic}'"
    stack.produce([make_example("a", "x", "yes")])

    findings = run_doctor("--review", stack.create_topic("review"))
    assert f"warning: Kafka denies this user a permission. Grant READ {repairs}" in str(findings)
    assert "Grant WRITE" in findings[f"topic {stack.model}.review"]
    for right in (f"WRITE {repairs}", f"READ on the topic '{settings.replays_topic}'", "CREATE"):
        assert right in findings["commands"]
    assert "Grant READ" in run_doctor("--model", "other")["group"]
    findings = run_doctor("--input", stack.output, "--output", stack.input)
    assert "Grant WRITE" in findings[f"topic {stack.input}"]

    new_protocol = {"STREAM_NB_KAFKA_CONSUMER_GROUP_PROTOCOL": "consumer"}
    worker = InstrumentedWorker(stack, env=oauth_environment | new_protocol)
    status, last_line = worker.wait_for_exit()
    assert status == 1
    assert f"Grant READ {repairs}" in last_line

    worker = InstrumentedWorker(stack, env=oauth_environment).wait_until_ready()
    worker.wait_until_committed(1)
    assert f"Grant READ {repairs}" in worker.read_log()
    for arguments, expected in [
        (("forget", "a", "--yes"), f"Grant WRITE {repairs}"),
        (("dead-letters",), f"Grant READ on the topic '{stack.dead_letter}'"),
        (("dead-letters", "--replay"), f"WRITE on the topic '{settings.replays_topic}'"),
    ]:
        status, _, stderr = run_command(*arguments)
        assert (status, expected in stderr) == (1, True), stderr
    grant(stack, ResourceType.TOPIC, settings.repairs_topic, "WRITE")
    assert "Grant CREATE" in run_command("forget", "a", "--yes")[2]


def test_worker_names_each_missing_topic_and_starts_once_it_exists(stack):
    options = ("--input", f"{stack.model}.first", "--dead-letter", f"{stack.model}.second")
    worker = InstrumentedWorker(stack, *options)

    for name, option in [("first", "--input"), ("second", "--dead-letter")]:
        error = f"'{stack.model}.{name}' (for {option}) does not exist"
        worker.wait_until(lambda error=error: error in worker.http_get("/readyz")[1], error)
        worker.wait_until(lambda error=error: error in worker.read_log(), error)
        stack.create_topic(name)

    worker.wait_until_ready()


def test_worker_and_doctor_warn_about_a_version_that_loses_transaction_markers(
    stack, oauth_environment, run_doctor
):
    assert "Kafka version" not in run_doctor()  # this user cannot tell
    grant(stack, ResourceType.BROKER, "kafka-cluster", "DESCRIBE_CONFIGS")

    worker = InstrumentedWorker(stack, env=oauth_environment).wait_until_ready()

    assert "4.3.0 to 4.4.0" in worker.read_log()
    assert "4.3.0 to 4.4.0" in run_doctor()["Kafka version"]


@pytest.mark.parametrize(
    ("options", "expected_status", "expected_error"),
    [
        (["--oauth-callback", "no_such_module:create_token"], 2, "PYTHONPATH"),
        (["--oauth-callback", "tests.faults.oauth:time"], 2, "not a function"),
        (["-X", "sasl.mechanism=PLAIN"], 2, "needs SASL with OAUTHBEARER"),
        (["-X", "no.such.property=1"], 2, "Invalid Kafka setting"),
        (["--oauth-callback", "tests.faults.oauth:raise_error"], 1, "the token service is down"),
    ],
)
def test_unusable_token_callback_is_reported_with_its_cause(
    run_command, caplog, options, expected_status, expected_error
):
    status, _, stderr = run_command("dead-letters", *options)

    assert (status, expected_error in stderr + caplog.text) == (expected_status, True), stderr
