"""Reads slices of a checkpoint into the forms that the kernels take, for any family."""

from collections.abc import Sequence

import torch
from torch import Tensor

from runtime.kernels.matrix import Matrix
from runtime.layout import Axis
from runtime.models.checkpoint.checkpoint import Checkpoint
from runtime.models.checkpoint.reader import MatrixReader, concatenate
from runtime.models.layers.block import scaled
from runtime.models.layers.tensors import HeadRows, Unpacked
from runtime.models.pieces import Piece
from runtime.models.sizes import MODULES, WeightSizes
from runtime.models.spec import EMBEDDING, HEAD


class Loader:
    """Reads a rank's heads, columns or rows from a checkpoint. No range may be empty.

    Matrices come as `sizes` says, unquantised ones in `dtype`. All else is float32, and norm
    weights are plain factors. Every tensor is contiguous and in memory of its own.
    """

    def __init__(self, checkpoint: Checkpoint, dtype: torch.dtype) -> None:
        self.spec, self.output_head = checkpoint.spec, checkpoint.output_head
        self._tensors = checkpoint.tensors
        self.reader = MatrixReader(checkpoint, dtype)
        self.sizes = WeightSizes(checkpoint, str(dtype).removeprefix("torch."))

    def piece(self, piece: Piece) -> list[Unpacked]:
        """Read the matrices of a piece, as `WeightSizes.of_piece` lists them."""
        (kind, layer), units = piece
        with self.reader.opened():
            if layer is None:
                matrices = [self.reader.rows(MODULES[kind], units)]
            elif isinstance(kind, Axis):
                return self.spec.block(layer, kind).matrices(self, layer, kind, units)
            else:
                router = self.spec.layers[layer].feed_forward.router(layer)
                matrices = self.projection(router, units)
        return [Unpacked("linear", (matrix,)) for matrix in matrices]

    def embedding(self, rows: range) -> Matrix:
        return self.reader.rows(EMBEDDING.removesuffix(".weight"), rows)

    def head(self, rows: range) -> Matrix:
        return self.reader.rows(HEAD.removesuffix(".weight"), rows)

    def projection(self, inputs: Sequence[HeadRows], heads: range) -> list[Matrix]:
        """Read a mixer's input matrix or a router, one part per format. A head has rows in each."""
        parts = []
        for run in self.sizes.runs(inputs):
            self.reader.check_orders([rows.module for rows in run])
            read, orders, first = [], [], 0
            for rows in run:
                read.append(self.reader.rows(rows.module, scaled(heads, rows.count, rows.offset)))
                order = torch.arange(len(heads) * rows.count).view(len(heads), -1)
                if rows.paired:
                    order = order.unflatten(1, (-1, 2, rows.paired)).transpose(1, 2).flatten(1)
                orders.append(first + order)
                first += order.numel()
            parts.append(concatenate(read).take(torch.cat(orders, dim=1).flatten()))
        return parts

    def stacked(self, modules: Sequence[str]) -> Matrix:
        """Read whole matrices of one format, one below the other."""
        return concatenate([self.reader.rows(module) for module in modules])

    def by_head(self, runs: Sequence[HeadRows], heads: range) -> Tensor:
        """Read rows of tensors that are no matrices, as [heads, each run's rows in turn, ...]."""
        spans = [(rows.module, scaled(heads, rows.count, rows.offset)) for rows in runs]
        parts = [self.reader.view(key, slice(span.start, span.stop)) for key, span in spans]
        return torch.cat([part.unflatten(0, (len(heads), -1)) for part in parts], dim=1).float()

    def has(self, key: str) -> bool:
        return key in self._tensors

    def vector(self, key: str) -> Tensor:
        return self.reader.view(key).to(torch.float32, copy=True)

    def norm(self, key: str) -> Tensor:
        weight = self.vector(key)
        return weight.add_(1) if self.spec.zero_centred_norms else weight
