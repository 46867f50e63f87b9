"""Finds the request that crashes the ranks, from which requests were running at each crash.

A crash costs a request one point, or two if it had made no progress under those ranks. Progress
takes no points back, since a request may crash the ranks at any point of its reply.

    4 points beside others   a suspect: it runs alone for one turn, and then rejoins the others
    8 points beside others   it takes turns alone until it ends, each twice as long as the last
    4 points alone           guilty

So a request runs in at most 12 crashes before it, or another, is found guilty. Only crashes that no
other request can have caused count towards that.
"""

from dataclasses import dataclass

# From one leader. The first comes from the prefill, and does not show that a request can decode.
TOKENS_OF_PROGRESS = 2
_POINTS_TO_SUSPECT, _POINTS_TO_ISOLATE, _POINTS_ALONE = 4, 8, 4


@dataclass
class _CrashRecord:
    """One request's crash points, and the turns that it has run alone."""

    points_beside_others: int = 0
    points_alone: int = 0
    turn_tokens: int = 0
    turns_passed: int = 0

    @property
    def runs_alone(self) -> bool:
        threshold = _POINTS_TO_ISOLATE if self.turns_passed else _POINTS_TO_SUSPECT
        return self.points_beside_others >= threshold


class CrashSuspects:
    """Scores the requests that were running in crashes, to isolate the one that causes them."""

    def __init__(self) -> None:
        self._records: dict[int, _CrashRecord] = {}

    def charge(self, key: int, tokens: int, alone: bool) -> bool:
        """Count a crash after the request got `tokens` from those ranks. True if it is guilty."""
        record = self._records.setdefault(key, _CrashRecord())
        points = 1 if tokens >= TOKENS_OF_PROGRESS else 2
        if alone:
            record.points_alone += points
        else:
            record.points_beside_others += points
            record.turn_tokens = 2 * (tokens + 1)  # well past the point where it may have crashed
        return record.points_alone >= _POINTS_ALONE

    def next_turn(self) -> tuple[int, int] | None:
        """Return the key of the request to run alone now, and for how many tokens."""
        due = [(each.turns_passed, key) for key, each in self._records.items() if each.runs_alone]
        if not due:
            return None
        _, key = min(due)
        return key, self._records[key].turn_tokens

    def pass_turn(self, key: int) -> None:
        record = self._records[key]
        record.turns_passed += 1
        record.turn_tokens *= 2

    def forget(self, key: int) -> bool:
        """Drop a request that has ended. True if it had run in a crash."""
        return self._records.pop(key, None) is not None

    def clear(self) -> None:
        self._records.clear()
