"""Tensors between ranks that share a GPU, which NCCL refuses: through pinned host memory.

The host waits for the device at every exchange, so this is for running and testing real flips on
one card, and its collectives cannot be captured in a graph.
"""

import torch
from torch import Tensor

from runtime.devices.interface import Device, Event
from runtime.distributed.group import Group, SoloGroup
from runtime.distributed.transport import Transport


class _Stairs:
    """Two pinned buffers, one for each way, that grow to the largest message."""

    def __init__(self, device: Device, size: int) -> None:
        self._device = device
        self._down, self._up = device.pinned(size), device.pinned(size)
        self._uploaded: Event = device.mark()

    def down(self, x: Tensor) -> Tensor:
        if x.nbytes > len(self._down):
            self._down = self._device.pinned(x.nbytes)
        host = _like(self._down, x)
        self._device.copy(host, x.contiguous()).synchronize()
        return host

    def landing(self, out: Tensor) -> Tensor:
        """A host tensor like `out`, to fill and pass to `up`."""
        self._uploaded.synchronize()
        if out.nbytes > len(self._up):
            self._up = self._device.pinned(out.nbytes)
        return _like(self._up, out)

    def up(self, out: Tensor, landing: Tensor) -> None:
        self._uploaded = self._device.copy(out, landing)
        self._uploaded.wait()


def _like(buffer: Tensor, x: Tensor) -> Tensor:
    return buffer[: x.nbytes].view(x.dtype).view(x.shape)


class StagedGroup:
    def __init__(self, host: Group, stairs: _Stairs) -> None:
        self.size = host.size
        self._host = host
        self._stairs = stairs

    def all_reduce(self, x: Tensor) -> None:
        total = self._stairs.down(x).to(torch.float32)
        self._host.all_reduce(total)
        self._stairs.up(x, self._stairs.landing(x).copy_(total))

    def all_gather(self, x: Tensor) -> Tensor:
        gathered = self._host.all_gather(self._stairs.down(x))
        out = x.new_empty(gathered.shape)
        self._stairs.up(out, self._stairs.landing(out).copy_(gathered))
        return out


class StagedTransport:
    def __init__(self, host: Transport, device: Device, move_bytes: int) -> None:
        """`move_bytes` is the mover's largest message, so that a flip allocates nothing."""
        self.rank = host.rank
        self._host = host
        self._stairs = _Stairs(device, move_bytes)

    def group(self, members: range) -> Group:
        if len(members) == 1:
            return SoloGroup()
        return StagedGroup(self._host.group(members), self._stairs)

    def send(self, x: Tensor, rank: int) -> None:
        self._host.send(self._stairs.down(x).clone(), rank)

    def receive(self, out: Tensor, rank: int) -> None:
        landing = self._stairs.landing(out)
        self._host.receive(landing, rank)
        self._stairs.up(out, landing)

    def all_to_all(
        self, send: Tensor, send_bytes: list[int], receive: Tensor, receive_bytes: list[int]
    ) -> None:
        landing = self._stairs.landing(receive)
        self._host.all_to_all(self._stairs.down(send), send_bytes, landing, receive_bytes)
        self._stairs.up(receive, landing)

    def before_replay(self) -> None:
        raise AssertionError("a staged collective cannot be in a graph")
