import logging
import socket
import threading
import time
from typing import assert_never

import zmq

from runtime.distributed.control.channels import Endpoints, Receiver, Sender
from runtime.hicache.reads import FetchHandler
from runtime.hicache.store import TieredStore
from runtime.hicache.wire import ExportedSlices, FromRank, PrefetchReceived, RankCells, ToRank
from runtime.hicache.writes import SaveHandler
from runtime.protocol.store import DiscardPrefetch, FetchRequest, FromStore, SaveRequest, ToStore

logger = logging.getLogger(__name__)

_TICK_MS = 50


class StoreServer:
    """The launcher's thread that serves the page store to the leader and the ranks.

    It reads the sockets and keeps the deadlines; only workers wait for a tier. Each generation of
    ranks gets a new one, since their tickets mean nothing to the next.
    """

    def __init__(
        self, store: TieredStore, endpoints: Endpoints, ranks: int, step_seconds: float
    ) -> None:
        """`step_seconds` is the longest that ranks may take over a step."""
        self.failure: str | None = None  # once set, nothing is answered: the ranks must restart
        self._store = store
        self._context = context = zmq.Context()
        self._orders: Receiver[ToStore] = Receiver(context, endpoints.store_server, ToStore)
        self._slices: Receiver[FromRank] = Receiver(context, endpoints.slices, FromRank)
        leader: Sender[FromStore] = Sender(context, endpoints.requests)
        to_ranks = [Sender[ToRank](context, endpoints.prefetches(rank)) for rank in range(ranks)]
        self._lock = lock = threading.Lock()  # over the senders, and all that is open
        cells: dict[int, RankCells] = {}
        self._rank_cells = cells
        self._reads = FetchHandler(store, to_ranks, cells, leader.send, lock)
        self._writes = SaveHandler(store, range(ranks), cells, leader.send, lock, step_seconds)
        self._stop, self._stopped = socket.socketpair()
        self._thread = threading.Thread(target=self._run, name="store server", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Stop serving and forget what is open, without waiting for a worker."""
        self._stop.close()
        self._thread.join()
        self._stopped.close()
        with self._lock:
            self._reads.close()
            self._writes.close()
        self._orders.close()
        self._slices.close()
        self._context.destroy(linger=0)

    def _run(self) -> None:
        poller, receivers = zmq.Poller(), (self._orders, self._slices)
        for each in self._orders.socket, self._slices.socket, self._stopped.fileno():
            poller.register(each, zmq.POLLIN)
        dropped_before = self._store.dropped_frames
        try:
            while self.failure is None:
                busy = self._reads.open or self._writes.open
                if self._stopped.fileno() in dict(poller.poll(_TICK_MS if busy else 1000)):
                    return
                self._serve_pending()
                self._store.dropped_frames = dropped_before + sum(it.dropped for it in receivers)
                self.failure = self.failure or self._orders.loss or self._slices.loss
        except Exception:
            logger.exception("the store server failed")
            self.failure = "the store server failed; see the log above, and restart"

    def _serve_pending(self) -> None:
        orders, from_ranks = self._orders.drain(), self._slices.drain_with_payload()
        with self._lock:
            for message, payload in [*from_ranks, *((order, []) for order in orders)]:
                match message:
                    case RankCells() if message.model not in (None, self._store.identity):
                        self.failure = (
                            f"the model of rank {message.rank} is not the one that the launcher "
                            "found for the page store; give every node the same files, and do not "
                            "change them during a boot"
                        )
                        return
                    case RankCells():
                        self._rank_cells[message.rank] = message
                    case ExportedSlices():
                        self._writes.take(message, payload)
                    case PrefetchReceived():
                        self._reads.take(message)
                    case FetchRequest():
                        self._reads.fetch(message)
                    case DiscardPrefetch():
                        self._reads.discard(message.ticket)
                    case SaveRequest():
                        self._writes.save(message)
                    case _:
                        assert_never(message)
            now = time.monotonic()
            self._reads.expire(now)
            self._writes.expire(now)
