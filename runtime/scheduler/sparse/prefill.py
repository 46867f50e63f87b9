from dataclasses import dataclass
from itertools import pairwise
from math import isfinite

from runtime.mem_cache.digest import TokenChain
from runtime.protocol.plan import ScoreTokens
from runtime.scheduler.component import LeaderComponent
from runtime.scheduler.plan_builder import PlanBuilder
from runtime.scheduler.request import ALL_TOKENS, Attempt
from runtime.scheduler.step import InFlightStep


@dataclass
class SparsePrefill(LeaderComponent):
    """Has the token scorer rate a long prompt, and cuts the attempt down to the best blocks.

    Such an attempt is admitted like a dense one, with all its pages, so it can always go on
    densely. Only a request's first attempt is ever sparse.
    """

    _current: Attempt | None = None  # the token scorer holds one prompt at a time

    def mark_for_scoring(self, attempt: Attempt) -> None:
        """Choose a new attempt's tokens to score: at most the last `max_tokens` of its prompt."""
        request, settings = attempt.request, self.settings.sparse
        head, length = request.submit.sparse_after, len(request.submit.prompt)
        dense = request.was_admitted or request.has_output or request.needs_logprobs
        if settings is None or head is None or dense:
            return
        if length - max(attempt.start, head) >= settings.threshold:
            attempt.to_score = range(max(attempt.start, length - settings.max_tokens), length)
            attempt.cacheable = min(attempt.cacheable, max(attempt.to_score.start, head))

    def add_scoring(self, attempt: Attempt, plan: PlanBuilder, budget: int) -> int:
        """Add its next piece to the plan, if the token scorer is free. Returns the tokens used."""
        if self._current is None or self._current.released or not self._current.to_score:
            self._current = attempt
        piece = attempt.to_score[attempt.scored : attempt.scored + budget]
        if self._current is not attempt or not piece:
            return 0
        tokens = attempt.chain.tokens[piece.start : piece.stop].tolist()
        plan.scoring = attempt, ScoreTokens(attempt.scored, tokens, len(attempt.to_score))
        attempt.scored += len(tokens)
        return len(tokens)

    def commit(self, step: InFlightStep) -> None:
        """Choose the tokens that an attempt runs, once its last piece has been scored."""
        if step.plan.scoring is None:
            return
        attempt, scoring = step.plan.scoring
        if attempt.released or scoring.start + len(scoring.tokens) < scoring.length:
            return
        span, submit, settings = attempt.to_score, attempt.request.submit, self.settings.sparse
        assert settings is not None and submit.sparse_after is not None
        attempt.to_score = range(0)
        runs, relevance = [range(len(span))], step.results[0].relevance
        if len(relevance) == len(span) and all(map(isfinite, relevance)):
            head = max(0, submit.sparse_after - span.start)
            runs = settings.choose(relevance, settings.keep, head)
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
            attempt.chain = TokenChain(tokens, submit.cache_salt, self.settings.page_size)
            self.cache_manager.trim_pages(attempt)
        elif self.cache_manager.is_cacheable(attempt.request):
            attempt.cacheable = ALL_TOKENS
        self.requests.version += 1
