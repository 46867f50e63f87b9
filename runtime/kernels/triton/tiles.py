"""Host arithmetic for tile sizes and grids, and the upload of float32 parameters."""

import torch
from torch import Tensor


def cdiv(size: int, tile: int) -> int:
    return -(-size // tile)


def padded(size: int) -> int:
    """The side of a tile that holds `size`: a power of two, and long enough for `tl.dot`."""
    return max(16, 1 << (size - 1).bit_length())


def upload(parameter: Tensor, device: torch.device) -> Tensor:
    """Copy to the device, always: a slice could break the alignment that kernels compile in."""
    return parameter.to(device, torch.float32, copy=True, memory_format=torch.contiguous_format)
