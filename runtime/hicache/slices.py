"""Converts between whole store entries and the cells that each rank has of them."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from runtime.hicache.format import Bytes, EntryBuilder, EntryShape, Key, StoreEntry
from runtime.hicache.wire import ExportedSlices, RankCells, frame_cells
from runtime.hicache.work import EntryLabel


class EntrySlice(NamedTuple):
    """One rank's cells of one exported page or anchor."""

    label: EntryLabel | None
    cells: list[int]
    frames: list[memoryview]


def split(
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


def join(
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


def cut(entries: Sequence[StoreEntry], shape: EntryShape, cells: list[int]) -> Iterator[Bytes]:
    """Yield these cells of each entry as the frames of a prefetch: [cells, a pool's cell bytes]."""
    per_frame = frame_cells(shape.cell.cell_bytes)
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
