"""The frequencies of rotary position embedding."""

import math

import torch
from torch import Tensor

from runtime.models.spec import RopeSpec


def inverse_frequencies(rope: RopeSpec) -> Tensor:
    """Compute the radians per position for each pair of channels: [dim / 2], float32.

    Positions multiply any rounding error, so this rounds as the models did in training: in
    float32 throughout, even though float64 would be nearer the formula.
    """
    exponents = torch.arange(0, rope.dim, 2, dtype=torch.float32) / rope.dim
    frequencies = torch.pow(rope.theta, exponents).reciprocal()
    if (scaling := rope.scaling) is None:
        return frequencies
    # Llama 3 slows the pairs that turn seldom within the original context, keeps those that turn
    # often, and blends the ones between.
    turns = scaling.original_max_position_embeddings / (2 * math.pi / frequencies)
    band = scaling.high_freq_factor - scaling.low_freq_factor
    kept = ((turns - scaling.low_freq_factor) / band).clamp(0, 1)
    return (1 - kept) * frequencies / scaling.factor + kept * frequencies
