"""The tuned CPU back end: numba kernels on a small layer of explicit vectors.

Weights and caches stay in their own formats. Activations are float32, which a matmul may round as
it reads them (`arithmetic.py`). Results do not depend on the number of threads.
"""

from collections.abc import Collection, Iterable, Sequence
from functools import partial

import torch
from torch import Tensor

from runtime.devices import tape
from runtime.kernels.cpu import attention, gdn, linear, norm, rope, sampling, thread_pool
from runtime.kernels.cpu.arithmetic import Instructions
from runtime.kernels.cpu.experts import PackedExperts
from runtime.kernels.cpu.jit import Kernel
from runtime.kernels.cpu.packing import inner_loops, packed_bytes
from runtime.kernels.cpu.rows import copy_rows
from runtime.kernels.cpu.tensors import BatchBinder
from runtime.kernels.cpu.weight_memory import WeightMemory
from runtime.kernels.formats import Format
from runtime.kernels.interface import (
    Allocate,
    AttentionParams,
    ExpertParams,
    ExpertsOp,
    GdnParams,
    LinearOp,
    MixerOp,
    NormOp,
    Packed,
    UnaryOp,
)
from runtime.kernels.matrix import Matrix
from runtime.kernels.reference.pages import update_pages

_NATIVE = Instructions()


def precompile(formats: Iterable[Format], expert_formats: Collection[Format], dtype: str) -> None:
    """Compile what a model needs whose matrices and experts have these formats, or load it from
    disk. Starts no thread, so ranks may fork after it."""
    tape.precompile()
    thread_pool.entries()
    for format in *formats, *expert_formats:
        inner_loops(format, _NATIVE.arithmetic(dtype, format))
    for kernel in Kernel.defined:
        if expert_formats or kernel.function.__module__ != PackedExperts.__module__:
            kernel.build()


class CpuKernels:
    """The back end of numba SIMD kernels for CPUs. Its operations share threads and scratch memory,
    so call them from one thread at a time."""

    name = "cpu"
    activations = torch.float32
    update_pages = staticmethod(update_pages)  # only an emulated GPU keeps tables resident

    def __init__(
        self, threads: int, dtype: str = "float32", instructions: Instructions = _NATIVE
    ) -> None:
        """`dtype` is the precision that the model is asked to run in."""
        self._choose = partial(instructions.arithmetic, dtype)
        self._workers = thread_pool.ThreadPool(threads)
        self._memory = WeightMemory()
        self._batches = BatchBinder()
        self.sampling = sampling.CpuSampling(self._workers)

    def linear(self, matrix: Matrix, allocate: Allocate | None = None) -> LinearOp:
        return self._pack(allocate, matrix)

    def swiglu(self, gate: Matrix, up: Matrix, allocate: Allocate | None = None) -> UnaryOp:
        return self._pack(allocate, gate, up)

    def geglu(self, gate: Matrix, up: Matrix, allocate: Allocate | None = None) -> UnaryOp:
        return self._pack(allocate, gate, up, gelu=True)

    def stack_rows(self, pieces: Sequence[Packed]) -> LinearOp:
        return linear.PackedLinear.joined(self._workers, pieces, "rows")

    def stack_columns(self, pieces: Sequence[Packed]) -> UnaryOp:
        joined = linear.PackedLinear.joined(self._workers, pieces, "columns")
        return (lambda x: joined(joined.apart(x))) if len(pieces) > 1 else joined

    def mlp(self, swiglus: Sequence[Packed], downs: Sequence[Packed]) -> UnaryOp:
        swiglu = linear.PackedLinear.joined(self._workers, swiglus, "rows apart")
        down = linear.PackedLinear.joined(self._workers, downs, "columns")
        return lambda x: down(swiglu(x))

    def matrix_bytes(self, rows: int, columns: int, format: Format) -> int:
        return packed_bytes(rows, columns, format, self._choose(format))

    def experts(
        self,
        params: ExpertParams,
        gate: Matrix,
        up: Matrix,
        down: Matrix,
        allocate: Allocate | None = None,
    ) -> ExpertsOp:
        allocate = allocate or self._memory.take
        return PackedExperts.pack(self._workers, self._choose, allocate, params, gate, up, down)

    def stack_experts(self, pieces: Sequence[Packed]) -> ExpertsOp:
        return PackedExperts.joined(self._workers, pieces)

    def expert_bytes(self, experts: int, columns: int, hidden: int, format: Format) -> int:
        gate_and_up = self.matrix_bytes(2 * columns, hidden, format)
        return experts * (gate_and_up + self.matrix_bytes(hidden, columns, format))

    def norm(self, weight: Tensor, eps: float) -> NormOp:
        return norm.AddAndNorm(self._workers, weight, eps)

    def attention(
        self,
        params: AttentionParams,
        keys: Tensor,
        values: Tensor,
        key_scales: Tensor | None = None,
        value_scales: Tensor | None = None,
    ) -> MixerOp:
        cache = keys, values, key_scales, value_scales
        coarse = keys.dtype in (torch.bfloat16, torch.int8, torch.float8_e4m3fn)
        in_bfloat16 = coarse and self._choose(Format("bfloat16")).inputs == "bfloat16"
        return attention.PagedAttention(self._workers, self._batches, params, *cache, in_bfloat16)

    def gdn(self, params: GdnParams, recurrent: Tensor, conv: Tensor) -> MixerOp:
        return gdn.GatedDeltaNet(self._workers, self._batches, params, recurrent, conv)

    def rotations(self, positions: Tensor, table: Tensor) -> tuple[Tensor, Tensor]:
        return rope.rotations(self._workers, positions, table)

    def gather_rows(self, source: Tensor, rows: Tensor, out: Tensor) -> None:
        copy_rows(self._workers, source, rows, out, scatter=False)

    def scatter_rows(self, source: Tensor, rows: Tensor, out: Tensor) -> None:
        copy_rows(self._workers, source, rows, out, scatter=True)

    def _pack(self, allocate: Allocate | None, *matrices: Matrix, gelu: bool = False) -> LinearOp:
        allocate = allocate or self._memory.take
        return linear.PackedLinear.pack(self._workers, self._choose, allocate, *matrices, gelu=gelu)
