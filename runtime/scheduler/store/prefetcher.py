"""Reads from the page store, made for requests that wait.

A request leaves the queue while its read is under way, so that it holds up nobody. Ranks hold a
parcel in host memory until it is loaded. All parcels together keep to a window of bytes, and those
of waiting requests also to one KV pool's pages and to as many as requests may run.
"""

from dataclasses import dataclass, replace
from itertools import count

from runtime.mem_cache.radix import CacheHit, Prefetch
from runtime.mem_cache.shapes import anchor_pool
from runtime.protocol.store import DiscardPrefetch, FetchReply, FetchRequest, ToStore
from runtime.scheduler.anchors import resumable_pages
from runtime.scheduler.cache_manager import CacheManager
from runtime.scheduler.request import Request
from runtime.scheduler.request_table import RequestTable
from runtime.scheduler.settings import SchedulerSettings, StoreSettings
from runtime.scheduler.step import InFlightStep

# Per admission. A read is repeated if the device has meanwhile lost pages that it left out.
_MAX_READS = 3
_READ_AHEAD = 4  # places at the front of the queue for which the store is read


@dataclass(slots=True)
class _Read:
    held: int
    max_pages: int
    first_digest: int  # of the first page that is wanted
    requests: list[Request]  # its own, and then those that would have read the same page
    cancelled: bool = False


class NoPrefetcher:
    """This base has no store to read from."""

    def extend(self, request: Request, hit: CacheHit, matched: int) -> CacheHit | None:
        """The best hit of the queue's head, or None if it must wait for a read or room for one."""
        return hit

    def read_ahead(self) -> None:
        """For those that stand behind a head which does not fit."""

    def answered(self, answer: FetchReply) -> None:
        """The keeper is done with a read."""

    def admitted(self, request: Request, hit: CacheHit) -> None:
        """A parcel that the hit uses is its attempt's from now on."""

    def discard_unwanted(self) -> None:
        """Give up the reads and parcels of requests that have ended."""

    def observe(self, step: InFlightStep) -> None:
        """Learn how fast a prefill is, against which the keeper weighs a read."""


def make_imports(
    settings: SchedulerSettings,
    requests: RequestTable,
    cache_manager: CacheManager,
    to_store: list[ToStore],
) -> NoPrefetcher:
    store = settings.store
    return (
        StorePrefetcher(settings, store, requests, cache_manager, to_store)
        if store
        else NoPrefetcher()
    )


class StorePrefetcher(NoPrefetcher):
    def __init__(
        self,
        settings: SchedulerSettings,
        store: StoreSettings,
        requests: RequestTable,
        cache_manager: CacheManager,
        to_store: list[ToStore],
    ) -> None:
        self._settings = settings
        self._requests = requests
        self._cache = cache_manager.cache
        self._to_store = to_store
        self._token_seconds = store.token_seconds
        self._window = store.read_window
        self._page_bytes = settings.block_bytes("kv")
        self._anchor_bytes = settings.block_bytes(anchor_pool(settings.shapes))
        self._tickets = count()
        self._reads: dict[int, _Read] = {}  # by ticket, until the answer
        self._prefetches: dict[Request, Prefetch] = {}  # from the answer until the admission

    def extend(self, request: Request, hit: CacheHit, matched: int) -> CacheHit | None:
        if (prefetch := self._prefetches.get(request)) is not None:
            if prefetch.end > len(hit.pages) and min(prefetch.held, prefetch.end) <= matched:
                pages = self._cache.pages_along(request.chain, min(matched, prefetch.end))
                return CacheHit(pages, prefetch=replace(prefetch, hit=len(hit.pages)))
            self._discard(request)
        if not self._worth_reading(request, hit, matched):
            return hit
        while not self._read(request, hit, matched) and not (self._reads or self._loading()):
            last = max(self._prefetches, key=lambda each: each.precedence)
            self._discard(last)
            last.looked_up = None
        return None

    def read_ahead(self) -> None:
        for request in self._requests.waiting.first(_READ_AHEAD):
            most = resumable_pages(request, self._settings.page_size)
            if request.looked_up is None and request.may_resume and self._has_room(most):
                hit, matched = self._cache.match(request.chain, most)
                if self._worth_reading(request, hit, matched):
                    self._read(request, hit, matched)
                else:
                    request.looked_up = len(hit.pages), matched

    def answered(self, answer: FetchReply) -> None:
        read = self._reads.pop(answer.ticket)
        if answer.end and not read.cancelled:
            prefetch = Prefetch(answer.ticket, 0, read.held, answer.end, answer.from_storage)
            self._prefetches[read.requests[0]] = prefetch
        self._requests.changes += 1
        for request in read.requests:
            if request.finish is None:
                self._requests.waiting.add(request)

    def admitted(self, request: Request, hit: CacheHit) -> None:
        request.looked_up, request.reads = None, 0
        if hit.prefetch is not None:
            del self._prefetches[request]
        elif request in self._prefetches:
            self._discard(request)

    def discard_unwanted(self) -> None:
        for ticket, read in self._reads.items():
            if read.requests[0].finish is not None and not read.cancelled:
                read.cancelled = True
                self._to_store.append(DiscardPrefetch(ticket))
        for request in [each for each in self._prefetches if each.finish is not None]:
            self._discard(request)
            self._requests.changes += 1

    def observe(self, step: InFlightStep) -> None:
        if step.times_rows and (tokens := step.plan.tokens) >= self._settings.min_chunk:
            seconds = max(result.seconds for result in step.results) / tokens
            self._token_seconds += (seconds - self._token_seconds) / 4

    def _worth_reading(self, request: Request, hit: CacheHit, matched: int) -> bool:
        """After a refusal the store is left alone, in case the bytes came from there."""
        before = request.looked_up
        return (
            len(hit.pages) < resumable_pages(request, self._settings.page_size)
            and request.reads < _MAX_READS
            and not request.refusals
            and (before is None or len(hit.pages) < before[0] or matched < before[1])
        )

    def _read(self, request: Request, hit: CacheHit, matched: int) -> bool:
        """False if there is no room."""
        size = self._settings.page_size
        most = resumable_pages(request, size)
        digest = request.chain.digest(min(matched + 1, most) * size)
        twin = next((each for each in self._reads.values() if each.first_digest == digest), None)
        if twin is not None and not request.reads:
            twin.requests.append(request)
        elif self._has_room(most - matched):
            ticket, prefix = next(self._tickets), request.prefix(most * size)
            self._reads[ticket] = _Read(matched, most - matched, digest, [request])
            self._to_store.append(
                FetchRequest(ticket, prefix, len(hit.pages), matched, self._token_seconds)
            )
            request.looked_up = len(hit.pages), matched
        else:
            return False
        request.reads += 1
        self._requests.waiting.discard(request)
        return True

    def _has_room(self, pages: int) -> bool:
        waiting = [pages, *(read.max_pages for read in self._reads.values())]
        waiting += map(_pages, self._prefetches.values())
        if sum(waiting) > self._cache.pages.capacity or len(waiting) > self._settings.max_running:
            return False
        held = [*waiting, *map(_pages, self._loading())]
        size = sum(held) * self._page_bytes + len(held) * self._anchor_bytes
        return len(held) == 1 or size <= self._window

    def _loading(self) -> list[Prefetch]:
        """Of admitted requests. Each goes with its first chunk, whose commit wakes the queue."""
        hits = (attempt.hit for attempt in self._requests.prefilling if attempt.loading)
        return [hit.prefetch for hit in hits if hit.prefetch is not None]

    def _discard(self, request: Request) -> None:
        self._to_store.append(DiscardPrefetch(self._prefetches.pop(request).ticket))


def _pages(prefetch: Prefetch) -> int:
    return max(0, prefetch.end - prefetch.held)
