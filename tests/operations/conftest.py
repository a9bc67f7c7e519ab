import json
import os

import pytest

from stream_nb.cli.app import execute_command


@pytest.fixture
def run_cli(capsys, monkeypatch):
    """Run a command on a stack in this process, and return its exit status, stdout and stderr."""
    for name in [name for name in os.environ if name.startswith("STREAM_NB_")]:
        monkeypatch.delenv(name)

    def run_command(stack, *arguments):
        with monkeypatch.context() as patch:
            for name, value in stack.get_environment().items():
                patch.setenv(name, value)
            exit_status = execute_command([str(argument) for argument in arguments])
        return exit_status, *capsys.readouterr()

    return run_command


@pytest.fixture
def get_report(run_cli):
    """Run a command that must succeed, and return its `--json` report."""

    def run_json_command(stack, *arguments):
        exit_status, stdout, stderr = run_cli(stack, *arguments, "--json")
        assert exit_status == 0, stderr
        return json.loads(stdout)

    return run_json_command
