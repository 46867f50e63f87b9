from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from torch import Tensor

from runtime.executor.inputs import InputBuffer, Rotations, StepInputs, as_batch
from runtime.executor.sampling.logits_processor import LogitsProcessor
from runtime.executor.sampling.logprobs import prompt_logprobs
from runtime.executor.sampling.sampler import Draws, Sampler
from runtime.executor.speculative.pending_inputs import PendingInputs
from runtime.executor.speculative.proposer import DraftProposer
from runtime.executor.work import Chunk
from runtime.kernels.interface import Batch
from runtime.models.decoder import Decoder, WaitForWeights
from runtime.models.draft_head import DraftHead


class SamplerOutput(NamedTuple):
    """A step's sampled tokens and logprobs on the device, with the draws that they answer."""

    draws: Draws
    results: Tensor  # the sampler's


class StepOutputs(NamedTuple):
    """What a forward pass produced on the device. Each is None unless a row asks for it."""

    sampled: SamplerOutput | None = None
    prompt_logprobs: Tensor | None = None
    proposed: Tensor | None = None  # see `DraftProposer`


class ForwardContext(NamedTuple):
    """What the output head needs to know of the forward pass under way."""

    chunks: list[Chunk]
    inputs: StepInputs[Tensor]
    draws: Draws
    wait: WaitForWeights
    record: PendingInputs | None
    settle: Callable[[], object]  # waits for the previous step's samples, and records them


@dataclass(eq=False)
class OutputHead:
    """Turns the last stage's output into sampled tokens, prompt logprobs and draft proposals.

    What it is given may end in a graph's padding.
    """

    decoder: Decoder
    draft_head: DraftHead | None
    sampler: Sampler
    logits_processor: LogitsProcessor
    inputs: InputBuffer
    rotations: Rotations

    @property
    def needs_residual(self) -> bool:
        return self.draft_head is not None

    def from_logits(self, logits: Tensor, run: ForwardContext) -> StepOutputs:
        count = len(run.chunks)
        return StepOutputs(self._sample(logits if count == len(logits) else logits[:count], run))

    def from_residual(self, residual: Tensor, run: ForwardContext) -> StepOutputs:
        chunks, inputs, sampler, head = run.chunks, run.inputs, self.sampler, self.draft_head
        logits = partial(self.decoder.logits, wait=run.wait)
        sampled = scored = proposed = None
        if head is not None:  # before sampling, which replaces the tokens that were fed back
            hidden = self.decoder.hidden(residual).float()
            batch = as_batch(inputs, chunks, self.rotations)
            head.follow(self.inputs.tokens(inputs), hidden, batch, run.wait, run.record)
        if any(chunk.targets for chunk in chunks):
            group, own = sampler.group, sampler.own
            scored = prompt_logprobs(chunks, residual, inputs.targets, logits, group, own)
        if count := len(run.draws.samplings):
            sampled = self._sample(logits(residual.index_select(0, inputs.sampled[:count])), run)
            if head is not None:
                proposer = DraftProposer(head, sampler, self.rotations, run.wait)
                proposed = proposer.propose(chunks, inputs, hidden, sampled.results[:, 0])
        return StepOutputs(sampled, scored, proposed)

    def advance(self, pending: Iterator[Tensor], batch: Batch) -> None:
        """Advance the draft head's state by the accepted tokens. Call it after the decoder's."""
        if self.draft_head is not None:
            self.draft_head.last_hidden.write(next(pending), batch)

    def _sample(self, logits: Tensor, run: ForwardContext) -> SamplerOutput:
        processed = self._process(logits, run)
        results = self.sampler.sample(logits, run.draws, processed)
        self.inputs.feed_back(results)
        return SamplerOutput(run.draws, results)

    def _process(self, logits: Tensor, run: ForwardContext) -> Tensor | None:
        """Apply the logits processor, if a row needs it. Penalties need the last token on the host.
        That is a step's only wait, and the device has the whole forward pass to do meanwhile."""
        stateful = [(each, state) for each in run.chunks if (state := each.sequence.logits_state)]
        if not stateful and not any(chunk.masks for chunk in run.chunks):
            return None
        if any(state.needs_history and chunk.feedback is not None for chunk, state in stateful):
            run.settle()
        sampling = [chunk for chunk in run.chunks if chunk.draws]
        return self.logits_processor.process(logits, self.sampler.own, sampling)
