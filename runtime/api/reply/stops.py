"""Finds a reply's stop strings and stop patterns in its text, as that arrives."""

import asyncio
import math
import re
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

import regex  # type: ignore[import-untyped]  # unlike `re`, it has partial matches and timeouts

from runtime.api.errors import bad_field

MAX_PATTERNS_SIZE = 4096  # characters of one call's patterns, with their repeats written out
MAX_MATCH_LENGTH = 1024  # characters, and as many for a look behind

_MAX_SECONDS = 0.05  # that a call's searches can save up
_SECONDS_PER_PIECE = 0.00025
_MIN_PAUSE = 0.002  # seconds. Shorter ones are saved up
_REPEAT = re.compile(r"(\)?)(?:\+|\{([0-9]+))")
_FLAGS = re.compile(r"\(\?[a-zA-Z0-9-]+[:)]")


@dataclass
class StopPatterns:
    """The compiled `stop_regex` patterns of one call, and the processor time left to search them.

    Searches run on the event loop, and a pattern may backtrack without end. So each piece of text
    earns a little time, and the call fails when it has used up what it earned.
    """

    compiled: dict[str, Any] = field(default_factory=dict)
    size: int = 0
    seconds: float = _MAX_SECONDS

    def add(self, pattern: str) -> None:
        if pattern in self.compiled:
            return
        if any(set(flags[2:-1]) - set("aimsu-") for flags in _FLAGS.findall(pattern)):
            raise bad_field("stop_regex", "may set only the flags a, i, m, s and u; change it")
        self.size += _written_out(pattern)
        if self.size > MAX_PATTERNS_SIZE:
            problem = f"has more than {MAX_PATTERNS_SIZE:,} characters with its repeats written out"
            raise bad_field("stop_regex", f"{problem}; simplify it")
        try:
            self.compiled[pattern] = regex.compile(pattern, cache_pattern=False)
        except Exception as error:  # its parser raises many kinds
            raise bad_field("stop_regex", f"is not valid ({error}); correct it") from None

    def earn(self) -> None:
        self.seconds = min(self.seconds + _SECONDS_PER_PIECE, _MAX_SECONDS)

    def search(self, pattern: str, text: str, start: int) -> Any:
        """Return the first match from `start` on, or else the first that more text may complete."""
        while self.seconds > 0:
            began = time.thread_time()
            try:
                return self.compiled[pattern].search(
                    text, start, partial=True, concurrent=False, timeout=_MAX_SECONDS
                )
            except TimeoutError:
                pass  # its clock also runs while others have the processor
            except MemoryError:
                break
            finally:
                self.seconds -= time.thread_time() - began
        raise bad_field("stop_regex", "takes too long to search for; make it backtrack less")


class SearchTurns:
    """Lets the calls that have patterns take turns, and leaves half of the loop's time to others.

    Each call's searches are bounded, but those of many calls would add up within one step.
    """

    def __init__(self) -> None:
        self._queue = asyncio.Lock()
        self._next = 0.0  # the time of the next turn

    @asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        async with self._queue:
            if (pause := self._next - time.monotonic()) > _MIN_PAUSE:
                await asyncio.sleep(pause)
            began = time.monotonic()
            try:
                yield
            finally:
                self._next = max(self._next, began) + 2 * (time.monotonic() - began)


def _written_out(pattern: str) -> int:
    """Bound a pattern's compiled size. The library copies what must repeat, so groups multiply."""
    repeats = [(bool(group), int(count or 1)) for group, count in _REPEAT.findall(pattern)]
    flat = len(pattern) + sum(count for group, count in repeats if not group)
    return flat * math.prod(count + 1 for group, count in repeats if group)


class StopMatcher:
    """Passes one choice's text on up to its first stop, and holds back what may become one."""

    def __init__(
        self, stops: Sequence[str], keep_stop: bool, patterns: Sequence[str], pool: StopPatterns
    ) -> None:
        """`pool` has compiled the `patterns`."""
        self.matched: str | None = None  # the string or pattern. Once set, the text is complete
        self._stops = stops
        self._keep_stop = keep_stop
        self._initials = {stop[0] for stop in stops}
        self._pool = pool
        self._text = ""  # what a pattern may look behind at, and then what is held back
        self._held = 0  # where that begins
        self._starts = dict.fromkeys(patterns, 0)  # the first place where each may still match

    def push(self, new: str, armed: bool = True) -> str:
        """Add text, and return what is now certain. Unless `armed`, a stop in it is plain text."""
        if not new or not (self._stops or self._starts):
            return new
        text, old = self._text + new, len(self._text)
        hits = [
            (at + len(stop), at, stop)
            for stop in self._stops
            if (at := text.find(stop, max(self._held, old + 1 - len(stop)))) >= 0
        ]
        hits += self._search(text)
        if hits and armed:
            # The stop that is complete first wins, so the cut does not depend on token edges.
            end, start, self.matched = min(hits)
            return text[self._held : end if self._keep_stop else start]
        certain = min((self._possible_stop(text), *self._starts.values()))
        released = text[self._held : certain]
        dropped = max(0, certain - MAX_MATCH_LENGTH) if self._starts else certain
        self._text, self._held = text[dropped:], certain - dropped
        self._starts = {pattern: at - dropped for pattern, at in self._starts.items()}
        return released

    def flush(self) -> str:
        """Return what is held back, since the text ends here."""
        held = "" if self.matched else self._text[self._held :]
        self._text, self._held, self._starts = "", 0, dict.fromkeys(self._starts, 0)
        return held

    def _search(self, text: str) -> list[tuple[int, int, str]]:
        hits = []
        self._pool.earn()
        for pattern, start in self._starts.items():
            found = self._pool.search(pattern, text, start)
            if found and not found.partial:
                hits.append((found.end(), found.start(), pattern))
            start = found.start() if found and found.partial else len(text)
            self._starts[pattern] = max(start, len(text) - MAX_MATCH_LENGTH)
        return hits

    def _possible_stop(self, text: str) -> int:
        """Return where the longest tail begins that is a proper prefix of a stop string."""
        for start in range(self._held, len(text)):
            if text[start] in self._initials:
                tail = text[start:]
                if any(stop.startswith(tail) and stop != tail for stop in self._stops):
                    return start
        return len(text)
