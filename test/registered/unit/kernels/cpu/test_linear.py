import weakref

import pytest
import torch
from torch.testing import assert_close

from runtime.kernels.matrix import Matrix

DTYPES = [torch.bfloat16, torch.float16, torch.float32]
SHAPES = [(1, 1), (7, 3), (33, 65), (64, 128), (203, 77)]
ROWS = [*range(1, 18), 31, 193, 400]


def matrix(columns, depth, dtype, biased=False):
    weight = (torch.randn(columns, depth) / depth**0.5).to(dtype)
    return Matrix(weight, torch.randn(columns) if biased else None)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("columns", "depth"), SHAPES)
def test_linear_matches_the_reference_for_every_tile_height(cpu, reference, dtype, columns, depth):
    weights = matrix(columns, depth, dtype, biased=columns % 2 == 1)
    tuned, plain = cpu.linear(weights), reference.linear(weights)
    for rows in ROWS:
        x = torch.randn(rows, depth)
        assert_close(tuned(x), plain(x), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("columns", "depth"), SHAPES)
def test_swiglu_matches_the_reference(cpu, reference, dtype, columns, depth):
    gate = matrix(columns, depth, dtype, biased=columns > 10)
    up = matrix(columns, depth, dtype, biased=columns % 2 == 1)
    tuned, plain = cpu.swiglu(gate, up), reference.swiglu(gate, up)
    for rows in ROWS:
        x = torch.randn(rows, depth)
        assert_close(tuned(x), plain(x), atol=1e-5, rtol=1e-5)


def test_silu_is_accurate_over_the_whole_range(cpu):
    one = torch.ones(1, 1)
    silu = cpu.swiglu(Matrix(one), Matrix(0 * one, one[0]))
    x = torch.cat([torch.linspace(-100, 100, 4001), torch.tensor([-1e6, 1e6])])[:, None]
    assert_close(silu(x), torch.nn.functional.silu(x.double()).float(), atol=1e-30, rtol=5e-7)


def test_gelu_is_accurate_over_the_whole_range(cpu, reference):
    one = torch.ones(1, 1)
    x = torch.cat([torch.linspace(-100, 100, 4001), torch.tensor([-1e15, 1e15])])[:, None]
    expected = torch.nn.functional.gelu(x.double(), approximate="tanh").float()
    for kernels in cpu, reference:
        gelu = kernels.geglu(Matrix(one), Matrix(0 * one, one[0]))
        assert_close(gelu(x), expected, atol=1e-6, rtol=5e-7)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_rows_are_exact_and_zero_outside_the_matrix(cpu, reference, dtype):
    weights = Matrix(torch.randn(19, 150).to(dtype).T[::2])  # a strided [75, 19]
    indices = torch.tensor([*range(-3, 140), 2**31 - 1, -(2**31)], dtype=torch.int32)
    assert torch.equal(cpu.linear(weights).rows(indices), reference.linear(weights).rows(indices))


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_every_16_bit_weight_widens_exactly(cpu, dtype):
    weight = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)[:, None]
    product = cpu.linear(Matrix(weight))(torch.ones(1, 1))
    assert_close(product, weight.float().T, atol=0, rtol=0, equal_nan=True)


def test_a_row_gives_the_same_bits_in_any_batch(cpu):
    linear, x = cpu.linear(matrix(70, 90, torch.bfloat16)), torch.randn(20, 90)
    together = linear(x)
    for rows in range(1, 20):
        assert torch.equal(linear(x[:rows]), together[:rows])


def test_only_the_packed_weight_is_kept(cpu):
    weight = torch.ones(8, 8, dtype=torch.bfloat16)
    linear, original = cpu.linear(Matrix(weight)), weakref.ref(weight.untyped_storage())
    del weight
    assert original() is None
    assert linear(torch.ones(1, 8)).tolist() == [[8.0] * 8]


@pytest.mark.parametrize(
    "x", [torch.ones(2, 7), torch.ones(8, 2).T, torch.ones(2, 8, dtype=torch.bfloat16)]
)
def test_a_misshapen_activation_is_refused(cpu, x):
    with pytest.raises(ValueError, match=r"contiguous float32 \[rows, 8\]"):
        cpu.linear(matrix(4, 8, torch.float32))(x)
