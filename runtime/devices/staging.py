"""Buffers between the host and the device, none of them reused before its copy is done."""

from collections import deque
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from runtime.devices.interface import Device, Event


class UploadBuffer:
    """Copies the host's bytes, through pinned memory, to one fixed place on the device."""

    def __init__(self, device: Device, size: int, depth: int = 2) -> None:
        """The host may run `depth` uploads ahead of the device before it has to wait."""
        self.buffer = device.reserve(size)
        self._device = device
        pinned = [device.pinned(size) for _ in range(depth)]
        self._pinned: deque[tuple[Tensor, np.ndarray, Event | None]] = deque(
            (each, each.numpy(), None) for each in pinned
        )

    def open(self) -> np.ndarray:
        """Return the bytes to fill before `send`: one of `depth` arrays, which take turns."""
        _, array, copied = self._pinned[0]
        if copied is not None:
            copied.synchronize()
        return array

    def send(self, size: int) -> None:
        """Upload the open bytes. Kernels launched earlier see the old ones, later ones the new."""
        pinned, array, _ = self._pinned.popleft()
        copied = self._device.copy(self.buffer[:size], pinned[:size])
        copied.wait()
        self._pinned.append((pinned, array, copied))


@dataclass(frozen=True)
class Download:
    """A device-to-host copy that may still be under way."""

    copied: Event
    _target: Tensor
    _source: Tensor  # kept, so that its memory is not handed out again during the copy

    def read(self) -> Tensor:
        self.copied.synchronize()
        return self._target


class DownloadBuffer:
    """Copies tensors from the device into pinned buffers that take turns. A download must be read
    before `depth` more have been started."""

    def __init__(self, device: Device, size: int, depth: int = 2) -> None:
        self._device = device
        self._pinned = deque(device.pinned(size) for _ in range(depth))

    def start(self, source: Tensor) -> Download:
        """Start copying `source`, which is contiguous and is not written again."""
        if not self._device.asynchronous:
            return Download(self._device.mark(), source, source)
        self._pinned.rotate()
        target = self._pinned[0][: source.nbytes].view(source.dtype).view(source.shape)
        return Download(self._device.copy(target, source), target, source)
