"""Sparse prefill: the draft model skims a prompt, and the attempt then runs only the best of it.

Such an attempt is admitted like a dense one, with all its pages, so it can always go on densely.
Only a request's first attempt is ever sparse.
"""

from itertools import pairwise
from math import isfinite

from runtime.mem_cache.digest import TokenChain
from runtime.protocol.plan import ScoreTokens
from runtime.scheduler.cache_manager import CacheManager
from runtime.scheduler.plan_builder import PlanBuilder
from runtime.scheduler.request import ALL_TOKENS, Attempt
from runtime.scheduler.request_table import RequestTable
from runtime.scheduler.settings import SchedulerSettings, SparseSettings
from runtime.scheduler.step import InFlightStep


class DensePrefill:
    """This base leaves every prompt dense."""

    def consider(self, attempt: Attempt) -> None:
        """Before it starts, say which of its tokens are to be skimmed."""

    def add(self, attempt: Attempt, plan: PlanBuilder, budget: int) -> int:
        """Skim the next piece of those, if it is its turn. Returns the tokens taken."""
        return 0

    def commit(self, step: InFlightStep) -> None:
        """After a prompt's last piece, choose what the attempt runs."""


def make_skims(
    settings: SchedulerSettings, requests: RequestTable, cache_manager: CacheManager
) -> DensePrefill:
    sparse = settings.sparse
    return (
        SparsePrefill(sparse, settings.page_size, requests, cache_manager)
        if sparse
        else DensePrefill()
    )


class SparsePrefill(DensePrefill):
    def __init__(
        self,
        settings: SparseSettings,
        page_size: int,
        requests: RequestTable,
        cache_manager: CacheManager,
    ) -> None:
        self._settings = settings
        self._page_size = page_size
        self._requests = requests
        self._cache_manager = cache_manager
        self._reading: Attempt | None = None  # the draft model holds one prompt at a time

    def consider(self, attempt: Attempt) -> None:
        """Of more than the draft model can take, the beginning stays dense."""
        request, settings = attempt.request, self._settings
        head, length = request.submit.sparse_after, len(request.submit.prompt)
        if head is None or request.tried or request.answering or request.scoring:
            return
        if length - max(attempt.start, head) >= settings.threshold:
            attempt.unskimmed = range(max(attempt.start, length - settings.max_tokens), length)
            attempt.cacheable = min(attempt.cacheable, max(attempt.unskimmed.start, head))

    def add(self, attempt: Attempt, plan: PlanBuilder, budget: int) -> int:
        if self._reading is None or self._reading.over or not self._reading.unskimmed:
            self._reading = attempt
        piece = attempt.unskimmed[attempt.skimmed : attempt.skimmed + budget]
        if self._reading is not attempt or not piece:
            return 0
        tokens = attempt.chain.tokens[piece.start : piece.stop].tolist()
        plan.skim = attempt, ScoreTokens(attempt.skimmed, tokens, len(attempt.unskimmed))
        attempt.skimmed += len(tokens)
        return len(tokens)

    def commit(self, step: InFlightStep) -> None:
        if step.plan.skim is None:
            return
        attempt, skim = step.plan.skim
        if attempt.over or skim.start + len(skim.tokens) < skim.length:
            return
        span, submit = attempt.unskimmed, attempt.request.submit
        assert submit.sparse_after is not None
        attempt.unskimmed = range(0)
        runs, relevance = [range(len(span))], step.results[0].relevance
        if len(relevance) == len(span) and all(map(isfinite, relevance)):
            head = max(0, submit.sparse_after - span.start)
            runs = self._settings.choose(relevance, self._settings.keep, head)
        shifted = (range(span.start + run.start, span.start + run.stop) for run in runs)
        self._keep(attempt, [range(span.start), *shifted])

    def _keep(self, attempt: Attempt, runs: list[range]) -> None:
        submit, gaps = attempt.request.submit, []
        tokens = submit.prompt[: runs[0].stop]
        for before, run in pairwise(runs):
            if run.start > before.stop:
                gaps.append((len(tokens), run.start - before.stop))
            tokens += submit.prompt[run.start : run.stop]
        # With gaps it caches only what it was sure to keep, or each resend would choose anew.
        if gaps:
            attempt.gaps, attempt.reply_start = gaps, len(tokens)
            attempt.chain = TokenChain(tokens, submit.cache_salt, self._page_size)
            self._cache_manager.shrink(attempt)
        elif self._cache_manager.caches(attempt.request):
            attempt.cacheable = ALL_TOKENS
        self._requests.changes += 1
