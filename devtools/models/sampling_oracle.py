"""What each sampling parameter does to one row of logits, by transformers where it has the rule."""

from collections.abc import Collection

import torch
import transformers
from torch import Tensor

from runtime.executor.sampling.sampler import draw_table
from runtime.kernels.reference.sampling import gumbel_noise
from runtime.protocol.plan import Sampling


def contest(
    logits: Tensor,
    sampling: Sampling,
    prompt: list[int],
    reply: list[int],
    allowed: Collection[int] | None = None,
) -> Tensor:
    """[vocabulary] -> the scores of which the best is the token after `reply`. `allowed` stands
    in for the grammar."""
    history, scores = torch.tensor([prompt + reply]), logits[None].clone()
    for token, bias in sampling.logit_bias:
        scores[0, token] += bias
    scores = transformers.RepetitionPenaltyLogitsProcessor(float(sampling.repetition_penalty))(
        history, scores
    )
    for token in set(reply):
        scores[0, token] -= (
            sampling.presence_penalty + reply.count(token) * sampling.frequency_penalty
        )
    steps: list[transformers.LogitsProcessor] = []
    if allowed is not None:
        others = [token for token in range(len(logits)) if token not in allowed]
        steps.append(transformers.SuppressTokensLogitsProcessor(others))
    elif sampling.stop_tokens:
        steps.append(
            transformers.MinNewTokensLengthLogitsProcessor(
                len(prompt), sampling.min_tokens, list(sampling.stop_tokens)
            )
        )
    if sampling.temperature:
        steps += [
            transformers.TemperatureLogitsWarper(float(sampling.temperature)),
            transformers.TopKLogitsWarper(sampling.top_k or len(logits)),
            transformers.TopPLogitsWarper(sampling.top_p),
            transformers.MinPLogitsWarper(sampling.min_p),
        ]
    scores = transformers.LogitsProcessorList(steps)(history, scores)[0]
    if not sampling.temperature:
        return scores
    keys = torch.tensor(draw_table([(sampling, len(reply))]))[-2:, :, None]
    return scores + gumbel_noise(keys, torch.arange(len(logits), dtype=torch.int32))[0]
