"""Reads slices of a checkpoint into the canonical forms of `weights`."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from runtime.kernels.interface import AttentionParams, ExpertParams, GdnParams, Matrix
from runtime.models.checkpoint.checkpoint import Checkpoint
from runtime.models.checkpoint.reader import MatrixReader, concatenate
from runtime.models.sizes import WeightSizes
from runtime.models.tensors import (
    DRAFT_HEAD,
    EMBEDDING,
    HEAD,
    HeadRows,
    conv_rows,
    expert_modules,
    fused_experts,
    mixer_modules,
    mlp_modules,
    router_rows,
)
from runtime.models.weights import (
    AttentionWeights,
    DraftHeadWeights,
    ExpertWeights,
    GdnWeights,
    LayerNorms,
    MlpWeights,
    Projection,
)


class Loader:
    """Matrices come as `holdings` says and the rest in float32, contiguous and in memory of their
    own. `dtype` is that of the matrices that are not quantised.

    The caller says which heads, columns, experts or rows it wants, and never asks for none.
    """

    def __init__(self, checkpoint: Checkpoint, dtype: torch.dtype) -> None:
        self._spec = checkpoint.spec
        self._fused = checkpoint.fused
        self._reader = MatrixReader(checkpoint, dtype)
        self.holdings = WeightSizes(checkpoint, str(dtype).removeprefix("torch."))

    def attention(self, layer: int, heads: range) -> AttentionWeights:
        spec, module = self._spec.attention, f"layers.{layer}.self_attn"
        blocks, out = mixer_modules(self._spec, layer)
        with self._reader.opened():
            return AttentionWeights(
                project=self._projection(blocks, heads),
                params=AttentionParams(
                    group=spec.group,
                    gated=spec.gated,
                    q_norm=self._norm(f"{module}.q_norm.weight") if spec.qk_norm else None,
                    k_norm=self._norm(f"{module}.k_norm.weight") if spec.qk_norm else None,
                    eps=self._spec.norm_eps,
                ),
                out=self._reader.columns(out, _span(heads, spec.widths[1])),
            )

    def gdn(self, layer: int, heads: range) -> GdnWeights:
        spec, module = self._spec.gdn, f"layers.{layer}.linear_attn"
        assert spec is not None, "a dense model has no GDN layer"
        blocks, out = mixer_modules(self._spec, layer)

        def by_head(rows: HeadRows) -> Tensor:
            span = _span(heads, rows.count, rows.offset)
            stored = self._reader.view(rows.module, slice(span.start, span.stop))
            return stored.unflatten(0, (len(heads), rows.count))

        with self._reader.opened():
            channels = map(by_head, conv_rows(spec, f"{module}.conv1d.weight"))
            conv = torch.cat(list(channels), dim=1)  # [heads, channels, 1, width]
            return GdnWeights(
                project=self._projection(blocks, heads),
                params=GdnParams(
                    conv=_own(conv[:, :, 0].transpose(1, 2)),
                    decay_rate=_own(by_head(HeadRows(f"{module}.A_log", spec.group))).exp_(),
                    dt_bias=_own(by_head(HeadRows(f"{module}.dt_bias", spec.group))),
                    # This norm is stored as a plain factor even where the others are zero-centred.
                    norm=_own(self._reader.view(f"{module}.norm.weight")),
                    eps=self._spec.norm_eps,
                ),
                out=self._reader.columns(out, _span(heads, spec.widths[1])),
            )

    def mlp(self, layer: int, columns: range) -> MlpWeights:
        """In a layer with experts, the shared one."""
        reader, (gate, up, down) = self._reader, mlp_modules(self._spec, layer)
        with reader.opened():
            return MlpWeights(
                reader.rows(gate, columns), reader.rows(up, columns), reader.columns(down, columns)
            )

    def router(self, layer: int) -> Projection:
        """A row for each expert, and then one for the shared expert's gate, if there is one."""
        with self._reader.opened():
            return self._projection(router_rows(self._spec, layer), range(1))

    def experts(self, layer: int, own: range) -> ExpertWeights:
        spec, reader = self._spec.experts, self._reader
        assert spec is not None, "the model has no experts"
        group = self.holdings.expert_format(layer, own).group
        if layer in self._fused:
            inputs, outputs = fused_experts(layer)
            both = reader.rows(inputs, _span(own, 2 * spec.columns))
            rows = torch.arange(both.shape[0]).view(len(own), 2, spec.columns)
            matrices = [both.take(half.flatten()) for half in rows.unbind(1)]
            del both  # a layer's experts take gigabytes
            matrices.append(reader.rows(outputs, _span(own, self._spec.hidden)))
        else:
            kinds = zip(*(expert_modules(layer, expert) for expert in own), strict=True)
            with reader.opened():
                matrices = [concatenate([reader.rows(each) for each in kind]) for kind in kinds]
        params = ExpertParams(spec.total, own, spec.top_k, spec.renormalise)
        return ExpertWeights(params, *(_regrouped(matrix, group) for matrix in matrices))

    def norms(self, layer: int) -> LayerNorms:
        with self._reader.opened():
            return LayerNorms(
                mixer=self._norm(f"layers.{layer}.input_layernorm.weight"),
                mlp=self._norm(f"layers.{layer}.post_attention_layernorm.weight"),
            )

    def final_norm(self) -> Tensor:
        return self._norm("norm.weight")

    def draft_head(self) -> DraftHeadWeights:
        return DraftHeadWeights(
            embedding_norm=self._norm(f"{DRAFT_HEAD}pre_fc_norm_embedding.weight"),
            hidden_norm=self._norm(f"{DRAFT_HEAD}pre_fc_norm_hidden.weight"),
            join=self._reader.rows(f"{DRAFT_HEAD}fc"),
            norm=self._norm(f"{DRAFT_HEAD}norm.weight"),
        )

    def embedding(self, rows: range) -> Matrix:
        return self._reader.rows(EMBEDDING.removesuffix(".weight"), rows)

    def head(self, rows: range) -> Matrix:
        return self._reader.rows(HEAD.removesuffix(".weight"), rows)

    def _projection(self, blocks: Sequence[HeadRows], heads: range) -> Projection:
        parts = []
        for run in self.holdings.runs(blocks):
            read, orders, first = [], [], 0
            for rows in run:
                read.append(self._reader.rows(rows.module, _span(heads, rows.count, rows.offset)))
                order = torch.arange(len(heads) * rows.count).view(len(heads), -1)
                if rows.paired:
                    order = order.unflatten(1, (-1, 2, rows.paired)).transpose(1, 2).flatten(1)
                orders.append(first + order)
                first += order.numel()
            parts.append(concatenate(read).take(torch.cat(orders, dim=1).flatten()))
        return Projection(tuple(parts), len(heads))

    def _norm(self, key: str) -> Tensor:
        weight = _own(self._reader.view(key))
        return weight.add_(1) if self._spec.zero_centred_norms else weight


def _span(units: range, width: int, offset: int = 0) -> range:
    return range(offset + units.start * width, offset + units.stop * width)


def _own(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape).copy_(tensor)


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
