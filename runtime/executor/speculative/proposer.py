from dataclasses import dataclass

import torch
from torch import Tensor

from runtime.executor.inputs import Rotations, StepInputs, proposers
from runtime.executor.sampling.sampler import Sampler
from runtime.executor.work import Chunk
from runtime.kernels.interface import Batch
from runtime.models.decoder import WaitForWeights
from runtime.models.draft_head import DraftHead


@dataclass(frozen=True)
class DraftProposer:
    """Runs the draft head to propose the tokens after a step's samples, with no read by the
    host."""

    head: DraftHead
    sampler: Sampler
    rotations: Rotations
    wait: WaitForWeights

    def propose(
        self, chunks: list[Chunk], inputs: StepInputs[Tensor], hidden: Tensor, drawn: Tensor
    ) -> Tensor | None:
        """Return int32 [proposers, longest proposal]. Decode rows lead a batch, so each of their
        tokens has its draw at the same index of `drawn`."""
        if not (counts := [chunks[at].propose for at in proposers(chunks)]):
            return None
        sequences = inputs.proposers[: len(counts)]
        first = inputs.starts.index_select(0, sequences)
        last = _last_accepted(inputs, drawn.int(), max(chunk.drafts for chunk in chunks), sequences)
        tokens, before = drawn.index_select(0, last).int(), hidden.index_select(0, last)
        past = inputs.past.index_select(0, sequences) + (last - first) + 1
        positions = inputs.positions.index_select(0, last) + 1
        pages = inputs.pages.index_select(0, sequences)
        starts = torch.arange(len(counts) + 1, dtype=torch.int32, device=drawn.device)
        unused = torch.full_like(sequences, -1)
        proposals = sequences.new_zeros(len(counts), counts[0])
        for depth in range(counts[0]):
            n = sum(count > depth for count in counts)
            cos, sin = self.rotations(positions[:n] + depth)
            batch = Batch(
                starts[: n + 1], past[:n] + depth, pages[:n], unused[:n], unused[:n], cos, sin, 1
            )
            logits, before = self.head.guess(tokens[:n], before[:n], batch, self.wait)
            proposals[:n, depth] = tokens = self.sampler.best(logits)
        return proposals


def proposals(chunks: list[Chunk], proposed: Tensor) -> list[list[int]]:
    """Put what `propose` returned in the order of the rows, once it is on the host."""
    rows = sorted(zip(proposers(chunks), proposed.tolist(), strict=True))
    return [tokens[: chunks[at].propose] for at, tokens in rows]


def _last_accepted(
    inputs: StepInputs[Tensor], drawn: Tensor, drafts: int, sequences: Tensor
) -> Tensor:
    """Return the index of each of these sequences' last accepted token."""
    last = inputs.starts.index_select(0, sequences)
    final = inputs.starts.index_select(0, sequences + 1) - 1
    for _ in range(drafts):
        following = torch.minimum(last + 1, final)
        agreed = drawn.index_select(0, last) == inputs.tokens.index_select(0, following)
        last = torch.where(agreed, following, last)
    return last
