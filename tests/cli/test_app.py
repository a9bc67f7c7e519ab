"""The behavior that all commands share: help, exit statuses, printing and logs."""

import json
import logging
import subprocess
import sys

import pytest

from stream_nb.cli import app, output, run
from stream_nb.errors import FatalError, InvalidMessageError, RetriableError, UsageError
from stream_nb.monitoring.logs import configure_logging

UNSAFE_TEXT = "[red]a[/]\x1b[2J\n:smile:\u202e\x9b"
ESCAPED_TEXT = r"[red]a[/]\x1b[2J\n:smile:\u202e\x9b"


def test_help_imports_no_heavy_library():
    program = (
        "import sys\n"
        "from stream_nb.cli import app\n"
        "for name in [None, *app.COMMANDS]:\n"
        "    assert app.execute_command([name, '-h'] if name else []) == 0\n"
        "print(*sys.modules, file=sys.stderr)"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    imported_modules = set(result.stderr.split())
    assert "stream_nb.cli.run" in imported_modules
    assert not imported_modules & {"numba", "numpy", "river", "redis", "confluent_kafka"}


def test_a_command_has_only_the_options_that_it_uses(run_cli):
    _, help_text, _ = run_cli("table", "--help")
    assert "--redis" in help_text
    assert "--kafka" not in help_text
    assert run_cli("table", "--kafka", "localhost:1")[0] == 2


@pytest.mark.parametrize("name", app.COMMANDS)
def test_every_command_and_option_has_help(name):
    command = app.app.get_command(None, name)
    assert command.help
    assert all(option.help for option in command.params if option.param_type_name == "option")


@pytest.fixture
def run_failing_command(run_cli, monkeypatch):
    """Run a command that raises the given error, and return the result of `run_cli`."""

    def run_command(error):
        def raise_error(settings):
            raise error

        monkeypatch.setattr(run.run, "callback", raise_error)
        return run_cli("run")

    return run_command


@pytest.mark.parametrize(
    ("error", "exit_status"),
    [
        (UsageError("cause"), 2),
        (InvalidMessageError("code", "cause"), 2),
        (FatalError("cause"), 1),
        (RetriableError("cause"), 1),
    ],
)
def test_an_expected_error_prints_one_line_and_sets_the_exit_status(
    run_failing_command, error, exit_status
):
    assert run_failing_command(error) == (exit_status, "", "Error: cause\n")


def test_an_error_message_is_escaped_and_its_password_is_masked(run_failing_command):
    _, _, stderr = run_failing_command(FatalError(f"{UNSAFE_TEXT} at redis://:hunter2@cache"))
    assert stderr == f"Error: {ESCAPED_TEXT} at redis://:***@cache\n"


@pytest.mark.parametrize("name", app.COMMANDS)
def test_an_interrupt_exits_with_status_0_only_in_a_service(run_cli, monkeypatch, name):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(app.app.get_command(None, name), "parse_args", raise_interrupt)

    assert run_cli(name)[0] == (0 if name in ("run", "serve", "dashboard", "demo") else 1)


def test_an_internal_error_is_logged_with_its_traceback_and_no_password(
    run_failing_command, restore_logging
):
    configure_logging()
    exit_status, _, stderr = run_failing_command(KeyError("redis://app:hunter2@cache"))
    assert exit_status == 1
    assert "KeyError: 'redis://app:***@cache'" in json.loads(stderr)["traceback"]


def test_user_text_is_printed_without_interpreting_markup_or_control_characters(capsys):
    table = output.create_table(UNSAFE_TEXT)
    table.add_row(UNSAFE_TEXT)
    output.console.print(table)
    output.print_line(UNSAFE_TEXT)
    output.print_heading(UNSAFE_TEXT)
    stdout = capsys.readouterr().out
    assert stdout.count(ESCAPED_TEXT) == 4
    assert "\x1b" not in stdout


def test_json_output_is_one_line_of_printable_characters(capsys):
    output.print_json({"name": UNSAFE_TEXT, "score": float("-inf")})
    stdout = capsys.readouterr().out
    assert stdout.removesuffix("\n").isprintable()
    assert json.loads(stdout) == {"name": UNSAFE_TEXT, "score": None}


def test_logs_are_json_when_stderr_is_not_a_terminal(capsys, restore_logging):
    configure_logging()
    extra = {"count": 1, "url": "redis://:pw@h"}
    logging.getLogger("stream_nb.x").info("a\n%s", "b", extra=extra)
    stdout, stderr = capsys.readouterr()
    record = json.loads(stderr)
    assert stdout == ""
    assert record.pop("time").endswith("+00:00")
    assert record == {
        "level": "info",
        "logger": "stream_nb.x",
        "message": "a\nb",
        "count": 1,
        "url": "redis://:***@h",
    }


def test_logs_are_plain_text_on_a_terminal(capsys, monkeypatch, restore_logging):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    configure_logging()
    logging.getLogger("stream_nb.x").warning("%s sasl.password=hunter2", UNSAFE_TEXT)
    _timestamp, _, line = capsys.readouterr().err.partition(" ")
    assert line == f"warning {ESCAPED_TEXT} sasl.password=***\n"
