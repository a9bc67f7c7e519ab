"""Kafka with TLS, SASL and ACLs."""

import pytest
from confluent_kafka.admin import AclOperation, ResourceType

from tests.faults.harness import AuditReport
from tests.faults.security import PASSWORD, build_sasl_environment, deny_operation


@pytest.fixture
def make_sasl_harness(make_harness, secured_kafka, certificates):
    """Create a FaultHarness whose workers use the SASL_SSL listener."""

    def create_harness(*options, **credentials):
        address = secured_kafka.addresses["SASL_SSL"]
        env = build_sasl_environment(certificates, **credentials)
        return make_harness("--kafka", address, *options, env=env)

    return create_harness


def assert_new_worker_passes_audit(harness, *options):
    """Start a worker with `options`, audit 1,000 messages and return the worker."""
    worker = harness.add_worker(*options).wait_until_ready()
    harness.send_messages(1000)
    assert harness.audit() == AuditReport()
    return worker


def test_worker_connects_over_tls_with_a_client_certificate(
    make_harness, secured_kafka, certificates
):
    harness = make_harness(
        *("--kafka", secured_kafka.addresses["SSL"]),
        "-Xsecurity.protocol=SSL",
        f"-Xssl.ca.location={certificates.certificate_path}",
        f"-Xssl.certificate.location={certificates.certificate_path}",
        f"-Xssl.key.location={certificates.key_path}",
    )

    assert_new_worker_passes_audit(harness)


@pytest.mark.parametrize("mechanism", ["PLAIN", "SCRAM-SHA-512"])
def test_worker_connects_with_sasl_over_tls(make_sasl_harness, mechanism):
    worker = assert_new_worker_passes_audit(make_sasl_harness(mechanism=mechanism))

    assert PASSWORD not in worker.read_log()


def test_wrong_password_is_rejected_and_not_logged(make_sasl_harness):
    worker = make_sasl_harness(password="wrong-horse").add_worker()

    status, last_line = worker.wait_for_exit()

    assert status == 2
    assert "Kafka rejected the login" in last_line
    assert "wrong-horse" not in worker.read_log()


def test_denied_transactions_suggest_at_least_once_delivery(make_sasl_harness):
    harness = make_sasl_harness()
    stack = harness.stack
    deny_operation(stack.admin, ResourceType.TRANSACTIONAL_ID, stack.build_settings().group_id)

    status, last_line = harness.detach_worker(harness.add_worker()).wait_for_exit()

    assert status == 1
    assert "--delivery at-least-once" in last_line
    assert_new_worker_passes_audit(harness, "--delivery", "at-least-once")


def test_denied_group_names_the_permission_to_grant(make_sasl_harness):
    harness = make_sasl_harness()
    group_id = harness.stack.build_settings().group_id
    deny_operation(harness.stack.admin, ResourceType.GROUP, group_id, AclOperation.READ)

    status, last_line = harness.add_worker().wait_for_exit()

    assert status == 1
    assert "Grant READ" in last_line


@pytest.mark.parametrize("delivery", ["exactly-once", "at-least-once"])
def test_output_topic_that_rejects_writes_loses_no_prediction(make_sasl_harness, delivery):
    harness = make_sasl_harness("--delivery", delivery)
    remove_denial = deny_operation(harness.stack.admin, ResourceType.TOPIC, harness.stack.output)
    worker = harness.add_worker()
    harness.send_messages(200)
    harness.wait_until(
        lambda: "uthorization failed" in worker.http_get("/readyz")[1],
        "the authorization error in /readyz",
        messages_per_poll=0,
    )
    assert harness.stack.output in worker.read_log()
    assert harness.detach_worker(worker).stop() == 0

    remove_denial()
    harness.add_worker()

    report = harness.audit()
    allowed_duplicates = report.duplicate_outputs if delivery == "at-least-once" else 0
    assert report == AuditReport(duplicate_outputs=allowed_duplicates)
