from dataclasses import dataclass

from runtime.mem_cache.radix import CacheHit
from runtime.scheduler.anchors import PrefillIndex, resume_point, shared_prefix, wanted_anchors
from runtime.scheduler.component import LeaderComponent
from runtime.scheduler.masks import MaskTracker
from runtime.scheduler.request import Attempt, Request
from runtime.scheduler.sparse.prefill import SparsePrefill
from runtime.scheduler.store.prefetcher import StorePrefetcher

# How often one request may wait for others to compute a prefix that it shares.
_MAX_DEFERRALS = 4


@dataclass
class AdmissionController(LeaderComponent):
    """Admits waiting requests and preempts running ones as memory allows, in either layout."""

    prefetcher: StorePrefetcher
    sparse_prefill: SparsePrefill
    masks: MaskTracker
    _blocked: tuple[Request, int] | None = None  # who did not fit, at which `requests.version`

    def run(self, drained: bool) -> bool:
        """Give decodes their next pages, then admit requests. Returns False if a request must be
        preempted, which has to wait until no step is in flight."""
        settled = self._append_pages(drained) and self._admit(drained)
        self.prefetcher.read_ahead()
        return settled

    def _append_pages(self, drained: bool) -> bool:
        requests = self.requests
        while requests.needs_page:
            attempt = requests.needs_page[-1]
            has_room = attempt.planned < len(attempt.pages) * self.settings.page_size
            if has_room or attempt.sequence not in requests.decoding:
                requests.needs_page.pop()
            elif self.cache_manager.cache.pages.available:
                self.cache_manager.append_page(requests.needs_page.pop())
            elif drained:
                requests.preempt(_lowest_priority(list(requests.attempts.values())))
            else:
                return False
        return True

    def _admit(self, drained: bool) -> bool:
        requests, cache_manager, size = self.requests, self.cache_manager, self.settings.page_size
        prefills: PrefillIndex | None = None
        while (request := requests.waiting.head) and self._blocked != (request, requests.version):
            if not self.masks.is_ready(request):
                continue
            hit, matched = CacheHit(), 0
            if cache_manager.is_cacheable(request) and request.may_resume:
                hit, matched = cache_manager.cache.match(request.chain)
                prefills = prefills or PrefillIndex(requests.prefilling, size)
                others = prefills.overlapping(request, len(hit.pages), matched)
                if self._wait_for_prefix(request, len(hit.pages) * size, others):
                    continue
                if (longer := self.prefetcher.extend_hit(request, hit, matched)) is None:
                    self._blocked = request, requests.version
                    continue
                hit = longer
            if not requests.attempts and not cache_manager.has_free_slot(hit):
                hit = CacheHit()  # the anchor sits in the only slot
            if self._can_allocate(request, hit):
                start, fork = hit.length * size, matched * size
                self.reporter.anchor_miss_tokens += max(0, fork - start)
                anchors = wanted_anchors(request, start, fork, size)
                attempt = cache_manager.allocate(request, hit, anchors)
                self.sparse_prefill.mark_for_scoring(attempt)
                requests.admit(attempt)
                self.prefetcher.on_admitted(request, hit)
                if prefills is not None:
                    prefills.add(attempt)
            elif (victim := self._choose_victim(request, hit)) is None:
                self._blocked = request, requests.version
            elif drained:
                requests.preempt(victim)
            else:
                return False
        return True

    def _wait_for_prefix(self, request: Request, start: int, others: list[Attempt]) -> bool:
        """Park a request behind an attempt that will cache more of its prefix, if there is one."""
        if request.deferrals >= _MAX_DEFERRALS:
            return False
        requests, size = self.requests, self.settings.page_size
        best, source = start, None
        # Behind a lower priority, it would wait for all that stands before that one too.
        priority = request.submit.priority
        peers = [a for a in others if not a.released and a.request.submit.priority >= priority]
        for attempt in (*peers, *requests.finishing.values()):
            shared = shared_prefix(request, attempt.request, best, size)
            if (edge := min(shared, attempt.cacheable // size * size)) > best:
                position = resume_point(attempt, edge)
                if position - position % size > best:
                    best, source = position - position % size, attempt
        if source is not None:
            requests.wait_for_prefix(request, source, best)
        return source is not None

    def _can_allocate(self, request: Request, hit: CacheHit) -> bool:
        requests, cache_manager = self.requests, self.cache_manager
        # A page to spare for each running request keeps this one from being preempted at once.
        if requests.running >= self.settings.max_running or (
            cache_manager.missing_pages(request, hit) + requests.running > 0
        ):
            return False
        for attempt in requests.attempts.values():
            if cache_manager.has_free_slot(hit):
                break
            cache_manager.drop_snapshot(attempt)  # running a request is worth more than caching one
        return cache_manager.has_free_slot(hit)

    def _choose_victim(self, request: Request, hit: CacheHit) -> Attempt | None:
        """Pick a request of lower priority to preempt, if preempting all such would make room."""
        requests = self.requests
        lower = [
            attempt
            for attempt in (*requests.prefilling, *requests.decoding.values())
            if attempt.request.submit.priority < request.submit.priority
            and not attempt.request.protected
        ]
        missing = self.cache_manager.missing_pages(request, hit) + requests.running - len(lower)
        if lower and missing <= sum(len(attempt.pages) for attempt in lower):
            return _lowest_priority(lower)
        return None


def _lowest_priority(attempts: list[Attempt]) -> Attempt:
    return max(attempts, key=lambda attempt: attempt.request.sort_key)
