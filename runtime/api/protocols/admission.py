"""One call, from its body to its worded reply, with or without HTTP."""

import secrets
import time
from collections.abc import AsyncIterator, Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

from msgspec import Struct

from runtime.api.body import BodyBuffer, parse
from runtime.api.budget import Claim, size_in_memory
from runtime.api.frontend import Frontend, Prepared
from runtime.api.generation import Delta, Reply
from runtime.api.protocols.formatter import Call, StreamEvent, Wording
from runtime.api.protocols.lazy_json import Lazy, lazy_value
from runtime.api.protocols.spacing import EventSpacing, json_bytes


class CallType(NamedTuple):
    """How to read the calls of one route."""

    body: type[Struct]
    to_call: Callable[[Any], Call] = lambda body: body  # for a body that is not a `Call` itself


class AdmittedCall:
    """An admitted call. Read it once, through `whole` or `events`, and `abort` it when you leave.

    Both give their words unevaluated, with an estimate of their JSON in bytes, so that the caller
    can choose the thread that evaluates them.
    """

    def __init__(self, reply: Reply, wording: Wording, stream: bool) -> None:
        self.reply = reply
        self.wording = wording
        self.stream = stream

    def abort(self) -> None:
        self.reply.abort()

    async def whole(self) -> tuple[Lazy, int]:
        choices = await self.reply.whole()
        return lazy_value(partial(self.wording.whole, choices)), self._size(choices)

    async def events(self, patience: float) -> AsyncIterator[tuple[Iterable[StreamEvent], int]]:
        """Yield batches, maybe empty, at most `patience` seconds apart. A failure is raised."""
        spacing = EventSpacing(len(self.reply.choices))
        is_due = spacing.is_due if self.wording.cumulative else lambda _: True
        yield self.wording.opening(), 0
        async for deltas in self.reply.deltas(is_due, patience):
            events = (event for delta in deltas for event in self.wording.events(delta))
            yield events, self._size(deltas)
        yield self.wording.closing(), 0

    def _size(self, deltas: list[Delta]) -> int:
        size = 0
        for delta in deltas:
            start = 0 if self.wording.cumulative else delta.start
            size += json_bytes(self.reply.choices[delta.index], delta.rows.stop - start, not start)
        return size


async def admit_call(
    frontend: Frontend,
    data: BodyBuffer,
    kind: CallType,
    claim: Claim,
    rid: str | None = None,
    arrived: float | None = None,
) -> AdmittedCall:
    """Parse, check and admit a JSON body, or raise `ApiError`. `rid` is for a body without one."""
    arrived = arrived or time.monotonic()

    def prepare() -> tuple[Call, list[Prepared], int]:
        call = kind.to_call(body := parse(data.take(), kind.body))
        prepared = frontend.prepare(call.requests(frontend))
        # Lists of token ids are counted with their choices.
        prompts = [each.prompt for each in prepared]
        kept = size_in_memory([body, *(each.request for each in prepared)], skip=prompts)
        return call, prepared, kept + sum(each.nbytes for each in prepared)

    frontend.check_room(1)
    call, prepared, size = await frontend.compute(data.size, prepare)
    claim.admit(size)
    await frontend.check_grammars([each.request for each in prepared])
    reply = frontend.start(prepared, rid or secrets.token_hex(16), arrived, claim)
    try:
        return AdmittedCall(reply, call.wording(frontend, reply), call.stream)
    except Exception:
        reply.abort()
        raise
