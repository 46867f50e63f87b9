"""The vector layer: pointers, float32 vectors and register tiles for numba code."""

# ruff: noqa: F401
from runtime.kernels.cpu.simd.arithmetic import (
    exp,
    fma,
    highest,
    mask_first,
    maximum,
    repeat,
    splat,
    times_sigmoid,
    total,
)
from runtime.kernels.cpu.simd.memory import (
    copy,
    floats,
    load,
    load_first,
    load_spaced,
    pointer,
    pointer_like,
    prefetch,
    store,
    store_first,
    store_spaced,
)
from runtime.kernels.cpu.simd.noise import gumbel
from runtime.kernels.cpu.simd.panels import (
    GAINS,
    add_scaled,
    add_steps,
    load_step,
    prefetch_panels,
    step_size,
)
from runtime.kernels.cpu.simd.primitive import Pointer, Tile, Vector
from runtime.kernels.cpu.simd.tiles import (
    add_outer,
    add_products,
    load_tile,
    row_totals,
    store_tile,
    tile_width,
    zero_tile,
)
