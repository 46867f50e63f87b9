"""Copies between running states and anchors, which may be narrower.

Each cell is converted on its own, so the result is the same in any layout. Nothing is read by the
host, and nothing larger than the scales is allocated.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from runtime.mem_cache.pool import BytePool

_LEVELS = 127
_LEAST_SCALE = torch.finfo(torch.float32).tiny  # a row of zeros must not become 0 / 0


def quantize(states: BytePool, slot: int, anchors: BytePool, anchor: int) -> None:
    """Spoils the slot. What is not finite gets a scale that is not, and so stays so."""
    for wide, target, scalings in _pairs(states, slot, anchors, anchor):
        for dim, scales in scalings:
            largest = torch.maximum(wide.amax(dim, True), wide.amin(dim, True).neg_())
            scales.copy_(largest.div_(_LEVELS).clamp_(min=_LEAST_SCALE))
            wide.div_(scales)
        target.copy_(wide.round_() if scalings else wide)


def restore(anchors: BytePool, anchor: int, states: BytePool, slot: int) -> None:
    """The two pools may be one."""
    if anchors is states:
        states.memory[slot] = anchors.memory[anchor]
        return
    for wide, source, scalings in _pairs(states, slot, anchors, anchor):
        wide.copy_(source)
        for _, scales in reversed(scalings):
            wide.mul_(scales)


def _pairs(
    states: BytePool, slot: int, anchors: BytePool, anchor: int
) -> Iterator[tuple[Tensor, Tensor, list[tuple[int, Tensor]]]]:
    """Each component of a state, its form in an anchor, and its scales with the dimension that each
    covers. Rows come first: the columns' scales can then only make a level finer."""
    wide, held = states.block(slot), anchors.block(anchor)
    for each in anchors.shape.components:
        if each.name in wide:
            names = (-1, each.scales), (-2, each.column_scales)
            scalings = [(dim, held[name].unsqueeze(dim)) for dim, name in names if name]
            yield wide[each.name], held[each.name], scalings
