"""Adds up what several programs computed for one token, always in the same order."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from runtime.kernels.triton.tiles import cdiv, padded

_TILE = 1024


def add_up(parts: Tensor, shares: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Sum [tokens, count, columns] over `count`, weighted by float32 [tokens, count] if given. A
    part whose share is zero is not read."""
    tokens, count, columns = parts.shape
    out = parts.new_empty(tokens, columns, dtype=dtype)
    width = min(padded(columns), _TILE)
    rows = _TILE // width
    _add_up[cdiv(tokens, rows), cdiv(columns, width)](
        parts, shares, out, tokens, count, columns, ROWS=rows, WIDTH=width
    )
    return out


@triton.jit(do_not_specialize=["tokens", "count"])
def _add_up(
    parts: tl.tensor,
    shares: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    count: tl.tensor,
    columns: tl.tensor,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)[None, :]
    live = (token < tokens) & (column < columns)
    total = tl.full([ROWS, WIDTH], 0.0, tl.float32)
    for part in range(count):
        at = token * count + part
        if shares is None:
            total += tl.load(parts + at * columns + column, live, 0.0)
        else:
            share = tl.load(shares + at, token < tokens, 0.0)
            total += share * tl.load(parts + at * columns + column, live & (share != 0), 0.0)
    tl.store(out + token * columns + column, total, live)
