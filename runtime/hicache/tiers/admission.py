"""Which entries of a `put` a tier takes."""

from collections.abc import Mapping, Sequence

from runtime.hicache.format import Key
from runtime.hicache.tiers.interface import ChainLink


def admit(
    links: Sequence[ChainLink], held: Mapping[Key, int], offered: Mapping[Key, memoryview], cap: int
) -> tuple[dict[Key, int], int]:
    """The sizes of the links to keep, in order, and how many leading pages they make.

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
