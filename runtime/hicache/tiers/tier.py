"""A back end as the keeper uses it: entries are checked, and a fault costs only hits."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from runtime.hicache.format import EntryShape, Key, StoreEntry, decode
from runtime.hicache.tiers.interface import EntryChain, TierBackend, TierError

logger = logging.getLogger(__name__)

T = TypeVar("T")

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.25, 4.0
# Calls that succeed now and then, as small writes do on a full disk, do not end an outage.
_CALM_SECONDS = 30.0


@dataclass
class TierCounters:
    cap_bytes: int
    # These two are as of this server's last write, and include what other servers wrote.
    entries: int = 0
    used_bytes: int = 0
    # The rest only grow.
    read_entries: int = 0
    written_entries: int = 0
    evicted_entries: int = 0
    bad_entries: int = 0  # found damaged, not finite, foreign or of an unknown version
    errors: int = 0  # calls that failed


@dataclass
class _Backoff:
    pause: float = 0.0  # 0 while all is well
    until: float = 0.0


class Tier:
    """Any thread may call any method, and none raises. Calls block for as long as the I/O takes.

    Reads and writes back off separately, so a full or read-only store still gives hits.
    """

    def __init__(
        self, name: str, backend: TierBackend, cap: int, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.name = name  # for logs: it holds no password
        self._backend, self._clock = backend, clock
        self._counters = TierCounters(cap)
        self._reads, self._writes = _Backoff(), _Backoff()
        self._last_fault: float | None = None  # None unless an outage has been warned of
        self._lock = threading.Lock()

    def has(self, keys: Sequence[Key]) -> list[bool]:
        found = self._attempt(self._reads, lambda: self._backend.has(keys)) if keys else None
        return found or [False] * len(keys)

    def get(self, keys: Sequence[Key], shape: EntryShape) -> list[StoreEntry | None]:
        """A bad entry is a miss, and is removed so that it can be written again. Reading does not
        mark anything as used: `put` does."""
        entries: list[StoreEntry | None] = []
        bad = []
        for key, data in zip(keys, self._fetch(keys), strict=True):
            entries.append(None if data is None else decode(data, key, shape))
            if data is not None and entries[-1] is None:
                bad.append(key)
        with self._lock:
            self._counters.read_entries += sum(entry is not None for entry in entries)
            first = bad and not self._counters.bad_entries
            self._counters.bad_entries += len(bad)
        if first:
            logger.warning(
                "the page store in %s holds a damaged or unknown entry, which is recomputed; "
                "`flipserve store verify` looks for more",
                self.name,
            )
        self.remove(bad)
        return entries

    def put(self, chain: EntryChain, entries: Sequence[StoreEntry]) -> int | None:
        """Mark the whole chain as used, and add these links of it unless they are held already.

        Returns how many of the chain's leading pages the tier holds afterwards, or None after a
        fault. Nothing is added beyond an absent page, so a chain's batches must come in order.
        """
        offered = {entry.key: entry.data for entry in entries}
        if self._counters.bad_entries:
            self._remove_bad(entries)
        outcome = self._attempt(self._writes, lambda: self._backend.put(chain, offered))
        if outcome is None:
            return None
        with self._lock:
            counters = self._counters
            counters.entries, counters.used_bytes = outcome.usage
            counters.written_entries += outcome.written
            counters.evicted_entries += outcome.evicted
        return outcome.pages

    def touch(self, chain: EntryChain) -> int | None:
        """Only the anchors that the chain names count as used; others along it grow old."""
        return self.put(chain, ())

    def remove(self, keys: Sequence[Key]) -> None:
        if keys:
            self._attempt(self._writes, lambda: self._backend.remove(keys))

    def clear(self) -> bool:
        """Also removes what other servers and models wrote. False after a fault."""
        with self._lock:
            self._writes.until = 0.0  # someone waits for the answer, so it is always tried
        if self._attempt(self._writes, self._backend.clear) is None:
            return False
        with self._lock:
            self._counters.entries = self._counters.used_bytes = 0
        return True

    def counters(self) -> TierCounters:
        """A copy, which costs no I/O."""
        with self._lock:
            return replace(self._counters)

    def _remove_bad(self, entries: Sequence[StoreEntry]) -> None:
        """Damage seldom comes alone, and a read stops at the first. What lies beyond it would count
        as held, and each request would mend only one entry of the chain."""
        held = self._fetch([entry.key for entry in entries])
        bad = [
            entry.key
            for entry, data in zip(entries, held, strict=True)
            if data is not None and decode(data, entry.key, entry.shape) is None
        ]
        with self._lock:
            self._counters.bad_entries += len(bad)
        self.remove(bad)

    def _fetch(self, keys: Sequence[Key]) -> list[memoryview | None]:
        found = self._attempt(self._reads, lambda: self._backend.get(keys)) if keys else None
        return found or [None] * len(keys)

    def _attempt(self, backoff: _Backoff, call: Callable[[], T]) -> T | None:
        with self._lock:
            now = self._clock()
            if now < backoff.until:
                return None
            if backoff.pause:  # while this call finds out, the others do not wait with it
                backoff.until = now + _LONGEST_PAUSE_SECONDS
        try:
            result = call()
        except (TierError, OSError, MemoryError) as error:
            self._failed(backoff, error)
            return None
        self._succeeded(backoff)
        return result

    def _failed(self, backoff: _Backoff, error: Exception) -> None:
        with self._lock:
            known, self._last_fault = self._last_fault is not None, self._clock()
            backoff.pause = min(2 * backoff.pause or _FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS)
            backoff.until = self._last_fault + backoff.pause
            self._counters.errors += 1
        if not known:
            logger.warning(
                "cannot %s the page store in %s (%s); this costs only cache hits, and it is "
                "tried again until it works",
                "read" if backoff is self._reads else "write to",
                self.name,
                str(error) or type(error).__name__,
            )

    def _succeeded(self, backoff: _Backoff) -> None:
        with self._lock:
            backoff.pause = backoff.until = 0.0
            if self._last_fault is None or self._reads.pause or self._writes.pause:
                return
            if self._clock() - self._last_fault < _CALM_SECONDS:
                return
            self._last_fault = None
        logger.info("the page store in %s works again", self.name)
