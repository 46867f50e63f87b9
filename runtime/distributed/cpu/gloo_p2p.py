"""Point-to-point messages over gloo, whose own thread moves them while the rank computes."""

from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta

import torch
from torch import Tensor
from torch.distributed import Work

from runtime.distributed.cpu.checks import check_on_cpu
from runtime.distributed.cpu.gloo_setup import connect_gloo
from runtime.distributed.group import Group

# gloo insists on a timeout, but a slow peer is not a fault, and a dead one is the launcher's job.
_FOREVER = timedelta(days=3650)
_CLOSING_GRACE = timedelta(seconds=2)
_LENGTH_TAG, _BODY_TAG = range(2)


class GlooP2P:
    """Sends tensors between any two CPU ranks over gloo, which listens only while they connect.

    Each message follows its length, because gloo itself accepts a message that is too short and
    aborts the process on one that is too long.
    """

    def __init__(self, rank: int, everyone: Group, address: str) -> None:
        self._gloo = connect_gloo(rank, everyone, address)
        # A send holds its tensor, and gloo reports its end only to a caller that waits for it.
        self._sends: defaultdict[int, deque[list[Work]]] = defaultdict(deque)
        self._window = everyone.size + 2
        self._lost: set[int] = set()

    def send(self, x: Tensor, rank: int, as_bfloat16: bool) -> None:
        check_on_cpu("send", x)
        body = (x.bfloat16() if as_bfloat16 and x.dtype is torch.float32 else x).contiguous()
        parts = (torch.tensor([body.nbytes], device="cpu"), _LENGTH_TAG), (body, _BODY_TAG)
        sends = self._sends[rank]
        with self._talking_to(rank):
            if len(sends) == self._window:
                for work in sends.popleft():
                    work.wait(_FOREVER)
            sends.append([self._gloo.send([part], rank, tag) for part, tag in parts])

    def receive(self, out: Tensor, rank: int, as_bfloat16: bool) -> None:
        if not (out.is_cpu and out.is_contiguous()):
            raise ValueError("receive needs a contiguous tensor on the CPU")
        cast = as_bfloat16 and out.dtype is torch.float32
        wire = torch.empty_like(out, dtype=torch.bfloat16) if cast else out
        length = out.new_empty(1, dtype=torch.int64)
        with self._talking_to(rank):
            self._gloo.recv([length], rank, _LENGTH_TAG).wait(_FOREVER)
            if int(length) != wire.nbytes:
                self._lost.add(rank)  # the unread body would pass for the next message's
                raise ValueError(f"rank {rank} sent {int(length)} bytes, not {wire.nbytes}")
            self._gloo.recv([wire], rank, _BODY_TAG).wait(_FOREVER)
        if cast:
            out.copy_(wire)

    def close(self) -> None:
        # A peer that has gone, or that never receives, must not keep this rank from ending.
        for sends in self._sends.values():
            with suppress(RuntimeError):
                while sends:
                    for work in sends.popleft():
                        work.wait(_CLOSING_GRACE)
        self._sends.clear()
        del self._gloo

    @contextmanager
    def _talking_to(self, rank: int) -> Iterator[None]:
        lost = f"lost the connection to rank {rank}"
        if rank in self._lost:
            raise ConnectionError(lost)
        try:
            yield
        except RuntimeError as error:
            self._lost.add(rank)
            raise ConnectionError(lost) from error
