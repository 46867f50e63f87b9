"""The launcher's port, which is held from the first moment and answers 503 until the boot ends."""

import asyncio
import socket
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn
from starlette.types import ASGIApp, Receive, Scope, Send

from runtime.api.errors import STARTING, unavailable
from runtime.api.transport import json_response
from runtime.errors import BootError


def listen(host: str, port: int) -> socket.socket:
    """Before the model loads, so that a port in use costs no wait."""
    try:
        # With the protocol named, asyncio turns Nagle's algorithm off for each connection.
        family, kind, protocol, _, address = socket.getaddrinfo(
            host, port, type=socket.SOCK_STREAM
        )[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
        listener.listen()  # until then, SO_REUSEADDR would let a second server bind as well
    except OSError as error:
        raise BootError(
            f"cannot listen on {host}:{port} ({error.strerror}); choose another --port or --host"
        ) from None
    except UnicodeError:
        raise BootError(f"--host {host} is not a host's name; give one, or an IP") from None
    return listener


class _Uvicorn(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """The launcher handles them."""
        yield


class HttpServer:
    def __init__(self, listener: socket.socket) -> None:
        host, port = listener.getsockname()[:2]
        self.url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        self.app: ASGIApp = json_response(unavailable(STARTING).body(), 503)
        self._uvicorn = _Uvicorn(
            uvicorn.Config(
                self._route,
                interface="asgi3",
                lifespan="off",
                ws="none",
                log_config=None,
                access_log=False,
            )
        )
        self.serving = asyncio.create_task(self._uvicorn.serve([listener]))

    def close(self) -> None:
        """Take no more connections. `serving` ends once the open replies have been sent."""
        self._uvicorn.should_exit = True

    def disconnect(self) -> None:
        """Handlers end as if their clients had left, where cancelling would log tracebacks."""
        for connection in list(self._uvicorn.server_state.connections):
            connection.transport.abort()

    async def _route(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.app(scope, receive, send)
