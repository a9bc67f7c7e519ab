"""Runs `stream-nb serve` as a subprocess, and posts to it."""

import http.client
import json
from contextlib import closing
from urllib.parse import urlsplit

from tests.support.worker import WorkerProcess


def post_json(url, path, body, headers=None):
    """Return the status and the parsed reply. A `body` of bytes is sent unchanged."""
    content = body if isinstance(body, bytes) else json.dumps(body).encode()
    with closing(http.client.HTTPConnection(urlsplit(url).netloc, timeout=60)) as connection:
        connection.request(
            "POST", path, content, {"Content-Type": "application/json", **(headers or {})}
        )
        response = connection.getresponse()
        return response.status, json.loads(response.read())


class ApiProcess(WorkerProcess):
    """The API of `stack`'s model. As a context manager, it kills the process at exit."""

    def __init__(self, stack, *options):
        super().__init__(options, stack.directory, stack.get_environment(), ("-m", "stream_nb"))
        self.url = f"http://{self.listen}/"

    def _start_process(self, program, arguments, environment):
        return super()._start_process(program, ["serve", *arguments[1:]], environment)

    def post(self, path, body, headers=None):
        return post_json(self.url, path, body, headers)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
