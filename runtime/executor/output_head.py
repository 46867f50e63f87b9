"""What the last stage makes of its layers' output: scores, samples and proposals."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from torch import Tensor

from runtime.executor.inputs import InputBuffer, Rotations, StepInputs, as_batch
from runtime.executor.sampling.logits_processor import LogitsProcessor
from runtime.executor.sampling.logprobs import score
from runtime.executor.sampling.sampler import Draws, Sampler
from runtime.executor.speculative.pending_inputs import PendingInputs
from runtime.executor.speculative.proposer import DraftProposer
from runtime.executor.work import Chunk
from runtime.kernels.interface import Batch
from runtime.models.decoder import Decoder, WaitForWeights
from runtime.models.draft_head import DraftHead


class SamplerOutput(NamedTuple):
    draws: Draws
    results: Tensor  # the sampler's


class StepOutputs(NamedTuple):
    """Each is on the device, and None unless a row asks for it."""

    sampled: SamplerOutput | None = None
    scored: Tensor | None = None  # see `score`
    proposed: Tensor | None = None  # see `DraftProposer`


class ForwardContext(NamedTuple):
    """A forward pass under way."""

    chunks: list[Chunk]
    inputs: StepInputs[Tensor]
    draws: Draws
    wait: WaitForWeights
    record: PendingInputs | None
    settle: Callable[[], object]  # waits for the previous step's samples, and tells the guides


class OutputHead:
    """What it is given may end in a graph's padding."""

    def __init__(
        self,
        decoder: Decoder,
        draft_head: DraftHead | None,
        sampler: Sampler,
        logits_processor: LogitsProcessor,
        inputs: InputBuffer,
        rotations: Rotations,
    ) -> None:
        self.needs_residual = draft_head is not None
        self._decoder = decoder
        self._draft_head = draft_head
        self._sampler = sampler
        self._logits_processor = logits_processor
        self._inputs = inputs
        self._rotations = rotations

    def from_logits(self, logits: Tensor, run: ForwardContext) -> StepOutputs:
        count = len(run.chunks)
        return StepOutputs(self._sample(logits if count == len(logits) else logits[:count], run))

    def from_residual(self, residual: Tensor, run: ForwardContext) -> StepOutputs:
        chunks, inputs, sampler, head = run.chunks, run.inputs, self._sampler, self._draft_head
        logits = partial(self._decoder.logits, wait=run.wait)
        sampled = scored = proposed = None
        if head is not None:  # before sampling, which replaces the tokens that were fed back
            hidden = self._decoder.hidden(residual).float()
            batch = as_batch(inputs, chunks, self._rotations)
            head.follow(self._inputs.tokens(inputs), hidden, batch, run.wait, run.record)
        if any(chunk.targets for chunk in chunks):
            scored = score(chunks, residual, inputs.targets, logits, sampler.group, sampler.own)
        if count := len(run.draws.samplings):
            sampled = self._sample(logits(residual.index_select(0, inputs.sampled[:count])), run)
            if head is not None:
                proposer = DraftProposer(head, sampler, self._rotations, run.wait)
                proposed = proposer.propose(chunks, inputs, hidden, sampled.results[:, 0])
        return StepOutputs(sampled, scored, proposed)

    def advance(self, held: Iterator[Tensor], batch: Batch) -> None:
        """Like `Decoder.advance`, and after it."""
        if self._draft_head is not None:
            self._draft_head.last_hidden.write(next(held), batch)

    def _sample(self, logits: Tensor, run: ForwardContext) -> SamplerOutput:
        processed = self._process(logits, run)
        results = self._sampler.sample(logits, run.draws, processed)
        self._inputs.feed_back(results)
        return SamplerOutput(run.draws, results)

    def _process(self, logits: Tensor, run: ForwardContext) -> Tensor | None:
        """Penalties need the last token on the host. That is the only wait in a
        step, and the device has the whole forward pass to work on meanwhile."""
        stateful = [
            (chunk, logits_state)
            for chunk in run.chunks
            if (logits_state := chunk.sequence.logits_state)
        ]
        if not stateful and not any(chunk.masks for chunk in run.chunks):
            return None
        if any(
            logits_state.needs_history and chunk.feedback is not None
            for chunk, logits_state in stateful
        ):
            run.settle()
        sampling = [chunk for chunk in run.chunks if chunk.draws]
        return self._logits_processor.process(logits, self._sampler.own, sampling)
