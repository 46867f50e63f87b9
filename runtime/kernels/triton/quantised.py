"""Matmuls with a quantised matrix, and its rows as an embedding."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from runtime.kernels.triton.sums import add_up
from runtime.kernels.triton.tiles import cdiv
from runtime.kernels.triton.weights import DeviceWeights, dequantize, multiply, tiling

_PROGRAMS = 512  # a few for each multiprocessor of a large card
_SHORTEST_SPLIT = 512  # columns
_LOOKED_UP = 8, 128  # tokens and columns of one program


class QuantisedLinear:
    """A linear layer whose Triton matmul dequantizes its weights in registers."""

    def __init__(self, weights: DeviceWeights, bias: Tensor | None) -> None:
        self._weights = weights
        self._bias = bias

    def __call__(self, x: Tensor) -> Tensor:
        weights, tile = self._weights, tiling(len(x), x.dtype)
        row_tiles = cdiv(weights.rows, tile.rows)
        # A few tokens through a low matrix would leave most of the card idle, so its columns are
        # split too. The count depends on the tiling alone, or a batch size could compile anew.
        max_splits = min(_PROGRAMS // row_tiles, weights.columns // _SHORTEST_SPLIT)
        splits = max(1, max_splits) if tile.split else 1
        dtype = x.dtype if splits == 1 else torch.float32
        out = x.new_empty(len(x), splits, weights.rows, dtype=dtype)
        _quantised_matmul[cdiv(len(x), tile.tokens), row_tiles, splits](
            *weights.arguments,
            self._bias,
            x,
            out,
            len(x),
            **weights.constants(tile.depth),
            ROWS=tile.rows,
            TOKENS=tile.tokens,
            num_warps=tile.warps,
            num_stages=3,
        )
        return out.view(len(x), -1) if splits == 1 else add_up(out, None, x.dtype)

    def rows(self, indices: Tensor) -> Tensor:
        weights, (tokens, depth) = self._weights, _LOOKED_UP
        out = indices.new_empty(len(indices), weights.columns, dtype=torch.float32)
        _look_up[cdiv(len(indices), tokens), cdiv(weights.columns, depth)](
            *weights.arguments,
            indices.contiguous(),
            out,
            len(indices),
            **weights.constants(depth),
            TOKENS=tokens,
        )
        return out


@triton.jit(do_not_specialize=["tokens"])
def _quantised_matmul(
    values: tl.tensor,
    scales: tl.tensor,
    offsets: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    bias: tl.tensor,
    x: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    ELEMENT: tl.constexpr,
    GROUP: tl.constexpr,
    SPAN: tl.constexpr,
    DEPTH: tl.constexpr,
    UNIT: tl.constexpr,
    ROWS: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    # Programs that share weights start together, so those cross the memory bus once.
    token = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)
    wanted = tl.program_id(1).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    row = tl.minimum(wanted, rows - 1)
    split, splits = tl.program_id(2), tl.num_programs(2)
    steps = (columns + DEPTH - 1) // DEPTH
    total = multiply(
        values,
        scales,
        offsets,
        rows,
        columns,
        row,
        x,
        token,
        token < tokens,
        steps * split // splits,
        steps * (split + 1) // splits,
        ELEMENT,
        GROUP,
        SPAN,
        DEPTH,
        UNIT,
        ROWS,
        TOKENS,
    )
    if bias is not None:
        total += tl.load(bias + row, split == 0, 0.0)[None, :]
    at = (token[:, None] * splits + split) * rows + wanted[None, :]
    tl.store(out + at, total, (token < tokens)[:, None] & (wanted < rows)[None, :])


@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=["indices"])
def _look_up(
    values: tl.tensor,
    scales: tl.tensor,
    offsets: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    indices: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    ELEMENT: tl.constexpr,
    GROUP: tl.constexpr,
    SPAN: tl.constexpr,
    DEPTH: tl.constexpr,
    UNIT: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)
    index = tl.load(indices + token, token < tokens, 0).to(tl.int64)
    inside = (index >= 0) & (index < rows)
    row, first = tl.where(inside, index, 0), tl.program_id(1) * DEPTH
    found = dequantize(
        values,
        scales,
        offsets,
        rows,
        columns,
        row,
        first,
        ELEMENT,
        GROUP,
        SPAN,
        DEPTH,
        UNIT,
        TOKENS,
    ).to(tl.float32)
    if not GROUP:
        found *= tl.load(scales + row)[:, None]
    column = first + tl.arange(0, DEPTH)[None, :]
    live = (token < tokens)[:, None] & (column < columns)
    tl.store(out + token[:, None] * columns + column, tl.where(inside[:, None], found, 0.0), live)
