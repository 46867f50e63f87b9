"""The batches that a rank runs at boot. All their bytes lie in the scratch page and slot."""

from array import array

from launcher.job.job import Job
from runtime.executor.logits_state import LogitsState
from runtime.executor.work import Chunk, SequenceState
from runtime.kernels.interface import MAX_TENTATIVE
from runtime.protocol.plan import MAX_DRAFTS, MAX_TOP_LOGPROBS, Sampling, TokenHistory

# A grammar's mask takes less memory than a repetition penalty.
_COSTLIEST = Sampling(
    top_p=0.9,
    top_logprobs=MAX_TOP_LOGPROBS,
    min_p=0.1,
    repetition_penalty=1.1,
    logit_bias=((0, 1.0),),
)


def prefill(job: Job, tokens: int) -> Chunk:
    return Chunk(_sequence(job, tokens), 0, [0] * tokens, 0, [], targets=(0,) * tokens)


def largest_batches(job: Job) -> list[list[Chunk]]:
    """Make the batches that need most memory: a whole chunk with every draft, and plain decodes."""
    config = job.config
    sequence = _sequence(job, 2 * MAX_TENTATIVE)
    decodes = [Chunk(sequence, 0, [0], 0, [])] * (config.running_limit - 1)
    mixed, room = list(decodes), MAX_DRAFTS if config.speculative_algorithm else 0
    most = min(config.speculative_num_draft_tokens - 1, job.context_length - 3)
    for at in range(len(mixed)):
        if (drafts := min(room, most)) > 0:
            room, propose = room - drafts, 1 if config.has_draft_head else 0
            mixed[at] = Chunk(
                sequence, 1, [0] * (1 + drafts), 0, [], drafts=drafts, propose=propose
            )
    return [batch for batch in ([*mixed, prefill(job, job.chunk_size)], decodes) if batch]


def _sequence(job: Job, tokens: int) -> SequenceState:
    size = job.config.page_size
    pages = array("i", [0]) * (min(tokens, job.context_length) // size + 1)
    return SequenceState(
        0, _COSTLIEST, 0, None, pages, logits_state=LogitsState(_COSTLIEST, TokenHistory([0], []))
    )
