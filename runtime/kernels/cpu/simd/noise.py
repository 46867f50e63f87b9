"""Gumbel noise from a keyed hash, as `reference.sampling.gumbel_noise` defines it."""

import math
from functools import partial

from llvmlite import ir

from runtime.kernels.cpu.simd import emit
from runtime.kernels.cpu.simd.primitive import F32, I32, primitive

_ROOT_HALF = 0x3F3504F3  # its bits


@primitive
def gumbel(b: ir.IRBuilder, first: ir.Value, key: ir.Value, key2: ir.Value, width: int) -> ir.Value:
    """Return the noise of the `width` token ids from `first` on."""
    words = ir.VectorType(I32, width)
    n, f = partial(emit.constant, words), partial(emit.constant, ir.VectorType(F32, width))
    first, *keys = (emit.spread(b, b.trunc(x, I32), width) for x in (first, key, key2))
    bits = b.add(first, words([I32(lane) for lane in range(width)]))
    for each in keys:
        bits = b.xor(bits, each)
        for shift, factor in (16, -2048144789), (13, -1028477387):
            bits = b.mul(b.xor(bits, b.lshr(bits, n(shift))), n(factor))
    whole = b.sitofp(b.lshr(bits, n(1)), emit.like(bits, F32))
    uniform = b.fmul(b.fadd(whole, f(0.5)), f((1 - 2**-23) * 2**-31))
    # -log(1 - uniform), corrected for what rounding the difference has lost of a small one.
    rest = b.fsub(f(1.0), uniform)
    kept = b.fsub(f(1.0), rest)
    wait = b.fmul(b.fneg(_log(b, rest)), b.fdiv(uniform, kept))
    return b.fneg(_log(b, b.select(b.fcmp_ordered("==", kept, f(0.0)), uniform, wait)))


def _log(b: ir.IRBuilder, x: ir.Value) -> ir.Value:
    """Take the log of normal x = 2^e * m > 0, m near 1, as e ln 2 + 2 atanh((m - 1) / (m + 1))."""
    bits, f = emit.as_bits(b, x), partial(emit.constant, x.type)
    n = partial(emit.constant, bits.type)
    exponent = b.ashr(b.sub(bits, n(_ROOT_HALF)), n(23))
    m = emit.as_floats(b, b.sub(bits, b.shl(exponent, n(23))))
    s = b.fdiv(b.fsub(m, f(1.0)), b.fadd(m, f(1.0)))
    series = f(2 / 9)
    for odd in 7, 5, 3, 1:
        series = emit.multiply_add(b, series, b.fmul(s, s), f(2 / odd))
    return emit.multiply_add(b, b.sitofp(exponent, x.type), f(math.log(2)), b.fmul(series, s))
