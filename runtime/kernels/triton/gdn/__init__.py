"""Gated DeltaNet. Sequences that bring one token take the recurrent step, in any batch.
A tentative one is a single chunk of the scan, which reads its state once and does not write it.

Programs run in no order, so a slot that receives a capture must appear nowhere else in the batch.
Sequences may share a slot only if each has `past` 0, and it then ends up with a mix of them.
"""

import torch
from torch import Tensor

from runtime.kernels.interface import Batch, GdnParams
from runtime.kernels.triton.gdn.conv import convolve
from runtime.kernels.triton.gdn.layer import GdnArgs
from runtime.kernels.triton.gdn.output import gated_norm
from runtime.kernels.triton.gdn.scan import scan
from runtime.kernels.triton.gdn.solve import solve_chunks
from runtime.kernels.triton.gdn.step import step
from runtime.kernels.triton.ragged import may_have_single_tokens


class GatedDeltaNet:
    """One Gated DeltaNet layer over its pool of recurrent states, in Triton."""

    def __init__(self, params: GdnParams, recurrent: Tensor, conv: Tensor) -> None:
        self._layer = GdnArgs(params, recurrent, conv)

    def __call__(self, projected: Tensor, batch: Batch) -> Tensor:
        layer = self._layer
        convolved = convolve(layer, projected, batch)
        readouts = projected.new_empty(
            len(projected), layer.value_heads, layer.value_dim, dtype=torch.float32
        )
        if batch.longest != 1:
            chunks = solve_chunks(layer, convolved, projected, batch)
            scan(layer, convolved, chunks, batch, readouts)
        if may_have_single_tokens(batch):
            step(layer, convolved, projected, batch, readouts)
        return gated_norm(layer, readouts, projected)
