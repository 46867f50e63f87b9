"""The rates of this machine that the planner asks for."""

import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import fmean, median
from threading import Barrier

import torch
from msgspec import structs

from devtools.bench.flip.results import Machine
from devtools.bench.kernels import seconds_per_call
from runtime.kernels.cpu import CpuKernels
from runtime.kernels.matrix import Matrix

_ROWS, _COLUMNS, _DEPTH = 256, 3584, 1024
_PASSES = 7
_BYTES_PER_CORE = 512 << 20  # far more than any cache


class Gauge:
    """Reads the machine's speed in about half a second, between any two loads. It uses the
    server's own kernels, which read memory at another rate than a plain loop does."""

    def __init__(self) -> None:
        torch.set_num_threads(1)
        kernels = CpuKernels(1, "bfloat16")
        matrix = Matrix(torch.randn(_COLUMNS, _DEPTH).bfloat16())
        self._matrix_bytes = matrix.weight.nbytes
        self._product = partial(kernels.linear(matrix), torch.randn(_ROWS, _DEPTH))
        self._product()
        # Each core multiplies one token by weights of its own, as in a decode step.
        cpus, count = sorted(os.sched_getaffinity(0)), _BYTES_PER_CORE // self._matrix_bytes
        self._readers = []
        for cpu in cpus[0], cpus[-1]:
            kernels = CpuKernels(1, "bfloat16")
            self._readers.append((cpu, [kernels.linear(matrix) for _ in range(count)]))
        self._bandwidth(2)

    def read(self) -> Machine:
        one, two = (median(self._bandwidth(cores) for _ in range(_PASSES)) for cores in (1, 2))
        seconds = median(seconds_per_call([self._product]) for _ in range(_PASSES))
        return Machine(one, two, 2 * _ROWS * _COLUMNS * _DEPTH / seconds)

    def _bandwidth(self, cores: int) -> float:
        """Return the bytes a second that this many cores read together."""
        barrier, token = Barrier(cores), torch.randn(1, _DEPTH)

        def read(core: int) -> float:
            cpu, layers = self._readers[core]
            os.sched_setaffinity(0, {cpu})
            barrier.wait()
            return self._matrix_bytes / seconds_per_call([partial(it, token) for it in layers])

        with ThreadPoolExecutor(cores) as threads:
            return sum(threads.map(read, range(cores)))


def mean_machine(readings: Iterable[Machine]) -> Machine:
    return Machine(*map(fmean, zip(*map(structs.astuple, readings), strict=True)))
