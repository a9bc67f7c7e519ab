"""The worker's liveness and readiness, and the `/metrics`, `/livez` and `/readyz` endpoints."""

import time
from contextlib import AbstractContextManager
from http import HTTPStatus

from prometheus_client import CollectorRegistry, ProcessCollector, make_asgi_app
from prometheus_client.registry import Collector
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route, Router

from stream_nb.monitoring.server import serve_http

#: Seconds without a heartbeat after which the worker is stalled. Every timeout in the worker's
#: loop is shorter, and so is kernel compilation.
LIVENESS_TIMEOUT = 180


class Health:
    """Liveness and readiness. The worker's loop writes them, and any thread may read them."""

    def __init__(self) -> None:
        self._not_ready_reason: str | None = "starting"
        self._is_blocked = False
        self._last_heartbeat = time.monotonic()

    def set_ready(self) -> None:
        self._not_ready_reason = None

    def set_not_ready(self, reason: str, *, is_blocked: bool = False) -> None:
        """Fail the readiness probe. `reason` is its response body, so it must hold no secret.

        `is_blocked` distinguishes a fault from a normal step toward readiness.
        """
        self._is_blocked = is_blocked
        self._not_ready_reason = reason

    def record_heartbeat(self) -> None:
        self._last_heartbeat = time.monotonic()

    @property
    def not_ready_reason(self) -> str | None:
        """The reason last passed to `set_not_ready`, or None after `set_ready`."""
        return self._not_ready_reason

    @property
    def is_blocked(self) -> bool:
        """The value last passed to `set_not_ready`."""
        return self._is_blocked

    @property
    def heartbeat_age(self) -> float:
        """Seconds since the worker's loop last iterated."""
        return time.monotonic() - self._last_heartbeat

    @property
    def is_stalled(self) -> bool:
        return self.heartbeat_age > LIVENESS_TIMEOUT

    @property
    def is_ready(self) -> bool:
        return not (self._not_ready_reason or self.is_stalled)


def build_monitoring_routes(health: Health, metrics: Collector) -> list[Route]:
    """Return the routes of `/metrics`, `/livez` and `/readyz`."""
    registry = CollectorRegistry()
    registry.register(metrics)
    ProcessCollector(registry=registry)

    def get_liveness_error() -> str | None:
        return "the loop is stuck" if health.is_stalled else None

    async def get_liveness(_: Request) -> Response:
        return _build_probe_response(get_liveness_error())

    async def get_readiness(_: Request) -> Response:
        return _build_probe_response(get_liveness_error() or health.not_ready_reason)

    return [
        Route("/metrics", make_asgi_app(registry), methods=["GET"]),
        Route("/livez", get_liveness),
        Route("/readyz", get_readiness),
    ]


def serve_monitoring(
    listen: str, health: Health, metrics: Collector
) -> AbstractContextManager[str]:
    """Return a context manager that serves the three endpoints on `listen` and yields the URL."""
    router = Router(build_monitoring_routes(health, metrics), redirect_slashes=False)
    return serve_http(listen, router, "metrics")


def _build_probe_response(error: str | None) -> Response:
    status = HTTPStatus.SERVICE_UNAVAILABLE if error else HTTPStatus.OK
    return PlainTextResponse(f"{error or 'ok'}\n", status)
