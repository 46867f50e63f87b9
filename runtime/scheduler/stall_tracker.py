"""How long streams wait between tokens."""

from collections.abc import Iterable

from runtime.scheduler.plan_builder import Agenda
from runtime.scheduler.request import Attempt
from runtime.scheduler.step import Step


class Gaps:
    """A commit has no clock, so its tokens are timed by the planning that follows it."""

    def __init__(self, max_stall: float) -> None:
        self.overruns = 0
        self._max_stall = max_stall
        self._committed: list[Agenda] = []

    def commit(self, step: Step) -> None:
        self._committed.append(step.agenda)

    def tick(self, now: float) -> None:
        earliest = now - self._max_stall
        for agenda in self._committed:
            self.overruns += sum(
                each.heard < earliest for each in agenda.attempts[: agenda.decodes]
            )
            for attempt in agenda.attempts:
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
