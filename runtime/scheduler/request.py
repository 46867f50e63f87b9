"""A request, and an attempt at it."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from sys import maxsize
from typing import NamedTuple

from runtime.mem_cache.allocator import Block
from runtime.mem_cache.digest import TokenChain
from runtime.mem_cache.radix import CacheHit
from runtime.protocol.messages import FinishReason, RequestOutput, SubmitRequest
from runtime.protocol.plan import Phase, Sample
from runtime.protocol.token_table import TokenTable
from runtime.scheduler.speculative.drafters import Drafter

ALL_TOKENS = maxsize


@dataclass(slots=True, eq=False)
class Request:
    """The leader's state of one request, which outlives preemptions and retries."""

    submit: SubmitRequest
    arrival: int
    chain: TokenChain  # the prompt, then the reply; `submit.prompt` says where one ends
    attempt: "Attempt | None" = None
    finish: FinishReason | None = None
    was_admitted: bool = False
    cached_tokens: int = 0  # the shortest hit of its attempts, up to the first token
    skipped_tokens: int = 0  # by the attempt that gave the first token
    refusals: int = 0
    preemptions: int = 0
    deferrals: int = 0  # times it has waited for another request to compute a shared prefix
    compiles_missed: int = 0  # places to compile its grammar that went to later requests
    held_since: float | None = None  # when it first waited so that sessions keep their contexts
    protected: bool = False  # has given way to higher priorities for long enough
    prompt_logprobs: TokenTable | None = None  # so far; they go out with the first token
    # Since it was last admitted: reads from the store, and the device's hit and match at the last.
    reads: int = 0
    last_lookup: tuple[int, int] | None = None
    # Under a grammar, once they have come: the masks for its next token and after each draft.
    masks: list[bytes] = field(default_factory=list)
    drafts: list[int] = field(default_factory=list)

    @property
    def lacks_mask(self) -> bool:
        return self.submit.sampling.grammar is not None and not self.masks

    @property
    def has_output(self) -> bool:
        return len(self.chain.tokens) > len(self.submit.prompt)

    @property
    def needs_logprobs(self) -> bool:
        return self.submit.wants_prompt_logprobs and not self.has_output

    @property
    def may_cache(self) -> bool:
        return self.refusals < 2

    @property
    def may_resume(self) -> bool:
        """Whether it may take a cache hit. Prompt logprobs need every token to be run."""
        return self.may_cache and not self.needs_logprobs

    @property
    def sort_key(self) -> tuple[bool, int, int]:
        """Its place in the queues: lower is admitted first, and preempted last."""
        return not self.protected, -self.submit.priority, self.arrival

    def reply(self) -> list[int]:
        return self.chain.tokens[len(self.submit.prompt) :].tolist()

    def output(
        self, sample: Sample | None, error: str | None = None, retryable: bool = False
    ) -> RequestOutput:
        logprobs = None
        if self.prompt_logprobs is not None and sample is not None:
            logprobs, self.prompt_logprobs = self.prompt_logprobs, None
        key, cached, skipped = self.submit.key, self.cached_tokens, self.skipped_tokens
        return RequestOutput(key, sample, cached, self.finish, error, logprobs, skipped, retryable)


class FinishedTurn(NamedTuple):
    """What is remembered of a request that has ended, to move its bytes for a next turn."""

    chain: TokenChain
    prompt: int  # tokens
    prefilled: int  # of those, after its hit
    phase: Phase  # in which it ended

    def continues(self, earlier: "FinishedTurn") -> bool:
        """Whether it holds most of another's prompt: a template may rewrite the end of that."""
        edge = earlier.prompt - earlier.prefilled // 2
        return self.prompt >= edge and self.chain.digest(edge) == earlier.chain.digest(edge)


class CapturedState(NamedTuple):
    """A copy of the recurrent state, captured at a page edge."""

    position: int
    slot: Block


@dataclass(slots=True, eq=False)
class Attempt:
    """One try at a request, with its pages, slot and progress. A retry replaces it whole."""

    sequence: int
    request: Request
    chain: TokenChain  # what it runs: the request's own, unless it has gaps
    reply_start: int  # in that chain
    hit: CacheHit
    cacheable: int  # leading tokens whose bytes other requests may use
    pages: list[Block]  # the hit's first; the last ones may still be blank
    slot: Block | None
    start: int  # where the hit ends
    planned: int  # tokens in the cache once the steps in flight have run
    computed: int  # tokens committed
    wanted_anchors: list[int]  # ascending positions
    captured: list[CapturedState] = field(default_factory=list)  # wanted anchors, not yet committed
    # The states at its latest page edges, which become anchors when it ends.
    snapshots: list[CapturedState] = field(default_factory=list)
    to_score: range = range(0)  # prompt tokens that await the token scorer's pass
    scored: int = 0  # of those, in the steps planned so far
    gaps: list[tuple[int, int]] = field(default_factory=list)  # as in `SkipTokens`
    drafter: Drafter | None = None
    pending_captures: int = 0  # captures by an `AcceptDrafts` that is not committed yet
    overtakes: int = 0  # later attempts whose prefill was put before its own
    offered_pages: int = 0  # to the page store
    pages_ahead: int = 0  # that have been considered for a move behind the prefill
    last_step: int = -1
    last_token_at: float = 0.0  # when its latest row was committed
    epoch: int = -1  # the last in which all its bytes were known to lie in the running layout
    released: bool = False  # its memory is freed, and its results in flight mean nothing
    waiters: list[tuple[int, Request]] = field(default_factory=list)  # (position awaited, who)

    @property
    def opened(self) -> bool:
        """Whether the ranks know of it."""
        return self.planned > self.start

    @property
    def loading(self) -> bool:
        """Whether its hit has bytes from the page store that are not in the cache yet."""
        return self.hit.prefetch is not None and self.computed == self.start

    @property
    def unplanned(self) -> int:
        """The tokens of its prefill that are in no plan yet."""
        return len(self.chain.tokens) - self.planned

    @property
    def in_flight(self) -> bool:
        return self.planned > self.computed or self.pending_captures > 0

    def extend(self, sampled: list[int]) -> None:
        """Append sampled tokens, even after the finish: a step in flight may read the last one."""
        self.chain.tokens.fromlist(sampled)
        if self.gaps:
            self.request.chain.tokens.fromlist(sampled)

    def blocks(self) -> Iterator[Block]:
        """Yield all its blocks, the last page first, as that is the order of their eviction. It
        holds the hit's anchor until the copy from it is committed."""
        yield from reversed(self.pages)
        anchor = self.hit.anchor if self.computed == self.start else None
        states = *self.captured, *self.snapshots
        yield from filter(None, (self.slot, anchor, *(state.slot for state in states)))
