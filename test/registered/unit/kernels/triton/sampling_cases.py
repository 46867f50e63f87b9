"""The kernels around a forward pass against the reference: `CASES[name](kernels, device)`."""

from functools import partial
from itertools import pairwise

import torch
from torch.testing import assert_close

from devtools.models.full_row import plain_scores
from runtime.executor.sampling.sampler import count_filters, draw_table
from runtime.kernels.reference import ReferenceKernels
from runtime.kernels.reference.sampling import gumbel_noise
from runtime.kernels.sampling import Addends, DrawField, LogitEdits, Shortlists, TokenSets
from runtime.protocol.plan import Sampling

REFERENCE = ReferenceKernels()
FILTERS = [
    Sampling(top_p=0.9),
    Sampling(temperature=0),
    Sampling(temperature=0.7, top_k=20, top_p=0.8),
    Sampling(top_k=1),
    Sampling(temperature=2.0, min_p=0.2),
    Sampling(top_p=0.0),
    Sampling(top_k=300, min_p=1e-3),
    Sampling(top_k=10**6, top_p=0.5),
    Sampling(top_p=0.99, min_p=0.5),
    Sampling(top_p=0.05),
]


def table_of(samplings):
    return torch.tensor(draw_table([(each, at) for at, each in enumerate(samplings)])).contiguous()


def rope(kernels, device):
    positions = torch.tensor([0, 0, 1, 77, 4095, 262_143] * 3, dtype=torch.int32)
    table = torch.tensor([[0], [1.1], [0.1], [77]]).repeat(1, 24)
    table[0], table[2, :9] = 1e7 ** -torch.linspace(0, 1, 24), 0
    actual = kernels.rotations(positions.to(device)[1:], table.to(device))
    for ours, theirs in zip(actual, REFERENCE.rotations(positions[1:], table), strict=True):
        assert_close(ours.cpu(), theirs, atol=1e-6, rtol=0)


def page_tables(kernels, device):
    resident = torch.randint(1000, (5, 1500), dtype=torch.int32)
    entries = torch.arange(2000, 4000, dtype=torch.int32)
    # One grows, one is new, one stays, one changes in its middle; then two of padding.
    changes = [
        [3, 1100, 1101, 0],
        [0, 0, 1200, 1],
        [2, 7, 7, 0],
        [1, 5, 40, 1201],
        *[[4, 3, 3, 0]] * 2,
    ]
    given = resident, torch.tensor(changes).int(), entries, torch.zeros(6, 1200, dtype=torch.int32)
    ours = [x.to(device, copy=True) for x in given]
    kernels.update_pages(*ours)
    REFERENCE.update_pages(*given)
    assert torch.equal(ours[0].cpu(), resident) and resident[3, 1100] == 2000
    for actual, (row, _, length, _) in zip(ours[3].cpu(), changes, strict=True):
        assert torch.equal(actual[:length], resident[row, :length])


def choose(kernels, device, logits, scores, edges, table=None, samplings=()):
    """Sample from shares that are gathered last to first. Returns the results, and best scores.
    `samplings` are those in the table, if any has a filter."""
    shares, sampling = list(pairwise([0, *edges, logits.shape[1]]))[::-1], kernels.sampling
    widest, shortlists = max(b - a for a, b in shares), None
    members = [
        (*(x[:, a:b].to(device).contiguous() for x in (logits, scores)), a) for a, b in shares
    ]
    table = None if table is None else table.to(device)
    if samplings:
        filters = count_filters(samplings, widest)
        lists = [sampling.shortlist(*each, table, filters) for each in members]
        shortlists = Shortlists(table, filters, torch.stack(lists))
    parts = torch.cat([sampling.candidates(*each, widest, table, shortlists) for each in members])
    tokens = torch.full((len(logits) + 1,), -1, dtype=torch.int32, device=device)
    results = sampling.merge(parts, tokens, shortlists).cpu()
    assert tokens.tolist() == [*results[:, 0].tolist(), -1]
    return results, parts[..., 0].amax(0).cpu()


def greedy(kernels, device, size, edges):
    logits = 4 * torch.randn(4, size) + 100
    logits[0, 0] = logits[1, -1] = 130
    logits[2, [5, 6, 2100, size - 9]] = 125  # a tie
    logits[3, :2500] = -torch.inf
    token = logits.argmax(-1, keepdim=True)
    expected = torch.cat([token, logits.double().log_softmax(-1).gather(1, token)], 1).float()
    assert_close(choose(kernels, device, logits, logits, edges)[0], expected, atol=3e-5, rtol=0)


def many_pieces(kernels, device):
    candidates = torch.randn(700, 2, 4)
    candidates[..., 1] = torch.randperm(700)[:, None]
    candidates[[3, 259, 600], 1, 0] = 9.0
    actual = kernels.sampling.merge(candidates.to(device))
    assert_close(actual.cpu(), REFERENCE.sampling.merge(candidates))


def no_token(kernels, device):
    logits = torch.randn(6, 100)
    logits[2, 3] = logits[3, 99] = logits[4] = torch.nan
    scores = logits.clone()
    scores[0], scores[1, 70] = -torch.inf, torch.inf
    nuclei, ranked = ([Sampling(top_p=0.5, top_k=k)] * 6 for k in (0, 3))
    for rest in (), (table_of(nuclei), nuclei), (table_of(ranked), ranked):
        tokens, logprobs = choose(kernels, device, logits, scores, [50], *rest)[0].T
        assert logprobs[:2].isposinf().all() and logprobs[2:5].isnan().all() and logprobs[5] < 0
        assert ((tokens >= 0) & (tokens < 100)).all()


def noisy(kernels, device, size, edges):
    logits, scores = torch.randn(2, 6, size)
    table = table_of([Sampling(temperature=at / 2, seed=at) for at in range(6)])
    table[DrawField.KEY :, 1] = torch.tensor([1000, 0])  # hashes that token to the end of the range
    expected, best = choose(REFERENCE, "cpu", logits, scores, [], table)
    whole, whole_best = choose(kernels, device, logits, scores, [], table)
    split, split_best = choose(kernels, device, logits, scores, edges, table)
    assert whole[1, 0] == 1000 and torch.equal(whole_best, split_best)
    assert_close(whole_best, best, atol=1e-5, rtol=0)
    for actual in whole, split:
        assert_close(actual, expected, atol=1e-5, rtol=0)


def filtered(kernels, device, size, edges, spread, spoil=lambda x: x, samplings=FILTERS):
    """Each draw's last token that passes and its first that fails get the loudest noise, in turns.
    So the first must be drawn, and the second must not."""
    logits, scores = torch.randn(len(samplings), size), spoil(spread * torch.randn(size))
    scores, samplings = scores.expand_as(logits), list(samplings)
    order = scores[0].argsort(descending=True, stable=True)
    for edge in -1, 0:
        table = table_of(samplings)
        for at, each in enumerate(samplings):
            passing = int(plain_scores(scores[0].double(), each).isfinite().sum())
            loudest = int(order[min(passing + edge, size - 1)])
            table[DrawField.KEY :, at] = torch.tensor([loudest, 0])  # hashes it to the range's end
        noise = gumbel_noise(table[DrawField.KEY :, :, None], torch.arange(size).int())
        token = torch.stack(
            [
                (plain_scores(row.double(), each) + extra * bool(each.temperature)).argmax()
                for row, each, extra in zip(scores, samplings, noise, strict=True)
            ]
        )[:, None]
        expected = torch.cat([token, logits.double().log_softmax(-1).gather(1, token)], 1).float()
        actual, _ = choose(kernels, device, logits, scores, edges, table, samplings)
        assert_close(actual, expected, atol=3e-5, rtol=0)


def far_contenders(kernels, device):
    """A share so wide that its pieces' contenders are merged in two turns, with some in each."""
    width, samplings = 33 * 2048 - 5, [Sampling(top_p=0.9)]
    table, filters = table_of(samplings), count_filters(samplings, width)
    tokens = torch.arange(1000, 1000 + width).int()
    noise = gumbel_noise(table[DrawField.KEY :, :, None], tokens)[0]
    # The last turn begins at piece 31. A mask rules out all else, which spares the interpreter.
    scores = torch.full((1, width), -torch.inf)
    for piece in 0, 30, 31, 32:
        columns = torch.arange(piece * 2048, min(width, (piece + 1) * 2048))
        scores[0, columns[::40]] = -0.5 * noise[columns[::40]] + noise[columns[::40] + 1] / 20
    given = torch.randn(1, width), scores, 1000, table
    expected = REFERENCE.sampling.shortlist(*given, filters).view(-1, 4)
    actual = kernels.sampling.shortlist(
        *(x.to(device) if torch.is_tensor(x) else x for x in given), filters
    )
    expected = expected[expected[:, 0].isfinite()]
    assert {int(token - 1000) // 2048 for token in expected[:, 1]} == {0, 30, 31, 32}
    actual = actual.cpu().view(-1, 4)
    assert_close(actual[actual[:, 0].isfinite()], expected, atol=1e-5, rtol=0)


def with_ties(scores):
    """The 20th best ties with most of the row."""
    scores = scores.round().clamp(max=0)
    scores[..., :10] = 2.0
    return scores


def with_few_allowed(scores):
    scores[..., 7:] = -torch.inf
    scores[3] = -1e30
    return scores


def with_likely_neighbours(scores):
    scores[64:90] += 14
    return scores


def edits(kernels, device, first, width, kinds):
    draws, size = 4, -(-(first % 8 + width) // 8)
    logits = 3 * torch.randn(draws, width)
    logits[1, :9] = torch.tensor([0.0, torch.inf, -torch.inf] * 3)

    def addends(counts, kind):
        counts = counts if kind in kinds else [0] * draws
        places = [torch.randperm(width)[:count] + row * width for row, count in enumerate(counts)]
        places, amounts = torch.cat(places), torch.randn(sum(counts))
        if len(places):  # a stop token that also has a penalty
            places[-1], amounts[-1] = places[-2], -torch.inf
        return Addends(torch.tensor([0, *counts]).cumsum(0).int(), places, amounts)

    def sets(rows, kind):
        rows = torch.tensor(rows if kind in kinds else [], dtype=torch.int64)
        return TokenSets(rows, torch.randint(256, (len(rows), size), dtype=torch.uint8))

    repeated = sets([0, 1, 3], "repeated")
    factors = torch.tensor([1.3, 1e-30, 0.5])[: len(repeated.draws)]
    bias, penalties = addends([40, 0, 0, 60], "bias"), addends([0, 0, 9, width // 2], "penalties")
    own = LogitEdits(bias, repeated, factors, penalties, sets([2, 3], "allowed"))
    moved = [
        x.to(device) if torch.is_tensor(x) else type(x)(*(y.to(device) for y in x)) for x in own
    ]
    given = logits.to(device, copy=True)
    actual = kernels.sampling.edit(given, first, LogitEdits(*moved))
    assert_close(actual.cpu(), REFERENCE.sampling.edit(logits, first, own), atol=0, rtol=0)
    assert torch.equal(given.cpu(), logits) and not torch.equal(actual.cpu(), logits)


on_three_ranks = partial(filtered, size=2177, edges=[77, 77], spread=3)

CASES = {
    "rope": rope,
    "page tables": page_tables,
    "sampling: greedy": partial(greedy, size=4500, edges=[37, 37]),
    "sampling: more pieces than one merge takes": many_pieces,
    "sampling: no token, and logits that are not finite": no_token,
    "sampling: noise": partial(noisy, size=2500, edges=[1003]),
    # A draw with top-p alone takes programs by the square of the ranks, slow in the interpreter.
    "sampling: filters on one rank": partial(filtered, size=2177, edges=[], spread=3),
    "sampling: top-p on three ranks": partial(on_three_ranks, samplings=FILTERS[:1]),
    "sampling: top-k and min-p on three ranks": partial(on_three_ranks, samplings=FILTERS[1:5]),
    "sampling: filters among ties": partial(
        filtered, size=500, edges=[200], spread=2, spoil=with_ties, samplings=FILTERS[:3]
    ),
    "sampling: filters among few": partial(
        filtered, size=90, edges=[], spread=2, spoil=with_few_allowed, samplings=FILTERS[:3]
    ),
    "sampling: filters among likely neighbours": partial(
        filtered, size=900, edges=[], spread=2, spoil=with_likely_neighbours, samplings=FILTERS[2:3]
    ),
    "sampling: top-p of a flat row": partial(
        filtered, size=5000, edges=[], spread=0.1, samplings=FILTERS[-1:]
    ),
    "sampling: contenders of more pieces than one merge takes": far_contenders,
    "sampling: every edit": partial(
        edits, first=1003, width=2300, kinds=("bias", "repeated", "penalties", "allowed")
    ),
    "sampling: a mask alone": partial(edits, first=0, width=99, kinds=("allowed",)),
}
LARGE = {
    "sampling: filters on three ranks": on_three_ranks,
    "sampling: greedy, 248,320 tokens": partial(greedy, size=248_320, edges=[100_001]),
    "sampling: noise, 248,320 tokens": partial(noisy, size=248_320, edges=[100_001]),
    "sampling: filters, 248,320 tokens": partial(
        filtered, size=248_320, edges=[100_001], spread=3, samplings=FILTERS[:3]
    ),
    "sampling: top-p of a flat row, 248,320 tokens": partial(
        filtered, size=248_320, edges=[], spread=0.3, samplings=FILTERS[-1:]
    ),
    "sampling: every edit, 248,320 tokens": partial(
        edits, first=0, width=248_320, kinds=("bias", "repeated", "penalties", "allowed")
    ),
}
