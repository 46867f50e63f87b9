"""The thread of a rank that takes in parcels. It touches no pool and runs no collective."""

import logging
import threading
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import assert_never

import zmq
from torch import Tensor

from runtime.distributed.control.channels import Endpoints, Receiver, Sender
from runtime.hicache.wire import (
    FromRank,
    PrefetchData,
    PrefetchDrop,
    PrefetchEnd,
    PrefetchReceived,
    ToRank,
)
from runtime.hicache.work import EntryLabel
from runtime.protocol.plan import Pool

logger = logging.getLogger(__name__)

_WAIT_MS = 500


@dataclass
class StagedPrefetch:
    """What one rank has of a parcel."""

    frames: dict[Pool, list[Tensor]] = field(default_factory=lambda: defaultdict(list))
    labels: dict[Pool, list[EntryLabel]] = field(default_factory=dict)  # none until it is whole


class PrefetchReceiver:
    """The leader bounds the parcels: it asks for no more than the pools could take."""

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
        self._incoming: Receiver[ToRank] = Receiver(context, endpoints.prefetches(rank), ToRank)
        self._receipts: Sender[FromRank] = Sender(context, endpoints.slices)
        threading.Thread(target=self._run, name="courier", daemon=True).start()

    def close(self) -> None:
        """Soon, and the whole context with it."""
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
            logger.exception("rank %d cannot take parcels from the page store", self._rank)
            self.failure = f"rank {self._rank} lost the page store; see the log above, and restart"

    def _take(self, message: ToRank, payload: list[memoryview]) -> None:
        match message:
            case PrefetchData(ticket, pool):
                self.prefetches.setdefault(ticket, StagedPrefetch()).frames[pool] += map(
                    self._stage, payload
                )
            case PrefetchEnd(ticket, labels):
                parcel = self.prefetches.setdefault(ticket, StagedPrefetch())
                for pool, each in labels.items():
                    if sum(map(len, parcel.frames[pool])) < len(each) * self._entry_bytes[pool]:
                        raise RuntimeError(f"parcel {ticket} was sealed before it was whole")
                parcel.labels = labels
                self._receipts.send(PrefetchReceived(self._rank, ticket))
            case PrefetchDrop(ticket):
                self.prefetches.pop(ticket, None)
            case _:
                assert_never(message)
