"""A mixture of experts: tokens are sorted by expert, and each expert is then a matmul.

A *pair* is a token and one of its experts that this rank owns. Pairs are numbered in the order of
their experts, and a *chunk* is a run of one expert's pairs. No two threads add to the same
output, and a token sums its experts in its own order, so its bits do not depend on the batch.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from runtime.kernels.cpu import matmul, simd
from runtime.kernels.cpu.arithmetic import Choose
from runtime.kernels.cpu.jit import CRecord, Kernel, compiled, read_record
from runtime.kernels.cpu.matmul import CHUNK_ROWS, RUNS_PER_THREAD
from runtime.kernels.cpu.packing import MatrixPacker, PackedFields
from runtime.kernels.cpu.simd import Pointer
from runtime.kernels.cpu.target import LANES
from runtime.kernels.cpu.tensors import address_of, count_rows
from runtime.kernels.cpu.thread_pool import KernelArgs, ThreadPool, claim, round_up
from runtime.kernels.cpu.tiles import BLOCK
from runtime.kernels.interface import Allocate, ExpertParams, Packed
from runtime.kernels.matrix import Matrix

_MAX_TOKENS = 1024  # that are sorted at once, which bounds the temporaries


class _Routing(NamedTuple):
    """The router's settings and the tables that sort tokens by expert, for compiled code."""

    total: int
    first: int  # of this rank's experts
    own: int
    top_k: int
    renormalise: int
    hidden: int
    logit_stride: int
    scales: int  # [total] float32, or 0
    # What `_route` fills in: float32 shares, and int64 otherwise.
    shares: int  # [tokens, top_k]
    pairs: int  # [tokens, top_k]: the number of each choice, or -1 for another rank's
    tokens: int  # [pairs]
    ends: int  # [own]: of each expert's pairs
    chunks: int  # their count, and then each one's expert, first pair and number of pairs


class _Matrices(NamedTuple):
    """Where the experts' gate-and-up matrices, or their down matrices, lie, for compiled code."""

    packed: int
    experts: int  # int64 [own]: the address of each one's weights
    offset: int  # of this matrix among them
    gathered: int  # where in the scratch a chunk's tokens go; 0 if the source is by pair


class PackedExperts:
    """A rank's experts of one layer on the CPU, packed for its matmul kernel."""

    def __init__(
        self,
        workers: ThreadPool,
        params: ExpertParams,
        packers: tuple[MatrixPacker, MatrixPacker],
        weights: Sequence[Tensor],
    ) -> None:
        """`packers` are those of gate and up, and of down. `weights` has each expert's bytes."""
        self._workers, self._params, self._packers = workers, params, packers
        first, second = packers
        self._hidden, self._columns = first.fields.depth, second.fields.depth
        self._weights = weights
        self._addresses = torch.tensor([each.data_ptr() for each in weights])

        floats = max(matmul.scratch_floats(packer.fields) for packer in packers)
        gathered = workers.reserve(matmul=floats, gathered=CHUNK_ROWS * self._hidden)["gathered"]
        workers.reserve(logits=round_up(params.total, LANES))
        self._packed = CRecord(first.fields), CRecord(second.fields)
        table = self._addresses.data_ptr()
        self._up = CRecord(_Matrices(self._packed[0].address, table, 0, gathered))
        self._down = CRecord(_Matrices(self._packed[1].address, table, first.nbytes, 0))
        self._route, self._multiply = _route.address, _multiply.address
        self._combine = _combine.address

    @classmethod
    def pack(
        cls,
        workers: ThreadPool,
        choose: Choose,
        allocate: Allocate,
        params: ExpertParams,
        gate: Matrix,
        up: Matrix,
        down: Matrix,
    ) -> "PackedExperts":
        params.sizes(gate, up, down)
        own = len(params.own)

        def of_expert(index: int, *matrices: Matrix) -> list[Matrix]:
            height = matrices[0].shape[0] // own
            return [each.take(slice(index * height, (index + 1) * height)) for each in matrices]

        first = MatrixPacker(choose, *of_expert(0, gate, up), gelu=params.activation == "gelu")
        second = MatrixPacker(choose, *of_expert(0, down))
        weights = allocate(own * (first.nbytes + second.nbytes)).chunk(own)
        for index, memory in enumerate(weights):
            first.pack(memory[: first.nbytes], *of_expert(index, gate, up))
            second.pack(memory[first.nbytes :], *of_expert(index, down))
        return cls(workers, params, (first, second), weights)

    @classmethod
    def joined(cls, workers: ThreadPool, pieces: Sequence[Packed]) -> "PackedExperts":
        first, last = pieces[0].op, pieces[-1].op
        params = replace(first._params, own=range(first._params.own.start, last._params.own.stop))
        weights = [each for piece in pieces for each in piece.op._weights]
        return cls(workers, params, first._packers, weights)

    def __call__(self, x: Tensor, logits: Tensor) -> Tensor:
        tokens, total = count_rows(x, self._hidden), self._params.total
        if count_rows(logits, max(total, logits.shape[-1])) != tokens:
            raise ValueError(f"{tokens} tokens came with {len(logits)} rows of logits")
        out = x.new_empty(tokens, self._hidden)
        for start in range(0, tokens, _MAX_TOKENS):
            self._mix(*(each[start : start + _MAX_TOKENS] for each in (x, logits, out)))
        return out

    def _mix(self, x: Tensor, logits: Tensor, out: Tensor) -> None:
        p, tokens, own = self._params, len(x), len(self._params.own)
        pairs = tokens * min(p.top_k, own)
        shares = x.new_empty(tokens, p.top_k)
        sizes = [tokens * p.top_k, pairs, own, 1 + 3 * (own + pairs // CHUNK_ROWS)]
        tables = torch.empty(sum(sizes), dtype=torch.int64).split(sizes)
        inner, results = x.new_empty(pairs, self._columns), x.new_empty(pairs, self._hidden)
        constants = p.total, p.own.start, own, p.top_k, p.renormalise, self._hidden, logits.shape[1]
        scales = 0 if p.scales is None else address_of(p.scales, torch.float32, p.total)
        record = CRecord(_Routing(*constants, scales, *(it.data_ptr() for it in (shares, *tables))))
        run, plan = self._workers.run, record.address
        run(self._route, plan, logits.data_ptr(), 0, tokens, 0)
        run(self._multiply, plan, x.data_ptr(), inner.data_ptr(), 0, self._up.address)
        run(self._multiply, plan, inner.data_ptr(), results.data_ptr(), 0, self._down.address)
        run(self._combine, plan, results.data_ptr(), out.data_ptr(), tokens, 0)


@Kernel
def _route(job: int, scratch: int) -> int:
    """Route and counting-sort on one thread: it is far less work than the matmuls."""
    if claim(job):
        return 0
    call = read_record(KernelArgs, job)
    p = read_record(_Routing, call.constants)
    pairs, ends = simd.pointer(p.pairs, "int64"), simd.pointer(p.ends, "int64")
    for token in range(call.rows):
        logits, at = simd.floats(call.source) + token * p.logit_stride, token * p.top_k
        _choose(p, logits, pairs + at, simd.floats(p.shares) + at, simd.floats(scratch))
    for expert in range(p.own):
        ends[expert] = 0
    for choice in range(call.rows * p.top_k):
        expert = pairs[choice] - p.first
        pairs[choice] = expert if 0 <= expert < p.own else -1
        if pairs[choice] >= 0:
            ends[expert] += 1

    chunks, count, start = simd.pointer(p.chunks, "int64"), 0, 0
    for expert in range(p.own):
        rows, ends[expert] = ends[expert], start
        pieces = -(-rows // CHUNK_ROWS)
        for piece in range(pieces):
            chunk, size = chunks + (1 + 3 * count), (rows + piece) // pieces
            chunk[0], chunk[1], chunk[2] = expert, start, size
            count, start = count + 1, start + size
    chunks[0] = count
    for choice in range(call.rows * p.top_k):
        expert = pairs[choice]
        if expert >= 0:
            pairs[choice] = ends[expert]
            simd.pointer(p.tokens, "int64")[ends[expert]] = choice // p.top_k
            ends[expert] += 1
    return 0


@compiled
def _choose(p: _Routing, logits: Pointer, chosen: Pointer, shares: Pointer, spare: Pointer) -> None:
    """Pick a token's top-k experts, distinct whatever the logits. A NaN makes every share NaN."""
    for expert in range(p.total):
        at = min(expert, p.top_k)
        while at > 0 and logits[expert] > logits[chosen[at - 1]]:
            if at < p.top_k:
                chosen[at] = chosen[at - 1]
            at -= 1
        if at < p.top_k:
            chosen[at] = expert
    best, total = logits[chosen[0]], 0.0
    for expert in range(p.total):
        spare[expert] = math.exp(logits[expert] - best)
        total += spare[expert]
    kept = 0.0
    for at in range(p.top_k):
        shares[at] = spare[chosen[at]] / total
        kept += shares[at]
    if p.renormalise:
        for at in range(p.top_k):
            shares[at] /= kept
    if p.scales:
        for at in range(p.top_k):
            shares[at] *= simd.floats(p.scales)[chosen[at]]


@Kernel
def _multiply(job: int, scratch: int) -> int:
    call = read_record(KernelArgs, job)
    p, stage = read_record(_Routing, call.constants), read_record(_Matrices, call.extra)
    m = read_record(PackedFields, stage.packed)
    chunks, tokens = simd.pointer(p.chunks, "int64"), simd.pointer(p.tokens, "int64")
    wanted = -(-RUNS_PER_THREAD * call.threads // max(1, chunks[0]))
    blocks = m.panels // BLOCK
    runs = 1 if call.threads == 1 else min(blocks, wanted)
    item, ready, x = claim(job), -1, 0
    while item < chunks[0] * runs:
        chunk = chunks + (1 + 3 * (item // runs))
        expert, top, rows = chunk[0], chunk[1], chunk[2]
        weights = simd.pointer(stage.experts, "int64")[expert] + stage.offset
        if ready != top:
            x = scratch + stage.gathered if stage.gathered else call.source + 4 * top * m.depth
            for row in range(rows if stage.gathered else 0):
                source = simd.floats(call.source) + tokens[top + row] * m.depth
                simd.copy(simd.floats(x) + row * m.depth, source, m.depth)
            ready, x = top, matmul.prepare(m, weights, x, rows, scratch)
        out = call.target + 4 * top * m.columns
        first, end = blocks * (item % runs) // runs, blocks * (item % runs + 1) // runs
        matmul.multiply(m, weights, x, out, rows, first, end, scratch)
        item = claim(job)
    return 0


@Kernel
def _combine(job: int, scratch: int) -> int:
    call = read_record(KernelArgs, job)
    p = read_record(_Routing, call.constants)
    token = claim(job)
    while token < call.rows:
        pairs = simd.pointer(p.pairs, "int64") + token * p.top_k
        shares = simd.floats(p.shares) + token * p.top_k
        for column in range(0, p.hidden, LANES):
            total, left = simd.splat(0.0, LANES), p.hidden - column
            for at in range(p.top_k):
                if pairs[at] >= 0:
                    result = simd.floats(call.source) + (pairs[at] * p.hidden + column)
                    total = simd.fma(simd.load_first(result, LANES, left), shares[at], total)
            simd.store_first(simd.floats(call.target) + (token * p.hidden + column), total, left)
        token = claim(job)
    return 0
