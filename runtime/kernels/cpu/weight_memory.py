"""Memory for the matrices that are given no `Allocate`."""

import mmap
from contextlib import suppress

import torch
from torch import Tensor

from runtime.kernels.cpu.target import CACHE_LINE
from runtime.kernels.cpu.thread_pool import round_up

_HUGE_PAGE = 2 << 20
_REGION = 256 << 20


class WeightMemory:
    """Allocates zeroed memory for weights on huge pages, many small matrices to a region.

    A region costs only what is written, and is unmapped when its last tensor goes.
    """

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def take(self, count: int) -> Tensor:
        size = round_up(count, CACHE_LINE)
        if size > len(self._free):
            region = mmap.mmap(-1, max(size, _REGION) + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
            with suppress(AttributeError, OSError):  # only some Linux kernels have them
                region.madvise(mmap.MADV_HUGEPAGE)
            memory = torch.frombuffer(region, dtype=torch.uint8)
            self._free = memory[-memory.data_ptr() % _HUGE_PAGE :]
        taken, self._free = self._free[:size], self._free[size:]
        return taken[:count]
