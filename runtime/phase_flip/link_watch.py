"""When it is worth timing a move, to see whether the link's speed has changed."""

from dataclasses import dataclass
from math import inf

_SHARE = 0.005  # of the time worked, at most, goes into timing the link
_MAX_TRUST = 4  # by which that share is divided, as timings keep agreeing


@dataclass
class LinkWatch:
    """Allows timed moves a share of the time that has been worked since the last one."""

    age: float = 0.0  # those seconds
    _trust: int = 1
    _repeat: bool = False

    def budget(self, in_doubt: bool) -> float:
        """Return the seconds that a timed move may take now."""
        if self._repeat and self.age:  # a step has run since the last
            return inf
        return _SHARE / self._trust * self.age if in_doubt else 0.0

    def note_agreement(self, agrees: bool) -> None:
        self._trust = min(self._trust + 1, _MAX_TRUST) if agrees else 1

    def restart(self, repeat: bool = False) -> None:
        """A move has been timed. One that was only partly believed is to be repeated."""
        self.age, self._repeat = 0.0, repeat
