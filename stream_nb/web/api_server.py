"""`serve`: the HTTP API's routes, error responses and metrics, and the threads behind them."""

import logging
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from http import HTTPStatus
from typing import override

from prometheus_client import CollectorRegistry, Gauge, Histogram
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route, Router
from starlette.types import Receive, Scope, Send

from stream_nb.errors import (
    INTERNAL_ERROR_MESSAGE,
    FatalError,
    InvalidMessageError,
    RetriableError,
    UsageError,
)
from stream_nb.kafka.async_producer import AsyncProducer
from stream_nb.kafka.batch import parse_partition
from stream_nb.monitoring.health import Health, build_monitoring_routes
from stream_nb.monitoring.server import read_body, serve_http
from stream_nb.serving.follower import ReplicaFollower
from stream_nb.serving.predictor import Predictor
from stream_nb.settings import Settings, mask_secrets
from stream_nb.web.api import ApiEndpoints, InvalidItemError
from stream_nb.web.api_access import AccessPolicy
from stream_nb.web.http_helpers import build_json_response, handle_http_exception
from stream_nb.web.openapi import build_openapi_document

logger = logging.getLogger(__name__)

#: A list may have this many times `--max-message-size`.
_BODY_SIZE_FACTOR = 4
_SIZE_REASONS = ("too-large", "too-many-items")
#: Upper bounds, in seconds.
_LATENCY_BUCKETS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.5, 2.5, 10)


@contextmanager
def serve_api(settings: Settings, listen_address: str, token: str | None = None) -> Iterator[str]:
    """Serve the API on background threads, and yield its URL.

    Raise UsageError for invalid settings. Redis, Kafka and the model may all appear later.
    """
    access_policy = AccessPolicy(listen_address, token)
    predictor = Predictor()
    follower = ReplicaFollower(settings, predictor)
    with ExitStack() as exit_stack:
        producer = exit_stack.enter_context(closing(AsyncProducer(settings)))
        metrics = _ApiMetrics(settings.model, follower, producer)
        endpoints = ApiEndpoints(settings, predictor, producer)
        handlers = {"/v1/predict": endpoints.predict_events, "/v1/label": endpoints.accept_labels}
        max_size = _BODY_SIZE_FACTOR * settings.max_message_size
        routes = [
            *(
                Route(
                    path,
                    _PostEndpoint(handle_body, access_policy, max_size, metrics),
                    methods=["POST"],
                )
                for path, handle_body in handlers.items()
            ),
            *build_monitoring_routes(_ReplicaHealth(predictor), metrics.registry),
            Route("/openapi.json", build_json_response(build_openapi_document()), methods=["GET"]),
        ]
        app = Router(routes, redirect_slashes=False)
        url = exit_stack.enter_context(serve_http(listen_address, app, "the API"))
        try:
            follower.load_replica()
        except UsageError:
            raise
        except RetriableError, FatalError:
            pass  # the follower retries, and logs the cause
        _warn_about_unread_topic(settings, predictor)
        follower.start()
        exit_stack.callback(follower.stop)
        yield url


def _warn_about_unread_topic(settings: Settings, predictor: Predictor) -> None:
    with suppress(RetriableError):  # no model yet
        topics = {parse_partition(name)[0] for name in predictor.replica.offsets}
        if topics and settings.input[0] not in topics:
            logger.warning(
                "The model '%s' has never read the topic '%s'. Pass the workers' --input, or "
                "nothing that is posted will be learned.",
                settings.model,
                settings.input[0],
            )


class _ReplicaHealth(Health):
    """Ready once there is a replica. Predictions without an id outlast any outage."""

    def __init__(self, predictor: Predictor) -> None:
        super().__init__()
        self._predictor = predictor

    @property
    @override
    def not_ready_reason(self) -> str | None:
        return None if self._predictor.has_replica else "the model is not loaded"

    @property
    @override
    def is_stalled(self) -> bool:
        return False  # the event loop that answers the probe also predicts


class _ApiMetrics:
    def __init__(self, model: str, follower: ReplicaFollower, producer: AsyncProducer) -> None:
        self.registry = CollectorRegistry()
        self._model = model
        self._latency = Histogram(
            "stream_nb_http_request_seconds",
            "Time to answer a request.",
            ["model", "path", "status"],
            registry=self.registry,
            buckets=_LATENCY_BUCKETS,
        )
        self._series: dict[tuple[str, int], Histogram] = {}
        gauges: list[tuple[str, str, Callable[[], float]]] = [
            ("replica_staleness_seconds", "Age of the replica.", lambda: follower.staleness),
            ("kafka_up", "Whether requests can be recorded.", lambda: producer.is_available),
        ]
        for name, description, get_value in gauges:
            gauge = Gauge(f"stream_nb_{name}", description, ["model"], registry=self.registry)
            gauge.labels(model).set_function(get_value)

    def record_request(self, path: str, status: int, seconds: float) -> None:
        if (series := self._series.get((path, status))) is None:
            series = self._latency.labels(self._model, path, int(status))
            self._series[path, status] = series
        series.observe(seconds)


@dataclass(frozen=True)
class _PostEndpoint:
    """An ASGI app, so that the metrics are recorded after the caller has its response."""

    handle_body: Callable[[bytes], Awaitable[Response]]
    access_policy: AccessPolicy
    max_body_size: int
    metrics: _ApiMetrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started_at = time.perf_counter()
        request = Request(scope, receive)
        try:
            self.access_policy.check_request(request)
            response = await self.handle_body(await read_body(request, self.max_body_size))
        except HTTPException as error:
            response = await handle_http_exception(request, error)
        except ClientDisconnect:
            return
        except Exception as error:
            response = _build_error_response(error)
        await response(scope, receive, send)
        seconds = time.perf_counter() - started_at
        self.metrics.record_request(scope["route"].path, response.status_code, seconds)


def _build_error_response(error: Exception) -> Response:
    if isinstance(error, InvalidMessageError):
        content: dict[str, object] = {"error": error.detail, "reason": error.reason}
        if isinstance(error, InvalidItemError):
            content["index"] = error.index
        is_too_large = error.reason in _SIZE_REASONS
        status = HTTPStatus.CONTENT_TOO_LARGE if is_too_large else HTTPStatus.BAD_REQUEST
        return build_json_response(content, status)
    if isinstance(error, RetriableError):
        content = {"error": mask_secrets(str(error))}
        response = build_json_response(content, HTTPStatus.SERVICE_UNAVAILABLE)
        response.headers["Retry-After"] = "1"
        return response
    logger.error(INTERNAL_ERROR_MESSAGE, exc_info=error)
    content = {"error": "Internal error. The server's log has the details."}
    return build_json_response(content, HTTPStatus.INTERNAL_SERVER_ERROR)
