"""What the requests so far say about those to come."""

from bisect import bisect_left, bisect_right
from collections import Counter, deque
from collections.abc import Iterable
from copy import copy
from dataclasses import dataclass
from itertools import accumulate
from math import inf
from statistics import median
from typing import NamedTuple

from runtime.mem_cache.allocator import Block
from runtime.phase_flip.cost_model import CostModel
from runtime.phase_flip.turns import Outlook, Turn, TurnPrices
from runtime.protocol.plan import Phase, other_phase
from runtime.scheduler.component import LeaderComponent
from runtime.scheduler.request import Attempt, Request

_REPLIES, _PAUSES = 32, 7  # the most that are remembered
_FIRST_GUESS = 256  # tokens of a reply
_REVIEW_SECONDS = 1.0  # for which the losses hold, unless a request begins or ends
_FORESEEN = 16  # the most running requests that count among the turns to come


class ReplyLengths:
    """Predicts how much of a reply is left, from the recent replies that got as far."""

    def __init__(self) -> None:
        self._recent: deque[int] = deque(maxlen=_REPLIES)
        self._sorted: list[int] = []
        self._sums = [0]

    def add(self, length: int, cut_off: bool) -> None:
        """One that was `cut_off` at its limit counts with what would have been left of it."""
        self._recent.append(length + round(self.left(length, 2 * length) if cut_off else 0))
        self._sorted = sorted(self._recent)
        self._sums = [0, *accumulate(self._sorted)]

    def left(self, given: int, limit: int) -> float:
        """Return the tokens to expect after `given`, in a reply of at most `limit`. A guess counts
        as one more reply: up to 256 tokens, or as many again as it has had."""
        lengths, sums = self._sorted, self._sums
        first, last = bisect_right(lengths, given), bisect_right(lengths, max(given, limit))
        guess = min(limit, max(_FIRST_GUESS, 2 * given))
        total = guess + sums[last] - sums[first] + (len(lengths) - last) * limit
        return max(0.0, total / (1 + len(lengths) - first) - given)

    def expected(self, request: Request) -> float:
        """Return the tokens that a request has still to decode. Its prefill gives the first."""
        submit = request.submit
        given, limit = max(1, len(request.chain.tokens) - len(submit.prompt)), submit.max_new_tokens
        return self.left(given, limit) if submit.stop_tokens else limit - given


class _Running(NamedTuple):
    """What was known of an attempt when it was admitted."""

    attempt: Attempt
    continues: bool  # an earlier turn
    pause: float
    first: bool  # it found the server idle
    decode_steps: int  # so far, and the requests that ran during them
    streams: int


@dataclass
class TurnHistory(LeaderComponent):
    """Learns from each request that ends: its reply's length, the pause before it, and the
    layout in which it would best have found the server."""

    model: CostModel

    def __post_init__(self) -> None:
        self.replies, self._outlook = ReplyLengths(), Outlook()
        self._losses: dict[Phase, float] | None = None
        self._losses_at = 0.0
        crossing = self.cache_manager.moves.crossing_bytes
        self._page_bytes, self._slot_bytes = crossing["kv"], crossing.get("state", 0)
        self._running: dict[int, _Running] = {}  # by sequence
        self._pauses: deque[float] = deque(maxlen=_PAUSES)
        self._version = self._decode_steps = self._streams = 0
        self._now: float | None = None
        self._idle_seconds = self._lone_switch_seconds = 0.0
        self._gap_seconds = 0.0  # since the last request ended, an operator's pauses included
        self._crowd = 1.0  # that ran with the last request that found the server idle

    @property
    def pause(self) -> float:
        """The seconds for which the server is usually idle between a client's turns."""
        return median(self._pauses) if self._pauses else inf

    def losses(self) -> dict[Phase, float]:
        """Return what later requests lose by finding the server in each layout. A crowd's requests
        count before they end, since each that joins it makes a change of sides dearer."""
        if self._losses is None:
            outlook, resting = copy(self._outlook), self._resting_bytes()
            if (streams := len(self._running)) > 1:
                latest = next(reversed(self._running.values()))
                reply = round(self.replies.expected(latest.attempt.request))
                expected = self._priced(latest, reply, streams, resting.total())
                for _ in range(min(streams, _FORESEEN)):
                    outlook.add(*expected)
            rate = self.model.costs().seconds_per_byte
            self._losses = {
                phase: loss + resting[other_phase(phase)] * rate
                for phase, loss in outlook.losses.items()
            }
        return self._losses

    def tick(self, now: float, paused: bool) -> None:
        """Take in the requests that have ended. Nothing moves while an operator has `paused` the
        server, so that time is no client's pause."""
        if not (self._running or paused or self._now is None):
            self._idle_seconds += now - self._now
        if not self._running and self._now is not None:
            self._gap_seconds += now - self._now
        self._now = now
        if now - self._losses_at > _REVIEW_SECONDS:
            self._losses, self._losses_at = None, now
        if self._version == self.requests.version:
            return
        self._version = self.requests.version
        if ended := [each for each in self._running.values() if each.attempt.released]:
            self._losses, resting = None, self._resting_bytes().total()
            for each in ended:
                del self._running[each.attempt.sequence]
                self._end(each, resting)

    def note_admissions(self) -> None:
        for attempt in self.requests.prefilling:
            if attempt.sequence in self._running:
                continue
            continues = attempt.start > 0 and attempt.request in self.requests.sessions.turns
            first = not self._running
            if first:
                self.model.observe_idle(self._gap_seconds)
                self._gap_seconds = 0.0
            if first and continues:
                self._pauses.append(self._idle_seconds)
            if first and self._crowd == 1:  # to change sides, no other stream would have to move
                if not continues:
                    self._outlook.limit(self._lone_switch_seconds)
                elif self._pause_hides_return(attempt):
                    self._outlook.limit(0.0)
            self._running[attempt.sequence] = _Running(
                attempt, continues, self._idle_seconds, first, self._decode_steps, self._streams
            )
            self._idle_seconds, self._losses = 0.0, None

    def count_decode_step(self) -> None:
        self._decode_steps += 1
        self._streams += self.requests.running

    def turn(self, prompt: int, reply: int, context: int, pause: float) -> Turn:
        """Describe a turn that follows one like it, and so finds twins if there is room."""
        settings, size = self.settings, self.settings.page_size
        room = self.cache_manager.cache.twins.room("kv") if settings.prefix_cache else 0
        untwinned = max(0, context // size - room)
        roomy = room >= (context + prompt) // size
        return Turn(
            prompt,
            reply,
            context,
            settings.chunk_size,
            handover_bytes=(prompt // size + untwinned) * self._page_bytes + self._slot_bytes,
            early_bytes=self._page_bytes / size if roomy else 0.0,
            return_bytes=(reply // size + untwinned) * self._page_bytes + self._slot_bytes,
            pause=pause,
            streams=self._crowd,
        )

    def _pause_hides_return(self, attempt: Attempt) -> bool:
        """Whether the pause before a turn was long enough to move its hit to either layout."""
        single = self._single_bytes(attempt.hit.pages)
        return self._idle_seconds >= self.model.costs().move_seconds(self._slot_bytes + single)

    def _end(self, ended: _Running, resting: int) -> None:
        attempt, request = ended.attempt, ended.attempt.request
        if request.finish in (None, "error") or not request.has_output:
            return
        submit = request.submit
        reply = len(request.chain.tokens) - len(submit.prompt)
        if submit.stop_tokens:
            self.replies.add(reply, cut_off=request.finish == "length")
        steps = self._decode_steps - ended.decode_steps
        streams = max(1.0, (self._streams - ended.streams) / max(1, steps))
        if ended.first:
            self._crowd = max(2.0, streams) if self._running or streams >= 2 else 1.0
        self._outlook.add(*self._priced(ended, reply - 1, streams, resting))
        moving = self._slot_bytes + self._single_bytes(attempt.pages)
        self._lone_switch_seconds = self.model.costs().move_seconds(moving)

    def _priced(
        self, running: _Running, reply: int, streams: float, resting: int
    ) -> tuple[TurnPrices, float]:
        """Price a request as a turn, and the further moves with which it would change sides. Those
        include the `resting` bytes of sessions between turns."""
        attempt, continues = running.attempt, running.continues
        prompt = max(1, attempt.reply_start - attempt.start)
        turn = self.turn(prompt, reply, attempt.start, running.pause)
        turn = turn._replace(streams=streams, return_bytes=turn.return_bytes * continues)
        # To change sides for good, each other stream moves whatever it has in one layout only.
        # So does the context of a client that is between turns, unless its pause hides that.
        single = self._single_bytes(attempt.pages)
        own = max(0.0, single - turn.handover_bytes - turn.return_bytes) * continues
        costs, others = self.model.costs(), (streams - 1) * (single + self._slot_bytes)
        settling = max(0.0, own * costs.seconds_per_byte - turn.pause)
        settling += (others + resting) * costs.seconds_per_byte
        return TurnPrices(costs, turn, self.model.margin), settling

    def _resting_bytes(self) -> Counter[Phase | None]:
        """Count what a crowd's sessions between turns have in one layout only. The server will not
        be idle to move it."""
        found = Counter[Phase | None]()
        for session in self.requests.sessions.resting() if self._crowd > 1 else ():
            blocks = session.lease.blocks  # its anchors and then its pages, each from the latest
            first = bisect_left(blocks, True, key=lambda it: it.pool == "kv")
            pages = bisect_left(blocks, True, first, key=_is_not_its_own) - first
            if first and not _is_not_its_own(blocks[0]):
                found[blocks[0].layout] += self._slot_bytes
            if pages:
                found[blocks[first].layout] += pages * self._page_bytes
        return found

    def _single_bytes(self, pages: Iterable[Block]) -> int:
        """Count the crossing bytes of those that have no twin."""
        return sum([page.twin is None for page in pages]) * self._page_bytes


def _is_not_its_own(block: Block) -> bool:
    """Whether a session's block would not have to move for that session's sake."""
    return block.twin is not None or block.users > 0 or block.sessions > 1
