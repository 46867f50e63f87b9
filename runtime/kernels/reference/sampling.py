"""Sampling from logits that are split among ranks. The Triton back end uses these too."""

import torch
from torch import Tensor


def add_noise(scores: Tensor, keys: Tensor, weights: Tensor, first: int) -> None:
    ids = torch.arange(first, first + scores.shape[1], dtype=torch.int32, device=scores.device)
    scores.addcmul_(gumbel_noise(keys[..., None], ids), weights[:, None])


def gumbel_noise(keys: Tensor, ids: Tensor) -> Tensor:
    """Hash int32 keys [2, draws, 1] and ids [n] into noise [draws, n], by two keyed rounds of
    multiply and xor-shift that wrap at 32 bits."""
    bits = ids
    for key in keys:
        bits = bits ^ key
        for shift, factor in (16, -2048144789), (13, -1028477387):
            bits ^= (bits >> shift) & ((1 << 32 - shift) - 1)
            bits *= factor
    # Small values decide the draw, and float32 is finest there. The scale keeps all below 1.
    uniform = ((bits >> 1) & 0x7FFFFFFF).float().add_(0.5).mul_((1 - 2**-23) * 2**-31)
    return uniform.neg_().log1p_().neg_().log_().neg_()


def local_argmax(logits: Tensor, scores: Tensor, first: int) -> Tensor:
    best, index = scores.max(-1, keepdim=True)
    token = (index + first).float()
    return torch.cat([best, token, logits.gather(1, index), logits.logsumexp(-1, True)], dim=1)


def merge_argmax(candidates: Tensor) -> Tensor:
    scores, token, logit, masses = candidates.unbind(-1)  # [members, draws]
    best, winner = scores.max(0, keepdim=True)
    total = masses.logsumexp(0, keepdim=True)
    logprob = logit.gather(0, winner) - total
    logprob.masked_fill_(best.isinf() & total.isfinite(), torch.inf)
    return torch.stack([token.gather(0, winner)[0], logprob[0]], dim=1)
