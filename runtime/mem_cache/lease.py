from collections.abc import Sequence
from enum import IntEnum

from runtime.mem_cache.allocator import Block
from runtime.mem_cache.radix import PrefixCache


class Favour(IntEnum):
    """A lease's weight against eviction. The block whose leases weigh the least goes first."""

    NONE = 0
    EXPECTED = 1  # a next turn will probably read it
    AWAITED = 2  # a request in the queue will


class Lease:
    """A session's claim on a cached prefix. Its blocks are never dead, and may be favoured.

    It holds nothing, so it cannot keep a request from running: its blocks can still be evicted.
    """

    def __init__(self, cache: PrefixCache) -> None:
        self.blocks: list[Block] = []  # each before the pages that lead to it
        self.favour = Favour.NONE
        self._cache = cache

    def cover(self, pages: Sequence[Block], anchors: Sequence[Block], favour: Favour) -> None:
        """Lease these cached blocks in place of the earlier ones."""
        self._replace([*anchors, *reversed(pages)], favour)

    def set_favour(self, favour: Favour) -> None:
        if favour != self.favour:
            self._replace(self.blocks, favour)

    def end(self) -> None:
        self._replace([], Favour.NONE)

    def forget_evicted(self) -> None:
        """Let go of evicted blocks. Pages go from the last one on."""
        last_page = next((block for block in self.blocks if block.pool == "kv"), None)
        if last_page is not None and last_page.node is None:
            self.blocks = [block for block in self.blocks if block.node is not None]

    def _replace(self, blocks: list[Block], favour: Favour) -> None:
        earlier, before, pools = self.blocks, int(self.favour), self._cache.pools
        self.blocks, self.favour = [block for block in blocks if block.node is not None], favour
        for block in self.blocks:
            if not block.sessions:
                pools[block.pool].idle.discard(block)
            if favour and not block.favour:
                pools[block.pool].favoured += 1
            block.sessions += 1
            block.favour += favour
        for block in earlier:
            if block.node is None:
                continue
            block.sessions -= 1
            block.favour -= before
            if not block.sessions:
                pools[block.pool].idle.touch(block)
            if before and not block.favour:
                pools[block.pool].favoured -= 1
            if before and not block.users:
                self._cache.rescore(block)
