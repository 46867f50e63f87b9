"""The vector operations that only the KV cache needs."""

from functools import partial

from llvmlite import ir

from runtime.kernels.cpu.simd import emit
from runtime.kernels.cpu.simd.memory import read_vector
from runtime.kernels.cpu.simd.panels import step_halves
from runtime.kernels.cpu.simd.primitive import IrPointer, primitive
from runtime.kernels.cpu.target import LANES, PANEL

TOP_LEVEL = 127


@primitive
def load_panel(b: ir.IRBuilder, p: IrPointer) -> ir.Value:
    """Load PANEL elements. Those of bfloat16 come `evens_first`, which takes no shuffle."""
    if p.element != "bfloat16":
        return read_vector(b, p, PANEL)
    return emit.join(b, step_halves(b, p))


@primitive
def halves(b: ir.IRBuilder, x: ir.Value) -> list[ir.Value]:
    return [emit.shuffle(b, x, x, range(first, first + LANES)) for first in (0, LANES)]


@primitive
def evens_first(b: ir.IRBuilder, x: ir.Value) -> ir.Value:
    return emit.shuffle(b, x, x, [*range(0, PANEL, 2), *range(1, PANEL, 2)])


@primitive
def interleave(b: ir.IRBuilder, x: ir.Value) -> ir.Value:
    """Undoes `evens_first`."""
    return emit.shuffle(b, x, x, [lane // 2 + lane % 2 * LANES for lane in range(PANEL)])


@primitive
def store_levels(b: ir.IRBuilder, p: IrPointer, x: ir.Value) -> None:
    """Store as int8, clamped to TOP_LEVEL and rounded to nearest even. NaN becomes 0."""
    f = partial(emit.constant, x.type)
    x = b.select(b.fcmp_unordered("uno", x, x), f(0.0), x)
    for beyond, bound in (">", f(TOP_LEVEL)), ("<", f(-TOP_LEVEL)):
        x = b.select(b.fcmp_ordered(beyond, x, bound), bound, x)
    # At this size floats are whole numbers, and the low bits of the sum are the level.
    levels = b.trunc(emit.as_bits(b, b.fadd(x, f(1.5 * 2**23))), emit.like(x, ir.IntType(8)))
    b.store(levels, b.bitcast(p.address, levels.type.as_pointer()), align=1)
