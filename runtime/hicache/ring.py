from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

import zmq
from torch import Tensor


@dataclass(eq=False)
class RingExtent:
    """A range of the staging ring that holds one frame until ZMQ has sent it."""

    start: int
    memory: Tensor
    sent: zmq.MessageTracker | None = None


class StagingRing:
    """A ring buffer in host memory where a rank's exports wait to be sent, oldest first."""

    def __init__(self, memory: Tensor) -> None:
        self._memory = memory
        self._held: deque[RingExtent] = deque()  # oldest first

    def take(self, sizes: Sequence[int]) -> list[RingExtent] | None:
        """Reserve an extent of each size, or return None if they do not all fit."""
        held = self._held
        while held and held[0].sent is not None and held[0].sent.done:
            held.popleft()
        taken: list[RingExtent] = []
        for size in sizes:
            if (start := self._find(size)) is None:
                for _ in taken:
                    held.pop()
                return None
            taken.append(RingExtent(start, self._memory[start : start + size]))
            held.append(taken[-1])
        return taken

    def _find(self, size: int) -> int | None:
        """Find a gap. An empty ring starts again at 0, so light traffic touches little memory."""
        gaps = [(0, len(self._memory))]
        if self._held:
            oldest, newest = self._held[0].start, self._held[-1]
            end = newest.start + len(newest.memory)
            wrapped = newest.start < oldest
            gaps = [(end, oldest)] if wrapped else [(end, len(self._memory)), (0, oldest)]
        return next((start for start, stop in gaps if stop - start >= size), None)
