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
    """[rows, own] -> [rows, 2 * count]: this member's best tokens, followed by their logits."""
    values, places = logits.topk(min(count, len(own)))
    padding = 0, count - values.shape[1]
    tokens = F.pad((places + own.start).float(), padding)
    return torch.cat([tokens, F.pad(values, padding, value=-torch.inf)], 1)


def merge_best(parts: Tensor, total: Tensor) -> Tensor:
    """From each member's `own_best`, and the log of each row's mass [rows, 1], to the best tokens
    followed by their logprobs."""
    tokens, values = (half.transpose(0, 1).flatten(1) for half in parts.chunk(2, -1))
    values, places = values.topk(parts.shape[-1] // 2)
    return torch.cat([tokens.gather(1, places), values - total], 1)


def to_sample(rows: list[list[float]], top_logprobs: int) -> Sample:
    """Each row is a token, its logprob, and what `merge_best` gave for the batch's largest need."""
    top = None
    if top_logprobs:
        half = len(rows[0]) // 2 + 1
        top = [
            list(zip(map(int, row[2 : 2 + top_logprobs]), row[half:], strict=False)) for row in rows
        ]
    return Sample([int(row[0]) for row in rows], [row[1] for row in rows], top)


def scores(chunks: list[Chunk], results: Tensor) -> list[Sample]:
    """From what `score` returned, once it is on the host."""
    scored = [chunk for chunk in chunks if chunk.targets]
    parts = results.split([len(chunk.targets) for chunk in scored])
    return [
        to_sample(part.tolist(), chunk.sequence.sampling.top_logprobs)
        for chunk, part in zip(scored, parts, strict=True)
    ]


def score(
    chunks: list[Chunk],
    residual: Tensor,
    targets: Tensor,
    head: Callable[[Tensor], Tensor],
    group: Group,
    own: range,
) -> Tensor:
    """residual: [tokens of all chunks, hidden]. `targets` begins with those of all chunks. Every
    member gets the same float32 [targets, 2 + 2k], with rows as `to_sample` reads them."""
    pieces = residual.split([len(chunk.tokens) for chunk in chunks])
    rows = torch.cat([x[: len(c.targets)] for c, x in zip(chunks, pieces, strict=True)])
    most = max(chunk.sequence.sampling.top_logprobs for chunk in chunks if chunk.targets)
    targets = targets[: len(rows), None]
    facts = rows.new_full((len(rows), 2 + 2 * most), -torch.inf)  # logit, mass, `own_best`
    if own:
        size = max(1, _SLICE_LOGITS // len(own))
        for x, wanted, out in zip(*(t.split(size) for t in (rows, targets, facts)), strict=True):
            logits, places = head(x), wanted.long() - own.start
            inside = places.clamp(0, len(own) - 1)
            logit = torch.where(inside == places, logits.gather(1, inside), -torch.inf)
            best = [own_best(logits, own, most)] if most else []
            out.copy_(torch.cat([logit, logits.logsumexp(-1, True), *best], 1))
    parts = group.all_gather(facts)
    total = parts[..., 1:2].logsumexp(0)
    best = [merge_best(parts[..., 2:], total)] if most else []
    return torch.cat([targets.float(), parts[..., :1].amax(0) - total, *best], 1)
