import mmap
import resource

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from runtime.devices.cpu import CpuDevice
from runtime.kernels.formats import Format
from runtime.kernels.interface import ExpertParams
from runtime.kernels.matrix import Matrix

PLAIN = Format("float32")
SOME = ExpertParams(total=7, own=range(2, 6), top_k=3, renormalise=True)


@pytest.fixture
def make_experts(make_matrix):
    def make(count, columns=19, hidden=45, format=PLAIN):
        gate, up = (make_matrix(count * columns, hidden, format, runs=count) for _ in range(2))
        return gate, up, make_matrix(count * hidden, columns, format, runs=count)

    return make


@pytest.mark.parametrize("renormalise", [False, True])
def test_the_ranks_shares_add_up_to_the_definition(cpu, reference, make_experts, renormalise):
    matrices, x, logits = make_experts(5), torch.randn(9, 45), torch.randn(9, 6)
    gate, up, down = (matrix.weight.unflatten(0, (5, -1)) for matrix in matrices)
    expected = torch.zeros(9, 45)
    for token, row in enumerate(x):
        shares, chosen = logits[token, :5].softmax(0).topk(2)
        for share, e in zip(shares / shares.sum() if renormalise else shares, chosen, strict=True):
            expected[token] += share * (down[e] @ (F.silu(gate[e] @ row) * (up[e] @ row)))

    def share_of(kernels, own):
        parts = (Matrix(each[own.start : own.stop].flatten(0, 1)) for each in (gate, up, down))
        return kernels.experts(ExpertParams(5, own, 2, renormalise), *parts)(x, logits)

    for kernels in cpu, reference:
        assert_close(share_of(kernels, range(1)) + share_of(kernels, range(1, 5)), expected)


def test_gelu_experts_with_scales_match_the_reference(cpu, reference, make_experts):
    params = ExpertParams(7, range(2, 6), 3, True, "gelu", scales=torch.randn(7))
    matrices, x, logits = make_experts(4), torch.randn(9, 45), torch.randn(9, 7)
    tuned, plain = (kernels.experts(params, *matrices) for kernels in (cpu, reference))
    assert_close(tuned(x, logits), plain(x, logits))


@pytest.mark.parametrize(
    "format",
    [
        Format("bfloat16"),
        Format("int8"),
        Format("int4", 16, offsets=True),
        Format("fp8", 32),
        Format("fp4"),
        Format("int4", 16, gathered=True),
    ],
    ids=lambda format: format.element + "-gathered" * format.gathered,
)
def test_experts_match_the_reference_in_any_batch(cpu, reference, make_experts, format):
    matrices = make_experts(4, 32, 96, format)
    x, logits = torch.randn(1030, 96), torch.randn(1030, 8)  # several chunks, and two sorts
    tuned, plain = (
        kernels.experts(SOME, *matrices, {size: torch.zeros(size, dtype=torch.uint8)}.pop)
        for kernels in (cpu, reference)
        for size in [kernels.expert_bytes(4, 32, 96, format)]
    )
    together = tuned(x, logits)
    assert_close(together[::11], plain(x[::11], logits[::11]), atol=1e-5, rtol=1e-5)
    for start, stop in (0, 1), (1, 3), (3, 20), (20, 400), (400, 1030):
        assert torch.equal(tuned(x[start:stop], logits[start:stop]), together[start:stop])


def test_ties_go_to_the_lower_index_and_other_ranks_tokens_get_zeros(cpu, reference, make_experts):
    matrices, x = make_experts(4), torch.randn(1, 45)
    for kernels in cpu, reference:
        experts = kernels.experts(SOME, *matrices)
        first_three = experts(x, torch.tensor([[0.0, 0, 0, -1, -1, -1, -1]]))
        assert_close(experts(x, torch.zeros(1, 7)), first_three)
        assert not experts(x, torch.tensor([[1.0, 1, 0, 0, 0, 0, 1]])).any()


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_bad_logit_spoils_its_own_token_only(cpu, reference, make_experts, bad):
    matrices, x, logits = make_experts(4), torch.randn(5, 45), torch.randn(5, 4)
    logits[:4].fill_diagonal_(bad)
    for kernels in cpu, reference:
        out = kernels.experts(ExpertParams(4, range(4), 2, True), *matrices)(x, logits)
        assert out[:4].isnan().all()
        assert out[4].isfinite().all()


def test_a_replay_follows_the_logits_that_it_finds(cpu, make_experts):
    experts = cpu.experts(SOME, *make_experts(4))
    x, logits = torch.empty(6, 45), torch.empty(6, 7)
    graph = CpuDevice().capture(lambda: experts(experts(x, logits), logits))
    for _ in range(4):
        x.normal_(), logits.normal_()
        assert torch.equal(graph(), experts(experts(x, logits), logits))


@pytest.mark.skipif(not hasattr(mmap, "MADV_NOHUGEPAGE"), reason="counts Linux's page faults")
def test_an_expert_that_no_token_chose_is_not_read(cpu, make_experts):
    each = cpu.expert_bytes(1, 256, 512, PLAIN)
    region = mmap.mmap(-1, 4 * each, flags=mmap.MAP_PRIVATE)
    region.madvise(mmap.MADV_NOHUGEPAGE)
    memory, params = torch.frombuffer(region, dtype=torch.uint8), ExpertParams(4, range(4), 1, True)
    experts = cpu.experts(params, *make_experts(4, 256, 512), lambda _: memory)

    def experts_read(logits):
        x = torch.ones(len(logits), 512)
        experts(x, logits)
        region.madvise(mmap.MADV_DONTNEED)
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        experts(x, logits)
        faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before
        return round(faults * mmap.PAGESIZE / each)

    assert [experts_read(torch.eye(4)[rows]) for rows in ([1, 1], [0, 2, 3])] == [1, 3]


def test_what_does_not_fit_is_refused(cpu, make_experts):
    with pytest.raises(ValueError, match="not those of 4 experts"):
        cpu.experts(SOME, *make_experts(3))
    with pytest.raises(ValueError, match="do not exist"):
        cpu.experts(ExpertParams(4, range(4), 5, True), *make_experts(4))
    experts = cpu.experts(SOME, *make_experts(4))
    with pytest.raises(ValueError, match=r"\[rows, 7\]"):
        experts(torch.ones(2, 45), torch.ones(2, 6))
    with pytest.raises(ValueError, match="1 rows of logits"):
        experts(torch.ones(2, 45), torch.ones(1, 7))
