from dataclasses import dataclass

from runtime.protocol.masks import GrammarSpec, MaskRelease, MaskReply, MaskRequest, ToMaskServer
from runtime.scheduler.component import LeaderComponent
from runtime.scheduler.request import Request
from runtime.scheduler.speculative.speculator import NoSpeculation, Speculator
from runtime.scheduler.step import InFlightStep
from runtime.scheduler.waiting import MAX_OVERTAKES

_MAX_CPU_SECONDS = 2.0  # for compiling or one mask: twice what the front end's trial had
MAX_COMPILING_CALLS = 16


@dataclass(slots=True)
class _Constrained:
    """The leader's record of a request whose grammar the mask server is following."""

    request: Request
    sent_tokens: int  # of its tokens, the prompt's included
    parked: bool = False  # out of the waiting queue until its mask comes


@dataclass
class MaskTracker(LeaderComponent):
    """Gets each request with a grammar the mask for its next token, before its row is planned.

    The ranks only apply masks, so a costly grammar delays its own request and no step.
    """

    speculator: Speculator | NoSpeculation

    def __post_init__(self) -> None:
        self._unsent: list[ToMaskServer] = []
        self._open: dict[int, _Constrained] = {}  # by key
        self._compiling: dict[int, set[int]] = {}  # by call, the keys that await a first mask
        self._deferred: list[Request] = []  # out of the waiting queue while too many calls compile

    def is_ready(self, request: Request) -> bool:
        """Whether a waiting request has the mask it needs. If not, park it until the mask comes."""
        if not request.lacks_mask:
            return True
        self.requests.waiting.discard(request)
        submit = request.submit
        if submit.key not in self._open:
            call = submit.key if submit.call is None else submit.call
            if call not in self._compiling and len(self._compiling) >= MAX_COMPILING_CALLS:
                self._deferred.append(request)
                return False
            self._compiling.setdefault(call, set()).add(submit.key)
            self._compile(request, call)
        self._open[submit.key].parked = True
        return False

    def awaits_tokens(self) -> bool:
        """Whether the next decode rows should wait for the tokens in flight, as a mask needs them.
        All or none, or the batch would fall into two that each read the weights."""
        return any(
            each.request.masks and each.request.attempt is not None and each.request.has_output
            for each in self._open.values()
        )

    def commit(self, step: InFlightStep) -> None:
        """Ask for the masks that follow a step's tokens. Call it after they are committed."""
        for attempt in step.plan.attempts if self._open else ():
            request = attempt.request
            opened, tokens = self._open.get(request.submit.key), request.chain.tokens
            if opened is None or request.finish is not None or opened.sent_tokens == len(tokens):
                continue
            request.masks, request.drafts = [], self.speculator.likely_drafts(attempt)
            gained, opened.sent_tokens = tokens[opened.sent_tokens :].tolist(), len(tokens)
            self._unsent.append(MaskRequest(request.submit.key, None, gained, request.drafts))

    def receive(self, reply: MaskReply) -> None:
        opened = self._open.get(reply.key)
        if opened is None or (request := opened.request).finish is not None:
            return
        self._leave_compiling(reply.key, answered=True)
        if (failure := reply.failure) is not None:
            error = f"the grammar gave up ({failure.cause}); simplify the schema or pattern"
            error = failure.cause if failure.kind == "tokenizer" else error
            self.requests.finish(request, "error", error=error)
            return
        request.masks, request.drafts = reply.masks, request.drafts[: len(reply.masks) - 1]
        if opened.parked:
            opened.parked = False
            self.requests.waiting.add(request)

    def take_requests(self) -> list[ToMaskServer]:
        """Return the messages for the mask server. Call it before and after scheduling."""
        for key in [key for key, each in self._open.items() if each.request.finish is not None]:
            del self._open[key]
            self._leave_compiling(key, answered=False)
            self._unsent.append(MaskRelease(key))
        messages, self._unsent = self._unsent, []
        return messages

    def _compile(self, request: Request, call: int) -> None:
        submit, sampling = request.submit, request.submit.sampling
        assert sampling.grammar is not None
        grammar = GrammarSpec(
            sampling.grammar, call, _MAX_CPU_SECONDS, sampling.stop_tokens, sampling.min_tokens
        )
        self._open[submit.key] = _Constrained(request, len(request.chain.tokens))
        self._unsent.append(MaskRequest(submit.key, grammar, request.reply(), []))

    def _leave_compiling(self, key: int, answered: bool) -> None:
        """One answer frees a call's place, or a few calls of many grammars would keep them all."""
        for call, keys in list(self._compiling.items()):
            if key not in keys:
                continue
            keys.remove(key)
            if answered or not keys:
                del self._compiling[call]
                self._requeue_deferred()

    def _requeue_deferred(self) -> None:
        """The queue cannot count who passes them while they are out of it, so that is done here."""
        deferred, self._deferred = [each for each in self._deferred if each.finish is None], []
        if oldest := min(deferred, key=lambda each: each.arrival, default=None):
            oldest.protected |= oldest.compiles_missed >= MAX_OVERTAKES
            oldest.compiles_missed += 1
        for request in deferred:
            self.requests.waiting.add(request)
