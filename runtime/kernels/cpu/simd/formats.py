"""Conversions between float32 vectors and the formats that memory holds."""

from functools import partial

from llvmlite import ir

from runtime.kernels.cpu.simd.emit import as_bits, as_floats, constant, like
from runtime.kernels.cpu.simd.primitive import F32, I16, I32
from runtime.kernels.cpu.target import CONVERTS_FLOAT16

_INFINITY = 0x7F800000
_BIAS_GAP = 127 - 15  # between the exponents of float32 and float16


def cast_to_float32(b: ir.IRBuilder, stored: ir.Value, element: str) -> ir.Value:
    if element == "float32":
        return stored
    if element == "int8":
        return b.sitofp(stored, like(stored, F32))
    if element == "float16" and CONVERTS_FLOAT16:
        return b.fpext(b.bitcast(stored, like(stored, ir.HalfType())), like(stored, F32))
    bits = b.zext(stored, like(stored, I32))
    if element == "float16":
        return _from_float16(b, bits)
    return as_floats(b, b.shl(bits, constant(bits.type, 16)))


def cast_from_float32(b: ir.IRBuilder, x: ir.Value, element: str) -> ir.Value:
    """Round to nearest, ties to even. NaN stays NaN."""
    if element == "float32":
        return x
    if element == "float16" and CONVERTS_FLOAT16:
        return b.bitcast(b.fptrunc(x, like(x, ir.HalfType())), like(x, I16))
    bits = _to_float16(b, x) if element == "float16" else _drop_bits(b, as_bits(b, x), 16)
    is_nan = b.fcmp_unordered("uno", x, x)
    return b.trunc(b.select(is_nan, constant(bits.type, 0x7FFF), bits), like(x, I16))


def _drop_bits(b: ir.IRBuilder, bits: ir.Value, count: int) -> ir.Value:
    n = partial(constant, bits.type)
    odd = b.and_(b.lshr(bits, n(count)), n(1))
    return b.lshr(b.add(b.add(bits, n((1 << (count - 1)) - 1)), odd), n(count))


# Without an instruction for float16, LLVM would call a library that the JIT does not link.


def _from_float16(b: ir.IRBuilder, bits: ir.Value) -> ir.Value:
    n = partial(constant, bits.type)
    size = b.and_(bits, n(0x7FFF))
    normal = b.add(b.shl(size, n(13)), n(_BIAS_GAP << 23))
    floats = like(bits, F32)
    subnormal = as_bits(b, b.fmul(b.sitofp(size, floats), constant(floats, 2.0**-24)))
    wide = b.select(b.icmp_signed("<", size, n(0x0400)), subnormal, normal)
    wide = b.select(b.icmp_signed("<", size, n(0x7C00)), wide, b.or_(normal, n(_INFINITY)))
    return as_floats(b, b.or_(wide, b.shl(b.xor(bits, size), n(16))))


def _to_float16(b: ir.IRBuilder, x: ir.Value) -> ir.Value:
    bits = as_bits(b, x)
    n = partial(constant, bits.type)
    size = b.and_(bits, n(0x7FFFFFFF))
    normal = _drop_bits(b, b.sub(size, n(_BIAS_GAP << 23)), 13)
    # Next to 0.5, float32 values are as far apart as float16 subnormals, so the sum rounds for us.
    half = constant(x.type, 0.5)
    subnormal = b.sub(as_bits(b, b.fadd(as_floats(b, size), half)), as_bits(b, half))
    short = b.select(b.icmp_signed("<", size, n((_BIAS_GAP + 1) << 23)), subnormal, normal)
    short = b.select(b.icmp_signed("<", short, n(0x7C00)), short, n(0x7C00))
    return b.or_(short, b.lshr(b.xor(bits, size), n(16)))
