"""How long streams wait between tokens."""

from collections.abc import Iterable

from runtime.scheduler.plan_builder import PlanBuilder
from runtime.scheduler.request import Attempt
from runtime.scheduler.step import InFlightStep


class StallTracker:
    """A commit has no clock, so its tokens are timed by the planning that follows it."""

    def __init__(self, max_stall: float) -> None:
        self.overruns = 0
        self._max_stall = max_stall
        self._committed: list[PlanBuilder] = []

    def commit(self, step: InFlightStep) -> None:
        self._committed.append(step.plan)

    def tick(self, now: float) -> None:
        earliest = now - self._max_stall
        for plan in self._committed:
            self.overruns += sum(each.heard < earliest for each in plan.attempts[: plan.decodes])
            for attempt in plan.attempts:
                attempt.heard = now
        self._committed.clear()

    @staticmethod
    def excuse(streams: Iterable[Attempt], now: float) -> None:
        """They wait because an operator said so."""
        for attempt in streams:
            attempt.heard = now

    @staticmethod
    def longest(streams: Iterable[Attempt], now: float) -> float:
        return now - min([attempt.heard for attempt in streams], default=now)
