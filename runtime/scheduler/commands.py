"""An operator's actions, each carried out while nothing is in flight."""

from collections import deque
from typing import assert_never

from runtime.phase_flip.controller import Controller
from runtime.protocol.messages import (
    Action,
    Command,
    Continue,
    FlipTo,
    FlushCache,
    Pause,
    Ping,
    Receipt,
)
from runtime.scheduler.cache_manager import Memory
from runtime.scheduler.plan_builder import Agenda
from runtime.scheduler.report import Report
from runtime.scheduler.request_table import Roster
from runtime.scheduler.settings import Settings
from runtime.scheduler.store.writer import Exports


class Commands:
    def __init__(
        self,
        settings: Settings,
        roster: Roster,
        memory: Memory,
        controller: Controller,
        report: Report,
        exports: Exports,
    ) -> None:
        self.paused = False
        self.pending: deque[Command] = deque()
        self._settings = settings
        self._roster = roster
        self._memory = memory
        self._controller = controller
        self._report = report
        self._exports = exports

    def run(self, agenda: Agenda, drained: bool, now: float) -> bool:
        """False if a command is waiting for the pipeline to drain. A step takes one flip."""
        while self.pending and agenda.flip is None:
            command = self.pending[0]
            if isinstance(command.action, FlipTo):
                self._controller.want(command.action.phase, now)
            if not drained:
                return False
            flush = isinstance(command.action, FlushCache)
            if flush and self._exports.busy and not self._roster.attempts:
                break
            self.pending.popleft()
            if refused := self._carry_out(command.action, agenda, now):
                self._report.receipts.append(Receipt(command.ticket, refused))
            else:
                agenda.tickets.append(command.ticket)
        return True

    def _carry_out(self, action: Action, agenda: Agenda, now: float) -> str | None:
        """Returns why not, if it cannot be done."""
        roster = self._roster
        match action:
            case FlipTo(phase):
                if phase not in self._settings.layouts:
                    return (
                        "this server has one layout, so it cannot flip; start it with --pp "
                        "different from --decode-pp, and a --flip-policy other than off"
                    )
                if phase != self._controller.phase:
                    agenda.flip = self._controller.flip(phase, "requested", now)
            case Pause(mode):
                self.paused = True
                if mode == "abort":
                    for request in list(roster.requests.values()):
                        roster.finish(request, "abort")
                elif mode == "retract":
                    for attempt in list(roster.attempts.values()):
                        roster.preempt(attempt, by_operator=True)
            case Continue():
                self.paused = False
            case FlushCache():
                if roster.attempts:
                    return (
                        f"{len(roster.attempts)} running request(s) use the cache; wait for them, "
                        'or call /pause_generation with mode "retract" or "abort" first'
                    )
                self._memory.cache.clear()
            case Ping():
                pass
            case _:
                assert_never(action)
        return None
