import mmap
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property

import psutil
import torch
from torch import Tensor

from runtime.devices.cgroup import memory_headroom
from runtime.devices.interface import Event
from runtime.devices.tape import Tape, TapeWorkspace


class CpuEvent:
    """An `Event` on the CPU: a timestamp, since the work is always done already."""

    def __init__(self) -> None:
        self._time = time.perf_counter()

    def wait(self) -> None:
        pass

    def done(self) -> bool:
        return True

    def synchronize(self) -> None:
        pass

    def seconds_since(self, earlier: "CpuEvent") -> float:
        return self._time - earlier._time


class CpuDevice:
    """The host as a `Device`, where everything is done by the time its call returns."""

    target = torch.device("cpu")
    identity = "cpu"
    asynchronous = False

    def memory(self) -> tuple[int, int]:
        """Report the free memory as the total too, since other programs use the rest."""
        free = psutil.virtual_memory().available
        if (headroom := memory_headroom()) is not None:
            free = min(free, headroom)
        return free, free

    def reserve(self, size: int) -> Tensor:
        """Map zeroed bytes, which become resident as they are used, in huge pages if allowed."""
        if size == 0:
            return torch.empty(0, dtype=torch.uint8)
        region = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        with suppress(AttributeError, OSError):
            region.madvise(mmap.MADV_HUGEPAGE)
        return torch.frombuffer(region, dtype=torch.uint8)

    def pinned(self, size: int) -> Tensor:
        return torch.zeros(size, dtype=torch.uint8)

    def pin(self, memory: Tensor) -> None:
        pass

    def copy(self, target: Tensor, source: Tensor) -> Event:
        target.copy_(source)
        return CpuEvent()

    def mark(self) -> Event:
        return CpuEvent()

    def capture(self, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
        return Tape(step, self._workspace)

    @cached_property
    def _workspace(self) -> TapeWorkspace:
        return TapeWorkspace()
