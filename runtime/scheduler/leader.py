from collections import deque
from collections.abc import Collection
from typing import assert_never

from runtime.mem_cache.invariants import BlockRef, check_invariants
from runtime.observability.markers import MarkerLog
from runtime.phase_flip.controller import FlipController
from runtime.phase_flip.cost_model import CostModel
from runtime.phase_flip.policies import POLICIES, stay
from runtime.phase_flip.policy_types import FlipDecision
from runtime.protocol import messages
from runtime.protocol.plan import StepPlan, StepResult, other_phase
from runtime.protocol.store import FetchReply, SaveReply
from runtime.scheduler.admission import AdmissionController
from runtime.scheduler.batcher import Batcher
from runtime.scheduler.cache_manager import CacheManager
from runtime.scheduler.commands import CommandQueue
from runtime.scheduler.forecast import Forecaster
from runtime.scheduler.history import TurnHistory
from runtime.scheduler.masks import MaskTracker
from runtime.scheduler.moves_ahead import AheadMover
from runtime.scheduler.parking import LayoutParker
from runtime.scheduler.plan_builder import Outbox, PlanBuilder
from runtime.scheduler.prefill_speed import PrefillSpeed
from runtime.scheduler.refusals import RefusalHandler
from runtime.scheduler.reporter import Reporter
from runtime.scheduler.request import Attempt
from runtime.scheduler.request_table import RequestTable
from runtime.scheduler.reservations import SessionReserve
from runtime.scheduler.settings import SchedulerSettings
from runtime.scheduler.sparse.prefill import SparsePrefill
from runtime.scheduler.speculative.speculator import NoSpeculation, Speculator
from runtime.scheduler.stall_tracker import StallTracker
from runtime.scheduler.step import InFlightStep
from runtime.scheduler.store.prefetcher import StorePrefetcher
from runtime.scheduler.store.writer import StoreWriter
from runtime.scheduler.timings import learn_from


class Leader:
    """The scheduler on rank 0: it admits, allocates, batches and flips for all ranks.

    It has no tensors and does no I/O, and the time is an argument, so a simulator can drive it.
    """

    def __init__(self, settings: SchedulerSettings, markers: MarkerLog) -> None:
        self.settings = settings
        self.in_flight: deque[InFlightStep] = deque()
        self._outbox = outbox = Outbox()
        self.to_store = outbox.to_store  # for the caller to send and clear
        self._reporter = reporter = Reporter(list(settings.shapes))
        self.cache_manager = CacheManager(settings, outbox)
        self._writer = StoreWriter(settings, outbox)
        self.requests = RequestTable(self.cache_manager, reporter, settings.page_size, self._writer)
        policy = POLICIES[settings.policy].decide if len(settings.layouts) > 1 else stay
        self._controller = FlipController(policy, settings.first_phase, settings.max_decode_stall)

        shared = settings, self.requests, self.cache_manager, reporter, outbox
        speculation = settings.speculation
        self._speculator = Speculator(*shared, speculation) if speculation else NoSpeculation()
        self.cost_model = model = CostModel(settings.costs) if settings.costs else None
        self._forecaster = None
        if model and settings.flip_costs:
            self._forecaster = Forecaster(*shared, model, TurnHistory(*shared, model))
        self._ahead = AheadMover(*shared, self._forecaster)
        self._speed = speed = PrefillSpeed(settings)
        self._prefetcher = prefetcher = StorePrefetcher(*shared, speed)
        self._sparse_prefill = sparse_prefill = SparsePrefill(*shared)
        self.masks = MaskTracker(*shared, self._speculator)  # the caller carries its messages
        self.parker = parker = LayoutParker(*shared, self._controller)
        self._commands = CommandQueue(*shared, self._controller, self._writer, parker)
        self._admission = AdmissionController(
            *shared, prefetcher, sparse_prefill, self.masks, parker, SessionReserve(*shared, speed)
        )
        self._batcher = Batcher(*shared, sparse_prefill, model)
        self._refusals = RefusalHandler(*shared, markers)
        self._stalls = StallTracker(settings.max_decode_stall)
        reporter.last_stats = self.stats()

    @property
    def stages(self) -> int:
        return self.settings.layouts[self._controller.phase].pp

    @property
    def has_command_results(self) -> bool:
        return bool(self._reporter.command_results)

    def receive(self, message: messages.ToLeader) -> None:
        match message:
            case messages.SubmitRequest():
                self._submit(message)
            case messages.AbortRequest():
                if request := self.requests.by_key.get(message.key):
                    self.requests.finish(request, "abort")
            case messages.Command():
                self._commands.pending.append(message)
            case FetchReply():
                self._prefetcher.on_reply(message)
            case SaveReply():
                self._writer.on_reply(message)
            case _:
                assert_never(message)

    def schedule(self, now: float) -> StepPlan | None:
        """Return the next step's plan, or None until a message, a mask or a result arrives."""
        self._stalls.tick(now)
        if self._forecaster:
            self._forecaster.history.tick(now, self._commands.paused)
        if self._commands.paused:
            self._stalls.reset(self.requests.decoding.values(), now)
        self._prefetcher.discard_unwanted()
        if len(self.in_flight) >= self.stages + self.settings.overlap:
            return None
        plan, commands = self._outbox.plan, self._commands
        drained = not (self.in_flight or plan.captures_for)
        ready = commands.run(plan, drained, now)
        if ready and self.parker.state != "resident":
            ready = self.parker.run(drained, now) and commands.run(plan, drained, now)
        if ready and not commands.paused:
            ready = self._admission.run(drained, now) and self._build_batch(plan, drained, now)
            busy = self.in_flight or self.requests.attempts or plan.tickets
            if ready and not (busy or self.parker.parked):
                self._ahead.at_idle()
        if not self.in_flight and plan.empty:
            self.parker.poll()
        # Upkeep alone is not worth a place in a busy pipeline; it rides with the next rows.
        if plan.empty or (self.in_flight and not (ready and plan.num_requests)):
            return None
        self.in_flight.append(InFlightStep(self._outbox.take_plan(), self._controller.phase))
        return plan.build()

    def commit(self, result: StepResult) -> None:
        """Take one rank's step result. Nothing is emitted or cached until all have sent theirs."""
        in_flight = self.in_flight
        in_flight[result.step - in_flight[0].plan.step].add_result(result)
        while in_flight and len(in_flight[0].results) == self.settings.ranks:
            self._commit(in_flight.popleft())

    def take_update(self) -> messages.LeaderUpdate | None:
        """Return what the front end has not been told yet, if anything."""
        return self._reporter.take_update(self.stats())

    def stats(self) -> messages.SchedulerStats:
        reporter, cache, controller = self._reporter, self.cache_manager.cache, self._controller
        return messages.SchedulerStats(
            phase=controller.phase,
            epoch=controller.epoch,
            reason=controller.reason,
            paused=self._commands.paused,
            running=self.requests.running,
            waiting=len(self.requests.by_key) - self.requests.running,
            pools=cache.slabs.counts(),
            computed_tokens={key: dict(each) for key, each in reporter.computed_tokens.items()},
            moved_bytes={key: dict(each) for key, each in reporter.moved_bytes.items()},
            move_seconds=dict(reporter.move_seconds),
            evictions=dict(cache.evictions.items()),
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
            parked=self.parker.parked,
            twins=cache.twins.counts(),
        )

    def check_invariants(self) -> None:
        refs = (
            BlockRef(f"request {attempt.request.submit.rid}", block)
            for attempt in self.requests.attempts.values()
            for block in attempt.blocks()
        )
        check_invariants(self.cache_manager.cache, refs)

    def _commit(self, step: InFlightStep) -> None:
        self._refusals.handle(step)
        self._speculator.accept(step)
        self.requests.commit(step)
        self._speculator.commit(step)
        self.masks.commit(step)
        self._sparse_prefill.commit(step)
        self._stalls.commit(step)
        self._reporter.count_step(step)
        self.parker.commit(step)
        if self.cost_model:
            page_bytes = self.cache_manager.moves.crossing_bytes["kv"]
            learn_from(step, self.cost_model, page_bytes, alone=not self.in_flight)
        if self._forecaster and step.plan.decodes:
            self._forecaster.history.count_decode_step()
        self._speed.observe(step)

    def _submit(self, submit: messages.SubmitRequest) -> None:
        request = self.requests.add(submit)
        tokens = len(submit.prompt) + submit.max_new_tokens
        if tokens > self.settings.context_length:  # it might wait for memory for ever
            error = (
                f"the request needs {tokens:,} tokens but the context holds "
                f"{self.settings.context_length:,}; shorten it"
            )
            self.requests.finish(request, "error", error=error)
        else:
            self.parker.note(request)

    def _build_batch(self, plan: PlanBuilder, drained: bool, now: float) -> bool:
        """Flip if the policy says so, and add rows. Returns False to await the drain."""
        controller, requests = self._controller, self.requests
        streams: Collection[Attempt] = requests.decoding.values()
        if requests.prefilling:  # no prompt waits for the turn of a stream that cannot take it
            streams = [each for each in streams if not each.request.lacks_mask]
        stall = self._stalls.longest(streams, now)
        decision = self._decide(plan.step, streams, stall, now)
        if decision.phase != controller.phase:
            if plan.flip is not None:
                return True  # an operator's flip is completed before the policy undoes it
            if not drained:
                return False
            plan.flip = controller.flip(decision.phase, decision.reason, now)
        elif pages := self._ahead.link_sample(controller, self.in_flight, stall):
            if drained:
                self._ahead.time_link(pages, controller.phase)
            return drained
        if (
            decision.prefill
            and decision.decode_in == other_phase(decision.phase)
            and self.in_flight
        ):
            self._ahead.behind_prefill(decision.phase, self.in_flight[-1].plan.tokens)
        if decision.decode:
            self._add_decodes(plan)
        if decision.prefill:
            self._batcher.add_prefills(plan, controller.phase, controller.epoch, decision.chunk)
        if plan.num_requests:
            controller.count_step()
        return True

    def _decide(
        self, step: int, streams: Collection[Attempt], stall: float, now: float
    ) -> FlipDecision:
        controller, requests, forecast = self._controller, self.requests, None
        if not requests.prefilling and (standing := controller.standing(len(streams))):
            return standing
        if self._forecaster:
            forecast = self._forecaster.forecast(controller, step, self.in_flight, streams)
        return controller.decide(requests.prefill_tokens(), len(streams), stall, forecast, now)

    def _add_decodes(self, plan: PlanBuilder) -> None:
        batches = sum([step.plan.decodes > 0 for step in self.in_flight])
        # Only with one stage does every rank know a sampled token before the leader commits it.
        ahead = self.stages == 1 and self.settings.overlap
        ahead = ahead and not (self._speculator.awaits_tokens() or self.masks.awaits_tokens())
        if ahead or batches < self.stages:  # more would only read the weights more often
            self._batcher.add_decodes(plan, self._controller.phase, self._controller.epoch, ahead)
            self._speculator.add_drafts(plan)
