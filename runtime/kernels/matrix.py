"""A linear layer's weight as every back end receives it, whatever format the checkpoint has."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from runtime.kernels.formats import FP4_BLOCK, GROUP_MULTIPLE, Element, Format

ELEMENTS: dict[torch.dtype, Element] = {
    torch.bfloat16: "bfloat16",
    torch.float16: "float16",
    torch.float32: "float32",
    torch.int8: "int8",
    torch.uint8: "int4",
    torch.float8_e4m3fn: "fp8",
}
"""What a `Matrix` whose weight has this type holds."""


@dataclass(frozen=True)
class Matrix:
    """A linear layer's weight, with its bias and any quantisation scales and offsets.

    A quantised weight stands for (value - offset) * scale. Every row has scales of its own, so rows
    may be cut and reordered freely.
    """

    # [out, in]: bfloat16, float16 or float32; with scales, int8 or float8_e4m3fn. 4-bit values are
    # uint8 [out, in / 2], stored as value + 8 with the even column in the low half.
    weight: Tensor
    bias: Tensor | None = None  # [out] float32
    scales: Tensor | None = None  # [out, groups] float32; a group is in / groups adjacent columns
    offsets: Tensor | None = None  # like the scales
    int8_inputs: bool = False  # see `Format`
    fp8_inputs: bool = False
    # [out, in / FP4_BLOCK] float8_e4m3fn. With these, 4-bit values are E2M1 floats, a value is one
    # of those times its block's scale, and a row has one of `scales` and no offset.
    block_scales: Tensor | None = None
    # [runs, in + padding] int32: the input that each held column meets, for equal runs of rows.
    # Only experts have more than one run, and an embedding has no order.
    order: Tensor | None = None
    padding: int = 0  # held columns that stand for zeros, and may name any input

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of outputs and of inputs."""
        rows, stored = self.weight.shape
        return rows, (2 * stored if self.weight.dtype is torch.uint8 else stored) - self.padding

    @property
    def format(self) -> Format:
        """The matrix's format. Raises if its parts do not fit together, as kernels trust this."""
        if self.weight.dtype not in ELEMENTS:
            raise ValueError(f"weights are {', '.join(ELEMENTS.values())}, not {self.weight.dtype}")
        plain = Format(ELEMENTS[self.weight.dtype])
        if plain.quantised != (self.scales is not None):
            raise ValueError(
                f"{plain.element} weights {'need' if plain.quantised else 'take no'} scales"
            )
        if self.offsets is not None and (
            self.scales is None or self.offsets.shape != self.scales.shape
        ):
            raise ValueError("offsets need scales of the same shape")
        rows, columns = len(self.weight), self.shape[1] + self.padding
        gathered = self.order is not None
        if self.order is None and self.padding:
            raise ValueError("padding needs an order")
        if self.order is not None and (self.order.shape[1] != columns or not plain.quantised):
            raise ValueError("an order needs quantised weights, and an entry for each column")
        if self.scales is None:
            return plain
        groups = self.scales.shape[-1]
        if self.scales.shape != (rows, groups) or (
            groups > 1 and columns % (groups * GROUP_MULTIPLE)
        ):
            raise ValueError(
                f"scales of {list(self.scales.shape)} do not cut [{rows}, {columns}] weights into "
                f"rows, or groups of a multiple of {GROUP_MULTIPLE} columns"
            )
        group = columns // groups if groups > 1 else None
        rounding = self.int8_inputs, self.fp8_inputs
        element, offsets = plain.element, self.offsets is not None
        if (blocks := self.block_scales) is not None:
            if element != "int4" or group or offsets or blocks.shape != (rows, columns / FP4_BLOCK):
                raise ValueError(
                    f"block scales need 4-bit values in blocks of {FP4_BLOCK}, one scale for each "
                    "row, and no offsets"
                )
            element = "fp4"
        return Format(element, group, offsets, *rounding, gathered, self.padding)

    def stored(self) -> dict[str, Tensor]:
        """The fields that `Format.nbytes` counts, those with the widest items first."""
        names = "scales", "offsets", "weight", "block_scales"
        return {name: x for name in names if (x := getattr(self, name)) is not None}

    def take(self, rows: Tensor | slice) -> "Matrix":
        """Select rows. A slice of experts must stay within one's."""
        parts: dict[str, Any] = {name: x[rows] for name, x in self.stored().items()}
        if (order := self.order) is not None and len(order) > 1:
            height = len(self.weight) // len(order)
            runs = [(rows.start or 0) // height] if isinstance(rows, slice) else rows // height
            order = order[runs]
        return replace(
            self, bias=None if self.bias is None else self.bias[rows], order=order, **parts
        )

    def dequantize(self) -> Tensor:
        """Return the weight as float32 [out, in]."""
        values = self._values()
        if self.scales is None:
            return values
        values = values.unflatten(1, (self.scales.shape[1], -1))
        if self.offsets is not None:
            values = values - self.offsets[..., None]
        values = (values * self.scales[..., None]).flatten(1)
        if self.order is None:
            return values
        inputs = self.order.long().repeat_interleave(len(values) // len(self.order), dim=0)
        return values.new_zeros(self.shape).scatter_add_(1, inputs, values)

    def _values(self) -> Tensor:
        if self.weight.dtype is not torch.uint8:
            return self.weight.float()
        codes = torch.stack([self.weight & 15, self.weight >> 4], -1).flatten(1)
        if self.block_scales is None:
            return codes.float() - 8
        # The sizes are 0, 0.5, 1, 1.5, 2, 3, 4 and 6, and the highest bit is the sign.
        size = (codes & 7).float()
        size = (size + (size - 4).relu() + 2 * (size == 7)) / 2
        blocks = torch.where(codes < 8, size, -size).unflatten(1, (-1, FP4_BLOCK))
        return (blocks * self.block_scales.float()[..., None]).flatten(1)


def common_format(*matrices: Matrix) -> Format:
    """Return the format of matrices that are stored as one. Their shapes must agree too."""
    shapes = [list(matrix.shape) for matrix in matrices]
    if shapes[0] != shapes[-1]:
        raise ValueError(f"gate is {shapes[0]} but up is {shapes[1]}")
    formats = [matrix.format for matrix in matrices]
    if len(set(formats)) > 1:
        raise ValueError(f"gate and up must share a format, but are {formats[0]} and {formats[1]}")
    first, last = matrices[0].order, matrices[-1].order
    if first is not None and last is not None and not torch.equal(first, last):
        raise ValueError("gate and up must share the order of their columns")
    return formats[0]
