"""Who may call the HTTP API: the holders of its token or, without one, this machine's programs."""

import ipaddress
import re
from hmac import compare_digest
from http import HTTPStatus
from urllib.parse import urlsplit

from starlette.exceptions import HTTPException
from starlette.requests import Request

from stream_nb.errors import UsageError
from stream_nb.web.http_helpers import is_host_allowed, require_json_content_type

_LOOPBACK_NAMES = frozenset({"localhost"})


class AccessPolicy:
    def __init__(self, listen_address: str, token: str | None) -> None:
        """Raise UsageError if other machines could call the API without a token."""
        if token is None and not _is_loopback(listen_address):
            raise UsageError(
                f"--listen {listen_address} is not a loopback address, so anyone who can reach it "
                "could write labels. Pass --token, or set STREAM_NB_TOKEN."
            )
        if token is not None and not re.fullmatch(r"[!-~]+", token):
            raise UsageError("--token must consist of printable ASCII characters, without spaces.")
        self._token = None if token is None else token.encode()

    def check_request(self, request: Request) -> None:
        """Raise HTTPException unless `request` is permitted and its body is declared as JSON."""
        headers = dict(request.scope["headers"])
        if self._token is not None:
            scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
            if scheme.lower() != b"bearer" or not compare_digest(token.strip(), self._token):
                raise HTTPException(
                    HTTPStatus.UNAUTHORIZED,
                    "Send the server's --token in the header 'Authorization: Bearer TOKEN'.",
                    {"WWW-Authenticate": "Bearer"},
                )
        # A browser adds Origin to every POST. The Host check also prevents DNS rebinding.
        elif b"origin" in headers or not is_host_allowed(
            headers.get(b"host", b"").decode("latin-1"), _LOOPBACK_NAMES
        ):
            raise HTTPException(
                HTTPStatus.FORBIDDEN,
                "Without --token, a request cannot have an Origin header, and its Host must be "
                "localhost or an IP address.",
            )
        require_json_content_type(headers.get(b"content-type", b"").decode("latin-1"))


def _is_loopback(listen_address: str) -> bool:
    try:
        host = urlsplit(f"//{listen_address}").hostname or ""
        return host in _LOOPBACK_NAMES or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
