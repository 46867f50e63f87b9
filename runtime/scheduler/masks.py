"""Gets each constrained request the mask for its next token, before a row is planned for it.

The ranks only apply masks, so a costly grammar delays its own request and no step.
"""

from dataclasses import dataclass

from runtime.protocol.masks import GrammarSpec, MaskRelease, MaskReply, MaskRequest, ToMaskServer
from runtime.scheduler.request import Request
from runtime.scheduler.request_table import RequestTable
from runtime.scheduler.speculative.speculator import NoSpeculation
from runtime.scheduler.step import InFlightStep

_SECONDS = 2.0  # of processor time for compiling or one mask: twice what the front end's trial had
MAX_COMPILING_CALLS = 16


@dataclass(slots=True)
class _Open:
    """A request that the mask server knows."""

    request: Request
    told: int  # of its tokens, the prompt's included
    parked: bool = False  # out of the waiting queue until its mask comes


class MaskTracker:
    def __init__(self, requests: RequestTable, speculator: NoSpeculation) -> None:
        self._requests = requests
        self._speculator = speculator
        self._outbox: list[ToMaskServer] = []
        self._open: dict[int, _Open] = {}  # by key
        self._compiling: dict[int, set[int]] = {}  # by call, the keys that await a first mask
        self._deferred: list[Request] = []  # out of the waiting queue while too many calls compile

    def admits(self, request: Request) -> bool:
        """Whether the head of the waiting queue has any mask that it needs. If not, it leaves
        the queue until it has, and then gets its place back."""
        if not request.lacks_mask:
            return True
        self._requests.waiting.discard(request)
        submit = request.submit
        if submit.key not in self._open:
            call = submit.key if submit.call is None else submit.call
            if call not in self._compiling and len(self._compiling) >= MAX_COMPILING_CALLS:
                self._deferred.append(request)
                return False
            self._compiling.setdefault(call, set()).add(submit.key)
            self._begin(request, call)
        self._open[submit.key].parked = True
        return False

    def waits(self) -> bool:
        """Whether the next decode rows should wait for the tokens in flight, as a mask needs them.
        All or none, or the batch would fall into two that each read the weights."""
        return any(
            each.request.masks and each.request.attempt is not None and each.request.answering
            for each in self._open.values()
        )

    def commit(self, step: InFlightStep) -> None:
        """Ask for the masks that follow a step's tokens. Call it after they are committed."""
        for attempt in step.plan.attempts if self._open else ():
            request = attempt.request
            opened, tokens = self._open.get(request.submit.key), request.chain.tokens
            if opened is None or request.finish is not None or opened.told == len(tokens):
                continue
            request.masks, request.drafts = [], self._speculator.foresee(attempt)
            gained, opened.told = tokens[opened.told :].tolist(), len(tokens)
            self._outbox.append(MaskRequest(request.submit.key, None, gained, request.drafts))

    def receive(self, reply: MaskReply) -> None:
        opened = self._open.get(reply.key)
        if opened is None or (request := opened.request).finish is not None:
            return
        self._leave_compiling(reply.key, answered=True)
        if (failure := reply.failure) is not None:
            error = f"the grammar gave up ({failure.cause}); simplify the schema or pattern"
            error = failure.cause if failure.kind == "tokenizer" else error
            self._requests.finish(request, "error", error=error)
            return
        request.masks, request.drafts = reply.masks, request.drafts[: len(reply.masks) - 1]
        if opened.parked:
            opened.parked = False
            self._requests.waiting.add(request)

    def take_requests(self) -> list[ToMaskServer]:
        """What the mask server has not been told yet. Call it before and after planning."""
        for key in [key for key, each in self._open.items() if each.request.finish is not None]:
            del self._open[key]
            self._leave_compiling(key, answered=False)
            self._outbox.append(MaskRelease(key))
        messages, self._outbox = self._outbox, []
        return messages

    def _begin(self, request: Request, call: int) -> None:
        submit, tokens = request.submit, request.chain.tokens
        sampling, reply = submit.sampling, tokens[len(submit.prompt) :].tolist()
        assert sampling.grammar is not None
        grammar = GrammarSpec(
            sampling.grammar, call, _SECONDS, sampling.stop_tokens, sampling.min_tokens
        )
        self._open[submit.key] = _Open(request, len(tokens))
        self._outbox.append(MaskRequest(submit.key, grammar, reply, []))

    def _leave_compiling(self, key: int, answered: bool) -> None:
        """One answer frees a call's place, or a few calls of many grammars would keep them all."""
        for call, keys in list(self._compiling.items()):
            if key not in keys:
                continue
            keys.remove(key)
            if answered or not keys:
                del self._compiling[call]
                deferred, self._deferred = self._deferred, []
                for request in deferred:
                    if request.finish is None:
                        self._requests.waiting.add(request)
