"""An operator's actions, each carried out while nothing is in flight."""

from collections import deque
from typing import assert_never

from runtime.phase_flip.controller import FlipController
from runtime.protocol.messages import (
    Action,
    Command,
    CommandResult,
    Continue,
    FlipTo,
    FlushCache,
    Pause,
    Ping,
)
from runtime.scheduler.cache_manager import CacheManager
from runtime.scheduler.plan_builder import PlanBuilder
from runtime.scheduler.reporter import Reporter
from runtime.scheduler.request_table import RequestTable
from runtime.scheduler.settings import SchedulerSettings
from runtime.scheduler.store.writer import NoWriter


class CommandQueue:
    def __init__(
        self,
        settings: SchedulerSettings,
        requests: RequestTable,
        cache_manager: CacheManager,
        controller: FlipController,
        reporter: Reporter,
        writer: NoWriter,
    ) -> None:
        self.paused = False
        self.pending: deque[Command] = deque()
        self._settings = settings
        self._requests = requests
        self._cache_manager = cache_manager
        self._controller = controller
        self._reporter = reporter
        self._writer = writer

    def run(self, plan: PlanBuilder, drained: bool, now: float) -> bool:
        """False if a command is waiting for the pipeline to drain. A step takes one flip."""
        while self.pending and plan.flip is None:
            command = self.pending[0]
            if isinstance(command.action, FlipTo):
                self._controller.want(command.action.phase, now)
            if not drained:
                return False
            flush = isinstance(command.action, FlushCache)
            if flush and self._writer.busy and not self._requests.attempts:
                break
            self.pending.popleft()
            if refused := self._carry_out(command.action, plan, now):
                self._reporter.command_results.append(CommandResult(command.ticket, refused))
            else:
                plan.tickets.append(command.ticket)
        return True

    def _carry_out(self, action: Action, plan: PlanBuilder, now: float) -> str | None:
        """Returns why not, if it cannot be done."""
        requests = self._requests
        match action:
            case FlipTo(phase):
                if phase not in self._settings.layouts:
                    return (
                        "this server has one layout, so it cannot flip; start it with --pp "
                        "different from --decode-pp, and a --flip-policy other than off"
                    )
                if phase != self._controller.phase:
                    plan.flip = self._controller.flip(phase, "requested", now)
            case Pause(mode):
                self.paused = True
                if mode == "abort":
                    for request in list(requests.by_key.values()):
                        requests.finish(request, "abort")
                elif mode == "retract":
                    for attempt in list(requests.attempts.values()):
                        requests.preempt(attempt, by_operator=True)
            case Continue():
                self.paused = False
            case FlushCache():
                if requests.attempts:
                    return (
                        f"{len(requests.attempts)} running request(s) use the cache; wait for them, "
                        'or call /pause_generation with mode "retract" or "abort" first'
                    )
                self._cache_manager.cache.clear()
            case Ping():
                pass
            case _:
                assert_never(action)
        return None
