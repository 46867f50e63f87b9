"""Matrices as they lie on the device, and the matmul that dequantizes them in registers.

Quantised values stay as they came, and a row of fp4 ends in its block scales.
Everything else is held in the activations' type.
"""

from collections.abc import Sequence
from math import gcd
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from runtime.kernels.formats import FP4_BLOCK, Format
from runtime.kernels.matrix import Matrix, common_format
from runtime.kernels.triton.tiles import cdiv

_ALIGNMENT = 16  # of the widest load
FP8_FACTOR = 256  # `dequantize` reads an fp8 value as this much smaller


class Tiling(NamedTuple):
    """The tile sizes and warps of one Triton matmul launch."""

    tokens: int
    rows: int
    depth: int  # columns at a time
    warps: int
    stages: int = 3
    programs: int = 0  # for each multiprocessor; columns are split to make up to so many


TILED_TOKENS = 1, 33, 193
"""Numbers of tokens that between them take every tiling."""


def tiling(tokens: int, dtype: torch.dtype) -> Tiling:
    """Choose the tiling for so many tokens. Each fits the registers and sm_86's shared memory."""
    if dtype == torch.float32:
        return Tiling(16, 64, 32, 4, programs=4 * (tokens <= 32))
    if tokens <= 32:
        return Tiling(16, 64, 128, 4, programs=4)
    return Tiling(64, 64, 64, 4, programs=4) if tokens <= 192 else Tiling(128, 128, 64, 8)


def stored_bytes(rows: int, columns: int, format: Format, dtype: torch.dtype) -> int:
    return sum(_aligned(size) for size in _sections(rows, columns, format, dtype))


def _sections(rows: int, columns: int, format: Format, dtype: torch.dtype) -> list[int]:
    """The bytes of the values, the scales and the offsets."""
    if not format.quantised:
        return [rows * columns * dtype.itemsize, 0, 0]
    floats, pitch = 4 * rows * format.groups(columns), (columns + format.padding) * format.bits // 8
    if format.element == "fp4":
        pitch += _aligned(columns // FP4_BLOCK)
    return [rows * pitch, floats, floats if format.offsets else 0]


def _aligned(size: int) -> int:
    return cdiv(size, _ALIGNMENT) * _ALIGNMENT


class DeviceWeights:
    """Matrices stacked by rows in device memory, as the Triton matmuls read them. Scales and
    offsets are [groups, rows], so a tile's are adjacent."""

    @staticmethod
    def size(matrices: Sequence[Matrix], dtype: torch.dtype) -> int:
        rows = sum(matrix.shape[0] for matrix in matrices)
        return stored_bytes(rows, matrices[0].shape[1], common_format(*matrices), dtype)

    def __init__(self, matrices: Sequence[Matrix], memory: Tensor, dtype: torch.dtype) -> None:
        self.format = format = common_format(*matrices)
        self.rows = sum(matrix.shape[0] for matrix in matrices)
        self.columns = matrices[0].shape[1] + format.padding
        sizes = _sections(self.rows, matrices[0].shape[1], format, dtype)
        order = matrices[0].order
        self._order = None if order is None else order.to(memory.device)
        values, *floats = (
            section[:size]
            for section, size in zip(memory.split([*map(_aligned, sizes)]), sizes, strict=True)
        )
        # Triton refuses even a pointer to fp8 before sm_89.
        self.values = values.view(torch.int8 if format.quantised else dtype).view(self.rows, -1)
        scales, offsets = (
            section.view(torch.float32).view(-1, self.rows) if len(section) else None
            for section in floats
        )
        first = 0
        for matrix in matrices:
            own = slice(first, first := first + matrix.shape[0])
            weight = matrix.weight.view(torch.int8) if format.quantised else matrix.weight
            self.values[own, : weight.shape[1]].copy_(weight)
            if (blocks := matrix.block_scales) is not None:
                self.values[own, weight.shape[1] :][:, : blocks.shape[1]].copy_(
                    blocks.view(torch.int8)
                )
            for stored, given in zip((scales, offsets), _scaling(matrix), strict=True):
                if stored is not None and given is not None:
                    stored[:, own].copy_(given.T)
        self.arguments = (self.values, scales, offsets, self.rows, self.columns)

    def arrange(self, x: Tensor, experts: Tensor | None = None) -> Tensor:
        """Put inputs into the order of the columns. `experts` [tokens, choices] are as `route`
        gives them. With them the result has a row for each choice, as `x` may have too."""
        if self._order is None:
            return x
        if experts is None:
            return x.index_select(1, self._order[0])
        order = self._order[experts.clamp(max=len(self._order) - 1)].long()
        return x.view(len(experts), -1, x.shape[1]).expand_as(order).gather(2, order).flatten(0, 1)

    @property
    def signature(self) -> tuple[int, int, Format]:
        """All of the weights that a compiled kernel may depend on."""
        return self.rows, self.columns, self.format

    def constants(self, depth: int) -> dict[str, object]:
        group = self.format.group or 0
        return {
            "ELEMENT": self.format.element if self.format.quantised else "plain",
            "GROUP": group,
            "SPAN": gcd(group, depth),
            "DEPTH": depth,
            # The columns are a multiple of this, which lets the compiler load many at once.
            "UNIT": gcd(self.columns, 32),
        }


def _scaling(matrix: Matrix) -> tuple[Tensor | None, Tensor | None]:
    """The scales and offsets for the values that `dequantize` reads."""
    scales, offsets = matrix.scales, matrix.offsets
    floats = matrix.weight if matrix.block_scales is None else matrix.block_scales
    if scales is None or floats.dtype is not torch.float8_e4m3fn:
        return scales, offsets
    # It reads NaN, the greatest byte of either sign, as a number. So the row's scales carry it.
    signed, unsigned = floats.view(torch.int8), floats.view(torch.uint8)
    broken = (signed.amax(1, keepdim=True) == 127) | (unsigned.amax(1, keepdim=True) == 255)
    scales = (scales * (FP8_FACTOR if floats is matrix.weight else 1)).masked_fill(
        broken, torch.nan
    )
    return scales, None if offsets is None else offsets / FP8_FACTOR


@triton.jit
def load_values(
    values: tl.tensor,
    columns: tl.tensor,
    row: tl.tensor,
    first: tl.tensor,
    dtype: tl.constexpr,
    ELEMENT: tl.constexpr,
    DEPTH: tl.constexpr,
    UNIT: tl.constexpr,
    ROWS: tl.constexpr,
) -> tl.tensor:
    """Load [ROWS, DEPTH] values without their scales, but with fp4's block scales. Each quantised
    one is exact in `dtype`."""
    PACKED: tl.constexpr = 2 if ELEMENT == "int4" or ELEMENT == "fp4" else 1
    width = columns // UNIT * (UNIT // PACKED)
    pitch = width + (columns + 255) // 256 * 16 if ELEMENT == "fp4" else width
    cell = first // DEPTH * (DEPTH // PACKED) + tl.arange(0, DEPTH // PACKED)[None, :]
    tile = tl.load(values + row[:, None] * pitch + cell, cell < width, 0)
    if ELEMENT == "int4":
        # The lowest bits of a large enough power of two count in ones, which spares a conversion.
        pairs = tile.to(tl.uint8, bitcast=True).to(tl.uint32)
        if dtype == tl.float32:
            bits = tl.reshape(tl.join(pairs & 15, pairs >> 4), ROWS, DEPTH) | 0x4B000000
            tile = bits.to(tl.float32, bitcast=True) - (2.0**23 + 8)
        else:
            # Both of a byte's values at once, in the halves of one register.
            POWER: tl.constexpr = 128 if dtype == tl.bfloat16 else 1024
            both = (pairs * 0x1001) & 0x000F000F | (0x43004300 if POWER == 128 else 0x64006400)
            bits = tl.reshape(tl.join(both.to(tl.uint16), (both >> 16).to(tl.uint16)), ROWS, DEPTH)
            tile = bits.to(dtype, bitcast=True) - (POWER + 8)
    elif ELEMENT == "fp4":
        # As for fp8 below, both of a byte's values at once. They come 2^14 times too small.
        pairs = tile.to(tl.uint8, bitcast=True).to(tl.uint32) * 0x1001
        both = ((pairs & 0x00070007) << 9) | ((pairs & 0x00080008) << 12)
        bits = tl.join(both.to(tl.uint16), (both >> 16).to(tl.uint16))
        small = tl.reshape(bits, ROWS, DEPTH // 16, 16).to(tl.float16, bitcast=True)
        block = first // DEPTH * (DEPTH // 16) + tl.arange(0, DEPTH // 16)[None, :]
        stored = tl.load(values + row[:, None] * pitch + width + block, block < columns // 16, 0)
        factors = ((stored.to(tl.int16) << 7) & -0x4080).to(tl.float16, bitcast=True) * 256.0
        tile = tl.reshape(small * 16384.0 * factors[:, :, None], ROWS, DEPTH)
    elif ELEMENT == "fp8":
        # With its fields moved into those of a float16, it is exact on any card, subnormals too.
        tile = ((tile.to(tl.int16) << 7) & -0x4080).to(tl.float16, bitcast=True)
    return tile.to(dtype)


@triton.jit
def dequantize(
    values: tl.tensor,
    scales: tl.tensor,
    offsets: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    row: tl.tensor,  # [ROWS], int64, all inside the matrix
    first: tl.tensor,  # a multiple of DEPTH
    ELEMENT: tl.constexpr,
    GROUP: tl.constexpr,  # 0 for one scale to a row, which is left to the caller
    SPAN: tl.constexpr,  # a run of this many columns lies in one group
    DEPTH: tl.constexpr,
    UNIT: tl.constexpr,
    ROWS: tl.constexpr,
) -> tl.tensor:
    """Load [ROWS, DEPTH] of the matrix from column `first` on. Past its end they mean nothing."""
    tile = load_values(values, columns, row, first, tl.float32, ELEMENT, DEPTH, UNIT, ROWS)
    if GROUP:
        start = first + tl.arange(0, DEPTH // SPAN)[None, :] * SPAN
        at = (start // GROUP).to(tl.int64) * rows + row[:, None]
        spans = tl.reshape(tile, ROWS, DEPTH // SPAN, SPAN)
        if offsets is not None:
            spans -= tl.load(offsets + at, start < columns, 0.0)[:, :, None]
        spans *= tl.load(scales + at, start < columns, 0.0)[:, :, None]
        tile = tl.reshape(spans, ROWS, DEPTH)
    elif offsets is not None:
        tile -= tl.load(offsets + row)[:, None]
    return tile


@triton.jit
def multiply(
    values: tl.tensor,
    scales: tl.tensor,
    offsets: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    row: tl.tensor,  # [ROWS]
    x: tl.tensor,
    token: tl.tensor,  # [TOKENS], int64
    live: tl.tensor,  # [TOKENS]
    first: tl.tensor,  # in tiles of DEPTH columns
    end: tl.tensor,
    ELEMENT: tl.constexpr,
    GROUP: tl.constexpr,
    SPAN: tl.constexpr,
    DEPTH: tl.constexpr,
    UNIT: tl.constexpr,
    ROWS: tl.constexpr,
    TOKENS: tl.constexpr,
) -> tl.tensor:
    """Multiply these tokens by these rows over a run of columns, into float32 [TOKENS, ROWS]."""
    total = tl.full([ROWS, TOKENS], 0.0, tl.float32)
    for step in range(first, end):
        column = step * DEPTH + tl.arange(0, DEPTH)[:, None]
        inputs = tl.load(
            x + token[None, :] * columns + column, live[None, :] & (column < columns), 0.0
        )
        # Weights go on the left: that is the operand which sm_90 takes from registers.
        if offsets is None and not GROUP:
            tile = load_values(
                values, columns, row, step * DEPTH, inputs.dtype, ELEMENT, DEPTH, UNIT, ROWS
            )
            total = tl.dot(tile, inputs, total, input_precision="ieee")
        elif GROUP and SPAN == DEPTH and TOKENS <= 32:
            # With few tokens, the sums are fewer than the weights, so they take the scales.
            tile = load_values(
                values, columns, row, step * DEPTH, inputs.dtype, ELEMENT, DEPTH, UNIT, ROWS
            )
            at = tl.cast(step * DEPTH // GROUP, tl.int64) * rows + row
            sums = tl.dot(tile, inputs, input_precision="ieee")
            if offsets is not None:
                sums -= tl.load(offsets + at)[:, None] * tl.sum(inputs.to(tl.float32), 0)[None, :]
            total += sums * tl.load(scales + at)[:, None]
        else:
            tile = dequantize(
                values,
                scales,
                offsets,
                rows,
                columns,
                row,
                step * DEPTH,
                ELEMENT,
                GROUP,
                SPAN,
                DEPTH,
                UNIT,
                ROWS,
            )
            total = tl.dot(tile.to(inputs.dtype), inputs, total, input_precision="ieee")
        # This use of the sum changes nothing, but makes sm_90 end each matmul within its step. Else
        # a ptxas before CUDA 13.3 puts the next weights into registers that it may still read.
        total = tl.where(step < end, total, 0.0)
    if scales is not None and not GROUP:
        total *= tl.load(scales + row)[:, None]
    return tl.trans(total)
