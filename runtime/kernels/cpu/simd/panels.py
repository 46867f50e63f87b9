"""Weight panels: PANEL output columns side by side, one step of depth after another.

In bfloat16, columns c and c + LANES share a 32-bit word, so a shift casts the first half of a
step and a mask the second. In int4 they share a byte, as its low and high two's complement halves.
"""

from llvmlite import ir

from runtime.kernels.cpu.simd import emit, formats
from runtime.kernels.cpu.simd.memory import read_stored, read_vector, start_reading, write_vector
from runtime.kernels.cpu.simd.primitive import F32, I16, I32, I64, IrPointer, primitive
from runtime.kernels.cpu.simd.tiles import IrTile
from runtime.kernels.cpu.target import LANES, PANEL

GAINS = {"int8": (1.0, 1.0), "int4": (2.0**28, 1.0), "fp8": (2.0**-8, 2.0**-8)}
"""Each half of a step is loaded as its values times this, which saves an instruction. The scales
make up for it, and exactly so."""


@primitive
def step_size(b: ir.IRBuilder, p: IrPointer) -> ir.Value:
    """What to add to `p` for one step of depth."""
    return I64(_step_size(p))


@primitive
def load_step(b: ir.IRBuilder, p: IrPointer) -> ir.Value:
    return emit.join(b, step_halves(b, p))


@primitive
def add_steps(
    b: ir.IRBuilder,
    tile: IrTile,
    x: IrPointer,
    depth: ir.Value,
    p: IrPointer,
    stride: ir.Value,
    steps: int,
) -> IrTile:
    """Add to each row r of the tile the inputs from x[r * depth] on times `steps` steps of weights,
    from as many panels, `stride` apart, as the tile is wide."""
    for step in range(steps):
        panels = _panels(b, p.at(b, I64(step * _step_size(p))), stride, tile)
        weights = emit.join(b, [half for panel in panels for half in step_halves(b, panel)])
        inputs = [x.row(b, index, depth).at(b, I64(step)) for index in range(len(tile))]
        tile = [
            emit.multiply_add(b, b.load(each.address), weights, row)
            for each, row in zip(inputs, tile, strict=True)
        ]
    return tile


@primitive
def prefetch_panels(b: ir.IRBuilder, p: IrPointer, stride: ir.Value, tile: IrTile) -> None:
    """Prefetch two steps of each of the tile's panels."""
    for panel in _panels(b, p, stride, tile):
        start_reading(b, panel, 2 * _step_size(p))


@primitive
def add_scaled(
    b: ir.IRBuilder,
    sums: IrPointer,
    stride: ir.Value,
    tile: IrTile,
    scales: IrPointer,
    gap: ir.Value,
) -> None:
    """The rows at `sums` gain `tile` times its columns' scales, whose panels are `gap` apart."""
    width = tile[0].type.count
    factors = emit.join(b, [read_vector(b, each, PANEL) for each in _panels(b, scales, gap, tile)])
    for index, row in enumerate(tile):
        target = sums.row(b, index, stride)
        write_vector(b, target, emit.multiply_add(b, row, factors, read_vector(b, target, width)))


def _step_size(p: IrPointer) -> int:
    return LANES if p.element == "int4" else PANEL


def _panels(b: ir.IRBuilder, p: IrPointer, stride: ir.Value, tile: IrTile) -> list[IrPointer]:
    return [p.row(b, index, stride) for index in range(tile[0].type.count // PANEL)]


def step_halves(b: ir.IRBuilder, p: IrPointer) -> list[ir.Value]:
    if p.element == "bfloat16":
        words = emit.as_bits(b, read_vector(b, IrPointer(p.address, "float32"), LANES))
        low = b.shl(words, emit.constant(words.type, 16))
        high = b.and_(words, emit.constant(words.type, -(1 << 16)))
        return [emit.as_floats(b, half) for half in (low, high)]
    if p.element == "int4":
        pairs = b.sext(read_stored(b, p, LANES), ir.VectorType(I32, LANES))
        low = b.shl(pairs, emit.constant(pairs.type, 28))
        high = b.ashr(pairs, emit.constant(pairs.type, 4))
        return [b.sitofp(half, emit.like(half, F32)) for half in (low, high)]
    if p.element == "fp8":
        # As float16 with a leading zero in the exponent, subnormals included. NaN is lost.
        bits = b.sext(read_stored(b, p, PANEL), ir.VectorType(I16, PANEL))
        bits = b.and_(b.shl(bits, emit.constant(bits.type, 7)), emit.constant(bits.type, ~0x4000))
        halves = [emit.shuffle(b, bits, bits, range(at, at + LANES)) for at in (0, LANES)]
        return [formats.cast_to_float32(b, half, "float16") for half in halves]
    return [read_vector(b, p.at(b, I64(start)), LANES) for start in (0, LANES)]
