"""Where an attempt should leave anchors, and when a request should wait for another's."""

from bisect import bisect_right, insort
from collections.abc import Iterable

from runtime.scheduler.request import Attempt, Request

# Per attempt, besides its snapshots. Those of `wanted_anchors` leave room for waiters' forks.
MAX_ANCHORS = 8
_RECENT_BOUNDARIES = 2


def wanted_anchors(request: Request, start: int, fork: int, page_size: int) -> list[int]:
    """Return the page edges after `start` from which later requests are likely to resume."""
    submit = request.submit
    last = len(submit.prompt) - 1  # a resend needs a token to run
    boundaries = (*submit.boundaries[:1], *submit.boundaries[-_RECENT_BOUNDARIES:])
    positions = {fork, last, *(min(boundary, last) for boundary in boundaries)}
    edges = {position - position % page_size for position in positions}
    return sorted(edge for edge in edges if edge > start)


class PrefillIndex:
    """Indexes running prefills by their next page, to find shared prefixes in a burst quickly."""

    def __init__(self, attempts: Iterable[Attempt], page_size: int) -> None:
        self._page_size = page_size
        self._by_digest: dict[int, list[Attempt]] = {}
        for attempt in attempts:
            self.add(attempt)

    def add(self, attempt: Attempt) -> None:
        chain, size = attempt.request.chain, self._page_size
        cached = len(attempt.hit.pages) if attempt.loading else attempt.computed // size
        if (edge := (cached + 1) * size) <= len(chain.tokens):
            self._by_digest.setdefault(chain.digest(edge), []).append(attempt)

    def overlapping(self, request: Request, hit_pages: int, matched_pages: int) -> list[Attempt]:
        """Return the prefills whose next page is one of the request's. What they have committed is
        cached, so that page cannot lie beyond the first one that did not match."""
        last = min(matched_pages + 1, request.chain.resumable_pages)
        digests = (
            request.chain.digest(n * self._page_size) for n in range(hit_pages + 1, last + 1)
        )
        return [attempt for digest in digests for attempt in self._by_digest.get(digest, ())]


def shared_prefix(request: Request, other: Request, beyond: int, page_size: int) -> int:
    """Return the last page edge up to which two requests agree, or 0 if it is not past `beyond`."""
    pages = min(request.chain.resumable_pages, len(other.chain.tokens) // page_size)
    edges = range(beyond + page_size, pages * page_size + 1, page_size)

    def differs(edge: int) -> bool:
        return request.chain.digest(edge) != other.chain.digest(edge)

    if not edges or differs(edges[0]):
        return 0
    return edges[bisect_right(edges, False, key=differs) - 1]


def resume_point(attempt: Attempt, edge: int) -> int:
    """Return the furthest position up to `edge` that an attempt will make resumable, or 0. A hybrid
    is asked to leave an anchor at the edge, if it is not too late."""
    finishing = attempt.request.finish is not None
    if attempt.slot is None:
        reach = min(edge, attempt.planned) if finishing else edge
        return reach if reach > attempt.computed or attempt.loading else 0
    positions = [state.position for state in attempt.captured]
    if attempt.loading:
        positions.append(attempt.start)
    if not finishing:
        wanted = attempt.wanted_anchors
        if edge > attempt.planned and edge not in wanted and len(wanted) < MAX_ANCHORS:
            insort(wanted, edge)
        positions += [position for position in wanted if position > attempt.planned]
    else:
        positions += [state.position for state in attempt.snapshots]
    return max((position for position in positions if position <= edge), default=0)
