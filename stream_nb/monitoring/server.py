"""Serves an ASGI app on a `--listen` address, with uvicorn on one background thread."""

import asyncio
import socket
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import partial
from http import HTTPStatus
from threading import Thread
from typing import Any, cast, override
from urllib.parse import urlsplit

import uvicorn
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from stream_nb.errors import UsageError

#: Well below the usual limit of 1,024 file descriptors, which Kafka and Redis clients share.
MAX_CONNECTIONS = 256
#: Seconds in which a client must send its request, or read a response and send the next request.
CLIENT_TIMEOUT = 10.0
_LISTEN_BACKLOG = 128
#: Seconds in which running requests must finish once the server stops.
_SHUTDOWN_TIMEOUT = 2.0


@contextmanager
def serve_http(
    listen: str, app: ASGIApp, service_name: str, headers: Mapping[str, str] | None = None
) -> Iterator[str]:
    """Serve `app`, without lifespan events, and yield its URL. Every response gets `headers`.

    `listen` is `host:port`. If its port is 0, the URL has the port that the system assigned.
    Raise `UsageError` if the address cannot be bound.
    """
    config = uvicorn.Config(
        partial(_call_app, app),
        loop="asyncio",
        http=_LimitedProtocol,
        ws="none",
        lifespan="off",
        log_config=None,
        log_level="error",  # its warnings are about clients, which could flood the log
        access_log=False,
        proxy_headers=False,
        server_header=False,
        date_header=False,
        headers=list((headers or {}).items()),
        backlog=_LISTEN_BACKLOG,
    )
    listener = _bind_socket(listen, service_name)
    url = f"http://{listen.rpartition(':')[0]}:{listener.getsockname()[1]}/"
    server = _StoppableServer(config)
    thread = Thread(target=server.run, args=([listener],), name=service_name, daemon=True)
    thread.start()
    try:
        yield url
    finally:
        server.stop()
        thread.join(_SHUTDOWN_TIMEOUT)


async def read_body(request: Request, max_size: int) -> bytes:
    """Return the request's body, or raise HTTPException 413 if it exceeds `max_size` bytes."""
    declared_size = int(dict(request.scope["headers"]).get(b"content-length", 0))
    body = bytearray()
    while declared_size <= max_size:
        message = await request.receive()
        if message["type"] == "http.disconnect":
            raise ClientDisconnect
        body += message.get("body", b"")
        if len(body) > max_size:
            break
        if not message.get("more_body"):
            return bytes(body)
    raise HTTPException(HTTPStatus.CONTENT_TOO_LARGE, f"The body exceeds {max_size:,} bytes.")


def _bind_socket(listen: str, service_name: str) -> socket.socket:
    address = urlsplit(f"//{listen}")
    is_ipv6 = listen.startswith("[")
    try:
        listener = socket.create_server(
            (address.hostname or "", address.port or 0),
            family=socket.AF_INET6 if is_ipv6 else socket.AF_INET,
            dualstack_ipv6=is_ipv6 and socket.has_dualstack_ipv6(),
        )
    except OSError as error:
        raise UsageError(
            f"Cannot serve {service_name} at {listen}: {error.strerror}. "
            "Give each process on a machine its own --listen."
        ) from error
    # Accepted sockets inherit this. asyncio sets it only on the listeners that it creates.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


async def _call_app(app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
    with suppress(ClientDisconnect):
        await app(scope, receive, send)


class _StoppableServer(uvicorn.Server):
    """Sleeps until `stop`, where uvicorn would take the GIL ten times a second to poll a flag."""

    def __init__(self, config: uvicorn.Config) -> None:
        super().__init__(config)
        self._stop_requested: Future[None] = Future()

    def stop(self) -> None:
        """Request a shutdown, from any thread."""
        self._stop_requested.set_result(None)

    @override
    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await self.on_tick(0)  # sets the default headers
        await super().startup(sockets)

    @override
    async def main_loop(self) -> None:
        await asyncio.wrap_future(self._stop_requested)


class _LimitedProtocol(H11Protocol):
    """Adds `CLIENT_TIMEOUT` and `MAX_CONNECTIONS`.

    uvicorn has no timeout for an incomplete request, and its `limit_concurrency` leaves held
    connections open while it answers health probes with 503.
    """

    _timer: asyncio.TimerHandle

    @override
    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._start_timer()
        if len(self.connections) > MAX_CONNECTIONS:
            # The new connection is a candidate too: it is closed if all others are being served.
            connections = cast(set[_LimitedProtocol], self.connections)
            candidates = (other for other in connections if other._is_waiting_for_client())
            min(candidates, key=lambda other: other._timer.when())._abort_connection()

    @override
    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    @override
    def on_response_complete(self) -> None:
        if self in self.connections:
            self._timer.cancel()
            self._start_timer()
        super().on_response_complete()

    @override
    def shutdown(self) -> None:
        if self.cycle is not None and self.cycle.more_body:
            self._abort_connection()
        else:
            super().shutdown()

    def _is_waiting_for_client(self) -> bool:
        cycle = self.cycle
        return cycle is None or cycle.more_body or cycle.response_complete or self.flow.write_paused

    def _start_timer(self) -> None:
        self._timer = self.loop.call_later(CLIENT_TIMEOUT, self._handle_timeout)

    def _handle_timeout(self) -> None:
        if self._is_waiting_for_client():
            self._abort_connection()
        else:
            self._start_timer()

    def _abort_connection(self) -> None:
        self.connections.discard(self)
        self.transport.abort()
