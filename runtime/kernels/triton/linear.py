"""Linear layers: through torch if unquantised, and otherwise through Triton's matmul."""

from math import gcd

import torch
from torch import Tensor

from runtime.kernels.formats import Activation
from runtime.kernels.interface import Allocate
from runtime.kernels.matrix import Matrix
from runtime.kernels.triton.activation import gated_activation
from runtime.kernels.triton.matmul import look_up, matmul
from runtime.kernels.triton.rounded_matmul import rounded_matmul, rounded_tiling
from runtime.kernels.triton.tiles import upload
from runtime.kernels.triton.weights import TILED_TOKENS, DeviceWeights, Tiling, tiling

# cuBLAS has its fastest kernels only for a result whose rows begin and end on 16 bytes.
_ALIGNED_OUTPUTS = 8
# A smaller matmul is bound by memory or by its launch, and would not repay a copy.
_COPIED_TOKENS, _COPIED_ROWS = 64, 1024


def stacked_linear(
    matrices: list[Matrix], allocate: Allocate, dtype: torch.dtype, gated: Activation | None = None
) -> "Linear":
    """Make one matrix a linear layer, or if `gated` a gate and an up matrix one matmul."""
    weights = DeviceWeights(matrices, allocate(DeviceWeights.size(matrices, dtype)), dtype)
    bias = None
    if any(matrix.bias is not None for matrix in matrices):
        biases = [torch.zeros(len(m.weight)) if m.bias is None else m.bias for m in matrices]
        bias = upload(torch.cat(biases), weights.values.device)
    if weights.format.quantised:
        return Linear(weights, bias, gated)
    return DenseLinear(weights, None if bias is None else bias.to(dtype), gated)


class Linear:
    """A linear layer, or a `gated` pair, whose matmul dequantizes the weights in registers."""

    def __init__(
        self, weights: DeviceWeights, bias: Tensor | None, gated: Activation | None
    ) -> None:
        self.weights = weights
        self._bias = bias
        self._gated = gated
        self.signature = weights.signature, gated, bias is None
        self.tuned: dict[Tiling, Tiling] = {}  # what runs in place of a default

    def __call__(self, x: Tensor) -> Tensor:
        tile = self.default_tiling(x)
        return self.multiply(x, self.tuned.get(tile, tile))

    def default_tiling(self, x: Tensor) -> Tiling:
        return rounded_tiling(self.weights.format, len(x), x.dtype) or tiling(len(x), x.dtype)

    def multiply(self, x: Tensor, tile: Tiling) -> Tensor:
        kernel = rounded_matmul if rounded_tiling(self.weights.format, len(x), x.dtype) else matmul
        return kernel(self.weights, self._bias, self.weights.arrange(x), tile, self._gated)

    def rows(self, indices: Tensor) -> Tensor:
        return look_up(self.weights, indices)

    def run_every_tiling(self, dtype: torch.dtype) -> None:
        for tokens in TILED_TOKENS:
            self(self.weights.values.new_zeros(tokens, self.weights.columns, dtype=dtype))


class DenseLinear(Linear):
    """An unquantised linear layer or gated pair, whose matmul is torch's."""

    def __call__(self, x: Tensor) -> Tensor:
        self.write(x, out := x.new_empty(len(x), self.weights.rows))
        return gated_activation(out, self._gated) if self._gated else out

    def write(self, x: Tensor, out: Tensor) -> None:
        """Put the result into `out`, which may be some columns of a wider tensor. If that is not
        aligned, as for an uneven share of GDN's heads, a large one goes through a buffer."""
        values, bias, rows = self.weights.values, self._bias, self.weights.rows
        aligned = gcd(rows, out.stride(0), out.storage_offset()) % _ALIGNED_OUTPUTS == 0
        if aligned or len(x) < _COPIED_TOKENS or rows < _COPIED_ROWS:
            _product(x, values, bias, out)
            return
        most = rows - rows % _ALIGNED_OUTPUTS
        first, rest = (None, None) if bias is None else (bias[:most], bias[most:])
        out[:, :most] = _product(x, values[:most], first, x.new_empty(len(x), most))
        if most < rows:
            _product(x, values[most:], rest, out[:, most:])

    def add(self, x: Tensor, out: Tensor) -> Tensor:
        """Add the result to `out`, with no pass over memory of its own."""
        out.addmm_(x, self.weights.values.T)
        return out if self._bias is None else out.add_(self._bias)


def _product(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> Tensor:
    if bias is None:
        return torch.mm(x, weight.T, out=out)
    return torch.addmm(bias, x, weight.T, out=out)
