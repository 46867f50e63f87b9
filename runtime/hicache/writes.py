"""The keeper's saves. Each waits for every rank's slices, and then for the one writer."""

import logging
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial

from runtime.hicache.slices import EntrySlice, join, split
from runtime.hicache.store import TieredStore
from runtime.hicache.wire import ExportedSlices, RankCells
from runtime.hicache.workers import Task
from runtime.protocol.plan import Pool
from runtime.protocol.store import SaveReply, SaveRequest

logger = logging.getLogger(__name__)

# A write may take this long, and for the bytes of it and before it as long as a poor disk would.
WRITE_SECONDS = 10.0
_SLOWEST_BYTES_PER_SECOND = 10e6


@dataclass(eq=False)
class _OpenSave:
    deadline: float
    parts: dict[tuple[Pool, int], list[EntrySlice]] = field(
        default_factory=lambda: defaultdict(list)
    )
    size: int = 0
    task: Task | None = None  # once all has come


class SaveHandler:
    """The keeper calls it with `lock` held. The leader's window bounds what is open."""

    def __init__(
        self,
        store: TieredStore,
        ranks: int,
        hellos: Mapping[int, RankCells],
        answer: Callable[[SaveReply], None],
        lock: threading.Lock,
        step_seconds: float,
    ) -> None:
        """Slices come when their step is done, which takes at most `step_seconds`."""
        self._store, self._ranks, self._hellos = store, range(ranks), hellos
        self._answer, self._lock, self._step_seconds = answer, lock, step_seconds
        self.open: dict[
            int, _OpenSave
        ] = {}  # by ticket; slices can come before their `SaveRequest`
        self._saves: dict[int, SaveRequest] = {}  # in the leader's order

    def save(self, save: SaveRequest) -> None:
        self._find(save.ticket)
        self._saves[save.ticket] = save
        self._submit_complete()

    def take(self, slices: ExportedSlices, payload: list[memoryview]) -> None:
        write, shape = self._find(slices.ticket), self._store.shapes[slices.pool]
        parts = split(slices, payload, self._hellos[slices.rank], shape.cell.cell_bytes)
        write.parts[slices.pool, slices.rank] += parts
        write.size += sum(frame.nbytes for frame in payload)
        self._submit_complete()

    def expire(self, now: float) -> None:
        if late := [ticket for ticket, write in self.open.items() if now > write.deadline]:
            for ticket in late:
                if ticket in self._saves:
                    self._store.writes_given_up += 1
                    if self._store.writes_given_up == 1:
                        logger.warning(
                            "a write to the page store took too long and was given up; this costs "
                            "only cache hits, and flipserve_store_writes_given_up_total counts it"
                        )
                    self._answer(SaveReply(ticket))
                self._forget(ticket)
            self._submit_complete()

    def close(self) -> None:
        for ticket in list(self.open):
            self._forget(ticket)

    def _find(self, ticket: int) -> _OpenSave:
        return self.open.setdefault(ticket, _OpenSave(time.monotonic() + self._step_seconds))

    def _forget(self, ticket: int) -> None:
        self._saves.pop(ticket, None)
        write = self.open.pop(ticket)
        task, write.task = write.task, None
        if task is not None:
            self._store.writers.abandon(task)

    def _submit_complete(self) -> None:
        """In order, because a tier takes no page before the one that it follows."""
        ahead = 0
        for ticket, save in self._saves.items():
            write = self.open[ticket]
            ahead += write.size
            if write.task is None:
                if any(
                    len(write.parts[pool, rank]) < len(lengths)
                    for pool, lengths in _lengths(save).items()
                    for rank in self._ranks
                ):
                    return
                seconds = WRITE_SECONDS + ahead / _SLOWEST_BYTES_PER_SECOND
                write.deadline = time.monotonic() + seconds
                write.task = partial(self._write, save, write.parts)
                self._store.writers.submit(write.task)

    def _write(self, save: SaveRequest, parts: Mapping[tuple[Pool, int], list[EntrySlice]]) -> None:
        """On the writer's thread."""
        store, lacking = self._store, None
        try:
            prefix_keys, entries = store.prefix_keys(save.prefix), []
            for pool, lengths in _lengths(save).items():
                # From the end, so that each slice is freed as soon as it has been copied.
                for length in reversed(lengths):
                    own = [parts[pool, rank].pop() for rank in self._ranks]
                    key, label = prefix_keys.key(pool, length), prefix_keys.label(length)
                    if entry := join(own, store.shapes[pool], key, label):
                        entries.append(entry)
            lacking = store.write(prefix_keys, save.anchors, entries)
        finally:
            with self._lock:
                if self._saves.pop(save.ticket, None) is not None:
                    del self.open[save.ticket]
                    self._answer(SaveReply(save.ticket, lacking))


def _lengths(save: SaveRequest) -> dict[Pool, list[int]]:
    return {"kv": [page + 1 for page in save.pages], "state": save.anchors}
