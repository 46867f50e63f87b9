"""Finds a program's place in a ragged batch, whose lengths only the device knows.

Sequence s owns the tiles from starts[s] // TILE + s on. That leaves room for each sequence to
begin a tile of its own, and wastes at most one empty tile on it.
"""

import triton
import triton.language as tl
from torch import Tensor

from runtime.kernels.interface import MAX_TENTATIVE, Batch


def tile_count(batch: Batch, tile: int, rows_per_token: int = 1) -> int:
    return len(batch.captures) * rows_per_token // tile + len(batch.past)


def may_have_single_tokens(batch: Batch) -> bool:
    """False only if every sequence brings several tokens."""
    return batch.longest == 1 or len(batch.captures) < len(batch.past) * batch.longest


def longest_short(batch: Batch) -> int:
    """The most tokens that a short sequence may bring, or 0 if there is none. A short sequence is
    a decode or a draft to verify, or no longer than one."""
    tokens, others = len(batch.captures), len(batch.past) - 1
    if batch.longest <= MAX_TENTATIVE:
        return batch.longest
    if tokens - others * batch.longest > MAX_TENTATIVE:
        return 0
    return min(MAX_TENTATIVE, tokens - batch.longest - (others - 1))


def tentative_flags(batch: Batch) -> tuple[Tensor, int]:
    """Return the batch's flags and their count. Passing None would compile a kernel again."""
    return (batch.past, 0) if batch.tentative is None else (batch.tentative, len(batch.past))


@triton.jit
def find_tile(
    starts: tl.tensor,
    sequences: tl.tensor,
    tile: tl.tensor,
    TILE: tl.constexpr,
    ROWS_PER_TOKEN: tl.constexpr,
) -> tuple:
    """A tile's sequence, that sequence's first token and token count, and the tile's first row
    within the sequence. An empty tile's row lies past the sequence's end."""
    sequence = tile * 0
    span = sequences
    while span > 1:
        probe = sequence + span // 2
        reached = tl.load(starts + probe) * ROWS_PER_TOKEN // TILE + probe <= tile
        sequence = tl.where(reached, probe, sequence)
        span -= span // 2
    start = tl.load(starts + sequence)
    count = tl.load(starts + sequence + 1) - start
    first = (tile - sequence - start * ROWS_PER_TOKEN // TILE) * TILE
    return sequence, start.to(tl.int64), count, first


@triton.jit
def find_sequences(starts: tl.tensor, sequences: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """The sequence of each token. Tokens past the batch's end get the last one."""
    sequence = tokens * 0
    span = sequences
    while span > 1:
        probe = sequence + span // 2
        sequence = tl.where(tl.load(starts + probe) <= tokens, probe, sequence)
        span -= span // 2
    return sequence
