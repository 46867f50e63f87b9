import threading
from collections import OrderedDict
from collections.abc import Mapping, Sequence

from runtime.hicache.format import Key
from runtime.hicache.tiers.interface import EntryChain, PutResult, TierUsage, admit


class HostBackend:
    """Keeps the page store's entries in the launcher's memory, evicting the least recently used."""

    def __init__(self, cap: int) -> None:
        self._cap = cap
        self._entries: OrderedDict[Key, memoryview] = OrderedDict()  # the next to go comes first
        self._bytes = 0
        self._lock = threading.Lock()

    def has(self, keys: Sequence[Key]) -> list[bool]:
        with self._lock:
            return [key in self._entries for key in keys]

    def get(self, keys: Sequence[Key]) -> list[memoryview | None]:
        with self._lock:
            return [self._entries.get(key) for key in keys]

    def put(self, chain: EntryChain, entries: Mapping[Key, memoryview]) -> PutResult:
        links, own = chain.links(), self._entries
        with self._lock:
            held = {key: len(own[key]) for key, _ in links if key in own}
            kept, pages = admit(links, held, entries, self._cap)
            new = [size for key, size in kept.items() if key not in held]
            for key in reversed(kept):
                if key not in held:
                    own[key] = entries[key]
                own.move_to_end(key)
            self._bytes += sum(new)
            evicted = 0
            while self._bytes > self._cap:
                self._bytes -= len(own.popitem(last=False)[1])
                evicted += 1
            return PutResult(pages, len(new), evicted, TierUsage(len(own), self._bytes))

    def remove(self, keys: Sequence[Key]) -> None:
        with self._lock:
            for key in keys:
                self._bytes -= len(self._entries.pop(key, b""))

    def clear(self) -> int:
        with self._lock:
            count, self._bytes = len(self._entries), 0
            self._entries.clear()
            return count
