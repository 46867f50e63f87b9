"""Gated DeltaNet: linear attention whose cache is a recurrent state for each request."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from runtime.layout import Axis
from runtime.models.layers.block import Cache, MixCost, MixerSpec
from runtime.models.layers.tensors import Component, HeadRows, Role, Tensors, TensorSpec, linear

if TYPE_CHECKING:
    from torch import Tensor

    from runtime.kernels.interface import GdnParams, Kernels, MixerOp
    from runtime.models.loader import Loader

# For each element of a state and each token: a decay, and multiply-adds to recall, write and read.
_FLOPS = 7
_SENSITIVE = "_a", "_b", "_ba"  # an error in these projections changes how long a state remembers


@dataclass(frozen=True)
class GdnSpec(MixerSpec):
    """Describes a Gated DeltaNet block, split by key heads with their value heads."""

    name = "GDN"
    axis = Axis.STATE_HEAD

    group: int  # value heads per key head
    key_dim: int
    value_dim: int
    conv_width: int
    interleaved: bool = False  # the checkpoint joins its projections, with a head's rows together

    @property
    def conv_channels(self) -> int:
        """The channels of one key head: [q | k | its value heads]."""
        return 2 * self.key_dim + self.group * self.value_dim

    def inputs(self, layer: int) -> list[HeadRows]:
        module, values = f"layers.{layer}.linear_attn.in_proj", self.group * self.value_dim
        if self.interleaved:
            first, rest = [], {"qkvz": self.conv_channels + values, "ba": 2 * self.group}
        else:
            first = self._conv_rows(f"{module}_qkv")
            rest = {"z": values, "b": self.group, "a": self.group}
        return first + [HeadRows(f"{module}_{part}", count) for part, count in rest.items()]

    def output(self, layer: int) -> HeadRows:
        return HeadRows(f"layers.{layer}.linear_attn.out_proj", self.group * self.value_dim)

    def tensors(self, layer: int, hidden: int) -> Tensors:
        tensors, module, out = Tensors(), f"layers.{layer}.linear_attn", self.output(layer)
        for rows in self.inputs(layer):  # a module's last run of rows gives its height
            role = Role.SENSITIVE if rows.module.endswith(_SENSITIVE) else Role.MATRIX
            tensors |= linear(rows.module, rows.offset + self.heads * rows.count, hidden, role=role)
        small = {
            "conv1d.weight": (self.heads * self.conv_channels, 1, self.conv_width),
            "A_log": (self.heads * self.group,),
            "dt_bias": (self.heads * self.group,),
            "norm.weight": (self.value_dim,),
        }
        tensors |= {f"{module}.{name}": TensorSpec(shape) for name, shape in small.items()}
        return tensors | linear(out.module, hidden, self.heads * out.count)

    def cache(self, page_size: int, kv_dtype: str, anchor_dtype: str) -> Cache:
        conv = Component("conv", (self.conv_width - 1, self.conv_channels), "float32")
        matrices = self.group, self.key_dim, self.value_dim
        # Running states stay float32: their rounding would add up, and depend on where chunks end.
        cache: Cache = {"state": (Component("recurrent", matrices, "float32"), conv)}
        if anchor_dtype == "int8":
            rows = Component("row_scales", (self.group, self.key_dim), "float32")
            columns = Component("column_scales", (self.group, self.value_dim), "float32")
            levels = Component("recurrent", matrices, "int8", rows.name, columns.name)
            cache["anchor"] = levels, rows, columns, conv
        return cache

    def cost(self, tokens: int, sequences: int, context: float) -> MixCost:
        flops = tokens * _FLOPS * self.group * self.key_dim * self.value_dim
        # A CPU loads and stores the state for every two multiply-adds. A GPU has small matmuls,
        # and a scan that is sequential over chunks.
        return MixCost(2 * sequences, flops, cpu_efficiency=0.5, gpu_efficiency=0.1)

    def params(self, loader: Loader, layer: int, heads: range) -> GdnParams:
        from runtime.kernels.interface import GdnParams

        module = f"layers.{layer}.linear_attn"
        conv = loader.by_head(self._conv_rows(f"{module}.conv1d.weight"), heads)
        return GdnParams(
            conv=conv[:, :, 0].transpose(1, 2).contiguous(),
            decay_rate=loader.by_head([HeadRows(f"{module}.A_log", self.group)], heads).exp_(),
            dt_bias=loader.by_head([HeadRows(f"{module}.dt_bias", self.group)], heads),
            # This norm is stored as a plain factor even where the others are zero-centred.
            norm=loader.vector(f"{module}.norm.weight"),
            eps=loader.spec.norm_eps,
        )

    def params_for_check(self, params: GdnParams) -> GdnParams:
        # The model's own eps would magnify rounding wherever a readout nearly vanishes.
        return replace(params, eps=0.01)

    def bind(self, kernels: Kernels, params: GdnParams, cache: dict[str, Tensor]) -> MixerOp:
        return kernels.gdn(params, cache["recurrent"], cache["conv"])

    def identity(self, layers: list[int]) -> dict[str, object]:
        names = "group", "key_dim", "value_dim", "conv_width"
        sizes = {"key_heads": self.heads} | {name: getattr(self, name) for name in names}
        return {"gdn": sizes, "gdn_interleaved": True} if self.interleaved else {"gdn": sizes}

    def _conv_rows(self, module: str) -> list[HeadRows]:
        """The channels are stored as [all q | all k | all v], so each run is cut on its own."""
        keys = self.heads * self.key_dim
        return [
            HeadRows(module, self.key_dim),
            HeadRows(module, self.key_dim, offset=keys),
            HeadRows(module, self.group * self.value_dim, offset=2 * keys),
        ]
