"""The exports and loads that a checked plan asks of a rank's store connector."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from runtime.mem_cache.shapes import anchor_pool
from runtime.protocol.plan import Phase, Pool

T = TypeVar("T")


def kind(pool: Pool) -> Pool:
    """Return a pool's kind of store entry. An anchor's is "state" whichever pool it lies in."""
    return "kv" if pool == "kv" else "state"


def by_kind(by_pool: Mapping[Pool, T]) -> dict[Pool, T]:
    """Keep only the pools whose contents are stored, keyed by their kind of entry."""
    return {kind(pool): by_pool[pool] for pool in ("kv", anchor_pool(by_pool)) if pool in by_pool}


class EntryLabel(NamedTuple):
    """The position and token digest of a stored page or anchor, from the ledger of the rank that
    computed it. A rank that loads the bytes makes its own ledger entry from it."""

    position: int
    digest: int


@dataclass(slots=True)
class ExportWork:
    """Pages or anchors that a step copies from one pool to the page store."""

    ticket: int
    pool: Pool
    indices: list[int]
    layouts: list[Phase]
    labels: list[
        EntryLabel | None
    ]  # None where this rank refused the bytes, which must not be stored


@dataclass(slots=True)
class LoadWork:
    """The pages and anchor slot that a step fills from one prefetch."""

    ticket: int
    indices: dict[Pool, list[int]]  # for the prefetch's last entries of each pool
