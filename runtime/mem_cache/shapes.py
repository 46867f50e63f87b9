"""What a page and a slot are made of."""

from collections.abc import Container, Mapping
from dataclasses import dataclass
from math import prod
from typing import TypeVar

from runtime.layout import Axis
from runtime.models.spec import ModelSpec
from runtime.protocol.plan import Pool

T = TypeVar("T")

ITEM_BYTES = {"int8": 1, "bfloat16": 2, "float16": 2, "float32": 4}

_CACHE_LINE = 64
_MIXERS: dict[Pool, Axis] = {"kv": Axis.KV_HEAD, "state": Axis.STATE_HEAD}


@dataclass(frozen=True)
class Component:
    name: str
    shape: tuple[int, ...]  # for one head of one layer
    dtype: str
    scales: str | None = None  # the component that has a factor for each row of this one
    column_scales: str | None = None  # and the one that has another for each column

    @property
    def size(self) -> int:
        return prod(self.shape) * ITEM_BYTES[self.dtype]

    @property
    def padded_size(self) -> int:
        return -(-self.size // _CACHE_LINE) * _CACHE_LINE


@dataclass(frozen=True)
class PoolShape:
    """A page or slot is a run of cells, one per (layer, head), each holding these components."""

    axis: Axis
    components: tuple[Component, ...]

    @property
    def cell_bytes(self) -> int:
        return sum(component.padded_size for component in self.components)


def pool_shapes(
    spec: ModelSpec, page_size: int, kv_dtype: str, anchor_dtype: str = "float32"
) -> dict[Pool, PoolShape]:
    """A dense model has no state pool. Anchors have a pool of their own only if they are narrower
    than a running state."""
    rows = (page_size, spec.attention.head_dim)
    keys, *key_scales = _rows("keys", rows, kv_dtype, "key_scales")
    values, *value_scales = _rows("values", rows, kv_dtype, "value_scales")
    shapes: dict[Pool, PoolShape] = {
        "kv": PoolShape(Axis.KV_HEAD, (keys, values, *key_scales, *value_scales))
    }
    if gdn := spec.gdn:
        small = [Component("conv", (gdn.conv_width - 1, gdn.conv_channels), "float32")]
        if spec.draft_head:  # the last hidden state, dealt out to the last layer's cells
            small.append(Component("hidden", (-(-spec.hidden // gdn.key_heads),), "float32"))
        matrices = gdn.group, gdn.key_dim, gdn.value_dim
        # Running states stay float32: their rounding would add up, and depend on where chunks end.
        running = Component("recurrent", matrices, "float32")
        shapes["state"] = PoolShape(Axis.STATE_HEAD, (running, *small))
        if anchor_dtype == "int8":
            rows_of = Component("row_scales", (gdn.group, gdn.key_dim), "float32")
            columns_of = Component("column_scales", (gdn.group, gdn.value_dim), "float32")
            levels = Component("recurrent", matrices, "int8", rows_of.name, columns_of.name)
            shapes["anchor"] = PoolShape(Axis.STATE_HEAD, (levels, rows_of, columns_of, *small))
    return shapes


def anchor_pool(pools: Container[Pool]) -> Pool:
    """Where anchors lie, on a server that has these pools."""
    return "anchor" if "anchor" in pools else "state"


def by_mixer(by_pool: Mapping[Pool, T]) -> dict[Axis, T]:
    """Only the pools that kernels read and write, by the kind of layer that does."""
    return {axis: by_pool[pool] for pool, axis in _MIXERS.items() if pool in by_pool}


def _rows(name: str, shape: tuple[int, ...], dtype: str, scales: str) -> list[Component]:
    """A component and, if it is int8, the scale of each of its rows."""
    if dtype != "int8":
        return [Component(name, shape, dtype)]
    return [Component(name, shape, dtype, scales), Component(scales, shape[:-1], "float32")]
