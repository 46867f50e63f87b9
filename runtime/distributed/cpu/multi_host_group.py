"""A group whose members are on several hosts."""

import socket
from collections.abc import Mapping
from functools import partial

import numpy as np
from torch import Tensor

from runtime.devices.tape import run_and_note
from runtime.distributed.cpu import cross_host
from runtime.distributed.cpu.checks import check_counts, check_on_cpu, check_summable
from runtime.distributed.cpu.exchange import Seat
from runtime.distributed.cpu.rendezvous import hang_up
from runtime.distributed.cpu.shared_memory_group import SharedMemoryGroup
from runtime.distributed.cpu.streams import (
    IN_AT,
    IN_LEFT,
    OUT_AT,
    OUT_LEFT,
    advance,
    new_streams,
    wait,
)

_ALONE = (0, 0, 1, 0)  # the seat of a host's only member


class MultiHostGroup:
    """Groups share their sockets, as any two ranks make their common calls in the same order."""

    def __init__(
        self,
        rank: int,
        parts: list[range],
        local: SharedMemoryGroup | None,
        remote: Mapping[int, socket.socket],
        narrow: bool,
    ) -> None:
        """`parts` are the members on each host, and `local` is this host's, if it has several."""
        members = range(parts[0].start, parts[-1].stop)
        self.size = len(members)
        self._member = members.index(rank)
        self._host = next(host for host, part in enumerate(parts) if rank in part)
        self._edges = np.array([*(part.start for part in parts), members.stop]) - members.start
        self._local = local
        self._sockets = [remote[peer] for peer in members if peer in remote]
        self._heads = new_streams([remote.get(part.start) for part in parts])
        self._everyone = new_streams([remote.get(peer) for peer in members])
        width = 2 if narrow else 4
        is_head = rank == parts[self._host].start
        self._trays = np.empty(len(parts) * cross_host.BUFFER_FLOATS * width * is_head, np.uint8)
        self._post = (self._trays.ctypes.data, self._host, len(parts), width)

    def all_reduce(self, x: Tensor) -> None:
        check_summable(x)
        run_and_note(partial(self._sum, x.data_ptr(), x.numel()))

    def all_gather(self, x: Tensor) -> Tensor:
        check_on_cpu("all_gather", x)
        x = x.contiguous()
        gathered = x.new_empty((self.size, *x.shape))
        run_and_note(partial(self._gather, gathered.data_ptr(), x.data_ptr(), x.nbytes))
        return gathered

    def all_to_all(
        self, send: Tensor, send_bytes: list[int], receive: Tensor, receive_bytes: list[int]
    ) -> None:
        """As `World.all_to_all`. No two ranks want the same bytes, so they skip the heads."""
        check_on_cpu("all_to_all", send, receive)
        mine = np.array([send_bytes, receive_bytes], np.int64)
        table = np.empty((self.size, 2, self.size), np.int64)
        self._gather(table.ctypes.data, mine.ctypes.data, mine.nbytes)
        counts = check_counts(table)
        starts = mine.cumsum(1) - mine
        near = slice(*self._edges[self._host : self._host + 2])
        mine[:, near] = 0
        source, target = starts[:, near.start].tolist()
        streams = self._everyone
        streams[OUT_AT], streams[IN_AT] = (
            send.data_ptr() + starts[0],
            receive.data_ptr() + starts[1],
        )
        streams[OUT_LEFT], streams[IN_LEFT] = mine
        try:
            advance(streams)  # the link works while this host's bytes are copied
            if self._local is not None:
                addresses = receive.data_ptr() + target, send.data_ptr() + source
                self._local.deliver(*addresses, counts[near, near])
            elif own := send_bytes[self._member]:
                receive[target : target + own] = send[source : source + own]
            wait(streams, 0)
        except ConnectionError:
            raise self._lost() from None

    @property
    def _seat(self) -> Seat:
        return _ALONE if self._local is None else self._local.seat

    def _sum(self, address: int, count: int) -> None:
        try:
            cross_host.all_reduce(self._seat, self._post, self._heads, address, count)
        except ConnectionError:
            raise self._lost() from None

    def _gather(self, target: int, source: int, nbytes: int) -> None:
        try:
            cross_host.all_gather(
                self._seat, self._host, self._heads, self._edges, target, source, nbytes
            )
        except ConnectionError:
            raise self._lost() from None

    def _lost(self) -> ConnectionError:
        """The other streams have stopped in mid-message, so nothing more may be read from them."""
        for stream in self._sockets:
            hang_up(stream)
        if self._local is not None:
            self._local.abandon()
        return ConnectionError("lost the connection to a rank on another host")
