"""A request, and an attempt at it."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from sys import maxsize
from typing import NamedTuple

from runtime.mem_cache.allocator import Block
from runtime.mem_cache.digest import TokenChain
from runtime.mem_cache.radix import CacheHit
from runtime.protocol.messages import FinishReason, RequestOutput, SubmitRequest
from runtime.protocol.plan import Pool, Sample
from runtime.protocol.store import TokenPrefix
from runtime.protocol.token_table import TokenTable
from runtime.scheduler.speculative.drafters import Drafter

ALL_TOKENS = maxsize  # tokens


@dataclass(slots=True, eq=False)
class Request:
    """What outlives a preemption or a refusal."""

    submit: SubmitRequest
    arrival: int
    chain: TokenChain  # the prompt, then the reply; `submit.prompt` says where one ends
    attempt: "Attempt | None" = None
    finish: FinishReason | None = None
    tried: bool = False  # has had an attempt
    cached_tokens: int = 0  # the shortest hit of its attempts, up to the first token
    skipped_tokens: int = 0  # by the attempt that gave the first token
    refusals: int = 0
    preemptions: int = 0
    deferrals: int = 0  # times it has waited for another request to compute a shared prefix
    protected: bool = False  # has given way to higher priorities for long enough
    prompt_logprobs: TokenTable | None = (
        None  # of the prompt so far; they go out with the first token
    )
    # Since it was last admitted: reads from the store, and the device's hit and match at the last.
    reads: int = 0
    looked_up: tuple[int, int] | None = None
    # Under a grammar, once they have come: the masks for its next token and after each draft.
    masks: list[bytes] = field(default_factory=list)
    drafts: list[int] = field(default_factory=list)

    @property
    def lacks_mask(self) -> bool:
        return self.submit.sampling.grammar is not None and not self.masks

    @property
    def answering(self) -> bool:
        return len(self.chain.tokens) > len(self.submit.prompt)

    @property
    def scoring(self) -> bool:
        return self.submit.wants_prompt_logprobs and not self.answering

    @property
    def may_cache(self) -> bool:
        return self.refusals < 2

    @property
    def may_resume(self) -> bool:
        """A token that is not run cannot be scored."""
        return self.may_cache and not self.scoring

    @property
    def precedence(self) -> tuple[bool, int, int]:
        """Lower goes first, and is preempted last."""
        return not self.protected, -self.submit.priority, self.arrival

    def prefix(self, tokens: int) -> TokenPrefix:
        return TokenPrefix(self.submit.cache_salt, self.chain.tokens[:tokens].tobytes())

    def output(
        self, sample: Sample | None, error: str | None = None, retryable: bool = False
    ) -> RequestOutput:
        prompt_logprobs = None
        if self.prompt_logprobs is not None and sample is not None:
            prompt_logprobs, self.prompt_logprobs = self.prompt_logprobs, None
        key, cached = self.submit.key, self.cached_tokens
        return RequestOutput(
            key, sample, cached, self.finish, error, prompt_logprobs, self.skipped_tokens, retryable
        )


class CapturedState(NamedTuple):
    """A copy of the recurrent state, captured at a page edge."""

    position: int
    slot: Block


@dataclass(slots=True, eq=False)
class Attempt:
    """Everything that belongs to one try at a request. A retry replaces it whole."""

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
    snapshots: list[CapturedState] = field(
        default_factory=list
    )  # the latest edges; published at its end
    unskimmed: range = range(0)  # of the prompt, until the draft model has judged it
    skimmed: int = 0  # of those, in the steps planned so far
    gaps: list[tuple[int, int]] = field(default_factory=list)  # as in `SkipTokens`
    drafter: Drafter | None = None
    settling: int = 0  # captures by an `AcceptDrafts` that has no verdict yet
    overtakes: int = 0  # later attempts whose prefill was put before its own
    offered: int = 0  # pages that the page store has been offered
    last_step: int = -1
    heard: float = 0.0  # when its latest row was committed
    epoch: int = -1  # of the phase in which all its bytes were last seen to be
    over: bool = False  # its memory is released, and its results in flight mean nothing
    followers: list[tuple[int, Request]] = field(default_factory=list)  # (position awaited, who)

    @property
    def opened(self) -> bool:
        """Whether the ranks know of it."""
        return self.planned > self.start

    @property
    def loading(self) -> bool:
        """Its hit has bytes from the store that are not in the cache yet."""
        return self.hit.prefetch is not None and self.computed == self.start

    @property
    def in_flight(self) -> bool:
        return self.planned > self.computed or self.settling > 0

    def extend(self, sampled: list[int]) -> None:
        """Also after the finish: a step in flight may have taken the last token as its input."""
        self.chain.tokens.fromlist(sampled)
        if self.gaps:
            self.request.chain.tokens.fromlist(sampled)

    def blocks(self) -> Iterator[tuple[Pool, Block]]:
        """All that it holds. The hit's anchor is held until the copy from it is committed."""
        for page in self.pages:
            yield "kv", page
        anchor = self.hit.anchor if self.computed == self.start else None
        states = *self.captured, *self.snapshots
        for slot in (self.slot, anchor, *(state.slot for state in states)):
            if slot is not None:
                yield slot.pool, slot
