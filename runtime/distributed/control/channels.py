"""Typed MessagePack frames over ZMQ. Nothing that arrives on a socket is ever unpickled."""

import logging
import secrets
import struct
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, TypeVar

import msgspec
import zmq

from runtime.distributed.control.curve import SecureAddress
from runtime.distributed.control.listener import CurveListener

T = TypeVar("T")

Address = str | SecureAddress

logger = logging.getLogger(__name__)

# ZMQ replaces a broken TCP connection without a word, and what was on its way is gone. So over
# TCP a frame begins with its sender's name and its number.
_NUMBERING = struct.Struct("<QQ")
# A secured socket limits its frames, so a message goes in pieces. Only the last is shorter.
_PIECE_BYTES = 32 << 20
_WAIT_MS = 500
# A connection mostly ends because its sender has, and that sender's launcher knows why.
_BROKEN_SECONDS = 3.0


@dataclass(frozen=True)
class Endpoints:
    """The addresses of a server's ZMQ channels. They are Unix sockets in a private folder, except
    for those that another host must reach."""

    folder: Path
    secured: Mapping[str, SecureAddress] = field(default_factory=dict)  # by name

    @property
    def requests(self) -> Address:
        """From the front end to the leader."""
        return self._named("requests")

    @property
    def updates(self) -> Address:
        """From the leader to the front end."""
        return self._named("updates")

    @property
    def results(self) -> Address:
        """From the followers to the leader."""
        return self._named("results")

    @property
    def store_server(self) -> Address:
        """From the leader to the store server."""
        return self._named("store_server")

    @property
    def slices(self) -> Address:
        """From the ranks to the store server."""
        return self._named("slices")

    def plans(self, rank: int) -> Address:
        return self._named(f"plans-{rank}")

    def prefetches(self, rank: int) -> Address:
        """From the store server to a rank."""
        return self._named(f"prefetches-{rank}")

    def _named(self, name: str) -> Address:
        return self.secured.get(name) or f"ipc://{self.folder}/{name}"


def senders_to_rank(name: str, ranks: int, has_store: bool) -> int | None:
    """How many `Sender`s connect to the endpoint of this name. None if no rank listens there."""
    counts = {"plans": 1, "prefetches": 1, "results": ranks - 1, "requests": 1 + has_store}
    return counts.get(name.partition("-")[0])


# A full socket would block the step loop. What can queue is bounded at its source instead: plans
# and results by the steps in flight, and the rest by the requests admitted.
_UNBLOCKED: dict[int, int] = {zmq.LINGER: 0, zmq.SNDHWM: 0, zmq.RCVHWM: 0}


def _socket(context: zmq.Context, kind: int) -> zmq.Socket:
    socket = context.socket(kind)
    for option, value in _UNBLOCKED.items():
        socket.set(option, value)
    return socket


def decode(decoder: "msgspec.msgpack.Decoder[T]", frame: bytes) -> T | None:
    try:
        return decoder.decode(frame)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        logger.warning("dropped a malformed frame of %d bytes: %s", len(frame), error)
        return None


class Sender(Generic[T]):
    """Sends each message over ZMQ to every one of its addresses, in order, without blocking."""

    def __init__(self, context: zmq.Context, *addresses: Address) -> None:
        self._encoder = msgspec.msgpack.Encoder()
        self._name, self._sent = secrets.randbits(64), 0
        self._local: list[zmq.Socket] = []
        self._remote: list[zmq.Socket] = []
        for address in addresses:
            socket = _socket(context, zmq.PUSH)
            socket.reconnect_ivl = 10
            if isinstance(address, SecureAddress):
                socket.reconnect_ivl_max = 100
                address.connect(socket)
                self._remote.append(socket)
            else:
                socket.connect(address)
                self._local.append(socket)

    def send(self, message: T, payload: Sequence[zmq.Frame] = ()) -> None:
        """Send a message. Its payload is not copied, and arrives with it or not at all."""
        if self._local or self._remote:
            frame = self._encoder.encode(message)
            for socket in self._remote:
                # Again: ZMQ has given up on this peer for good, so nothing later arrives either.
                with suppress(zmq.Again):
                    numbered = _NUMBERING.pack(self._name, self._sent) + frame
                    last = len(numbered) - len(numbered) % _PIECE_BYTES
                    for at in range(0, last, _PIECE_BYTES):
                        socket.send(numbered[at : at + _PIECE_BYTES], zmq.DONTWAIT | zmq.SNDMORE)
                    _send(socket, numbered[last:], payload, zmq.DONTWAIT)
            for socket in self._local:
                _send(socket, frame, payload, 0)
            self._sent += 1


def _send(socket: zmq.Socket, frame: bytes, payload: Sequence[zmq.Frame], flags: int) -> None:
    if payload:
        socket.send_multipart([frame, *payload], flags, copy=False)
    else:
        socket.send(frame, flags)


class Receiver(Generic[T]):
    """Listens at an address for messages of one type. Any other frame is dropped.

    Once a message has gone missing, `loss` says so and no other is delivered.
    """

    def __init__(self, context: zmq.Context, address: Address, message_type: Any) -> None:
        self._gap: str | None = None
        self._decoder = msgspec.msgpack.Decoder(message_type)
        self._malformed = 0
        self._expected: dict[int, int] = {}  # by sender; only holders of the keys get an entry
        self._listener: CurveListener | None = None
        if isinstance(address, SecureAddress):
            self._listener = CurveListener(zmq.PULL, address, _UNBLOCKED)
            self.socket = self._listener.socket
        else:
            self.socket = _socket(context, zmq.PULL)
            self.socket.bind(address)
        self.socket.rcvtimeo = _WAIT_MS
        self._url = self.socket.get_string(zmq.LAST_ENDPOINT)

    @property
    def loss(self) -> str | None:
        """An error if a message went missing, or a sender is cut off as the port has closed."""
        broken_at = self._listener.broken_at if self._listener else None
        if broken_at is not None and time.monotonic() > broken_at + _BROKEN_SECONDS:
            return f"a connection to {self._url} broke; check the network"
        return self._gap

    @property
    def dropped(self) -> int:
        """The number of malformed frames and strangers' connections so far."""
        return self._malformed + (self._listener.strangers if self._listener else 0)

    def receive(self) -> T:
        """Wait for the next message."""
        while (message := self.wait()) is None:
            pass
        return message

    def wait(self) -> T | None:
        """Return the next message, or None after a moment of quiet or a dropped frame."""
        try:
            return self._decode(self._read())
        except zmq.Again:
            return None

    def drain(self) -> list[T]:
        """Return the messages that have arrived, without waiting."""
        messages = []
        while self.socket.get(zmq.EVENTS) == zmq.POLLIN:
            if (message := self._decode(self._read())) is not None:
                messages.append(message)
        return messages

    def drain_with_payload(self) -> list[tuple[T, list[memoryview]]]:
        """Like `drain`, for a channel whose messages may have a payload."""
        messages = []
        while self.socket.get(zmq.EVENTS) == zmq.POLLIN:
            head = self._read()
            payload = self.socket.recv_multipart(copy=False) if self.socket.rcvmore else []
            if (message := self._decode(head)) is not None:
                messages.append((message, [frame.buffer for frame in payload]))
        return messages

    def close(self) -> None:
        """Close the socket. A secure one is not in the given context, and does not end with it."""
        if self._listener is not None:
            self._listener.close()
        self.socket.close()

    def _read(self) -> bytes:
        pieces = [self.socket.recv()]
        while self._listener and len(pieces[-1]) == _PIECE_BYTES and self.socket.rcvmore:
            pieces.append(self.socket.recv())
        return b"".join(pieces)

    def _decode(self, frame: bytes) -> T | None:
        start = 0 if self._listener is None else _NUMBERING.size
        if (message := decode(self._decoder, frame[start:])) is None:
            self._malformed += 1
        elif start:
            sender, number = _NUMBERING.unpack_from(frame)
            if self._gap is None and number != (expected := self._expected.get(sender, 0)):
                self._gap = (
                    f"a connection to {self._url} broke, and message {number} came in place of "
                    f"{expected}; check the network"
                )
            self._expected[sender] = number + 1
        return message if self._gap is None else None
