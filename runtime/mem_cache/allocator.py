from typing import TYPE_CHECKING

from msgspec import Struct

from runtime.protocol.plan import Phase, Pool, Stamp

if TYPE_CHECKING:
    from runtime.mem_cache.radix import RadixNode


class Block(Struct, eq=False, gc=False):
    """One KV page or state slot in the leader's accounts, from its claim until it is free again."""

    pool: Pool
    index: int
    generation: int
    layout: Phase | None = None  # None until something is written
    users: int = 1  # attempts that hold it
    node: "RadixNode | None" = None  # where the cache holds it
    stored: bool = False  # sent to the page store, or loaded from it

    def blank_stamp(self) -> Stamp:
        return Stamp(self.index, self.generation)

    def stamp(self, position: int, digest: int) -> Stamp:
        return Stamp(self.index, self.generation, self.layout, position, digest)


class BlockAllocator:
    """Allocates one pool's pages or slots by reference count: each is free, cached or active."""

    def __init__(self, pool: Pool, capacity: int) -> None:
        self.pool = pool
        self.capacity = capacity
        # A stack: what was freed last is reused first, while its memory is still resident.
        self.free = list(reversed(range(capacity)))
        self.blocks: dict[int, Block] = {}
        self.cached = 0  # held by the cache alone
        self._generation = 0

    @property
    def available(self) -> int:
        """The number of blocks that are free, or can be had by eviction."""
        return len(self.free) + self.cached

    def counts(self) -> tuple[int, int, int]:
        """Count the free, the cached and the active blocks."""
        return len(self.free), self.cached, self.capacity - self.available

    def find(self, index: int, generation: int) -> Block | None:
        block = self.blocks.get(index)
        return block if block is not None and block.generation == generation else None

    def claim(self) -> Block:
        self._generation += 1
        block = Block(self.pool, self.free.pop(), self._generation)
        self.blocks[block.index] = block
        return block

    def hold(self, block: Block) -> None:
        if block.users == 0:
            self.cached -= 1
        block.users += 1

    def release(self, block: Block) -> None:
        block.users -= 1
        if block.users == 0:
            if block.node is None:
                self._free(block)
            else:
                self.cached += 1

    def uncache(self, block: Block) -> None:
        block.node = None
        if block.users == 0:
            self.cached -= 1
            self._free(block)

    def _free(self, block: Block) -> None:
        del self.blocks[block.index]
        self.free.append(block.index)
