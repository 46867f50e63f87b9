import logging
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from runtime.hicache.format import EntryShape, Key, StoreEntry, decode
from runtime.hicache.tiers.interface import EntryChain, TierBackend, TierError
from runtime.observability.store_stats import TierStats

logger = logging.getLogger(__name__)

T = TypeVar("T")

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.25, 4.0
# Calls that succeed now and then, as small writes do on a full disk, do not end an outage.
_CALM_SECONDS = 30.0


@dataclass
class _Backoff:
    """How long a tier's reads or writes pause after a fault."""

    pause: float = 0.0  # 0 while all is well
    until: float = 0.0


class Tier:
    """One tier of the page store: it verifies a back end's entries, and turns faults into misses.

    Any thread may call any method, and none raises. Calls block for as long as the I/O takes. Reads
    and writes back off separately, so a full or read-only store still gives hits.
    """

    def __init__(
        self, name: str, backend: TierBackend, cap: int, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.name = name  # for logs: it holds no password
        self._backend, self._clock = backend, clock
        self._counters = TierStats(capacity_bytes=cap)
        self.evicted = 0  # entries
        self._reads, self._writes = _Backoff(), _Backoff()
        self._last_fault: float | None = None  # None unless an outage has been warned of
        self._lock = threading.Lock()

    def has(self, keys: Sequence[Key]) -> list[bool]:
        found = self._attempt(self._reads, lambda: self._backend.has(keys)) if keys else None
        return found or [False] * len(keys)

    def get(self, keys: Sequence[Key], shape: EntryShape) -> list[StoreEntry | None]:
        """Read entries, with None for each miss. Only `put` marks anything as used."""
        entries = self._read_verified([(key, shape) for key in keys])
        with self._lock:
            self._counters.reads += sum(entry is not None for entry in entries)
        return entries

    def put(self, chain: EntryChain, entries: Sequence[StoreEntry]) -> int | None:
        """Mark the whole chain as used, and add these links of it unless they are held already.

        Returns how many of the chain's leading pages the tier holds afterwards, or None after a
        fault. Nothing is added beyond an absent page, so a chain's batches must come in order.
        """
        offered = {entry.key: entry.data for entry in entries}
        if self._counters.damaged_entries:
            # Damage seldom comes alone, and a read stops at the first. What lies beyond it would
            # count as held, and each request would mend only one entry of the chain.
            self._read_verified([(entry.key, entry.shape) for entry in entries])
        outcome = self._attempt(self._writes, lambda: self._backend.put(chain, offered))
        if outcome is None:
            return None
        with self._lock:
            counters = self._counters
            counters.entries, counters.bytes = outcome.usage
            counters.writes += outcome.written
            self.evicted += outcome.evicted
        return outcome.pages

    def touch(self, chain: EntryChain) -> int | None:
        """Mark a chain as used. Anchors along it that it does not name still grow old."""
        return self.put(chain, ())

    def remove(self, keys: Sequence[Key]) -> None:
        if keys:
            self._attempt(self._writes, lambda: self._backend.remove(keys))

    def clear(self) -> bool:
        """Remove all entries, also other servers' and models'. Return False after a fault."""
        with self._lock:
            self._writes.until = 0.0  # someone waits for the answer, so it is always tried
        if self._attempt(self._writes, self._backend.clear) is None:
            return False
        with self._lock:
            self._counters.entries = self._counters.bytes = 0
        return True

    def counters(self) -> TierStats:
        """Copy the counters, without I/O. `entries` and `bytes` are as of this server's last write,
        and include what other servers wrote."""
        with self._lock:
            return replace(self._counters)

    def _read_verified(self, wanted: list[tuple[Key, EntryShape]]) -> list[StoreEntry | None]:
        """Read and verify. A damaged entry is a miss, and is removed to be written again."""
        keys = [key for key, _ in wanted]
        found = self._attempt(self._reads, lambda: self._backend.get(keys)) if keys else None
        entries: list[StoreEntry | None] = []
        damaged = []
        for (key, shape), data in zip(wanted, found or [None] * len(keys), strict=True):
            entries.append(None if data is None else decode(data, key, shape))
            if data is not None and entries[-1] is None:
                damaged.append(key)
        with self._lock:
            first = damaged and not self._counters.damaged_entries
            self._counters.damaged_entries += len(damaged)
        if first:
            logger.warning(
                "the page store in %s holds a damaged or unknown entry, which is recomputed; "
                "`flipserve store verify` looks for more",
                self.name,
            )
        self.remove(damaged)
        return entries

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
