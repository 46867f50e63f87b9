"""Copies between running states and anchors, which may be quantised.

Each cell is converted on its own, so the result is the same in any layout. Nothing is read by the
host, and nothing larger than the scales is allocated.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from runtime.mem_cache.pool import BytePool

_LEVELS = 127
_MIN_SCALE = torch.finfo(torch.float32).tiny  # a row of zeros must not become 0 / 0


def quantize(states: BytePool, slot: int, anchors: BytePool, anchor: int) -> None:
    """Quantize a state into an anchor, spoiling its slot. Inf and NaN survive, in the scales."""
    for state, target, scalings in _pairs(states, slot, anchors, anchor):
        for dim, scales in scalings:
            largest = torch.maximum(state.amax(dim, True), state.amin(dim, True).neg_())
            scales.copy_(largest.div_(_LEVELS).clamp_(min=_MIN_SCALE))
            state.div_(scales)
        target.copy_(state.round_() if scalings else state)


def restore(anchors: BytePool, anchor: int, states: BytePool, slot: int) -> None:
    """Copy an anchor into a slot, dequantizing it unless the two pools are one."""
    if anchors is states:
        states.memory[slot] = anchors.memory[anchor]
        return
    for state, source, scalings in _pairs(states, slot, anchors, anchor):
        state.copy_(source)
        for _, scales in reversed(scalings):
            state.mul_(scales)


def _pairs(
    states: BytePool, slot: int, anchors: BytePool, anchor: int
) -> Iterator[tuple[Tensor, Tensor, list[tuple[int, Tensor]]]]:
    """Yield each component of a state, its form in an anchor, and its scales with the dimension
    of each. Rows come first: the columns' scales can then only make a level finer."""
    state, stored = states.block(slot), anchors.block(anchor)
    for each in anchors.shape.components:
        if each.name in state:
            names = (-1, each.scales), (-2, each.column_scales)
            scalings = [(dim, stored[name].unsqueeze(dim)) for dim, name in names if name]
            yield state[each.name], stored[each.name], scalings
