"""Throughput with other options and message layouts, relative to the defaults on the same rows."""

import csv
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice

from benchmarks import layouts
from benchmarks.consumers import WORKER, WorkerConsumer
from benchmarks.report import (
    SPEED_COLUMNS,
    Table,
    compute_median_rate,
    format_cpu_costs,
    format_median_and_range,
    format_rates,
)
from benchmarks.streams import (
    Stream,
    generate_backlog,
    generate_tabular_stream,
    generate_text_stream,
)
from benchmarks.trial import Trial, measure_runs


@dataclass
class Variant:
    name: str
    stream: Stream
    worker_options: str = ""
    generate_messages: Callable = generate_backlog
    redis_options: tuple[str, ...] = ()


def build_tabular_variants(stream, registry_url):
    """Return the variants of a tabular stream. The first is the baseline."""

    def build_layout_variant(name, serialize, worker_options=""):
        return Variant(name, stream, worker_options, partial(generate_backlog, serialize=serialize))

    return [
        Variant("14 fields, defaults", stream),
        *(
            Variant(f"`{worker_options}`", stream, worker_options)
            for worker_options in ("--delivery at-least-once", "--explain 3", "--with-event")
        ),
        Variant("Redis `appendonly yes`", stream, redis_options=("appendonly yes",)),
        build_layout_variant("No ids", layouts.serialize_without_id),
        build_layout_variant("`--features-at .`", layouts.serialize_flat, "--features-at ."),
        build_layout_variant(
            "Nested paths, filter",
            layouts.serialize_change_record,
            "--features-at after --id-at after.id --label-at after.label --where op=c",
        ),
        build_layout_variant(
            "Avro",
            layouts.create_avro_serializer(layouts.build_avro_schema(stream)),
            f"--format avro --schema-registry {registry_url}",
        ),
        Variant("Invalid JSON", stream, generate_messages=layouts.generate_invalid_backlog),
    ]


def build_text_variants(stream):
    """Return the variants of a text stream. The first is the baseline."""
    return [
        Variant("12 ASCII words, defaults", stream),
        Variant("Cyrillic", layouts.transliterate_stream(stream, "\N{CYRILLIC SMALL LETTER A}")),
        Variant("Chinese, unspaced", layouts.transliterate_stream(stream, "一", word_separator="")),
    ]


def run_workload(options):
    table = Table(["Variant", *SPEED_COLUMNS, "Relative rate"])
    tabular_stream = generate_tabular_stream(field_count=14)
    text_stream = generate_text_stream(vocabulary_size=5000, class_count=10, words_per_row=12)
    message_count = max(100, options.messages // 10)
    with layouts.serve_mock_registry(layouts.build_avro_schema(tabular_stream)) as registry_url:
        for variants in (
            build_tabular_variants(tabular_stream, registry_url),
            build_text_variants(text_stream),
        ):
            baseline_rate = None
            for variant in variants:
                runs = measure_variant(options, variant, message_count)
                rate = compute_median_rate(runs)
                baseline_rate = baseline_rate or rate
                ratio = f"{rate / baseline_rate:.2f}x"
                table.add_row(variant.name, format_rates(runs), format_cpu_costs(runs), ratio)
    table.footer = str(measure_send_rates(options, tabular_stream, message_count))
    return table


def measure_variant(options, variant, message_count):
    return measure_runs(
        options,
        WorkerConsumer(tuple(variant.worker_options.split())),
        variant.stream,
        message_count,
        variant.generate_messages,
        redis_options=variant.redis_options,
    )


def measure_send_rates(options, stream, row_count):
    table = Table(["`send`, with start-up", "Rows/s"])
    with Trial(options, WORKER, stream) as trial:
        for path in write_input_files(trial.stack.directory, stream, row_count):
            rates = [
                row_count / time_send(trial.stack, path, row_count) for _ in range(options.repeats)
            ]
            table.add_row(f"{row_count:,} rows, `{path.suffix}`", format_median_and_range(rates))
    return table


def write_input_files(directory, stream, row_count):
    """Return the paths of a JSON Lines file and a CSV file, each with `row_count` examples."""
    jsonl_path = directory / "rows.jsonl"
    examples = generate_backlog(stream, row_count, label_interval=1)
    jsonl_path.write_bytes(b"".join(example.value + b"\n" for example in examples))
    csv_path = directory / "rows.csv"
    with csv_path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow([*stream.rows[0][0], "label"])
        for features, label in islice(cycle(stream.rows), row_count):
            writer.writerow([*features.values(), label])
    return jsonl_path, csv_path


def time_send(stack, path, row_count):
    topic = stack.create_topic(f"sent-{time.monotonic_ns()}")
    start_time = time.perf_counter()
    stack.run_command("send", path, "--input", topic).check_returncode()
    seconds = time.perf_counter() - start_time
    if (delivered_count := len(stack.read_topic(topic))) != row_count:
        raise RuntimeError(f"send delivered {delivered_count} rows, expected {row_count}")
    return seconds
