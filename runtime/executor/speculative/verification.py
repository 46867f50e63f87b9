"""Verifies draft tokens against the tokens that were sampled in their place."""

from math import isfinite

from runtime.executor.work import Chunk
from runtime.protocol.plan import Sample


def verified(chunks: list[Chunk], draws: list[Sample]) -> list[Sample]:
    """Give each sampling chunk one sample: its draws for as long as they agree with its drafts."""
    if len(draws) == len(chunks):
        return draws
    samples, at = [], 0
    for chunk in chunks:
        drafts = chunk.tokens[len(chunk.tokens) - chunk.drafts :]
        samples.append(_agreed(drafts, draws[at : at + chunk.draws]))
        at += chunk.draws
    return samples


def _agreed(drafts: list[int], draws: list[Sample]) -> Sample:
    """Keep the draws that agree. One that failed after a draft is the next step's to report."""
    count = 1
    while (
        count < len(draws)
        and draws[count - 1].tokens[0] == drafts[count - 1]
        and all(isfinite(each.logprobs[0]) for each in draws[count - 1 : count + 1])
    ):
        count += 1
    kept, first = draws[:count], draws[0]
    return Sample(
        [each.tokens[0] for each in kept],
        [each.logprobs[0] for each in kept],
        first.top_logprobs and [top for each in kept for top in each.top_logprobs or ()],
        first.error,
    )
