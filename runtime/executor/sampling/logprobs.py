"""The model's own logprobs, from logits that are split by vocabulary among the ranks of a stage."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from runtime.distributed.group import Group
from runtime.executor.work import Chunk
from runtime.protocol.plan import Sample

_SLICE_LOGITS = 1 << 24  # of a prompt's, computed at a time: 64 MiB


def own_best(logits: Tensor, own: range, count: int) -> Tensor:
    """Return this member's best tokens, then their logits: [rows, own] -> [rows, 2 * count]."""
    values, places = logits.topk(min(count, len(own)))
    padding = 0, count - values.shape[1]
    tokens = F.pad((places + own.start).float(), padding)
    return torch.cat([tokens, F.pad(values, padding, value=-torch.inf)], 1)


def merge_best(parts: Tensor, total: Tensor) -> Tensor:
    """Merge each member's `own_best` into the best tokens, followed by their logprobs. `total` is
    the log of each row's mass: [rows, 1]."""
    tokens, values = (half.transpose(0, 1).flatten(1) for half in parts.chunk(2, -1))
    values, places = values.topk(parts.shape[-1] // 2)
    return torch.cat([tokens.gather(1, places), values - total], 1)


def to_sample(rows: list[list[float]], top_logprobs: int) -> Sample:
    """Make a sample from rows of a token, its logprob, and the batch's `merge_best`."""
    top = None
    if top_logprobs:
        half = len(rows[0]) // 2 + 1
        top = [
            list(zip(map(int, row[2 : 2 + top_logprobs]), row[half:], strict=False)) for row in rows
        ]
    return Sample([int(row[0]) for row in rows], [row[1] for row in rows], top)


def read_prompt_logprobs(chunks: list[Chunk], results: Tensor) -> list[Sample]:
    """Split what `prompt_logprobs` returned by chunk, once it is on the host."""
    scored = [chunk for chunk in chunks if chunk.targets]
    parts = results.split([len(chunk.targets) for chunk in scored])
    return [
        to_sample(part.tolist(), chunk.sequence.sampling.top_logprobs)
        for chunk, part in zip(scored, parts, strict=True)
    ]


def prompt_logprobs(
    chunks: list[Chunk],
    residual: Tensor,
    targets: Tensor,
    head: Callable[[Tensor], Tensor],
    group: Group,
    own: range,
) -> Tensor:
    """Compute the logprobs of the chunks' targets, with which `targets` begins, from the residual
    [tokens, hidden]. Every member gets the same float32 [targets, 2 + 2k], for `to_sample`."""
    pieces = residual.split([len(chunk.tokens) for chunk in chunks])
    rows = torch.cat([x[: len(c.targets)] for c, x in zip(chunks, pieces, strict=True)])
    top = max(chunk.sequence.sampling.top_logprobs for chunk in chunks if chunk.targets)
    targets = targets[: len(rows), None]
    facts = rows.new_full((len(rows), 2 + 2 * top), -torch.inf)  # logit, mass, `own_best`
    if own:
        size = max(1, _SLICE_LOGITS // len(own))
        for x, wanted, out in zip(*(t.split(size) for t in (rows, targets, facts)), strict=True):
            logits, places = head(x), wanted.long() - own.start
            inside = places.clamp(0, len(own) - 1)
            logit = torch.where(inside == places, logits.gather(1, inside), -torch.inf)
            best = [own_best(logits, own, top)] if top else []
            out.copy_(torch.cat([logit, logits.logsumexp(-1, True), *best], 1))
    parts = group.all_gather(facts)
    total = parts[..., 1:2].logsumexp(0)
    best = [merge_best(parts[..., 2:], total)] if top else []
    return torch.cat([targets.float(), parts[..., :1].amax(0) - total, *best], 1)
