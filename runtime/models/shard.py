"""One rank's weights for one layout, read from the checkpoint and packed by the kernels."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from runtime.kernels.interface import Kernels, LinearOp, NormOp, UnaryOp
from runtime.layout import Axis, Layout
from runtime.models.layers.block import FeedForwardOp, MixerSpec, PackedShare
from runtime.models.loader import Loader
from runtime.models.piece_packer import PiecePacker, PlacePiece
from runtime.models.pieces import Part
from runtime.models.sizes import RankSizes
from runtime.models.spec import DRAFT_HEAD, DRAFT_NORMS, LAYER_SCALE
from runtime.protocol.plan import Phase


@dataclass(frozen=True)
class MixerShard:
    """One rank's heads of a layer's mixer, packed but not yet bound to a cache."""

    spec: MixerSpec
    project: UnaryOp
    params: Any
    out: UnaryOp


@dataclass(frozen=True)
class RouterReplicas:
    """The copies of one layer's router in a stage, which must all route alike."""

    members: tuple[int, ...]  # those that have one
    width: int  # logits for each token


@dataclass(frozen=True)
class BranchShard:
    """One rank's part of a feed-forward `Branch`. It has the norms even if it computes nothing."""

    norm: NormOp | None
    compute: FeedForwardOp | None
    output_norm: NormOp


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
    mixer_output_norm: NormOp | None = None
    feed_forward_output_norm: NormOp | None = None
    router_norm: NormOp | None = None
    branches: tuple[BranchShard, ...] = ()  # in place of `feed_forward`
    scale: float = 1.0  # of the residual stream, after the layer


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
    embedding_scale: float = 1.0
    logit_cap: float | None = None


class ShardLoader:
    """Loads one rank's `Shard` for each of its layouts, into memory that the caller provides."""

    def __init__(
        self,
        loader: Loader,
        kernels: Kernels,
        layouts: Mapping[Phase, Layout],
        rank: int,
        peers: Sequence[int] = (),
    ) -> None:
        """`peers` are as for `RankSizes`."""
        self.loader, self.kernels, self.layouts, self.rank = loader, kernels, layouts, rank
        self._sizes = RankSizes(loader.sizes, layouts, rank, peers)
        self.packer = PiecePacker(loader, kernels, self._sizes)

    def load(self, phase: Phase, place: PlacePiece) -> Shard:
        """Load a layout. The pieces that an earlier one has loaded are used where they lie."""
        spec, layout = self.loader.spec, self.layouts[phase]
        shares: dict[Part, PackedShare] = {
            part: list(zip(*(self.packer.load(piece, place) for piece in pieces), strict=True))
            for part, pieces in self._sizes.pieces[phase].items()
        }
        matrices = {
            part.kind: self.kernels.stack_rows(*share)
            for part, share in shares.items()
            if part.layer is None
        }
        layers = [self._layer(layout, index, shares) for index in layout.layers(self.rank)]
        first, last = layout.stage(self.rank) == 0, layout.stage(self.rank) == layout.pp - 1
        embedding = head = draft_head = None
        if first or (last and spec.draft_head):
            embedding = matrices.get("embedding")
        if last and self.loader.output_head:
            head = matrices.get("embedding" if spec.tied else "head")
        if last and spec.draft_head:
            embedded, hidden, final = (self._norm(DRAFT_HEAD + name) for name in DRAFT_NORMS)
            draft_head = DraftHeadShard(embedded, hidden, final, matrices["join"], layers.pop())
        rows = layout.vocabulary(self.rank)
        ends = self._embedding_scale(), spec.stream.logit_cap
        return Shard(layers, rows, embedding, self._norm("norm"), head, draft_head, *ends)

    def _embedding_scale(self) -> float:
        """Rounded like an activation, as in transformers: 5,376's root is 73.5 in bfloat16."""
        root = self.loader.spec.hidden**0.5 if self.loader.spec.stream.scaled_embedding else 1.0
        return torch.tensor(root, dtype=self.kernels.activations).item()

    def _layer(self, layout: Layout, index: int, packed: Mapping[Part, PackedShare]) -> LayerShard:
        spec, loader, kernels = self.loader.spec, self.loader, self.kernels
        first, second = spec.layers[index]
        mixer = feed_forward = router = replicas = None

        def norm(module: str) -> NormOp:
            return self._norm(f"layers.{index}.{module}")

        def bind(*axes: Axis) -> FeedForwardOp:
            return second.bind(kernels, {axis: packed[Part(axis, index)] for axis in axes})

        with loader.reader.opened():
            (mixer_norm, *after_mixer), (feed_forward_norm, *after_feed_forward) = (
                [norm(name) for name in spec.stream.norms(block)] for block in (first, second)
            )
            if heads := layout.share(first.axis, index, self.rank):
                *inputs, out = packed[Part(first.axis, index)]
                params = first.params(loader, index, heads)
                project = self._projection(inputs, len(heads))
                mixer = MixerShard(first, project, params, kernels.stack_columns(out))
        stage, router_rows = layout.members(layout.stage(self.rank)), second.router(index)
        shares = [spec.shares(second, layout, index, rank) for rank in stage]
        if own := shares[stage.index(self.rank)]:
            if router_rows:
                router = self._projection(packed[Part("router", index)], heads=1)
            feed_forward = None if second.branches else bind(*own)
        members = tuple(member for member, each in enumerate(shares) if each)
        if router_rows and len(members) > 1:
            replicas = RouterReplicas(members, sum(rows.count for rows in router_rows))
        branches = (
            BranchShard(
                norm(before) if before else None, bind(axis) if axis in own else None, norm(after)
            )
            for axis, before, after in second.branches
        )
        weight, scaled = second.router_norm(loader, index), spec.stream.scaled_layers
        return LayerShard(
            index,
            mixer_norm,
            mixer,
            feed_forward_norm,
            feed_forward,
            router,
            replicas,
            mixer_output_norm=next(iter(after_mixer), None),
            feed_forward_output_norm=next(iter(after_feed_forward), None),
            router_norm=None if weight is None else kernels.norm(weight, spec.norm_eps),
            branches=tuple(branches),
            scale=loader.vector(f"layers.{index}.{LAYER_SCALE}").item() if scaled else 1.0,
        )

    def _projection(self, matrices: PackedShare, heads: int) -> UnaryOp:
        """Run a matrix of each format, and put each head's outputs together."""
        parts = [self.kernels.stack_rows(pieces) for pieces in matrices]
        if len(parts) == 1:
            return parts[0]
        return lambda x: torch.cat([it(x).view(len(x), heads, -1) for it in parts], 2).flatten(1)

    def _norm(self, module: str) -> NormOp:
        return self.kernels.norm(self.loader.norm(f"{module}.weight"), self.loader.spec.norm_eps)
