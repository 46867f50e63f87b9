"""What the ranks and the keeper say to each other. Bytes travel beside a message, as its payload.

A cell is named by its number in the canonical order of its page or anchor.
"""

from runtime.hicache.work import EntryLabel
from runtime.protocol.plan import Phase, Pool, WireStruct

_FRAME_BYTES = 2 << 20  # far below what a secured socket accepts, and kind to a CPU's cache


def frame_cells(cell_bytes: int) -> int:
    """The most cells in one frame of payload, which never splits a cell."""
    return max(1, _FRAME_BYTES // cell_bytes)


class RankCells(WireStruct, frozen=True, tag=True):
    """A rank's first message: the cells that it owns in each layout, ascending."""

    rank: int
    model: bytes | None  # its identity once the weights were loaded, from each host's first rank
    cells: dict[Pool, dict[Phase, list[int]]]

    def union(self, pool: Pool) -> list[int]:
        """The cells of the rank's parcels."""
        return sorted({cell for cells in self.cells[pool].values() for cell in cells})


class ExportedSlices(WireStruct, frozen=True, tag=True):
    """A rank's part of one `ExportBlocks`. The payload is its cells of each entry that has a label, and no
    frame has cells of two entries."""

    rank: int
    ticket: int
    pool: Pool
    layouts: list[Phase]
    labels: list[EntryLabel | None]


class PrefetchReceived(WireStruct, frozen=True, tag=True):
    """The rank holds the whole of a sealed parcel."""

    rank: int
    ticket: int


FromRank = RankCells | ExportedSlices | PrefetchReceived


class PrefetchData(WireStruct, frozen=True, tag=True):
    """The payload continues a parcel's pages or its anchor: the rank's cells, entry after entry."""

    ticket: int
    pool: Pool


class PrefetchEnd(WireStruct, frozen=True, tag=True):
    """Ends a parcel, which is as many of the entries sent as there are labels."""

    ticket: int
    labels: dict[Pool, list[EntryLabel]]


class PrefetchDrop(WireStruct, frozen=True, tag=True):
    """Drop a parcel, sealed or not. No more of it follows."""

    ticket: int


ToRank = PrefetchData | PrefetchEnd | PrefetchDrop
