import asyncio
import itertools
from collections.abc import Callable

from runtime.api.errors import ApiError, busy, unavailable
from runtime.protocol.messages import Action, Command, Ping, SchedulerStats

MAX_OPEN_COMMANDS = 64


class PendingCommands:
    """Sends operators' commands and pings to the leader, and matches its answers to them."""

    def __init__(self, send: Callable[[Command], None]) -> None:
        self._send = send
        self._tickets = itertools.count()
        self._open: dict[int, asyncio.Future[ApiError | SchedulerStats]] = {}
        self._ping: int | None = None  # the ticket of the one that is unanswered

    def check_room(self) -> None:
        if len(self._open) >= MAX_OPEN_COMMANDS:
            raise busy(f"{MAX_OPEN_COMMANDS} commands are waiting for the leader; retry later")

    async def carry_out(self, action: Action) -> SchedulerStats:
        ticket = next(self._tickets)
        outcome = self._open[ticket] = asyncio.get_running_loop().create_future()
        self._send(Command(ticket, action))
        if isinstance(result := await asyncio.shield(outcome), ApiError):
            raise result
        return result

    def ping(self) -> None:
        """Send a ping, unless one is unanswered."""
        if self._ping is None:
            self._ping = next(self._tickets)
            self._send(Command(self._ping, Ping()))

    def settle(self, ticket: int, refused: str | None, stats: SchedulerStats) -> bool:
        """Pass on the leader's answer. Return whether it was to the ping."""
        if ticket == self._ping:
            self._ping = None
            return True
        if (outcome := self._open.pop(ticket, None)) is not None:
            outcome.set_result(ApiError(refused, code="refused") if refused else stats)
        return False

    def fail(self, reason: str) -> None:
        """Fail every open command, since no answer will come."""
        for outcome in self._open.values():
            outcome.set_result(unavailable(reason))
        self._open.clear()
        self._ping = None
