"""What a back end of the page store does. It holds bytes under keys, and reads none of them.

Each evicts what was used longest ago. A chain is always used as a whole and from its end, so a
page counts as used later than every page and anchor that needs it, and outlives them.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from runtime.hicache.format import Key, anchor_key


class TierError(Exception):
    """A back end of the page store has failed, for now. The message holds no password."""


class ChainLink(NamedTuple):
    """The key of one page or anchor of a stored prefix."""

    key: Key
    is_page: bool


@dataclass(frozen=True)
class EntryChain:
    """The keys of a prefix's pages and anchors, which a tier marks as used together."""

    pages: Sequence[Key]  # from the prefix's first page on, whichever of them are being written
    anchors: Sequence[int] = ()  # the length in pages at which each lies

    def links(self) -> list[ChainLink]:
        """List the pages and anchors, each after all that it needs."""
        links, anchors = [], set(self.anchors)
        for length, key in enumerate(self.pages, start=1):
            links.append(ChainLink(key, True))
            if length in anchors:
                links.append(ChainLink(anchor_key(key), False))
        return links


def admit(
    links: Sequence[ChainLink], held: Mapping[Key, int], offered: Mapping[Key, memoryview], cap: int
) -> tuple[dict[Key, int], int]:
    """Choose what a `put` keeps: the links' sizes in order, and how many leading pages they make.

    `held` has the size of each link that the tier holds. The rest of the tier can be evicted, so
    only the chain itself has to fit. Links beyond a missing page are of no use until it is back,
    so they are not kept: they stay as old as they were.
    """
    kept: dict[Key, int] = {}
    pages = total = 0
    for key, is_page in links:
        size = held[key] if key in held else len(offered[key]) if key in offered else None
        if size is not None and total + size <= cap:
            kept[key] = size
            total += size
            pages += is_page
        elif is_page:
            break
    return kept, pages


class TierUsage(NamedTuple):
    """How much a tier of the page store holds."""

    entries: int
    bytes: int


class PutResult(NamedTuple):
    """What a back end's `put` wrote and evicted, and what it holds afterwards."""

    pages: int  # how many of the chain's leading pages are held now
    written: int  # entries
    evicted: int
    usage: TierUsage  # of the whole tier, afterwards


class TierBackend(Protocol):
    """A key-value store with a size cap, which holds the entries of one tier of the page store.

    Any thread may call any method. A fault raises TierError or OSError within a bounded time.
    """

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
    """One entry in the listing of a storage back end."""

    key: Key
    size: int
    header: bytes  # the first HEADER_BYTES, if it has as many


class StorageBackend(TierBackend, Protocol):
    """A tier back end that outlives the server, and that `flipserve store` can check and list."""

    def check(self) -> None:
        """Raise TierError, and create nothing, unless there is a store here."""

    def listing(self) -> Iterator[ListedEntry]:
        """Yield every entry that is really there, whatever an index says."""
