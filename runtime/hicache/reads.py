import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import zmq

from runtime.distributed.control.channels import Sender
from runtime.hicache import wire
from runtime.hicache.format import Bytes, EntryShape, StoreEntry
from runtime.hicache.store import Found, PrefixKeys, TieredStore
from runtime.hicache.workers import Task, WorkerPool
from runtime.protocol.plan import Pool
from runtime.protocol.store import FetchReply, FetchRequest

logger = logging.getLogger(__name__)

MIN_READ_SECONDS = 1.0  # that a read gets, however quick recomputing would be
_BATCH_BYTES = 8 << 20  # of pages, read at a time
_UNSENT_BYTES = 64 << 20  # readers wait while ZMQ holds more for the ranks
_TICK_SECONDS = 0.02


@dataclass(eq=False)
class _OpenFetch:
    """The progress and deadline of a fetch that has not been answered yet."""

    fetch: FetchRequest
    began: float
    seconds: float = MIN_READ_SECONDS
    needs_storage: bool = True  # unless its look-up was in the host tier alone
    abandon: Callable[[], None] = lambda: None  # gives up its latest task
    outcome: FetchReply | None = None  # once the whole prefetch is sent
    cancelled: bool = False  # it stays open, with its deadline, until its worker notices
    received: set[int] = field(default_factory=set)  # by these ranks


class _FetchEnded(Exception):
    """Stops a worker whose fetch has been given up or cancelled."""


@dataclass(eq=False)
class FetchHandler:
    """Serves the leader's fetches: finds a prefix in the store, reads it and sends it to the ranks.

    A fetch is answered once every rank has its prefetch. The leader bounds how many are open.
    """

    store: TieredStore
    ranks: Sequence[Sender[wire.ToRank]]
    rank_cells: Mapping[int, wire.RankCells]
    answer: Callable[[FetchReply], None]
    lock: threading.Lock  # the store server holds it during its calls
    open: dict[int, _OpenFetch] = field(default_factory=dict)  # by ticket
    _unsent: deque[tuple[zmq.MessageTracker, int]] = field(default_factory=deque)  # and its bytes

    def fetch(self, fetch: FetchRequest) -> None:
        read = self.open[fetch.ticket] = _OpenFetch(fetch, time.monotonic())
        self._submit(read, self.store.finders, partial(self._find, read))

    def discard(self, ticket: int) -> None:
        if read := self.open.get(ticket):
            read.cancelled = True
        for rank in self.ranks:
            rank.send(wire.PrefetchDrop(ticket))

    def take(self, receipt: wire.PrefetchReceived) -> None:
        if (read := self.open.get(receipt.ticket)) and read.outcome:
            read.received.add(receipt.rank)
            if len(read.received) == len(self.ranks):
                del self.open[receipt.ticket]
                self.answer(read.outcome)

    def expire(self, now: float) -> None:
        for read in [each for each in self.open.values() if now > each.began + each.seconds]:
            self.store.reads_given_up += 1
            if self.store.reads_given_up == 1:
                logger.warning(
                    "a read from the page store was given up after %.1f s, and its prefix is "
                    "recomputed; flipserve_store_reads_given_up_total counts these",
                    now - read.began,
                )
            read.abandon()
            self._miss(read)

    def close(self) -> None:
        for read in self.open.values():
            read.abandon()
        self.open.clear()

    def _submit(self, read: _OpenFetch, workers: WorkerPool, work: Task) -> None:
        def task() -> None:
            try:
                self._check(read)
                work()
            except Exception as error:
                with self.lock:
                    self._miss(read)
                if not isinstance(error, _FetchEnded):
                    raise

        read.abandon = partial(workers.abandon, task)
        workers.submit(task)

    def _miss(self, read: _OpenFetch, sent: bool = True) -> None:
        if self.open.pop(read.fetch.ticket, None) is not None:
            if sent:
                self.discard(read.fetch.ticket)
            self.answer(FetchReply(read.fetch.ticket))

    def _check(self, read: _OpenFetch) -> None:
        """Raise if the fetch has ended. Under the lock, no data can follow its `PrefetchDrop`."""
        if read.cancelled or read.fetch.ticket not in self.open:
            raise _FetchEnded

    # The rest runs on the workers' threads.

    def _find(self, read: _OpenFetch) -> None:
        store, fetch = self.store, read.fetch
        keys, read.needs_storage = store.prefix_keys(fetch.prefix), not store.stalled
        end = self._usable(keys, fetch, store.reach(keys, fetch.held))
        with self.lock:
            self._check(read)
            if end <= fetch.hit:
                return self._miss(read, sent=False)
            recomputing = (end - fetch.hit) * store.page_size * fetch.token_seconds
            read.seconds = max(MIN_READ_SECONDS, recomputing)
            self._submit(read, store.readers, partial(self._read, read, keys, end))

    def _usable(
        self, keys: PrefixKeys, fetch: FetchRequest, pages: int, host_only: bool = False
    ) -> int:
        """Return the longest hit within so many pages. A hybrid's ends at an anchor."""
        if "state" not in self.store.shapes:
            return pages
        return self.store.last_anchor(keys, fetch.hit, pages, host_only)

    def _read(self, read: _OpenFetch, keys: PrefixKeys, end: int) -> None:
        store, fetch = self.store, read.fetch
        sound, in_host = self._send_pages(read, keys, end)
        if sound < end:
            end = self._usable(keys, fetch, sound)
        # Before the anchor is read, which brings it into the host tier.
        by_host = self._usable(keys, fetch, min(in_host, end), host_only=True)
        while "state" in store.shapes and end > fetch.hit:
            if found := self._entries(read, keys, "state", range(end, end + 1)):
                self._send(read, "state", [found[0][0]])
                break
            end = self._usable(keys, fetch, end - 1)
        lengths = {"kv": range(fetch.held + 1, end + 1), "state": [end]}
        labels = {pool: list(map(keys.label, lengths[pool])) for pool in store.shapes}
        with self.lock:
            self._check(read)
            if end <= fetch.hit:
                return self._miss(read)
            read.outcome = FetchReply(fetch.ticket, end, max(0, end - max(fetch.hit, by_host)))
            for rank in self.ranks:
                rank.send(wire.PrefetchEnd(fetch.ticket, labels))

    def _send_pages(self, read: _OpenFetch, keys: PrefixKeys, end: int) -> tuple[int, int]:
        """Send the sound pages. Return how far they reach, and how far without storage."""
        sound = in_host = read.fetch.held
        batch = max(1, _BATCH_BYTES // self.store.shapes["kv"].size)
        while sound < end:
            lengths = range(sound + 1, min(sound + batch, end) + 1)
            found = self._entries(read, keys, "kv", lengths)
            self._send(read, "kv", [entry for entry, _ in found])
            for _, tier in found:
                in_host += in_host == sound and tier == "host"
                sound += 1
            if len(found) < len(lengths):
                break
        return sound, in_host

    def _entries(self, read: _OpenFetch, keys: PrefixKeys, pool: Pool, lengths: range) -> Found:
        """Read entries, once storage is not stalled. It stalls whenever another read is given up in
        the middle of a call, which must not turn all those that still have time into misses."""
        while read.needs_storage and self.store.stalled:
            self._check(read)
            time.sleep(_TICK_SECONDS)
        return self.store.read(keys, pool, lengths)

    def _send(self, read: _OpenFetch, pool: Pool, entries: list[StoreEntry]) -> None:
        data, shape = wire.PrefetchData(read.fetch.ticket, pool), self.store.shapes[pool]
        for rank, sender in enumerate(self.ranks):
            while rank not in self.rank_cells:  # just after a boot
                self._check(read)
                time.sleep(_TICK_SECONDS)
            for rows in _frames(entries, shape, self.rank_cells[rank].union(pool)):
                self._wait_for_room(read)
                frame = zmq.Frame(rows.reshape(-1), copy=False, track=True)
                with self.lock:
                    self._check(read)
                    self._unsent.append((frame.tracker, rows.nbytes))
                    sender.send(data, [frame])
                del frame  # its tracker waits for this reference too

    def _wait_for_room(self, read: _OpenFetch) -> None:
        while True:
            with self.lock:
                self._check(read)
                self._unsent = deque(each for each in self._unsent if not each[0].done)
                if sum(size for _, size in self._unsent) < _UNSENT_BYTES:
                    return
                oldest, _ = self._unsent[0]
            with suppress(zmq.NotDone):
                oldest.wait(_TICK_SECONDS)


def _frames(entries: Sequence[StoreEntry], shape: EntryShape, cells: list[int]) -> Iterator[Bytes]:
    """Yield these cells of each entry as the frames of a prefetch: [cells, a pool's cell bytes]."""
    per_frame = wire.frame_cells(shape.cell.cell_bytes)
    if len(cells) > per_frame:
        for entry in entries:
            for first in range(0, len(cells), per_frame):
                yield shape.unpack(entry.cells[cells[first : first + per_frame]])
    elif cells:
        together = per_frame // len(cells)
        for first in range(0, len(entries), together):
            batch = entries[first : first + together]
            rows = np.empty((len(batch), len(cells), shape.cell_bytes), np.uint8)
            for entry, out in zip(batch, rows, strict=True):
                # Any other mode copies twice.
                np.take(entry.cells, cells, axis=0, out=out, mode="clip")
            yield shape.unpack(rows.reshape(-1, shape.cell_bytes))
