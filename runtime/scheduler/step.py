"""A step in flight: what was planned, and the ranks' verdicts on it."""

from bisect import insort
from dataclasses import dataclass, field
from operator import attrgetter

from runtime.protocol.plan import Phase, StepResult
from runtime.scheduler.plan_builder import Agenda


@dataclass(slots=True)
class Step:
    agenda: Agenda
    phase: Phase
    verdicts: list[StepResult] = field(default_factory=list)  # by rank

    def hear(self, verdict: StepResult) -> None:
        insort(self.verdicts, verdict, key=attrgetter("rank"))

    @property
    def outcome(self) -> StepResult:
        """The verdict of the one rank that reports what the last stage gave."""
        verdicts = self.verdicts
        return next((each for each in verdicts if each.samples or each.scores), verdicts[0])

    @property
    def move_seconds(self) -> float:
        return max(verdict.move_seconds for verdict in self.verdicts)

    @property
    def times_rows(self) -> bool:
        """Whether the ranks' seconds are its rows' alone, with no wait for a skim."""
        return bool(self.agenda.rows) and self.agenda.skim is None
