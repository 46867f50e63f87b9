"""A group whose members share a host, and so can talk through shared memory."""

from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from runtime.devices.tape import recording, run_and_note
from runtime.distributed.cpu import exchange, segment
from runtime.distributed.cpu.checks import check_counts, check_on_cpu, check_summable
from runtime.distributed.cpu.primitives import futex_call


class SharedMemoryGroup:
    """Collectives over shared memory among two or more ranks of a host, which meet at `address`.

    The compiled code takes bare addresses, so whatever could send it out of bounds is checked
    here. It waits without the GIL: other threads run meanwhile, but Python signal handlers do not.
    """

    def __init__(self, member: int, size: int, address: Path) -> None:
        self.size = size
        nbytes = exchange.segment_bytes(size)
        memory = (
            segment.take(address, nbytes) if member else segment.offer(address, nbytes, size - 1)
        )
        self._memory = np.frombuffer(memory, np.uint8)  # keeps the handle's address mapped
        self._handle: exchange.GroupHandle | None = (
            self._memory.ctypes.data,
            member,
            size,
            futex_call(),
        )

    @property
    def handle(self) -> exchange.GroupHandle:
        if self._handle is None:
            raise ConnectionError("lost the connection to another host in an earlier collective")
        return self._handle

    def abandon(self) -> None:
        """Refuse all later calls, which the others would take for the rest of a broken one."""
        self._handle = None

    def all_reduce(self, x: Tensor) -> None:
        check_summable(x)
        exchange.all_reduce(self.handle, x.data_ptr(), x.nbytes)
        if (tape := recording()) is not None:
            function = exchange.taped_all_reduce().address
            tape.note_call(function, *self.handle, x.data_ptr(), x.nbytes, tape.later_reads())

    def all_gather(self, x: Tensor) -> Tensor:
        check_on_cpu("all_gather", x)
        x = x.contiguous()
        gathered = x.new_empty((self.size, *x.shape))
        spans = gathered.data_ptr(), x.data_ptr(), x.nbytes
        run_and_note(partial(exchange.all_gather, self.handle, *spans))
        return gathered

    def all_to_all(
        self, send: Tensor, send_bytes: list[int], receive: Tensor, receive_bytes: list[int]
    ) -> None:
        """As `World.all_to_all`, which has checked that the counts fit the buffers."""
        check_on_cpu("all_to_all", send, receive)
        # With everyone's counts in hand, all members agree on the number of rounds, or all refuse.
        mine = np.array([send_bytes, receive_bytes], np.int64)
        table = np.empty((self.size, 2, self.size), np.int64)
        exchange.all_gather(self.handle, table.ctypes.data, mine.ctypes.data, mine.nbytes)
        self.deliver(receive.data_ptr(), send.data_ptr(), check_counts(table))

    def deliver(self, target: int, source: int, counts: NDArray[np.int64]) -> None:
        """Run an all-to-all whose counts, [sender, receiver], the members have agreed on."""
        lane = exchange.lane_bytes(self.size)
        exchange.all_to_all(self.handle, target, source, np.ascontiguousarray(counts), lane)
