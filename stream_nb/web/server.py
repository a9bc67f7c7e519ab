"""The dashboard's HTTP server. It never writes to Redis or Kafka."""

import logging
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import closing, contextmanager
from http import HTTPStatus
from importlib.resources import files
from threading import Event, Thread
from urllib.parse import urlsplit

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import Headers, QueryParams
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from stream_nb.errors import INTERNAL_ERROR_MESSAGE, FatalError, RetriableError, UsageError
from stream_nb.monitoring.server import read_body, serve_http
from stream_nb.operations.compare import compare_models
from stream_nb.settings import Settings, mask_secrets
from stream_nb.store.history import SPANS
from stream_nb.web import DEFAULT_LISTEN_ADDRESS
from stream_nb.web.counts import CountsReporter
from stream_nb.web.data_access import StoreProvider, ThrottledCache
from stream_nb.web.http_helpers import (
    build_json_response,
    handle_http_exception,
    is_host_allowed,
    require_json_content_type,
)
from stream_nb.web.overview import SERVER_ERROR_MESSAGE, OverviewReporter
from stream_nb.web.predictions import PredictionReporter
from stream_nb.web.records import RecordFilter

logger = logging.getLogger(__name__)

_SAMPLE_INTERVAL_SECONDS = 1
_MIN_COMPARISON_SECONDS = 4
_CONTENT_TYPES_BY_EXTENSION = {
    "html": "text/html",
    "css": "text/css",
    "js": "text/javascript",
    "svg": "image/svg+xml",
}
_COMMON_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cache-Control": "no-store",
}


@contextmanager
def serve_dashboard(
    settings: Settings,
    listen_address: str = DEFAULT_LISTEN_ADDRESS,
    allowed_hosts: Collection[str] = (),
    challenger: str | None = None,
) -> Iterator[str]:
    """Serve the dashboard on background threads, and yield its URL.

    `allowed_hosts` are the names accepted in the Host header, besides localhost, the host of
    `listen_address` and IP addresses. `challenger` names a model to compare with.
    """
    with closing(StoreProvider(settings)) as store_provider:
        overview = OverviewReporter(store_provider)
        listen_host = urlsplit(f"//{listen_address}").hostname or ""
        app = Starlette(
            routes=[
                *_build_api_routes(store_provider, overview, challenger),
                *_build_static_routes(),
            ],
            middleware=[Middleware(_HostFilter, ["localhost", listen_host, *allowed_hosts])],
            exception_handlers={HTTPException: handle_http_exception},
        )
        stop_requested = Event()
        overview.take_sample()

        def run_sampler() -> None:
            while not stop_requested.wait(_SAMPLE_INTERVAL_SECONDS):
                overview.take_sample()

        Thread(target=run_sampler, name="sampler", daemon=True).start()
        try:
            with serve_http(listen_address, app, "the dashboard", _COMMON_HEADERS) as url:
                yield url
        finally:
            stop_requested.set()


def _build_api_routes(
    store_provider: StoreProvider, overview: OverviewReporter, challenger: str | None
) -> list[Route]:
    comparison = ThrottledCache(
        lambda: _compare_with_challenger(store_provider.settings, challenger),
        _MIN_COMPARISON_SECONDS,
    )
    counts = CountsReporter(store_provider)
    predictions = PredictionReporter(store_provider)

    async def get_liveness(_: Request) -> Response:
        return build_json_response("ok")

    async def predict_event(request: Request) -> Response:
        require_json_content_type(request.headers.get("Content-Type", ""))
        features_json = await read_body(request, store_provider.settings.max_message_size)
        return await _run_report(lambda: predictions.predict_features(features_json))

    reports: dict[str, Callable[[QueryParams], object]] = {
        "/api/overview": lambda query: overview.get_report(_parse_span(query.get("span") or None)),
        "/api/latest": lambda query: predictions.get_latest_predictions(_parse_filter(query)),
        "/api/record": lambda query: predictions.explain_id(query.get("id", "")),
        "/api/daily": lambda _: counts.get_daily_totals(),
        "/api/challenger": lambda _: comparison.get_value(),
        "/api/tokens": lambda _: counts.get_top_tokens(),
        "/api/table": lambda query: counts.get_field_tables(query.get("field") or None),
    }
    return [
        Route("/livez", get_liveness),
        Route("/api/try", predict_event, methods=["POST"]),
        *(_build_report_route(path, build_report) for path, build_report in reports.items()),
    ]


def _compare_with_challenger(settings: Settings, challenger: str | None) -> dict[str, object]:
    """An error is part of the report, so that the page shows the panel and the cause."""
    if challenger is None:
        return {}
    try:
        return {"comparison": compare_models(settings, challenger), "read_at": time.time()}
    except FatalError as error:
        return {"error": mask_secrets(str(error))}


def _build_report_route(path: str, build_report: Callable[[QueryParams], object]) -> Route:
    async def get_report(request: Request) -> Response:
        return await _run_report(lambda: build_report(request.query_params))

    return Route(path, get_report)


def _build_static_routes() -> list[Route]:
    responses = {
        f"/{file.name}": Response(
            file.read_bytes(), media_type=_CONTENT_TYPES_BY_EXTENSION[file.name.rpartition(".")[2]]
        )
        for file in files(__package__).joinpath("static").iterdir()
        if file.name.rpartition(".")[2] in _CONTENT_TYPES_BY_EXTENSION
    }
    responses["/"] = responses["/index.html"]
    return [Route(path, response, methods=["GET"]) for path, response in responses.items()]


class _HostFilter:
    """Rejects a request unless its Host header is one of `allowed_hosts` or an IP address.

    This prevents DNS rebinding: another site can resolve its own name to this machine, but its
    origin cannot be this machine's IP address.
    """

    def __init__(self, app: ASGIApp, allowed_hosts: Collection[str]) -> None:
        self._app = app
        self._allowed_hosts = frozenset(host.lower() for host in allowed_hosts if host)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        host = Headers(scope=scope).get("Host", "")
        app = self._app
        if not is_host_allowed(host, self._allowed_hosts):
            message = f"Host {host!r} is not allowed. Start the dashboard with --allow-host NAME."
            app = build_json_response({"error": message}, HTTPStatus.FORBIDDEN)
        await app(scope, receive, send)


async def _run_report(build_report: Callable[[], object]) -> Response:
    """Run `build_report`, which may block on Redis, in the thread pool."""
    try:
        return await run_in_threadpool(lambda: build_json_response(build_report()))
    except UsageError as error:
        raise HTTPException(HTTPStatus.BAD_REQUEST, mask_secrets(str(error))) from error
    except (RetriableError, FatalError) as error:
        raise HTTPException(HTTPStatus.SERVICE_UNAVAILABLE, mask_secrets(str(error))) from error
    except Exception as error:
        logger.exception(INTERNAL_ERROR_MESSAGE)
        raise HTTPException(HTTPStatus.INTERNAL_SERVER_ERROR, SERVER_ERROR_MESSAGE) from error


def _parse_filter(query: QueryParams) -> RecordFilter:
    return RecordFilter("mistakes" in query, query.get("true"), query.get("predicted"))


def _parse_span(span: str | None) -> int:
    """Return the `span` query parameter in seconds. The default is the shortest span."""
    valid_spans = [*map(str, SPANS)]
    if span is not None and span not in valid_spans:
        raise UsageError(f"span must be one of {', '.join(valid_spans)} seconds, got {span!r}.")
    return int(span or SPANS[0])
