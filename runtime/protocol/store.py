"""What the leader and the keeper of the page store say to each other.

The keeper answers each `FetchRequest` and each `SaveRequest` exactly once and within a bounded time, whatever a
tier or a rank does, so the leader needs no timer. Lengths are in pages.
"""

from typing import Literal

from runtime.protocol.plan import WireStruct

Tier = Literal["device", "host", "storage"]


class TokenPrefix(WireStruct, frozen=True):
    salt: str
    tokens: bytes  # whole pages of little-endian int32


class FetchRequest(WireStruct, frozen=True, tag=True):
    """Bring every rank the longest stored part of a prefix, if that is longer than `hit`."""

    ticket: int
    prefix: TokenPrefix
    hit: int  # what the device could resume from
    held: int  # pages that the device has: more than `hit` where it lacks an anchor
    token_seconds: float  # what recomputing costs


class FetchReply(WireStruct, frozen=True, tag=True):
    """Every rank holds a parcel: the pages from `held` to `end`, which may be none, and on a hybrid
    the anchor at `end`. It stays until a `LoadPrefetch` or a `DiscardPrefetch`. With `end` 0 there is no parcel."""

    ticket: int
    end: int = 0
    from_storage: int = 0  # how much of the way from `hit` to `end` the host tier could not give


class DiscardPrefetch(WireStruct, frozen=True, tag=True):
    """No plan will load this parcel. If its `FetchRequest` is still open, the read stops, and whatever
    the answer says, there is no parcel."""

    ticket: int


class SaveRequest(WireStruct, frozen=True, tag=True):
    """Says what the `ExportBlocks`s with this ticket are, in the order of their stamps, and marks the
    whole prefix as used. With neither pages nor anchors it does only that."""

    ticket: int
    prefix: TokenPrefix
    pages: list[int]  # counted from 0
    anchors: list[int]  # the length at which each lies


class SaveReply(WireStruct, frozen=True, tag=True):
    """The entries are written or given up, and their staging is free."""

    ticket: int
    lacking: int | None = None  # the prefix's first page that the store has lost, if any


ToStore = FetchRequest | DiscardPrefetch | SaveRequest
FromStore = FetchReply | SaveReply
