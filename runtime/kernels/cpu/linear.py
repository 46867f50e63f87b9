"""A matrix as an operation: its matmul with activations, and its rows as an embedding."""

import torch
from torch import Tensor

from runtime.devices.tape import recording
from runtime.kernels.cpu import matmul, simd, tiles
from runtime.kernels.cpu.jit import CRecord, Kernel, read_record
from runtime.kernels.cpu.matmul import CHUNK_ROWS, RUNS_PER_THREAD
from runtime.kernels.cpu.packing import MatrixPacker, PackedFields
from runtime.kernels.cpu.tensors import address_of, count_rows
from runtime.kernels.cpu.thread_pool import KernelArgs, ThreadPool, claim
from runtime.kernels.interface import Allocate, Matrix


class PackedLinear:
    """A linear layer, or a SwiGLU's gate and up, packed for the CPU's matmul kernel."""

    def __init__(self, workers: ThreadPool, allocate: Allocate, *matrices: Matrix) -> None:
        self._packer = packer = MatrixPacker(*matrices)
        self._weights = allocate(packer.nbytes)
        packer.pack(self._weights, *matrices)
        self._packed = CRecord(packer.fields)
        self._columns, self._depth = matrices[0].shape
        self._multiply, self._look_up = _multiply.address, _look_up.address
        workers.reserve(matmul=matmul.scratch_floats(packer.fields))
        self._workers = workers

    def __call__(self, x: Tensor) -> Tensor:
        rows, weights = count_rows(x, self._depth), self._weights.data_ptr()
        out = x.new_empty(rows, self._columns)
        if (tape := recording()) is not None:
            tape.note_reading(weights, self._weights.nbytes)
        job = self._packed.address, x.data_ptr(), out.data_ptr(), rows, weights
        self._workers.run(self._multiply, *job)
        return out

    def rows(self, indices: Tensor) -> Tensor:
        count = indices.shape[0]
        source = address_of(indices, torch.int32, count)
        out = torch.empty(count, self._depth, dtype=torch.float32)
        job = self._packed.address, source, out.data_ptr(), count, self._weights.data_ptr()
        self._workers.run(self._look_up, *job)
        return out


@Kernel
def _multiply(job: int, scratch: int) -> int:
    call = read_record(KernelArgs, job)
    m = read_record(PackedFields, call.constants)
    chunks = -(-call.rows // CHUNK_ROWS)
    runs = 1 if call.threads == 1 else min(m.panels // tiles.BLOCK, RUNS_PER_THREAD * call.threads)
    item = claim(job)
    while item < chunks * runs:
        chunk, run = item // runs, item % runs
        top = call.rows * chunk // chunks
        rows = call.rows * (chunk + 1) // chunks - top
        x, out = call.source + 4 * top * m.depth, call.target + 4 * top * m.columns
        matmul.multiply(m, call.extra, x, out, rows, run, runs, scratch)
        item = claim(job)
    return 0


@Kernel
def _look_up(job: int, scratch: int) -> int:
    call = read_record(KernelArgs, job)
    m = read_record(PackedFields, call.constants)
    row = claim(job)
    while row < call.rows:
        column = simd.pointer(call.source, "int32")[row]
        out = call.target + 4 * row * m.depth
        if 0 <= column < m.columns:
            matmul.read_column(m, call.extra, column, out, scratch)
        else:
            for k in range(m.depth):
                simd.floats(out)[k] = 0.0
        row = claim(job)
    return 0
