"""Decides who gets memory and who gives it up, whichever layout is running."""

from runtime.mem_cache.radix import CacheHit
from runtime.scheduler.anchors import (
    PrefillIndex,
    request_resume_point,
    resumable_pages,
    shared_prefix,
    wanted_anchors,
)
from runtime.scheduler.cache_manager import CacheManager
from runtime.scheduler.masks import MaskTracker
from runtime.scheduler.reporter import Reporter
from runtime.scheduler.request import Attempt, Request
from runtime.scheduler.request_table import RequestTable
from runtime.scheduler.settings import SchedulerSettings
from runtime.scheduler.sparse.prefill import DensePrefill
from runtime.scheduler.store.prefetcher import NoPrefetcher

# How often one request may wait for others to compute a prefix that it shares.
_MAX_DEFERRALS = 4


class AdmissionController:
    def __init__(
        self,
        settings: SchedulerSettings,
        requests: RequestTable,
        cache_manager: CacheManager,
        reporter: Reporter,
        prefetcher: NoPrefetcher,
        sparse_prefill: DensePrefill,
        masks: MaskTracker,
    ) -> None:
        self._settings = settings
        self._requests = requests
        self._cache_manager = cache_manager
        self._reporter = reporter
        self._prefetcher = prefetcher
        self._sparse_prefill = sparse_prefill
        self._masks = masks
        self._blocked: tuple[Request, int] | None = None  # who did not fit, and when

    def run(self, drained: bool) -> bool:
        """False if someone must be preempted, which has to wait until nothing is in flight."""
        settled = self._grow(drained) and self._admit(drained)
        self._prefetcher.read_ahead()
        return settled

    def _grow(self, drained: bool) -> bool:
        requests = self._requests
        while requests.growing:
            attempt = requests.growing[-1]
            has_room = attempt.planned < len(attempt.pages) * self._settings.page_size
            if has_room or attempt.sequence not in requests.decoding:
                requests.growing.pop()
            elif self._cache_manager.cache.pages.available:
                self._cache_manager.grow(requests.growing.pop())
            elif drained:
                requests.preempt(_last_in_line(list(requests.attempts.values())))
            else:
                return False
        return True

    def _admit(self, drained: bool) -> bool:
        requests, size = self._requests, self._settings.page_size
        frontier: PrefillIndex | None = None
        while (request := requests.waiting.head) and self._blocked != (request, requests.changes):
            if not self._masks.admits(request):
                continue
            hit, matched = CacheHit(), 0
            if self._cache_manager.caches(request) and request.may_resume:
                hit, matched = self._cache_manager.cache.match(
                    request.chain, resumable_pages(request, size)
                )
                frontier = frontier or PrefillIndex(requests.prefilling, size)
                others = frontier.beside(request, len(hit.pages), matched)
                if self._follow(request, len(hit.pages) * size, others):
                    continue
                if (longer := self._prefetcher.extend(request, hit, matched)) is None:
                    self._blocked = request, requests.changes
                    continue
                hit = longer
            if not requests.attempts and not self._cache_manager.has_slot(hit):
                hit = CacheHit()  # the anchor sits in the only slot
            if self._fits(request, hit):
                start, fork = hit.length * size, matched * size
                self._reporter.anchor_miss_tokens += max(0, fork - start)
                anchors = wanted_anchors(request, start, fork, size)
                attempt = self._cache_manager.begin(request, hit, anchors)
                self._sparse_prefill.consider(attempt)
                requests.start(attempt)
                self._prefetcher.admitted(request, hit)
                if frontier is not None:
                    frontier.add(attempt)
            elif (victim := self._victim(request, hit)) is None:
                self._blocked = request, requests.changes
            elif drained:
                requests.preempt(victim)
            else:
                return False
        return True

    def _follow(self, request: Request, start: int, others: list[Attempt]) -> bool:
        """Wait for another attempt that is about to cache more of this request's prefix."""
        if request.deferrals >= _MAX_DEFERRALS:
            return False
        requests, size = self._requests, self._settings.page_size
        best, source = start, None
        # Behind a lower priority, it would wait for all that stands before that one too.
        priority = request.submit.priority
        peers = [
            each for each in others if not each.over and each.request.submit.priority >= priority
        ]
        for attempt in (*peers, *requests.ending.values()):
            shared = shared_prefix(request, attempt.request, best, size)
            if (edge := min(shared, attempt.cacheable // size * size)) > best:
                position = request_resume_point(attempt, edge)
                if position - position % size > best:
                    best, source = position - position % size, attempt
        if source is not None:
            requests.follow(request, source, best)
        return source is not None

    def _fits(self, request: Request, hit: CacheHit) -> bool:
        requests, cache_manager = self._requests, self._cache_manager
        # A page to spare for each running request keeps this one from being preempted at once.
        if requests.running >= self._settings.max_running or (
            cache_manager.pages_lacking(request, hit) + requests.running > 0
        ):
            return False
        for attempt in requests.attempts.values():
            if cache_manager.has_slot(hit):
                break
            cache_manager.drop_snapshot(attempt)  # running a request is worth more than caching one
        return cache_manager.has_slot(hit)

    def _victim(self, request: Request, hit: CacheHit) -> Attempt | None:
        """A request of lower priority, if preempting all such could make room."""
        requests = self._requests
        lower = [
            attempt
            for attempt in (*requests.prefilling, *requests.decoding.values())
            if attempt.request.submit.priority < request.submit.priority
            and not attempt.request.protected
        ]
        lacking = self._cache_manager.pages_lacking(request, hit) + requests.running - len(lower)
        if lower and lacking <= sum(len(attempt.pages) for attempt in lower):
            return _last_in_line(lower)
        return None


def _last_in_line(attempts: list[Attempt]) -> Attempt:
    return max(attempts, key=lambda attempt: attempt.request.precedence)
