from dataclasses import replace
from itertools import accumulate

import pytest
import torch

from devtools.models.matrices import as_fp4, gathered
from runtime.kernels.cpu import CpuKernels
from runtime.kernels.interface import Batch
from runtime.kernels.matrix import ELEMENTS, Matrix
from runtime.kernels.reference import ReferenceKernels


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=[1, 2], ids=["1 thread", "2 threads"])
def cpu(request):
    return CpuKernels(request.param)


@pytest.fixture
def reference():
    return ReferenceKernels()


@pytest.fixture
def make_matrix():
    def make(rows, columns, format, biased=False, runs=1):
        """Every stored value occurs, and a product with unit inputs is of about unit size."""
        if format.element == "fp4":
            return as_fp4(make(rows, columns, replace(format, element="int4"), biased))
        if format.gathered:
            in_order = replace(format, gathered=False, padding=0)
            matrix = make(rows, columns + format.padding, in_order, biased)
            return gathered(matrix, format.padding, runs)
        dtype = {element: dtype for dtype, element in ELEMENTS.items()}[format.element]
        bias = torch.randn(rows) if biased else None
        if not format.quantised:
            return Matrix((torch.randn(rows, columns) / columns**0.5).to(dtype), bias)
        stored = torch.randint(256, (rows, columns * format.bits // 8), dtype=torch.uint8)
        if format.element == "fp8":
            stored[stored & 0x7F == 0x7F] = 1  # not NaN
        size, shape = 5 if format.bits == 4 else 100, (rows, format.groups(columns))
        scales = (0.5 + torch.rand(shape)) / (size * columns**0.5)
        offsets = size * (torch.rand(shape) - 0.5) if format.offsets else None
        return Matrix(stored.view(dtype), bias, scales, offsets, format.int8_inputs)

    return make


@pytest.fixture
def make_batch():
    def make(counts, past, *, pages=None, slots=None, captures=None, rotary=0):
        tokens = sum(counts)
        angles = 6 * torch.rand(tokens, rotary // 2)
        return Batch(
            starts=torch.tensor([0, *accumulate(counts)], dtype=torch.int32),
            past=torch.tensor(past, dtype=torch.int32),
            pages=torch.tensor(pages or [[]] * len(counts), dtype=torch.int32),
            slots=torch.tensor(slots or [0] * len(counts), dtype=torch.int32),
            captures=torch.tensor(
                [(captures or {}).get(token, -1) for token in range(tokens)], dtype=torch.int32
            ),
            cos=angles.cos(),
            sin=angles.sin(),
            longest=max(counts),
        )

    return make
