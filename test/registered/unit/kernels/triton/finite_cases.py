"""Plants Inf and NaN in a batch: `CASES[name](kernels, device)`, for any back end.

Other sequences and earlier tokens must give the very bits of a clean run, and the planted token
must not give a finite result.
"""

from functools import partial
from itertools import accumulate, cycle, pairwise

import torch
from cases import make_batch, moved
from weight_cases import random_matrix

from runtime.kernels.formats import Format
from runtime.kernels.interface import AttentionParams, ExpertParams, GdnParams

NOT_FINITE = torch.inf, torch.nan, -torch.inf
DIM, PAGE = 16, 16


def plantings(counts, columns, stride):
    """Each round plants one value in every second sequence. Together they cover every `stride`th
    token, and a stride of 1 each token with each column. Yields (token, column, value) and the
    tokens that may change."""
    spans, values = list(pairwise([0, *accumulate(counts)])), cycle(NOT_FINITE)
    for turn, column in enumerate(columns):
        for half in spans[::2], spans[1::2]:
            longest = max(stop - start for start, stop in half)
            for offset in range(longest - 1 - turn % stride, -1, -stride):
                spots = [(start + offset % (stop - start), stop) for start, stop in half]
                touched = torch.zeros(sum(counts), dtype=torch.bool)
                for token, stop in spots:
                    touched[token:stop] = True
                yield [token for token, _ in spots], column, next(values), touched


def planted(x, tokens, column, value):
    x = x.clone()
    x[tokens, column] = value
    return x


def broken(x):
    return ~x.flatten(1).isfinite().all(1)


def attention(kernels, device, *, counts, past, stride, cache=None, overflow=None):
    """The rows after a sequence's end hold NaN, as a page's last tenant may have left them.
    `overflow` is planted in place of Inf and NaN: it is finite, but too large for the cache."""
    torch.manual_seed(0)
    dtype, group = kernels.activations, 3
    width = max(-(-(new + old) // PAGE) for new, old in zip(counts, past, strict=True))
    rows = torch.randn(2, len(counts), width * PAGE, DIM)
    for sequence, old in enumerate(past):
        rows[:, sequence, old:] = torch.nan
    rows = rows.view(2, -1, 1, PAGE, DIM)
    if cache is torch.int8:
        pools = [*(40 * rows).nan_to_num().clamp(-127, 127).to(cache), *rows[..., 0].abs() / 50]
    else:
        pools = list(rows.to(cache or dtype))
    pages = torch.arange(len(counts) * width).view(-1, width).tolist()
    batch = moved(make_batch(counts, past, pages=pages, rotary=4), device)
    params = AttentionParams(group, False, None, None, 1e-6)
    projected = torch.randn(sum(counts), (group + 2) * DIM).to(dtype)

    def run(x):
        views = [pool.to(device, copy=True) for pool in pools]
        return kernels.attention(params, *views)(x.to(device, copy=True), batch).cpu(), views

    clean, _ = run(projected)
    assert clean.isfinite().all()
    # A key's infinite channel can make a score minus infinity, which a softmax would hide.
    key, value = group * DIM + 9, (group + 1) * DIM + 11
    for tokens, column, bad, touched in plantings(counts, [value, key], stride):
        out, views = run(planted(projected, tokens, column, overflow or bad))
        assert torch.equal(out[~touched], clean[~touched]), (tokens, column, bad)
        assert broken(out)[touched].all(), (tokens, column, bad)
        spoilt = sum(broken(view.float()) for view in views) > 0
        for sequence, (start, stop) in enumerate(pairwise(batch.starts.tolist())):
            first = next((past[sequence] + at - start for at in tokens if start <= at < stop), None)
            for page in range((past[sequence] + stop - start) // PAGE):
                holds_it = first is not None and first // PAGE == page
                assert spoilt[pages[sequence][page]] == holds_it, (tokens, column, bad)


def gdn(kernels, device, *, counts, past, tentative, stride):
    """Every third token of the first sequence is captured. Unused slots hold NaN."""
    torch.manual_seed(0)
    dtype, captured = kernels.activations, list(range(0, counts[0], 3))
    slots = len(counts) + len(captured)
    pools = torch.randn(slots, 1, 1, DIM, DIM), torch.randn(slots, 1, 3, 3 * DIM)
    for pool in pools:
        pool[[at for at in range(slots) if at >= len(past) or not past[at]]] = torch.nan
    captures = {token: len(counts) + at for at, token in enumerate(captured)}
    batch = make_batch(
        counts, past, slots=list(range(len(counts))), captures=captures, tentative=tentative
    )
    gates = torch.full((1, 1), 0.05), torch.zeros(1, 1)
    params = GdnParams(0.5 * torch.randn(1, 4, 3 * DIM), *gates, torch.ones(DIM), 1e-6)
    projected = torch.randn(sum(counts), 4 * DIM + 2).to(dtype)

    def run(x):
        views = [pool.to(device, copy=True) for pool in pools]
        out = kernels.gdn(params, *views)(x.to(device, copy=True), moved(batch, device))
        return out.cpu(), torch.cat([view.flatten(1) for view in views], 1).cpu()

    clean, clean_states = run(projected)
    assert clean.isfinite().all() and clean_states.isfinite().all()
    q, k, v, z, b, a = 3, DIM + 3, 2 * DIM + 3, 3 * DIM + 3, 4 * DIM, 4 * DIM + 1
    ends = [*(batch.starts[1:] - 1).tolist(), *captured]  # the last token in each slot
    settled = torch.tensor([not each for each in tentative] + [True] * len(captured))
    for tokens, column, bad, touched in plantings(counts, [k, v, b, a, q, z], stride):
        bad = torch.nan if column in (a, b) else bad  # an infinite gate is only open or shut
        out, states = run(planted(projected, tokens, column, bad))
        assert torch.equal(out[~touched], clean[~touched]), (tokens, column, bad)
        changed = touched[ends] & settled
        assert torch.equal(states[~changed], clean_states[~changed]), (tokens, column, bad)
        assert broken(out)[tokens].all(), (tokens, column, bad)
        if column not in (q, z):  # the others enter the state for good
            assert broken(out)[touched].all(), (tokens, column, bad)
            assert broken(states)[changed].all(), (tokens, column, bad)


def gdn_error(kernels, device):
    """Finite inputs whose difference from what the state recalls is too large for float16."""
    dtype, taps = kernels.activations, torch.tensor([0.0, 1]).view(1, 2, 1).repeat(1, 1, 3 * DIM)
    params = GdnParams(taps, torch.zeros(1, 1), torch.zeros(1, 1), torch.ones(DIM), 1e-6)
    projected = torch.ones(8, 4 * DIM + 2, dtype=dtype)
    projected[:, DIM + 1 : 2 * DIM], projected[:, 4 * DIM] = 0, 20  # one key, written in full
    projected[4:6, 2 * DIM] = 60_000
    projected[5, DIM] = -1  # which turns the key round

    def run(count):
        pools = torch.zeros(1, 1, 1, DIM, DIM), torch.zeros(1, 1, 1, 3 * DIM)
        mix = kernels.gdn(params, *(pool.to(device) for pool in pools))
        batch = moved(make_batch([count], [0]), device)
        return mix(projected[:count].to(device, copy=True), batch).cpu()

    out = run(8)
    assert torch.equal(out[:5], run(5))
    assert broken(out).tolist() == [False] * 5 + [dtype is torch.float16] * 3


def experts(kernels, device, *, format, stride):
    torch.manual_seed(0)
    dtype, counts = kernels.activations, [1] * 12
    matrices = [random_matrix(4 * 32, 32, format) for _ in range(3)]
    mix = kernels.experts(ExpertParams(4, range(4), 2, True), *matrices)
    both = torch.randn(len(counts), 32 + 4).to(dtype)

    def run(x):
        return mix(*(part.contiguous().to(device) for part in x.split([32, 4], 1))).cpu()

    clean = run(both)
    for tokens, column, bad, touched in plantings(counts, [5, 33], stride):
        bad = torch.nan if column >= 32 and bad < 0 else bad  # minus infinity rules an expert out
        out = run(planted(both, tokens, column, bad))
        assert torch.equal(out[~touched], clean[~touched]), (tokens, column, bad)
        assert broken(out)[touched].all(), (tokens, column, bad)


# A prefill, a decode, drafts across the edge of a split, a prompt's beginning and a padding row.
_ROWS = {"counts": [40, 1, 6, 17, 1], "past": [21, 31, 253, 0, 0]}
_STATES = {"counts": [40, 1, 6, 17, 1], "past": [21, 31, 9, 0, 0], "tentative": [0, 0, 1, 0, 0]}


def cases(stride):
    return {
        "attention": partial(attention, **_ROWS, stride=stride),
        "attention, int8": partial(attention, **_ROWS, stride=stride, cache=torch.int8),
        "gdn": partial(gdn, **_STATES, stride=stride),
        "experts": partial(experts, format=Format("bfloat16"), stride=1),
        "experts, int8": partial(experts, format=Format("int8"), stride=1),
    }


OVERFLOWS = {
    f"attention, too large for {cache}": partial(
        attention, **_ROWS, stride=1, cache=cache, overflow=overflow
    )
    for cache, overflow in {
        torch.float16: 65520.0,
        torch.bfloat16: -3.4e38,
        torch.int8: torch.finfo(torch.float32).max,
    }.items()
}
"""For back ends whose activations are wider than their caches."""

# Triton's interpreter is slow, so it takes small batches.
_FEW = {"counts": [18, 3], "past": [2, 15]}
SAMPLED = {
    "not finite: attention": partial(attention, **_FEW, stride=18),
    "not finite: attention, int8": partial(attention, **_FEW, stride=18, cache=torch.int8),
    "not finite: gdn": partial(gdn, counts=[8, 3], past=[2, 15], tentative=[0, 1], stride=8),
    "not finite: gdn, within a chunk's products": gdn_error,
}
EVERYWHERE = {f"not finite everywhere: {name}": case for name, case in cases(stride=1).items()}
