"""The delta rule for sequences that bring one token: one read and one write of the state."""

import triton
import triton.language as tl
from torch import Tensor

from runtime.kernels.interface import Batch
from runtime.kernels.triton.gdn.layer import GdnArgs, load_gates, unit
from runtime.kernels.triton.tiles import cdiv, padded

_TILE = 4096


def step(
    layer: GdnArgs, convolved: Tensor, projected: Tensor, batch: Batch, readouts: Tensor
) -> None:
    # The state's columns are independent: a large head is cut up, and small ones share a program.
    width = min(padded(layer.value_dim), max(1, _TILE // layer.key_width))
    heads = max(1, _TILE // (layer.key_width * width))
    _step[len(batch.past), cdiv(layer.value_heads, heads), cdiv(layer.value_dim, width)](
        layer.recurrent,
        *layer.recurrent.stride()[:2],
        layer.decay_rate,
        layer.dt_bias,
        convolved,
        projected,
        readouts,
        batch.starts,
        batch.past,
        batch.slots,
        batch.captures,
        layer.heads,
        SCALE=layer.key_dim**-0.5,
        **layer.sizes,
        VALUE_DIM=layer.value_dim,
        COLUMNS=layer.columns,
        HEADS=heads,
        KEY_WIDTH=layer.key_width,
        WIDTH=width,
    )


@triton.jit(do_not_specialize=["heads"])
def _step(
    recurrent: tl.tensor,
    slot_stride: tl.tensor,
    head_stride: tl.tensor,
    decay_rate: tl.tensor,
    dt_bias: tl.tensor,
    convolved: tl.tensor,
    projected: tl.tensor,
    readouts: tl.tensor,
    starts: tl.tensor,
    past: tl.tensor,
    slots: tl.tensor,
    captures: tl.tensor,
    heads: tl.tensor,
    SCALE: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    CHANNELS: tl.constexpr,
    COLUMNS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    sequence = tl.program_id(0)
    token = tl.load(starts + sequence).to(tl.int64)
    if tl.load(starts + sequence + 1) - token > 1:
        return
    value_head = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    head, member = (value_head // GROUP).to(tl.int64), value_head % GROUP
    row = tl.arange(0, KEY_WIDTH)[None, :]
    column = tl.program_id(2) * WIDTH + tl.arange(0, WIDTH)[None, :]
    inside = head < heads
    rows, columns = inside & (row < KEY_DIM), inside & (column < VALUE_DIM)

    # [HEADS, KEY_WIDTH, WIDTH]
    row_starts = head * head_stride + (member * KEY_DIM + row) * VALUE_DIM
    cells = recurrent + row_starts[:, :, None] + column[:, None, :]
    live = rows[:, :, None] & columns[:, None, :]
    own = cells + tl.load(slots + sequence).to(tl.int64) * slot_stride
    state = tl.load(own, live & (tl.load(past + sequence) > 0), 0.0)

    inputs = convolved + (token * heads + head) * CHANNELS
    q = unit(tl.load(inputs + row, rows, 0.0))[:, :, None] * SCALE
    k = unit(tl.load(inputs + KEY_DIM + row, rows, 0.0))[:, :, None]
    v = tl.load(inputs + 2 * KEY_DIM + member * VALUE_DIM + column, columns, 0.0).to(tl.float32)
    beta, log_decay = load_gates(
        projected + (token * heads + head + 1) * COLUMNS - 2 * GROUP + member,
        inside,
        tl.load(decay_rate + value_head, inside, 0.0),
        tl.load(dt_bias + value_head, inside, 0.0),
        GROUP,
    )
    state *= tl.exp(log_decay)[:, :, None]
    state += k * (beta * (v - tl.sum(k * state, 1)))[:, None, :]
    readout = (token * heads * GROUP + value_head) * VALUE_DIM + column
    tl.store(readouts + readout, tl.sum(q * state, 1), columns)

    # No thread may overwrite the state before all have read it.
    tl.debug_barrier()
    tl.store(own, state, live)
    capture = tl.load(captures + token).to(tl.int64)
    if capture >= 0:
        tl.store(cells + capture * slot_stride, state, live)
