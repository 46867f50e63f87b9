"""One call, from its body to its worded reply, with or without HTTP."""

import secrets
import time
from collections.abc import AsyncIterator, Iterable
from functools import partial
from typing import Any

from runtime.api.body import BodyBuffer, parse
from runtime.api.budget import Claim, size_in_memory
from runtime.api.frontend import Frontend, Prepared
from runtime.api.generation import Delta, Reply
from runtime.api.protocols.formatter import ApiBody, ResponseFormatter, StreamEvent
from runtime.api.protocols.lazy_json import Lazy, lazy_value
from runtime.api.protocols.spacing import EventSpacing, json_bytes


class AdmittedCall:
    """An admitted call. Read it once, through `whole` or `events`, and `abort` it when you leave.

    Both give their words unevaluated, with an estimate of their JSON in bytes, so that the caller
    can choose the thread that evaluates them.
    """

    def __init__(self, reply: Reply, formatter: ResponseFormatter, stream: bool) -> None:
        self.reply = reply
        self.formatter = formatter
        self.stream = stream

    def abort(self) -> None:
        self.reply.abort()

    async def whole(self) -> tuple[Lazy, int]:
        choices = await self.reply.whole()
        return lazy_value(partial(self.formatter.whole, choices)), self._size(choices)

    async def events(self, patience: float) -> AsyncIterator[tuple[Iterable[StreamEvent], int]]:
        """Yield batches, maybe empty, at most `patience` seconds apart. A failure is raised."""
        spacing = EventSpacing(len(self.reply.choices))
        is_due = spacing.is_due if self.formatter.cumulative else lambda _: True
        yield self.formatter.opening(), 0
        async for deltas in self.reply.deltas(is_due, patience):
            events = (event for delta in deltas for event in self.formatter.events(delta))
            yield events, self._size(deltas)
        yield self.formatter.closing(), 0

    def _size(self, deltas: list[Delta]) -> int:
        size = 0
        for delta in deltas:
            start = 0 if self.formatter.cumulative else delta.start
            size += json_bytes(self.reply.choices[delta.index], delta.rows.stop - start, not start)
        return size


async def admit_call(
    frontend: Frontend,
    data: BodyBuffer,
    body_type: type[Any],
    claim: Claim,
    rid: str | None = None,
    arrived: float | None = None,
) -> AdmittedCall:
    """Parse, check and admit a JSON body, or raise `ApiError`. `rid` is for a body without one."""
    arrived = arrived or time.monotonic()

    def prepare() -> tuple[ApiBody, list[Prepared], int]:
        body: ApiBody = parse(data.take(), body_type)
        prepared = frontend.prepare(body.requests(frontend))
        # Lists of token ids are counted with their choices.
        prompts = [each.prompt for each in prepared]
        kept = size_in_memory([body, *(each.request for each in prepared)], skip=prompts)
        return body, prepared, kept + sum(each.nbytes for each in prepared)

    frontend.check_room(1)
    body, prepared, size = await frontend.compute(data.size, prepare)
    claim.admit(size)
    await frontend.check_grammars([each.request for each in prepared])
    reply = frontend.start(prepared, rid or secrets.token_hex(16), arrived, claim)
    try:
        return AdmittedCall(reply, body.formatter(frontend, reply), body.stream)
    except Exception:
        reply.abort()
        raise
