"""What every kind of block tells the loader, the pools, the planner and the self-check."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

from runtime.layout import Axis, Split
from runtime.models.layers.tensors import Component, HeadRows, Tensors, Unpacked, WeightSize
from runtime.models.rope_spec import RopeSpec
from runtime.protocol.plan import Pool

if TYPE_CHECKING:
    from torch import Tensor

    from runtime.kernels.interface import Kernels, MixerOp, Packed
    from runtime.kernels.matrix import Matrix
    from runtime.models.loader import Loader
    from runtime.models.matmul_check import MatmulCheck, Results
    from runtime.models.sizes import WeightSizes

Cache = dict[Pool, tuple[Component, ...]]
PackedShare = Sequence[Sequence["Packed"]]
"""A rank's share of one axis: for each of the block's `matrices`, its pieces in order."""
FeedForwardOp = Callable[["Tensor", "Tensor | None"], "Tensor"]
"""From the normed input and the router's logits, if any, to one rank's part of the sum."""


class MixCost(NamedTuple):
    """What one head of a mixer costs in a step, besides its matrices."""

    cache_reads: float  # tokens of paged KV, or whole states, that are read or written
    flops: float
    cpu_efficiency: float  # the share of the device's FLOPS that the kernel reaches
    gpu_efficiency: float


class BlockSpec(ABC):
    """Describes half of a layer: what the ranks of a stage compute between two all-reduces."""

    norm: ClassVar[str]  # the layer's module that norms the block's input

    @property
    def sums(self) -> int:
        """How many rows each token has in the block's all-reduce."""
        return 1

    @abstractmethod
    def tensors(self, layer: int, hidden: int) -> Tensors:
        """The tensors that a checkpoint must hold for this block."""

    def as_stored(self, layer: int, has: Callable[[str], bool]) -> Self:
        """This block in the form that a checkpoint stores, if its tensors come in several."""
        return self

    @abstractmethod
    def splits(self, column_group: int) -> tuple[Split, ...]:
        """The axes along which ranks divide the block. Columns go in runs of `column_group`."""

    @abstractmethod
    def sizes(self, sizes: WeightSizes, layer: int, axis: Axis, share: range) -> list[WeightSize]:
        """What a rank allocates for its share of an axis, which is not empty."""

    @abstractmethod
    def matrices(self, loader: Loader, layer: int, axis: Axis, share: range) -> list[Unpacked]:
        """Read what `sizes` lists."""

    def router(self, layer: int) -> list[HeadRows]:
        """The rows, as of one head, of a router that each rank with a share holds whole."""
        return []

    @abstractmethod
    def check(self, check: MatmulCheck, layer: int, axis: Axis, share: range) -> Results:
        """Run the matmuls of a share, for the self-check to compare."""

    @abstractmethod
    def identity(self, layers: list[int]) -> dict[str, object]:
        """What the results of this block, in these layers, depend on besides its weights.

        It enters the keys of every page store, so a released entry must never change.
        """


@dataclass(frozen=True)
class MixerSpec(BlockSpec):
    """Describes a block that mixes a sequence's tokens, head by head, and keeps a cache.

    Its forward call is an input projection, the kernel from `bind`, and an output projection.
    """

    norm = "input_layernorm"
    name: ClassVar[str]  # for errors; in lower case, part of the page store's identity
    axis: ClassVar[Axis]  # KV_HEAD caches in pages, and STATE_HEAD in the request's slot

    heads: int
    rope: RopeSpec | None = field(default=None, kw_only=True)  # in place of the model's

    @abstractmethod
    def inputs(self, layer: int) -> list[HeadRows]:
        """The rows that make a head's input, in the kernel's order."""

    @abstractmethod
    def output(self, layer: int) -> HeadRows:
        """The output projection, with the count of its columns for each head."""

    @abstractmethod
    def cache(self, page_size: int, kv_dtype: str, anchor_dtype: str) -> Cache:
        """What one head keeps in each pool. The page store holds it in this order."""

    @abstractmethod
    def cost(self, tokens: int, sequences: int, context: float) -> MixCost:
        """The cost of one head in a step whose tokens each follow `context` others."""

    @abstractmethod
    def params(self, loader: Loader, layer: int, heads: range) -> Any:
        """Read what the kernel needs of these heads, in float32."""

    @property
    def reach(self) -> int | None:
        """How many of the last tokens a token sees, if a window hides the earlier ones."""
        return None

    def within(self, tokens: int) -> MixerSpec:
        """The simplest mixer that computes the same for sequences of at most so many tokens."""
        return self

    def scale_keys(self, layer: int) -> list[str]:
        """The keys of an fp8 cache's K and V scales, which a checkpoint need not have."""
        return []

    def params_for_check(self, params: Any) -> Any:
        """Adapt the kernel's parameters to the self-check's random inputs."""
        return params

    @abstractmethod
    def bind(self, kernels: Kernels, params: Any, cache: dict[str, Tensor]) -> MixerOp:
        """Make the kernel that mixes some heads, over their components of the cache."""

    @property
    def input_width(self) -> int:
        return sum(rows.count for rows in self.inputs(0))

    def splits(self, column_group: int) -> tuple[Split, ...]:
        return (Split(self.axis, self.heads, rows=self.input_width + self.output(0).count),)

    def sizes(self, sizes: WeightSizes, layer: int, axis: Axis, share: range) -> list[WeightSize]:
        out = self.output(layer)
        columns = scaled(share, out.count)
        return [
            *sizes.projection(self.inputs(layer), len(share)),
            sizes.output(out.module, columns),
        ]

    def matrices(self, loader: Loader, layer: int, axis: Axis, share: range) -> list[Unpacked]:
        return [Unpacked("linear", (matrix,)) for matrix in self.read(loader, layer, share)]

    def read(self, loader: Loader, layer: int, heads: range) -> list[Matrix]:
        """Read the input projection, a matrix for each format, and then the output projection."""
        out = self.output(layer)
        inputs = loader.projection(self.inputs(layer), heads)
        return [*inputs, loader.reader.columns(out.module, scaled(heads, out.count))]

    def check(self, check: MatmulCheck, layer: int, axis: Axis, share: range) -> Results:
        # Every model has unquantised matrices elsewhere, which are checked anyway.
        if any(
            each.format.quantised for each in self.sizes(check.loader.sizes, layer, axis, share)
        ):
            for matrix in self.read(check.loader, layer, share):
                yield from check.linear(matrix.take(slice(check.FEW_ROWS)))


class Branch(NamedTuple):
    """The part of a block along one axis, if its sum is normed before it joins the others."""

    axis: Axis
    norm: str | None  # the layer's module that norms its input, unless that is the block's
    output_norm: str


class FeedForwardSpec(BlockSpec):
    """Describes a block that transforms each token on its own, and has no cache."""

    norm = "post_attention_layernorm"
    branches: ClassVar[tuple[Branch, ...]] = ()  # if it has any, each is bound on its own

    @property
    def sums(self) -> int:
        return len(self.branches) or 1

    def router_norm(self, loader: Loader, layer: int) -> Tensor | None:
        """Read the weight of the router's own norm, if it does not take the block's input."""
        return None

    @abstractmethod
    def check_formats(self, sizes: WeightSizes, layer: int) -> None:
        """Refuse matrices that one kernel reads together, but that are quantised unlike."""

    @abstractmethod
    def bind(self, kernels: Kernels, shares: Mapping[Axis, PackedShare]) -> FeedForwardOp:
        """Make a rank's forward call from its shares. It has at least one."""


class LayerSpec(NamedTuple):
    """Describes a decoder layer: a mixer and then a feed-forward block, each after a norm."""

    mixer: MixerSpec
    feed_forward: FeedForwardSpec


def scaled(units: range, width: int, offset: int = 0) -> range:
    """The rows or columns of these heads or experts, which have `width` each."""
    return range(offset + units.start * width, offset + units.stop * width)
