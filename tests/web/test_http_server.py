"""HTTP clients that reset or hold their connections."""

import http.client
import socket
import struct
import threading
from contextlib import closing, suppress
from urllib.parse import urlsplit

import pytest
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route

from stream_nb.monitoring import server
from tests.support import wait_until

LARGE_RESPONSE_SIZE = 32 * 2**20
INCOMPLETE_REQUESTS = [
    b"",
    b"GET /small HTTP/1.1\r\nHost:",
    b"POST /echo HTTP/1.1\r\nHost: a\r\nContent-Length: 9\r\n\r\n{",
]
LARGE_REQUEST = b"GET /large HTTP/1.1\r\nHost: a\r\n\r\n"


@pytest.fixture
def release_response():
    return threading.Event()


@pytest.fixture
def address(release_response, caplog):
    """The address of a server. The test fails if the server logs anything."""

    async def echo_body(request):
        return Response(await server.read_body(request, 100))

    def wait_for_release(_):
        release_response.wait(60)
        return Response("late")

    app = Starlette(
        routes=[
            Route("/small", Response("ok")),
            Route("/large", Response(bytes(LARGE_RESPONSE_SIZE))),
            Route("/echo", echo_body, methods=["POST"]),
            Route("/slow", wait_for_release),
        ]
    )
    with server.serve_http("127.0.0.1:0", app, "test server") as url:
        yield "127.0.0.1", urlsplit(url).port
    wait_until(
        lambda: all(thread.name != "test server" for thread in threading.enumerate()),
        "the server's thread to end",
    )
    assert not caplog.get_records("call") + caplog.records


@pytest.fixture
def open_connection(cleanup, address):
    """Connect and send `data`. The connection stays open until the server has stopped."""

    def connect(data):
        connection = cleanup.enter_context(socket.create_connection(address, timeout=60))
        connection.sendall(data)
        return connection

    return connect


def fetch_status(address):
    with closing(http.client.HTTPConnection(*address, timeout=60)) as connection:
        connection.request("GET", "/small")
        return connection.getresponse().status


def read_until_closed(connection):
    received = bytearray()
    with suppress(ConnectionResetError):
        while data := connection.recv(2**20):
            received += data
    return received


def test_reset_connections_and_invalid_requests_are_not_logged(address, open_connection):
    for data in [*INCOMPLETE_REQUESTS, LARGE_REQUEST, b"\x16\x03\x01 TLS\r\n\r\n"]:
        connection = open_connection(data)
        assert fetch_status(address) == 200
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        connection.close()

    assert fetch_status(address) == 200


def test_held_connections_are_capped_take_no_thread_and_block_no_probe(
    address, open_connection, monkeypatch
):
    monkeypatch.setattr(server, "MAX_CONNECTIONS", 10)
    monkeypatch.setattr(server, "CLIENT_TIMEOUT", 600)
    thread_count = threading.active_count()

    connections = [open_connection(data) for data in INCOMPLETE_REQUESTS * 10]

    assert fetch_status(address) == 200
    assert threading.active_count() <= thread_count
    assert all(read_until_closed(connection) == b"" for connection in connections[:20])


def test_slow_clients_time_out_and_slow_responses_do_not(
    open_connection, release_response, monkeypatch
):
    monkeypatch.setattr(server, "CLIENT_TIMEOUT", 0.5)
    awaiting_response = open_connection(b"GET /slow HTTP/1.1\r\nHost: a\r\n\r\n")
    not_reading = open_connection(LARGE_REQUEST)
    not_reading.recv(1)

    for connection in [open_connection(data) for data in INCOMPLETE_REQUESTS]:
        assert read_until_closed(connection) == b""
    release_response.set()

    assert len(read_until_closed(not_reading)) < LARGE_RESPONSE_SIZE
    assert read_until_closed(awaiting_response).endswith(b"late")
