"""Register tiles: a few rows of sums, unrolled as the code is emitted."""

from functools import reduce

from llvmlite import ir

from runtime.kernels.cpu.simd import emit
from runtime.kernels.cpu.simd.memory import read_vector, write_vector
from runtime.kernels.cpu.simd.primitive import F32, I64, IrPointer, primitive

IrTile = list[ir.Value]


@primitive
def zero_tile(b: ir.IRBuilder, rows: int, width: int) -> IrTile:
    return [emit.constant(ir.VectorType(F32, width), 0.0)] * rows


@primitive
def tile_width(b: ir.IRBuilder, tile: IrTile) -> ir.Value:
    return I64(tile[0].type.count)


@primitive
def load_tile(b: ir.IRBuilder, p: IrPointer, stride: ir.Value, rows: int, width: int) -> IrTile:
    return [read_vector(b, p.row(b, index, stride), width) for index in range(rows)]


@primitive
def store_tile(b: ir.IRBuilder, p: IrPointer, stride: ir.Value, tile: IrTile) -> None:
    for index, row in enumerate(tile):
        write_vector(b, p.row(b, index, stride), row)


@primitive
def add_outer(b: ir.IRBuilder, tile: IrTile, p: IrPointer, stride: ir.Value, x: ir.Value) -> IrTile:
    """Row r gains the scalar p[r * stride] times x."""
    return [
        emit.multiply_add(b, b.load(p.row(b, index, stride).address), x, row)
        for index, row in enumerate(tile)
    ]


@primitive
def add_products(
    b: ir.IRBuilder, tile: IrTile, p: IrPointer, stride: ir.Value, x: ir.Value
) -> IrTile:
    """Row r gains the vector at p + r * stride times x."""
    return [
        emit.multiply_add(b, read_vector(b, p.row(b, index, stride), x.type.count), x, row)
        for index, row in enumerate(tile)
    ]


@primitive
def row_totals(b: ir.IRBuilder, tile: IrTile) -> ir.Value:
    """Lane r is the sum of row r. There are 4, 8 or 16 rows."""
    width = tile[0].type.count
    groups = range(0, width, 4)

    # Rows are merged within groups of four lanes first, where shuffles are cheapest.
    def fold(x: ir.Value, y: ir.Value, *lanes: int) -> ir.Value:
        low = [group + lane for group in groups for lane in lanes]
        return b.fadd(emit.shuffle(b, x, y, low), emit.shuffle(b, x, y, [i + 2 for i in low]))

    pairs = [fold(x, y, 0, width, 1, width + 1) for x, y in zip(tile[::2], tile[1::2], strict=True)]
    sums = []
    for x, y in zip(pairs[::2], pairs[1::2], strict=True):
        four = fold(x, y, 0, 1, width, width + 1)
        parts = [emit.shuffle(b, four, four, range(group, group + 4)) for group in groups]
        sums.append(reduce(b.fadd, parts))
    return emit.join(b, sums)
