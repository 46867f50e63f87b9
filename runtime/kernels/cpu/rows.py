"""Copying rows of bytes by index, for the mover."""

from typing import NamedTuple

import torch
from torch import Tensor

from runtime.kernels.cpu import simd
from runtime.kernels.cpu.jit import CRecord, Kernel, read_record
from runtime.kernels.cpu.tensors import address_of
from runtime.kernels.cpu.thread_pool import KernelArgs, ThreadPool, claim

_ITEM_BYTES = 1 << 16


class _CopyFields(NamedTuple):
    """The direction, sizes and strides of one gather or scatter of rows, for compiled code."""

    scatter: int
    limit: int  # rows on the indexed side
    width: int
    source_stride: int
    target_stride: int


def copy_rows(
    workers: ThreadPool, source: Tensor, rows: Tensor, out: Tensor, *, scatter: bool
) -> None:
    (count, width), indexed = (source.shape, out) if scatter else (out.shape, source)
    for side in source, out:
        if side.dtype is not torch.uint8 or side.shape[1] != width or side.stride(1) != 1:
            raise ValueError(
                f"expected rows of {width} adjacent uint8, got {side.dtype} {list(side.shape)}"
            )
    indices = address_of(rows, torch.int64, count)
    limit = indexed.shape[0]
    record = CRecord(_CopyFields(scatter, limit, width, source.stride(0), out.stride(0)))
    job = record.address, source.data_ptr(), out.data_ptr(), count, indices
    workers.run(
        _copy_rows.address, *job, error_message=f"a row index lies outside the {limit} rows"
    )


@Kernel
def _copy_rows(job: int, scratch: int) -> int:
    call = read_record(KernelArgs, job)
    c = read_record(_CopyFields, call.constants)
    source, target = simd.pointer(call.source, "uint8"), simd.pointer(call.target, "uint8")
    indices = simd.pointer(call.extra, "int64")
    for row in range(call.rows):
        if not 0 <= indices[row] < c.limit:
            return 1
    item_rows = _ITEM_BYTES // (c.width + 1) + 1
    first = claim(job) * item_rows
    while first < call.rows:
        for row in range(first, min(first + item_rows, call.rows)):
            read, written = (row, indices[row]) if c.scatter else (indices[row], row)
            simd.copy(target + written * c.target_stride, source + read * c.source_stride, c.width)
        first = claim(job) * item_rows
    return 0
