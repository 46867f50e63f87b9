"""The listening end of a ZMQ channel that faces a network."""

import logging
import os
import struct
import threading
import time
from contextlib import suppress
from socket import IPPROTO_TCP, SHUT_RDWR, TCP_INFO
from types import SimpleNamespace

import zmq
from zmq.auth.thread import ThreadAuthenticator
from zmq.utils.monitor import recv_monitor_message

from runtime.distributed.control.curve import SecureAddress
from runtime.distributed.ports import borrow_socket, stop_listening

logger = logging.getLogger(__name__)

_DOMAIN = "flipserve"
# Connections that have not shown the key. One more pushes out the oldest.
MAX_PENDING = 64
# `tcpi_bytes_acked`. A caller without the key is sent only ZMQ's greeting and perhaps an error.
_BYTES_SENT, _MAX_BYTES_TO_STRANGER = struct.Struct("120xQ"), 128
# The listening end never sends, so only these probes tell it of a connection that has broken.
_KEEPALIVE: dict[int, int] = {
    zmq.TCP_KEEPALIVE: 1,
    zmq.TCP_KEEPALIVE_IDLE: 5,
    zmq.TCP_KEEPALIVE_INTVL: 5,
}
_EVENTS = (
    zmq.EVENT_LISTENING
    | zmq.EVENT_ACCEPTED
    | zmq.EVENT_HANDSHAKE_SUCCEEDED
    | zmq.EVENT_DISCONNECTED
)


class CurveListener:
    """A listening ZMQ socket that admits only the cluster's CURVE key, and counts other callers.

    ZMQ allows one authenticator for each context, so a listener has its own of both.
    """

    def __init__(self, kind: int, address: SecureAddress, options: dict[int, int]) -> None:
        self.strangers = 0
        self.broken_at: float | None = None  # when a peer left after the port had closed
        self._address = address
        self._context = zmq.Context()
        allowed = address.keys.pair("connects")[0]
        self._authenticator = ThreadAuthenticator(self._context)
        self._authenticator.configure_curve_callback(
            _DOMAIN, SimpleNamespace(callback=lambda _, key: key == allowed)
        )
        self._authenticator.start()  # before the bind: without it, ZMQ would admit any key
        self._open = self._admitted = 0  # connections, and those of them that had the key
        self._newest: list[int] = []  # the descriptors of the last `MAX_PENDING` that are open
        self._descriptor: int | None = None  # ZMQ's descriptor, while the port is open
        self._closing = threading.Lock()
        self.socket = self._context.socket(kind)
        address.prepare(self.socket)
        for option, value in {**_KEEPALIVE, **options}.items():
            self.socket.set(option, value)
        self.socket.curve_secretkey = address.keys.pair("listens")[1]
        self.socket.curve_server = True
        self.socket.zap_domain = _DOMAIN.encode()
        events = self.socket.get_monitor_socket(_EVENTS)
        threading.Thread(target=self._monitor, args=(events,), daemon=True).start()
        try:
            self.socket.bind(address.url)
        except zmq.ZMQError:
            self.close()
            raise

    def close(self, linger_ms: int = 0) -> None:
        with self._closing:
            if not self.socket.closed:
                # With its reader gone, a monitor would block ZMQ's own thread at the next event.
                self.socket.disable_monitor()
                self.socket.close(linger_ms)
            self._authenticator.stop()
        self._context.term()

    def _monitor(self, events: zmq.Socket) -> None:
        with suppress(zmq.ContextTerminated):
            while True:
                event = recv_monitor_message(events)
                self._handle(event["event"], int(event["value"]))
        events.close(0)

    def _handle(self, event: int, descriptor: int) -> None:
        if event == zmq.EVENT_LISTENING:
            self._descriptor = descriptor
        elif event == zmq.EVENT_ACCEPTED:
            self._open += 1
            self._newest.append(descriptor)
            if len(self._newest) > MAX_PENDING:
                self._drop_if_stranger(self._newest.pop(0))
        elif event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
            self._admitted += 1
            if self._admitted == self._address.peers:
                self._close_port()
        else:
            if descriptor in self._newest:
                self._newest.remove(descriptor)
            self._count_disconnection()

    def _close_port(self) -> None:
        # Not waiting for `close`, which may be waiting for this thread to read an event.
        if self._descriptor is not None and self._closing.acquire(blocking=False):
            try:
                if not self.socket.closed:
                    stop_listening(self._descriptor)
                self._descriptor = None
            finally:
                self._closing.release()

    def _drop_if_stranger(self, descriptor: int) -> None:
        """Hang up on a caller that has not shown the key. Events come late, so by now the
        descriptor may be closed or another socket's."""
        port = int(self._address.url.rpartition(":")[2])
        with suppress(OSError):
            held = os.dup(descriptor)
            try:
                with borrow_socket(held) as stream:
                    (sent,) = _BYTES_SENT.unpack(
                        stream.getsockopt(IPPROTO_TCP, TCP_INFO, _BYTES_SENT.size)
                    )
                    if stream.getsockname()[1] == port and sent <= _MAX_BYTES_TO_STRANGER:
                        stream.shutdown(SHUT_RDWR)
            finally:
                os.close(held)

    def _count_disconnection(self) -> None:
        """Count a disconnection as a stranger's once the admitted peers cannot account for it. Not
        every failed key exchange has an event, and none names its connection."""
        self._open -= 1
        if self._admitted > self._open:
            self._admitted -= 1
            if self._descriptor is None and self.broken_at is None:
                self.broken_at = time.monotonic()
            return
        self.strangers += 1
        if self.strangers.bit_count() == 1:  # a port scan must not fill the log
            logger.warning(
                "dropped a connection to %s that lacked the cluster's key (%d so far)",
                self._address.url,
                self.strangers,
            )
