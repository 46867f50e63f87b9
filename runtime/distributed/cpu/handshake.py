"""Opens the collectives' TCP connections between ranks, and tells ranks from strangers.

The listener sends a challenge, the caller says who it is and signs that, and the listener signs
back. This guards only the opening: the tensors that follow are neither signed nor encrypted.
"""

import hmac
import logging
import secrets
import selectors
import socket
import struct
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass

logger = logging.getLogger(__name__)

Caller = tuple[int, int]
"""(rank, what the connection is for)."""

_NONCE_BYTES, _SIGNATURE_BYTES = 16, 32
_CLAIM = struct.Struct(f"<II{_NONCE_BYTES}s")  # a Caller, and its challenge to the listener
_HELLO_BYTES = _CLAIM.size + _SIGNATURE_BYTES

_ANSWER_SECONDS = 10
_FIRST_RETRY_SECONDS, _LAST_RETRY_SECONDS = 0.005, 0.1
# Callers that have not yet said who they are. One more pushes out the oldest, and a rank that is
# pushed out calls again, so silent strangers can use up neither the boot nor file descriptors.
MAX_PENDING = 128


@dataclass
class _PendingCaller:
    """A caller that has not yet proved who it is, and what has arrived of its hello."""

    origin: str
    challenge: bytes
    hello: bytes = b""


def dial(key: bytes, caller: Caller, source: str, target: tuple[str, int]) -> socket.socket:
    """Call from the address `source` until a listener that knows `key` lets this caller in."""
    pause = _FIRST_RETRY_SECONDS
    while True:
        with suppress(OSError):
            stream = socket.create_connection(target, _ANSWER_SECONDS, (source, 0))
            try:
                _introduce(stream, key, caller)
            except OSError:
                stream.close()
            else:
                return stream
        time.sleep(pause)
        pause = min(2 * pause, _LAST_RETRY_SECONDS)


def admit(
    key: bytes, listener: socket.socket, expected: Collection[Caller]
) -> dict[Caller, socket.socket]:
    """Wait for these callers, and drop all others."""
    admitted: dict[Caller, socket.socket] = {}
    pending: dict[socket.socket, _PendingCaller] = {}
    warned = False

    def drop(stream: socket.socket) -> None:
        nonlocal warned
        origin = pending.pop(stream).origin
        if not warned:  # once, so that strangers cannot fill the log
            logger.warning("dropped a stranger's connection from %s to a tensor port", origin)
        warned = True
        selector.unregister(stream)
        stream.close()

    listener.setblocking(False)
    with selectors.DefaultSelector() as selector:
        selector.register(listener, selectors.EVENT_READ)
        while len(admitted) < len(expected):
            ready = {event.fileobj for event, _ in selector.select()}
            for stream in [each for each in pending if each in ready]:
                try:
                    caller = _hear(stream, pending[stream], key, set(expected) - set(admitted))
                except OSError:
                    drop(stream)
                    continue
                if caller is not None:
                    selector.unregister(stream)
                    del pending[stream]
                    admitted[caller] = stream
            if listener in ready:
                with suppress(OSError):  # the caller has left already
                    stream, origin = listener.accept()
                    stream.setblocking(True)
                    pending[stream] = _PendingCaller(origin[0], secrets.token_bytes(_NONCE_BYTES))
                    selector.register(stream, selectors.EVENT_READ)
                    stream.sendall(pending[stream].challenge)
            if len(pending) > MAX_PENDING:
                drop(next(iter(pending)))
        for stream in list(pending):
            drop(stream)
    return admitted


def fill(stream: socket.socket, buffer: memoryview) -> None:
    while len(buffer):
        if not (count := stream.recv_into(buffer, 0, socket.MSG_WAITALL)):
            raise ConnectionError("the peer closed the connection")
        buffer = buffer[count:]


def _introduce(stream: socket.socket, key: bytes, caller: Caller) -> None:
    if stream.getsockname() == stream.getpeername():
        raise ConnectionError("TCP connected the socket to itself, as nobody listens yet")
    challenge, answer = bytearray(_NONCE_BYTES), bytearray(_SIGNATURE_BYTES)
    fill(stream, memoryview(challenge))
    claim = _CLAIM.pack(*caller, secrets.token_bytes(_NONCE_BYTES))
    # From here on the listener may count this caller as admitted, so it must not give up.
    stream.settimeout(None)
    stream.sendall(claim + _sign(key, b"caller", bytes(challenge), claim))
    fill(stream, memoryview(answer))
    if not hmac.compare_digest(answer, _sign(key, b"listener", bytes(challenge), claim)):
        raise ConnectionError("the listener is not a rank of this server")


def _hear(
    stream: socket.socket, state: _PendingCaller, key: bytes, wanted: set[Caller]
) -> Caller | None:
    """Read what has arrived of a hello. Once it is whole and good, answer it."""
    if not (part := stream.recv(_HELLO_BYTES - len(state.hello))):
        raise ConnectionError("the caller left")
    state.hello += part
    if len(state.hello) < _HELLO_BYTES:
        return None
    claim, signature = state.hello[: _CLAIM.size], state.hello[_CLAIM.size :]
    rank, purpose, _ = _CLAIM.unpack(claim)
    genuine = hmac.compare_digest(signature, _sign(key, b"caller", state.challenge, claim))
    if not genuine or (rank, purpose) not in wanted:
        raise ConnectionError("the caller is not a rank of this server")
    stream.sendall(_sign(key, b"listener", state.challenge, claim))
    return rank, purpose


def _sign(key: bytes, role: bytes, challenge: bytes, claim: bytes) -> bytes:
    return hmac.digest(key, role + challenge + claim, "sha256")
