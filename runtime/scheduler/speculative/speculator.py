"""Adds drafts to a step's decode rows as far as they pay, and settles what was accepted.

Sampling noise depends on the output index alone, so a row that samples after each draft gets the
very tokens that single steps would. A draft is accepted if it is that token.
"""

from collections.abc import Collection
from itertools import accumulate
from operator import mul

from runtime.protocol.plan import (
    MAX_DRAFTS,
    AcceptDrafts,
    AcceptedRow,
    AddDrafts,
    FutureToken,
    Sample,
)
from runtime.scheduler.cache_manager import CacheManager
from runtime.scheduler.plan_builder import NextPlan, PlanBuilder
from runtime.scheduler.request import Attempt, Request
from runtime.scheduler.request_table import RequestTable
from runtime.scheduler.settings import SchedulerSettings, SpeculationSettings
from runtime.scheduler.speculative.drafters import DRAFTERS, Drafter
from runtime.scheduler.step import InFlightStep

# As shares of a plain step. One with drafts is neither replayed nor planned ahead.
_OVERHEAD = 0.2
_HOPELESS = 0.9  # drafts that cost more than this are not even looked for


class NoSpeculation:
    """This base never drafts."""

    def waits(self) -> bool:
        """Whether the next decode rows should wait for the tokens in flight."""
        return False

    def foresee(self, attempt: Attempt) -> list[int]:
        """The drafts that an attempt's next row is likely to get, which need masks beforehand."""
        return []

    def extend(self, plan: PlanBuilder) -> None:
        """Once its decode rows are chosen."""

    def accept(self, step: InFlightStep) -> None:
        """Before a step's rows are committed. Cuts each sample where its reply ends."""

    def commit(self, step: InFlightStep) -> None:
        """After they are. Takes in what the draft head has proposed."""


def make_speculator(
    settings: SchedulerSettings,
    requests: RequestTable,
    cache_manager: CacheManager,
    next_plan: NextPlan,
) -> NoSpeculation:
    speculation = settings.speculation
    return (
        Speculator(settings, speculation, requests, cache_manager, next_plan)
        if speculation
        else NoSpeculation()
    )


class Speculator(NoSpeculation):
    def __init__(
        self,
        settings: SchedulerSettings,
        speculation: SpeculationSettings,
        requests: RequestTable,
        cache_manager: CacheManager,
        next_plan: NextPlan,
    ) -> None:
        self._size = settings.page_size
        self._most = min(speculation.max_drafts, settings.page_size - 1)
        self._balance = speculation.balance
        self._requests = requests
        self._cache_manager = cache_manager
        self._next_plan = next_plan
        geometry = settings.geometry
        self._kind = DRAFTERS[speculation.algorithm]
        layers, head = len(geometry.mixers), geometry.head_layers
        self._making = (1 + head) / (layers + head) if self._kind.proposes else 0.0  # one draft

    def waits(self) -> bool:
        """All or none, or the batch would fall into two that each read the weights."""
        streams = self._requests.decoding.values()
        if any(each.planned > len(each.chain.tokens) for each in streams):
            return True  # drafts are in flight
        return self._promising(streams)

    def foresee(self, attempt: Attempt) -> list[int]:
        if (cost := self._cost(len(self._requests.decoding))) > _HOPELESS:
            return []
        drafter = self._drafter(attempt)
        tokens = drafter.drafts(self._most)
        return tokens[: _best(drafter.odds(len(tokens)), cost)[0]]

    def extend(self, plan: PlanBuilder) -> None:
        if (cost := self._cost(plan.decodes)) > _HOPELESS:
            return
        drafts, gain, room = [], 0.0, MAX_DRAFTS
        for attempt, row in zip(plan.attempts, plan.rows, strict=True):
            # A row that ends with its page needs no other page, and captures at most its end.
            most = min(self._most, room, -attempt.planned % self._size, _to_come(attempt) - 1)
            drafter = self._drafter(attempt)
            tokens = [] if isinstance(row.tokens, FutureToken) else drafter.drafts(most)
            if row.mask is not None:
                tokens = attempt.request.drafts[:most]
            count, surplus = _best(drafter.odds(len(tokens)), cost)
            drafts.append(tokens[:count])
            gain, room = gain + surplus, room - count
        worth = gain > _OVERHEAD * plan.decodes or self._kind.proposes  # those are paid for
        wanted = self._kind.proposes and self._promising(plan.attempts)
        for number, attempt in enumerate(plan.attempts):
            tokens = drafts[number] if worth else []
            attempt.planned += len(tokens)
            plan.drafts += len(tokens)
            plan.tokens += len(tokens)
            propose = self._to_propose(attempt, cost, wanted)
            if tokens or propose:
                masks = attempt.request.masks[1 : 1 + len(tokens)]
                plan.speculations[number] = AddDrafts(attempt.sequence, tokens, propose, masks)

    def accept(self, step: InFlightStep) -> None:
        plan, samples, accepted = step.plan, step.outcome.samples, []
        for number, speculation in plan.speculations.items():
            attempt, start = plan.attempts[number], plan.rows[number].start
            if attempt.over or not speculation.drafts:
                continue
            samples[number] = sample = _until_stop(samples[number], attempt.request)
            count = len(sample.tokens)
            attempt.planned = start
            captures = self._cache_manager.write(attempt, start + count, step.phase)
            attempt.planned += count
            if attempt.planned == len(attempt.pages) * self._size:
                self._requests.growing.append(attempt)
            if captures:  # a snapshot may be published only once every rank has vouched for it
                attempt.settling += 1
                self._next_plan.builder.settles.append(attempt)
            accepted.append(AcceptedRow(attempt.sequence, count, captures))
            plan.accepted += count - 1
        if accepted:
            self._next_plan.builder.upkeep.append(AcceptDrafts(accepted))

    def commit(self, step: InFlightStep) -> None:
        plan = step.plan
        proposers = (number for number, each in plan.speculations.items() if each.propose)
        for number, proposal in zip(proposers, step.outcome.proposals, strict=True):
            self._drafter(plan.attempts[number]).hear(proposal)

    def _promising(self, batch: Collection[Attempt]) -> bool:
        if (cost := self._cost(len(batch)) + self._making) > _HOPELESS:
            return False
        best = [_best(self._drafter(each).odds(self._most), cost) for each in batch]
        fitting = MAX_DRAFTS / max(MAX_DRAFTS, sum(count for count, _ in best))
        return fitting * sum(gain for _, gain in best) > _OVERHEAD * len(batch)

    def _cost(self, rows: int) -> float:
        """Of one more token, over what a row costs: next to nothing while the weights dominate."""
        return rows / (rows + self._balance)

    def _drafter(self, attempt: Attempt) -> Drafter:
        if attempt.drafter is None:
            attempt.drafter = self._kind(attempt.request.chain.tokens)
        attempt.drafter.catch_up()
        return attempt.drafter

    def _to_propose(self, attempt: Attempt, cost: float, wanted: bool) -> int:
        drafter = self._drafter(attempt)
        count = _best(drafter.odds(self._most), cost + self._making)[0] if wanted else 0
        count = min(max(count, 1 if drafter.overdue else 0), _to_come(attempt) - 2)
        if count <= 0:
            return 0
        # The head writes its own rows ahead, into the next page if one can be spared.
        lacking = attempt.planned + count > len(attempt.pages) * self._size
        if lacking and self._cache_manager.cache.pages.available > self._requests.running:
            self._cache_manager.grow(attempt)
        return min(count, len(attempt.pages) * self._size - attempt.planned)


def _best(odds: list[float], cost: float) -> tuple[int, float]:
    """How many drafts give the most tokens in a given time, and the tokens gained by them."""
    gains = [0.0, *accumulate(accumulate(odds, mul))]
    count = max(range(len(gains)), key=lambda count: (1 + gains[count]) / (1 + count * cost))
    return count, gains[count] - count * cost


def _to_come(attempt: Attempt) -> int:
    """Tokens that the reply may still get, from the last one that its latest row samples."""
    return attempt.reply_start + attempt.request.submit.max_new_tokens - attempt.planned


def _until_stop(sample: Sample, request: Request) -> Sample:
    stops = request.submit.stop_tokens
    last = next((at for at, token in enumerate(sample.tokens) if token in stops), None)
    return sample if last is None else sample.first(last + 1)
