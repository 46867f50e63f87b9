"""One rank's weights for one layout, read from the checkpoint and packed by the kernels."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from torch import Tensor

from runtime.kernels.interface import Allocate, Kernels, LinearOp, NormOp, UnaryOp
from runtime.layout import Layout
from runtime.models.layers.block import FeedForwardOp, MixerSpec
from runtime.models.loader import Loader
from runtime.models.spec import DRAFT_HEAD, DRAFT_NORMS

WeightGroup = int | Literal["embedding", "head"]
"""Matrices that a step first needs at the same moment. A number is a layer."""

PlaceWeights = Callable[[WeightGroup, int], Tensor]
"""Gives so many zeroed bytes on the device, for a matrix of this group."""


@dataclass(frozen=True)
class MixerShard:
    """One rank's heads of a layer's mixer, packed but not yet bound to a cache."""

    spec: MixerSpec
    project: UnaryOp
    params: Any
    out: LinearOp


@dataclass(frozen=True)
class RouterReplicas:
    """The copies of one layer's router in a stage, which must all route alike."""

    members: tuple[int, ...]  # those that have one
    width: int  # logits for each token


@dataclass(frozen=True)
class LayerShard:
    """One rank's packed weights of one layer. A block of which it owns nothing is None."""

    index: int
    mixer_norm: NormOp
    mixer: MixerShard | None
    feed_forward_norm: NormOp
    feed_forward: FeedForwardOp | None
    router: UnaryOp | None
    replicas: RouterReplicas | None  # None if no logits need to be exchanged


@dataclass(frozen=True)
class DraftHeadShard:
    """One rank's packed weights of the draft head. Only its layer is split."""

    embedding_norm: NormOp
    hidden_norm: NormOp
    norm: NormOp
    join: LinearOp  # [hidden, 2 * hidden]: of the embedding, and then the hidden state
    layer: LayerShard


@dataclass(frozen=True)
class Shard:
    """All of one rank's packed weights in one layout."""

    layers: list[LayerShard]
    vocabulary: range
    embedding: LinearOp | None  # on the first stage, and beside a draft head
    final_norm: NormOp
    head: LinearOp | None  # on the last stage, unless the model is headless
    draft_head: DraftHeadShard | None  # on the last stage


@dataclass(frozen=True)
class ShardLoader:
    """Loads one rank's `Shard` for a layout, into memory that the caller provides."""

    loader: Loader
    kernels: Kernels
    rank: int

    def sizes(self, layout: Layout) -> list[int]:
        """The bytes that `load` will place, matrix by matrix."""
        sizes = self.loader.sizes.of_rank(layout, self.rank)
        return [size.packed_bytes(self.kernels) for size in sizes]

    def load(self, layout: Layout, place: PlaceWeights) -> Shard:
        """Load the weights, placing their groups in the order in which a step reads them."""
        spec, loader, kernels = self.loader.spec, self.loader, self.kernels
        stage, rows = layout.stage(self.rank), layout.vocabulary(self.rank)
        embedding = head = draft_head = None
        drafts = spec.draft_head and stage == layout.pp - 1
        if rows and (stage == 0 or drafts):
            embedding = kernels.linear(loader.embedding(rows), partial(place, "embedding"))
        layers = [
            self._layer(layout, index, partial(place, index)) for index in layout.layers(self.rank)
        ]
        if rows and loader.output_head and stage == layout.pp - 1:
            tied = embedding if spec.tied else None
            head = tied or kernels.linear(loader.head(rows), partial(place, "head"))
        if drafts:
            first, second, last = (self._norm(DRAFT_HEAD + name) for name in DRAFT_NORMS)
            join = kernels.linear(loader.reader.rows(f"{DRAFT_HEAD}fc"), partial(place, "head"))
            draft_head = DraftHeadShard(first, second, last, join, layers.pop())
        return Shard(layers, rows, embedding, self._norm("norm"), head, draft_head)

    def _layer(self, layout: Layout, index: int, allocate: Allocate) -> LayerShard:
        spec, loader, kernels = self.loader.spec, self.loader, self.kernels
        first, second = spec.layers[index]
        mixer = feed_forward = router = replicas = None
        if heads := layout.share(first.axis, index, self.rank):
            project, params, out = loader.mixer(index, heads)
            packed = project.pack(kernels, allocate)
            mixer = MixerShard(first, packed, params, kernels.linear(out, allocate))
        stage, router_rows = layout.members(layout.stage(self.rank)), second.router(index)
        shares = [spec.shares(second, layout, index, rank) for rank in stage]
        if own := shares[stage.index(self.rank)]:
            if router_rows:
                router = loader.projection(router_rows, range(1)).pack(kernels, allocate)
            feed_forward = second.load(loader, kernels, index, own, allocate)
        members = tuple(member for member, each in enumerate(shares) if each)
        if router_rows and len(members) > 1:
            replicas = RouterReplicas(members, sum(rows.count for rows in router_rows))
        with loader.reader.opened():
            norms = [self._norm(f"layers.{index}.{block.norm}") for block in (first, second)]
        return LayerShard(index, norms[0], mixer, norms[1], feed_forward, router, replicas)

    def _norm(self, module: str) -> NormOp:
        return self.kernels.norm(self.loader.norm(f"{module}.weight"), self.loader.spec.norm_eps)
