"""The mover's pack and unpack."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from runtime.kernels.triton.tiles import cdiv

_ROWS = 8
_WORDS = 512


def copy_rows(source: Tensor, rows: Tensor, out: Tensor, *, scatter: bool) -> None:
    """Gather the `rows` of the source, or scatter to the `rows` of the output."""
    if len(rows) == 0:
        return
    source, out = source.view(torch.int64), out.view(torch.int64)
    words = source.shape[1]
    _copy_rows[cdiv(len(rows), _ROWS), cdiv(words, _WORDS)](
        source,
        rows,
        out,
        len(rows),
        words,
        source.stride(0),
        out.stride(0),
        SCATTER=scatter,
        ROWS=_ROWS,
        WORDS=_WORDS,
        num_warps=8,
    )


# Staging slices start anywhere, and a flip must not wait for the compiler.
@triton.jit(
    do_not_specialize=["count", "words", "source_stride", "out_stride"],
    do_not_specialize_on_alignment=["source", "rows", "out"],
)
def _copy_rows(
    source: tl.tensor,
    rows: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    words: tl.tensor,
    source_stride: tl.tensor,
    out_stride: tl.tensor,
    SCATTER: tl.constexpr,
    ROWS: tl.constexpr,
    WORDS: tl.constexpr,
) -> None:
    staged = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    word = tl.program_id(1) * WORDS + tl.arange(0, WORDS)[None, :]
    pooled = tl.load(rows + staged, staged < count, 0)
    live = (staged < count) & (word < words)
    data = tl.load(source + (staged if SCATTER else pooled) * source_stride + word, live)
    tl.store(out + (pooled if SCATTER else staged) * out_stride + word, data, live)
