"""The plan being put together."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Literal

from runtime.phase_flip.controller import PlannedFlip
from runtime.protocol.plan import (
    AddDrafts,
    Flip,
    Forward,
    Move,
    Operation,
    Pool,
    Row,
    ScoreTokens,
    Stamp,
    StepPlan,
)
from runtime.protocol.store import SaveRequest
from runtime.scheduler.request import Attempt

MoveCause = Literal["flip", "hit"]


@dataclass(slots=True)
class PlanBuilder:
    """Sorts operations into the order in which they must run: releases and claims as they
    happened, the flip, one move per pool, the sequences that begin, and the forward pass."""

    step: int
    upkeep: list[Operation] = field(default_factory=list)
    flip: PlannedFlip | None = None
    moves: dict[Pool, list[Stamp]] = field(default_factory=dict)
    openings: list[Operation] = field(default_factory=list)
    rows: list[Row] = field(default_factory=list)  # the decodes come first
    attempts: list[Attempt] = field(default_factory=list)  # one per row
    decodes: int = 0
    speculations: dict[int, AddDrafts] = field(default_factory=dict)  # by row, ascending
    drafts: int = 0
    accepted: int = 0  # of those, once the step is done
    tokens: int = 0  # in all the rows, with the drafts
    settles: list[Attempt] = field(default_factory=list)  # see `Attempt.settling`
    skim: tuple[Attempt, ScoreTokens] | None = None
    moved: Counter[tuple[MoveCause, Pool]] = field(default_factory=Counter)
    tickets: list[int] = field(default_factory=list)  # commands that are done when this step is
    saves: list[SaveRequest] = field(default_factory=list)  # for the keeper, when this step is told

    @property
    def num_requests(self) -> int:
        """That it computes something for."""
        return len(self.rows) + (self.skim is not None)

    @property
    def skimmed(self) -> int:
        return len(self.skim[1].tokens) if self.skim else 0

    @property
    def empty(self) -> bool:
        return not (self.num_requests or self.upkeep or self.flip or self.tickets or self.saves)

    def move(self, pool: Pool, stamp: Stamp, cause: MoveCause) -> None:
        self.moves.setdefault(pool, []).append(stamp)
        self.moved[cause, pool] += 1

    def build(self) -> StepPlan:
        return StepPlan(
            self.step,
            [
                *self.upkeep,
                *([Flip(self.flip.phase)] if self.flip else []),
                *(Move(pool, stamps) for pool, stamps in self.moves.items()),
                *self.openings,
                *([self.skim[1]] if self.skim else []),
                *self.speculations.values(),
                *([Forward(self.rows)] if self.rows else []),
            ],
        )


class NextPlan:
    """Gives the leader's parts the current agenda to add to."""

    def __init__(self) -> None:
        self.builder = PlanBuilder(0)

    def take(self) -> PlanBuilder:
        plan, self.builder = self.builder, PlanBuilder(self.builder.step + 1)
        return plan
