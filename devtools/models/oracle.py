"""What transformers says of an answer: the standard that every layout and kernel is held to."""

from functools import lru_cache
from pathlib import Path

import torch
import transformers
from torch import Tensor

TOLERANCE = 2e-3
_REMEMBERED_ANSWERS = 4096


class Oracle:
    """Scores answers with transformers, and checks that they are its own greedy ones."""

    def __init__(self, model: str | Path, dtype: torch.dtype = torch.float32) -> None:
        architecture = transformers.AutoConfig.from_pretrained(model).architectures[0]
        self.model, report = getattr(transformers, architecture).from_pretrained(
            model, dtype=dtype, output_loading_info=True
        )
        if report["missing_keys"]:
            raise ValueError(f"transformers would make up {sorted(report['missing_keys'])}")
        # Only a few numbers a token are remembered: whole rows would take megabytes an answer.
        self._scores = lru_cache(_REMEMBERED_ANSWERS)(self._score)

    def logprobs(self, prompt: list[int], output: list[int]) -> Tensor:
        """[len(output), vocabulary], float32. Row i is the distribution of output[i]."""
        if not prompt or not output:
            raise ValueError("the prompt and the output each need a token")
        tokens = torch.tensor([[*prompt, *output[:-1]]])
        with torch.no_grad():
            logits = self.model(tokens, use_cache=False, logits_to_keep=len(output)).logits
        return logits[0].float().log_softmax(-1)

    def check(self, prompt: list[int], output: list[int], logprobs: list[float] | None) -> None:
        """Assert that `output` is a greedy answer, and that `logprobs`, if given, are its own.

        A token within the tolerance of the best one passes, because rounding decides near ties.
        """
        assert output, "the output is empty, which proves nothing"
        assert logprobs is None or len(logprobs) == len(output), (
            f"{len(output)} tokens came with {len(logprobs or ())} logprobs"
        )
        for index, (own, best, best_token) in enumerate(self._scores(tuple(prompt), tuple(output))):
            where = f"output token {index} (id {output[index]}) after a prompt of {len(prompt)}"
            assert best - own <= TOLERANCE, (
                f"{where} is not the best: it has logprob {own:.5f}, id {best_token} has {best:.5f}"
            )
            assert logprobs is None or abs(logprobs[index] - own) <= TOLERANCE, (
                f"{where} came with logprob {logprobs[index]:.5f}, but transformers gives {own:.5f}"
            )

    def _score(
        self, prompt: tuple[int, ...], output: tuple[int, ...]
    ) -> list[tuple[float, float, int]]:
        """For each output token: its logprob, the best logprob, and the token that has that."""
        rows = self.logprobs(list(prompt), list(output))
        own = rows[range(len(output)), list(output)]
        best, best_tokens = rows.max(-1)
        return list(zip(own.tolist(), best.tolist(), best_tokens.tolist(), strict=True))
