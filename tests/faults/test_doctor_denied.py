"""`doctor` on a Kafka with SASL and ACLs."""

import json

from confluent_kafka.admin import AclOperation, ResourceType

from tests.faults.security import PASSWORD, build_sasl_environment, deny_operation


def test_doctor_reports_each_denied_permission(make_stack, secured_kafka, certificates):
    stack = make_stack(kafka=secured_kafka.address)
    stack.produce([{"features": {"a": "x"}, "label": "yes"}])
    deny_operation(stack.admin, ResourceType.TRANSACTIONAL_ID, stack.build_settings().group_id)
    deny_operation(stack.admin, ResourceType.TOPIC, stack.output, AclOperation.DESCRIBE)
    deny_operation(stack.admin, ResourceType.TOPIC, stack.input, AclOperation.READ)
    address = secured_kafka.addresses["SASL_SSL"]

    result = stack.run_command(
        "doctor", "--json", "--kafka", address, env=build_sasl_environment(certificates)
    )

    checks = json.loads(result.stdout)["checks"]
    errors = {check["check"]: check["detail"] for check in checks if check["status"] == "problem"}
    assert (result.returncode, len(errors)) == (1, 3), errors
    assert "--delivery at-least-once" in errors["transactions"]
    assert "Grant WRITE" in errors[f"topic {stack.output}"]
    assert "Grant READ" in errors[f"topic {stack.input}"]
    assert PASSWORD not in result.stdout + result.stderr
