"""A step in flight: what was planned, and the ranks' verdicts on it."""

from bisect import insort
from dataclasses import dataclass, field
from operator import attrgetter

from runtime.protocol.plan import Phase, StepResult
from runtime.scheduler.plan_builder import PlanBuilder


@dataclass(slots=True)
class InFlightStep:
    plan: PlanBuilder
    phase: Phase
    results: list[StepResult] = field(default_factory=list)  # by rank

    def hear(self, result: StepResult) -> None:
        insort(self.results, result, key=attrgetter("rank"))

    @property
    def outcome(self) -> StepResult:
        """The verdict of the one rank that reports what the last stage gave."""
        results = self.results
        return next((each for each in results if each.samples or each.prompt_logprobs), results[0])

    @property
    def move_seconds(self) -> float:
        return max(result.move_seconds for result in self.results)

    @property
    def times_rows(self) -> bool:
        """Whether the ranks' seconds are its rows' alone, with no wait for a skim."""
        return bool(self.plan.rows) and self.plan.skim is None
