"""Carries the state through a sequence's chunks. `solve` has the equations."""

import triton
import triton.language as tl
from torch import Tensor

from runtime.kernels.interface import Batch
from runtime.kernels.triton.gdn.layer import GdnArgs, is_finite
from runtime.kernels.triton.gdn.solve import CHUNK, ChunkMatrices
from runtime.kernels.triton.ragged import tentative_flags
from runtime.kernels.triton.tiles import cdiv, padded

_WIDTH = 32  # columns of the state that one program keeps in registers


def scan(
    layer: GdnArgs, convolved: Tensor, chunks: ChunkMatrices, batch: Batch, readouts: Tensor
) -> None:
    width = min(_WIDTH, padded(layer.value_dim))
    _scan[len(batch.past), layer.value_heads, cdiv(layer.value_dim, width)](
        layer.recurrent,
        *layer.recurrent.stride()[:2],
        *chunks,
        convolved,
        readouts,
        batch.starts,
        batch.past,
        batch.slots,
        batch.captures,
        *tentative_flags(batch),
        layer.heads,
        **layer.sizes,
        VALUE_DIM=layer.value_dim,
        CHUNK=CHUNK,
        KEY_WIDTH=layer.key_width,
        WIDTH=width,
        num_stages=1,
    )


@triton.jit
def _state_after(
    last: tl.tensor,
    state: tl.tensor,
    k: tl.tensor,
    u: tl.tensor,
    log_decay: tl.tensor,
    broken: tl.tensor,
    CHUNK: tl.constexpr,
) -> tl.tensor:
    """The state after a chunk's token `last`, from the state at the chunk's start."""
    token = tl.arange(0, CHUNK)
    counted = tl.where(token <= last, log_decay, 0.0)
    later = tl.sum(tl.where(token[None, :] > token[:, None], counted[None, :], 0.0), 1)
    faded = tl.where(token <= last, tl.exp(later), 0.0)[:, None] * u
    kept = state * tl.where(last < broken, tl.exp(tl.sum(counted, 0)), float("nan"))
    return tl.dot(tl.trans(k), faded.to(k.dtype), kept, input_precision="ieee")


@triton.jit(do_not_specialize=["flags", "heads"], do_not_specialize_on_alignment=["tentative"])
def _scan(
    recurrent: tl.tensor,
    slot_stride: tl.tensor,
    head_stride: tl.tensor,
    solver: tl.tensor,
    reader: tl.tensor,
    log_decays: tl.tensor,
    convolved: tl.tensor,
    readouts: tl.tensor,
    starts: tl.tensor,
    past: tl.tensor,
    slots: tl.tensor,
    captures: tl.tensor,
    tentative: tl.tensor,
    flags: tl.tensor,
    heads: tl.tensor,
    GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    CHANNELS: tl.constexpr,
    CHUNK: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    sequence = tl.program_id(0)
    start, stop = tl.load(starts + sequence), tl.load(starts + sequence + 1)
    if stop - start == 1:
        return
    head, member = (tl.program_id(1) // GROUP).to(tl.int64), tl.program_id(1) % GROUP
    row = tl.arange(0, KEY_WIDTH)
    column = tl.program_id(2) * WIDTH + tl.arange(0, WIDTH)[None, :]
    cell = recurrent + head * head_stride + member * KEY_DIM * VALUE_DIM
    within = row[:, None] * VALUE_DIM + column
    inside = (row[:, None] < KEY_DIM) & (column < VALUE_DIM)
    own = cell + tl.load(slots + sequence).to(tl.int64) * slot_stride
    state = tl.load(own + within, inside & (tl.load(past + sequence) > 0), 0.0)

    token = tl.arange(0, CHUNK)
    for first in range(start, stop, CHUNK):
        live = first + token < stop
        source = (first + token).to(tl.int64) * heads + head
        at = source * GROUP + member
        inputs = convolved + source[:, None] * CHANNELS
        keyed, valued = live[:, None] & (row < KEY_DIM), live[:, None] & (column < VALUE_DIM)
        q = tl.load(inputs + row[None, :], keyed, 0.0)
        k = tl.load(inputs + KEY_DIM + row[None, :], keyed, 0.0)
        v = tl.load(inputs + 2 * KEY_DIM + member * VALUE_DIM + column, valued, 0.0)
        square = at[:, None] * CHUNK + token[None, :]
        log_decay = tl.load(log_decays + at, live, 0.0)
        so_far = tl.where(token[None, :] <= token[:, None], log_decay[None, :], 0.0)
        decay = tl.exp(tl.sum(so_far, 1))[:, None]

        # Only the copy that the tensor cores read is rounded; the state adds up in float32.
        rounded = state.to(k.dtype)
        error = (v.to(tl.float32) - decay * tl.dot(k, rounded, input_precision="ieee")).to(k.dtype)
        solve = tl.load(solver + square, live[:, None], 0.0)
        # The matmuls take zeros for what is not finite, or it would reach earlier tokens. Each
        # column is NaN from its first such token on, which is `broken`.
        sound = is_finite(error)
        u = tl.dot(solve, tl.where(sound, error, 0.0).to(k.dtype), input_precision="ieee")
        sound &= is_finite(u.to(k.dtype))
        u = tl.where(sound, u, 0.0)
        broken = tl.min(tl.where(sound, CHUNK, token[:, None]), 0)[None, :]
        readout = decay * tl.dot(q, rounded, input_precision="ieee")
        read = tl.load(reader + square, live[:, None], 0.0)
        readout = tl.dot(read, u.to(k.dtype), readout, input_precision="ieee")
        readout = tl.where(token[:, None] < broken, readout, float("nan"))
        tl.store(readouts + at[:, None] * VALUE_DIM + column, readout, valued)

        wanted = tl.where(tl.load(captures + first + token, live, -1) >= 0, token, CHUNK)
        last = tl.min(wanted, 0)
        while last < CHUNK:
            copy = cell + tl.load(captures + first + last).to(tl.int64) * slot_stride
            captured = _state_after(last, state, k, u, log_decay, broken, CHUNK)
            tl.store(copy + within, captured, inside)
            last = tl.min(tl.where(wanted > last, wanted, CHUNK), 0)
        state = _state_after(CHUNK - 1, state, k, u, log_decay, broken, CHUNK)
    # No thread may overwrite the state before all have read it.
    tl.debug_barrier()
    final = tl.load(tentative + sequence, sequence < flags, 0) == 0
    tl.store(own + within, state, inside & final)
