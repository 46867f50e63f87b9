"""What a back end of the page store does. It holds bytes under keys, and reads none of them.

Each evicts what was used longest ago. A chain is always used as a whole and from its end, so a
page counts as used later than every page and anchor that needs it, and outlives them.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from runtime.hicache.format import Key, anchor_key


class TierError(Exception):
    """A back end cannot do what was asked, for now. The message holds no password."""


class ChainLink(NamedTuple):
    key: Key
    is_page: bool


@dataclass(frozen=True)
class EntryChain:
    """A prefix as the tiers know it."""

    pages: Sequence[Key]  # from the prefix's first page on, whichever of them are being written
    anchors: Sequence[int] = ()  # the length in pages at which each lies

    def links(self) -> list[ChainLink]:
        """Each comes after all that it needs."""
        links, anchors = [], set(self.anchors)
        for length, key in enumerate(self.pages, start=1):
            links.append(ChainLink(key, True))
            if length in anchors:
                links.append(ChainLink(anchor_key(key), False))
        return links


class TierUsage(NamedTuple):
    entries: int
    bytes: int


class PutResult(NamedTuple):
    """Of a `put`."""

    pages: int  # how many of the chain's leading pages are held now
    written: int  # entries
    evicted: int
    usage: TierUsage  # of the whole tier, afterwards


class TierBackend(Protocol):
    """Any thread may call any method. A fault raises TierError or OSError within a bounded time."""

    def has(self, keys: Sequence[Key]) -> list[bool]: ...

    def get(self, keys: Sequence[Key]) -> list[memoryview | None]: ...

    def put(self, chain: EntryChain, entries: Mapping[Key, memoryview]) -> PutResult:
        """Mark the chain as used, add those entries that are not held, and keep to the cap.

        Nothing is added beyond a page that is absent, and no link is evicted for another of its
        chain, so of a chain that exceeds the cap the beginning is kept.
        """

    def remove(self, keys: Sequence[Key]) -> None: ...

    def clear(self) -> int:
        """Remove every entry and nothing else, and say how many they were."""


class ListedEntry(NamedTuple):
    key: Key
    size: int
    header: bytes  # the first HEADER_BYTES, if it has as many


class StorageBackend(TierBackend, Protocol):
    """A back end that outlives the server, and that `flipserve store` looks after."""

    def check(self) -> None:
        """Raise TierError, and create nothing, unless there is a store here."""

    def listing(self) -> Iterator[ListedEntry]:
        """Every entry that is really there, whatever an index says."""
