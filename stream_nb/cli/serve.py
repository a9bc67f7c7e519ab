"""`stream-nb serve`."""

import logging
import time
from contextlib import ExitStack, suppress

from stream_nb.cli import options, param_types
from stream_nb.cli.command import command, option
from stream_nb.cli.output import announce_compilation, print_line
from stream_nb.settings import Settings
from stream_nb.web import DEFAULT_API_ADDRESS


@command(
    options.KAFKA,
    options.REDIS,
    options.MODEL,
    options.INPUT,
    options.EMBEDDING,
    options.CLASSES,
    options.SCORING,
    options.EXPLAIN,
    options.WITH_EVENT,
    options.MESSAGE_LIMITS,
)
# The longest flag names the variable and the TOML key, which must differ from the worker's.
@option(
    "--serve-listen",
    "--listen",
    "listen_address",
    type=param_types.parse_address,
    default=DEFAULT_API_ADDRESS,
    metavar="HOST:PORT",
    help="API address. Any but loopback needs --token.",
)
@option("--token", metavar="SECRET", help="Bearer token that requests to /v1 must have.")
def serve(settings: Settings, listen_address: str, token: str | None) -> None:
    """Answer predictions and accept labels over HTTP.

    It predicts from a replica of the model, and writes events with an id, and labels, to the first
    --input topic. Workers learn from those. Pass the workers' options for predicting.
    """
    from stream_nb.web.api_server import serve_api

    with ExitStack() as exit_stack, suppress(KeyboardInterrupt):
        with announce_compilation(logging.getLogger(__name__).info):
            url = exit_stack.enter_context(serve_api(settings, listen_address, token))
        print_line(url)
        while True:
            time.sleep(3600)
