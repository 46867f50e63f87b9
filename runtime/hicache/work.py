"""What a plan's exports and loads ask of a rank's device, once their stamps have been checked."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeVar

from runtime.mem_cache.shapes import anchor_pool
from runtime.protocol.plan import Phase, Pool

T = TypeVar("T")


def kind(pool: Pool) -> Pool:
    """The store has two kinds of entry, and calls an anchor "state" whichever pool it lies in."""
    return "kv" if pool == "kv" else "state"


def by_kind(by_pool: Mapping[Pool, T]) -> dict[Pool, T]:
    """Only the pools whose contents are stored, by their kind."""
    return {kind(pool): by_pool[pool] for pool in ("kv", anchor_pool(by_pool)) if pool in by_pool}


class EntryLabel(NamedTuple):
    """What the ledger of the rank that computed a page or anchor said of it. It is stored with the
    bytes, and a rank that loads them takes its own entry from it."""

    position: int
    digest: int


@dataclass(slots=True)
class ExportWork:
    ticket: int
    pool: Pool
    indices: list[int]
    layouts: list[Phase]
    labels: list[
        EntryLabel | None
    ]  # None where this rank refused the bytes, which must not be stored


@dataclass(slots=True)
class LoadWork:
    ticket: int
    indices: dict[Pool, list[int]]  # for the parcel's last entries of each pool


class Carrier(Protocol):
    """A rank's way to the store. No call waits for the store, or runs a collective."""

    def export(self, outgoing: ExportWork) -> None:
        """Kernels launched after this may overwrite the bytes."""

    def labels(self, ticket: int, pool: Pool) -> list[EntryLabel]:
        """Of a parcel's entries, in order. Empty if this rank has no such parcel."""

    def load(self, incoming: LoadWork, phase: Phase) -> None:
        """Kernels launched after this see the bytes. Without the parcel it does nothing."""

    def finish(self, exports: int, loads: int) -> None:
        """The oldest step is done on the device, and with it so many exports and loads."""
