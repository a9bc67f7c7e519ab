"""The `stream-nb` command: its subcommands, and the mapping from exceptions to exit statuses."""

import gc
import io
import logging
import signal
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

import click

from stream_nb.errors import (
    INTERNAL_ERROR_MESSAGE,
    FatalError,
    InvalidMessageError,
    RetriableError,
    UsageError,
)
from stream_nb.monitoring.logs import configure_logging, escape_control_characters
from stream_nb.settings import mask_secrets

#: The module of `stream_nb.cli` that defines each command, in the order that --help lists them.
_COMMAND_MODULES = {
    "demo": "demo",
    "run": "run",
    "serve": "serve",
    "doctor": "doctor",
    "evaluate": "evaluate",
    "send": "send",
    "predict": "predict",
    "table": "table",
    "status": "status",
    "why": "why",
    "undo": "repairs",
    "forget": "repairs",
    "relabel": "edits",
    "retire": "edits",
    "drop-field": "edits",
    "compare": "challenger",
    "promote": "challenger",
    "export": "transfer",
    "import": "transfer",
    "dead-letters": "dead_letters",
    "dashboard": "dashboard",
}
COMMANDS = list(_COMMAND_MODULES)
#: These run until they are stopped. Any other command has failed if it is interrupted.
_SERVICE_COMMANDS = ("run", "serve", "dashboard", "demo")

logger = logging.getLogger(__name__)


class _LazyGroup(click.Group):
    """A group that imports only the module of the requested command."""

    def list_commands(self, _ctx: click.Context) -> list[str]:
        return COMMANDS

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            raise click.NoSuchCommand(cmd_name, possibilities=COMMANDS, ctx=ctx)
        module = import_module(f"stream_nb.cli.{_COMMAND_MODULES[cmd_name]}")
        return next(
            member
            for member in vars(module).values()
            if isinstance(member, click.Command) and member.name == cmd_name
        )


@click.group(
    cls=_LazyGroup,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog="To get started, run 'stream-nb demo', which needs no servers.",
)
@click.version_option(package_name="stream-nb", message="stream-nb %(version)s")
def app() -> None:
    """Label Kafka events as they happen, and learn from every label exactly once."""


def main() -> NoReturn:
    configure_logging()
    if isinstance(sys.stdout, io.TextIOWrapper):
        # The locale's encoding may lack some characters of a class name.
        sys.stdout.reconfigure(errors="backslashreplace")
    # SIGTERM unwinds as Ctrl-C does, so that every `finally` runs. A worker sets its own handlers.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # Importing numba creates many objects and little garbage. Collections during the imports and at
    # exit would be a third of a short command's time.
    gc.set_threshold(100_000)
    exit_status = execute_command(sys.argv[1:])
    gc.freeze()
    sys.exit(exit_status)


def execute_command(arguments: Sequence[str]) -> int:
    """Run the command line `arguments`, and return its exit status."""
    try:
        return app.main(arguments or ["--help"], "stream-nb", standalone_mode=False) or 0
    except click.Abort:
        if arguments and arguments[0] in _SERVICE_COMMANDS:
            click.echo("Interrupted.", err=True)
            return 0
        _print_error("Interrupted before the command had finished. Run it again.")
        return FatalError.exit_status
    except click.UsageError as error:
        _print_error(_format_usage_error(error))
        return UsageError.exit_status
    except InvalidMessageError as error:
        _print_error(error.detail)
        return UsageError.exit_status
    except FatalError as error:
        _print_error(str(error))
        return error.exit_status
    except RetriableError as error:
        _print_error(str(error))
        return FatalError.exit_status
    except Exception:
        logger.exception(INTERNAL_ERROR_MESSAGE)
        return FatalError.exit_status


def _format_usage_error(error: click.UsageError) -> str:
    """Return click's message, with a pointer to --help unless it already gives the fix."""
    message = error.format_message()
    if type(error) is click.BadParameter or error.ctx is None:
        return message
    period = "" if message.endswith((".", "?", "?)")) else "."
    return f"{message}{period} See '{error.ctx.command_path} --help'."


def _print_error(message: str) -> None:
    click.echo(f"Error: {escape_control_characters(mask_secrets(message))}", err=True)
