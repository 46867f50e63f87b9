"""The launcher's port, which is held from the first moment and answers 503 until the boot ends."""

import asyncio
import socket
from collections.abc import Callable
from contextlib import nullcontext

import uvicorn
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from launcher.serve.connections import Acceptor, Connection
from runtime.api.errors import STARTING, unavailable
from runtime.api.http.transport import json_response
from runtime.errors import BootError


def listen(host: str, port: int) -> socket.socket:
    """Take the port. Do it before the model loads, so that a port in use costs no wait."""
    try:
        # With the protocol named, asyncio turns Nagle's algorithm off for each connection.
        family, kind, protocol, _, address = socket.getaddrinfo(
            host, port, type=socket.SOCK_STREAM
        )[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
        # Until this call, SO_REUSEADDR would let a second server bind as well.
        listener.listen(socket.SOMAXCONN)
    except OSError as error:
        raise BootError(
            f"cannot listen on {host}:{port} ({error.strerror}); choose another --port or --host"
        ) from None
    except UnicodeError:
        raise BootError(f"--host {host} is not a host's name; give one, or an IP") from None
    return listener


class HttpServer:
    """Serves a replaceable ASGI `app` with uvicorn, on a bounded number of connections."""

    def __init__(self, listener: socket.socket, max_connections: int) -> None:
        # The rest stay free for probes, operators and refusals.
        self.max_calls = max_connections * 3 // 4
        host, port = listener.getsockname()[:2]
        self.url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        self.app: ASGIApp = json_response(unavailable(STARTING).body(), 503)
        config = uvicorn.Config(
            self._route,
            interface="asgi3",
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
        )
        self._uvicorn = uvicorn.Server(config)
        # The launcher handles the signals.
        self._uvicorn.capture_signals = nullcontext  # type: ignore[assignment]
        self.on_refusal: Callable[[], None] = lambda: None  # of a connection, without the app
        self._acceptor = Acceptor(
            listener, max_connections, self._new_protocol, lambda: self.on_refusal()
        )
        self.serving = asyncio.create_task(self._uvicorn.serve(sockets=[]))

    def close(self) -> None:
        """Take no more connections. `serving` ends once the open replies have been sent."""
        self._acceptor.close()
        self._uvicorn.should_exit = True

    def disconnect(self) -> None:
        """Drop all connections, so that handlers end quietly. Cancelling would log tracebacks."""
        self._acceptor.abort_all()

    def _new_protocol(self, connection: Connection) -> asyncio.Protocol:
        server = self._uvicorn
        return H11Protocol(server.config, server.server_state, {"connection": connection})

    async def _route(self, scope: Scope, receive: Receive, send: Send) -> None:
        await scope["state"]["connection"].handle(self.app, scope, receive, send)
