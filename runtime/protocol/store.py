"""What the leader and the store server say to each other. Lengths are in pages.

The server answers each `FetchRequest` and `SaveRequest` exactly once and within a bounded time,
whatever a tier or a rank does, so the leader needs no timer.
"""

from typing import Literal

from runtime.protocol.plan import WireStruct

Tier = Literal["device", "host", "storage"]


class TokenPrefix(WireStruct, frozen=True):
    """The tokens and cache salt that identify a prefix in the page store."""

    salt: str
    tokens: bytes  # whole pages of little-endian int32


class FetchRequest(WireStruct, frozen=True, tag=True):
    """Asks the store to prefetch a prefix's longest stored part to all ranks, if it beats `hit`."""

    ticket: int
    prefix: TokenPrefix
    hit: int  # what the device could resume from
    held: int  # pages that the device has: more than `hit` where it lacks an anchor
    token_seconds: float  # what recomputing costs


class FetchReply(WireStruct, frozen=True, tag=True):
    """Says that every rank holds a prefetch, or with `end` 0 that there is none.

    It is the pages from `held` to `end`, which may be none, and on a hybrid the anchor at `end`. It
    stays until a `LoadPrefetch` or a `DiscardPrefetch`.
    """

    ticket: int
    end: int = 0
    from_storage: int = 0  # how much of the way from `hit` to `end` the host tier could not give


class DiscardPrefetch(WireStruct, frozen=True, tag=True):
    """Tells the store that no plan will load a prefetch. If the fetch is still open, the read
    stops, and there is no prefetch whatever the reply says."""

    ticket: int


class SaveRequest(WireStruct, frozen=True, tag=True):
    """Asks the store to save the blocks exported under this ticket, and mark the prefix as used.
    `pages` and `anchors` are in the order of the stamps, and may both be empty."""

    ticket: int
    prefix: TokenPrefix
    pages: list[int]  # counted from 0
    anchors: list[int]  # the length at which each lies


class SaveReply(WireStruct, frozen=True, tag=True):
    """Says that a save's entries are written or given up, and that their staging is free."""

    ticket: int
    lacking: int | None = None  # the prefix's first page that the store has lost, if any


ToStore = FetchRequest | DiscardPrefetch | SaveRequest
FromStore = FetchReply | SaveReply
