"""Plain torch in float32: the definition that the tuned back ends are tested against."""

from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from runtime.kernels.formats import Activation, Format
from runtime.kernels.interface import (
    Allocate,
    AttentionParams,
    ExpertParams,
    ExpertsOp,
    GdnParams,
    LinearOp,
    MixerOp,
    NormOp,
    UnaryOp,
)
from runtime.kernels.matrix import Matrix
from runtime.kernels.reference import attention, experts, gdn, joins, pages
from runtime.kernels.reference.sampling import TorchSampling

T = TypeVar("T", Matrix, AttentionParams, GdnParams, ExpertParams)


@dataclass(frozen=True)
class _Linear:
    """A `LinearOp` that dequantizes its whole matrix at every call."""

    matrix: Matrix

    def __call__(self, x: Tensor) -> Tensor:
        return F.linear(x, self.matrix.dequantize(), self.matrix.bias)

    def rows(self, indices: Tensor) -> Tensor:
        inside = indices.clamp(0, self.matrix.shape[0] - 1)
        return torch.where((inside == indices)[:, None], self.matrix.take(inside).dequantize(), 0.0)


class ReferenceKernels:
    """The back end in plain float32 torch, against which the tuned ones are tested."""

    name = "reference"
    activations = torch.float32
    stack_rows = staticmethod(joins.stack_rows)
    stack_columns = staticmethod(joins.stack_columns)
    stack_experts = staticmethod(joins.stack_experts)
    mlp = staticmethod(joins.mlp)
    rotations = staticmethod(attention.rotations)
    update_pages = staticmethod(pages.update_pages)
    sampling = TorchSampling()

    def __init__(self, device: torch.device | str = "cpu") -> None:
        self._device = device

    def linear(self, matrix: Matrix, allocate: Allocate | None = None) -> LinearOp:
        return _Linear(*self._store([matrix], allocate))

    def swiglu(self, gate: Matrix, up: Matrix, allocate: Allocate | None = None) -> UnaryOp:
        return self._gated("silu", gate, up, allocate)

    def geglu(self, gate: Matrix, up: Matrix, allocate: Allocate | None = None) -> UnaryOp:
        return self._gated("gelu", gate, up, allocate)

    def matrix_bytes(self, rows: int, columns: int, format: Format) -> int:
        return format.nbytes(rows, columns)

    def experts(
        self,
        params: ExpertParams,
        gate: Matrix,
        up: Matrix,
        down: Matrix,
        allocate: Allocate | None = None,
    ) -> ExpertsOp:
        params.sizes(gate, up, down)
        gate, up, down = self._store([gate, up, down], allocate)
        return partial(experts.mix, self._place(params), gate, up, down)

    def expert_bytes(self, experts: int, columns: int, hidden: int, format: Format) -> int:
        return experts * (format.nbytes(2 * columns, hidden) + format.nbytes(hidden, columns))

    def norm(self, weight: Tensor, eps: float) -> NormOp:
        weight = weight.to(self._device)

        def add_and_norm(residual: Tensor, update: Tensor | None) -> Tensor:
            if update is not None:
                residual += update
            return F.rms_norm(residual, weight.shape, weight, eps)

        return add_and_norm

    def attention(
        self,
        params: AttentionParams,
        keys: Tensor,
        values: Tensor,
        key_scales: Tensor | None = None,
        value_scales: Tensor | None = None,
    ) -> MixerOp:
        cache = keys, values, key_scales, value_scales
        return partial(attention.attend, self._place(params), *cache)

    def gdn(self, params: GdnParams, recurrent: Tensor, conv: Tensor) -> MixerOp:
        return partial(gdn.scan, self._place(params), recurrent, conv)

    def gather_rows(self, source: Tensor, rows: Tensor, out: Tensor) -> None:
        torch.index_select(source, 0, rows, out=out)

    def scatter_rows(self, source: Tensor, rows: Tensor, out: Tensor) -> None:
        out.view(torch.int64).index_copy_(0, rows, source.view(torch.int64))

    def _gated(
        self, activation: Activation, gate: Matrix, up: Matrix, allocate: Allocate | None
    ) -> UnaryOp:
        gates, ups = map(_Linear, self._store([gate, up], allocate))
        return lambda x: experts.activate(gates(x), activation) * ups(x)

    def _store(self, matrices: list[Matrix], allocate: Allocate | None) -> list[Matrix]:
        if allocate is not None:
            # The floats go first, where they are aligned whatever the weights' size.
            parts = [
                (index, name, x)
                for index, matrix in enumerate(matrices)
                for name, x in matrix.stored().items()
            ]
            parts.sort(key=lambda part: -part[2].itemsize)  # so that each is aligned
            sizes = [x.nbytes for _, _, x in parts]
            for (index, name, x), memory in zip(
                parts, allocate(sum(sizes)).split(sizes), strict=True
            ):
                stored = memory.view(x.dtype).view_as(x).copy_(x)
                matrices[index] = replace(matrices[index], **{name: stored})
        return [self._place(matrix) for matrix in matrices]

    def _place(self, value: T) -> T:
        parts = {each.name: getattr(value, each.name) for each in fields(value)}
        moved: dict[str, Any] = {
            name: x.to(self._device) for name, x in parts.items() if isinstance(x, Tensor)
        }
        return replace(value, **moved)
