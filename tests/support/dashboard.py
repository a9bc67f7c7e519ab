"""Runs `stream-nb dashboard` as a subprocess."""

import subprocess
import sys
from contextlib import contextmanager

from tests.support.worker import build_environment


@contextmanager
def run_dashboard(stack, *options):
    """Start a dashboard for `stack`, and yield its process, with the page's URL as `url`."""
    command = [sys.executable, "-m", "stream_nb", "dashboard", "--listen", "127.0.0.1:0", *options]
    environment = build_environment(stack.get_environment())
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
        try:
            process.url = process.stdout.readline().strip()
            assert process.url, "the dashboard exited before it printed its URL"
            yield process
        finally:
            process.kill()
