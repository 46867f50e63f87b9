"""A matrix as an operation: its matmul with activations, and its rows as an embedding.

A matrix may lie in pieces, which one kernel call runs in turn. A tile reads whole rows of inputs,
so pieces that each take some of the inputs need them *apart*: all of the first piece's rows, then
all of the second's.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from runtime.devices.tape import recording
from runtime.kernels.cpu import matmul, simd
from runtime.kernels.cpu.arithmetic import Choose
from runtime.kernels.cpu.jit import CRecord, Kernel, read_record
from runtime.kernels.cpu.matmul import CHUNK_ROWS, RUNS_PER_THREAD
from runtime.kernels.cpu.packing import MatrixPacker, PackedFields
from runtime.kernels.cpu.tensors import address_of, count_rows
from runtime.kernels.cpu.thread_pool import KernelArgs, ThreadPool, claim
from runtime.kernels.cpu.tiles import BLOCK
from runtime.kernels.interface import Allocate, Packed
from runtime.kernels.matrix import Matrix

_ITEM_ROWS = 16

Join = Literal["rows", "rows apart", "columns"]
"""What each piece has of the matrix. With "rows apart" the outputs are left apart, as the inputs of
"columns" must be."""


class _Link(NamedTuple):
    """One piece of a matrix and its place in the whole, as a linked list for compiled code."""

    packed: int
    weights: int
    inputs_before: int  # for each row, in the earlier pieces' inputs
    outputs_before: int  # likewise, if they lie apart
    first_output: int  # in a row that all pieces write
    first_block: int  # of the blocks of panels that threads divide
    following: int  # or 0


class PackedLinear:
    """A linear layer, or a SwiGLU's gate and up, packed for the CPU's matmul kernel."""

    def __init__(
        self, workers: ThreadPool, pieces: Sequence[tuple[MatrixPacker, Tensor]], join: Join
    ) -> None:
        self._workers, self._pieces = workers, pieces
        self._multiply, self._look_up = _multiply.address, _look_up.address
        self._take_apart = _take_apart.address
        fields = [packer.fields for packer, _ in pieces]
        summed, apart = join == "columns", join == "rows apart"
        side_by_side, stacked = (fields, fields[:1]) if summed else (fields[:1], fields)
        self._depth = sum(each.inputs for each in side_by_side)
        self._columns = sum(each.columns for each in stacked)
        self._blocks = sum(each.panels for each in stacked) // BLOCK
        self._records: list[CRecord] = []
        self._first = 0
        for index, own in reversed(list(enumerate(fields))):
            left, above = (fields[:index], []) if summed else ([], fields[:index])
            pitch = own.columns if apart else self._columns
            packed = CRecord(own._replace(pitch=pitch, adds=bool(left)))
            outputs = sum(each.columns for each in above)
            link = _Link(
                packed.address,
                pieces[index][1].data_ptr(),
                inputs_before=sum(each.inputs for each in left),
                outputs_before=outputs if apart else 0,
                first_output=0 if apart else outputs,
                first_block=sum(each.panels for each in above) // BLOCK,
                following=self._first,
            )
            self._records += packed, CRecord(link)
            self._first = self._records[-1].address

    @classmethod
    def pack(
        cls,
        workers: ThreadPool,
        choose: Choose,
        allocate: Allocate,
        *matrices: Matrix,
        gelu: bool = False,
    ) -> "PackedLinear":
        packer = MatrixPacker(choose, *matrices, gelu=gelu)
        weights = allocate(packer.nbytes)
        packer.pack(weights, *matrices)
        workers.reserve(matmul=matmul.scratch_floats(packer.fields))
        return cls(workers, [(packer, weights)], "rows")

    @classmethod
    def joined(cls, workers: ThreadPool, pieces: Sequence[Packed], join: Join) -> "PackedLinear":
        return cls(workers, [each for piece in pieces for each in piece.op._pieces], join)

    def apart(self, x: Tensor) -> Tensor:
        """Lay out inputs for pieces that each have some columns."""
        if (rows := count_rows(x, self._depth)) == 1:
            return x
        out = torch.empty_like(x)
        job = self._first, x.data_ptr(), out.data_ptr(), rows, self._depth
        self._workers.run(self._take_apart, *job)
        return out

    def __call__(self, x: Tensor) -> Tensor:
        rows = count_rows(x, self._depth)
        out = x.new_empty(rows, self._columns)
        if (tape := recording()) is not None:
            for _, weights in self._pieces:
                tape.note_reading(weights.data_ptr(), weights.nbytes)
        job = self._first, x.data_ptr(), out.data_ptr(), rows, self._blocks
        self._workers.run(self._multiply, *job)
        return out

    def rows(self, indices: Tensor) -> Tensor:
        count = indices.shape[0]
        source = address_of(indices, torch.int32, count)
        out = torch.empty(count, self._depth, dtype=torch.float32)
        self._workers.run(self._look_up, self._first, source, out.data_ptr(), count, self._depth)
        return out


@Kernel
def _multiply(job: int, scratch: int) -> int:
    """Pieces that are summed have the same blocks, so one thread adds up each output, in order."""
    call = read_record(KernelArgs, job)
    chunks, blocks = -(-call.rows // CHUNK_ROWS), call.extra
    runs = 1 if call.threads == 1 else min(blocks, RUNS_PER_THREAD * call.threads)
    item, ready, inputs = claim(job), (0, 0), 0
    while item < chunks * runs:
        chunk, run, link = item // runs, item % runs, call.constants
        top = call.rows * chunk // chunks
        rows = call.rows * (chunk + 1) // chunks - top
        while link:
            piece = read_record(_Link, link)
            m = read_record(PackedFields, piece.packed)
            first = max(blocks * run // runs - piece.first_block, 0)
            stop = min(blocks * (run + 1) // runs - piece.first_block, m.panels // BLOCK)
            if first < stop:
                x = call.source + 4 * (call.rows * piece.inputs_before + top * m.inputs)
                at = call.rows * piece.outputs_before + top * m.pitch + piece.first_output
                out = call.target + 4 * at
                if ready != (link, chunk):
                    ready, inputs = (
                        (link, chunk),
                        matmul.prepare(m, piece.weights, x, rows, scratch),
                    )
                matmul.multiply(m, piece.weights, inputs, out, rows, first, stop, scratch)
            link = piece.following
        item = claim(job)
    return 0


@Kernel
def _take_apart(job: int, scratch: int) -> int:
    call = read_record(KernelArgs, job)
    top = claim(job) * _ITEM_ROWS
    while top < call.rows:
        link = call.constants
        while link:
            piece = read_record(_Link, link)
            depth = read_record(PackedFields, piece.packed).inputs
            source = simd.floats(call.source) + piece.inputs_before
            target = simd.floats(call.target) + call.rows * piece.inputs_before
            for row in range(top, min(top + _ITEM_ROWS, call.rows)):
                simd.copy(target + row * depth, source + row * call.extra, depth)
            link = piece.following
        top = claim(job) * _ITEM_ROWS
    return 0


@Kernel
def _look_up(job: int, scratch: int) -> int:
    call = read_record(KernelArgs, job)
    row, depth = claim(job), call.extra
    while row < call.rows:
        out, link = call.target + 4 * row * depth, call.constants
        for k in range(depth):
            simd.floats(out)[k] = 0.0
        while link:
            piece = read_record(_Link, link)
            m = read_record(PackedFields, piece.packed)
            column = simd.pointer(call.source, "int32")[row] - piece.first_output
            if 0 <= column < m.columns:
                matmul.read_column(m, piece.weights, column, out, scratch)
            link = piece.following
        row = claim(job)
    return 0
