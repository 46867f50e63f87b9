"""Running requests, as streams of text and tokens."""

import asyncio
from array import array
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import nullcontext, suppress
from copy import copy
from typing import NamedTuple

from msgspec import Struct

from runtime.api.budget import Claim
from runtime.api.chat.events import Event
from runtime.api.chat.tokenizer import Tokenizer
from runtime.api.client.inbox import Inbox
from runtime.api.client.scheduler_client import SchedulerClient
from runtime.api.errors import ApiError
from runtime.api.reply.detokenizer import ReplyDecoder
from runtime.api.reply.stops import SearchTurns, StopPatterns
from runtime.api.reply.text import ReplyText
from runtime.api.request import ChatPrompt, GenerationRequest
from runtime.protocol.messages import FinishReason
from runtime.protocol.token_table import TokenTable

_TOKENS_PER_TURN = 2048  # that one reply decodes before the loop serves the others
_SEARCHED_PER_TURN = 256  # likewise, if it has patterns to search for
_HOLD_SECONDS = 0.25  # between two looks at tokens that are held back
_PARSED_BYTES = 64  # that a parser keeps for each token, beside its text


class ChoiceDelta(Struct, frozen=True, gc=False):
    """The text and tokens that one choice has gained. The text may lag until the finish."""

    index: int  # into `CallReply.choices`
    text: str  # empty in a chat, which has `events` instead
    offsets: Sequence[int]  # for each new token, the characters of the reply before it
    finish: FinishReason | None
    start: int = 0  # the choice's tokens before these
    events: Sequence[Event] = ()

    @property
    def rows(self) -> range:
        """The new tokens' rows in the choice's table."""
        return range(self.start, self.start + len(self.offsets))


class TokenUsage(NamedTuple):
    """The token counts of one API call, for the `usage` of its response."""

    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    skipped_tokens: int


class Generation:
    """One choice of a running request: detokenizes its tokens and applies the stop conditions."""

    def __init__(
        self,
        scheduler: SchedulerClient,
        tokenizer: Tokenizer,
        request: GenerationRequest,
        inbox: Inbox,
        first: Inbox,
        patterns: StopPatterns,
    ) -> None:
        """`first` is the inbox of the first choice, which alone gets the prompt's logprobs."""
        options = request.options
        self.request = request
        self.inbox = inbox
        self.table = inbox.table
        self.rid = inbox.submit.rid
        self.prompt = inbox.submit.prompt
        self.is_first = inbox is first
        self.completion_tokens = 0
        self.finish: FinishReason | None = None  # like `failure`, set with the last token's text
        self.failure: ApiError | None = None
        self.matched: str | int | None = None  # the stop string, pattern or token that ended it
        self._scheduler = scheduler
        self._tokenizer = tokenizer
        self._first = first
        self._reply = ReplyText(request, patterns)
        skipped = tokenizer.special_ids if options.skip_special_tokens else frozenset()
        self._hidden = skipped - request.visible_tokens if request.visible_tokens else skipped
        trimmed = () if options.no_stop_trim else inbox.submit.stop_tokens
        if not self._hidden.issuperset(trimmed):
            self._hidden = self._hidden.union(trimmed)
        before = () if _is_own_text(request) else self.prompt
        self._text = ReplyDecoder(tokenizer, before, self._hidden, options.stops)
        self._cut: FinishReason | None = None  # set once later tokens no longer count
        self._new_offsets = array("i")

    @property
    def prompt_logprobs(self) -> TokenTable:
        """The logprobs of the prompt from its second token on. Empty after an early abort."""
        return self._first.prompt_logprobs

    @property
    def new_tokens(self) -> int:
        """How many tokens the next delta would have."""
        return len(self._new_offsets)

    @property
    def reasoning_length(self) -> int:
        """The characters of a chat's reasoning, tags included, once that has ended."""
        return self._reply.reasoning_length

    def abort(self) -> None:
        """Abort the request, unless it has ended."""
        self._scheduler.abort(self.inbox.submit.key)

    def text_bytes(self, token: int) -> bytes:
        """Return what a token adds to this reply's text: nothing if it is skipped or trimmed."""
        return b"" if token in self._hidden else self._tokenizer.token_bytes(token)

    def decode(self, limit: int) -> int:
        """Turn up to `limit` of the tokens that have arrived into text, and return how many."""
        inbox, start = self.inbox, self.completion_tokens
        if self.request.wants_prompt_logprobs and not (self.is_first or self._first.begun):
            return 0
        if self.request.max_tokens == 0 and inbox.reply:
            self._cut = "length"
        for token in inbox.reply[start : start + limit]:
            if self._cut is not None:
                break
            self._add(token)
        if self._cut is None and self.completion_tokens == len(inbox.reply):
            self.finish, self.failure = inbox.finish, inbox.failure
        # After a stop string this still waits for the leader's last word, so that the request is
        # counted, and its place is free, by the time that the client has the reply.
        elif self._cut is not None and (inbox.finish or inbox.failure):
            self.finish = self._cut
        return self.completion_tokens - start

    def take(self, index: int) -> ChoiceDelta:
        """Return what was decoded since the last call. Only the last delta has a finish."""
        if self.finish:
            self._reply.finish(self._text.flush(), cut=self.finish != "stop")
            if self._reply.matched is not None:  # maybe in text that was held back until now
                self.finish, self.matched = "stop", self._reply.matched
        text, events = self._reply.take()
        offsets, self._new_offsets = self._new_offsets, array("i")
        start = self.completion_tokens - len(offsets)
        return ChoiceDelta(index, text, offsets, self.finish, start, events)

    def _add(self, token: int) -> None:
        text = self._text.push(token)
        self._new_offsets.append(self._text.offset)
        self._reply.push(text, armed=self.completion_tokens >= self.request.options.min_tokens)
        self.inbox.claim.grow(len(text.encode()) + _PARSED_BYTES * self._reply.parses_each_token)
        self.completion_tokens += 1
        if token in self.inbox.submit.stop_tokens:
            tag = self._tokenizer.token_name(token) if token in self.request.visible_tokens else ""
            self.matched = tag if tag in self.request.options.stops else token
        if self.matched is not None or self._reply.ended:
            self._cut, self.inbox.stopped = "stop", True
            self.abort()


def _is_own_text(request: GenerationRequest) -> bool:
    """Whether a reply is decoded alone, as a chat's new message is. Any other goes on from its
    prompt, so it keeps a first space; so does one that a grammar has seen with that space."""
    prompt = request.prompt
    is_new = isinstance(prompt, ChatPrompt) and not prompt.variables.get("continue_final_message")
    return is_new and request.grammar is None


class CallReply:
    """Streams all choices of one API call. Read it once, and `abort` it when you leave."""

    def __init__(
        self, choices: list[Generation], claim: Claim, searches: SearchTurns | None
    ) -> None:
        """`searches` is for a call that has a `stop_regex`."""
        self.choices = choices
        self._turn = searches.turn if searches else nullcontext
        self._tokens_per_turn = _SEARCHED_PER_TURN if searches else _TOKENS_PER_TURN
        self.rid = choices[0].rid
        self._updated = asyncio.Event()
        self._updated.set()
        for choice in choices:
            choice.inbox.updated, choice.inbox.claim = self._updated, claim

    @property
    def usage(self) -> TokenUsage:
        """The token counts so far. A prompt counts once, however many choices it has."""
        firsts = [choice for choice in self.choices if choice.is_first]
        return TokenUsage(
            sum(len(choice.prompt) for choice in firsts),
            sum(choice.completion_tokens for choice in self.choices),
            sum(choice.inbox.cached_tokens for choice in firsts),
            sum(choice.inbox.skipped_tokens for choice in firsts),
        )

    def abort(self) -> None:
        for choice in self.choices:
            choice.abort()

    async def deltas(
        self, is_due: Callable[[Generation], bool], max_wait: float | None = None
    ) -> AsyncIterator[list[ChoiceDelta]]:
        """Yield at most one delta per choice at a time, or none after `max_wait` seconds.

        An unfinished choice's new tokens are held back until `is_due`. A slow reader gets fewer
        and larger deltas. A failure is raised after the tokens that came before it.
        """
        unfinished, wait = dict(enumerate(self.choices)), max_wait
        while unfinished:
            with suppress(TimeoutError):
                async with asyncio.timeout(wait):
                    await self._updated.wait()
            self._updated.clear()
            deltas, room, wait = [], self._tokens_per_turn, max_wait
            async with self._turn():
                for at, choice in list(unfinished.items()):
                    room -= choice.decode(room)
                    if choice.finish or (choice.new_tokens and (choice.failure or is_due(choice))):
                        deltas.append(choice.take(at))
                    elif choice.new_tokens and max_wait is not None:
                        wait = min(max_wait, _HOLD_SECONDS)
                    if choice.finish:
                        del unfinished[at]
            failure = next((each.failure for each in unfinished.values() if each.failure), None)
            if failure:
                self.abort()  # the other choices need not wait for a slow reader
            yield deltas
            if failure:
                raise copy(failure)  # the inbox must not keep a traceback alive
            if not room:
                self._updated.set()
                await asyncio.sleep(0)

    async def whole(self) -> list[ChoiceDelta]:
        """Wait for the end, and return one delta for each choice."""
        deltas = [delta async for batch in self.deltas(lambda _: False) for delta in batch]
        return sorted(deltas, key=lambda delta: delta.index)
