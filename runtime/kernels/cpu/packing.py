"""Laying a matrix out as the tiles read it.

Values are [panels, depth, PANEL]: PANEL output columns side by side, so that a tile reads memory
in order. For `dot_tiles`, several steps of a column share a 32-bit word, and the depth is padded
to whole words. A SwiGLU panel is LANES gate columns and their LANES up columns. After the values of
a quantised matrix come its factors, float32 [panels, groups, scales | offsets if any, PANEL].
Then come fp4's block scales, or the order of gathered columns.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from runtime.kernels.cpu import dot_tiles, fp4_tiles, simd, tiles
from runtime.kernels.cpu.arithmetic import Arithmetic, Choose
from runtime.kernels.cpu.simd import fp4
from runtime.kernels.cpu.target import CACHE_LINE, LANES, PANEL, TILE_ROWS, WIDE
from runtime.kernels.cpu.thread_pool import round_up
from runtime.kernels.formats import FP4_BLOCK, Format
from runtime.kernels.matrix import Matrix, common_format

_MAX_CAST_BYTES = 256 << 10  # bytes of a float32 panel that stays in a core's own cache


class PackedFields(NamedTuple):
    """A packed matrix's shape and inner loops, for compiled code. Its address is passed apart."""

    multiply: int  # see `inner_loops`
    cast: int
    multiply_float32: int
    round: int
    tile_rows: int
    input_pitch: int  # bytes of a row of inputs, as a tile reads them
    span_factors: int  # these three are of `RoundOperands`
    span: int
    top_level: int
    bias: int  # [panels, PANEL] float32
    panels: int
    inputs: int  # floats in a row of them
    depth: int  # more, if gathered columns have padding
    steps: int  # the depth, padded
    columns: int
    gated: int
    gelu: int  # in place of silu
    step_bytes: int  # of one panel
    group: int  # steps that share a scale; the depth, if there are no scales
    factors: int  # floats for each group of a panel: 0, PANEL or 2 * PANEL
    words: int  # several steps of a column share a word
    block_scales: int  # bytes from the matrix's address, or 0
    order: int  # likewise
    pitch: int  # floats from one row of outputs to the next, which other pieces may share
    adds: int  # to the outputs, which an earlier piece has written


def packed_bytes(rows: int, inputs: int, format: Format, arithmetic: Arithmetic) -> int:
    steps = _steps(inputs + format.padding, format, arithmetic)
    return format.nbytes(round_up(rows, WIDE), steps - format.padding) + _order_bytes(steps, format)


def inner_loops(format: Format, arithmetic: Arithmetic) -> tuple[int, int, int, int]:
    """Compile the functions that multiply by a stored panel, cast one to float32, multiply by that,
    and round the inputs. Returns their addresses, and 0 for one that is not needed."""
    if format.element == "fp4":
        multiply, cast, round_inputs = fp4_tiles.functions(arithmetic.inputs)
    elif arithmetic.inputs == "float32":
        return *tiles.functions(format), 0
    else:
        multiply, cast, round_inputs = dot_tiles.functions(format, arithmetic.inputs)
    return multiply, cast, 0, round_inputs


def _steps(depth: int, format: Format, arithmetic: Arithmetic) -> int:
    return depth if arithmetic.inputs == "float32" else round_up(depth, 32 // format.bits)


def _order_bytes(steps: int, format: Format) -> int:
    return round_up(4 * steps, CACHE_LINE) if format.gathered else 0


class MatrixPacker:
    """Lays out a matrix, or a SwiGLU's gate and up, in the panels that the CPU's matmul reads. It
    also serves any others of the same shape and format."""

    def __init__(self, choose: Choose, *matrices: Matrix, gelu: bool = False) -> None:
        self.format = format = common_format(*matrices)
        arithmetic = choose(format)
        columns, inputs = matrices[0].shape
        depth = inputs + format.padding
        panels = round_up(len(matrices) * columns, WIDE) // PANEL
        self.nbytes = packed_bytes(panels * PANEL, inputs, format, arithmetic)

        self._bias = torch.zeros(panels, 2, LANES, dtype=torch.float32)
        biases = [torch.zeros(columns) if m.bias is None else m.bias for m in matrices]
        _spread(self._bias.transpose(0, 1), biases)
        multiply, cast, multiply_float32, round_inputs = inner_loops(format, arithmetic)
        values, pitch = dot_tiles.row_bytes(depth, arithmetic)
        steps, in_blocks = _steps(depth, format, arithmetic), format.element == "fp4"
        words = bool(round_inputs) or in_blocks
        self.fields = PackedFields(
            multiply,
            cast,
            multiply_float32 if 4 * PANEL * depth <= _MAX_CAST_BYTES else 0,
            round_inputs,
            tile_rows=dot_tiles.ROWS if words else TILE_ROWS,
            input_pitch=pitch if round_inputs else 4 * depth,
            span_factors=values,
            span=arithmetic.span,
            top_level=arithmetic.top_level,
            bias=self._bias.data_ptr(),
            panels=panels,
            inputs=inputs,
            depth=depth,
            steps=steps,
            columns=columns,
            gated=len(matrices) == 2,
            gelu=gelu,
            step_bytes=PANEL * format.bits // 8,
            group=format.group or depth,
            factors=PANEL * (format.quantised + format.offsets),
            words=words,
            block_scales=self.nbytes - panels * PANEL * depth // FP4_BLOCK if in_blocks else 0,
            order=self.nbytes - _order_bytes(steps, format) if format.gathered else 0,
            pitch=columns,
            adds=False,
        )

    def pack(self, memory: Tensor, *matrices: Matrix) -> None:
        """Pack the matrices into `memory`, which is `nbytes` of zeros."""
        m = self.fields
        size = m.panels * m.steps * m.step_bytes
        pack_values = self._pack_words if m.words else self._pack_values
        pack_values(memory[:size], [matrix.weight for matrix in matrices])
        if self.format.quantised:
            end = m.block_scales or m.order or len(memory)
            self._pack_factors(memory[size:end].view(torch.float32), matrices)
        if blocks := [
            it.block_scales.view(torch.uint8) for it in matrices if it.block_scales is not None
        ]:
            halves = memory[m.block_scales :].view(m.panels, -1, 2, LANES)
            _spread(halves.permute(2, 0, 3, 1), blocks)
        if (order := matrices[0].order) is not None:
            (memory[m.order :].view(torch.int32)[: m.depth],) = order

    def _pack_words(self, memory: Tensor, weights: list[Tensor]) -> None:
        def words(weight: Tensor) -> Tensor:
            raw = weight.contiguous().view(-1).view(torch.uint8).view(len(weight), -1)
            if (spare := -raw.shape[1] % 4) or raw.storage_offset() % 4:
                raw = F.pad(raw, (0, spare))
            return raw.view(torch.int32)

        halves = memory.view(torch.int32).view(self.fields.panels, -1, 2, LANES)
        _spread(halves.permute(2, 0, 3, 1), [words(weight) for weight in weights])
        if self.format.element == "int8":
            memory.bitwise_xor_(0x80)

    def _pack_values(self, memory: Tensor, weights: list[Tensor]) -> None:
        shape = self.fields.panels, self.fields.depth
        if self.format.element == "bfloat16":
            _spread(memory.view(torch.bfloat16).view(*shape, LANES, 2).permute(3, 0, 2, 1), weights)
        elif self.format.element == "int4":
            # Each half as its source has it, with two steps to a byte.
            halves = memory.new_zeros(2, shape[0], shape[1] // 2, LANES)
            _spread(halves.transpose(2, 3), weights)
            low, high = halves.bitwise_xor_(0x88)
            even, odd = memory.view(shape[0], -1, 2, LANES).unbind(2)
            torch.bitwise_or(low & 15, high << 4, out=even)
            torch.bitwise_or(low >> 4, high & 0xF0, out=odd)
        else:
            _spread(
                memory.view(weights[0].dtype).view(*shape, 2, LANES).permute(2, 0, 3, 1), weights
            )

    def _pack_factors(self, floats: Tensor, matrices: tuple[Matrix, ...]) -> None:
        m = self.fields
        parts = floats.view(m.panels, m.depth // m.group, -1, 2, LANES).permute(2, 3, 0, 4, 1)
        gain = fp4.GAIN if m.block_scales else 1
        gains = torch.tensor((gain, gain) if m.words else simd.GAINS[self.format.element])
        gains = gains.view(2, 1, 1, 1)
        _spread(parts[0], [_scales(matrix) for matrix in matrices])
        parts[0].div_(gains)
        if self.format.offsets:
            _spread(parts[1], [each.offsets for each in matrices if each.offsets is not None])
            parts[1].mul_(gains)


def _scales(matrix: Matrix) -> Tensor:
    """Return the scales, NaN for a group with an fp8 NaN, which tiles would read as a number."""
    assert matrix.scales is not None
    floats = matrix.weight if matrix.block_scales is None else matrix.block_scales
    if floats.dtype is not torch.float8_e4m3fn:
        return matrix.scales
    sizes = (floats.view(torch.uint8) & 0x7F).unflatten(1, (matrix.scales.shape[1], -1))
    return matrix.scales.masked_fill(sizes.amax(2) == 0x7F, torch.nan)


def _spread(halves: Tensor, sources: list[Tensor]) -> None:
    """Fill halves [2, panels, LANES, ...]: one source fills both, and two take one each."""
    step = PANEL // len(sources)
    for index, half in enumerate(halves):
        source = sources[index] if len(sources) == 2 else sources[0][index * LANES :]
        whole = max(0, (len(source) - LANES) // step + 1)
        if whole:
            half[:whole] = source.unfold(0, LANES, step).movedim(-1, 1)
        if len(rest := source[whole * step :]):
            half[whole, : len(rest)] = rest
