"""The keys and bytes of stored pages and anchors, as docs/store-format.md promises them.

Nothing here may change for version 1: stores written by any earlier release must stay readable.
"""

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum
from hashlib import sha256

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_128_digest

from runtime.hicache.finite import all_finite, seems_finite
from runtime.hicache.work import EntryLabel
from runtime.layout import Cell, Geometry
from runtime.mem_cache.shapes import PoolShape
from runtime.protocol.plan import Pool
from runtime.protocol.store import TokenPrefix

VERSION = 1
KEY_BYTES = 32

Key = bytes
Bytes = NDArray[np.uint8]

_MAGIC = b"FLIPPAGE"
# Magic, checksum of all that follows it, version, kind, position, key: alike in every version.
_ENVELOPE = struct.Struct("<8s16sIIQ32s")
_CHECKED_FROM = 24
_DETAILS = struct.Struct("<QII")  # the label's digest, cells, bytes in a cell
_KINDS: tuple[Pool, ...] = ("kv", "state")
_TOKEN_BYTES = 4

HEADER_BYTES = _ENVELOPE.size + _DETAILS.size


def page_keys(identity: bytes, prefix: TokenPrefix, page_size: int) -> list[Key]:
    """Return each whole page's key, which covers the model, the salt and all tokens to its end."""
    salt = prefix.salt.encode(errors="surrogatepass")
    key = sha256(b"R" + struct.pack("<I", VERSION) + identity + salt).digest()
    keys, step = [], page_size * _TOKEN_BYTES
    for end in range(step, len(prefix.tokens) + 1, step):
        key = sha256(b"P" + key + prefix.tokens[end - step : end]).digest()
        keys.append(key)
    return keys


def anchor_key(page: Key) -> Key:
    """Return the key of the anchor that lies at the end of this page."""
    return sha256(b"A" + page).digest()


@dataclass(frozen=True)
class EntryShape:
    """The cells and byte sizes of a model's stored pages, or of its stored anchors."""

    pool: Pool
    cells: tuple[Cell, ...]  # in canonical order: by layer, then by head
    cell: PoolShape

    @classmethod
    def of(cls, pool: Pool, cell: PoolShape, geometry: Geometry) -> "EntryShape":
        layers = [layer for layer, axis in enumerate(geometry.mixers) if axis is cell.axis]
        heads = range(geometry.size(cell.axis))
        return cls(pool, tuple((layer, head) for layer in layers for head in heads), cell)

    @property
    def cell_bytes(self) -> int:
        """A stored cell's bytes, without the padding that a pool puts after each component."""
        return sum(component.size for component in self.cell.components)

    @property
    def size(self) -> int:
        """A whole entry's bytes, which is what counts towards a tier's cap."""
        return HEADER_BYTES + len(self.cells) * self.cell_bytes

    def pack(self, padded: Bytes) -> Bytes:
        """Strip the padding from a pool's cells. If there is none, nothing is copied."""
        if self.cell_bytes == self.cell.cell_bytes:
            return padded
        return np.concatenate([padded[..., span] for _, span in self._spans()], axis=-1)

    def unpack(self, cells: Bytes) -> Bytes:
        """Pad stored cells with zeros, to a pool's cell bytes."""
        if self.cell_bytes == self.cell.cell_bytes:
            return cells
        padded = np.zeros((*cells.shape[:-1], self.cell.cell_bytes), np.uint8)
        for source, target in self._spans():
            padded[..., target] = cells[..., source]
        return padded

    def _spans(self) -> Iterator[tuple[slice, slice]]:
        """Where each component lies in a stored cell, and in a pool's."""
        stored = pooled = 0
        for component in self.cell.components:
            yield slice(stored, stored + component.size), slice(pooled, pooled + component.size)
            stored, pooled = stored + component.size, pooled + component.padded_size


@dataclass(frozen=True, eq=False)
class StoreEntry:
    """A stored page or anchor whose checksum is right. It is read-only, as threads share it."""

    key: Key
    label: EntryLabel
    cells: Bytes  # [cells, cell_bytes], a view of `data`
    data: memoryview  # all of it, as a tier holds it
    shape: EntryShape


class EntryBuilder:
    """Builds a store entry in place: fill every row of `cells`, then call `seal`."""

    def __init__(self, shape: EntryShape) -> None:
        self._shape = shape
        self._data = np.empty(shape.size, np.uint8)
        self.cells: Bytes = self._data[HEADER_BYTES:].reshape(len(shape.cells), shape.cell_bytes)

    def seal(self, key: Key, label: EntryLabel) -> StoreEntry:
        data, kind = self._data.data, _KINDS.index(self._shape.pool)
        _ENVELOPE.pack_into(data, 0, _MAGIC, b"", VERSION, kind, label.position, key)
        _DETAILS.pack_into(data, _ENVELOPE.size, label.digest, *self.cells.shape)
        data[len(_MAGIC) : _CHECKED_FROM] = xxh3_128_digest(data[_CHECKED_FROM:])
        self.cells.flags.writeable = False
        return StoreEntry(key, label, self.cells, data.toreadonly(), self._shape)


class EntryCondition(Enum):
    """Whether a stored entry is sound, or how it is damaged."""

    SOUND = "sound"
    UNKNOWN_VERSION = "of an unknown version"
    TRUNCATED = "truncated"
    ALTERED = "altered"
    FOREIGN = "foreign"  # no entry at all, or that of another key
    NOT_FINITE = "not finite"


def examine(data: memoryview, key: Key) -> EntryCondition:
    """Check what a tier holds under a key, as far as that is possible without the model."""
    if (condition := _integrity(data, key)) is not EntryCondition.SOUND:
        return condition
    return EntryCondition.SOUND if seems_finite(_cells(data)) else EntryCondition.NOT_FINITE


def _integrity(data: memoryview, key: Key) -> EntryCondition:
    """Whether the bytes are those that were written under this key."""
    if len(data) < _ENVELOPE.size:
        return EntryCondition.TRUNCATED
    magic, checksum, version, _, _, own_key = _ENVELOPE.unpack_from(data)
    if magic != _MAGIC:
        return EntryCondition.FOREIGN
    if version == VERSION:
        if len(data) < HEADER_BYTES:
            return EntryCondition.TRUNCATED
        _, cells, cell_bytes = _DETAILS.unpack_from(data, _ENVELOPE.size)
        if spare := len(data) - HEADER_BYTES - cells * cell_bytes:
            return EntryCondition.TRUNCATED if spare < 0 else EntryCondition.ALTERED
    if checksum != xxh3_128_digest(data[_CHECKED_FROM:]):
        return EntryCondition.ALTERED
    if own_key != key:
        return EntryCondition.FOREIGN
    return EntryCondition.SOUND if version == VERSION else EntryCondition.UNKNOWN_VERSION


def decode(data: memoryview, key: Key, shape: EntryShape) -> StoreEntry | None:
    """Return the entry without copying it, or None unless it is intact, of this shape and
    finite."""
    if _integrity(data, key) is not EntryCondition.SOUND:
        return None
    _, _, _, kind, position, _ = _ENVELOPE.unpack_from(data)
    digest, *sizes = _DETAILS.unpack_from(data, _ENVELOPE.size)
    if kind != _KINDS.index(shape.pool) or sizes != [len(shape.cells), shape.cell_bytes]:
        return None
    data = data.toreadonly()
    entry = StoreEntry(key, EntryLabel(position, digest), _cells(data), data, shape)
    return entry if all_finite(entry.cells, shape.cell) else None


def _cells(data: memoryview) -> Bytes:
    _, *sizes = _DETAILS.unpack_from(data, _ENVELOPE.size)
    return np.frombuffer(data, np.uint8, offset=HEADER_BYTES).reshape(sizes)


def kind_of(header: bytes) -> Pool | None:
    """Read an entry's kind from its first bytes. None if they are not of this version."""
    if len(header) < _ENVELOPE.size:
        return None
    magic, _, version, kind, _, _ = _ENVELOPE.unpack_from(header)
    return _KINDS[kind] if (magic, version) == (_MAGIC, VERSION) and kind < len(_KINDS) else None


def depth_of(header: bytes) -> int:
    """Read from a header of any version a depth greater than that of each entry that it needs. What
    is no entry lies deepest. A double holds the result exactly."""
    deepest = 1 << 48
    if len(header) < _ENVELOPE.size or not header.startswith(_MAGIC):
        return deepest
    _, _, _, kind, position, _ = _ENVELOPE.unpack_from(header)
    return min(2 * position + (kind > 0), deepest)
