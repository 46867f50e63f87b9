"""What transformers says of sparse prefill: the draft's relevance, and the answer after gaps."""

from pathlib import Path

import torch
from torch import Tensor

from devtools.models.oracle import TOLERANCE, Oracle
from runtime.executor.sparse.attention_hook import QUERY_TOKENS


class DraftOracle:
    """Computes with transformers the token scores that sparse prefill should find."""

    def __init__(self, draft: str | Path) -> None:
        self._model = Oracle(draft).model
        self._model.set_attn_implementation("eager")  # the others give no attention out

    def relevance(self, tokens: list[int]) -> Tensor:
        with torch.no_grad():
            layers = self._model(torch.tensor([tokens]), output_attentions=True).attentions
        attention = torch.cat([each for each in layers if each is not None])
        return attention[:, :, -QUERY_TOKENS:].amax((0, 1, 2))


def check_sparse(
    oracle: Oracle, prompt: list[int], kept: list[int], output: list[int], logprobs: list[float]
) -> None:
    """Assert that `output` is the greedy answer to the tokens at `kept`, in their old positions."""
    tokens = torch.tensor([[*(prompt[at] for at in kept), *output[:-1]]])
    positions = torch.tensor([[*kept, *range(len(prompt), len(prompt) + len(output) - 1)]])
    with torch.no_grad():
        # Without a mask, transformers takes a jump in the positions for another sequence.
        logits = oracle.model(
            tokens, position_ids=positions, attention_mask=torch.ones_like(tokens), use_cache=False
        ).logits
    rows = logits[0, -len(output) :].log_softmax(-1)
    own = rows[range(len(output)), output]
    torch.testing.assert_close(own, rows.amax(-1), atol=TOLERANCE, rtol=0)
    torch.testing.assert_close(torch.tensor(logprobs), own, atol=TOLERANCE, rtol=0)
