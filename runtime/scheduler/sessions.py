"""Which requests are turns of one session, and how long its context is kept between them."""

from collections import Counter, OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from runtime.mem_cache.allocator import Block
from runtime.mem_cache.budget import slabs_for
from runtime.mem_cache.lease import Favour, Lease
from runtime.mem_cache.radix import PrefixCache
from runtime.scheduler.request import Attempt, Request

_MAX_ENDINGS = 4096
_MAX_SESSIONS = 256  # between turns; one more ends the oldest
_MAX_PAUSE = 900.0  # a longer one counts as this
_PAUSE_DECAY = 0.75  # with each turn, of the longest pause
_SLACK_SECONDS = 5.0  # a turn is overdue so long after twice that pause
_SESSION_SECONDS = 300.0  # for which even an overdue session stays live
# A prefix of no session is dead after the first if there is a session whose twins could use its
# place, and otherwise after the second. It may be a first turn, so never within sessions' pauses.
_SHORT_LIFETIME, _LONG_LIFETIME = 60.0, 300.0
_OVERDUE_SHARE = 0.5  # overdue sessions are favoured only while all favoured blocks fit in this
_REVIEW_SECONDS = 1.0


@dataclass(slots=True, eq=False)
class Session:
    """A run of requests of which each extends the prompt of the one before."""

    lease: Lease
    priority: int = 0  # of its latest turn
    pause: float = 0.0  # the longest recent one, in seconds
    turn: Request | None = None  # that waits or runs
    ended_at: float = 0.0  # its last turn

    @property
    def overdue_at(self) -> float:
        return self.ended_at + 2 * self.pause + _SLACK_SECONDS


class _Key(NamedTuple):
    """The length and digest of the part of a prompt that its next turn repeats."""

    end: int
    digest: int


class _Ending(NamedTuple):
    """What is remembered of a finished request, to know its next turn by."""

    prompt: int  # tokens
    page: tuple[int, int]  # the last page edge of its key, and the digest there
    at: float
    session: Session | None


class SessionTracker:
    """Recognises sessions by their prompts, from the second turn, and leases their contexts.

    It goes by digests, so a session is known even if its context was evicted.
    """

    def __init__(self, cache: PrefixCache, page_size: int) -> None:
        self.turns: dict[Request, Session] = {}  # from their arrival until their memory is released
        self._cache = cache
        self._page_size = page_size
        self._arrivals: dict[Request, None] = {}  # that have yet to be given a time
        self._between: dict[Session, None] = {}  # turns, the longest so first
        self._endings: OrderedDict[_Key, _Ending] = OrderedDict()
        self._ends_by_page: dict[tuple[int, int], Counter[int]] = {}
        self._now = self._reviewed_at = 0.0

    def tick(self, now: float) -> None:
        """Set the time: sessions and idle blocks age, and new requests join their sessions."""
        self._now = now
        if self._arrivals:
            for request in self._arrivals:
                self._join(request)
            self._arrivals.clear()
            self._review()
        elif now - self._reviewed_at >= _REVIEW_SECONDS:
            self._review()

    def on_arrival(self, request: Request) -> None:
        self._arrivals[request] = None

    def on_admitted(self, request: Request) -> None:
        if session := self.turns.get(request):
            session.lease.set_favour(Favour.NONE)  # the attempt holds what it needs

    def on_finished(self, request: Request) -> None:
        self._arrivals.pop(request, None)
        if session := self.turns.get(request):
            session.turn, session.ended_at = None, self._now
            self._between[session] = None
            if request.attempt is None:
                self.turns.pop(request).lease.set_favour(Favour.EXPECTED)
        if session or request.was_admitted:
            self._remember(request, session)

    def on_released(self, attempt: Attempt) -> None:
        """Lease what a turn has cached. Call it once the attempt's anchors are published."""
        request = attempt.request
        if (session := self.turns.get(request)) is None:
            return
        if request.finish is not None:
            del self.turns[request]
        if session.turn is not None or session in self._between:
            favour = Favour.EXPECTED if session.turn is None else Favour.AWAITED
            self._lease(session, request, attempt.pages, favour)

    def expected(self, within: float, priority: int) -> Iterator[Session]:
        """Yield the sessions of at least this priority that have a turn, or soon should."""
        for session in (*self.turns.values(), *self._between):
            soon = session.pause <= within and self._now < session.overdue_at
            if session.priority >= priority and (session.turn is not None or soon):
                yield session

    def resting(self) -> Iterator[Session]:
        """Yield the sessions that are between turns, and not overdue."""
        return (session for session in self._between if self._now < session.overdue_at)

    def _join(self, request: Request) -> None:
        if (key := self._find(request)) is None:
            return
        ending = self._forget(key)
        session = ending.session
        if session is None or session.turn is not None:
            session = Session(Lease(self._cache))
        self._between.pop(session, None)
        session.pause = max(_PAUSE_DECAY * session.pause, min(self._now - ending.at, _MAX_PAUSE))
        session.turn, session.priority = request, request.submit.priority
        self.turns[request] = session
        self._lease(session, request, self._cache.match(request.chain)[0].pages, Favour.AWAITED)

    def _find(self, request: Request) -> _Key | None:
        """Find the longest finished prompt that a request extends, or a turn that it repeats."""
        chain, prompt, size = request.chain, len(request.submit.prompt), self._page_size
        for edge in range(prompt // size * size, 0, -size) if self._endings else ():
            for end in self._ends_by_page.get((edge, chain.digest(edge)), ()):
                ending = self._endings.get(key := _Key(end, chain.digest(end)))
                if ending is not None and (prompt > ending.prompt or ending.session):
                    return key
        return None

    def _remember(self, request: Request, session: Session | None) -> None:
        chain, end = request.chain, _repeated(request)
        key, edge = _Key(end, chain.digest(end)), end - end % self._page_size
        if key in self._endings:  # one of several samples, of which only one is the session's turn
            session = self._forget(key).session or session
        page = edge, chain.digest(edge)
        self._endings[key] = _Ending(len(request.submit.prompt), page, self._now, session)
        self._ends_by_page.setdefault(page, Counter())[end] += 1
        if len(self._endings) > _MAX_ENDINGS:
            self._forget(next(iter(self._endings)))

    def _forget(self, key: _Key) -> _Ending:
        ending = self._endings.pop(key)
        self._ends_by_page[ending.page] -= Counter([key.end])
        if not self._ends_by_page[ending.page]:
            del self._ends_by_page[ending.page]
        return ending

    def _lease(
        self, session: Session, request: Request, pages: Sequence[Block], favour: Favour
    ) -> None:
        """Lease pages, and the anchors nearest to their end, to the end of the prompt's messages
        (a template may rewrite the reply) and to that of the system prompt."""
        if not self._cache.hybrid:
            session.lease.cover(pages, (), favour)
            return
        nodes = [node for page in pages if (node := page.node) and node.anchor]
        anchors: dict[Block, None] = {}
        ends = len(request.chain.tokens), _repeated(request), *request.submit.boundaries[:1]
        for end in ends:
            before = [node.anchor for node in nodes if node.depth * self._page_size <= end]
            anchors |= dict.fromkeys(filter(None, before[-1:]))
        session.lease.cover(pages[: nodes[-1].depth] if nodes else (), list(anchors), favour)

    def _review(self) -> None:
        now = self._reviewed_at = self._now
        for session in list(self._between):
            session.lease.forget_evicted()
            over = now > max(session.overdue_at, session.ended_at + _SESSION_SECONDS)
            if over or len(self._between) > _MAX_SESSIONS:
                del self._between[session]
                session.lease.end()
            elif session.lease.favour and now > session.overdue_at and self._crowded():
                session.lease.set_favour(Favour.NONE)  # first turns need room too
        pauses = [session.pause for session in (*self.turns.values(), *self._between)]
        lifetime = max(_SHORT_LIFETIME, 2 * max(pauses)) if pauses else _LONG_LIFETIME
        for allocator in self._cache.pools.values():
            allocator.idle.advance(now, lifetime)

    def _crowded(self) -> bool:
        slabs, pools = self._cache.slabs, self._cache.pools
        favoured = {pool: pools[pool].favoured for pool in slabs.budget.per_slab}
        if any(count > _OVERDUE_SHARE * pools[pool].capacity for pool, count in favoured.items()):
            return True
        return slabs_for(slabs.budget.per_slab, favoured) > _OVERDUE_SHARE * slabs.size


def _repeated(request: Request) -> int:
    """Count the tokens of a prompt that a next turn surely repeats: a chat's whole messages, or all
    but the last token, which may merge with the text after it."""
    submit = request.submit
    return min((*submit.boundaries[-1:], len(submit.prompt) - 1))
