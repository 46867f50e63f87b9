"""Random matrices in fp4 and with gathered columns, for the tests of every kernel back end."""

from dataclasses import replace

import torch

from runtime.kernels.formats import FP4_BLOCK
from runtime.kernels.matrix import Matrix


def as_fp4(matrix: Matrix) -> Matrix:
    """Read int4 values with one scale for each row as fp4, under every positive block scale."""
    assert matrix.scales is not None
    rows, columns = matrix.shape
    blocks = torch.randint(127, (rows, columns // FP4_BLOCK), dtype=torch.uint8)
    return replace(
        matrix, scales=matrix.scales / 100, block_scales=blocks.view(torch.float8_e4m3fn)
    )


def gathered(matrix: Matrix, padding: int = 0, runs: int = 1) -> Matrix:
    """Give each of `runs` of rows an order of its own, which depends only on the shape."""
    generator, columns = torch.Generator().manual_seed(0), matrix.shape[1]
    orders = [torch.randperm(columns, generator=generator) for _ in range(runs)]
    return replace(matrix, order=(torch.stack(orders) % (columns - padding)).int(), padding=padding)
