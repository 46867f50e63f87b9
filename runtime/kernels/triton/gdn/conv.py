"""The causal convolution and its state.

Only a sequence's first tile reaches back into the slot. That same program writes the slot's new
history, from inputs that nothing overwrites, so no program reads what another one writes.
"""

import triton
import triton.language as tl
from torch import Tensor

from runtime.kernels.interface import Batch
from runtime.kernels.triton.gdn.layer import GdnArgs
from runtime.kernels.triton.ragged import find_tile, tentative_flags, tile_count
from runtime.kernels.triton.tiles import cdiv, padded

_WIDTH = 128


def convolve(layer: GdnArgs, projected: Tensor, batch: Batch) -> Tensor:
    """Returns silu of the convolution, as [tokens, key heads, q | k | values]."""
    out = projected.new_empty(len(projected), layer.heads, layer.channels)
    history = layer.conv.shape[2]
    rows = padded(history)  # a second tile must not reach back past the first
    _convolve[tile_count(batch, rows), cdiv(layer.heads * layer.channels, _WIDTH)](
        layer.conv,
        *layer.conv.stride()[:2],
        layer.taps,
        projected,
        out,
        batch.starts,
        batch.past,
        batch.slots,
        batch.captures,
        *tentative_flags(batch),
        len(batch.past),
        layer.heads,
        CHANNELS=layer.channels,
        COLUMNS=layer.columns,
        HISTORY=history,
        ROWS=rows,
        WIDTH=_WIDTH,
        num_warps=8,
    )
    return out


@triton.jit(
    do_not_specialize=["flags", "sequences", "heads"], do_not_specialize_on_alignment=["tentative"]
)
def _convolve(
    conv: tl.tensor,
    slot_stride: tl.tensor,
    head_stride: tl.tensor,
    taps: tl.tensor,
    projected: tl.tensor,
    out: tl.tensor,
    starts: tl.tensor,
    past: tl.tensor,
    slots: tl.tensor,
    captures: tl.tensor,
    tentative: tl.tensor,
    flags: tl.tensor,
    sequences: tl.tensor,
    heads: tl.tensor,
    CHANNELS: tl.constexpr,
    COLUMNS: tl.constexpr,
    HISTORY: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    sequence, start, count, first = find_tile(starts, sequences, tl.program_id(0), ROWS, 1)
    if first >= count:
        return
    index = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)[None, :]  # over [heads, channels]
    head, channel = index // CHANNELS, index % CHANNELS
    inside = index < heads * CHANNELS
    row = tl.arange(0, ROWS)[:, None]
    token = first + row
    live = (token < count) & inside
    pitch = heads.to(tl.int64) * COLUMNS
    inputs = projected + start * pitch + (head * COLUMNS + channel)
    cell = conv + head.to(tl.int64) * head_stride + channel
    history = cell + tl.load(slots + sequence).to(tl.int64) * slot_stride
    resumed = tl.load(past + sequence) > 0
    capture = tl.load(captures + start + token, token < count, -1).to(tl.int64)

    total = tl.full([ROWS, WIDTH], 0.0, tl.float32)
    for tap in tl.static_range(HISTORY + 1):
        at = token + (tap - HISTORY)
        x = tl.load(inputs + at * pitch, live & (at >= 0), 0.0).to(tl.float32)
        if tap < HISTORY:
            x += tl.load(history + (at + HISTORY) * CHANNELS, live & (at < 0) & resumed, 0.0)
        total += x * tl.load(taps + (head * (HISTORY + 1) + tap) * CHANNELS + channel, inside, 0.0)
        if tap > 0:
            tl.store(cell + capture * slot_stride + (tap - 1) * CHANNELS, x, live & (capture >= 0))
    tl.store(out + (start + token) * heads * CHANNELS + index, total * tl.sigmoid(total), live)

    if (first == 0) & (tl.load(tentative + sequence, sequence < flags, 0) == 0):
        kept = (row < HISTORY) & inside
        source = count - HISTORY + row
        last = tl.load(inputs + source * pitch, kept & (source >= 0), 0.0).to(tl.float32)
        last += tl.load(history + (count + row) * CHANNELS, kept & (source < 0) & resumed, 0.0)
        # Other threads of this program may still be reading the old history.
        tl.debug_barrier()
        tl.store(history + row * CHANNELS, last, kept)
