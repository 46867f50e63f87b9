"""A mixture of experts in five launches, whose grids depend on the number of tokens alone.

A pair is one choice of one token, numbered token * top_k + choice. Pairs are sorted into tiles that
each belong to one expert. Every pair's result has a row of its own, and a token's are added up in
the order of its choices, so nothing depends on which program ran first.
"""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from runtime.kernels.interface import Allocate, ExpertParams
from runtime.kernels.matrix import Matrix
from runtime.kernels.triton.experts.matmul import grouped_matmul
from runtime.kernels.triton.experts.routing import route, sort_pairs
from runtime.kernels.triton.sums import add_up
from runtime.kernels.triton.tiles import cdiv, upload
from runtime.kernels.triton.weights import TILED_TOKENS, DeviceWeights, tiling

_MAX_PER_TILE = 64  # experts are small, and taller tiles would be mostly padding


class GroupedExperts:
    """A rank's experts of one layer in Triton, run as grouped matmuls."""

    def __init__(
        self,
        params: ExpertParams,
        gate: Matrix,
        up: Matrix,
        down: Matrix,
        allocate: Allocate,
        dtype: torch.dtype,
    ) -> None:
        params.sizes(gate, up, down)
        sizes = [DeviceWeights.size([gate, up], dtype), DeviceWeights.size([down], dtype)]
        first, second = allocate(sum(sizes)).split(sizes)
        self._gate_and_up = DeviceWeights([gate, up], first, dtype)
        self._down = DeviceWeights([down], second, dtype)
        if params.scales is not None:
            params = replace(params, scales=upload(params.scales, first.device))
        self._params = params
        self.signature = self._gate_and_up.signature, params, params.scales is None

    def run_every_tiling(self, dtype: torch.dtype) -> None:
        params, zeros = self._params, partial(self._down.values.new_zeros, dtype=dtype)
        for each in {min(count, _MAX_PER_TILE) for count in TILED_TOKENS}:
            tokens = cdiv(each * params.total, params.top_k)
            self(zeros(tokens, self._gate_and_up.columns), zeros(tokens, params.total))

    def __call__(self, x: Tensor, logits: Tensor) -> Tensor:
        params, own = self._params, len(self._params.own)
        chosen, shares = route(params, logits)
        tile = tiling(min(chosen.numel() // params.total, _MAX_PER_TILE), x.dtype)
        order = sort_pairs(chosen, own, tile.tokens)
        first, inputs = self._gate_and_up, self._gate_and_up.arrange(x, chosen)
        by_row = chosen.view(len(inputs), -1)
        inner = grouped_matmul(first, own, inputs, by_row, order, tile, gated=params.activation)
        inner = self._down.arrange(inner, chosen)
        results = grouped_matmul(self._down, own, inner, chosen, order, tile, gated=None)
        return add_up(results.view(len(x), params.top_k, -1), shares, x.dtype)
