"""Mistral."""

from runtime.models.families.family import Family
from runtime.models.layers.block import LayerSpec


class Mistral(Family):
    """Reads the config of a Mistral: attention and an MLP in every layer, without biases."""

    model_type = "mistral"
    defaults = Family.defaults | {"head_dim": None, "rope_theta": 10_000.0}

    def layer(self, index: int) -> LayerSpec:
        return LayerSpec(self.attention(), self.mlp())

    def slides(self) -> bool:
        """Every layer obeys `sliding_window` unless that is null, whatever other fields say."""
        return self.has_window
