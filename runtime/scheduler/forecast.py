"""Tells the flip policy what the admitted work will cost, and learns from what it did cost."""

from collections.abc import Iterable

from runtime.mem_cache.allocator import Block
from runtime.phase_flip.cost_model import CostModel
from runtime.phase_flip.costs import Costs
from runtime.phase_flip.policy_types import WorkForecast
from runtime.protocol.plan import Phase, Pool, other_phase
from runtime.scheduler.cache_manager import CacheManager
from runtime.scheduler.request import Attempt
from runtime.scheduler.request_table import RequestTable
from runtime.scheduler.settings import SchedulerSettings
from runtime.scheduler.step import InFlightStep

# Streams change slowly, so while the same ones run they are looked at only this often.
_STEPS_BETWEEN_LOOKS = 16


class Forecast:
    """This base is for the policies that weigh no costs."""

    def outlook(
        self, phase: Phase, epoch: int, step: int, in_flight: Iterable[InFlightStep]
    ) -> WorkForecast | None:
        return None

    def observe(self, step: InFlightStep) -> None:
        """Correct the costs by what it took."""


def make_forecast(
    settings: SchedulerSettings,
    requests: RequestTable,
    cache_manager: CacheManager,
    crossing_bytes: dict[Pool, int],
) -> Forecast:
    costs = settings.costs
    return (
        CostForecast(costs, settings, requests, cache_manager, crossing_bytes)
        if costs
        else Forecast()
    )


class CostForecast(Forecast):
    def __init__(
        self,
        costs: Costs,
        settings: SchedulerSettings,
        requests: RequestTable,
        cache_manager: CacheManager,
        crossing_bytes: dict[Pool, int],
    ) -> None:
        self._model = CostModel(costs)
        self._settings = settings
        self._requests = requests
        self._cache_manager = cache_manager
        self._crossing_bytes = crossing_bytes
        self._page_bytes = crossing_bytes["kv"]
        self._slot_bytes = crossing_bytes.get("state", 0)
        self._streams: tuple[object, dict[Phase, int], int] = None, {}, 0
        self._prompts: tuple[object, int] = None, 0

    def outlook(
        self, phase: Phase, epoch: int, step: int, in_flight: Iterable[InFlightStep]
    ) -> WorkForecast:
        requests, size = self._requests, self._settings.page_size
        prefills, decodes = requests.prefilling, requests.decoding.values()
        unmoved = sum([each.epoch != epoch for each in decodes])
        key = epoch, unmoved, len(decodes), len(requests.attempts), step // _STEPS_BETWEEN_LOOKS
        if key != self._streams[0]:
            self._streams = key, self._where(decodes, phase, epoch), self._replies(decodes)
        _, stream_bytes, stream_replies = self._streams

        away = [each for each in prefills if each.epoch != epoch]
        away_key = epoch, [each.sequence for each in away]
        if away_key != self._prompts[0]:
            self._prompts = away_key, self._lying_in(away, other_phase(phase))
        held = self._at_most_all(sum(self._bytes(each.planned) for each in prefills))
        elsewhere = self._prompts[1]
        unplanned = [len(each.chain.tokens) - each.planned for each in prefills]
        blank = sum(tokens // size for tokens in unplanned) * self._page_bytes
        unstarted = sum(not each.planned for each in prefills) * self._slot_bytes
        return WorkForecast(
            costs=self._model.costs(),
            prefills=len(prefills),
            unplanned_tokens=sum(unplanned),
            reply_tokens=(stream_replies + self._replies(prefills)) / max(1, requests.running),
            prompt_bytes={phase: max(0, held - elsewhere), other_phase(phase): elsewhere},
            prefilled_bytes=self._at_most_all(held + blank + unstarted),
            joining_bytes=sum(
                self._bytes(each.planned)
                for each, tokens in zip(prefills, unplanned, strict=True)
                if tokens <= self._settings.min_chunk
            ),
            stream_bytes=stream_bytes,
            in_flight=tuple(each.plan.tokens + each.plan.skimmed for each in in_flight),
            min_chunk=self._settings.min_chunk,
            max_chunk=self._settings.chunk_size,
        )

    def observe(self, step: InFlightStep) -> None:
        plan = step.plan
        if plan.flip is not None:
            size = sum(n * self._crossing_bytes[pool] for (_, pool), n in plan.moved.items())
            self._model.observe_move(size, step.move_seconds)
        elif step.times_rows:
            seconds = [each.seconds for each in step.results]
            self._model.observe_step(step.phase, plan.tokens, seconds)

    def _where(self, attempts: Iterable[Attempt], phase: Phase, epoch: int) -> dict[Phase, int]:
        attempts = list(attempts)
        elsewhere = self._lying_in(
            [each for each in attempts if each.epoch != epoch], other_phase(phase)
        )
        held = self._at_most_all(sum(self._bytes(each.planned) for each in attempts))
        return {phase: max(0, held - elsewhere), other_phase(phase): elsewhere}

    def _lying_in(self, attempts: list[Attempt], layout: Phase) -> int:
        pages: set[Block] = {page for each in attempts for page in each.pages}
        states = {each.slot if each.opened else each.hit.anchor for each in attempts}
        return self._page_bytes * sum(page.layout == layout for page in pages) + (
            self._slot_bytes * sum(state is not None and state.layout == layout for state in states)
        )

    def _bytes(self, tokens: int) -> int:
        pages = -(-tokens // self._settings.page_size)
        return pages * self._page_bytes + (self._slot_bytes if tokens else 0)

    def _at_most_all(self, size: int) -> int:
        """A sum over attempts counts a shared page for each, but cannot exceed all that is held."""
        pages = self._cache_manager.cache.pages.counts()[2]
        return min(size, pages * self._page_bytes + self._requests.running * self._slot_bytes)

    def _replies(self, attempts: Iterable[Attempt]) -> int:
        """A reply that has outlasted the usual length is expected to last as long again."""
        total, usual = 0, int(self._requests.usual_reply)
        for attempt in attempts:
            submit = attempt.request.submit
            given = len(attempt.request.chain.tokens) - len(submit.prompt)
            allowed = submit.max_new_tokens - max(1, given)  # the prefill gives the first token
            total += min(allowed, max(usual - given, given)) if submit.stop_tokens else allowed
        return total
