"""Sequences of faults under load: the short form of the soak test."""

import pytest

from tests.faults.harness import AuditReport
from tests.faults.injector import FaultInjector
from tests.faults.instrumentation import BATCH_SIZE_VARIABLE

SMALL_BATCHES = {BATCH_SIZE_VARIABLE: "7000"}
#: Seven of those batches.
BACKLOG_SIZE = 49_000


@pytest.fixture
def make_injector(cleanup, tmp_path, secured_kafka):
    def create_injector(*options, seed, env=None, **delays):
        return FaultInjector(cleanup, tmp_path, secured_kafka, seed, *options, env=env, **delays)

    return create_injector


@pytest.mark.timeout(600)
def test_every_label_counts_once_through_every_fault(make_injector):
    injector = make_injector(seed=1)
    injector.start_api()
    for fault_name in injector.faults:
        injector.inject(fault_name, 1000)

    assert injector.harness.audit() == AuditReport()


def test_single_worker_with_pipelined_commits_counts_once(make_injector):
    injector = make_injector(seed=3, env=SMALL_BATCHES)
    for fault_name in (
        "add a worker",
        "suspend at between",
        "Redis reply lost",
        "Redis fails over",
    ):
        injector.inject_into_single_worker(fault_name, BACKLOG_SIZE)

    assert injector.harness.audit() == AuditReport()


def test_exactly_the_published_predictions_are_confirmed_through_replays(make_injector):
    injector = make_injector("--confirm-after", "1s", seed=5)
    for fault_name in ("kill at between", "Redis restarts from an old snapshot"):
        injector.inject(fault_name, 1000)

    assert injector.harness.audit() == AuditReport()


def test_labels_of_evicted_ids_count_once_through_a_crash_and_a_rollback(make_injector):
    injector = make_injector(
        "--remember-size", "2MiB", seed=6, max_delay=200, max_late_delay=40_000
    )
    harness = injector.harness
    for _ in range(25):  # until both logs evict, without letting one partition run far ahead
        harness.send_messages(2000)
        harness.wait_until_caught_up()
    harness.wait_until(harness.count_recovered_labels, "a lookup", timeout=300)
    for fault_name in ("kill at between", "Redis restarts from an old snapshot"):
        injector.inject(fault_name, 1000)

    assert harness.audit(timeout=300) == AuditReport()


def test_at_least_once_may_duplicate_outputs_and_still_counts_once(make_injector):
    injector = make_injector("--delivery", "at-least-once", seed=2, env=SMALL_BATCHES)
    for fault_name in ("suspend at before-kafka", "kill at between", "Redis fails over"):
        injector.inject(fault_name, 1000)
    injector.inject_into_single_worker("add a worker", BACKLOG_SIZE)

    report = injector.harness.audit()
    assert report == AuditReport(duplicate_outputs=report.duplicate_outputs)


@pytest.mark.parametrize(
    ("setting", "value"),
    [("GROUP_PROTOCOL", "consumer"), ("PARTITION_ASSIGNMENT_STRATEGY", "cooperative-sticky")],
)
def test_incremental_rebalances_count_once(make_injector, setting, value):
    injector = make_injector(seed=4, env={f"STREAM_NB_KAFKA_CONSUMER_{setting}": value})
    for fault_name in ("add a worker", "Redis reply lost", "remove a worker"):
        injector.inject(fault_name, 1000)

    assert injector.harness.audit() == AuditReport()
