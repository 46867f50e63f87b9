"""Executes plans on one rank. Every plan takes this one path: accept, narrow and export, move,
load, restore, skim, forward, and check that what may be cached is finite."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass

import torch

from runtime.devices.interface import Device, Event
from runtime.devices.staging import Download, DownloadBuffer
from runtime.executor.inputs import BatchShape
from runtime.executor.integrity.canary import NoCanary
from runtime.executor.integrity.finite_check import BlockSums
from runtime.executor.integrity.plan_checker import PlanChecker
from runtime.executor.sampling.logprobs import scores
from runtime.executor.sparse.token_scorer import TokenScorer
from runtime.executor.speculative.proposer import proposals
from runtime.executor.speculative.verification import verified
from runtime.executor.stage import ForwardPass, Stage
from runtime.executor.work import AnchorQuantization, DraftAcceptance, SequenceState, StepWork
from runtime.hicache.work import Carrier, ExportWork
from runtime.kernels.interface import MAX_TENTATIVE
from runtime.mem_cache import states
from runtime.mem_cache.pool import BytePool
from runtime.mem_cache.shapes import anchor_pool
from runtime.phase_flip.arena import WeightRefill
from runtime.phase_flip.mover import Mover
from runtime.protocol.plan import MAX_TOP_LOGPROBS, Phase, Pool, Sample, StepPlan, StepResult

# One step runs while the next is launched. A plan can name the output of the step before it only.
_DEPTH = 2
_ROW_BYTES = (2 + 2 * MAX_TOP_LOGPROBS) * 4  # of a sample or a score


@dataclass
class _Launched:
    work: StepWork
    moves: tuple[Event, Event] | None  # before and after
    refill: WeightRefill
    forward: ForwardPass | None
    sampled: Download | None
    scored: Download | None
    proposed: Download | None
    relevance: Download | None
    sums: BlockSums
    summed: Download | None
    end: Event
    samples: list[Sample] | None = None  # once they have been read


class Executor:
    """`launch` hands a plan to the device without waiting, and `finish` waits for the oldest."""

    def __init__(
        self,
        rank: int,
        plan_checker: PlanChecker,
        device: Device,
        pools: dict[Pool, BytePool],
        stages: dict[Phase, Stage],
        mover: Mover | None,
        canary: NoCanary,
        largest: BatchShape,
        connector: Carrier | None = None,
        token_scorer: TokenScorer | None = None,
    ) -> None:
        self.plan_checker = plan_checker
        self.pools = pools
        self.asynchronous = device.asynchronous
        self._anchor_pool = anchor_pool(pools)
        self._rank = rank
        self._device = device
        self._stages = stages
        self._mover = mover
        self._canary = canary
        self._connector = connector
        self._token_scorer = token_scorer
        self._samples = DownloadBuffer(device, largest.draws * _ROW_BYTES, _DEPTH)
        self._proposals = DownloadBuffer(device, largest.sequences * MAX_TENTATIVE * 4, _DEPTH)
        self._relevance = DownloadBuffer(
            device, 4 * (token_scorer.max_tokens if token_scorer else 1), _DEPTH
        )
        self._scores = DownloadBuffer(device, largest.tokens * _ROW_BYTES, _DEPTH)
        # A token may fill a page and be captured, and so may be one that was accepted before it.
        self._sums = DownloadBuffer(device, 3 * largest.tokens * 4, _DEPTH)
        self._launched: deque[_Launched] = deque()

    @property
    def unfinished(self) -> int:
        return len(self._launched)

    @property
    def must_finish(self) -> bool:
        """The oldest step is done, or no other can be launched until it is."""
        launched = self._launched
        return len(launched) >= _DEPTH or (bool(launched) and launched[0].end.done())

    def launch(self, plan: StepPlan) -> None:
        assert len(self._launched) < _DEPTH
        work, moves, sums = self.plan_checker.prepare(plan), None, BlockSums()
        for each in work.upkeep:
            if isinstance(each, DraftAcceptance):
                self._accept(each, sums)
            elif isinstance(each, AnchorQuantization):
                self._narrow(each)
            else:
                self._export(each)
        if work.transfers:
            began = self._device.mark()
            self._move(work)
            moves = began, self._device.mark()
        self._load(work)
        self._restore(work)
        relevance = self._skim(work)
        forward = sampled = scored = proposed = None
        if work.chunks:
            forward = self._forward(work, sums)
            refill, reports = forward.refill, self._stages[work.phase].reports_samples
            outputs = forward.outputs
            if outputs.sampled is not None:
                sampled = self._samples.start(outputs.sampled.results)
            if outputs.scored is not None and reports:
                scored = self._scores.start(outputs.scored)
            if outputs.proposed is not None and reports:
                proposed = self._proposals.start(outputs.proposed)
        else:  # a flip with nothing to run refills now, and spares the next request the wait
            refill = self._stages[work.phase].refill()
            refill.wait_for_all()
        summed = self._sums.start(torch.cat(sums.sums)) if sums.ends else None
        last = summed or proposed or scored or sampled
        end = last.copied if last else self._device.mark()
        downloads = sampled, scored, proposed, relevance
        self._launched.append(
            _Launched(work, moves, refill, forward, *downloads, sums, summed, end)
        )

    def finish(self) -> StepResult:
        launched = self._launched.popleft()
        launched.end.synchronize()
        if self._connector is not None:
            exports = sum(isinstance(each, ExportWork) for each in launched.work.upkeep)
            self._connector.finish(exports, len(launched.work.loads))
        work, forward, samples = launched.work, launched.forward, self._read(launched)
        moving = launched.moves[1].seconds_since(launched.moves[0]) if launched.moves else 0.0
        return StepResult(
            work.step,
            self._rank,
            work.refusals,
            samples if self._stages[work.phase].reports_samples else [],
            move_seconds=moving + launched.refill.exposed_seconds(),
            seconds=forward.seconds() if forward else 0.0,
            refilled_bytes=launched.refill.bytes,
            prompt_logprobs=scores(work.chunks, launched.scored.read()) if launched.scored else [],
            proposals=proposals(work.chunks, launched.proposed.read()) if launched.proposed else [],
            relevance=launched.relevance.read().tolist() if launched.relevance else [],
            not_finite=launched.sums.not_finite(launched.summed.read()) if launched.summed else [],
        )

    def _read(self, launched: _Launched) -> list[Sample]:
        """A step's samples. The next step may have needed them before this one is finished."""
        if launched.samples is None and launched.sampled is not None:
            assert launched.forward is not None and launched.forward.outputs.sampled is not None
            draws = launched.forward.outputs.sampled.draws
            drawn = draws.samples(launched.sampled.read())
            launched.samples = verified(launched.work.sampling, drawn)
            self.plan_checker.remember(launched.work, launched.samples)
        return launched.samples or []

    def _accept(self, acceptance: DraftAcceptance, sums: BlockSums) -> None:
        """It writes only slots. The pages have had their bytes since the row ran."""
        phase, chunks = acceptance.phase, acceptance.chunks
        for chunk in chunks:
            self._verify("state", chunk.slots[:1], phase, chunk.sequence)
        self._stages[phase].accept(chunks)
        self._stages[phase].finite_check.sum_captures(chunks, sums)
        self._canary.record("state", (index for each in chunks for index in each.slots), phase)

    def _export(self, outgoing: ExportWork) -> None:
        """Corrupt bytes are only withheld, as the page may already have its next tenant."""
        assert self._connector is not None
        for at, index in enumerate(outgoing.indices):
            if self._canary.corrupt(outgoing.pool, [index], outgoing.layouts[at]):
                outgoing.labels[at] = None
        self._connector.export(outgoing)

    def _narrow(self, narrowing: AnchorQuantization) -> None:
        """The anchor of a corrupt state gets no checksum, and so is refused when it is read."""
        source, target, layout = narrowing.source, narrowing.target, narrowing.layout
        sound = not self._canary.corrupt("state", [source], layout)  # before narrowing spoils it
        states.quantize(self.pools["state"], source, self.pools["anchor"], target)
        if sound:
            self._canary.record("anchor", [target], layout)

    def _load(self, work: StepWork) -> None:
        for incoming in work.loads:
            assert self._connector is not None
            self._connector.load(incoming, work.phase)
            for pool, indices in incoming.indices.items():
                self._canary.record(pool, indices, work.phase)

    def _move(self, work: StepWork) -> None:
        assert self._mover is not None
        for transfer in work.transfers:
            pool = self.pools[transfer.pool]
            for memory in pool.memory, *self._canary.beside(transfer.pool):
                self._mover.move(memory, pool.shape.axis, transfer.indices, work.phase)
            self._verify(transfer.pool, transfer.indices, work.phase, None)

    def _restore(self, work: StepWork) -> None:
        """On the kernels' own stream, and so before the forward pass that reads the slot."""
        pools, source_pool = self.pools, self._anchor_pool
        for restore in work.restores:
            self._verify(source_pool, [restore.source], work.phase, restore.sequence)
            states.restore(pools[source_pool], restore.source, pools["state"], restore.target)
            self._canary.record("state", [restore.target], work.phase)

    def _skim(self, work: StepWork) -> Download | None:
        if work.skim is None:
            return None
        assert self._token_scorer is not None
        relevance = self._token_scorer.run(work.skim)
        return None if relevance is None else self._relevance.start(relevance)

    def _forward(self, work: StepWork, sums: BlockSums) -> ForwardPass:
        for pool, indices, reader in self._canary.reads(work.chunks):
            self._verify(pool, indices, work.phase, reader)
        stage = self._stages[work.phase]
        forward = stage.forward(work.chunks, lambda: self._read(self._launched[-1]))
        stage.finite_check.sum_pages(work.chunks, sums)
        stage.finite_check.sum_captures(work.chunks, sums)
        self._canary.record_chunks(work.chunks, work.phase)
        return forward

    def _verify(
        self, pool: Pool, indices: Iterable[int], phase: Phase, reader: SequenceState | None
    ) -> None:
        for index in self._canary.corrupt(pool, indices, phase):
            self.plan_checker.refuse_corrupt(pool, index, reader)
