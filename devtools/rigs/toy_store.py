"""Entries of a model that does not exist, for the page store's tests and benchmarks."""

from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from runtime.hicache.format import EntryBuilder, EntryShape, Key, StoreEntry, anchor_key, page_keys
from runtime.hicache.tiers.interface import EntryChain
from runtime.hicache.work import EntryLabel
from runtime.layout import Axis
from runtime.mem_cache.shapes import PoolShape
from runtime.models.layers.tensors import Component
from runtime.protocol.plan import Pool
from runtime.protocol.store import TokenPrefix


def toy_shape(pool: Pool, floats: int) -> EntryShape:
    axis = Axis.KV_HEAD if pool == "kv" else Axis.STATE_HEAD
    return EntryShape(pool, ((0, 0),), PoolShape(axis, (Component("all", (floats,), "float32"),)))


PAGE, ANCHOR = toy_shape("kv", 32), toy_shape("state", 128)


def toy_entry(key: Key, position: int, shape: EntryShape) -> StoreEntry:
    """Its bytes follow from its key."""
    unsealed = EntryBuilder(shape)
    noise = np.random.default_rng(list(key[:8])).random(unsealed.cells.size // 4, np.float32)
    unsealed.cells[0] = noise.view(np.uint8)
    return unsealed.seal(key, EntryLabel(position, key[0]))


@dataclass(frozen=True)
class ToyPrefix:
    """A prefix of a made-up model, in which a page holds one token."""

    chain: EntryChain
    page_shape: EntryShape
    anchor_shape: EntryShape

    @classmethod
    def of(
        cls,
        tokens: Iterable[int],
        anchors: Sequence[int] = (),
        *,
        salt: str = "",
        shapes: tuple[EntryShape, EntryShape] = (PAGE, ANCHOR),
    ) -> "ToyPrefix":
        pages = page_keys(bytes(32), TokenPrefix(salt, array("i", tokens).tobytes()), 1)
        return cls(EntryChain(pages, anchors), *shapes)

    @property
    def keys(self) -> list[Key]:
        return [link.key for link in self.chain.links()]

    def entries(self) -> list[StoreEntry]:
        """In the order of `keys`."""
        entries = []
        for length, key in enumerate(self.chain.pages, start=1):
            entries.append(toy_entry(key, length, self.page_shape))
            if length in self.chain.anchors:
                entries.append(toy_entry(anchor_key(key), length, self.anchor_shape))
        return entries
