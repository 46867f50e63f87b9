"""The gated RMS norm of each value head's readout."""

import triton
import triton.language as tl
from torch import Tensor

from runtime.kernels.triton.gdn.layer import GdnArgs
from runtime.kernels.triton.tiles import cdiv, padded

_TILE = 2048


def gated_norm(layer: GdnArgs, readouts: Tensor, projected: Tensor) -> Tensor:
    out = projected.new_empty(len(projected), layer.value_heads * layer.value_dim)
    count, width = len(projected) * layer.value_heads, padded(layer.value_dim)
    rows = max(1, _TILE // width)
    _gated_norm[(cdiv(count, rows),)](
        readouts,
        projected,
        layer.norm,
        out,
        count,
        EPS=layer.eps,
        GROUP=layer.group,
        VALUE_DIM=layer.value_dim,
        CHANNELS=layer.channels,
        COLUMNS=layer.columns,
        ROWS=rows,
        WIDTH=width,
    )
    return out


@triton.jit(do_not_specialize=["count"])
def _gated_norm(
    readouts: tl.tensor,
    projected: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    EPS: tl.constexpr,
    GROUP: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    CHANNELS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    # Rows run over [tokens, key heads, group].
    index = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, WIDTH)[None, :]
    live = (index < count) & (column < VALUE_DIM)
    x = tl.load(readouts + index * VALUE_DIM + column, live, 0.0)
    gates = projected + index // GROUP * COLUMNS + CHANNELS + index % GROUP * VALUE_DIM
    z = tl.load(gates + column, live, 0.0).to(tl.float32)
    x *= tl.rsqrt(tl.sum(x * x, 1) / VALUE_DIM + EPS)[:, None]
    x *= tl.load(weight + column, column < VALUE_DIM, 0.0)
    tl.store(out + index * VALUE_DIM + column, x * z * tl.sigmoid(z), live)
