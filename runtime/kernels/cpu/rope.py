"""The cosines and sines of rotary position embedding."""

import math

import torch
from torch import Tensor

from runtime.kernels.cpu import simd
from runtime.kernels.cpu.jit import Kernel, read_record
from runtime.kernels.cpu.tensors import address_of
from runtime.kernels.cpu.thread_pool import KernelArgs, ThreadPool, claim


def rotations(workers: ThreadPool, positions: Tensor, frequencies: Tensor) -> tuple[Tensor, Tensor]:
    tokens, pairs = len(positions), len(frequencies)
    inputs = (
        address_of(frequencies, torch.float32, pairs),
        address_of(positions, torch.int32, tokens),
    )
    out = frequencies.new_empty(2, tokens, pairs)
    workers.run(_rotations.address, *inputs, out.data_ptr(), tokens, pairs)
    return out[0], out[1]


@Kernel
def _rotations(job: int, scratch: int) -> int:
    call = read_record(KernelArgs, job)
    frequencies, pairs = simd.floats(call.constants), call.extra
    token = claim(job)
    while token < call.rows:
        cos = simd.floats(call.target) + token * pairs
        sin, position = cos + call.rows * pairs, simd.pointer(call.source, "int32")[token]
        for pair in range(pairs):
            cos[pair] = position * frequencies[pair]  # rounds the angle as training did
            cos[pair], sin[pair] = math.cos(cos[pair]), math.sin(cos[pair])
        token = claim(job)
    return 0
