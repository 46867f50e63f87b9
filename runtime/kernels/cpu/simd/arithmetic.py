"""Lane-wise arithmetic and reductions. `+ - * /` take a vector, then a vector or a float."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import lower_builtin, type_callable

from runtime.kernels.cpu.simd import emit
from runtime.kernels.cpu.simd.primitive import I32, VectorType, primitive, unwrap

_EXP_RANGE = 87.0  # e to this power, or to minus it, is a normal float32
_LN2_HEAD = 355 / 512  # few bits, so that its product with an exponent is exact


@primitive
def repeat(b: ir.IRBuilder, x: ir.Value, width: int) -> ir.Value:
    """Repeat a shorter vector end to end."""
    return emit.join(b, [x] * (width // x.type.count))


@primitive
def mask_first(b: ir.IRBuilder, x: ir.Value, count: ir.Value) -> ir.Value:
    """Put minus infinity in the lanes below `count`."""
    return b.select(emit.lanes_below(b, count, x.type.count), emit.constant(x.type, -math.inf), x)


@primitive
def total(b: ir.IRBuilder, x: ir.Value) -> ir.Value:
    return _fold(b, x, ir.IRBuilder.fadd)


@primitive
def highest(b: ir.IRBuilder, x: ir.Value) -> ir.Value:
    return _fold(b, x, _maximum)


@primitive
def times_sigmoid(b: ir.IRBuilder, x: ir.Value, gate: ir.Value) -> ir.Value:
    return b.fdiv(x, b.fadd(_exp(b, b.fneg(gate)), emit.constant(x.type, 1.0)))


def _maximum(b: ir.IRBuilder, x: ir.Value, y: ir.Value) -> ir.Value:
    """Gives y if either is NaN, which makes it one instruction on x86."""
    return b.select(b.fcmp_ordered(">", x, y), x, y)


def _fold(b: ir.IRBuilder, x: ir.Value, merge: Callable[..., ir.Value]) -> ir.Value:
    while (half := x.type.count // 2) > 0:
        x = merge(b, *(emit.shuffle(b, x, x, range(start, start + half)) for start in (0, half)))
    return b.extract_element(x, I32(0))


def _exp(b: ir.IRBuilder, x: ir.Value) -> ir.Value:
    """Compute e^x within 3e-7, relatively: zero below -87, and constant above 87. It is 2^n * e^r,
    where x = n ln 2 + r and r is small enough for a Taylor series."""
    f = partial(emit.constant, x.type)
    fma = partial(emit.multiply_add, b)
    x = b.select(b.fcmp_ordered("<", f(_EXP_RANGE), x), f(_EXP_RANGE), x)
    # At this size floats are whole numbers, and the low bits of the sum are n's biased exponent.
    rounder = f(1.5 * 2**23 + 127)
    shifted = fma(x, f(1 / math.log(2)), rounder)
    n = b.fsub(shifted, rounder)
    r = fma(n, f(_LN2_HEAD - math.log(2)), fma(n, f(-_LN2_HEAD), x))
    series = f(1 / math.factorial(6))
    for power in reversed(range(6)):
        series = fma(series, r, f(1 / math.factorial(power)))
    bits = emit.as_bits(b, shifted)
    scale = emit.as_floats(b, b.shl(bits, emit.constant(bits.type, 23)))
    return b.select(b.fcmp_ordered("<", x, f(-_EXP_RANGE)), f(0.0), b.fmul(series, scale))


splat, fma = primitive(emit.spread), primitive(emit.multiply_add)
maximum, exp = primitive(_maximum), primitive(_exp)


def _define_operator(function: Any, instruction: Callable[..., ir.Value]) -> None:
    def result(x: Any, y: Any) -> Any:
        return x if isinstance(x, VectorType) and (y == x or isinstance(y, types.Float)) else None

    def lower(context: Any, b: ir.IRBuilder, call: Any, values: Any) -> ir.Value:
        y = unwrap(context, b, call.args[1], values[1])
        return instruction(b, values[0], emit.spread(b, y, call.return_type.width))

    type_callable(function)(lambda _context: result)
    lower_builtin(function, VectorType, types.Any)(lower)


_define_operator(operator.add, ir.IRBuilder.fadd)
_define_operator(operator.iadd, ir.IRBuilder.fadd)
_define_operator(operator.sub, ir.IRBuilder.fsub)
_define_operator(operator.mul, ir.IRBuilder.fmul)
_define_operator(operator.truediv, ir.IRBuilder.fdiv)
