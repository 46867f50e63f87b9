import time
from collections.abc import Callable, Hashable

WINDOW_SECONDS = 60
MAX_LINES = 10


class LogLimit:
    """Rate-limits log lines that clients cause: one of each kind a minute, `max_lines` in all."""

    def __init__(
        self, clock: Callable[[], float] = time.monotonic, max_lines: int = MAX_LINES
    ) -> None:
        self._max_lines = max_lines
        self._clock = clock
        self._written: dict[Hashable, float] = {}  # when, for the last minute's lines
        self._dropped = 0

    def admit(self, kind: Hashable) -> str | None:
        """Return None if the line must be dropped, or else what to append to it."""
        now = self._clock()
        self._written = {key: at for key, at in self._written.items() if now - at < WINDOW_SECONDS}
        if kind in self._written or len(self._written) >= self._max_lines:
            self._dropped += 1
            return None
        self._written[kind] = now
        dropped, self._dropped = self._dropped, 0
        return f" ({dropped:,} earlier line(s) left out)" if dropped else ""
