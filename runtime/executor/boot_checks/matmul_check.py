"""The self-check's matrix products: those of each kind and format that a rank holds."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from runtime.kernels.interface import Kernels, Matrix
from runtime.layout import Axis, Layout
from runtime.models.loader import Loader

Results = Iterator[tuple[str, Tensor]]
"""(part, result)"""

_TOKENS = 1, 19
_ROWS = 83  # of a matrix that is only checked for its format; they end in a partial tile
_EXPERTS = 3  # all of a layer's would take the reference minutes


class MatmulCheck:
    def __init__(self, kernels: Kernels, loader: Loader, noise: Callable[..., Tensor]) -> None:
        self._kernels, self._loader, self._noise = kernels, loader, noise

    def exercise(self, layout: Layout, rank: int) -> Results:
        loader, seen = self._loader, set()
        for layer in layout.layers(rank):
            for axis in Axis:
                share = layout.share(axis, layer, rank)
                formats = tuple(held.format for held in loader.holdings.share(axis, layer, share))
                if not share or (axis, formats) in seen:
                    continue
                seen.add((axis, formats))
                if axis is Axis.MLP:
                    yield from self._mlp(layer, share)
                elif axis is Axis.EXPERT:
                    yield from self._experts(layer, share[-_EXPERTS:])
                elif any(each.quantised for each in formats):  # the others are checked anyway
                    read: Callable = loader.attention if axis is Axis.KV_HEAD else loader.gdn
                    weights = read(layer, share)
                    for matrix in *weights.project.parts, weights.out:
                        yield from self._linear(matrix.take(slice(_ROWS)))
        if rows := layout.vocabulary(rank)[:_ROWS]:
            yield from self._linear(loader.embedding(rows))
            yield from self._linear(loader.head(rows))

    def _mlp(self, layer: int, columns: range) -> Results:
        mlp = self._loader.mlp(layer, columns)
        swiglu = self._kernels.swiglu(mlp.gate, mlp.up)
        for tokens in _TOKENS:
            x = self._noise(tokens, mlp.gate.shape[1])
            yield f"the gated activation{_of(mlp.gate)}", swiglu(x)
        yield from self._linear(mlp.down)

    def _linear(self, matrix: Matrix) -> Results:
        linear, (rows, columns) = self._kernels.linear(matrix), matrix.shape
        for tokens in _TOKENS:
            x = self._noise(tokens, columns)
            yield f"matrix products{_of(matrix)}", linear(x)
        indices = torch.tensor([3, -1, rows - 1], dtype=torch.int32, device=x.device)
        yield f"the embedding{_of(matrix)}", linear.rows(indices)

    def _experts(self, layer: int, own: range) -> Results:
        weights = self._loader.experts(layer, own)
        experts = self._kernels.experts(weights.params, weights.gate, weights.up, weights.down)
        for tokens in _TOKENS:
            # Left to chance, tokens would hardly ever choose these few. Each favours all but one
            # in turn. Whole quarters are exact in any type, so all back ends choose alike.
            logits = self._noise(tokens, weights.params.total + 1).mul(4).round().div(4)
            for token in range(tokens):
                shunned = own[token % len(own)] if token else None
                logits[token, [expert for expert in own if expert != shunned]] += 8
            x = self._noise(tokens, weights.gate.shape[1])
            yield f"experts{_of(weights.gate)}", experts(x, logits)


def _of(matrix: Matrix) -> str:
    return f" of {matrix.format.element} weights" if matrix.format.quantised else ""
