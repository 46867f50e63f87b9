import asyncio
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from itertools import compress

from runtime.hicache.format import EntryShape, Key, StoreEntry, anchor_key, page_keys
from runtime.hicache.tiers.interface import EntryChain
from runtime.hicache.tiers.tier import Tier
from runtime.hicache.work import EntryLabel
from runtime.hicache.workers import WorkerPool
from runtime.mem_cache.digest import TokenChain
from runtime.observability.store_stats import StoreStats, StoreTier
from runtime.protocol.plan import Pool
from runtime.protocol.store import TokenPrefix

_FIRST_LOOK, _LARGEST_LOOK = 8, 512  # keys; most look-ups end at the first
_CLEAR_SECONDS = 60

Found = list[tuple[StoreEntry, StoreTier]]  # each with the tier that had it


@dataclass(frozen=True)
class PrefixKeys:
    """The store keys and labels of a prefix's pages and anchors, by their length in pages."""

    pages: list[Key]
    tokens: TokenChain
    page_size: int

    def key(self, pool: Pool, length: int) -> Key:
        page = self.pages[length - 1]
        return page if pool == "kv" else anchor_key(page)

    def label(self, length: int) -> EntryLabel:
        position = length * self.page_size
        return EntryLabel(position, self.tokens.digest(position))


class TieredStore:
    """The page store: the host tier and the storage tier, read and written as one.

    It lives in the launcher, and outlives the ranks. Methods that take `PrefixKeys` block for as
    long as a tier does, and are for the workers.
    """

    def __init__(
        self,
        identify: Callable[[], bytes],
        shapes: Mapping[Pool, EntryShape],
        page_size: int,
        tiers: Mapping[StoreTier, Tier],
    ) -> None:
        """`identify` gives the identity of the model on disk. `tiers` has the host's first."""
        self.shapes, self.page_size = shapes, page_size
        # Apart, so that a miss waits for no read, and no read for a write. Writes keep their order.
        self.finders = WorkerPool("look-ups", 2)
        self.readers = WorkerPool("reads", 4)
        self.writers = WorkerPool("writes", 1)
        self.reads_given_up = self.writes_given_up = self.dropped_frames = 0
        self.identity = identify()
        self._identify, self._tiers = identify, tiers
        self._clearers = WorkerPool("flushes", 1)

    @property
    def stalled(self) -> bool:
        """Whether look-ups and reads leave storage out for now."""
        return self.finders.stalled or self.readers.stalled

    def identify_again(self) -> None:
        """Recompute the model's identity before new ranks load it. It may read all the weights."""
        self.identity = self._identify()

    def prefix_keys(self, prefix: TokenPrefix) -> PrefixKeys:
        tokens = TokenChain(memoryview(prefix.tokens).cast("i"), prefix.salt, self.page_size)
        return PrefixKeys(page_keys(self.identity, prefix, self.page_size), tokens, self.page_size)

    def reach(self, keys: PrefixKeys, start: int) -> int:
        """Return where the run of stored pages that begins at `start` ends."""
        for lengths in _growing(range(start + 1, len(keys.pages) + 1)):
            found = _has(self._readable().values(), [keys.key("kv", length) for length in lengths])
            if not all(found):
                return lengths[found.index(False)] - 1
        return len(keys.pages)

    def last_anchor(self, keys: PrefixKeys, after: int, reach: int, host_only: bool = False) -> int:
        """Return the length of the last stored anchor beyond `after` and within `reach`, or 0."""
        tiers = [tier for name, tier in self._readable().items() if name == "host" or not host_only]
        return _first_anchor(tiers, keys, range(reach, after, -1))

    def read(self, keys: PrefixKeys, pool: Pool, lengths: range) -> Found:
        """Read entries as far as they are sound, and keep what storage gave in the host tier."""
        found: dict[int, tuple[StoreEntry, StoreTier]] = {}
        for name, tier in self._readable().items():
            wanted = [length for length in lengths if length not in found]
            entries = tier.get([keys.key(pool, length) for length in wanted], self.shapes[pool])
            for length, entry in zip(wanted, entries, strict=True):
                if entry is not None and entry.label != keys.label(length):
                    tier.remove([entry.key])
                elif entry is not None:
                    found[length] = entry, name
        stop = next((length for length in lengths if length not in found), lengths.stop)
        run = [found[length] for length in range(lengths.start, stop)]
        if (host := self._tiers.get("host")) and any(name == "storage" for _, name in run):
            chain = EntryChain(keys.pages[: stop - 1], [stop - 1] if pool == "state" else [])
            host.put(chain, [entry for entry, _ in run])
        return run

    def write(
        self, keys: PrefixKeys, anchors: Sequence[int], entries: Sequence[StoreEntry]
    ) -> int | None:
        """Write to all tiers. Return the first page that the lowest working one lacks, if the whole
        prefix would fit there."""
        pages, lacking = len(keys.pages), None
        for tier in self._usable(self.writers.stalled).values():
            used = list(anchors)
            if "state" in self.shapes:
                # The first is the one that other prefixes share. Those between may grow old.
                used += [_first_anchor([tier], keys, range(1, pages + 1)), pages]
            if (held := tier.put(EntryChain(keys.pages, used), entries)) is not None:
                size = pages * self.shapes["kv"].size
                lacking = held if held < pages and size <= tier.counters().capacity_bytes else None
        return lacking

    def stats(self) -> StoreStats:
        tiers = {name: tier.counters() for name, tier in self._tiers.items()}
        return StoreStats(tiers, self.reads_given_up, self.writes_given_up, self.dropped_frames)

    async def clear(self, tier: StoreTier) -> str | None:
        """Empty a tier. Return the reason if that fails."""
        outcome: Future[bool] = Future()

        def clear() -> None:
            if outcome.set_running_or_notify_cancel():
                outcome.set_result(self._tiers[tier].clear())

        self._clearers.submit(clear)
        try:
            if await asyncio.wait_for(asyncio.wrap_future(outcome), _CLEAR_SECONDS):
                return None
            return "it cannot be written; see the server's log"
        except TimeoutError:
            return f"it had not finished after {_CLEAR_SECONDS} s; see flipserve store stats"
        finally:
            self._clearers.abandon(clear)

    def _readable(self) -> dict[StoreTier, Tier]:
        return self._usable(self.stalled)

    def _usable(self, stalled: bool) -> dict[StoreTier, Tier]:
        """Return the tiers to use. Storage gets no more workers while it keeps one too long."""
        return {name: tier for name, tier in self._tiers.items() if name == "host" or not stalled}


def _growing(lengths: range) -> Iterator[range]:
    size = _FIRST_LOOK
    while lengths:
        yield lengths[:size]
        lengths, size = lengths[size:], min(4 * size, _LARGEST_LOOK)


def _has(tiers: Iterable[Tier], keys: list[Key]) -> list[bool]:
    found: set[Key] = set()
    for tier in tiers:
        wanted = [key for key in keys if key not in found]
        found.update(compress(wanted, tier.has(wanted)))
    return [key in found for key in keys]


def _first_anchor(tiers: Sequence[Tier], keys: PrefixKeys, candidates: range) -> int:
    for lengths in _growing(candidates):
        found = _has(tiers, [keys.key("state", length) for length in lengths])
        if any(found):
            return lengths[found.index(True)]
    return 0
