"""Qwen3.5-MoE."""

from runtime.models.families.qwen3_5 import Qwen3_5
from runtime.models.families.qwen3_moe import experts
from runtime.models.layers.block import FeedForwardSpec


class Qwen3_5Moe(Qwen3_5):
    """Reads the config of a Qwen3.5 with experts and a shared expert in every layer."""

    model_type = "qwen3_5_moe"

    def feed_forward(self, index: int) -> FeedForwardSpec:
        return experts(self, renormalise=True, shared=True)
