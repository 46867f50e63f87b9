from bisect import bisect_left
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from runtime.phase_flip.controller import FlipController
from runtime.phase_flip.cost_model import CostModel
from runtime.phase_flip.costs import mean_context
from runtime.phase_flip.policy_types import WorkForecast
from runtime.protocol.plan import Phase, other_phase
from runtime.scheduler.component import LeaderComponent
from runtime.scheduler.history import TurnHistory
from runtime.scheduler.request import Attempt
from runtime.scheduler.step import InFlightStep

# Streams change slowly, so while the same ones run they are looked at only this often.
_REFRESH_STEPS = 16


class _Census(NamedTuple):
    """The crossing bytes of some attempts' blocks that a flip would not take from here."""

    pages_away: int = 0
    pages_twinned: int = 0  # these and the next are in both layouts, and never move
    states_twinned: int = 0
    states_away: int = 0
    pages_repeated: int = 0  # these and the next are shared, and counted for an earlier attempt
    states_repeated: int = 0

    def by_layout(self, held: int, phase: Phase) -> dict[Phase, int]:
        """Split what the attempts hold by the one layout in which it lies."""
        return {
            phase: max(0, held - sum(self)),
            other_phase(phase): self.pages_away + self.states_away,
        }


@dataclass
class Forecaster(LeaderComponent):
    """Estimates the admitted work for the `auto` flip policy."""

    model: CostModel
    history: TurnHistory

    def __post_init__(self) -> None:
        crossing = self.cache_manager.moves.crossing_bytes
        self._page_bytes, self._slot_bytes = crossing["kv"], crossing.get("state", 0)
        self._twins = self.cache_manager.cache.twins
        self._streams: tuple[object, dict[Phase, int], float, int] = None, {}, 0, 0
        self._censuses: dict[str, tuple[object, _Census]] = {}

    def forecast(
        self,
        controller: FlipController,
        step: int,
        in_flight: Collection[InFlightStep],
        decodes: Collection[Attempt],
    ) -> WorkForecast:
        phase, epoch = controller.phase, controller.epoch
        requests, size = self.requests, self.settings.page_size
        prefills = requests.prefilling
        self.history.note_admissions()
        unmoved = sum([each.epoch != epoch for each in decodes])
        key = epoch, unmoved, len(decodes), len(requests.attempts), step // _REFRESH_STEPS
        if key != self._streams[0]:
            census = self._census("streams", decodes, phase, epoch)
            stream_bytes = census.by_layout(self._held(decodes), phase)
            lengths = sum(each.planned for each in decodes)
            self._streams = key, stream_bytes, self._expected_tokens(decodes), lengths
        _, stream_bytes, stream_replies, lengths = self._streams

        census, held = self._census("prompts", prefills, phase, epoch), self._held(prefills)
        replies = stream_replies + self._expected_tokens(prefills)
        spans = [(each.start, len(each.chain.tokens)) for each in prefills]
        lengths += sum(end for _, end in spans)
        roomy = bool(prefills) and self._twins.room("kv") >= sum(len(it.pages) for it in prefills)
        prefilled = self._prefilled_bytes(census, held, phase, roomy)
        joining = sum(
            self._bytes(each.planned)
            for each in prefills
            if each.unplanned <= self.settings.min_chunk
        )
        return WorkForecast(
            costs=self.model.costs(),
            prefills=len(prefills),
            unplanned_tokens=sum(each.unplanned for each in prefills),
            reply_tokens=replies / max(1, requests.running),
            prompt_bytes=census.by_layout(held, phase),
            prefilled_bytes=prefilled,
            joining_bytes=min(joining, prefilled[other_phase(phase)]),
            early_bytes=self._page_bytes / size if roomy else 0.0,
            stream_bytes=stream_bytes,
            in_flight=tuple(each.plan.tokens + each.plan.scored for each in in_flight),
            chunks_in_flight=any(each.plan.num_requests > each.plan.decodes for each in in_flight),
            gathering=any(each.plan.moves_a_hit for each in in_flight),
            max_chunk=self.settings.chunk_size,
            prompt_context=mean_context(spans),
            stream_context=lengths / max(1, len(decodes) + len(prefills)),
            state_bytes=self._slot_bytes,
            outlook=self.history.losses(),
            margin=self.model.margin,
            evidence=self.model.evidence,
        )

    def _prefilled_bytes(
        self, census: _Census, held: int, phase: Phase, roomy: bool
    ) -> dict[Phase, int]:
        """Count what each layout would lack of the prompts, once they had run in the other."""
        prefills, size = self.requests.prefilling, self.settings.page_size
        blank = sum(each.unplanned // size for each in prefills) * self._page_bytes
        started = sum(each.planned > 0 for each in prefills)
        held -= census.pages_twinned + census.pages_repeated
        whole = held + blank + (len(prefills) - started) * self._slot_bytes
        here = away = 0
        if roomy and self.settings.prefix_cache:  # pages that leave a layout leave twins there
            away = census.pages_away
            here = max(0, held - started * self._slot_bytes - away)
        return {phase: max(0, whole - here), other_phase(phase): max(0, whole - away)}

    def _held(self, attempts: Iterable[Attempt]) -> int:
        return sum(self._bytes(each.planned) for each in attempts)

    def _census(
        self, kind: str, attempts: Collection[Attempt], phase: Phase, epoch: int
    ) -> _Census:
        """Count the attempts' blocks, but only if they or any twins have changed."""
        twins, away = self._twins, other_phase(phase)
        key = epoch, twins.changes, [(each.sequence, each.epoch) for each in attempts]
        if (known := self._censuses.get(kind)) is None or known[0] != key:
            twinned = any(twins.counts().values())
            pages = {it for each in attempts if twinned or each.epoch != epoch for it in each.pages}
            read = [
                it for each in attempts if (it := each.slot if each.opened else each.hit.anchor)
            ]
            states = set(read)
            census = _Census(
                self._page_bytes * sum([it.layout == away and it.twin is None for it in pages]),
                self._page_bytes * sum([it.twin is not None for it in pages]),
                self._slot_bytes * sum(it.twin is not None for it in states),
                self._slot_bytes * sum(it.layout == away and it.twin is None for it in states),
                self._page_bytes * _repeated_pages(attempts),
                self._slot_bytes * (len(read) - len(states)),
            )
            known = self._censuses[kind] = key, census
        return known[1]

    def _bytes(self, tokens: int) -> int:
        pages = -(-tokens // self.settings.page_size)
        return pages * self._page_bytes + (self._slot_bytes if tokens else 0)

    def _expected_tokens(self, attempts: Iterable[Attempt]) -> float:
        return sum(self.history.replies.expected(each.request) for each in attempts)


def _repeated_pages(attempts: Iterable[Attempt]) -> int:
    """Count the pages that attempts share, for all but the first. Only prefixes are shared, and
    equal ones are read once."""
    total, prefixes = 0, {}
    for attempt in attempts:
        if shared := bisect_left(attempt.pages, True, key=lambda page: page.users < 2):
            total += shared
            prefixes[attempt.pages[shared - 1]] = attempt.pages, shared
    return total - len({page for pages, shared in prefixes.values() for page in pages[:shared]})
