"""`stream-nb dashboard`."""

import time
from contextlib import suppress

from stream_nb.cli import options, param_types
from stream_nb.cli.command import command, option
from stream_nb.cli.output import print_line
from stream_nb.settings import Settings
from stream_nb.web import DEFAULT_LISTEN_ADDRESS


@command(
    options.KAFKA, options.REDIS, options.MODEL, options.INPUT, options.MAPPING, options.SCORING
)
# The longest flag names the variable and the TOML key. They must differ from the worker's
# --listen, whose usual 0.0.0.0 would expose the dashboard to the network.
@option(
    "--dashboard-listen",
    "--listen",
    "listen_address",
    type=param_types.parse_address,
    default=DEFAULT_LISTEN_ADDRESS,
    metavar="HOST:PORT",
    help="Dashboard address. It shows events, without authentication.",
)
@option(
    "--allow-host",
    "allowed_hosts",
    type=param_types.parse_host_name,
    multiple=True,
    is_comma_separated=True,
    metavar="NAME",
    help="Accepted host name, besides localhost and IP addresses. Repeatable.",
)
@option(
    "--challenger",
    type=param_types.parse_model_name,
    metavar="NAME",
    help="A model to compare with.",
)
def dashboard(
    settings: Settings, listen_address: str, allowed_hosts: tuple[str, ...], challenger: str | None
) -> None:
    """Serve a live dashboard for a model and all its workers.

    It reads Redis, and asks Kafka only while a worker is missing or blocked. Pass the workers'
    options, so that its evidence matches their predictions.
    """
    from stream_nb.web.server import serve_dashboard

    with (
        serve_dashboard(settings, listen_address, allowed_hosts, challenger) as url,
        suppress(KeyboardInterrupt),
    ):
        print_line(url)
        while True:
            time.sleep(3600)
