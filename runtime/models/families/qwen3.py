"""Qwen3."""

from runtime.models.families.family import Family
from runtime.models.layers.attention import AttentionSpec
from runtime.models.layers.block import FeedForwardSpec, LayerSpec


class Qwen3(Family):
    """Reads the config of a dense Qwen3, which norms its queries and keys."""

    model_type = "qwen3"
    defaults = Family.defaults | {"attention_bias": False}
    gated = False

    def layer(self, index: int) -> LayerSpec:
        return LayerSpec(self.normed_attention(), self.feed_forward(index))

    def normed_attention(self) -> AttentionSpec:
        bias = self.field("attention_bias", bool)
        return self.attention(qk_norm=True, gated=self.gated, qkv_bias=bias, out_bias=bias)

    def feed_forward(self, index: int) -> FeedForwardSpec:
        return self.mlp()
