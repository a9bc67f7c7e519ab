"""What the dashboard and the HTTP API share: JSON responses, and checks against other sites."""

import ipaddress
from functools import lru_cache
from http import HTTPStatus
from urllib.parse import urlsplit

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

JSON_CONTENT_TYPE = "application/json"


def build_json_response(content: object, status: int = HTTPStatus.OK) -> Response:
    return Response(msgspec.json.encode(content), status, media_type=JSON_CONTENT_TYPE)


async def handle_http_exception(_: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    response = build_json_response({"error": error.detail}, error.status_code)
    response.headers.update(error.headers or {})
    return response


def require_json_content_type(content_type: str) -> None:
    """Raise HTTPException 415 for any other type. JSON from another origin needs a preflight."""
    if content_type.partition(";")[0].strip().lower() != JSON_CONTENT_TYPE:
        raise HTTPException(
            HTTPStatus.UNSUPPORTED_MEDIA_TYPE, f"Content-Type must be {JSON_CONTENT_TYPE}."
        )


@lru_cache(16)
def is_host_allowed(host_header: str, allowed_hosts: frozenset[str]) -> bool:
    """Return whether `host_header` names one of `allowed_hosts` or an IP address."""
    try:
        host = urlsplit(f"//{host_header}").hostname or ""
        return host in allowed_hosts or bool(ipaddress.ip_address(host))
    except ValueError:
        return False
