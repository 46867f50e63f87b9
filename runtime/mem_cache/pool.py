"""One rank's memory for pages or for slots, which both layouts read at the same addresses."""

from collections.abc import Iterable
from math import prod

import torch
from torch import Tensor

from runtime.devices.interface import Device
from runtime.layout import Layout, max_cells
from runtime.mem_cache.shapes import PoolShape
from runtime.models.layers.tensors import ITEM_BYTES

TORCH_DTYPES: dict[str, torch.dtype] = {name: getattr(torch, name) for name in ITEM_BYTES}


class BytePool:
    """Holds one rank's KV pages or state slots as raw bytes, and gives typed views of them."""

    def __init__(
        self, shape: PoolShape, layouts: Iterable[Layout], rank: int, capacity: int, device: Device
    ) -> None:
        self.shape = shape
        self.scratch = capacity  # one more page or slot, for padding; no plan ever names it
        self._rank = rank
        size = capacity + 1, max_cells(layouts, shape.axis, [rank]), shape.cell_bytes
        self.memory = device.reserve(prod(size)).view(size)

    def views(self, layout: Layout, layer: int) -> dict[str, Tensor]:
        """View each component of one layer, as [pages or slots, this rank's heads, *its shape]."""
        heads = layout.share(self.shape.axis, layer, self._rank)
        first = layout.cells(self.shape.axis, self._rank).index((layer, heads.start))
        return self.components(self.memory[:, first : first + len(heads)])

    def block(self, index: int) -> dict[str, Tensor]:
        """View each component of one page or slot, as [cells, *component shape]."""
        return self.components(self.memory[index])

    def components(self, cells: Tensor) -> dict[str, Tensor]:
        """View each component of some of `memory`, as [..., *component shape]."""
        views, offset = {}, 0
        for component in self.shape.components:
            raw = cells[..., offset : offset + component.size]
            views[component.name] = raw.view(TORCH_DTYPES[component.dtype]).unflatten(
                -1, component.shape
            )
            offset += component.padded_size
        return views
