"""Matmuls and attention that round their activations. Each kind of arithmetic runs on any CPU,
which emulates the instructions that it lacks."""

from dataclasses import replace

import pytest
import torch
from torch.nn.functional import silu
from torch.testing import assert_close

from runtime.kernels.cpu import CpuKernels
from runtime.kernels.cpu.arithmetic import Instructions
from runtime.kernels.formats import Format
from runtime.kernels.interface import AttentionParams, ExpertParams, Packed
from runtime.kernels.matrix import Matrix

ALL, NO_VNNI = Instructions(True, True, True), Instructions(False, True, False)
W8A8 = Format("int8", int8_inputs=True)
CASES = {
    "bfloat16": (Format("bfloat16"), ALL),
    "int8": (Format("int8"), ALL),
    "int8-groups": (Format("int8", 48, offsets=True), ALL),
    "int4": (Format("int4", offsets=True), ALL),
    "int4-groups": (Format("int4", 32), ALL),
    "int4-long-groups": (Format("int4", 384, offsets=True), ALL),
    "fp4": (Format("fp4"), ALL),
    "w8a8": (W8A8, ALL),
    "w8a8-groups": (replace(W8A8, group=96, offsets=True), ALL),
    "w8a8-avx2": (W8A8, NO_VNNI),
}


@pytest.fixture(params=CASES)
def case(request):
    format, instructions = CASES[request.param]
    depth = 768 if format.group else {"int4": 302, "fp4": 304}.get(format.element, 301)
    return format, depth, CpuKernels(2, "bfloat16", instructions)


def exact_inputs(rows, depth, format):
    """Activations that survive their rounding, at sizes that differ from row to row."""
    sizes = 2.0 ** torch.randint(-20, 20, (rows, 1))
    if not format.quantised:
        return torch.randn(rows, depth).bfloat16() * sizes, sizes
    top = 127 if format.int8_inputs else 32767
    levels = torch.randint(-top, top + 1, (rows, depth)).float()
    levels[:, ::16] = top * torch.randn(rows, 1).sign()
    unit = 1 / (top + 1)
    return levels * unit * sizes, sizes


def test_inputs_that_need_no_rounding_give_the_reference_at_every_height(
    case, reference, make_matrix
):
    format, depth, cpu = case
    matrix, (x, sizes) = make_matrix(139, depth, format), exact_inputs(200, depth, format)
    tuned = cpu.linear(matrix)
    together = tuned(x)
    assert_close(together / sizes, reference.linear(matrix)(x) / sizes, atol=1e-5, rtol=1e-5)
    for rows in range(1, 18):
        assert torch.equal(tuned(x[-rows:]), together[-rows:])
    indices = torch.arange(-3, 142, dtype=torch.int32)
    assert torch.equal(tuned.rows(indices), reference.linear(matrix).rows(indices))


def test_other_inputs_are_rounded_to_the_nearest(case):
    format, _, cpu = case
    weight = torch.eye(64, dtype=torch.int8)
    if format.element == "fp4":
        weight = (2 * weight[:, 0::2] | 2 * weight[:, 1::2] << 4).view(torch.uint8)
    if format.element == "int4":
        weight = ((weight[:, 0::2] + 8) | (weight[:, 1::2] + 8) << 4).view(torch.uint8)
    identity = Matrix(weight, None, torch.ones(64, 1), None, format.int8_inputs)
    if format.element == "fp4":
        identity = replace(identity, block_scales=torch.ones(64, 4).to(torch.float8_e4m3fn))
    x = torch.randn(9, 64)
    if not format.quantised:
        assert torch.equal(cpu.linear(Matrix(weight.bfloat16()))(x), x.bfloat16().float())
        return
    level = x.abs().amax(1, keepdim=True) / (127 if format.int8_inputs else 32767)
    assert 0.45 < ((cpu.linear(identity)(x) - x) / level).abs().max() < 0.51


def test_a_large_activation_costs_only_its_neighbours_their_precision(reference, make_matrix):
    matrix, x = make_matrix(64, 1024, W8A8), torch.randn(4, 1024)
    x[:, 5], matrix.weight[:, :128] = 1e4, 0
    expected = reference.linear(matrix)(x)
    error = CpuKernels(1, "bfloat16", ALL).linear(matrix)(x) - expected
    assert error.norm() < 0.01 * expected.norm()


@pytest.mark.parametrize("value", [-128, 127])
def test_the_largest_integers_do_not_overflow(case, value):
    format, _, cpu = case
    weight = torch.full((3, 4096), value, dtype=torch.int8)
    linear = cpu.linear(Matrix(weight, None, torch.ones(3, 1), None, format.int8_inputs))
    x = torch.tensor([[1.0], [-1.0], [0.0], [1e-38]]).repeat(1, 4096)
    assert_close(linear(x), (4096 * value * x[:, :3]))


@pytest.mark.parametrize("planted", [torch.nan, torch.inf, -torch.inf])
def test_a_value_that_is_not_finite_spoils_its_own_row_alone(case, make_matrix, planted):
    format, depth, cpu = case
    linear, x = cpu.linear(make_matrix(40, depth, format)), torch.randn(12, depth)
    clean = linear(x)
    x[3, 0], x[7, -1] = planted, planted
    spoilt, sound = linear(x), [0, 1, 2, 4, 5, 6, 8, 9, 10, 11]
    assert not spoilt[[3, 7]].isfinite().any()
    assert torch.equal(spoilt[sound], clean[sound])


def test_pieces_add_up_to_their_own_products(case, make_matrix):
    format, hidden, cpu = case
    sizes, x = (384, 768), torch.randn(400, hidden) / 2
    ups = [make_matrix(size, hidden, format, biased=True) for size in sizes]
    downs = [make_matrix(hidden, size, format, biased=True) for size in sizes]
    rows, columns = ([Packed(cpu.linear(it), *it.shape) for it in each] for each in (ups, downs))
    swiglus = [Packed(cpu.swiglu(it, it), *it.shape) for it in ups]
    inner, gated = [up.op(x) for up in rows], [each.op(x) for each in swiglus]
    assert torch.equal(cpu.stack_rows(rows)(x), torch.cat(inner, 1))
    assert_close(gated, [silu(each) * each for each in inner])
    assert_close(cpu.stack_columns(columns)(torch.cat(inner, 1)), added(columns, inner))
    assert_close(cpu.mlp(swiglus, columns)(x), added(columns, gated))


def added(pieces, inputs):
    return sum(piece.op(x) for piece, x in zip(pieces, inputs, strict=True))


def test_experts_add_up_to_their_own_products(case, make_matrix):
    format, hidden, cpu = case
    gate, down = make_matrix(3 * 384, hidden, format), make_matrix(3 * hidden, 384, format)
    x, logits = torch.randn(400, hidden), torch.randn(400, 3)
    expected = 0
    for at, shares in enumerate(logits.softmax(1).T):
        first, second = (it.take(torch.arange(len(it.weight)).chunk(3)[at]) for it in (gate, down))
        expected += shares[:, None] * cpu.linear(second)(cpu.swiglu(first, first)(x))
    experts = cpu.experts(ExpertParams(3, range(3), 3, True), gate, gate, down)
    assert_close(experts(x, logits), expected)
    assert torch.equal(experts(x[:3], logits[:3]), experts(x, logits)[:3])


@pytest.mark.parametrize("format", [Format("bfloat16"), Format("int8"), W8A8], ids=str)
def test_float32_is_never_rounded(reference, make_matrix, format):
    matrix, x = make_matrix(40, 100, format), torch.randn(5, 100)
    actual = CpuKernels(1, "float32", ALL).linear(matrix)(x)
    assert_close(actual, reference.linear(matrix)(x), atol=2e-6, rtol=2e-6)


@pytest.mark.parametrize(("group", "dim"), [(3, 64), (2, 13), (4, 256)])
def test_a_prefill_in_bfloat16_is_close_and_sees_no_later_token(reference, make_batch, group, dim):
    counts, past, params = [131, 17], [0, 100], AttentionParams(group, False, None, None, 1e-6)
    batch = make_batch(counts, past, pages=torch.randperm(18).view(2, 9).tolist())
    pool, x = torch.randn(2, 18, 1, 16, dim).bfloat16(), torch.randn(148, (group + 2) * dim)

    def attend(kernels, x):
        return kernels.attention(params, *pool.clone())(x.clone(), batch)

    cpu = CpuKernels(2, "bfloat16", ALL)
    actual, expected = attend(cpu, x), attend(reference, x)
    errors = (actual - expected).norm(dim=1) / expected.norm(dim=1)
    assert 1e-4 < errors.max() < 2**-7
    for token in 130, 96, 31:
        x[token:131] = torch.inf
        spoilt = attend(cpu, x)
        assert torch.equal(spoilt[:token], actual[:token])
        assert spoilt[token:131].isnan().all()
        assert torch.equal(spoilt[131:], actual[131:])
