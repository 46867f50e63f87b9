import logging
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np

from runtime.hicache.format import EntryBuilder, EntryShape, Key, StoreEntry
from runtime.hicache.store import TieredStore
from runtime.hicache.wire import ExportedSlices, RankCells
from runtime.hicache.work import EntryLabel
from runtime.hicache.workers import Task
from runtime.protocol.plan import Pool
from runtime.protocol.store import SaveReply, SaveRequest

logger = logging.getLogger(__name__)

# A write may take this long, and for the bytes of it and before it as long as a poor disk would.
WRITE_SECONDS = 10.0
_SLOWEST_BYTES_PER_SECOND = 10e6


class EntrySlice(NamedTuple):
    """One rank's cells of one exported page or anchor."""

    label: EntryLabel | None
    cells: list[int]
    frames: list[memoryview]


_Slices = dict[tuple[Pool, int], list[EntrySlice]]  # by pool and rank


@dataclass(eq=False)
class _OpenSave:
    """The slices that have arrived for one save, and its deadline."""

    deadline: float
    parts: _Slices = field(default_factory=lambda: defaultdict(list))
    size: int = 0
    task: Task | None = None  # once all has come


@dataclass(eq=False)
class SaveHandler:
    """Serves the leader's saves: waits for every rank's slices, and writes them as whole entries.

    The leader's write window bounds how many are open.
    """

    store: TieredStore
    ranks: range
    rank_cells: Mapping[int, RankCells]
    answer: Callable[[SaveReply], None]
    lock: threading.Lock  # the store server holds it during its calls
    step_seconds: float  # slices come when their step is done, which takes at most this long
    open: dict[int, _OpenSave] = field(default_factory=dict)  # by ticket; slices may come first
    _saves: dict[int, SaveRequest] = field(default_factory=dict)  # in the leader's order

    def save(self, save: SaveRequest) -> None:
        self._find(save.ticket)
        self._saves[save.ticket] = save
        self._submit_complete()

    def take(self, slices: ExportedSlices, payload: list[memoryview]) -> None:
        write, shape = self._find(slices.ticket), self.store.shapes[slices.pool]
        parts = _split(slices, payload, self.rank_cells[slices.rank], shape.cell.cell_bytes)
        write.parts[slices.pool, slices.rank] += parts
        write.size += sum(frame.nbytes for frame in payload)
        self._submit_complete()

    def expire(self, now: float) -> None:
        if late := [ticket for ticket, write in self.open.items() if now > write.deadline]:
            for ticket in late:
                if ticket in self._saves:
                    self.store.writes_given_up += 1
                    if self.store.writes_given_up == 1:
                        logger.warning(
                            "a write to the page store took too long and was given up; this costs "
                            "only cache hits, and flipserve_store_writes_given_up_total counts it"
                        )
                    self.answer(SaveReply(ticket))
                self._forget(ticket)
            self._submit_complete()

    def close(self) -> None:
        for ticket in list(self.open):
            self._forget(ticket)

    def _find(self, ticket: int) -> _OpenSave:
        return self.open.setdefault(ticket, _OpenSave(time.monotonic() + self.step_seconds))

    def _forget(self, ticket: int) -> None:
        self._saves.pop(ticket, None)
        write = self.open.pop(ticket)
        task, write.task = write.task, None
        if task is not None:
            self.store.writers.abandon(task)

    def _submit_complete(self) -> None:
        """Queue complete saves in order, since a tier takes no page before its predecessor."""
        ahead = 0
        for ticket, save in self._saves.items():
            write = self.open[ticket]
            ahead += write.size
            if write.task is None:
                if any(
                    len(write.parts[pool, rank]) < len(lengths)
                    for pool, lengths in _lengths(save).items()
                    for rank in self.ranks
                ):
                    return
                seconds = WRITE_SECONDS + ahead / _SLOWEST_BYTES_PER_SECOND
                write.deadline = time.monotonic() + seconds
                write.task = partial(self._write, save, write.parts)
                self.store.writers.submit(write.task)

    def _write(self, save: SaveRequest, parts: _Slices) -> None:
        """Join the slices and store the entries. It runs on the writer's thread."""
        store, lacking = self.store, None
        try:
            keys, entries = store.prefix_keys(save.prefix), []
            for pool, lengths in _lengths(save).items():
                # From the end, so that each slice is freed as soon as it has been copied.
                for length in reversed(lengths):
                    own = [parts[pool, rank].pop() for rank in self.ranks]
                    key, label = keys.key(pool, length), keys.label(length)
                    if entry := _join(own, store.shapes[pool], key, label):
                        entries.append(entry)
            lacking = store.write(keys, save.anchors, entries)
        finally:
            with self.lock:
                if self._saves.pop(save.ticket, None) is not None:
                    del self.open[save.ticket]
                    self.answer(SaveReply(save.ticket, lacking))


def _lengths(save: SaveRequest) -> dict[Pool, list[int]]:
    return {"kv": [page + 1 for page in save.pages], "state": save.anchors}


def _split(
    slices: ExportedSlices, payload: list[memoryview], rank: RankCells, cell_bytes: int
) -> Iterator[EntrySlice]:
    frames = iter(payload)
    for phase, label in zip(slices.layouts, slices.labels, strict=True):
        part = EntrySlice(label, rank.cells[slices.pool][phase] if label else [], [])
        missing = len(part.cells) * cell_bytes
        while missing > 0 and (frame := next(frames, None)) is not None:
            part.frames.append(frame)
            missing -= frame.nbytes
        if missing:
            raise ValueError(f"the payload of rank {slices.rank} is not what its message says")
        yield part


def _join(
    parts: Sequence[EntrySlice], shape: EntryShape, key: Key, label: EntryLabel
) -> StoreEntry | None:
    """Build an entry, or return None unless all ranks give this label and each cell comes once."""
    if any(part.label != label for part in parts):
        return None
    if sorted(cell for part in parts for cell in part.cells) != list(range(len(shape.cells))):
        return None
    builder = EntryBuilder(shape)
    for part in parts:
        done = 0
        for frame in part.frames:
            rows = np.frombuffer(frame, np.uint8).reshape(-1, shape.cell.cell_bytes)
            builder.cells[part.cells[done : done + len(rows)]] = shape.pack(rows)
            done += len(rows)
    return builder.seal(key, label)
