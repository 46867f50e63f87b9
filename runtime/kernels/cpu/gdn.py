"""Gated DeltaNet, one key head of one sequence at a time.

The columns of a state evolve independently. A strip of them is copied to scratch, where it stays
in the first-level cache while a chunk of tokens runs over it, one pass a token.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from runtime.kernels.cpu import simd
from runtime.kernels.cpu.jit import CRecord, Kernel, compiled, noinline, read_record
from runtime.kernels.cpu.norm import rms_norm, scale, sum_of_squares
from runtime.kernels.cpu.simd import Pointer
from runtime.kernels.cpu.target import LANES, PANEL
from runtime.kernels.cpu.tensors import (
    BatchBinder,
    BatchFields,
    address_of,
    count_rows,
    pool_strides,
)
from runtime.kernels.cpu.thread_pool import KernelArgs, ThreadPool, claim
from runtime.kernels.interface import Batch, GdnParams

_CHUNK = 32  # tokens; no fewer than `MAX_TENTATIVE`
_STRIP = min(32, 4 * LANES)  # columns
_HALF_STRIP = _STRIP // 2
_L2_EPS = 1e-6
_MISFIT = "the batch's tokens, slots or captures do not fit this state pool"


class _GdnFields(NamedTuple):
    """The sizes and addresses of one Gated DeltaNet layer, for compiled code."""

    slots: int
    heads: int
    group: int
    key_dim: int
    value_dim: int
    channels: int
    history: int  # earlier inputs that the convolution sees
    head_width: int  # floats of the projection for each key head
    recurrent: int
    recurrent_slot_stride: int
    recurrent_head_stride: int
    conv: int
    conv_slot_stride: int
    conv_head_stride: int
    taps: int
    decay_rate: int
    dt_bias: int
    norm: int
    eps: float
    # Byte offsets into scratch.
    window: int  # [history + chunk, channels]: inputs of the convolution
    mixed: int  # [chunk + 1, channels]: its outputs, q and k normalised
    decays: int  # [chunk]
    betas: int  # [chunk]
    strip: int  # [key_dim, _STRIP]


class _TokenChunk(NamedTuple):
    """A run of one sequence's tokens for one key head, which the kernel takes in one go."""

    head: int
    slot: int
    tokens: int
    fresh: bool  # the slot's contents are to be taken as zeros
    tentative: bool  # the slot is to stay as it is; such a sequence is one chunk
    inputs: Pointer  # this head's part of the first token
    out: Pointer
    captures: Pointer


class GatedDeltaNet:
    """One Gated DeltaNet layer over its pool of recurrent states, on the CPU."""

    def __init__(
        self,
        workers: ThreadPool,
        batches: BatchBinder,
        params: GdnParams,
        recurrent: Tensor,
        conv: Tensor,
    ) -> None:
        slots, heads, group, key_dim, value_dim = recurrent.shape
        channels, history = 2 * key_dim + group * value_dim, params.conv.shape[1] - 1
        head_width = channels + group * (value_dim + 2)
        weights = [
            t.contiguous() for t in (params.conv, params.decay_rate, params.dt_bias, params.norm)
        ]
        shapes = (heads, history + 1, channels), (heads, group), (heads, group), (value_dim,)
        scratch = workers.reserve(
            window=(history + _CHUNK) * channels,
            mixed=(_CHUNK + 1) * channels,
            decays=_CHUNK,
            betas=_CHUNK,
            strip=key_dim * _STRIP,
        )
        fields = (
            *(slots, heads, group, key_dim, value_dim, channels, history, head_width),
            recurrent.data_ptr(),
            *pool_strides(recurrent, torch.float32, *recurrent.shape),
            conv.data_ptr(),
            *pool_strides(conv, torch.float32, slots, heads, history, channels),
            *(address_of(t, torch.float32, *s) for t, s in zip(weights, shapes, strict=True)),
            params.eps,
            *scratch.values(),
        )
        self._layer = CRecord(_GdnFields._make(fields))
        self._kept_alive = recurrent, conv, weights
        self._workers, self._batches, self._kernel = workers, batches, _gdn.address
        self._in_width, self._out_width = heads * head_width, heads * group * value_dim

    def __call__(self, projected: Tensor, batch: Batch) -> Tensor:
        tokens = count_rows(projected, self._in_width)
        fields, layer = self._batches.address(batch, tokens), self._layer.address
        out = projected.new_empty(tokens, self._out_width)
        job = layer, projected.data_ptr(), out.data_ptr(), tokens, fields
        self._workers.run(self._kernel, *job, error_message=_MISFIT)
        return out


@Kernel
def _gdn(job: int, scratch: int) -> int:
    call = read_record(KernelArgs, job)
    c, batch = read_record(_GdnFields, call.constants), read_record(BatchFields, call.extra)
    if not _fits(c, batch, call.rows):
        return 1
    starts, past = simd.pointer(batch.starts, "int32"), simd.pointer(batch.past, "int32")
    slots = simd.pointer(batch.slots, "int32")
    item = claim(job)
    while item < batch.sequences * c.heads:
        sequence, head = item // c.heads, item % c.heads
        # The state that this thread is likely to want next is fetched while it computes.
        following = min(item + call.threads, batch.sequences * c.heads - 1)
        next_state = _state(c, slots[following // c.heads], following % c.heads, 0)
        for token in range(starts[sequence], starts[sequence + 1], _CHUNK):
            index = token * c.heads + head
            chunk = _TokenChunk(
                head,
                slots[sequence],
                min(_CHUNK, starts[sequence + 1] - token),
                past[sequence] == 0 and token == starts[sequence],
                batch.tentative != 0 and simd.pointer(batch.tentative, "int32")[sequence] != 0,
                simd.floats(call.source) + index * c.head_width,
                simd.floats(call.target) + index * c.group * c.value_dim,
                simd.pointer(batch.captures, "int32") + token,
            )
            _convolve(c, scratch, chunk)
            for g in range(c.group):
                _gates(c, scratch, chunk, g)
                ahead = _state(c, chunk.slot, head, g + 1) if g + 1 < c.group else next_state
                for column in range(0, c.value_dim, _STRIP):
                    _delta_rule(c, scratch, chunk, g, column, ahead + column * c.key_dim)
                _gated_norm(c, chunk, g)
        item = claim(job)
    return 0


@compiled
def _fits(c: _GdnFields, batch: BatchFields, tokens: int) -> bool:
    starts, slots = simd.pointer(batch.starts, "int32"), simd.pointer(batch.slots, "int32")
    fits = starts[0] == 0 and starts[batch.sequences] == tokens
    for sequence in range(batch.sequences):
        fits &= starts[sequence] <= starts[sequence + 1] and 0 <= slots[sequence] < c.slots
    for token in range(tokens):
        fits &= simd.pointer(batch.captures, "int32")[token] < c.slots
    return fits


@compiled
def _state(c: _GdnFields, slot: int, head: int, g: int) -> Pointer:
    offset = slot * c.recurrent_slot_stride + head * c.recurrent_head_stride
    return simd.floats(c.recurrent) + offset + g * c.key_dim * c.value_dim


@compiled
def _convolve(c: _GdnFields, scratch: int, chunk: _TokenChunk) -> None:
    window, kept = simd.floats(scratch + c.window), c.history * c.channels
    saved = simd.floats(c.conv) + chunk.head * c.conv_head_stride
    taps = simd.floats(c.taps) + chunk.head * (kept + c.channels)
    if chunk.fresh:
        for i in range(kept):
            window[i] = 0.0
    else:
        simd.copy(window, saved + chunk.slot * c.conv_slot_stride, kept)
    for t in range(chunk.tokens):
        simd.copy(window + kept, chunk.inputs + t * c.heads * c.head_width, c.channels)
        mixed = simd.floats(scratch + c.mixed) + t * c.channels
        for i in range(0, c.channels, PANEL):
            left, x = c.channels - i, simd.splat(0.0, PANEL)
            for tap in range(c.history + 1):
                at = tap * c.channels + i
                weight = simd.load_first(taps + at, PANEL, left)
                x = simd.fma(simd.load_first(window + at, PANEL, left), weight, x)
            simd.store_first(mixed + i, simd.times_sigmoid(x, x), left)
        _scale_to(mixed, c.key_dim, 1.0 / math.sqrt(c.key_dim))
        _scale_to(mixed + c.key_dim, c.key_dim, 1.0)
        window += c.channels
        if chunk.captures[t] >= 0:
            simd.copy(saved + chunk.captures[t] * c.conv_slot_stride, window, kept)
    if not chunk.tentative:
        simd.copy(saved + chunk.slot * c.conv_slot_stride, window, kept)


@compiled
def _scale_to(x: Pointer, count: int, length: float) -> None:
    scale(x, count, length / math.sqrt(sum_of_squares(x, count) + _L2_EPS))


@compiled
def _gates(c: _GdnFields, scratch: int, chunk: _TokenChunk, g: int) -> None:
    rate = simd.floats(c.decay_rate)[chunk.head * c.group + g]
    bias = simd.floats(c.dt_bias)[chunk.head * c.group + g]
    for t in range(chunk.tokens):
        b = chunk.inputs + t * c.heads * c.head_width + (c.head_width - 2 * c.group + g)
        a = b[c.group] + bias
        softplus = max(a, 0.0) + math.log1p(math.exp(-abs(a)))
        simd.floats(scratch + c.decays)[t] = math.exp(-rate * softplus)
        simd.floats(scratch + c.betas)[t] = 1.0 / (1.0 + math.exp(-b[0]))


@compiled
def _delta_rule(
    c: _GdnFields, scratch: int, chunk: _TokenChunk, g: int, column: int, ahead: Pointer
) -> None:
    """Runs one strip. Its first two passes each prefetch half a strip's worth from `ahead`."""
    noinline()
    strip, q = simd.floats(scratch + c.strip), simd.floats(scratch + c.mixed)
    state, left = _state(c, chunk.slot, chunk.head, g) + column, c.value_dim - column
    zeros = simd.splat(0.0, _STRIP)

    recalled = zeros  # k @ state, for the token about to run
    for row in range(c.key_dim):
        simd.prefetch(ahead + row * _HALF_STRIP, _HALF_STRIP)
        s = zeros if chunk.fresh else simd.load_first(state + row * c.value_dim, _STRIP, left)
        simd.store(strip + row * _STRIP, s)
        recalled = simd.fma(q[c.key_dim + row], s, recalled)

    for t in range(chunk.tokens):
        k, v = q + c.key_dim, q + (2 * c.key_dim + g * c.value_dim + column)
        next_k = k + (c.channels if t + 1 < chunk.tokens else 0)
        decay, beta = simd.floats(scratch + c.decays)[t], simd.floats(scratch + c.betas)[t]
        change = (simd.load_first(v, _STRIP, left) - recalled * decay) * beta
        out = recalled = zeros
        for row in range(c.key_dim):
            simd.prefetch(ahead + (c.key_dim + row) * _HALF_STRIP, _HALF_STRIP)
            s = simd.fma(k[row], change, simd.load(strip + row * _STRIP, _STRIP) * decay)
            simd.store(strip + row * _STRIP, s)
            out = simd.fma(q[row], s, out)
            recalled = simd.fma(next_k[row], s, recalled)
        simd.store_first(chunk.out + (t * c.heads * c.group + g) * c.value_dim + column, out, left)
        if chunk.captures[t] >= 0:
            _save(c, strip, _state(c, chunk.captures[t], chunk.head, g) + column, left)
        q += c.channels
    if not chunk.tentative:
        _save(c, strip, state, left)


@compiled
def _save(c: _GdnFields, strip: Pointer, state: Pointer, columns: int) -> None:
    for row in range(c.key_dim):
        simd.store_first(
            state + row * c.value_dim, simd.load(strip + row * _STRIP, _STRIP), columns
        )


@compiled
def _gated_norm(c: _GdnFields, chunk: _TokenChunk, g: int) -> None:
    for t in range(chunk.tokens):
        out = chunk.out + (t * c.heads * c.group + g) * c.value_dim
        gates = chunk.inputs + t * c.heads * c.head_width + c.channels + g * c.value_dim
        rms_norm(out, out, simd.floats(c.norm), c.value_dim, c.eps)
        for i in range(0, c.value_dim, LANES):
            left = c.value_dim - i
            x, z = simd.load_first(out + i, LANES, left), simd.load_first(gates + i, LANES, left)
            simd.store_first(out + i, x * simd.times_sigmoid(z, z), left)
