"""Causal attention for sequences that are not short, over their cached prefix."""

import triton
import triton.language as tl
from torch import Tensor

from runtime.kernels.interface import Batch
from runtime.kernels.triton.attention.cache import KvCache, attend, gate_and_store
from runtime.kernels.triton.ragged import find_tile, longest_short, tile_count


def prefill(cache: KvCache, queries: Tensor, projected: Tensor, batch: Batch, out: Tensor) -> None:
    rows, keys, warps = _tiling(cache.width, queries.element_size())
    _prefill[tile_count(batch, rows, cache.group), cache.heads](
        *cache.arguments,
        queries,
        projected,
        out,
        batch.starts,
        batch.past,
        batch.pages,
        batch.pages.shape[1],
        len(batch.past),
        longest_short(batch),
        SCALE=cache.scale,
        GATED=cache.gated,
        **cache.sizes,
        ROWS=rows,
        KEYS=keys,
        num_warps=warps,
        num_stages=2,
    )


def _tiling(width: int, item_bytes: int) -> tuple[int, int, int]:
    """Choose a tile's queries, keys and warps, to fit the registers and sm_86's shared memory."""
    if width <= 32:
        return 128, 64, 8
    if item_bytes == 4:
        return 32, 16, 8
    return 128, 64 if width <= 128 else 32, 8


@triton.jit(do_not_specialize=["table_width", "sequences", "short"])
def _prefill(
    keys: tl.tensor,
    values: tl.tensor,
    key_stride: tl.tensor,
    key_head_stride: tl.tensor,
    value_stride: tl.tensor,
    value_head_stride: tl.tensor,
    key_scales: tl.tensor,
    value_scales: tl.tensor,
    scale_stride: tl.tensor,
    scale_head_stride: tl.tensor,
    queries: tl.tensor,
    projected: tl.tensor,
    out: tl.tensor,
    starts: tl.tensor,
    past: tl.tensor,
    pages: tl.tensor,
    table_width: tl.tensor,
    sequences: tl.tensor,
    short: tl.tensor,
    SCALE: tl.constexpr,
    GATED: tl.constexpr,
    GROUP: tl.constexpr,
    PAGE: tl.constexpr,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    # Late tiles see the most keys, so they start first.
    tile = tl.num_programs(0) - 1 - tl.program_id(0)
    sequence, start, count, first = find_tile(starts, sequences, tile, ROWS, GROUP)
    if (count <= short) | (first >= count * GROUP):
        return
    head = tl.program_id(1).to(tl.int64)
    # Rows run over [tokens, group], so a group of any size fills the tile and shares its keys.
    index = first + tl.arange(0, ROWS)
    token, member = index // GROUP, index % GROUP
    cell = (start + token) * tl.num_programs(1) + head
    channel = tl.arange(0, WIDTH)[None, :]
    at = ((cell * GROUP + member) * DIM)[:, None] + channel
    q = tl.load(queries + at, (token < count)[:, None] & (channel < DIM), 0.0)
    cached = tl.load(past + sequence)
    mixed, _ = attend(
        q,
        cached + token,
        keys + head * key_head_stride,
        values + head * value_head_stride,
        key_stride,
        value_stride,
        key_scales,
        value_scales,
        scale_stride,
        scale_head_stride,
        head,
        pages + sequence.to(tl.int64) * table_width,
        0,
        cached + tl.minimum(count, (first + ROWS - 1) // GROUP + 1),
        SCALE,
        PAGE,
        DIM,
        ROWS,
        WIDTH,
        KEYS,
    )
    gate_and_store(mixed, cell, member, token < count, projected, out, GATED, GROUP, DIM, WIDTH)
