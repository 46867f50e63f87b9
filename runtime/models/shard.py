"""One rank's weights for one layout, read from the checkpoint and packed by the kernels."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from runtime.kernels.interface import (
    Allocate,
    AttentionParams,
    ExpertsOp,
    GdnParams,
    Kernels,
    LinearOp,
    NormOp,
    UnaryOp,
)
from runtime.layout import Axis, Layout
from runtime.models.loader import Loader
from runtime.models.sizes import ExpertsSize
from runtime.models.spec import ModelSpec
from runtime.models.weights import Projection

WeightGroup = int | Literal["embedding", "head"]
"""Matrices that a step first needs at the same moment. A number is a layer."""

PlaceWeights = Callable[[WeightGroup, int], Tensor]
"""So many zeroed bytes on the device, for a matrix of this part."""


@dataclass(frozen=True)
class MixerShard:
    project: UnaryOp
    params: AttentionParams | GdnParams
    out: LinearOp


@dataclass(frozen=True)
class Mlp:
    swiglu: UnaryOp
    down: LinearOp

    def __call__(self, x: Tensor) -> Tensor:
        return self.down(self.swiglu(x))


@dataclass(frozen=True)
class Mixture:
    """Every rank routes every token, and computes only its own experts and shared columns."""

    router: UnaryOp  # a logit for each expert, and then that of the shared expert's gate
    experts: ExpertsOp | None
    shared: Mlp | None

    def __call__(self, x: Tensor) -> Tensor:
        return self.mix(x, self.router(x))

    def mix(self, x: Tensor, logits: Tensor) -> Tensor:
        if self.shared is None:
            assert self.experts is not None, "a rank with neither has no mixture"
            return self.experts(x, logits)
        out = self.shared(x).mul_(logits[:, -1:].sigmoid())
        return out if self.experts is None else out.add_(self.experts(x, logits))


@dataclass(frozen=True)
class Routers:
    """The copies of one layer's router in a stage, which must all choose the same experts."""

    members: tuple[int, ...]  # those that have one
    width: int  # logits for each token


@dataclass(frozen=True)
class LayerShard:
    index: int
    mixer_norm: NormOp
    mixer: MixerShard | None  # None where this rank owns none of the heads or columns
    mlp_norm: NormOp
    mlp: UnaryOp | None  # gives this rank's part of the sum
    routers: Routers | None  # None if no logits need to be exchanged


@dataclass(frozen=True)
class DraftHeadShard:
    embedding_norm: NormOp
    hidden_norm: NormOp
    join: LinearOp
    layer: LayerShard
    norm: NormOp


@dataclass(frozen=True)
class Shard:
    layers: list[LayerShard]
    vocabulary: range
    embedding: LinearOp | None  # on the first stage, and beside a draft head
    final_norm: NormOp
    head: LinearOp | None  # on the last stage, unless the model is headless
    draft_head: DraftHeadShard | None  # on the last stage


def projection(kernels: Kernels, weights: Projection, allocate: Allocate | None = None) -> UnaryOp:
    parts, heads = [kernels.linear(part, allocate) for part in weights.parts], weights.heads
    if len(parts) == 1:
        return parts[0]
    return lambda x: torch.cat([part(x).view(len(x), heads, -1) for part in parts], 2).flatten(1)


class ShardLoader:
    def __init__(self, spec: ModelSpec, loader: Loader, kernels: Kernels, rank: int) -> None:
        self._spec = spec
        self._loader = loader
        self._kernels = kernels
        self._rank = rank

    def sizes(self, layout: Layout) -> list[int]:
        """The bytes that `load` will place, matrix by matrix."""
        return [
            self._kernels.expert_bytes(held.count, held.columns, held.hidden, held.format)
            if isinstance(held, ExpertsSize)
            else self._kernels.matrix_bytes(held.rows, held.columns, held.format)
            for held in self._loader.holdings.of_rank(layout, self._rank)
        ]

    def load(self, layout: Layout, place: PlaceWeights) -> Shard:
        """Places the parts in the order in which a step reads them."""
        spec, loader, kernels = self._spec, self._loader, self._kernels
        stage, rows = layout.stage(self._rank), layout.vocabulary(self._rank)
        embedding = head = None
        drafts = spec.draft_head and stage == layout.pp - 1
        if rows and (stage == 0 or drafts):
            embedding = kernels.linear(loader.embedding(rows), partial(place, "embedding"))
        layers = [
            self._layer(layout, index, partial(place, index)) for index in layout.layers(self._rank)
        ]
        if rows and loader.holdings.output_head and stage == layout.pp - 1:
            tied = embedding if spec.tied else None
            head = tied or kernels.linear(loader.head(rows), partial(place, "head"))
        final_norm = kernels.norm(loader.final_norm(), spec.norm_eps)
        draft_head = self._draft_head(layers.pop(), partial(place, "head")) if drafts else None
        return Shard(layers, rows, embedding, final_norm, head, draft_head)

    def _draft_head(self, layer: LayerShard, allocate: Allocate) -> DraftHeadShard:
        weights, kernels, eps = self._loader.draft_head(), self._kernels, self._spec.norm_eps
        return DraftHeadShard(
            kernels.norm(weights.embedding_norm, eps),
            kernels.norm(weights.hidden_norm, eps),
            kernels.linear(weights.join, allocate),
            layer,
            kernels.norm(weights.norm, eps),
        )

    def _layer(self, layout: Layout, index: int, allocate: Allocate) -> LayerShard:
        loader, kernels, eps = self._loader, self._kernels, self._spec.norm_eps
        axis = self._spec.mixers[index]
        mixer = None
        if heads := layout.share(axis, index, self._rank):
            read: Callable = loader.attention if axis is Axis.KV_HEAD else loader.gdn
            weights = read(index, heads)
            mixer = MixerShard(
                projection(kernels, weights.project, allocate),
                weights.params,
                kernels.linear(weights.out, allocate),
            )
        mlp = self._feed_forward(layout, index, allocate)
        norms = loader.norms(index)
        mixer_norm, mlp_norm = kernels.norm(norms.mixer, eps), kernels.norm(norms.mlp, eps)
        return LayerShard(index, mixer_norm, mixer, mlp_norm, mlp, self._routers(layout, index))

    def _routers(self, layout: Layout, index: int) -> Routers | None:
        if not (experts := self._spec.experts_in(index)):
            return None
        members = tuple(
            member
            for member, rank in enumerate(layout.members(layout.stage(self._rank)))
            if layout.share(Axis.MLP, index, rank) or layout.share(Axis.EXPERT, index, rank)
        )
        width = experts.total + bool(experts.shared_columns)
        return Routers(members, width) if len(members) > 1 else None

    def _feed_forward(self, layout: Layout, index: int, allocate: Allocate) -> UnaryOp | None:
        loader, kernels = self._loader, self._kernels
        columns, own = (layout.share(axis, index, self._rank) for axis in (Axis.MLP, Axis.EXPERT))
        router = mlp = experts = None
        if self._spec.experts_in(index) and (columns or own):
            router = projection(kernels, loader.router(index), allocate)
        if columns:
            weights = loader.mlp(index, columns)
            swiglu = kernels.swiglu(weights.gate, weights.up, allocate)
            mlp = Mlp(swiglu, kernels.linear(weights.down, allocate))
        if own:
            routed = loader.experts(index, own)
            experts = kernels.experts(routed.params, routed.gate, routed.up, routed.down, allocate)
        return mlp if router is None else Mixture(router, experts, mlp)
