"""What the recurrent layers were given in a row with drafts, kept until the row is accepted.

That is a few rows of activations a layer, where a copy of the state would be a matrix a head.
"""

from collections.abc import Iterator
from itertools import accumulate

import torch
from torch import Tensor

from runtime.executor.work import Chunk


class PendingInputs:
    """Keeps the stateful layers' inputs for draft tokens, to replay those that are accepted."""

    def __init__(self, chunks: list[Chunk]) -> None:
        ends = accumulate(len(chunk.tokens) for chunk in chunks)
        self._ends = [(chunk, end) for chunk, end in zip(chunks, ends, strict=True) if chunk.drafts]

    def __call__(self, rows: Tensor) -> None:
        """Keep the drafting chunks' part of [the tokens of all chunks, any width]."""
        copy = rows[: self._ends[-1][1]].clone()  # prompts come after the decode rows
        for chunk, end in self._ends:
            chunk.pending_inputs.append(copy[end - len(chunk.tokens) : end])


def accepted_rows(chunks: list[Chunk]) -> Iterator[Tensor]:
    """Yield each tensor that was kept, cut down to the tokens that the chunks still have."""
    for parts in zip(*(chunk.pending_inputs for chunk in chunks), strict=True):
        yield torch.cat([x[: len(chunk.tokens)] for chunk, x in zip(chunks, parts, strict=True)])
