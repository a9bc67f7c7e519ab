"""The requests that the dashboard's server accepts and rejects."""

import http.client
import json
from contextlib import closing
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest

from scripts.servers import allocate_port
from stream_nb.errors import UsageError
from stream_nb.settings import Settings
from stream_nb.store.client import ModelStore
from stream_nb.store.keys import FORMAT_VERSION
from stream_nb.web.server import serve_dashboard
from tests.support import wait_until

JSON_HEADERS = {"Content-Type": "application/json"}


def send_request(url, path, method="GET", body=None, headers=None):
    """Return the `status`, `body` and `headers` of the response."""
    with closing(http.client.HTTPConnection(urlsplit(url).netloc, timeout=120)) as connection:
        connection.request(method, path, body, headers or {})
        response = connection.getresponse()
        return SimpleNamespace(
            status=response.status, body=response.read().decode(), headers=response.headers
        )


@pytest.fixture(scope="module")
def unavailable_redis_url():
    return f"redis://app:hunter2@127.0.0.1:{allocate_port()}/0"


@pytest.fixture(scope="module")
def url(unavailable_redis_url):
    """The URL of a dashboard whose Redis is unavailable."""
    settings = Settings(redis=unavailable_redis_url)
    with serve_dashboard(settings, "127.0.0.1:0", ["Wall.example"]) as url:
        yield url


@pytest.mark.parametrize(
    ("host", "expected_status"),
    [
        ("localhost:8464", 200),
        ("127.0.0.1", 200),
        ("[::1]:1", 200),
        ("wall.EXAMPLE:443", 200),
        ("other.example", 403),
        ("localhost.other.example", 403),
        ("127.0.0.1.other.example", 403),
        ("[", 403),
        ("", 403),
    ],
)
def test_host_header_must_be_an_allowed_name_or_an_ip_address(url, host, expected_status):
    get_response = send_request(url, "/api/overview", headers={"Host": host})
    post_response = send_request(url, "/api/try", "POST", headers=JSON_HEADERS | {"Host": host})

    assert get_response.status == expected_status
    assert (post_response.status == 403) == (expected_status == 403)


@pytest.mark.parametrize(
    ("arguments", "expected_status"),
    [
        (["/livez"], 200),
        (["/"], 200),
        (["/../server.py"], 404),
        (["/api/overview?span=7"], 400),
        (["/api/tokens"], 503),
        (["/api/record?id=a"], 503),
        (["/api/overview", "POST", None, JSON_HEADERS], 405),
        (["/api/try", "POST", None, {"Content-Type": "text/plain"}], 415),
        (["/api/try", "POST", None, JSON_HEADERS | {"Content-Length": "9999999"}], 413),
        (["/api/try", "POST", None, JSON_HEADERS | {"Content-Length": "-1"}], 400),
        (["/api/try", "POST", [b" " * 2**20, b"{}"], JSON_HEADERS], 413),  # chunked
        (["/api/try", "POST", b"[1]", JSON_HEADERS], 400),
        (["/api/try", "POST", b'{"a": "\xff"}', JSON_HEADERS], 400),
        (["/api/try", "POST", b'{"a": 1}', JSON_HEADERS], 503),
    ],
)
def test_status_code_identifies_why_a_request_failed(url, arguments, expected_status):
    assert send_request(url, *arguments).status == expected_status


def test_outage_is_reported_without_the_password(url):
    response = send_request(url, "/api/overview")

    assert json.loads(response.body)["state"] == "down"
    assert "hunter2" not in response.body
    assert "default-src 'self'" in response.headers["Content-Security-Policy"]


def test_port_in_use_is_a_usage_error(url, unavailable_redis_url, cleanup):
    settings = Settings(redis=unavailable_redis_url)

    with pytest.raises(UsageError, match="its own --listen"):
        cleanup.enter_context(serve_dashboard(settings, urlsplit(url).netloc))


def test_missing_redis_password_fails_at_startup(start_redis, cleanup):
    settings = Settings(redis=start_redis(["requirepass pw"]).url)

    with pytest.raises(UsageError, match="refused the login"):
        cleanup.enter_context(serve_dashboard(settings, "127.0.0.1:0"))


def test_corrupt_model_is_reported_and_sampling_continues(start_redis, cleanup):
    settings = Settings(redis=start_redis().url, kafka=f"127.0.0.1:{allocate_port()}")
    url = cleanup.enter_context(serve_dashboard(settings, "127.0.0.1:0"))
    store = cleanup.enter_context(closing(ModelStore(settings)))

    def get_state():
        return json.loads(send_request(url, "/api/overview").body)["state"]

    store.redis.hset(store.keys.meta, "format", FORMAT_VERSION)
    wait_until(lambda: get_state() == "unreadable", "the state 'unreadable'")
    store.redis.delete(store.keys.meta)
    wait_until(lambda: get_state() == "no-model", "the state 'no-model'")
