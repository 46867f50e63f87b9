"""Qwen2 and Qwen2.5."""

from runtime.models.families.family import Family
from runtime.models.layers.block import LayerSpec


class Qwen2(Family):
    """Reads the config of a Qwen2 or Qwen2.5, whose queries, keys and values have biases."""

    model_type = "qwen2"
    defaults = Family.defaults | {"head_dim": None}

    def layer(self, index: int) -> LayerSpec:
        return LayerSpec(self.attention(qkv_bias=True), self.mlp())
