from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import Tensor

from runtime.executor.work import Chunk, SequenceState
from runtime.layout import Layout
from runtime.mem_cache.pool import BytePool
from runtime.protocol.plan import Phase, Pool

_PIECE_BYTES = 4 << 20  # summed at a time, to bound the temporaries


class NoCanary:
    """The canary that is off: it keeps no checksums of pages and slots, and finds no corruption."""

    def beside(self, pool: Pool) -> list[Tensor]:
        """Return the tensors that it keeps per cell, which must move with the cells."""
        return []

    def corrupt(self, pool: Pool, indices: Iterable[int], phase: Phase) -> list[int]:
        """Return the indices whose bytes are not what was last written."""
        return []

    def reads(self, chunks: list[Chunk]) -> Iterable[tuple[Pool, Iterable[int], SequenceState]]:
        """List what to verify before these chunks run, and who reads it."""
        return ()

    def record(self, pool: Pool, indices: Iterable[int], phase: Phase) -> None:
        """Take the checksums of pages or slots that have been written."""

    def record_chunks(self, chunks: list[Chunk], phase: Phase) -> None:
        """Take the checksums of all that these chunks wrote."""


class ChecksumCanary(NoCanary):
    """Finds corrupt pages and slots by checksums, taken at each write and verified at each read.

    There is one per cell, and a move carries them along with the cells, so a checksum taken in one
    layout is verified in the other by whichever rank the cell has reached. On a GPU, verifying
    makes the host wait for the device.
    """

    def __init__(
        self,
        pools: dict[Pool, BytePool],
        layouts: Mapping[Phase, Layout],
        rank: int,
        page_size: int,
    ) -> None:
        self._pools = pools
        self._device = pools["kv"].memory.device
        self._page_size = page_size
        self._cells = {
            (name, phase): len(layout.cells(pool.shape.axis, rank))
            for name, pool in pools.items()
            for phase, layout in layouts.items()
        }
        # [capacity, cells, 8 bytes]: the shape of a pool, so that it moves and copies like one.
        self._sums = {
            name: torch.zeros(*pool.memory.shape[:2], 8, dtype=torch.uint8, device=self._device)
            for name, pool in pools.items()
        }
        # Odd factors, so that any changed word changes the sum; distinct, so that a swap does.
        words = max(pool.shape.cell_bytes for pool in pools.values()) // 4
        factors = torch.randint(1 << 62, (words,), generator=torch.Generator().manual_seed(0))
        self._factors = (factors | 1).to(self._device)

    def beside(self, pool: Pool) -> list[Tensor]:
        return [self._sums[pool]]

    def corrupt(self, pool: Pool, indices: Iterable[int], phase: Phase) -> list[int]:
        found = []
        for piece, sums in self._checksums(pool, indices, phase):
            stored = self._sums[pool].view(torch.int64)[piece, : sums.shape[1], 0]
            found += piece[(stored != sums).any(1)].tolist()
        return found

    def reads(self, chunks: list[Chunk]) -> Iterator[tuple[Pool, Iterable[int], SequenceState]]:
        for chunk in chunks:
            sequence = chunk.sequence
            yield "kv", sequence.pages[: -(-chunk.start // self._page_size)], sequence
            if sequence.slot is not None and chunk.start:
                yield "state", [sequence.slot.index], sequence

    def record_chunks(self, chunks: list[Chunk], phase: Phase) -> None:
        for chunk in chunks:
            sequence, size = chunk.sequence, self._page_size
            last = (chunk.start + len(chunk.tokens) - 1) // size
            self.record("kv", sequence.pages[chunk.start // size : last + 1], phase)
            self.record("state", chunk.slots, phase)

    def record(self, pool: Pool, indices: Iterable[int], phase: Phase) -> None:
        for piece, sums in self._checksums(pool, indices, phase):
            self._sums[pool].view(torch.int64)[piece, : sums.shape[1], 0] = sums

    def _checksums(
        self, pool: Pool, indices: Iterable[int], phase: Phase
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Yields (indices, [indices, cells])."""
        if not (cells := self._cells.get((pool, phase))):  # a dense model has no state pool
            return
        words = self._pools[pool].memory.view(torch.int32)[:, :cells]
        every = torch.tensor(list(indices), dtype=torch.int64, device=self._device)
        for piece in every.split(max(1, _PIECE_BYTES // words[0].nbytes)):
            yield piece, (words[piece] * self._factors[: words.shape[2]]).sum(-1)
