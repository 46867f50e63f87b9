"""What this machine can do, measured beside the figures that depend on it."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np

from runtime.kernels.cpu import simd
from runtime.kernels.cpu.target import PANEL, TILE_ROWS

_BYTES_PER_CORE = 512 << 20  # far more than any cache
_STREAMS = 4  # one stream cannot keep enough reads in flight to load the memory system


@numba.njit(nogil=True)
def _read(words: np.ndarray) -> int:
    a, b, c, d = words[0], words[1], words[2], words[3]
    total = 0
    for at in range(words.shape[1]):
        total += a[at] ^ b[at] ^ c[at] ^ d[at]
    return total


@numba.njit(nogil=True)
def _multiply(address: int, steps: int) -> None:
    """Nothing but multiply-adds, into a tile of registers."""
    values = simd.floats(address)
    tile, row = simd.load_tile(values, PANEL, TILE_ROWS, PANEL), simd.load(values, PANEL)
    for _ in range(steps):
        tile = simd.add_outer(tile, values, 0, row)
    simd.store_tile(values, PANEL, tile)


def peak_flops(cores: int, steps: int = 100_000_000) -> float:
    """Of this many cores together, in float32."""
    cpus = sorted(os.sched_getaffinity(0))[:cores]
    tiles = np.zeros((cores, TILE_ROWS * PANEL), np.float32)
    _multiply(tiles.ctypes.data, 1)

    def multiply(core: int) -> None:
        os.sched_setaffinity(0, {cpus[core]})
        _multiply(tiles[core].ctypes.data, steps)

    began = time.perf_counter()
    with ThreadPoolExecutor(cores) as threads:
        list(threads.map(multiply, range(cores)))
    return 2 * tiles.size * steps / (time.perf_counter() - began)


class Bandwidth:
    """Measures how fast some cores read memory."""

    def __init__(self, cores: int) -> None:
        self._cpus = sorted(os.sched_getaffinity(0))[:cores]
        shape = _STREAMS, _BYTES_PER_CORE // _STREAMS // 8
        self._buffers = [np.ones(shape, np.int64) for _ in self._cpus]
        _read(self._buffers[0])

    def measure(self, cores: int, passes: int = 20) -> float:
        """Bytes a second that this many cores read together."""

        def read(core: int) -> None:
            os.sched_setaffinity(0, {self._cpus[core]})
            for _ in range(passes):
                _read(self._buffers[core])

        began = time.perf_counter()
        with ThreadPoolExecutor(cores) as threads:
            list(threads.map(read, range(cores)))
        return cores * passes * _BYTES_PER_CORE / (time.perf_counter() - began)
