"""`stream-nb demo`."""

import logging
import math
from collections.abc import Iterator
from contextlib import closing
from typing import TYPE_CHECKING

import msgspec

from stream_nb.cli import param_types
from stream_nb.cli.command import command, option
from stream_nb.cli.output import (
    announce_compilation,
    console,
    format_count,
    print_heading,
    print_line,
    style_text,
)
from stream_nb.cli.predict import print_prediction
from stream_nb.cli.table import print_tables
from stream_nb.demo import streams
from stream_nb.settings import Settings
from stream_nb.web import DEFAULT_API_ADDRESS, DEFAULT_LISTEN_ADDRESS

if TYPE_CHECKING:
    from stream_nb.demo.scenarios import StreamProgress


@command()
@option(
    "--seconds",
    type=param_types.make_float_parser(0),
    metavar="N",
    help="Stop streaming after N seconds.",
)
def demo(settings: Settings, seconds: float | None) -> None:
    """Run the whole system, with no servers to set up.

    It sends the Play Tennis example through Kafka and Redis, and then streams a real data set
    until Ctrl-C. It starts its own services on loopback, and stops them when it exits.
    """
    print_line(style_text("stream-nb demo", "bold"))
    logging.getLogger("stream_nb").setLevel(logging.WARNING)

    from stream_nb.demo import scenarios, services

    with announce_compilation(), services.run_kafka() as kafka, services.run_redis() as redis:
        for name, service in (("Kafka", kafka), ("Redis", redis)):
            kind = "simulated" if service.is_simulated else "real"
            print_line(f"{name} at {service.address} is {kind}: {service.implementation}.")
        scenarios.compile_kernels(settings)
        tennis_settings = scenarios.build_settings("tennis", kafka.address, redis.address)
        _show_tennis_scenario(scenarios.use_textbook_scorer(tennis_settings))
        stream_settings = scenarios.build_settings("segments", kafka.address, redis.address)
        _show_stream_scenario(stream_settings, math.inf if seconds is None else seconds)


def _show_tennis_scenario(settings: Settings) -> None:
    from stream_nb.demo import scenarios
    from stream_nb.operations.predict import predict_event
    from stream_nb.operations.table import read_frequency_tables
    from stream_nb.replication.replica import Replica

    print_heading("1. Play Tennis")
    print_line(f"{len(streams.TENNIS_EXAMPLES)} labeled days are produced to Kafka, such as")
    print_line("  ", msgspec.json.encode(streams.TENNIS_EXAMPLES[0]).decode())
    published_prediction = scenarios.run_tennis_scenario(settings)
    print_line("A worker stores their counts in Redis. These tables are read from there.")
    replica = Replica.open(settings)
    with closing(replica.store) as store:
        print_tables(read_frequency_tables(store, store.require_snapshot()))

        print_heading("Will they play today?")
        print_line("Sent:      ", msgspec.json.encode(streams.TENNIS_EVENT).decode())
        print_line("Published: ", published_prediction.decode())
        print_line()
        features = msgspec.json.encode(streams.TENNIS_EVENT["features"])
        print_prediction(predict_event(features, replica), settings, include_tokens=False)


def _show_stream_scenario(settings: Settings, duration: float) -> None:
    from stream_nb.demo import scenarios
    from stream_nb.web.api_server import serve_api
    from stream_nb.web.server import serve_dashboard

    rows = streams.load_image_segments()
    field_count = len(rows[0][0])
    classes = format_count(len({label for _, label in rows}), "class")
    print_heading("2. A live stream")
    print_line(f"UCI's image segments: {len(rows):,} rows of {field_count} numbers, in {classes}.")
    print_line(f"Each row is predicted, and its label follows {streams.LABEL_DELAY} events later.")
    print_line("A row is unlearned before it repeats, so it is never scored on its own counts.")
    print_line(f"The demo raises its rate to at most {scenarios.MAX_RATE:,} messages per second.")
    with (
        scenarios.DemoPipeline(settings) as pipeline,
        scenarios.run_http_server(serve_dashboard, settings, DEFAULT_LISTEN_ADDRESS) as url,
        scenarios.run_http_server(serve_api, settings, DEFAULT_API_ADDRESS) as api_url,
    ):
        print_line()
        print_line("Dashboard: ", style_text(url, "bold underline"))
        event = msgspec.json.encode({"features": dict(list(rows[0][0].items())[-2:])}).decode()
        print_line(f"HTTP API:  curl --json '{event}' {api_url}v1/predict")
        print_line(f"Try also:  stream-nb table --model tennis --redis {settings.redis}")
        print_line("Ctrl-C ends the demo.")
        print_line()
        _print_progress(scenarios.run_stream_scenario(pipeline, rows, duration))


def _print_progress(updates: Iterator[StreamProgress]) -> None:
    """Redraw one line on a terminal; otherwise print a line for each of `updates`."""
    from rich.live import Live

    if not console.is_terminal:
        for progress in updates:
            print_line(_format_progress(progress))
        return
    with Live(console=console, auto_refresh=False) as live:
        for progress in updates:
            live.update(style_text(_format_progress(progress), "bold"), refresh=True)


def _format_progress(progress: StreamProgress) -> str:
    totals = progress.totals
    line = (
        f"{progress.elapsed_seconds:3.0f} s {totals.message_count:10,} messages "
        f"{progress.rate:7,.0f} per second"
    )
    if totals.accuracy is None or totals.majority_accuracy is None:
        return line
    return f"{line}   accuracy {totals.accuracy:.1%} (majority {totals.majority_accuracy:.1%})"
