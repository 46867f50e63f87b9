"""One budget for the memory and the connections of all calls in flight.

A call is charged for its body as that arrives, then for its parsed form and its prompts, and for
its reply as that grows. Large calls are rejected first, and ordinary ones before the budget is used
up, so that the replies of admitted calls have room to grow. To make room, a call displaces larger
ones that lose no work by it. If the replies outgrow the budget anyway, the largest call is ended.
"""

import asyncio
import sys
import time
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager
from copy import copy
from dataclasses import is_dataclass
from typing import Any

from msgspec import Struct, structs

from runtime.api.errors import ApiError, busy

MAX_BYTES = 320 << 20

_LARGE_CALL = 1 / 80  # of the budget, like the next two
_ADMIT_LARGE_UP_TO = 0.5
_ADMIT_UP_TO = 0.8
_STALL_SECONDS = 2.0


class Claim:
    """The interface through which one API call reserves memory and a connection."""

    def hold_connection(self) -> None:
        """Count the call among those that wait for the server, or raise a 429."""

    def admit(self, size: int) -> None:
        """Hold `size` bytes in place of those held so far, or raise a 429."""

    def commit(self) -> None:
        """Note that the model starts on the call, so it no longer gives way to smaller ones."""

    def grow(self, size: int) -> None:
        """Hold `size` more bytes that exist already. This may end the largest call."""


class NoClaim(Claim):
    """A claim that reserves nothing, for calls outside the memory budget."""


class BudgetClaim(Claim):
    """One HTTP call's share of the `MemoryBudget`, which can interrupt the call to free it."""

    def __init__(self, budget: "MemoryBudget", scope: asyncio.Timeout) -> None:
        self.size = 0
        self.error: ApiError | None = None
        self._budget = budget
        self._scope: asyncio.Timeout | None = scope
        self._committed = False
        self._sending_since: float | None = None

    @property
    def expendable(self) -> bool:
        """Whether nothing has been computed for it, or its client has stopped reading."""
        since = self._sending_since
        stalled = since is not None and time.monotonic() - since > _STALL_SECONDS
        return stalled or not self._committed

    def hold_connection(self) -> None:
        budget = self._budget
        if len(budget.waiting) >= budget.max_calls:
            raise busy(
                f"the server holds {budget.max_calls:,} calls, all that its connections allow; "
                "retry later, or raise its limit on open files"
            )
        budget.waiting.add(self)

    def admit(self, size: int) -> None:
        if size > self.size:
            self._budget.make_room(self, size)
        self._resize(size)

    def commit(self) -> None:
        self._committed = True

    def grow(self, size: int) -> None:
        self._resize(self.size + size)
        self._budget.shed()

    @contextmanager
    def sending(self) -> Iterator[None]:
        """Time a write to the client, to notice one that has stopped reading."""
        self._sending_since = time.monotonic()
        try:
            yield
        finally:
            self._sending_since = None

    def end(self, error: ApiError) -> None:
        """Interrupt the call wherever it waits. Its `MemoryBudget.claim` block raises `error`."""
        if self._scope is not None:
            self.error = error
            self._scope.reschedule(0)
            self.release()

    def release(self) -> None:
        self._resize(0)
        self._scope = None
        self._budget.claims.discard(self)
        self._budget.waiting.discard(self)

    def _resize(self, size: int) -> None:
        if self._scope is not None:  # tokens still arrive for a call that has ended
            self._budget.used += size - self.size
            self.size = size


class MemoryBudget:
    """Bounds the memory and the connections that all HTTP calls in flight hold together."""

    def __init__(self, max_calls: int | None) -> None:
        self.max_calls = max_calls or sys.maxsize
        self.used = 0
        self.claims: set[BudgetClaim] = set()
        self.waiting: set[BudgetClaim] = set()

    @asynccontextmanager
    async def claim(self) -> AsyncIterator[BudgetClaim]:
        """Run one call. Whatever it holds is released when the block ends."""
        try:
            async with asyncio.timeout(None) as scope:
                claim = BudgetClaim(self, scope)
                self.claims.add(claim)
                try:
                    yield claim
                finally:
                    claim.release()
        except TimeoutError:
            if claim.error is None:
                raise
        else:
            return
        # The claim's own would gain a traceback, and keep the interrupted frames alive.
        raise copy(claim.error)

    def make_room(self, claim: BudgetClaim, size: int) -> None:
        """Make room for `claim` to hold `size` bytes, or raise a 429."""
        share = _ADMIT_LARGE_UP_TO if size > _LARGE_CALL * MAX_BYTES else _ADMIT_UP_TO
        missing = self.used + size - claim.size - share * MAX_BYTES
        if missing <= 0:
            return
        larger = [each for each in self.claims if each.size > size and each.expendable]
        if sum(each.size for each in larger) < missing:
            raise _full("no room is left for this one")
        for each in sorted(larger, key=lambda each: -each.size):
            if missing > 0:
                missing -= each.size
                each.end(_full("this one gave way to a smaller one"))

    def shed(self) -> None:
        """End calls until the rest fit: the expendable ones first, and the largest first."""
        while self.used > MAX_BYTES:
            largest = max(self.claims, key=lambda each: (each.expendable, each.size))
            largest.end(_full("this one was the largest"))


def _full(outcome: str) -> ApiError:
    return busy(
        f"the calls in flight fill the {MAX_BYTES >> 20} MiB for bodies and replies, and "
        f"{outcome}; retry later, or send a smaller call"
    )


def size_in_memory(value: Any, skip: Iterable[Any] = ()) -> int:
    """Count the bytes that parsed JSON takes, without `skip`. A large object counts once."""
    total, seen, pending = 0, set(map(id, skip)), [value]
    while pending:
        each = pending.pop()
        size = sys.getsizeof(each)
        if size > 128 and id(each) in seen:
            continue
        if size > 128:  # to remember the small ones would cost as much as they do
            seen.add(id(each))
        total += size
        if isinstance(each, list | tuple | frozenset):
            pending += each
        elif isinstance(each, dict):
            pending += (*each, *each.values())
        elif isinstance(each, Struct):
            pending += structs.astuple(each)
        elif is_dataclass(each):
            pending += vars(each).values()
    return total
