"""A rank's matrices for its layouts, at addresses that never change.

One layout fills the arena from the bottom and the other from the top, each in the order of use.
If the arena is smaller than both together, their last parts overlap:

    prefill layout   embedding  0  1  2  3  4  5 ->
    decode layout                      <- head  7  6  5  4  3  2  1  0  embedding
                                       |-overlap-|

Each layout's version of the overlap is kept in pinned host memory, and a flip copies it back while
the step's first layers, which are resident, already run.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TypeVar

from torch import Tensor

from runtime.devices.interface import Device, Event
from runtime.models.shard import PlaceWeights, WeightGroup
from runtime.protocol.plan import Phase

T = TypeVar("T")

_ALIGNMENT = 256  # what a GPU's own allocator guarantees, and matrix libraries count on
# torch rounds pinned memory up to a power of two, which pieces of this size do not suffer from.
_PIECE = 32 << 20

_Copy = tuple[Tensor, Tensor]  # in the arena, and on the host


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


class WeightRefill:
    """The weight copies from host to arena that the first step after a flip must wait for."""

    def __init__(self, device: Device, pieces: Mapping[WeightGroup, list[_Copy]]) -> None:
        self.bytes = sum(len(target) for part in pieces.values() for target, _ in part)
        self._device = device
        self._pending: dict[WeightGroup, list[Event]] = {}
        self._start: tuple[Event, Event] | None = None
        self._stalls: list[tuple[Event, Event]] = []
        if pieces:
            began = device.mark()
            for part, each in pieces.items():
                self._pending[part] = [device.copy(*piece) for piece in each]
            self._start = began, device.mark()

    def wait(self, part: WeightGroup) -> None:
        """Make the kernels launched from now on wait until this part is refilled."""
        if part in self._pending:
            began = self._device.mark()
            for copied in self._pending.pop(part):
                copied.wait()
            self._stalls.append((began, self._device.mark()))

    def wait_for_all(self) -> None:
        for part in list(self._pending):
            self.wait(part)

    def stalled_seconds(self) -> float:
        """Return how long kernels waited for copies. Call it once the step is done."""
        return sum(ended.seconds_since(began) for began, ended in self._stalls)

    def exposed_seconds(self) -> float:
        """Return the stalls plus the time to start the copies, which on a CPU is to make them."""
        starting = self._start[1].seconds_since(self._start[0]) if self._start else 0.0
        return starting + self.stalled_seconds()


class Arena:
    """One rank's device memory for both layouts' weights, which overlap where they do not fit."""

    def __init__(
        self, device: Device, matrices: Mapping[Phase, Sequence[int]], swapped: float
    ) -> None:
        """`matrices`: the bytes of each. `swapped`: the share of the smaller layout that the other
        one overlaps."""
        sizes = {phase: sum(map(_aligned, each)) for phase, each in matrices.items()}
        overlap = _aligned(int(swapped * min(sizes.values()))) if len(sizes) > 1 else 0
        self.swapped_bytes = overlap
        self.memory = device.reserve(sum(sizes.values()) - overlap)
        self._device = device
        self._sizes = sizes
        self._lower = next(iter(sizes))
        self._overlap = range(sizes[self._lower] - overlap, sizes[self._lower])
        self._taken = dict.fromkeys(sizes, 0)
        self._spans: dict[Phase, dict[WeightGroup, range]] = {phase: {} for phase in sizes}
        self._pieces: dict[Phase, dict[WeightGroup, list[_Copy]]] = {phase: {} for phase in sizes}
        self._held = self._lower

    def load(self, phase: Phase, write: Callable[[PlaceWeights], T]) -> T:
        """Load a layout: `write` places its matrices in the order of their use, and fills them."""
        result = write(partial(self._take, phase))
        assert self._taken[phase] == self._sizes[phase], "the kernels took less than they said"
        for part, span in self._spans[phase].items():
            start, stop = max(span.start, self._overlap.start), min(span.stop, self._overlap.stop)
            if start < stop:
                pieces = self.memory[start:stop].split(_PIECE)
                self._pieces[phase][part] = [(piece, self._save(piece)) for piece in pieces]
        self._held = phase
        return result

    def refill(self, phase: Phase) -> WeightRefill:
        """Start copying a layout's overlap back, after the kernels launched so far, which may read
        the other layout. The caller must have waited for all of the last refill."""
        stale, self._held = phase != self._held, phase
        return WeightRefill(self._device, self._pieces[phase] if stale else {})

    def _take(self, phase: Phase, part: WeightGroup, size: int) -> Tensor:
        start, stop = self._taken[phase], self._taken[phase] + _aligned(size)
        assert stop <= self._sizes[phase], "the kernels took more than they said"
        self._taken[phase] = stop
        if phase != self._lower:
            start, stop = len(self.memory) - stop, len(self.memory) - start
        span = self._spans[phase].get(part, range(start, stop))
        self._spans[phase][part] = range(min(span.start, start), max(span.stop, stop))
        return self.memory[start : start + size].zero_()

    def _save(self, piece: Tensor) -> Tensor:
        saved = self._device.pinned(len(piece))
        self._device.copy(saved, piece).synchronize()
        return saved
