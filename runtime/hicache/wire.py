"""The messages between the ranks and the store server. Bytes travel beside them, as payload.

A cell is named by its number in the canonical order of its page or anchor.
"""

from runtime.hicache.work import EntryLabel
from runtime.protocol.plan import Phase, Pool, WireStruct

_FRAME_BYTES = 2 << 20  # far below what a secured socket accepts, and kind to a CPU's cache


def frame_cells(cell_bytes: int) -> int:
    """Return how many cells go in one frame of payload, which never splits a cell."""
    return max(1, _FRAME_BYTES // cell_bytes)


class RankCells(WireStruct, frozen=True, tag=True):
    """A rank's first message to the store server: the cells it owns in each layout, ascending."""

    rank: int
    model: bytes | None  # its identity once the weights were loaded, from each host's first rank
    cells: dict[Pool, dict[Phase, list[int]]]

    def union(self, pool: Pool) -> list[int]:
        """Return the rank's cells of all layouts, which are those that a prefetch brings it."""
        return sorted({cell for cells in self.cells[pool].values() for cell in cells})


class ExportedSlices(WireStruct, frozen=True, tag=True):
    """A rank's message with its part of one `ExportBlocks`, for the store server. The payload is
    its cells of each entry that has a label, and no frame has cells of two entries."""

    rank: int
    ticket: int
    pool: Pool
    layouts: list[Phase]
    labels: list[EntryLabel | None]


class PrefetchReceived(WireStruct, frozen=True, tag=True):
    """Tells the store server that a rank holds the whole of a prefetch."""

    rank: int
    ticket: int


FromRank = RankCells | ExportedSlices | PrefetchReceived


class PrefetchData(WireStruct, frozen=True, tag=True):
    """Brings a rank more of a prefetch: its cells of pages or the anchor, entry after entry."""

    ticket: int
    pool: Pool


class PrefetchEnd(WireStruct, frozen=True, tag=True):
    """Tells a rank that a prefetch is complete: the entries sent, as many as there are labels."""

    ticket: int
    labels: dict[Pool, list[EntryLabel]]


class PrefetchDrop(WireStruct, frozen=True, tag=True):
    """Tells a rank to drop a prefetch, complete or not. No more of it follows."""

    ticket: int


ToRank = PrefetchData | PrefetchEnd | PrefetchDrop
