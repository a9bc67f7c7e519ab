"""The command line: python -m benchmarks [WORKLOAD...] [options]"""

import argparse
import gc
import importlib
import os
import sys
import tempfile
import time
from contextlib import contextmanager, nullcontext
from pathlib import Path

from benchmarks import report
from benchmarks.consumers import CONSUMERS, NO_MODEL
from benchmarks.streams import BUNDLED_STREAMS, DEFAULT_STREAMS, load_stream
from benchmarks.trial import measure_runs
from scripts import servers

#: These workloads time nothing, and by default use every stream in --data.
ACCURACY_WORKLOADS = ("accuracy", "delay", "swap")
SERVERLESS_WORKLOADS = (*ACCURACY_WORKLOADS, "library")
WORKLOADS = (
    "throughput",
    "labels",
    "latency",
    "large",
    "growth",
    "start",
    "variants",
    "workers",
    "ids",
    "lookups",
    "dashboard",
    "serve",
    *SERVERLESS_WORKLOADS,
)


def parse_positive_integer(text):
    value = int(text)
    if value < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {value}")
    return value


def build_parser():
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks", description="Time stream-nb and its peers on real servers."
    )
    add_argument = parser.add_argument
    add_argument("workloads", nargs="*", help=f"any of {', '.join(WORKLOADS)} (default: all)")
    add_argument(
        "--data", type=Path, help="a directory of STREAM.jsonl.gz (default: River's bundled data)"
    )
    add_argument("--streams", nargs="+", help=f"default with --data: {' '.join(DEFAULT_STREAMS)}")
    add_argument(
        "--consumers", nargs="+", choices=CONSUMERS, default=list(CONSUMERS), help="for throughput"
    )
    add_argument(
        "--messages",
        type=parse_positive_integer,
        default=1_000_000,
        help="the backlog size for throughput; all other sizes derive from it",
    )
    add_argument("--repeats", type=parse_positive_integer, default=3)
    add_argument("--profile", action="store_true", help="profile the worker in each timed run")
    add_argument("--write", action="store_true", help="write the results into the docs")
    return parser


def select_stream_names(options):
    if options.streams:
        return options.streams
    if not options.data:
        return BUNDLED_STREAMS
    if set(options.workloads) <= set(ACCURACY_WORKLOADS):
        paths = options.data.glob("*.jsonl.gz")
        return sorted(path.name.split(".")[0] for path in paths) or DEFAULT_STREAMS
    return DEFAULT_STREAMS


def parse_options():
    """Return the command-line options, with `streams` as loaded Stream objects."""
    parser = build_parser()
    options = parser.parse_args()
    if unknown_names := set(options.workloads) - set(WORKLOADS):
        parser.error(f"unknown workload {unknown_names.pop()}: choose from {', '.join(WORKLOADS)}")
    options.workloads = options.workloads or WORKLOADS
    stream_names = select_stream_names(options)
    if not options.data and (unknown_names := set(stream_names) - set(BUNDLED_STREAMS)):
        parser.error(
            f"unknown stream {unknown_names.pop()}: "
            f"pass --data, or choose from {', '.join(BUNDLED_STREAMS)}"
        )
    try:
        options.streams = [load_stream(name, options.data) for name in stream_names]
    except OSError as error:
        parser.error(str(error))
    return options


@contextmanager
def provide_kafka(options):
    """Set `options.kafka` to TEST_KAFKA, or else to a new broker that has been warmed up."""
    if address := os.environ.get("TEST_KAFKA"):
        options.kafka = address
        yield
        return
    broker_settings = {"log.segment.delete.delay.ms": 0}
    with (
        tempfile.TemporaryDirectory() as directory,
        servers.KafkaServer(Path(directory), broker_settings, heap_size="1g") as kafka,
    ):
        options.kafka = kafka.address
        measure_runs(options, NO_MODEL, options.streams[0], options.messages, repeats=1)
        yield


def format_command(workload_name, options):
    """Return the command that repeats a workload, with DIR for the machine-specific --data."""
    arguments = [workload_name]
    if options.data:
        arguments.append("--data DIR")
    if workload_name not in SERVERLESS_WORKLOADS:
        arguments.append(f"--messages {options.messages}")
    if workload_name not in ACCURACY_WORKLOADS:
        arguments.append(f"--repeats {options.repeats}")
    return f'make bench ARGS="{" ".join(arguments)}"'


def main():
    options = parse_options()
    # A collection while a million ids are held would take CPU from the consumer being timed.
    gc.set_threshold(10_000_000)
    needs_kafka = not set(options.workloads) <= set(SERVERLESS_WORKLOADS)
    with provide_kafka(options) if needs_kafka else nullcontext():
        for name in options.workloads:
            start_time = time.monotonic()
            print(f"{name}:", file=sys.stderr)
            table = importlib.import_module(f"benchmarks.workloads.{name}").run_workload(options)
            print(f"  took {time.monotonic() - start_time:.0f} s", file=sys.stderr)
            print(f"\n## {name}\n\n{table}\n", flush=True)
            if options.write:
                report.write_table(name, table, format_command(name, options))
    print(report.describe_machine())


if __name__ == "__main__":
    try:
        main()
    except servers.UnavailableError as error:
        sys.exit(str(error))
