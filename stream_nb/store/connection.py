"""Resolves a `--redis` URL to a client of the one server that may write a model's keys.

A client never retries, because a command whose reply was lost may have been applied. After any
error the caller reconnects, which also follows a failover or a migrated hash slot.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

from redis import Redis, exceptions
from redis.backoff import NoBackoff
from redis.connection import PythonRespSerializer, parse_url
from redis.retry import Retry
from redis.sentinel import Sentinel

from stream_nb.errors import FatalError, RetriableError, UsageError

type _ClientOptions = dict[str, Any]

#: COPY and XADD MINID are the newest features that a commit uses.
MIN_SERVER_VERSION = "6.2"

_DEFAULT_OPTIONS: _ClientOptions = {
    "socket_timeout": 5.0,
    "socket_connect_timeout": 2.0,
    "retry": Retry(NoBackoff(), 0),
    "protocol": 2,
}
_URL_FORMATS = (
    "redis://HOST:PORT/DB, redis+sentinel://HOST:PORT,HOST:PORT/SERVICE, "
    "redis+cluster://HOST:PORT,HOST:PORT, any of those with rediss for TLS, or unix://PATH"
)
_DEFAULT_SENTINEL_PORT = 26379
#: Arguments of more bytes than this are written to the socket without a copy.
_MAX_BUFFERED_BYTES = 6000
#: An error inside a script, or a command that the server lacks or denies.
_COMMAND_FAILURE_PATTERN = re.compile(r"user_script|unknown command|without MULTI|NOPERM")
#: Server states in which a script is rejected before its first write, in any version's wording.
_TRANSIENT_ERROR_PATTERN = re.compile(
    r"\b(OOM|READONLY|MISCONF|NOREPLICAS|MASTERDOWN|CLUSTERDOWN|TRYAGAIN)\b|maxmemory"
    r"|read.only replica|non local key|cluster is down|slot is not stable"
    r"|Errors writing|persist (on|to) disk|good (replicas|slaves)|Link with MASTER"
)


class _RedisUrl(NamedTuple):
    #: "sentinel", "cluster", or "" for a standalone server.
    topology: str
    #: The client options for each host in the URL.
    servers: list[_ClientOptions]
    #: The name under which the sentinels monitor the primary. Empty for other topologies.
    service_name: str


def connect(url: str, key: str) -> Redis:
    """Return a client of the server that owns `key`, trying the hosts of `url` in order."""
    try:
        topology, servers, service_name = _parse_redis_url(url)
        if topology == "sentinel":
            servers = [_discover_primary(servers, service_name)]
        clients = [_create_client(options) for options in servers]
    except (ValueError, TypeError) as error:
        # Neither the URL nor redis-py's message is shown: both can hold a badly escaped password.
        raise UsageError(
            f"--redis is not a valid URL. Use {_URL_FORMATS}; percent-encode any "
            "/ ? # or @ in a password."
        ) from error
    for client, options in zip(clients, servers, strict=True):
        try:
            client.exists(key)
        except exceptions.MovedError as redirect:
            client.close()
            options.update(host=redirect.host, port=redirect.port)
            return _create_client(options)
        except exceptions.RedisError:
            if client is clients[-1]:
                raise
        else:
            break
    return client


def _create_client(options: _ClientOptions) -> Redis:
    client = Redis(**options)
    # hiredis copies a whole command to serialize it; this serializer does not copy large values.
    serializer = PythonRespSerializer(_MAX_BUFFERED_BYTES, client.get_encoder().encode)
    client.connection_pool.connection_kwargs["command_packer"] = serializer
    return client


def _parse_redis_url(url: str) -> _RedisUrl:
    parts = urlsplit(url)
    scheme, _, topology = parts.scheme.partition("+")
    if topology not in ("", "sentinel", "cluster"):
        raise ValueError(f"Unknown topology {topology!r} in the URL scheme.")
    credentials, separator, hosts = parts.netloc.rpartition("@")
    service_name = ""
    path = parts.path
    if topology == "sentinel":
        service_name, _, database = parts.path.lstrip("/").partition("/")
        path = f"/{database}"
        if not service_name:
            raise ValueError("The path of a Sentinel URL must start with the service name.")
    servers = []
    for host in hosts.split(","):
        host_url = f"{scheme}://{credentials}{separator}{host}{path}?{parts.query}"
        options = _DEFAULT_OPTIONS | parse_url(host_url)  # type: ignore[no-untyped-call]
        options.pop("connection_class", None)
        if scheme == "unix":
            options["unix_socket_path"] = options.pop("path", None)
        servers.append(options | {"ssl": scheme == "rediss"})
    return _RedisUrl(topology, servers, unquote(service_name))


def _discover_primary(sentinels: list[_ClientOptions], service_name: str) -> _ClientOptions:
    """Return the client options of the primary that `sentinels` report for `service_name`."""
    options = dict(sentinels[0])
    credentials = {name: options.pop(f"sentinel_{name}", None) for name in ("username", "password")}
    common_options = {
        name: value for name, value in options.items() if name not in ("host", "port", "db")
    }
    addresses = [
        (sentinel.get("host", "localhost"), sentinel.get("port", _DEFAULT_SENTINEL_PORT))
        for sentinel in sentinels
    ]
    sentinel_client = Sentinel(addresses, sentinel_kwargs=common_options | credentials)
    host, port = sentinel_client.discover_master(service_name)
    return options | {"host": host, "port": port}


@contextmanager
def translate_errors() -> Iterator[None]:
    """Re-raise redis-py's exceptions as `UsageError`, `FatalError` or `RetriableError`."""
    try:
        yield
    except exceptions.AuthenticationError as error:
        raise UsageError(
            f"Redis refused the login ({error}). "
            "Pass the credentials in --redis, as redis://USER:PASSWORD@HOST."
        ) from error
    except exceptions.NoPermissionError as error:
        raise FatalError(
            f"Redis denied a command ({error}). Allow it in this user's ACL."
        ) from error
    except exceptions.OutOfMemoryError as error:
        raise RetriableError("Redis is full. Raise its maxmemory, or free some memory.") from error
    except exceptions.ResponseError as error:
        raise _translate_response_error(error) from error
    except exceptions.RedisError as error:
        raise _translate_connection_error(str(error).rstrip(".")) from error


def is_transient_error(message: str) -> bool:
    """Return whether a script's error `message` reports a server state that may pass."""
    return _TRANSIENT_ERROR_PATTERN.search(message) is not None


def build_partial_commit_error(cause: str) -> FatalError:
    return FatalError(
        f"Redis applied only part of a commit ({cause}), so the model is inconsistent. Fix that "
        "cause and delete the model's keys. Then import an export, or run with --rebuild."
    )


def _translate_response_error(error: exceptions.ResponseError) -> Exception:
    message = str(error)
    if match := re.search(r"\bPARTIAL (.*)", message):
        return build_partial_commit_error(match[1])
    if "WRONGTYPE" in message:
        return FatalError(
            f"A Redis key of this model has the wrong type ({error}). "
            "Rename that key, or use a different --model."
        )
    if _COMMAND_FAILURE_PATTERN.search(message) and not is_transient_error(message):
        return FatalError(
            f"Redis failed to run a command ({error}). Use Redis {MIN_SERVER_VERSION} or later, "
            "and check this user's ACL with `stream-nb doctor`."
        )
    return RetriableError(f"Redis refused a command: {error}")


def _translate_connection_error(cause: str) -> RetriableError:
    if "CERTIFICATE_VERIFY_FAILED" not in cause:
        return RetriableError(f"Redis does not answer ({cause}). Start it, or check --redis.")
    hint = "Add ssl_ca_certs=FILE to the query of --redis."
    if "mismatch" in cause:
        hint = (
            "Connect by a name in the certificate, which a Cluster announces under "
            "cluster-preferred-endpoint-type hostname, or add ssl_check_hostname=false to the "
            "query of --redis."
        )
    return RetriableError(f"Redis's TLS certificate is not accepted ({cause}). {hint}")
