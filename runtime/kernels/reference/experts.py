"""A mixture of experts, as one small matmul for each choice of each token."""

import torch
import torch.nn.functional as F
from torch import Tensor

from runtime.kernels.formats import Activation
from runtime.kernels.interface import ExpertParams
from runtime.kernels.matrix import Matrix

_MAX_GATHERED = 1 << 24  # weights that are dequantized at once


def activate(gate: Tensor, activation: Activation) -> Tensor:
    return F.silu(gate) if activation == "silu" else F.gelu(gate, approximate="tanh")


def route(params: ExpertParams, logits: Tensor) -> tuple[Tensor, Tensor]:
    """Return the int64 experts of each token and their float32 shares, both [tokens, top_k]."""
    logits = logits[:, : params.total].float()
    chosen = logits.argsort(dim=1, descending=True, stable=True)[:, : params.top_k]
    shares = logits.softmax(1).gather(1, chosen)
    if params.renormalise:
        shares = shares / shares.sum(1, keepdim=True)
    return chosen, shares if params.scales is None else shares * params.scales[chosen]


def mix(
    params: ExpertParams, gate: Matrix, up: Matrix, down: Matrix, x: Tensor, logits: Tensor
) -> Tensor:
    chosen, shares = route(params, logits)
    own = len(params.own)
    local = chosen - params.own.start
    inside = local.clamp(0, own - 1)

    def matmul(matrix: Matrix, experts: Tensor, inputs: Tensor) -> Tensor:
        """experts [tokens, top_k] and inputs [tokens, top_k or 1, in] -> [tokens, top_k, out]"""
        height = matrix.shape[0] // own
        rows = experts[..., None] * height + torch.arange(height, device=x.device)
        weights = matrix.take(rows.flatten()).dequantize().view(*rows.shape, -1)
        return (weights @ inputs[..., None])[..., 0]

    block = max(1, _MAX_GATHERED * own // (params.top_k * gate.shape[0] * gate.shape[1]))
    parts = []
    for experts, inputs in zip(inside.split(block), x[:, None].split(block), strict=True):
        gates = activate(matmul(gate, experts, inputs), params.activation)
        parts.append(matmul(down, experts, gates * matmul(up, experts, inputs)))
    weighted = torch.cat(parts) * shares[..., None]
    return torch.where((inside == local)[..., None], weighted, 0.0).sum(1)
