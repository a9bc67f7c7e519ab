import pytest

from tests.faults import security
from tests.faults.harness import FaultHarness
from tests.support.services import KAFKA_SETTINGS

collect_ignore = ["preloaded.py"]


@pytest.fixture(scope="package")
def certificates(tmp_path_factory):
    return security.Certificates(tmp_path_factory.mktemp("certificates"))


@pytest.fixture(scope="package")
def secured_kafka(tmp_path_factory, certificates):
    """A Kafka that tests may kill. Besides its plaintext listener it has TLS, SASL and ACLs."""
    server = security.SecuredKafkaServer(
        tmp_path_factory.mktemp("kafka"), KAFKA_SETTINGS, certificates
    )
    with server:
        yield server


@pytest.fixture
def make_harness(make_stack, secured_kafka):
    """Create a FaultHarness on `secured_kafka`. `options` and `env` apply to every worker."""

    def create_harness(*options, partitions=1, redis_url=None, env=None):
        stack = make_stack(partitions, secured_kafka.address, redis_url)
        return FaultHarness(stack, *options, partitions=partitions, env=env)

    return create_harness
