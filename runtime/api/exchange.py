"""One call, from its body to its worded reply, with or without HTTP."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import Any, TypeVar

from runtime.api.frontend import Frontend, Prepared
from runtime.api.generation import Delta, Reply
from runtime.api.wording import Call, StreamEvent, Wording

T = TypeVar("T")

_INLINE_ENTRIES = 4096  # tokens and their alternatives; a few milliseconds of wording


class Exchange:
    """Read it once, through `whole` or `events`, and `abort` it when you leave."""

    def __init__(self, reply: Reply, wording: Wording, stream: bool) -> None:
        self.reply = reply
        self.wording = wording
        self.stream = stream
        self._prompt_entries = sum(
            len(choice.prompt) * (1 + (choice.request.top_logprobs or 0))
            for choice in reply.choices
            if choice.request.score_prompt or choice.request.echo
        )

    def abort(self) -> None:
        self.reply.abort()

    async def whole(self) -> Any:
        choices = await self.reply.whole()
        return await self._word(choices, partial(self.wording.whole, choices))

    async def events(self, patience: float | None = None) -> AsyncIterator[list[StreamEvent]]:
        """Lists that may be empty, at most `patience` seconds apart. A failure is raised."""
        yield self.wording.opening()
        async for deltas in self.reply.deltas(patience):
            yield await self._word(deltas, partial(self._events, deltas)) if deltas else []
        yield self.wording.closing()

    def _events(self, deltas: list[Delta]) -> list[StreamEvent]:
        return [event for delta in deltas for event in self.wording.events(delta)]

    async def _word(self, deltas: list[Delta], job: Callable[[], T]) -> T:
        """Aside if there are many tokens to spell, so that other streams go on."""
        entries = self._prompt_entries + sum(
            len(delta.tokens) * (1 + len(delta.tokens[0].top_logprobs))
            for delta in deltas
            if delta.tokens
        )
        return job() if entries <= _INLINE_ENTRIES else await asyncio.to_thread(job)


async def begin(
    frontend: Frontend,
    data: bytes,
    reader: Callable[[bytes], Call],
    rid: str | None = None,
    arrived: float | None = None,
) -> Exchange:
    """Parse, check and admit a JSON body, or raise `ApiError`. `rid` is for a body without one."""
    arrived = arrived or time.monotonic()

    def prepare() -> tuple[Call, list[Prepared]]:
        call = reader(data)
        return call, frontend.prepare(call.requests(frontend))

    call, prepared = await frontend.compute(len(data), prepare)
    await frontend.check_grammars([each.request for each in prepared])
    reply = frontend.start(prepared, rid or secrets.token_hex(16), arrived)
    try:
        return Exchange(reply, call.wording(frontend, reply), call.stream)
    except Exception:
        reply.abort()
        raise
