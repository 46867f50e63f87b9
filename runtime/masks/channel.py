import socket
from contextlib import suppress
from typing import Any, Generic, TypeVar

from msgspec import msgpack

T = TypeVar("T")

_HEADER = 4  # bytes, that give a message's length


class SocketChannel(Generic[T]):
    """Carries typed messages over a socket pair. Unlike ZMQ it has no thread, so one may fork.

    With a socket that does not block, call `flush` whenever it is writable and `unsent`.
    """

    def __init__(self, end: socket.socket, incoming: Any) -> None:
        self.socket = end
        self.unsent = bytearray()
        self._received = bytearray()
        self._decoder = msgpack.Decoder(incoming)

    def send(self, message: object) -> None:
        data = msgpack.encode(message)
        self.unsent += len(data).to_bytes(_HEADER) + data
        self.flush()

    def flush(self) -> None:
        """Send what the socket takes. The loss of the other end is left for `receive`."""
        with suppress(BlockingIOError, ConnectionError):
            while self.unsent:
                del self.unsent[: self.socket.send(self.unsent)]

    def receive(self) -> list[T]:
        """Return the messages that one read completes, or raise `EOFError` at the end."""
        try:
            data = self.socket.recv(1 << 18)
        except BlockingIOError:
            return []
        except ConnectionError:
            data = b""
        if not data:
            raise EOFError
        received, messages = self._received, []
        received += data
        while len(received) >= (end := _HEADER + int.from_bytes(received[:_HEADER])):
            messages.append(self._decoder.decode(received[_HEADER:end]))
            del received[:end]
        return messages
