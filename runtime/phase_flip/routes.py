"""Where each cell of a page or slot goes when it changes layout."""

from dataclasses import dataclass

from runtime.layout import Axis, Layout


@dataclass(frozen=True)
class MoveRoutes:
    """The cells that one rank sends to and receives from each peer in a move, by position.

    `sends[b]` on rank a lists the same cells, in the same order, as `receives[a]` on rank b. A
    rank's route to itself holds only the cells whose position changes.
    """

    sends: tuple[tuple[int, ...], ...]
    receives: tuple[tuple[int, ...], ...]


def plan_routes(source: Layout, target: Layout, axis: Axis, rank: int) -> MoveRoutes:
    before, after = source.addresses(axis), target.addresses(axis)
    sends: list[list[int]] = [[] for _ in range(source.ranks)]
    receives: list[list[int]] = [[] for _ in range(source.ranks)]
    for cell in sorted(before):
        if before[cell] == after[cell]:
            continue
        (sender, old), (receiver, new) = before[cell], after[cell]
        if sender == rank:
            sends[receiver].append(old)
        if receiver == rank:
            receives[sender].append(new)
    return MoveRoutes(tuple(map(tuple, sends)), tuple(map(tuple, receives)))


def crossing_cells(source: Layout, target: Layout, axis: Axis) -> int:
    """Count the cells of one page or slot that change rank, the same in both directions."""
    before, after = source.addresses(axis), target.addresses(axis)
    return sum(before[cell][0] != after[cell][0] for cell in before)
