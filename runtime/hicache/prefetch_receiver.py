import logging
import threading
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import assert_never

import zmq
from torch import Tensor

from runtime.distributed.control.channels import Endpoints, Receiver, Sender
from runtime.hicache import wire
from runtime.hicache.work import EntryLabel
from runtime.protocol.plan import Pool

logger = logging.getLogger(__name__)

_WAIT_MS = 500


@dataclass
class StagedPrefetch:
    """One rank's cells of a prefetched hit, held in host memory until a plan loads them."""

    frames: dict[Pool, list[Tensor]] = field(default_factory=lambda: defaultdict(list))
    labels: dict[Pool, list[EntryLabel]] = field(default_factory=dict)  # none until it is whole


class PrefetchReceiver:
    """A rank's thread that receives prefetched pages and anchors from the store server. It touches
    no pool and runs no collective. The leader asks for no more than the pools could take."""

    def __init__(
        self,
        context: zmq.Context,
        endpoints: Endpoints,
        rank: int,
        entry_bytes: Mapping[Pool, int],
        stage: Callable[[memoryview], Tensor],
    ) -> None:
        """`stage` puts a frame where the device can copy from."""
        self.prefetches: dict[int, StagedPrefetch] = {}  # by ticket
        self.failure: str | None = None
        self._context, self._rank = context, rank
        self._closed = False
        self._entry_bytes = entry_bytes
        self._stage = stage
        self._incoming = Receiver[wire.ToRank](context, endpoints.prefetches(rank), wire.ToRank)
        self._receipts: Sender[wire.FromRank] = Sender(context, endpoints.slices)
        threading.Thread(target=self._run, name="prefetch receiver", daemon=True).start()

    def close(self) -> None:
        """Have the thread stop soon, and destroy the ZMQ context."""
        self._closed = True

    def _run(self) -> None:
        try:
            while self._incoming.loss is None:
                if self._closed:
                    self._incoming.close()
                    return self._context.destroy(linger=0)
                self._incoming.socket.poll(_WAIT_MS)
                for message, payload in self._incoming.drain_with_payload():
                    self._take(message, payload)
            self.failure = self._incoming.loss
        except Exception:
            logger.exception("rank %d cannot take prefetches from the page store", self._rank)
            self.failure = f"rank {self._rank} lost the page store; see the log above, and restart"

    def _take(self, message: wire.ToRank, payload: list[memoryview]) -> None:
        match message:
            case wire.PrefetchData(ticket, pool):
                prefetch = self.prefetches.setdefault(ticket, StagedPrefetch())
                prefetch.frames[pool] += map(self._stage, payload)
            case wire.PrefetchEnd(ticket, labels):
                prefetch = self.prefetches.setdefault(ticket, StagedPrefetch())
                for pool, each in labels.items():
                    if sum(map(len, prefetch.frames[pool])) < len(each) * self._entry_bytes[pool]:
                        raise RuntimeError(f"prefetch {ticket} ended before it was whole")
                prefetch.labels = labels
                self._receipts.send(wire.PrefetchReceived(self._rank, ticket))
            case wire.PrefetchDrop(ticket):
                self.prefetches.pop(ticket, None)
            case _:
                assert_never(message)
