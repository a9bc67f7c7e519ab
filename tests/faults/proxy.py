"""A loopback TCP proxy between workers and Redis that injects a network fault into one commit."""

import re
import socket
from contextlib import suppress
from dataclasses import dataclass, field
from enum import StrEnum
from threading import Event, Lock, Thread
from typing import NamedTuple

from scripts.servers import allocate_port

#: Occurs only in the JSON plan of a commit.
_COMMIT_MARKER = b'"writes":'
#: The commit script's reply, 1 if it was applied. A large commit is a MULTI, in whose reply it
#: follows an OK.
_COMMIT_REPLY = re.compile(rb"(?:^|\+OK\r\n):([01])\r\n")
_RECEIVE_BYTES = 2**18
#: Seconds to wait for Redis's reply to a delayed commit.
_REPLY_TIMEOUT = 10


class CommitFault(StrEnum):
    """In each case the worker's connection is closed, so it cannot know the commit's outcome."""

    #: Redis applies the commit.
    REPLY_LOST = "reply lost"
    #: Redis never receives the commit.
    REQUEST_LOST = "request lost"
    #: Redis receives the commit after the worker has recovered, just before its next commit.
    REQUEST_DELAYED = "request delayed"


@dataclass(frozen=True)
class _Injection:
    fault: CommitFault
    #: Set when a delayed commit may be forwarded.
    released: Event = field(default_factory=Event)
    #: Set when the fault has taken effect.
    completed: Event = field(default_factory=Event)


class _Request(NamedTuple):
    """One command, or all the commands from MULTI to EXEC."""

    data: bytes
    #: Those of the last command.
    arguments: list[bytes]

    @property
    def is_commit(self):
        return _COMMIT_MARKER in self.data

    @property
    def is_lock_request(self):
        """Whether this runs read_changelog.lua with a nonzero lock expiry."""
        match self.arguments:
            case [b"EVALSHA", _, b"3", _, changelog_key, *_, lock_milliseconds, _]:
                return changelog_key.endswith(b":log") and lock_milliseconds != b"0"
        return False


class RedisProxy:
    def __init__(self, target_port):
        self._target_port = target_port
        self._lock = Lock()
        self._pending_injection = None
        #: The latest REQUEST_DELAYED injection that has intercepted a commit.
        self._delayed_injection = None
        self._listener = socket.create_server(("127.0.0.1", allocate_port()))
        self.url = f"redis://127.0.0.1:{self._listener.getsockname()[1]}/0"
        Thread(target=self._accept_connections, daemon=True).start()

    def set_target_port(self, port):
        """Forward new connections to `port`. Open connections are not affected."""
        self._target_port = port

    def inject_fault(self, fault):
        """Apply `fault` to the next commit. Returns an Event that is set once it has happened."""
        injection = _Injection(CommitFault(fault))
        self._schedule_injection(injection)
        return injection.completed

    def close(self):
        _shut_down(self._listener)
        self._listener.close()
        if self._delayed_injection:
            self._delayed_injection.released.set()

    def _schedule_injection(self, injection):
        with self._lock:
            self._pending_injection = injection

    def _claim_injection(self, request):
        """Return the pending injection if `request` is a commit. Only one caller gets it."""
        with self._lock:
            injection = self._pending_injection
            if injection is None or not request.is_commit:
                return None
            self._pending_injection = None
            return injection

    def _accept_connections(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                Thread(target=self._serve_connection, args=(client,), daemon=True).start()

    def _serve_connection(self, client):
        address = ("127.0.0.1", self._target_port)
        with client, suppress(OSError, EOFError), socket.create_connection(address) as server:
            for connection in (client, server):
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            # Holds an injection while its commit awaits a reply on this connection.
            awaiting_reply = []
            arguments = (client, server, awaiting_reply)
            Thread(target=self._forward_replies, args=arguments, daemon=True).start()
            try:
                self._forward_requests(*arguments)
            finally:
                _shut_down(server)

    def _forward_requests(self, client, server, awaiting_reply):
        # A connection that opens after a commit was delayed belongs to the recovering worker.
        delayed_injection = self._delayed_injection
        with client.makefile("rb") as reader:
            while True:
                request = _read_request(reader)
                if delayed_injection and (request.is_lock_request or request.is_commit):
                    delayed_injection.released.set()
                    delayed_injection.completed.wait(_REPLY_TIMEOUT)
                    delayed_injection = None
                injection = self._claim_injection(request)
                match injection and injection.fault:
                    case CommitFault.REQUEST_LOST:
                        injection.completed.set()
                        return
                    case CommitFault.REQUEST_DELAYED:
                        awaiting_reply.append(injection)
                        self._delayed_injection = injection
                        _shut_down(client)
                        injection.released.wait()
                        server.sendall(request.data)
                        injection.completed.wait(_REPLY_TIMEOUT)
                        return
                    case CommitFault.REPLY_LOST:
                        awaiting_reply.append(injection)
                server.sendall(request.data)

    def _forward_replies(self, client, server, awaiting_reply):
        with suppress(OSError):
            while data := server.recv(_RECEIVE_BYTES):
                injection = awaiting_reply[0] if awaiting_reply else None
                is_delayed = injection and injection.fault == CommitFault.REQUEST_DELAYED
                if injection and (reply := _COMMIT_REPLY.search(data)):
                    if reply[1] == b"1" or is_delayed:
                        injection.completed.set()
                        break
                    # Redis rejected this commit, so drop the reply to a later one.
                    self._schedule_injection(awaiting_reply.pop())
                if not is_delayed:
                    client.sendall(data)
        _shut_down(client)


def _read_request(reader):
    """Read one whole request in RESP, or raise EOFError if the client disconnects first."""
    chunks = []
    is_in_transaction = False
    while True:
        arguments = []
        for _ in range(_read_length(reader, chunks)):
            size = _read_length(reader, chunks)
            chunks.append(reader.read(size + len(b"\r\n")))
            if len(chunks[-1]) < size + len(b"\r\n"):
                raise EOFError
            arguments.append(chunks[-1][:size])
        if arguments[0] in (b"MULTI", b"EXEC"):
            is_in_transaction = arguments[0] == b"MULTI"
        if not is_in_transaction:
            return _Request(b"".join(chunks), arguments)


def _read_length(reader, chunks):
    """Read a `*N` or `$N` header line, append it to `chunks` and return N."""
    line = reader.readline()
    if not line.endswith(b"\r\n"):
        raise EOFError
    chunks.append(line)
    return int(line[1:])


def _shut_down(connection):
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
