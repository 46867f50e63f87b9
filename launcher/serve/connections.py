"""Accepts HTTP connections, and keeps their number below the limit on open files.

A connection that waits for its client is closed when the client takes too long, and sooner when
its place is needed. So idle sockets cannot keep a request or a health probe out.
"""

import asyncio
import heapq
import logging
import resource
import socket
import struct
import time
from collections.abc import Callable
from contextlib import suppress

import msgspec
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from runtime.api.errors import unavailable
from runtime.observability.log_limit import LogLimit

logger = logging.getLogger(__name__)

HEADER_SECONDS = 10.0  # from the connection's start or its last response to the end of the headers
READER_SECONDS = 300.0  # in which a client takes nothing of its response
SPARE_CONNECTIONS = 4096  # beyond one for each request that may run or queue

_WANTED_FILES = 1 << 16
# The launcher's own: pipes and sockets to the ranks, twice during a restart, and the store's files.
_RESERVED_FILES, _RESERVED_PER_RANK = 128, 8
# However full the server is, a new connection has this long to send its headers, or a begun body.
_GRACE_SECONDS, _BODY_GRACE_SECONDS = 1.0, 0.25
_STALL_SECONDS = 2.0  # after which a client that reads nothing may lose its place
_SWEEP_SECONDS = 1.0
_RETRY_SECONDS = 0.02
# These two bound one turn of the event loop, and a connection's buffers.
_ACCEPTS_PER_TURN = 64
_BUFFER_BYTES = 32 << 10

_FULL = msgspec.json.encode(
    unavailable("it has too many connections, and closed this one; retry later").body()
)
_FULL_RESPONSE = (
    b"HTTP/1.1 503 Service Unavailable\r\ncontent-type: application/json\r\nretry-after: 1\r\n"
    b"connection: close\r\ncontent-length: %d\r\n\r\n%b" % (len(_FULL), _FULL)
)
_TCP_INFO = struct.Struct("=52xI")  # from Linux's: the milliseconds since data last came
_CALL_STARTS = (b"POST /v1/", b"POST /generate")  # of the requests that are no probe or command


def raise_file_limit() -> None:
    """Lift the soft limit on open files towards the hard one."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _WANTED_FILES)), hard))


def connection_limit(ranks: int, places: int) -> int:
    """Count the connections that this process can hold beside the files that it needs itself."""
    files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    usable = max(files - _RESERVED_FILES - _RESERVED_PER_RANK * ranks, files // 4)
    return min(usable, places + SPARE_CONNECTIONS)


class Connection(asyncio.BufferedProtocol):
    """Wraps uvicorn's protocol for one client, and tracks whether client or server is awaited."""

    def __init__(
        self,
        new_protocol: Callable[["Connection"], asyncio.Protocol],
        buffer: memoryview,
        on_close: Callable[["Connection"], None],
    ) -> None:
        self.last_active = self._opened = self._idle_since = time.monotonic()
        self._protocol = new_protocol(self)
        self._buffer = buffer
        self._on_close = on_close
        self._transport: asyncio.Transport | None = None
        self._handlers = 0
        self._awaits_body = self._answered = False

    async def handle(self, app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
        """Run `app` for one of this connection's requests."""
        more_body = True

        async def tracked_receive() -> Message:
            nonlocal more_body
            self._awaits_body = more_body
            message = await receive()
            more_body, self._awaits_body = message.get("more_body", False), False
            return message

        async def tracked_send(message: Message) -> None:
            await send(message)
            self.last_active = time.monotonic()

        self._handlers += 1
        try:
            await app(scope, tracked_receive, tracked_send)
        finally:
            self._handlers -= 1
            self._awaits_body, self._answered, self._idle_since = False, True, time.monotonic()

    def expired(self, now: float) -> bool:
        if self._has_unsent:
            return now - self.last_active > READER_SECONDS
        return not self._handlers and now - self._idle_since > HEADER_SECONDS

    def evictable(self, now: float) -> bool:
        """Say whether it waits for its client, which has had a fair chance."""
        if self._has_unsent:
            return now - self.last_active > _STALL_SECONDS
        if self._handlers:
            return self._awaits_body and now - self._opened > _BODY_GRACE_SECONDS
        return self._answered or now - self._opened > _GRACE_SECONDS

    def evict(self) -> None:
        """Close it with a 503, which answers a request that may be on its way."""
        if self._transport is not None and not (self._has_unsent or self._transport.is_closing()):
            self._transport.write(_FULL_RESPONSE)
        self.abort()

    def abort(self) -> None:
        if self._transport is not None:
            self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        assert isinstance(transport, asyncio.Transport)
        self._transport = transport
        transport.set_write_buffer_limits(_BUFFER_BYTES)
        self._protocol.connection_made(transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._on_close(self)
        self._protocol.connection_lost(exc)
        self._transport = None  # it refers back to this, and so does the protocol
        del self._protocol

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._buffer

    def buffer_updated(self, nbytes: int) -> None:
        if not self._has_unsent:  # or a client that sends would pass for one that reads
            self.last_active = time.monotonic()
        self._protocol.data_received(bytes(self._buffer[:nbytes]))

    def pause_writing(self) -> None:
        self._protocol.pause_writing()

    def resume_writing(self) -> None:
        self._protocol.resume_writing()

    @property
    def _has_unsent(self) -> bool:
        return self._transport is not None and self._transport.get_write_buffer_size() > 0


class Acceptor:
    """Accepts at most `limit` connections at a time. The others wait in the kernel's queue."""

    def __init__(
        self,
        listener: socket.socket,
        limit: int,
        new_protocol: Callable[[Connection], asyncio.Protocol],
        on_refusal: Callable[[], None],
    ) -> None:
        self._on_refusal = on_refusal
        self._listener = listener
        self._limit = limit
        self._new_protocol = new_protocol
        self._loop = asyncio.get_running_loop()
        self._buffer = memoryview(bytearray(_BUFFER_BYTES))  # each read is passed on at once
        self._open: set[Connection] = set()
        self._opening: set[asyncio.Task] = set()
        self._log_limit = LogLimit()
        listener.setblocking(False)
        self._resuming = self._loop.call_soon(self._resume)
        self._sweeping = self._loop.call_soon(self._sweep)

    def close(self) -> None:
        """Take no more connections."""
        self._resuming.cancel()
        self._sweeping.cancel()
        self._loop.remove_reader(self._listener)
        self._listener.close()

    def abort_all(self) -> None:
        for connection in list(self._open):
            connection.abort()

    def _resume(self) -> None:
        self._loop.add_reader(self._listener, self._accept)

    def _accept(self) -> None:
        if len(self._open) >= self._limit:
            return self._make_room()
        enough = min(len(self._open) + _ACCEPTS_PER_TURN, self._limit)
        for _ in range(8 * _ACCEPTS_PER_TURN):  # turning one away takes far less than serving it
            try:
                accepted = self._listener.accept()[0]
            except (BlockingIOError, ConnectionAbortedError):
                return
            except OSError:  # no descriptor or no memory after all
                return self._make_room()
            # If clients come faster than they can be served, the kernel's queue would overflow
            # and keep probes out as well.
            if len(self._open) > self._limit // 2 and _is_excess(accepted):
                self._turn_away(accepted)
                continue
            self._adopt(accepted)
            if len(self._open) >= enough:
                return

    def _turn_away(self, accepted: socket.socket) -> None:
        self._on_refusal()
        with accepted, suppress(OSError):
            accepted.send(_FULL_RESPONSE, socket.MSG_DONTWAIT)
            accepted.recv_into(self._buffer, 0, socket.MSG_DONTWAIT)  # unread data would reset it

    def _adopt(self, accepted: socket.socket) -> None:
        connection = Connection(self._new_protocol, self._buffer, self._open.discard)
        self._open.add(connection)
        task = self._loop.create_task(
            self._loop.connect_accepted_socket(lambda: connection, accepted)
        )
        self._opening.add(task)
        task.add_done_callback(self._opening.discard)

    def _make_room(self) -> None:
        """Close the connections that have been silent for longest, and try again shortly."""
        now = time.monotonic()
        evictable = (each for each in self._open if each.evictable(now))
        victims = heapq.nsmallest(1 + self._limit // 16, evictable, lambda each: each.last_active)
        for each in victims:
            each.evict()
            self._on_refusal()
        if self._log_limit.admit("full") is not None:
            logger.warning(
                "%d connections are open and more are waiting, so idle ones are being closed; "
                "raise the limit on open files and --max-queued-requests if they are all wanted",
                len(self._open),
            )
        self._loop.remove_reader(self._listener)
        self._resuming = self._loop.call_later(0 if victims else _RETRY_SECONDS, self._resume)

    def _sweep(self) -> None:
        now = time.monotonic()
        for connection in [each for each in self._open if each.expired(now)]:
            connection.abort()
        self._sweeping = self._loop.call_later(_SWEEP_SECONDS, self._sweep)


def _is_excess(accepted: socket.socket) -> bool:
    """Say whether a connection queued long in the kernel, and is silent or brings a call."""
    info = accepted.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
    if _TCP_INFO.unpack(info)[0] <= 1000 * _GRACE_SECONDS:
        return False
    try:
        return accepted.recv(16, socket.MSG_PEEK | socket.MSG_DONTWAIT).startswith(_CALL_STARTS)
    except OSError:
        return True
