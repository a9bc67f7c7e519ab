import logging
import os

import pytest

from stream_nb.cli import app, run


@pytest.fixture(autouse=True)
def clear_inherited_settings(monkeypatch):
    for name in list(os.environ):
        if name.startswith("STREAM_NB_"):
            monkeypatch.delenv(name)


@pytest.fixture
def run_cli(capsys, monkeypatch):
    """Run a command line in this process, and return its exit status, stdout and stderr."""

    def run_command(*arguments, env=None):
        with monkeypatch.context() as patch:
            for name, value in (env or {}).items():
                patch.setenv(name, value)
            exit_status = app.execute_command([str(argument) for argument in arguments])
        return exit_status, *capsys.readouterr()

    return run_command


@pytest.fixture
def run_on_stack(run_cli, stack):
    """Like `run_cli`, with the servers, model and topics of `stack`."""
    return lambda *arguments: run_cli(*arguments, env=stack.get_environment())


@pytest.fixture
def parse_settings(run_cli, monkeypatch):
    """Return the settings that `run` would pass to its worker for the given arguments."""

    def parse_arguments(*arguments, env=None):
        captured = []
        monkeypatch.setattr(run.run, "callback", lambda settings: captured.append(settings))
        assert run_cli("run", *arguments, env=env) == (0, "", "")
        return captured[0]

    return parse_arguments


@pytest.fixture
def write_config(tmp_path):
    """Write a TOML file, and return the --config arguments that name it."""

    def write_file(text):
        path = tmp_path / "stream-nb.toml"
        path.write_bytes(text.encode())
        return ["--config", path]

    return write_file


@pytest.fixture
def restore_logging():
    root_logger = logging.getLogger()
    package_logger = logging.getLogger("stream_nb")
    root_handlers = root_logger.handlers[:]
    root_level = root_logger.level
    package_level = package_logger.level
    yield
    root_logger.handlers[:] = root_handlers
    root_logger.setLevel(root_level)
    package_logger.setLevel(package_level)
    logging.captureWarnings(False)


@pytest.fixture
def train_model(stack):
    """Commit messages through an in-process worker, which starts faster than a subprocess."""
    from stream_nb.demo.scenarios import DemoPipeline
    from stream_nb.worker.warm import warm_up

    def process_messages(messages, **overrides):
        settings = stack.build_settings(**overrides)
        # With a cold kernel cache, compilation could exceed the pipeline's readiness timeout.
        warm_up(settings)
        with DemoPipeline(settings) as pipeline:
            pipeline.send(messages)
            pipeline.drain()

    return process_messages
