"""The soak test, `make soak`: the fault suite's long form. It starts its own Kafka and Redis."""

import argparse
import random
import shutil
import sys
import tempfile
import time
from contextlib import ExitStack
from dataclasses import asdict
from itertools import islice
from pathlib import Path

from scripts.servers import KafkaServer
from tests.faults.cluster import KafkaCluster
from tests.faults.harness import AuditReport
from tests.faults.injector import KAFKA_RESTART_FAULT, FaultInjector
from tests.faults.instrumentation import BATCH_SIZE_VARIABLE
from tests.support.services import KAFKA_SETTINGS

BATCH_SIZE = 10_000
#: In messages. A single worker pipelines its commits from its fourth batch on.
BACKLOG_SIZE = 70_000
#: Its label log outlasts two backlogs, so only the stream's late scenarios meet an eviction.
REMEMBER_SIZE = "48MiB"
MAX_LATE_DELAY = 1_000_000


def cycle_shuffled(fault_names, seed):
    """Yield `fault_names` repeatedly, in a new random order each time."""
    rng = random.Random(seed)
    while True:
        yield from rng.sample(fault_names, len(fault_names))


def run_soak(directory, options):
    """Inject the faults that `options` specify, print a report and return whether it is clean."""
    start_time = time.monotonic()
    with ExitStack() as exit_stack:
        if options.cluster:
            kafka = KafkaCluster(directory / "kafka", KAFKA_SETTINGS, options.seed)
        else:
            kafka = KafkaServer(directory / "kafka", KAFKA_SETTINGS, heap_size="1g")
        exit_stack.enter_context(kafka)
        env = {BATCH_SIZE_VARIABLE: str(BATCH_SIZE)}
        injector = FaultInjector(
            exit_stack,
            directory,
            kafka,
            options.seed,
            "--remember-size",
            REMEMBER_SIZE,
            env=env,
            max_late_delay=MAX_LATE_DELAY,
        )
        injector.start_api()
        stream = injector.harness.stream

        def print_progress(description):
            elapsed = time.monotonic() - start_time
            fault_count = injector.fault_counts.total()
            print(f"{elapsed:5.0f} s {stream.sent_count:>9,} sent {fault_count:>4} {description}")

        extra_restarts = [KAFKA_RESTART_FAULT] * 5 if options.cluster else []
        fault_names = cycle_shuffled([*injector.faults, *extra_restarts], options.seed)
        for index, fault_name in enumerate(islice(fault_names, options.faults)):
            message_count = (options.messages - stream.sent_count) // (options.faults - index) + 1
            injector.inject(fault_name, max(0, message_count))
            print_progress(fault_name)
        for fault_name in islice(fault_names, options.single_worker_faults):
            injector.inject_into_single_worker(fault_name, BACKLOG_SIZE)
            print_progress(f"{fault_name}, single worker")
        report = injector.harness.audit(timeout=600)
        recovered_count = injector.harness.count_recovered_labels()

    elapsed = time.monotonic() - start_time
    print(f"\nSeed {options.seed}: {injector.fault_counts.total()} faults in {elapsed:.0f} s")
    for fault_name in injector.faults:
        print(f"{injector.fault_counts[fault_name]:>11,}  {fault_name}")
    totals = {
        "messages": stream.sent_count,
        "training examples": stream.expected_class_counts.total(),
        "events": len(stream.expected_predictions),
        "labels resolved by a lookup": recovered_count,
        "invalid messages": len(stream.expected_dead_letters),
    }
    for name, count in (totals | asdict(report)).items():
        print(f"{count:>11,}  {name.replace('_', ' ')}")
    return report == AuditReport()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=216, help="faults with three workers")
    parser.add_argument(
        "--messages", type=int, default=1_000_000, help="messages to send during those faults"
    )
    parser.add_argument(
        "--alone",
        dest="single_worker_faults",
        type=int,
        default=24,
        help="faults with a single worker that has a backlog",
    )
    parser.add_argument("--seed", type=int, default=1, help="seeds the stream and the fault order")
    parser.add_argument(
        "--cluster", action="store_true", help="use three brokers, and kill them more often"
    )
    options = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    directory = Path(tempfile.mkdtemp(prefix="stream-nb-soak-"))
    print(f"Data and logs are in {directory}, which is kept if the soak test fails.")
    if not run_soak(directory, options):
        sys.exit("FAILED")
    shutil.rmtree(directory)


if __name__ == "__main__":
    main()
