"""Fixtures for tests that use real servers. docs/contributing.md describes them."""

import os
from contextlib import ExitStack

import pytest
from hypothesis import HealthCheck, settings

from scripts import servers
from tests.support import Stack, services

# No deadline, because a kernel's first call compiles it.
settings.register_profile(
    "seeded", derandomize=True, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")


def forbid_skip_in_ci(report):
    """Return `report`, with a skip changed to a failure if the environment has CI=true."""
    if report.skipped and os.environ.get("CI") == "true" and not hasattr(report, "wasxfail"):
        report.outcome = "failed"
        report.longrepr = f"With CI=true a skip is a failure. {report.longrepr[2]}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(call):
    """Skip a test that needs a missing program, with the installation hint as the reason."""
    report = yield
    if call.excinfo and call.excinfo.errisinstance(servers.UnavailableError):
        report.outcome = "skipped"
        report.longrepr = (report.nodeid, 0, f"Skipped: {call.excinfo.value}")
    return forbid_skip_in_ci(report)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return forbid_skip_in_ci((yield))


@pytest.fixture(scope="session")
def kafka(tmp_path_factory):
    """The address of the Kafka that all tests share."""
    with services.provide_kafka(tmp_path_factory.mktemp("kafka")) as address:
        yield address


@pytest.fixture(scope="session")
def redis_url(tmp_path_factory):
    """The URL of the Redis that all tests share."""
    with services.provide_redis(tmp_path_factory.mktemp("redis")) as url:
        yield url


@pytest.fixture
def cleanup():
    """An ExitStack that is closed after the test."""
    with ExitStack() as exit_stack:
        yield exit_stack


@pytest.fixture
def start_kafka(cleanup, tmp_path_factory):
    """Start a dedicated Kafka that the test may kill. Takes `KafkaServer`'s arguments."""
    return lambda *args, **kwargs: cleanup.enter_context(
        servers.KafkaServer(tmp_path_factory.mktemp("kafka"), *args, **kwargs)
    )


@pytest.fixture
def start_redis(cleanup, tmp_path_factory):
    """Start a dedicated Redis that the test may kill. Takes `RedisServer`'s arguments."""
    return lambda *args, **kwargs: cleanup.enter_context(
        servers.RedisServer(tmp_path_factory.mktemp("redis"), *args, **kwargs)
    )


@pytest.fixture
def make_stack(request, cleanup, tmp_path):
    """Create a Stack. `kafka` and `redis_url` default to the shared servers."""

    def create_stack(partitions=1, kafka=None, redis_url=None):
        stack = Stack(
            kafka or request.getfixturevalue("kafka"),
            redis_url or request.getfixturevalue("redis_url"),
            tmp_path,
            partitions,
        )
        # Only shared servers are cleaned: a dedicated one may be down, and is discarded anyway.
        if kafka is None:
            cleanup.callback(stack.delete_topics)
        if redis_url is None:
            cleanup.callback(stack.delete_keys)
        cleanup.callback(stack.kill_workers)
        return stack

    return create_stack


@pytest.fixture
def stack(kafka, redis_url, make_stack):
    """A Stack with one input partition on the shared servers."""
    return make_stack()
