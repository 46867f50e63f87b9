"""The part of chunked prefill that needs no state, for all chunks at once.

Within a chunk that starts from state S, let D[i, j] be the decay from just after token j through
token i, and d[i] the decay from the start through token i. Token i adds outer(k[i], u[i]) to the
state, where

    (I + A) u = beta * (v - d * (k @ S)),    A[i, j] = beta[i] D[i, j] dot(k[i], k[j]) for j < i,

and reads out d * (q @ S) + P @ u, where P[i, j] = D[i, j] dot(q[i], k[j]) for j <= i.

Each decay is the exponential of a sum over just its own tokens. A quotient of running products
would overflow under strong decay, and a difference of running sums would lose its digits.

A matmul would spread a NaN to earlier tokens, through the zeros above the diagonal. So k and A
hold zeros in its place, and it travels in the token's log decay or beta, which reach only that
token and later ones.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from runtime.kernels.interface import Batch
from runtime.kernels.triton.gdn.layer import GdnArgs, is_finite, load_gates, unit
from runtime.kernels.triton.ragged import find_tile, tile_count

CHUNK = 32


class ChunkMatrices(NamedTuple):
    """The per-chunk matrices of Gated DeltaNet's chunked prefill, a row for each token."""

    solver: Tensor  # [tokens, value heads, CHUNK]: inverse(I + A) * beta
    reader: Tensor  # [tokens, value heads, CHUNK]: P
    log_decays: Tensor  # [tokens, value heads] float32: each token's own


def solve_chunks(
    layer: GdnArgs, convolved: Tensor, projected: Tensor, batch: Batch
) -> ChunkMatrices:
    """Compute the matrices and normalise q and k in `convolved`. Skips one-token sequences."""
    shape = len(convolved), layer.value_heads
    chunks = ChunkMatrices(
        convolved.new_empty(*shape, CHUNK),
        convolved.new_empty(*shape, CHUNK),
        convolved.new_empty(shape, dtype=torch.float32),
    )
    _solve[tile_count(batch, CHUNK), layer.heads](
        *chunks,
        layer.decay_rate,
        layer.dt_bias,
        convolved,
        projected,
        batch.starts,
        len(batch.past),
        SCALE=layer.key_dim**-0.5,
        PRECISION="ieee" if convolved.dtype == torch.float32 else "tf32x3",
        **layer.sizes,
        COLUMNS=layer.columns,
        CHUNK=CHUNK,
        LEVELS=CHUNK.bit_length() - 1,
        KEY_WIDTH=layer.key_width,
        num_stages=1,
    )
    return chunks


@triton.jit(do_not_specialize=["sequences"])
def _solve(
    solver: tl.tensor,
    reader: tl.tensor,
    log_decays: tl.tensor,
    decay_rate: tl.tensor,
    dt_bias: tl.tensor,
    convolved: tl.tensor,
    projected: tl.tensor,
    starts: tl.tensor,
    sequences: tl.tensor,
    SCALE: tl.constexpr,
    PRECISION: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr,
    CHANNELS: tl.constexpr,
    COLUMNS: tl.constexpr,
    CHUNK: tl.constexpr,
    LEVELS: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
) -> None:
    _, start, count, first = find_tile(starts, sequences, tl.program_id(0), CHUNK, 1)
    if (count == 1) | (first >= count):
        return
    head = tl.program_id(1)
    token = tl.arange(0, CHUNK)
    live = first + token < count
    cell = (start + first + token) * tl.num_programs(1) + head
    channel = tl.arange(0, KEY_WIDTH)[None, :]
    inputs = convolved + cell[:, None] * CHANNELS + channel
    mask = live[:, None] & (channel < KEY_DIM)
    q = (unit(tl.load(inputs, mask, 0.0)) * SCALE).to(convolved.dtype.element_ty)
    k = unit(tl.load(inputs + KEY_DIM, mask, 0.0))
    sound_key = is_finite(tl.sum(k, 1))
    k = tl.where(sound_key[:, None], k, 0.0).to(convolved.dtype.element_ty)
    # These belong to this program alone, but all its threads must have read them.
    tl.debug_barrier()
    tl.store(inputs, q, mask)
    tl.store(inputs + KEY_DIM, k, mask)
    kk = tl.dot(k, tl.trans(k), input_precision="ieee")
    qk = tl.dot(q, tl.trans(k), input_precision="ieee")

    i, j = token[:, None], token[None, :]
    for member in range(GROUP):
        beta, log_decay = load_gates(
            projected + (cell + 1) * COLUMNS - 2 * GROUP + member,
            live,
            tl.load(decay_rate + head * GROUP + member),
            tl.load(dt_bias + head * GROUP + member),
            GROUP,
        )
        log_decay = tl.where(sound_key, log_decay, float("nan"))
        decay = tl.exp(tl.cumsum(tl.where(j < i, log_decay[:, None], 0.0), 0))
        a = beta[:, None] * decay * kk
        a = tl.where((j < i) & is_finite(a), a, 0.0)
        # Each level joins the inverses of neighbouring diagonal blocks. A power series would take
        # as many matmuls, but its terms grow huge when keys repeat.
        inverse = tl.where(i == j, 1.0, tl.where((i ^ j) == 1, -a, 0.0))
        for level in range(1, LEVELS):
            link = tl.where((i ^ j) >> level == 1, a, 0.0)
            link = tl.dot(link, inverse, input_precision=PRECISION)
            inverse -= tl.dot(inverse, link, input_precision=PRECISION)
        at = cell * GROUP + member
        tl.store(log_decays + at, log_decay, live)
        inverse = tl.where(j <= i, inverse * beta[None, :], 0.0)
        tl.store(solver + at[:, None] * CHUNK + j, inverse, live[:, None])
        tl.store(reader + at[:, None] * CHUNK + j, tl.where(j <= i, decay * qk, 0.0), live[:, None])
