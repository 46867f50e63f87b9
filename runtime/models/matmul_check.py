"""The matmuls of the boot's self-check: those of each kind of block and format on a rank."""

from collections.abc import Iterator

import torch
from torch import Tensor

from runtime.kernels.interface import Kernels, Packed, UnaryOp
from runtime.kernels.matrix import Matrix
from runtime.kernels.reference.fp8 import round_to_fp8
from runtime.layout import Layout
from runtime.models.loader import Loader

Results = Iterator[tuple[str, Tensor]]
"""(what was run, its result)"""

_TOKENS = 1, 19
_ROUNDED_TOKENS = 40, 200  # a GPU rounds activations only in larger steps


class MatmulCheck:
    """Runs a rank's matmuls on random inputs, so that two back ends can be compared."""

    FEW_ROWS = 83  # of a matrix that is only checked for its format; they end in a partial tile

    def __init__(
        self, kernels: Kernels, loader: Loader, target: torch.device, rounding: torch.dtype
    ) -> None:
        self.kernels, self.loader, self.target = kernels, loader, target
        self._rounding, self._generator = rounding, torch.Generator().manual_seed(0)

    def noise(self, *shape: int) -> Tensor:
        """Draw random activations, which are the same for any back end."""
        values = torch.randn(shape, generator=self._generator).to(self._rounding)
        return values.to(self.target, self.kernels.activations)

    def exercise(self, layout: Layout, rank: int) -> Results:
        loader, seen = self.loader, set()
        for layer in layout.layers(rank):
            for block in loader.spec.layers[layer]:
                for axis, share in loader.spec.shares(block, layout, layer, rank).items():
                    sizes = block.sizes(loader.sizes, layer, axis, share)
                    if (case := (block, axis, *(each.format for each in sizes))) not in seen:
                        seen.add(case)
                        yield from block.check(self, layer, axis, share)
        if rows := layout.vocabulary(rank)[: self.FEW_ROWS]:
            yield from self.linear(loader.embedding(rows))
            yield from self.linear(loader.head(rows))
            yield from self._in_pieces(loader.head(rows))

    def run(self, name: str, matrix: Matrix, operation: UnaryOp) -> Results:
        """Run an operation whose first matrix this is, on a lone token and on several."""
        for tokens in _TOKENS + _ROUNDED_TOKENS * (matrix.int8_inputs or matrix.fp8_inputs):
            x = self.noise(tokens, matrix.shape[1])
            # Rounding them again changes nothing, so the tolerance need not allow for it.
            yield name + _of(matrix), operation(round_to_fp8(x) if matrix.fp8_inputs else x)

    def linear(self, matrix: Matrix) -> Results:
        """Run a matrix as a linear layer and, if it could be one, as an embedding."""
        linear = self.kernels.linear(matrix)
        yield from self.run("matrix products", matrix, linear)
        if matrix.format.gathered:
            return
        indices = torch.tensor([3, -1, matrix.shape[0] - 1], dtype=torch.int32)
        yield f"the embedding{_of(matrix)}", linear.rows(indices.to(self.target))

    def _in_pieces(self, matrix: Matrix) -> Results:
        """Join a matrix with itself upside down, which compiles nothing new."""
        kernels, (rows, columns) = self.kernels, matrix.shape
        both = matrix, matrix.take(torch.arange(rows).flip(0))
        pieces = [Packed(kernels.linear(each), rows, columns) for each in both]
        yield from self.run("a matrix in pieces", matrix, kernels.stack_rows(pieces))
        summed = kernels.stack_columns(pieces)
        yield "a sum over pieces", summed(self.noise(max(_TOKENS), 2 * columns))


def _of(matrix: Matrix) -> str:
    return f" of {matrix.format.element} weights" if matrix.format.quantised else ""
