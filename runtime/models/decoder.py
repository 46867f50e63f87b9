"""The forward pass of one rank in one layout, for every model family."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from runtime.distributed.group import Group
from runtime.kernels.interface import AttentionParams, Batch, GdnParams, Kernels, MixerOp
from runtime.models.routing import shared_logits
from runtime.models.shard import LayerShard, Mixture, Shard, WeightGroup

CacheViews = Callable[[int], dict[str, Tensor]]
"""For a layer, this rank's part of each component of its pool."""

WaitForWeights = Callable[[WeightGroup], None]
"""Called before the first kernel that reads a part's matrices."""

RecordInput = Callable[[Tensor], None]
"""Shown the input of each recurrent layer, which may be overwritten afterwards."""


class Decoder:
    """Each rank of a stage computes its share of a block, and they add the shares up."""

    def __init__(
        self, shard: Shard, hidden: int, kernels: Kernels, group: Group, views: CacheViews
    ) -> None:
        self._shard = shard
        self._hidden = hidden
        self._group = group
        self._layers = [(layer, _bind(layer, kernels, views)) for layer in shard.layers]

    def embed(self, tokens: Tensor, wait: WaitForWeights) -> Tensor:
        """[tokens] -> [tokens, hidden], the residual stream."""
        shard = self._shard
        if shard.embedding is None:
            residual = torch.zeros(len(tokens), self._hidden, device=tokens.device)
        else:
            wait("embedding")
            first = shard.vocabulary.start
            residual = shard.embedding.rows(tokens - first if first else tokens)
        self._group.all_reduce(residual)
        return residual

    def forward(
        self,
        residual: Tensor,
        batch: Batch,
        wait: WaitForWeights,
        record: RecordInput | None = None,
    ) -> Tensor:
        """Run this stage's layers on the residual stream, in place."""
        all_reduce = self._group.all_reduce
        update = None
        for layer, mix in self._layers:
            wait(layer.index)
            x = layer.mixer_norm(residual, update)
            if layer.mixer is None or mix is None:
                update = torch.zeros_like(x)
            else:
                projected = layer.mixer.project(x)
                if record is not None and isinstance(layer.mixer.params, GdnParams):
                    record(projected)
                update = layer.mixer.out(mix(projected, batch))
            all_reduce(update)

            update = self._feed_forward(layer, layer.mlp_norm(residual, update))
            all_reduce(update)
        return residual if update is None else residual.add_(update)

    def advance(self, held: Iterator[Tensor], batch: Batch) -> None:
        """Run only the recurrent states, on some of the rows that `record` was given."""
        for layer, mix in self._layers:
            if layer.mixer and mix and isinstance(layer.mixer.params, GdnParams):
                mix(next(held), batch)

    def extend_cache(self, residual: Tensor, batch: Batch, wait: WaitForWeights) -> None:
        """Of a decoder with one layer, whose output nobody needs."""
        [(layer, mix)] = self._layers
        if layer.mixer and mix:
            wait(layer.index)
            mix(layer.mixer.project(layer.mixer_norm(residual, None)), batch)

    def hidden(self, residual: Tensor) -> Tensor:
        """What the output head reads."""
        return self._shard.final_norm(residual, None)

    def logits(self, residual: Tensor, wait: WaitForWeights) -> Tensor:
        """[rows, hidden] -> [rows, this rank's part of the vocabulary], float32."""
        if self._shard.head is None:
            return residual.new_empty(len(residual), 0)
        wait("head")
        return self._shard.head(self.hidden(residual)).float()

    def _feed_forward(self, layer: LayerShard, x: Tensor) -> Tensor:
        """This rank's part of the sum."""
        if layer.routers is not None:
            logits = shared_logits(layer, x, self._group)
            if isinstance(layer.mlp, Mixture):
                return layer.mlp.mix(x, logits)
        return torch.zeros_like(x) if layer.mlp is None else layer.mlp(x)


def _bind(layer: LayerShard, kernels: Kernels, views: CacheViews) -> MixerOp | None:
    if layer.mixer is None:
        return None
    params = layer.mixer.params
    if isinstance(params, AttentionParams):
        return kernels.attention(params, **views(layer.index))
    state = views(layer.index)
    return kernels.gdn(params, state["recurrent"], state["conv"])
