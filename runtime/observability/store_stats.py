from dataclasses import dataclass, field
from typing import Literal

StoreTier = Literal["host", "storage"]


@dataclass
class TierStats:
    """The size and the counters of one tier of the page store."""

    bytes: int = 0
    entries: int = 0
    capacity_bytes: int = 0
    reads: int = 0
    writes: int = 0
    errors: int = 0
    damaged_entries: int = 0


@dataclass
class StoreStats:
    """The page store's statistics, for `/metrics`."""

    tiers: dict[StoreTier, TierStats] = field(default_factory=dict)  # those that are on
    reads_given_up: int = 0
    writes_given_up: int = 0
    dropped_frames: int = 0  # at the store server's sockets
