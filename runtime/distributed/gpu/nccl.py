"""Tensors between ranks that each have a GPU of their own.

NCCL's rules are stricter than gloo's. Every call, a send too, holds the GPU until its peers make
the matching call, and calls on two communicators must never be outstanding together. So a send
runs beside the kernels that follow it, but is awaited before this rank's next call of any kind.
"""

from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from runtime.distributed.group import Group, SoloGroup

# A rank that hangs is the watchdog's to find. This only has to outlast a slow peer's boot.
_TIMEOUT = timedelta(hours=24)


class NcclGroup:
    """A tensor group's collectives over NCCL."""

    def __init__(self, handle: Any, size: int, await_send: Callable[[], None]) -> None:
        self.size = size
        self._handle = handle
        self._await_send = await_send

    def all_reduce(self, x: Tensor) -> None:
        self._await_send()
        dist.all_reduce(x, group=self._handle)

    def all_gather(self, x: Tensor) -> Tensor:
        self._await_send()
        out = x.new_empty(self.size, *x.shape)
        dist.all_gather(list(out.unbind()), x.contiguous(), group=self._handle)
        return out


class NcclTransport:
    """Carries tensors over NCCL, between ranks that each have a GPU of their own."""

    def __init__(
        self,
        store: dist.Store,
        rank: int,
        size: int,
        stages: Iterable[range],
        activations: torch.dtype,
        backend: str = "nccl",
    ) -> None:
        """`stages` are those of both layouts, in the same order on every rank. A communicator
        connects at its first use, which is in the warm-up at boot."""
        self.rank = rank
        # The residual stream is float32, and can pass 65,504, where float16 ends.
        self._wire_dtype = torch.float32 if activations is torch.float32 else torch.bfloat16
        self._sending: tuple[Any, Tensor] | None = None
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=_TIMEOUT)
        self._groups: dict[range, Group] = {}
        for members in dict.fromkeys(stages):
            if len(members) == 1:
                self._groups[members] = SoloGroup()
                continue
            # Every rank joins in making every group. The group of all exists already.
            handle = dist.new_group(list(members), _TIMEOUT) if len(members) < size else None
            self._groups[members] = NcclGroup(handle, len(members), self._await_send)

    def group(self, members: range) -> Group:
        return self._groups[members]

    def send(self, x: Tensor, rank: int) -> None:
        self._await_send()
        wire = x.to(self._wire_dtype)
        self._sending = dist.isend(wire, rank), wire

    def receive(self, out: Tensor, rank: int) -> None:
        self._await_send()
        wire = torch.empty_like(out, dtype=self._wire_dtype)
        dist.recv(wire, rank)
        out.copy_(wire)

    def all_to_all(
        self, send: Tensor, send_bytes: list[int], receive: Tensor, receive_bytes: list[int]
    ) -> None:
        self._await_send()
        dist.all_to_all_single(receive, send, receive_bytes, send_bytes)

    def before_replay(self) -> None:
        self._await_send()

    def _await_send(self) -> None:
        """Make the stream, not the host, wait for the last send."""
        if self._sending is not None:
            self._sending[0].wait()
            self._sending = None
