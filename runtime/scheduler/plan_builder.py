"""The plan being put together."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Literal

from runtime.phase_flip.controller import FlipNote
from runtime.protocol.plan import (
    Flip,
    Forward,
    Move,
    Operation,
    Pool,
    Row,
    Skim,
    Speculate,
    Stamp,
    StepPlan,
)
from runtime.protocol.store import Save
from runtime.scheduler.request import Attempt

Cause = Literal["flip", "hit"]


@dataclass(slots=True)
class Agenda:
    """Sorts operations into the order in which they must run: releases and claims as they
    happened, the flip, one move per pool, the sequences that begin, and the forward pass."""

    step: int
    upkeep: list[Operation] = field(default_factory=list)
    flip: FlipNote | None = None
    moves: dict[Pool, list[Stamp]] = field(default_factory=dict)
    openings: list[Operation] = field(default_factory=list)
    rows: list[Row] = field(default_factory=list)  # the decodes come first
    attempts: list[Attempt] = field(default_factory=list)  # one per row
    decodes: int = 0
    speculations: dict[int, Speculate] = field(default_factory=dict)  # by row, ascending
    drafts: int = 0
    accepted: int = 0  # of those, once the step is done
    tokens: int = 0  # in all the rows, with the drafts
    settles: list[Attempt] = field(default_factory=list)  # see `Attempt.settling`
    skim: tuple[Attempt, Skim] | None = None
    moved: Counter[tuple[Cause, Pool]] = field(default_factory=Counter)
    tickets: list[int] = field(default_factory=list)  # commands that are done when this step is
    saves: list[Save] = field(default_factory=list)  # for the keeper, when this step is told

    @property
    def requests(self) -> int:
        """That it computes something for."""
        return len(self.rows) + (self.skim is not None)

    @property
    def skimmed(self) -> int:
        return len(self.skim[1].tokens) if self.skim else 0

    @property
    def empty(self) -> bool:
        return not (self.requests or self.upkeep or self.flip or self.tickets or self.saves)

    def move(self, pool: Pool, stamp: Stamp, cause: Cause) -> None:
        self.moves.setdefault(pool, []).append(stamp)
        self.moved[cause, pool] += 1

    def plan(self) -> StepPlan:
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


class Agendas:
    """Gives the leader's parts the current agenda to add to."""

    def __init__(self) -> None:
        self.current = Agenda(0)

    def take(self) -> Agenda:
        agenda, self.current = self.current, Agenda(self.current.step + 1)
        return agenda
