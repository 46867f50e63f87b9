"""HTTP for every API: bounded bodies in, and JSON or server-sent events out."""

import asyncio
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import msgspec
from fastapi import APIRouter
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from runtime.api.body import S, parse
from runtime.api.errors import ApiError
from runtime.api.exchange import Exchange, begin
from runtime.api.frontend import RID, Frontend
from runtime.api.openapi import takes
from runtime.api.wording import Call, StreamEvent

MAX_BODY_BYTES = 8 << 20
BODY_SECONDS = 120.0
KEEP_ALIVE_SECONDS = 5.0


def json_response(
    content: Any, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    # A launcher's config may hold paths and the like.
    data = msgspec.json.encode(content, enc_hook=str)
    return Response(data, status, headers, media_type="application/json")


async def read_body(http: Request) -> bytes:
    data = bytearray()
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for chunk in http.stream():
                data += chunk
                if len(data) > MAX_BODY_BYTES:
                    raise ApiError(
                        f"the body is larger than {MAX_BODY_BYTES >> 20} MiB; send less", status=413
                    )
    except ClientDisconnect:
        raise ApiError("the connection closed before the body was complete") from None
    except TimeoutError:
        raise ApiError(
            f"the body was not complete after {BODY_SECONDS:g} s; send it again",
            status=408,
            headers={"Connection": "close"},
        ) from None
    return bytes(data)


async def read(frontend: Frontend, http: Request, schema: type[S]) -> S:
    data = await read_body(http)
    return await frontend.compute(len(data), lambda: parse(data, schema))


def add_generation_route(
    router: APIRouter,
    frontend: Frontend,
    path: str,
    body: type[S],
    to_call: Callable[[Any], Call] = lambda call: call,
    nested: Sequence[type[msgspec.Struct]] = (),
) -> None:
    """`to_call` is for a body that is not a `Call` itself. It may run on another thread."""

    async def generate(http: Request) -> Response:
        arrived = time.monotonic()
        frontend.link.check_admitting()
        data = await read_body(http)
        # Proxies add this header on their own, so one that is no rid is no error.
        offered = http.headers.get("x-request-id", "")
        rid = offered if RID.fullmatch(offered) else None
        return _Reply(await begin(frontend, data, lambda d: to_call(parse(d, body)), rid, arrived))

    name, schema = path.rpartition("/")[2], takes(body, *nested)
    router.add_api_route(path, generate, methods=["POST"], name=name, openapi_extra=schema)


class _Reply(Response):
    """Sends a reply, and aborts it as soon as its client leaves."""

    def __init__(self, exchange: Exchange) -> None:
        super().__init__()
        self._exchange = exchange

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        watcher = asyncio.create_task(self._watch(receive))
        try:
            if self._exchange.stream:
                await self._send_events(send)
            else:
                await (await self._whole())(scope, receive, send)
        finally:
            watcher.cancel()
            self._exchange.abort()

    async def _watch(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._exchange.abort()

    async def _whole(self) -> Response:
        headers = {"X-Request-Id": self._exchange.reply.rid}
        try:
            return json_response(await self._exchange.whole(), headers=headers)
        except ApiError as error:
            error.headers |= headers
            raise

    async def _send_events(self, send: Send) -> None:
        wording = self._exchange.wording
        headers = [
            (b"content-type", b"text/event-stream; charset=utf-8"),
            (b"cache-control", b"no-cache"),
            (b"x-accel-buffering", b"no"),
            (b"x-request-id", self._exchange.reply.rid.encode()),
        ]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        ending = b"data: [DONE]\n\n" if wording.ends_with_done else b""
        keep_alive = _event(wording.keep_alive) if wording.keep_alive else b": keep-alive\n\n"
        last_sent = time.monotonic()
        try:
            # Tokens may arrive while a parser holds their text back, so the clock decides.
            async for events in self._exchange.events(KEEP_ALIVE_SECONDS / 2):
                if events or time.monotonic() - last_sent >= KEEP_ALIVE_SECONDS:
                    data = b"".join(map(_event, events)) or keep_alive
                    await send({"type": "http.response.body", "body": data, "more_body": True})
                    last_sent = time.monotonic()
        except ApiError as error:
            self._exchange.abort()  # the other choices need not wait for a slow reader
            ending = b"".join(map(_event, wording.failure(error))) + ending
        await send({"type": "http.response.body", "body": ending})


def _event(event: StreamEvent) -> bytes:
    data = msgspec.json.encode(event.data)
    # JSON may hold these raw, but clients that split a stream as Python does end a line at them.
    for character in "" if data.isascii() else "\x85\u2028\u2029":
        data = data.replace(character.encode(), b"\\u%04x" % ord(character))
    name = b"event: %b\n" % event.name.encode() if event.name else b""
    return b"%bdata: %b\n\n" % (name, data)
