"""The one place where anything is decided. No torch, no I/O, and the time is an argument.

A feature that may be off is a part whose base class does nothing, so a step has no branch for it.
"""

from collections import deque
from collections.abc import Collection
from typing import assert_never

from runtime.mem_cache.invariants import BlockRef, check_invariants
from runtime.observability.markers import MarkerLog
from runtime.phase_flip.controller import FlipController
from runtime.phase_flip.policies import POLICIES, stay
from runtime.protocol.messages import (
    AbortRequest,
    Command,
    LeaderUpdate,
    SchedulerStats,
    SubmitRequest,
    ToLeader,
)
from runtime.protocol.plan import StepPlan, StepResult
from runtime.protocol.store import FetchReply, SaveReply, ToStore
from runtime.scheduler.admission import AdmissionController
from runtime.scheduler.batcher import Batcher
from runtime.scheduler.cache_manager import CacheManager
from runtime.scheduler.commands import CommandQueue
from runtime.scheduler.forecast import make_forecast
from runtime.scheduler.masks import MaskTracker
from runtime.scheduler.plan_builder import NextPlan, PlanBuilder
from runtime.scheduler.refusals import RefusalHandler
from runtime.scheduler.reporter import Reporter, crossing_bytes
from runtime.scheduler.request import Attempt
from runtime.scheduler.request_table import RequestTable
from runtime.scheduler.settings import SchedulerSettings
from runtime.scheduler.sparse.prefill import make_skims
from runtime.scheduler.speculative.speculator import make_speculator
from runtime.scheduler.stall_tracker import StallTracker
from runtime.scheduler.step import InFlightStep
from runtime.scheduler.store.prefetcher import make_imports
from runtime.scheduler.store.writer import make_exports


class Leader:
    def __init__(self, settings: SchedulerSettings, markers: MarkerLog) -> None:
        self.settings = settings
        self.in_flight: deque[InFlightStep] = deque()
        self.to_store: list[ToStore] = []  # for the caller to send and clear
        self._next_plan = next_plan = NextPlan()
        self._reporter = reporter = Reporter(crossing_bytes(settings))
        self.cache_manager = cache_manager = CacheManager(settings, next_plan, self.to_store)
        self._writer = writer = make_exports(settings, next_plan)
        self.requests = requests = RequestTable(cache_manager, reporter, settings.page_size, writer)
        self._prefetcher = prefetcher = make_imports(
            settings, requests, cache_manager, self.to_store
        )
        self._sparse_prefill = sparse_prefill = make_skims(settings, requests, cache_manager)
        self._speculator = make_speculator(settings, requests, cache_manager, next_plan)
        self.masks = masks = MaskTracker(
            requests, self._speculator
        )  # the caller carries its messages
        self._forecast = make_forecast(settings, requests, cache_manager, reporter.crossing_bytes)
        policy = POLICIES[settings.policy].decide if len(settings.layouts) > 1 else stay
        self._controller = FlipController(policy, settings.first_phase, settings.max_decode_stall)
        self._commands = CommandQueue(
            settings, requests, cache_manager, self._controller, reporter, writer
        )
        self._admission = AdmissionController(
            settings, requests, cache_manager, reporter, prefetcher, sparse_prefill, masks
        )
        self._batcher = Batcher(settings, requests, cache_manager, sparse_prefill)
        self._refusals = RefusalHandler(requests, cache_manager, reporter, markers)
        self._stalls = StallTracker(settings.max_decode_stall)
        self._told = self.stats()

    @property
    def stages(self) -> int:
        return self.settings.layouts[self._controller.phase].pp

    @property
    def has_command_results(self) -> bool:
        return bool(self._reporter.command_results)

    def receive(self, message: ToLeader) -> None:
        match message:
            case SubmitRequest():
                self._submit(message)
            case AbortRequest():
                if request := self.requests.by_key.get(message.key):
                    self.requests.finish(request, "abort")
            case Command():
                self._commands.pending.append(message)
            case FetchReply():
                self._prefetcher.answered(message)
            case SaveReply():
                self._writer.answered(message)
            case _:
                assert_never(message)

    def schedule(self, now: float) -> StepPlan | None:
        """The next step, or None until a message, a mask or a verdict arrives."""
        self._stalls.tick(now)
        if self._commands.paused:
            self._stalls.excuse(self.requests.decoding.values(), now)
        self._prefetcher.discard_unwanted()
        if len(self.in_flight) >= self.stages + self.settings.overlap:
            return None
        plan, commands = self._next_plan.builder, self._commands
        drained = not (self.in_flight or plan.settles)
        ready = commands.run(plan, drained, now)
        if ready and not commands.paused:
            ready = self._admission.run(drained) and self._build_batch(plan, drained, now)
        # Upkeep alone is not worth a place in a busy pipeline; it rides with the next rows.
        if plan.empty or (self.in_flight and not (ready and plan.num_requests)):
            return None
        self.in_flight.append(InFlightStep(self._next_plan.take(), self._controller.phase))
        self.to_store += plan.saves
        return plan.build()

    def commit(self, result: StepResult) -> None:
        """Take one rank's verdict. Nothing is emitted or cached until all have given theirs."""
        in_flight = self.in_flight
        in_flight[result.step - in_flight[0].plan.step].hear(result)
        while in_flight and len(in_flight[0].results) == self.settings.ranks:
            self._commit(in_flight.popleft())

    def take_update(self) -> LeaderUpdate | None:
        """What the front end has not been told yet, if anything."""
        reporter, stats = self._reporter, self.stats()
        news = reporter.outputs or reporter.command_results or reporter.flips or reporter.admitted
        if not news and stats == self._told:
            return None
        update = LeaderUpdate(
            reporter.outputs, reporter.command_results, reporter.flips, stats, reporter.admitted
        )
        reporter.outputs, reporter.command_results, reporter.flips, reporter.admitted = (
            [],
            [],
            [],
            [],
        )
        self._told = stats
        return update

    def stats(self) -> SchedulerStats:
        reporter, cache, controller = self._reporter, self.cache_manager.cache, self._controller
        return SchedulerStats(
            phase=controller.phase,
            epoch=controller.epoch,
            reason=controller.reason,
            paused=self._commands.paused,
            running=self.requests.running,
            waiting=len(self.requests.by_key) - self.requests.running,
            pools={pool: each.counts() for pool, each in cache.pools.items()},
            computed_tokens={key: dict(each) for key, each in reporter.computed_tokens.items()},
            moved_bytes={key: dict(each) for key, each in reporter.moved_bytes.items()},
            move_seconds=dict(reporter.move_seconds),
            evictions={pool: cache.evictions[pool] for pool in cache.pools},
            refusals=dict(reporter.refusals),
            cached_tokens=dict(reporter.cached_tokens),
            anchor_miss_tokens=reporter.anchor_miss_tokens,
            preemptions=reporter.preemptions,
            flips_declined=dict(controller.declined),
            stall_overruns=self._stalls.overruns,
            steps=reporter.steps,
            step_seconds=dict(reporter.step_seconds),
            draft_tokens=reporter.draft_tokens,
            accepted_tokens=reporter.accepted_tokens,
            skipped_tokens=reporter.skipped_tokens,
            scored_tokens=reporter.scored_tokens,
        )

    def check_invariants(self) -> None:
        check_invariants(
            self.cache_manager.cache,
            (
                BlockRef(f"request {attempt.request.submit.rid}", pool, block)
                for attempt in self.requests.attempts.values()
                for pool, block in attempt.blocks()
            ),
        )

    def _commit(self, step: InFlightStep) -> None:
        self._refusals.refuse(step)
        self._speculator.accept(step)
        self.requests.commit(step)
        self._speculator.commit(step)
        self.masks.commit(step)
        self._sparse_prefill.commit(step)
        self._stalls.commit(step)
        self._reporter.count_step(step)
        self._forecast.observe(step)
        self._prefetcher.observe(step)

    def _submit(self, submit: SubmitRequest) -> None:
        request = self.requests.submit(submit)
        tokens = len(submit.prompt) + submit.max_new_tokens
        if tokens > self.settings.context_length:  # it might wait for memory for ever
            error = (
                f"the request needs {tokens:,} tokens but the context holds "
                f"{self.settings.context_length:,}; shorten it"
            )
            self.requests.finish(request, "error", error=error)

    def _build_batch(self, plan: PlanBuilder, drained: bool, now: float) -> bool:
        """Flip if the policy says so, and add rows. False while a flip waits for the drain."""
        controller, requests = self._controller, self.requests
        outlook = self._forecast.outlook(
            controller.phase, controller.epoch, plan.step, self.in_flight
        )
        streams: Collection[Attempt] = requests.decoding.values()
        if requests.prefilling:  # no prompt waits for the turn of a stream that cannot take it
            streams = [each for each in streams if not each.request.lacks_mask]
        stall = self._stalls.longest(streams, now)
        decision = controller.decide(requests.prefill_tokens(), len(streams), stall, outlook, now)
        if decision.phase != controller.phase:
            if plan.flip is not None:
                return True  # an operator's flip is completed before the policy undoes it
            if not drained:
                return False
            plan.flip = controller.flip(decision.phase, decision.reason, now)
        if decision.decode:
            self._add_decodes(plan)
        if decision.prefill:
            self._batcher.add_prefills(plan, controller.phase, controller.epoch, decision.chunk)
        if plan.num_requests:
            controller.count_step()
        return True

    def _add_decodes(self, plan: PlanBuilder) -> None:
        batches = sum(step.plan.decodes > 0 for step in self.in_flight)
        # Only with one stage does every rank know a sampled token before the leader commits it.
        ahead = self.stages == 1 and self.settings.overlap
        ahead = ahead and not (self._speculator.waits() or self.masks.waits())
        if ahead or batches < self.stages:  # more would only read the weights more often
            self._batcher.add_decodes(plan, self._controller.phase, self._controller.epoch, ahead)
            self._speculator.extend(plan)
