from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from runtime.kernels.cpu import CpuKernels
from runtime.kernels.formats import Format
from runtime.kernels.interface import Packed
from runtime.kernels.matrix import Matrix

FORMATS = [
    Format("int8"),
    Format("int8", 16),
    Format("int8", None, offsets=True),
    Format("int4"),
    Format("int4", 32),
    Format("int4", 16, offsets=True),
    Format("fp8"),
    Format("fp8", 32, offsets=True),
    Format("fp4"),
]
GATHERED = [Format("int4", 32, gathered=True), Format("int4", 16, True, gathered=True, padding=48)]
every_format = pytest.mark.parametrize(
    "format", FORMATS, ids=lambda f: f"{f.element}-{f.group}{'-offsets' * f.offsets}"
)


def depth_for(format):
    """As awkward as the format allows."""
    return 96 if format.group or format.element == "fp4" else 78 if format.element == "int4" else 77


def test_a_matrix_stands_for_its_values_less_the_offsets_times_the_scales():
    stored = torch.tensor([[0xF0] * 8 + [0x8B] * 8], dtype=torch.uint8)
    matrix = Matrix(stored, None, torch.tensor([[2.0, 0.5]]), torch.tensor([[0.0, 1.0]]))
    assert (matrix.shape, matrix.format) == ((1, 32), Format("int4", 16, offsets=True))
    assert matrix.dequantize().tolist() == [[-16, 14] * 8 + [1, -0.5] * 8]
    assert matrix.format.nbytes(1, 32) == 16 + 4 * 4


def test_fp4_stands_for_e2m1_times_the_scales_of_its_block_and_its_row(cpu):
    codes = torch.tensor([[0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE]], dtype=torch.uint8)
    blocks = torch.arange(128, dtype=torch.uint8).view(torch.float8_e4m3fn)[:, None]  # NaN is last
    matrix = Matrix(codes.repeat(128, 1), scales=torch.full((128, 1), 4.0), block_scales=blocks)
    sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    expected = torch.cat([sizes, -sizes]) * 4 * blocks.float()
    for found in matrix.dequantize(), cpu.linear(matrix)(torch.eye(16)).T:
        assert_close(found, expected, atol=0, rtol=0, equal_nan=True)
    assert matrix.format.nbytes(1, 32) == 16 + 2 + 4


def test_fp4_sums_of_the_greatest_values_do_not_overflow():
    codes, ones = torch.full((1, 64), 0x77, dtype=torch.uint8), torch.ones(1, 8)
    matrix = Matrix(codes, scales=ones[:, :1], block_scales=ones.to(torch.float8_e4m3fn))
    assert_close(CpuKernels(1, "bfloat16").linear(matrix)(torch.ones(1, 128)).item(), 6.0 * 128)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("format", GATHERED, ids=["whole", "padded"])
def test_gathered_columns_meet_their_inputs_in_every_piece(reference, make_matrix, format, dtype):
    cpu, widths = CpuKernels(2, dtype), [64, 96]
    matrices, x = [make_matrix(70, width, format) for width in widths], torch.randn(200, 160)
    expected = 0
    for matrix, own in zip(matrices, x.split(widths, 1), strict=True):
        inputs, in_order = (
            own[:, matrix.order[0]].contiguous(),
            replace(matrix, order=None, padding=0),
        )
        assert_close(
            reference.linear(matrix)(own), reference.linear(in_order)(inputs), atol=1e-5, rtol=1e-5
        )
        expected += cpu.linear(in_order)(inputs)
    joined = cpu.stack_columns([Packed(cpu.linear(it), *it.shape) for it in matrices])
    for rows in 1, 200:
        assert torch.equal(joined(x[:rows]), expected[:rows])


@every_format
@pytest.mark.parametrize("columns", [1, 139])
def test_matmuls_match_the_reference_for_every_tile_height(
    cpu, reference, make_matrix, format, columns
):
    depth = depth_for(format)
    gate, up = make_matrix(columns, depth, format, biased=True), make_matrix(columns, depth, format)
    x = torch.randn(200, depth)
    for build in lambda k: k.linear(gate), lambda k: k.swiglu(gate, up):
        tuned = build(cpu)
        together = tuned(x)
        assert_close(together, build(reference)(x), atol=1e-5, rtol=1e-5)
        for rows in range(1, 18):
            assert torch.equal(tuned(x[-rows:]), together[-rows:])


@every_format
def test_pieces_match_the_reference_and_no_row_depends_on_the_batch(
    cpu, reference, make_matrix, format
):
    sizes, hidden = (64, 160, 96), depth_for(format)
    ups = [make_matrix(size, hidden, format, biased=True) for size in sizes]
    downs = [make_matrix(139, size, format, biased=True) for size in sizes]

    def joins(k):
        rows, columns = ([Packed(k.linear(it), *it.shape) for it in each] for each in (ups, downs))
        mlp = k.mlp([Packed(k.swiglu(it, it), *it.shape) for it in ups], columns)
        return k.stack_rows(rows), k.stack_columns(columns), mlp

    widths = hidden, sum(sizes), hidden
    for tuned, plain, width in zip(joins(cpu), joins(reference), widths, strict=True):
        x = torch.randn(200, width) / 2  # so that the MLP's sums stay of about unit size
        together = tuned(x)
        assert_close(together, plain(x), atol=1e-5, rtol=1e-5)
        for rows in 1, 2, 11:
            assert torch.equal(tuned(x[-rows:]), together[-rows:])


def test_panels_too_deep_to_cast_first_give_the_same_result(cpu, reference, make_matrix):
    matrix, x = make_matrix(9, 8256, Format("int4", 64, offsets=True)), torch.randn(40, 8256)
    assert_close(cpu.linear(matrix)(x), reference.linear(matrix)(x), atol=1e-5, rtol=1e-5)


@every_format
def test_rows_are_exact_and_zero_outside_the_matrix(cpu, reference, make_matrix, format):
    matrix = make_matrix(150, depth_for(format), format).take(slice(None, None, 2))
    indices = torch.arange(-3, 140, dtype=torch.int32)
    assert torch.equal(cpu.linear(matrix).rows(indices), reference.linear(matrix).rows(indices))


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn], ids=str)
def test_every_byte_widens_exactly(cpu, dtype):
    weight = torch.arange(256).byte().view(dtype)[:, None]
    product = cpu.linear(Matrix(weight, scales=torch.ones(256, 1)))(torch.ones(1, 1))
    assert_close(product, weight.float().T, atol=0, rtol=0, equal_nan=True)


@every_format
def test_values_and_scales_are_read_from_the_allocated_bytes(cpu, reference, make_matrix, format):
    depth = depth_for(format)
    matrices, x = [make_matrix(35, depth, format) for _ in range(4)], torch.randn(3, depth)
    for kernels in cpu, reference:
        size = kernels.matrix_bytes(70, depth, format)
        memory = [torch.zeros(size, dtype=torch.uint8) for _ in range(2)]
        first = kernels.swiglu(*matrices[:2], {size: memory[0]}.pop)
        second = kernels.swiglu(*matrices[2:], {size: memory[1]}.pop)
        assert not torch.equal(first(x), second(x))
        memory[0].copy_(memory[1])
        assert_close(first(x), second(x), atol=1e-6, rtol=0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"scales": None}, "need scales"),
        ({"weight": torch.ones(4, 32)}, "take no scales"),
        ({"weight": torch.ones(4, 32).int()}, "not torch.int32"),
        ({"scales": torch.ones(3, 2)}, "do not cut"),
        ({"scales": torch.ones(4, 4)}, "multiple of 16"),
        ({"offsets": torch.ones(4, 1)}, "same shape"),
        ({"scales": torch.ones(4, 1)}, "share a format"),
    ],
)
def test_parts_that_do_not_fit_together_are_refused(cpu, make_matrix, change, message):
    matrix = make_matrix(4, 32, Format("int8", 16))
    with pytest.raises(ValueError, match=message):
        cpu.swiglu(matrix, replace(matrix, **change))
