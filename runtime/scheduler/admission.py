"""Decides who gets memory and who gives it up, whichever layout is running."""

from runtime.mem_cache.radix import Hit
from runtime.scheduler.anchors import (
    Frontier,
    promise,
    resumable_pages,
    shared_prefix,
    wanted_anchors,
)
from runtime.scheduler.cache_manager import Memory
from runtime.scheduler.masks import Masks
from runtime.scheduler.report import Report
from runtime.scheduler.request import Attempt, Request
from runtime.scheduler.request_table import Roster
from runtime.scheduler.settings import Settings
from runtime.scheduler.sparse.prefill import Skims
from runtime.scheduler.store.prefetcher import Imports

# How often one request may wait for others to compute a prefix that it shares.
_MOST_DEFERRALS = 4


class Admission:
    def __init__(
        self,
        settings: Settings,
        roster: Roster,
        memory: Memory,
        report: Report,
        imports: Imports,
        skims: Skims,
        masks: Masks,
    ) -> None:
        self._settings = settings
        self._roster = roster
        self._memory = memory
        self._report = report
        self._imports = imports
        self._skims = skims
        self._masks = masks
        self._blocked: tuple[Request, int] | None = None  # who did not fit, and when

    def run(self, drained: bool) -> bool:
        """False if someone must be preempted, which has to wait until nothing is in flight."""
        settled = self._grow(drained) and self._admit(drained)
        self._imports.read_ahead()
        return settled

    def _grow(self, drained: bool) -> bool:
        roster = self._roster
        while roster.growing:
            attempt = roster.growing[-1]
            has_room = attempt.planned < len(attempt.pages) * self._settings.page_size
            if has_room or attempt.sequence not in roster.decoding:
                roster.growing.pop()
            elif self._memory.cache.pages.available:
                self._memory.grow(roster.growing.pop())
            elif drained:
                roster.preempt(_last_in_line(list(roster.attempts.values())))
            else:
                return False
        return True

    def _admit(self, drained: bool) -> bool:
        roster, size = self._roster, self._settings.page_size
        frontier: Frontier | None = None
        while (request := roster.waiting.head) and self._blocked != (request, roster.changes):
            if not self._masks.admits(request):
                continue
            hit, matched = Hit(), 0
            if self._memory.caches(request) and request.may_resume:
                hit, matched = self._memory.cache.match(
                    request.chain, resumable_pages(request, size)
                )
                frontier = frontier or Frontier(roster.prefilling, size)
                others = frontier.beside(request, len(hit.pages), matched)
                if self._follow(request, len(hit.pages) * size, others):
                    continue
                if (longer := self._imports.extend(request, hit, matched)) is None:
                    self._blocked = request, roster.changes
                    continue
                hit = longer
            if not roster.attempts and not self._memory.has_slot(hit):
                hit = Hit()  # the anchor sits in the only slot
            if self._fits(request, hit):
                start, fork = hit.length * size, matched * size
                self._report.anchor_miss_tokens += max(0, fork - start)
                anchors = wanted_anchors(request, start, fork, size)
                attempt = self._memory.begin(request, hit, anchors)
                self._skims.consider(attempt)
                roster.start(attempt)
                self._imports.admitted(request, hit)
                if frontier is not None:
                    frontier.add(attempt)
            elif (victim := self._victim(request, hit)) is None:
                self._blocked = request, roster.changes
            elif drained:
                roster.preempt(victim)
            else:
                return False
        return True

    def _follow(self, request: Request, start: int, others: list[Attempt]) -> bool:
        """Wait for another attempt that is about to cache more of this request's prefix."""
        if request.deferrals >= _MOST_DEFERRALS:
            return False
        roster, size = self._roster, self._settings.page_size
        best, source = start, None
        # Behind a lower priority, it would wait for all that stands before that one too.
        priority = request.submit.priority
        peers = [
            each for each in others if not each.over and each.request.submit.priority >= priority
        ]
        for attempt in (*peers, *roster.ending.values()):
            shared = shared_prefix(request, attempt.request, best, size)
            if (edge := min(shared, attempt.cacheable // size * size)) > best:
                position = promise(attempt, edge)
                if position - position % size > best:
                    best, source = position - position % size, attempt
        if source is not None:
            roster.follow(request, source, best)
        return source is not None

    def _fits(self, request: Request, hit: Hit) -> bool:
        roster, memory = self._roster, self._memory
        # A page to spare for each running request keeps this one from being preempted at once.
        if roster.running >= self._settings.max_running or (
            memory.pages_lacking(request, hit) + roster.running > 0
        ):
            return False
        for attempt in roster.attempts.values():
            if memory.has_slot(hit):
                break
            memory.drop_snapshot(attempt)  # running a request is worth more than caching one
        return memory.has_slot(hit)

    def _victim(self, request: Request, hit: Hit) -> Attempt | None:
        """A request of lower priority, if preempting all such could make room."""
        roster = self._roster
        lower = [
            attempt
            for attempt in (*roster.prefilling, *roster.decoding.values())
            if attempt.request.submit.priority < request.submit.priority
            and not attempt.request.protected
        ]
        lacking = self._memory.pages_lacking(request, hit) + roster.running - len(lower)
        if lower and lacking <= sum(len(attempt.pages) for attempt in lower):
            return _last_in_line(lower)
        return None


def _last_in_line(attempts: list[Attempt]) -> Attempt:
    return max(attempts, key=lambda attempt: attempt.request.precedence)
