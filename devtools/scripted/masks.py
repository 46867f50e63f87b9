from functools import cache
from pathlib import Path

from runtime.grammar import load_vocabulary
from runtime.masks.matchers import GrammarMatchers
from runtime.protocol.masks import MaskRelease, MaskReply
from runtime.protocol.plan import StepPlan
from runtime.scheduler.leader import Leader

_vocabulary = cache(load_vocabulary)


class InlineMasks:
    """Computes a leader's grammar masks in this process, so that timing never changes a script."""

    def __init__(self, leader: Leader, folder: str | Path, size: int) -> None:
        self.withheld: set[int] = set()  # keys whose masks wait, as a costly grammar's would
        self.open: dict[int, GrammarMatchers] = {}  # by key
        self._leader = leader
        self._folder, self._size = folder, size
        self._replies: list[MaskReply] = []

    def plan(self, now: float) -> StepPlan | None:
        """The leader's next step, once it has all the masks that it asks for."""
        self._exchange()
        while (plan := self._leader.schedule(now)) is None and self._exchange():
            pass
        return plan

    def _exchange(self) -> bool:
        """Returns whether the leader got any mask."""
        for message in self._leader.masks.take_requests():
            if isinstance(message, MaskRelease):
                del self.open[message.key]
                continue
            if message.grammar is not None:
                vocabulary = _vocabulary(self._folder, self._size)
                self.open[message.key] = GrammarMatchers(vocabulary, self._size, lambda _: None)
            self._replies.append(self.open[message.key].answer(message))
        due = [reply for reply in self._replies if reply.key not in self.withheld]
        self._replies = [reply for reply in self._replies if reply.key in self.withheld]
        for reply in due:
            self._leader.masks.receive(reply)
        return bool(due)
