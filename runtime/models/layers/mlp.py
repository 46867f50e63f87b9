"""The dense feed-forward block."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from runtime.kernels.formats import Activation
from runtime.layout import Axis, Split
from runtime.models.layers.block import FeedForwardOp, FeedForwardSpec, PackedShare
from runtime.models.layers.tensors import Role, Tensors, Unpacked, WeightSize, linear

if TYPE_CHECKING:
    from runtime.kernels.interface import Kernels
    from runtime.kernels.matrix import Matrix
    from runtime.models.loader import Loader
    from runtime.models.matmul_check import MatmulCheck, Results
    from runtime.models.sizes import WeightSizes


@dataclass(frozen=True)
class MlpSpec(FeedForwardSpec):
    """Describes a gated MLP, split by its intermediate columns."""

    columns: int
    bias: bool = False
    module: str = "mlp"
    axis: Axis = Axis.MLP
    activation: Activation = "silu"

    @property
    def _kernel(self) -> Literal["swiglu", "geglu"]:
        return "swiglu" if self.activation == "silu" else "geglu"

    def modules(self, layer: int) -> list[str]:
        return [f"layers.{layer}.{self.module}.{part}_proj" for part in ("gate", "up", "down")]

    def tensors(self, layer: int, hidden: int) -> Tensors:
        gate, up, down = self.modules(layer)
        return {
            **linear(gate, self.columns, hidden, self.bias),
            **linear(up, self.columns, hidden, self.bias),
            **linear(down, hidden, self.columns, self.bias, Role.CUT_BY_COLUMNS),
        }

    def splits(self, column_group: int) -> tuple[Split, ...]:
        return (Split(self.axis, self.columns, column_group, rows=3),)

    def sizes(self, sizes: WeightSizes, layer: int, axis: Axis, share: range) -> list[WeightSize]:
        self.check_formats(sizes, layer)
        gate, _, down = self.modules(layer)
        return [sizes.rows(gate, 2 * len(share)), sizes.output(down, share)]

    def check_formats(self, sizes: WeightSizes, layer: int) -> None:
        gate, up, _ = self.modules(layer)
        if sizes.format(gate) != sizes.format(up):
            raise sizes.mismatch(gate, up, "an MLP's gate and up")

    def matrices(self, loader: Loader, layer: int, axis: Axis, share: range) -> list[Unpacked]:
        gate, up, down = self.read(loader, layer, share)
        return [Unpacked(self._kernel, (gate, up)), Unpacked("linear", (down,))]

    def bind(self, kernels: Kernels, shares: Mapping[Axis, PackedShare]) -> FeedForwardOp:
        mlp = kernels.mlp(*shares[self.axis])
        return lambda x, _: mlp(x)

    def check(self, check: MatmulCheck, layer: int, axis: Axis, share: range) -> Results:
        gate, up, down = self.read(check.loader, layer, share)
        gated = getattr(check.kernels, self._kernel)(gate, up)
        yield from check.run("the gated activation", gate, gated)
        yield from check.linear(down)

    def identity(self, layers: list[int]) -> dict[str, object]:
        activation = {} if self.activation == "silu" else {"mlp_activation": self.activation}
        return {"mlp_columns": self.columns, "mlp_bias": self.bias, **activation}

    def read(self, loader: Loader, layer: int, columns: range) -> tuple[Matrix, Matrix, Matrix]:
        reader, (gate, up, down) = loader.reader, self.modules(layer)
        with reader.opened():
            reader.check_orders([gate, up])
            return (
                reader.feeding(gate, down, columns),
                reader.feeding(up, down, columns),
                reader.columns(down, columns),
            )
