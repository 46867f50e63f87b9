"""How pages and slots get into a layout: by a twin, by a move that has begun, or by a new one."""

from collections.abc import Container
from dataclasses import dataclass
from typing import Literal, NamedTuple

from runtime.mem_cache.allocator import Block
from runtime.mem_cache.radix import PrefixCache
from runtime.phase_flip.routes import batch_sizes
from runtime.protocol import plan as ops
from runtime.protocol.messages import MoveCause
from runtime.protocol.plan import Phase, Pool, Stamp
from runtime.scheduler.plan_builder import Outbox
from runtime.scheduler.settings import SchedulerSettings, crossing_bytes

Purpose = Literal["behind", "twins", "return"]
"""Why a move is staged: for twins behind a prefill, for twins at idle, or for a finished turn's
return. Only the last may rewrite blocks in place, since nothing reads them where they are."""


class MovedBlock(NamedTuple):
    """A page or slot, with the position and digest that its stamps must give."""

    block: Block
    position: int
    digest: int

    def stamp(self) -> Stamp:
        return self.block.stamp(self.position, self.digest)


@dataclass
class StagedMove:
    """A move that lies in the ranks' staging buffers, and crosses in pieces over several steps."""

    pool: Pool
    phase: Phase
    contents: list[MovedBlock]
    pieces: int
    purpose: Purpose
    step: int  # that staged it
    sent: int = 0


class MovePlanner:
    """Puts the moves into the plan, and keeps the blocks' tags and twins in step with them.

    A staged move holds nothing: its blocks may be evicted meanwhile, and it gets its places only
    when it lands. The ranks have one staging buffer, so any other move ends it first.
    """

    def __init__(self, settings: SchedulerSettings, cache: PrefixCache, outbox: Outbox) -> None:
        self.staged: StagedMove | None = None
        self.crossing_bytes = crossing_bytes(settings)
        batches = batch_sizes(settings.layouts, settings.shapes.values(), settings.staging_bytes)
        self.batch = {pool: batches[shape.axis] for pool, shape in settings.shapes.items()}
        self._pools, self._twins = cache.pools, cache.twins
        self._outbox = outbox

    def bring(self, wanted: list[MovedBlock], phase: Phase, cause: MoveCause) -> None:
        """Have blocks that lie in the other layout in this one, before the plan's rows run. What is
        cached keeps its old copy as a twin, where there is room."""
        lacking = self.use_twins(wanted)
        if lacking and self.staged is not None:
            self._settle({each.block for each in lacking}, cause)
            lacking = self.use_twins([each for each in lacking if each.block.layout != phase])
        for pool in dict.fromkeys(each.block.pool for each in lacking):
            own = [each for each in lacking if each.block.pool == pool]
            if self.crossing_bytes[pool]:
                self._twins.add([each.block for each in own if each.block.node is not None])
            plan = self._outbox.plan
            plan.move(ops.Move(pool, phase, *_record_move(own, phase)))
            plan.count_moved(cause, pool, len(own) * self.crossing_bytes[pool])
            self.use_twins(own)

    def use_twins(self, wanted: list[MovedBlock]) -> list[MovedBlock]:
        """Switch the blocks that have twins to those, and return the others."""
        lacking = []
        for each in wanted:
            block, old = each.block, each.block.index
            if block.twin is None:
                lacking.append(each)
                continue
            self._twins.switch(block)
            if block.pool == "kv":  # no page table names an anchor
                self._outbox.plan.use_twin(old, each.stamp())
        return lacking

    def stage(
        self, contents: list[MovedBlock], phase: Phase, pieces: int, purpose: Purpose
    ) -> None:
        """Begin a move of at most one `batch` of a pool's full pages or anchors."""
        plan, pool = self._outbox.plan, contents[0].block.pool
        self.staged = StagedMove(pool, phase, contents, pieces, purpose, plan.step)
        plan.upkeep.append(ops.StageMove(pool, phase, [each.stamp() for each in contents], pieces))

    def send(self, pieces: int, cause: MoveCause) -> None:
        """Send the staged move's next pieces."""
        staged, plan = self.staged, self._outbox.plan
        assert staged is not None
        size, before = len(staged.contents) * self.crossing_bytes[staged.pool], staged.sent
        staged.sent += pieces
        plan.upkeep.append(ops.SendStaged(pieces, staged.purpose == "behind"))
        sent = size * staged.sent // staged.pieces - size * before // staged.pieces
        plan.count_moved(cause, staged.pool, sent)

    def surviving(self) -> list[MovedBlock]:
        """Return those of the staged move's blocks that have not been freed."""
        assert self.staged is not None
        blocks = self._pools[self.staged.pool].blocks
        return [each for each in self.staged.contents if blocks.get(each.block.index) is each.block]

    def land(self, in_place: Container[Block] = ()) -> None:
        """End the staged move, all of which has been sent, with twins for its blocks. One for which
        there is no room stays as it is, unless it may be rewritten `in_place`."""
        assert self.staged is not None
        contents, phase, self.staged = self.surviving(), self.staged.phase, None
        self._twins.add([each.block for each in contents])
        kept = [each for each in contents if each.block.twin is not None or each.block in in_place]
        self._outbox.plan.upkeep.append(ops.LandMove(*_record_move(kept, phase)))

    def _settle(self, needed: set[Block], cause: MoveCause) -> None:
        """Free the staging buffers. A move that nobody waits for is given up, unless it is sent."""
        staged = self.staged
        assert staged is not None
        if staged.sent < staged.pieces:
            if needed.isdisjoint(each.block for each in staged.contents):
                self.staged = None
                return
            self.send(staged.pieces - staged.sent, cause)
        self.land(needed)


def _record_move(contents: list[MovedBlock], phase: Phase) -> tuple[list[Stamp], list[int]]:
    """Return the stamps and targets of a move, and tag the blocks that it rewrites in place."""
    stamps, targets = [each.stamp() for each in contents], []
    for block, _, _ in contents:
        targets.append(block.index if block.twin is None else block.twin)
        if block.twin is None:
            block.layout = phase
    return stamps, targets
