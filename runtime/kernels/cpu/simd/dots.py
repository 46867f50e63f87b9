"""Dot products within 32-bit words: each lane sums two or four products in one instruction.

Vectors of words and int32 sums travel as float32 vectors, whose bits they borrow. Each dot has a
portable form with the same result, so a CPU without the instruction can test the code around it.
"""

from collections.abc import Callable
from functools import partial, reduce

from llvmlite import ir

from runtime.kernels.cpu.simd import emit, formats
from runtime.kernels.cpu.simd.memory import read_vector
from runtime.kernels.cpu.simd.primitive import F32, I16, I32, I64, IrPointer, primitive
from runtime.kernels.cpu.simd.tiles import IrTile
from runtime.kernels.cpu.target import LANES, PANEL, VNNI, has

ROUNDER = 1.5 * 2**23  # floats of this size are whole numbers, which their low bits hold

_I8 = ir.IntType(8)
_BITS = {"bfloat16": 16, "int8": 8, "int4": 4}


@primitive
def steps_per_word(b: ir.IRBuilder, p: IrPointer) -> ir.Value:
    return I64(32 // _BITS[p.element])


@primitive
def add_words(b: ir.IRBuilder, tile: IrTile, x: IrPointer, pitch: ir.Value, p: IrPointer) -> IrTile:
    """Add to each row r of the tile one word of weights for each of PANEL columns, times the inputs
    from r * pitch words after x on.

    Narrow weights are unsigned. Against int16 inputs they come as field j of each half of a word,
    for j = 0, 1, ..., so the inputs must be in that order too."""
    bits = _BITS[p.element]
    return emit_words(b, tile, x, pitch, p, partial(_field, bits=bits), bits)


def emit_words(
    b: ir.IRBuilder,
    tile: IrTile,
    x: IrPointer,
    pitch: ir.Value,
    p: IrPointer,
    widen: Callable[[ir.IRBuilder, ir.Value, int], ir.Value],
    bits: int = 4,
) -> IrTile:
    """Emit `add_words`. For int16 inputs, `widen` makes int16s of one field of a register."""
    inputs, stored = x.element, load_words(b, p)
    dot = {"bfloat16": _dot_bfloat16, "int16": _dot_int16, "int8": _dot_int8}[inputs]
    # A short tile has too few sums to hide a chain of dots, so it starts afresh and adds after.
    afresh = inputs == "int16" and len(tile) <= 2
    sums = [_registers(b, emit.constant(row.type, 0.0) if afresh else row) for row in tile]
    for field in range(16 // bits if inputs == "int16" else 1):
        weights = [widen(b, it, field) if inputs == "int16" else it for it in stored]
        for index, row in enumerate(sums):
            word = _spread_word(b, _words(b, x).row(b, index, pitch).at(b, I64(field)))
            row[:] = [dot(b, total, each, word) for total, each in zip(row, weights, strict=True)]
    rows = [emit.join(b, row) for row in sums]
    if afresh:
        pairs = zip(tile, rows, strict=True)
        return [emit.as_floats(b, b.add(*(emit.as_bits(b, it) for it in each))) for each in pairs]
    return rows


@primitive
def add_outer_pairs(
    b: ir.IRBuilder, tile: IrTile, p: IrPointer, stride: ir.Value, x: ir.Value
) -> IrTile:
    """Row r gains the dot product of the word p[r * stride] and each of x's, in bfloat16."""
    parts, rows = [emit.as_bits(b, part) for part in _registers(b, x)], []
    for index, row in enumerate(tile):
        word = _spread_word(b, p.row(b, index, stride))
        sums = zip(_registers(b, row), parts, strict=True)
        rows.append(emit.join(b, [_dot_bfloat16(b, total, part, word) for total, part in sums]))
    return rows


@primitive
def spread_rows(b: ir.IRBuilder, p: IrPointer, pitch: ir.Value, like: IrTile) -> IrTile:
    """Make a tile whose row r has the word p[r * pitch] in every lane."""
    return [
        emit.spread(b, b.load(p.row(b, index, pitch).address), row.type.count)
        for index, row in enumerate(like)
    ]


@primitive
def scale_rows(b: ir.IRBuilder, tile: IrTile, p: IrPointer, pitch: ir.Value) -> IrTile:
    """Turn int32 sums into floats, row r times p[r * pitch]."""
    return [
        b.fmul(
            b.sitofp(emit.as_bits(b, row), row.type),
            emit.spread(b, b.load(p.row(b, index, pitch).address), row.type.count),
        )
        for index, row in enumerate(tile)
    ]


@primitive
def load_field(b: ir.IRBuilder, p: IrPointer, index: ir.Value) -> ir.Value:
    """Load one weight of each of PANEL words: a bfloat16, or an integer that is held plus half its
    range."""
    bits, words = _BITS[p.element], emit.as_bits(b, read_vector(b, _words(b, p), PANEL))
    n = partial(emit.constant, words.type)
    shift = emit.spread(b, b.trunc(b.mul(index, I64(bits)), I32), PANEL)
    field = b.and_(b.lshr(words, shift), n((1 << bits) - 1))
    if bits == 16:
        return emit.as_floats(b, b.shl(field, n(16)))
    return b.sitofp(b.sub(field, n(1 << (bits - 1))), emit.like(field, F32))


@primitive
def round_pairs(b: ir.IRBuilder, x: ir.Value) -> ir.Value:
    """Round PANEL floats to bfloat16, as LANES words."""
    words = ir.VectorType(F32, LANES)
    if not has("avx512bf16"):
        return b.bitcast(formats.cast_from_float32(b, x, "bfloat16"), words)
    low, high = _registers(b, x)
    name = "llvm.x86.avx512bf16.cvtne2ps2bf16.512"
    return b.bitcast(emit.call(b, name, emit.like(x, I16), high, low), words)


@primitive
def zip_rounded(b: ir.IRBuilder, low: ir.Value, high: ir.Value) -> ir.Value:
    """Round two vectors to bfloat16, ties away from zero, as the halves of one vector's words."""
    n = partial(emit.constant, emit.like(low, I32))
    first, second = (b.add(emit.as_bits(b, half), n(0x8000)) for half in (low, high))
    return emit.as_floats(b, b.or_(b.lshr(first, n(16)), b.and_(second, n(-(1 << 16)))))


@primitive
def store_integers(b: ir.IRBuilder, p: IrPointer, x: ir.Value, run: int) -> None:
    """Store whole numbers, given plus `ROUNDER`. Each run of so many has its halves interleaved."""
    lanes = range(x.type.count)
    order = [lane - lane % run + lane % run // 2 + lane % 2 * (run // 2) for lane in lanes]
    levels = b.trunc(emit.as_bits(b, x), emit.like(x, I16 if p.element == "int16" else _I8))
    levels = emit.shuffle(b, levels, levels, order)
    b.store(levels, b.bitcast(p.address, levels.type.as_pointer()), align=1)


def load_words(b: ir.IRBuilder, p: IrPointer) -> list[ir.Value]:
    """Load PANEL words, as two registers of int32."""
    return [emit.as_bits(b, it) for it in _registers(b, read_vector(b, _words(b, p), PANEL))]


def _words(b: ir.IRBuilder, p: IrPointer) -> IrPointer:
    return IrPointer(b.bitcast(p.address, F32.as_pointer()), "float32")


def _spread_word(b: ir.IRBuilder, p: IrPointer) -> ir.Value:
    return emit.spread(b, b.bitcast(b.load(p.address), I32), LANES)


def _registers(b: ir.IRBuilder, x: ir.Value) -> list[ir.Value]:
    return [emit.shuffle(b, x, x, range(at, at + LANES)) for at in range(0, x.type.count, LANES)]


def _field(b: ir.IRBuilder, words: ir.Value, index: int, bits: int) -> ir.Value:
    halves = b.bitcast(words, ir.VectorType(I16, 2 * LANES))
    n = partial(emit.constant, halves.type)
    return b.bitcast(b.and_(b.lshr(halves, n(index * bits)), n((1 << bits) - 1)), words.type)


def _dot_bfloat16(b: ir.IRBuilder, sums: ir.Value, w: ir.Value, x: ir.Value) -> ir.Value:
    """The instruction also takes numbers below 1e-38 for zero, which the portable form does not."""
    if has("avx512bf16"):
        return emit.call(b, "llvm.x86.avx512bf16.dpbf16ps.512", sums.type, sums, w, x)
    n = partial(emit.constant, w.type)
    for half in (lambda it: b.and_(it, n(-(1 << 16)))), (lambda it: b.shl(it, n(16))):
        sums = emit.multiply_add(b, emit.as_floats(b, half(w)), emit.as_floats(b, half(x)), sums)
    return sums


def _dot_int16(b: ir.IRBuilder, sums: ir.Value, w: ir.Value, x: ir.Value) -> ir.Value:
    total = emit.as_bits(b, sums)
    if VNNI:
        name = f"llvm.x86.avx512.vpdpwssd.{32 * LANES}"
        return emit.as_floats(b, emit.call(b, name, w.type, total, w, x))
    halves = [b.bitcast(it, ir.VectorType(I16, 2 * LANES)) for it in (w, x)]
    if has("avx512bw") or LANES == 8:
        name = "llvm.x86.avx2.pmadd.wd" if LANES == 8 else "llvm.x86.avx512.pmaddw.d.512"
        return emit.as_floats(b, b.add(total, emit.call(b, name, w.type, *halves)))
    return emit.as_floats(b, b.add(total, _portable(b, *halves)))


def _dot_int8(b: ir.IRBuilder, sums: ir.Value, w: ir.Value, x: ir.Value) -> ir.Value:
    total = emit.as_bits(b, sums)
    if VNNI:
        name = f"llvm.x86.avx512.vpdpbusd.{32 * LANES}"
        return emit.as_floats(b, emit.call(b, name, w.type, total, w, x))
    quarters = [b.bitcast(it, ir.VectorType(_I8, 4 * LANES)) for it in (w, x)]
    return emit.as_floats(b, b.add(total, _portable(b, *quarters)))


def _portable(b: ir.IRBuilder, w: ir.Value, x: ir.Value) -> ir.Value:
    """As the instructions do, it takes weights of 8 bits as unsigned, and all else as signed."""
    wide, count = emit.like(x, I32), x.type.count
    extend = b.zext if w.type.element == _I8 else b.sext
    products, step = b.mul(extend(w, wide), b.sext(x, wide)), count // LANES
    parts = [emit.shuffle(b, products, products, range(at, count, step)) for at in range(step)]
    return reduce(b.add, parts)
