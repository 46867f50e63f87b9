"""Streams one request from an OpenAI-style server, and notes when each piece arrives."""

import ssl
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, Self

import httpx
import msgspec
from msgspec import Struct

from launcher.tools.bench.loads import Body
from launcher.tools.http import bearer, error_message, http_url, one_line, response_error
from runtime.errors import BootError

# Servers commonly close a connection that idles for 5 s, which would fail a request just sent.
_KEEP_ALIVE_SECONDS = 2


@dataclass
class TimedReply:
    """One streamed reply, with `time.perf_counter` times and the server's token counts."""

    sent: float
    ended: float = 0.0
    arrivals: list[float] = field(default_factory=list)  # of the events that brought tokens
    text: str = ""
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    error: str | None = None

    @property
    def ttft(self) -> float:
        return self.arrivals[0] - self.sent

    @property
    def gaps(self) -> list[float]:
        return [later - earlier for earlier, later in pairwise(self.arrivals)]


class _Delta(Struct, gc=False):
    """The new part of a streamed chat message."""

    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[Any] | None = None


class _ChunkChoice(Struct, gc=False):
    """One choice of a streamed completion or chat chunk."""

    text: str | None = None
    delta: _Delta | None = None
    logprobs: Any = None
    finish_reason: str | None = None


class _Details(Struct, gc=False):
    """The `prompt_tokens_details` of a usage report."""

    cached_tokens: int | None = None


class _Usage(Struct, gc=False):
    """The token counts that a server reports for a request."""

    prompt_tokens: int
    completion_tokens: int
    prompt_tokens_details: _Details | None = None


class _Event(Struct, gc=False):
    """One server-sent event of an OpenAI-style stream."""

    choices: list[_ChunkChoice] | None = None
    usage: _Usage | None = None
    error: Any = None


_decode_event = msgspec.json.Decoder(_Event).decode


class _Failure(Exception):
    """The failure of one request, which does not end the run."""


class BenchClient:
    """Sends streaming requests to an OpenAI-style server, and times their replies."""

    def __init__(
        self,
        url: str,
        defaults: Body,
        model: str | None = None,
        api_key: str | None = None,
        timeout: float = 600,
    ) -> None:
        """`defaults` are fields for every request that lacks them."""
        self.model = model
        self._url, self._defaults, self._timeout = _api_root(url), defaults, timeout
        self._http = httpx.AsyncClient(
            base_url=self._url,
            headers=bearer("--api-key", api_key),
            timeout=timeout,
            limits=httpx.Limits(max_connections=None, keepalive_expiry=_KEEP_ALIVE_SECONDS),
            verify=ssl.create_default_context(),
            trust_env=False,  # a proxy's delays would count as the server's
        )

    async def __aenter__(self) -> Self:
        try:
            self.model = self.model or await self._first_model()
        except BaseException:
            await self._http.aclose()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._http.aclose()

    async def ask(self, body: Body) -> TimedReply:
        """Stream one request. A failure is reported in the reply, and not raised."""
        route = "chat/completions" if "messages" in body else "completions"
        stream = {"model": self.model, "stream": True, "stream_options": {"include_usage": True}}
        content = msgspec.json.encode({**self._defaults, **body, **stream})
        headers = {"Content-Type": "application/json", "Accept-Encoding": "identity"}
        reply = TimedReply(time.perf_counter())
        try:
            async with self._http.stream("POST", route, content=content, headers=headers) as answer:
                if answer.status_code != 200:
                    await answer.aread()
                    raise _Failure(_refusal(answer))
                await _read_stream(answer, reply)
        except _Failure as error:
            reply.error = str(error)
        except httpx.HTTPError as error:
            reply.error = f"{self._cause(error)}; check the server, the URL and --timeout"
        reply.ended = time.perf_counter()
        return reply

    async def _first_model(self) -> str:
        where = f"{self._url}/models"
        try:
            answer = await self._http.get("models")
        except httpx.HTTPError as error:
            cause = self._cause(error)
            raise BootError(f"cannot reach {where}: {cause}; check the URL") from None
        if answer.status_code != 200:
            refused = answer.status_code in (401, 403)
            remedy = "check --api-key" if refused else "check the URL, or give --model"
            raise BootError(f"{where} answered {_refusal(answer)}; {remedy}")
        try:
            return str(answer.json()["data"][0]["id"])
        except (ValueError, LookupError, TypeError):
            raise BootError(f"{where} lists no model; check the URL, or give --model") from None

    def _cause(self, error: httpx.HTTPError) -> str:
        if isinstance(error, httpx.TimeoutException):
            return f"silent for {self._timeout:g} s"
        return one_line(str(error)) or type(error).__name__


def _api_root(url: str) -> str:
    """Find the API's root from an address, with or without /v1 or a whole route."""
    root = http_url(url).removesuffix("/completions").removesuffix("/chat")
    return root if root.endswith("/v1") else f"{root}/v1"


async def _read_stream(answer: httpx.Response, reply: TimedReply) -> None:
    pieces, finish, usage = [], None, None
    async for now, event in _events(answer.aiter_bytes()):
        if event.error is not None:
            raise _Failure(f"the stream failed: {error_message(event.error, answer.request)}")
        usage = event.usage or usage
        for choice in event.choices or ():
            delta = choice.delta or _Delta()
            pieces.append(text := choice.text or delta.content or "")
            unseen = delta.reasoning or delta.reasoning_content or delta.tool_calls
            finish = choice.finish_reason or finish
            # An event with only a role or a finish brings no token, unless no token had text.
            if text or unseen or choice.logprobs or (finish and not reply.arrivals):
                reply.arrivals.append(now)
    if finish in (None, "abort", "error"):
        raise _Failure(f"the stream ended early (finish_reason: {finish}); see the server's log")
    if usage is None:
        raise _Failure("the stream had no usage; the server must support include_usage")
    reply.text = "".join(pieces)
    reply.prompt_tokens, reply.output_tokens = usage.prompt_tokens, usage.completion_tokens
    reply.cached_tokens = (usage.prompt_tokens_details or _Details()).cached_tokens or 0


async def _events(chunks: AsyncIterator[bytes]) -> AsyncIterator[tuple[float, _Event]]:
    """Yield timed events. It splits bytes, as httpx's lines also end at characters in tokens."""
    rest = b""
    async for chunk in chunks:
        now = time.perf_counter()
        *lines, rest = (rest + chunk).split(b"\n")
        for line in lines:
            if line.startswith(b"data:") and (data := line[5:].strip()) not in (b"", b"[DONE]"):
                try:
                    event = _decode_event(data)
                except ValueError as error:
                    raise _Failure(f"an event is not OpenAI's: {error}; check the URL") from None
                yield now, event


def _refusal(answer: httpx.Response) -> str:
    return f"HTTP {answer.status_code}: {response_error(answer)}"
