"""The mixture-of-experts feed-forward block."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from math import gcd
from operator import methodcaller
from typing import TYPE_CHECKING, ClassVar, Self

from runtime.kernels.formats import Activation, Format
from runtime.layout import Axis, Split
from runtime.models.layers.block import FeedForwardOp, FeedForwardSpec, PackedShare, scaled
from runtime.models.layers.mlp import MlpSpec
from runtime.models.layers.tensors import (
    HeadRows,
    Role,
    Tensors,
    TensorSpec,
    Unpacked,
    WeightSize,
    linear,
)

if TYPE_CHECKING:
    from torch import Tensor

    from runtime.kernels.interface import ExpertParams, Kernels
    from runtime.kernels.matrix import Matrix
    from runtime.models.loader import Loader
    from runtime.models.matmul_check import MatmulCheck, Results
    from runtime.models.sizes import WeightSizes

_CHECKED_EXPERTS = 3  # all of a layer's would take the reference kernels minutes


@dataclass(frozen=True)
class ExpertSpec(FeedForwardSpec):
    """Describes routed gated experts, dealt out whole, and a shared one that is split by columns.

    Every rank routes every token, and computes only its own experts and shared columns.
    """

    module: ClassVar[str] = "mlp.experts"

    total: int
    top_k: int
    renormalise: bool  # the weights of the chosen experts add up to 1
    columns: int  # of each expert
    shared_columns: int = 0  # of the expert that every token uses, if there is one
    activation: Activation = "silu"
    fused: bool = field(default=False, compare=False)  # two tensors store all the experts

    @property
    def shared(self) -> MlpSpec:
        return MlpSpec(
            self.shared_columns, False, "mlp.shared_expert", Axis.SHARED_EXPERT, self.activation
        )

    def modules(self, layer: int, expert: int) -> list[str]:
        """Gate, up and down; or, if fused, [experts, gate's rows then up's, hidden] and down."""
        parts = ("gate_up",) if self.fused else ("gate", "up")
        module = f"layers.{layer}.{self.module}" + ("" if self.fused else f".{expert}")
        return [f"{module}.{part}_proj" for part in (*parts, "down")]

    def router(self, layer: int) -> list[HeadRows]:
        """A row for each expert, and then one for the shared expert's gate."""
        rows = {"gate": self.total, "shared_expert_gate": min(1, self.shared_columns)}
        return [HeadRows(f"layers.{layer}.mlp.{name}", n) for name, n in rows.items() if n]

    def tensors(self, layer: int, hidden: int) -> Tensors:
        tensors, columns = Tensors(), self.columns
        for rows in self.router(layer):
            tensors |= linear(rows.module, rows.count, hidden, role=Role.ROUTER)
        if self.shared_columns:
            tensors |= self.shared.tensors(layer, hidden)
        shapes: list[tuple[int, ...]] = [(columns, hidden), (columns, hidden), (hidden, columns)]
        if self.fused:
            shapes = [(self.total, 2 * columns, hidden), (self.total, hidden, columns)]
        for expert in range(1 if self.fused else self.total):
            for module, shape in zip(self.modules(layer, expert), shapes, strict=True):
                tensors[module if self.fused else f"{module}.weight"] = TensorSpec(
                    shape, Role.ROUTED
                )
        return tensors

    def as_stored(self, layer: int, has: Callable[[str], bool]) -> Self:
        fused = replace(self, fused=True)
        return fused if has(fused.modules(layer, 0)[0]) else self

    def splits(self, column_group: int) -> tuple[Split, ...]:
        shared = self.shared.splits(column_group) if self.shared_columns else ()
        return *shared, Split(Axis.EXPERT, self.total, rows=3 * self.columns, top_k=self.top_k)

    def sizes(self, sizes: WeightSizes, layer: int, axis: Axis, share: range) -> list[WeightSize]:
        if axis is not Axis.EXPERT:
            return self.shared.sizes(sizes, layer, axis, share)
        count, columns, hidden = len(share), self.columns, sizes.spec.hidden
        format = self.format(sizes, layer, share[:1])
        nbytes = count * (format.nbytes(2 * columns, hidden) + format.nbytes(hidden, columns))
        packed = methodcaller("expert_bytes", count, columns, hidden, format)
        return [WeightSize(3 * count * columns * hidden, nbytes, format, packed)]

    def format(self, sizes: WeightSizes, layer: int, own: range) -> Format:
        """The one format that the kernel takes, with the finest group that any matrix needs."""
        *inputs, down = self.modules(layer, 0)
        models = [inputs[0]] * len(inputs) + [down]
        for expert in 0, *own:
            for module, model in zip(self.modules(layer, expert), models, strict=True):
                if sizes.format(module) != sizes.format(model):
                    raise sizes.mismatch(model, module, "a layer's experts")
        formats = sizes.format(inputs[0]), sizes.format(down)
        group = gcd(*(each.group or 0 for each in formats)) or None
        if len({replace(each, group=group) for each in formats}) > 1:
            raise sizes.mismatch(inputs[0], down, "a layer's experts")
        return replace(formats[0], group=group)

    def check_formats(self, sizes: WeightSizes, layer: int) -> None:
        self.format(sizes, layer, range(self.total))
        if self.shared_columns:
            self.shared.check_formats(sizes, layer)

    def matrices(self, loader: Loader, layer: int, axis: Axis, share: range) -> list[Unpacked]:
        if axis is not Axis.EXPERT:
            return self.shared.matrices(loader, layer, axis, share)
        return [Unpacked("experts", self.read(loader, layer, share))]

    def bind(self, kernels: Kernels, shares: Mapping[Axis, PackedShare]) -> FeedForwardOp:
        shared = self.shared.bind(kernels, shares) if self.shared.axis in shares else None
        routed = kernels.stack_experts(*shares[Axis.EXPERT]) if Axis.EXPERT in shares else None

        def forward(x: Tensor, logits: Tensor | None) -> Tensor:
            assert logits is not None
            out = None if shared is None else shared(x, None).mul_(logits[:, -1:].sigmoid())
            if routed is not None:
                out = routed(x, logits) if out is None else out.add_(routed(x, logits))
            assert out is not None
            return out

        return forward

    def check(self, check: MatmulCheck, layer: int, axis: Axis, share: range) -> Results:
        if axis is not Axis.EXPERT:
            return self.shared.check(check, layer, axis, share)
        own = share[-_CHECKED_EXPERTS:]
        params, gate, up, down = self.read(check.loader, layer, own)
        routed = check.kernels.experts(params, gate, up, down)

        def run(x: Tensor) -> Tensor:
            # Left to chance, tokens would hardly ever choose these few. Each favours all but one
            # in turn, but narrowly, or renormalising would change nothing. Whole quarters are exact
            # in any type, so all back ends choose alike.
            logits = check.noise(len(x), self.total + 1).mul(4).round().div(4)
            for token in range(len(x)):
                shunned = own[token % len(own)] if token else None
                favoured = [expert for expert in own if expert != shunned]
                logits[token, favoured] = logits[token, favoured].abs() + logits[token].max() + 0.25
            return routed(x, logits)

        return check.run("experts", gate, run)

    def identity(self, layers: list[int]) -> dict[str, object]:
        names: tuple[str, ...] = "total", "top_k", "renormalise", "columns", "shared_columns"
        names += () if self.activation == "silu" else ("activation",)
        return {"experts": {"layers": layers} | {name: getattr(self, name) for name in names}}

    def params(self, loader: Loader, layer: int, own: range) -> ExpertParams:
        from runtime.kernels.interface import ExpertParams

        return ExpertParams(self.total, own, self.top_k, self.renormalise, self.activation)

    def read(
        self, loader: Loader, layer: int, own: range
    ) -> tuple[ExpertParams, Matrix, Matrix, Matrix]:
        """Read these experts as `Kernels.experts` takes them."""
        import torch

        if self.fused:
            inputs, outputs = self.modules(layer, 0)
            both = loader.reader.rows(inputs, scaled(own, 2 * self.columns))
            rows = torch.arange(both.shape[0]).view(len(own), 2, self.columns)
            matrices = [both.take(half.flatten()) for half in rows.unbind(1)]
            del both  # a layer's experts take gigabytes
            matrices.append(loader.reader.rows(outputs, scaled(own, loader.spec.hidden)))
        else:
            parts = zip(*(self.modules(layer, expert) for expert in own), strict=True)
            with loader.reader.opened():
                for expert in own:
                    loader.reader.check_orders(self.modules(layer, expert)[:2])
                matrices = [loader.stacked(modules) for modules in parts]
        group = self.format(loader.sizes, layer, own).group
        gate, up, down = (_regrouped(matrix, group) for matrix in matrices)
        return self.params(loader, layer, own), gate, up, down


def _regrouped(matrix: Matrix, group: int | None) -> Matrix:
    """The same weights, with a scale for each `group` columns if a row has several."""
    stored = matrix.format.group
    if stored is None or group is None or stored == group:
        return matrix
    scales, offsets = (
        None if each is None else each.repeat_interleave(stored // group, dim=1)
        for each in (matrix.scales, matrix.offsets)
    )
    return replace(matrix, scales=scales, offsets=offsets)
