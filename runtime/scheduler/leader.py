"""The one place where anything is decided. No torch, no I/O, and the time is an argument.

A feature that may be off is a part whose base class does nothing, so a step has no branch for it.
"""

from collections import deque
from collections.abc import Collection
from typing import assert_never

from runtime.mem_cache.invariants import Holding, check_invariants
from runtime.observability.markers import MarkerLog
from runtime.phase_flip.controller import Controller
from runtime.phase_flip.policies import POLICIES, stay
from runtime.protocol.messages import Abort, Command, Stats, Submit, ToLeader, Update
from runtime.protocol.plan import StepPlan, StepResult
from runtime.protocol.store import Fetched, Saved, ToKeeper
from runtime.scheduler.admission import Admission
from runtime.scheduler.batcher import Batcher
from runtime.scheduler.cache_manager import Memory
from runtime.scheduler.commands import Commands
from runtime.scheduler.forecast import make_forecast
from runtime.scheduler.masks import Masks
from runtime.scheduler.plan_builder import Agenda, Agendas
from runtime.scheduler.recovery import Recovery
from runtime.scheduler.report import Report, crossing_bytes
from runtime.scheduler.request import Attempt
from runtime.scheduler.request_table import Roster
from runtime.scheduler.settings import Settings
from runtime.scheduler.sparse.prefill import make_skims
from runtime.scheduler.speculative.speculator import make_speculator
from runtime.scheduler.stall_tracker import Gaps
from runtime.scheduler.step import Step
from runtime.scheduler.store.prefetcher import make_imports
from runtime.scheduler.store.writer import make_exports


class Leader:
    def __init__(self, settings: Settings, markers: MarkerLog) -> None:
        self.settings = settings
        self.in_flight: deque[Step] = deque()
        self.to_keeper: list[ToKeeper] = []  # for the caller to send and clear
        self._agendas = agendas = Agendas()
        self._report = report = Report(crossing_bytes(settings))
        self.memory = memory = Memory(settings, agendas, self.to_keeper)
        self._exports = exports = make_exports(settings, agendas)
        self.roster = roster = Roster(memory, report, settings.page_size, exports)
        self._imports = imports = make_imports(settings, roster, memory, self.to_keeper)
        self._skims = skims = make_skims(settings, roster, memory)
        self._speculator = make_speculator(settings, roster, memory, agendas)
        self.masks = masks = Masks(roster, self._speculator)  # the caller carries its messages
        self._forecast = make_forecast(settings, roster, memory, report.crossing_bytes)
        policy = POLICIES[settings.policy].decide if len(settings.layouts) > 1 else stay
        self._controller = Controller(policy, settings.first_phase, settings.max_decode_stall)
        self._commands = Commands(settings, roster, memory, self._controller, report, exports)
        self._admission = Admission(settings, roster, memory, report, imports, skims, masks)
        self._batcher = Batcher(settings, roster, memory, skims)
        self._recovery = Recovery(roster, memory, report, markers)
        self._gaps = Gaps(settings.max_decode_stall)
        self._told = self.stats()

    @property
    def stages(self) -> int:
        return self.settings.layouts[self._controller.phase].pp

    @property
    def has_receipts(self) -> bool:
        return bool(self._report.receipts)

    def receive(self, message: ToLeader) -> None:
        match message:
            case Submit():
                self._submit(message)
            case Abort():
                if request := self.roster.requests.get(message.key):
                    self.roster.finish(request, "abort")
            case Command():
                self._commands.pending.append(message)
            case Fetched():
                self._imports.answered(message)
            case Saved():
                self._exports.answered(message)
            case _:
                assert_never(message)

    def plan(self, now: float) -> StepPlan | None:
        """The next step, or None until a message, a mask or a verdict arrives."""
        self._gaps.tick(now)
        if self._commands.paused:
            self._gaps.excuse(self.roster.decoding.values(), now)
        self._imports.discard_unwanted()
        if len(self.in_flight) >= self.stages + self.settings.overlap:
            return None
        agenda, commands = self._agendas.current, self._commands
        drained = not (self.in_flight or agenda.settles)
        ready = commands.run(agenda, drained, now)
        if ready and not commands.paused:
            ready = self._admission.run(drained) and self._schedule(agenda, drained, now)
        # Upkeep alone is not worth a place in a busy pipeline; it rides with the next rows.
        if agenda.empty or (self.in_flight and not (ready and agenda.requests)):
            return None
        self.in_flight.append(Step(self._agendas.take(), self._controller.phase))
        self.to_keeper += agenda.saves
        return agenda.plan()

    def commit(self, result: StepResult) -> None:
        """Take one rank's verdict. Nothing is emitted or cached until all have given theirs."""
        in_flight = self.in_flight
        in_flight[result.step - in_flight[0].agenda.step].hear(result)
        while in_flight and len(in_flight[0].verdicts) == self.settings.ranks:
            self._commit(in_flight.popleft())

    def update(self) -> Update | None:
        """What the front end has not been told yet, if anything."""
        report, stats = self._report, self.stats()
        news = report.outputs or report.receipts or report.flips or report.admitted
        if not news and stats == self._told:
            return None
        update = Update(report.outputs, report.receipts, report.flips, stats, report.admitted)
        report.outputs, report.receipts, report.flips, report.admitted = [], [], [], []
        self._told = stats
        return update

    def stats(self) -> Stats:
        report, cache, controller = self._report, self.memory.cache, self._controller
        return Stats(
            phase=controller.phase,
            epoch=controller.epoch,
            reason=controller.reason,
            paused=self._commands.paused,
            running=self.roster.running,
            waiting=len(self.roster.requests) - self.roster.running,
            pools={pool: each.counts() for pool, each in cache.pools.items()},
            computed_tokens={key: dict(each) for key, each in report.computed_tokens.items()},
            moved_bytes={key: dict(each) for key, each in report.moved_bytes.items()},
            move_seconds=dict(report.move_seconds),
            evictions={pool: cache.evictions[pool] for pool in cache.pools},
            refusals=dict(report.refusals),
            cached_tokens=dict(report.cached_tokens),
            anchor_miss_tokens=report.anchor_miss_tokens,
            preemptions=report.preemptions,
            flips_declined=dict(controller.declined),
            stall_overruns=self._gaps.overruns,
            steps=report.steps,
            step_seconds=dict(report.step_seconds),
            draft_tokens=report.draft_tokens,
            accepted_tokens=report.accepted_tokens,
            skipped_tokens=report.skipped_tokens,
            skimmed_tokens=report.skimmed_tokens,
        )

    def check_invariants(self) -> None:
        check_invariants(
            self.memory.cache,
            (
                Holding(f"request {attempt.request.submit.rid}", pool, block)
                for attempt in self.roster.attempts.values()
                for pool, block in attempt.blocks()
            ),
        )

    def _commit(self, step: Step) -> None:
        self._recovery.refuse(step)
        self._speculator.accept(step)
        self.roster.commit(step)
        self._speculator.commit(step)
        self.masks.commit(step)
        self._skims.commit(step)
        self._gaps.commit(step)
        self._report.count_step(step)
        self._forecast.observe(step)
        self._imports.observe(step)

    def _submit(self, submit: Submit) -> None:
        request = self.roster.submit(submit)
        tokens = len(submit.prompt) + submit.max_new_tokens
        if tokens > self.settings.context_length:  # it might wait for memory for ever
            error = (
                f"the request needs {tokens:,} tokens but the context holds "
                f"{self.settings.context_length:,}; shorten it"
            )
            self.roster.finish(request, "error", error=error)

    def _schedule(self, agenda: Agenda, drained: bool, now: float) -> bool:
        """Flip if the policy says so, and add rows. False while a flip waits for the drain."""
        controller, roster = self._controller, self.roster
        outlook = self._forecast.outlook(
            controller.phase, controller.epoch, agenda.step, self.in_flight
        )
        streams: Collection[Attempt] = roster.decoding.values()
        if roster.prefilling:  # no prompt waits for the turn of a stream that cannot take it
            streams = [each for each in streams if not each.request.lacks_mask]
        stall = self._gaps.longest(streams, now)
        decision = controller.decide(roster.prefill_tokens(), len(streams), stall, outlook, now)
        if decision.phase != controller.phase:
            if agenda.flip is not None:
                return True  # an operator's flip is completed before the policy undoes it
            if not drained:
                return False
            agenda.flip = controller.flip(decision.phase, decision.reason, now)
        if decision.decode:
            self._add_decodes(agenda)
        if decision.prefill:
            self._batcher.add_prefills(agenda, controller.phase, controller.epoch, decision.chunk)
        if agenda.requests:
            controller.count_step()
        return True

    def _add_decodes(self, agenda: Agenda) -> None:
        batches = sum(step.agenda.decodes > 0 for step in self.in_flight)
        # Only with one stage does every rank know a sampled token before the leader commits it.
        ahead = self.stages == 1 and self.settings.overlap
        ahead = ahead and not (self._speculator.waits() or self.masks.waits())
        if ahead or batches < self.stages:  # more would only read the weights more often
            self._batcher.add_decodes(agenda, self._controller.phase, self._controller.epoch, ahead)
            self._speculator.extend(agenda)
