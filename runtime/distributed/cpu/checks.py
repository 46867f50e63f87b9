"""What a collective checks before it hands bare addresses to compiled code."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def check_summable(x: Tensor) -> None:
    if x.dtype is not torch.float32 or not x.is_contiguous() or not x.is_cpu:
        raise ValueError("all_reduce needs a contiguous float32 tensor on the CPU")


def check_on_cpu(call: str, *tensors: Tensor) -> None:
    for x in tensors:
        if not x.is_cpu:
            raise ValueError(f"{call} needs tensors on the CPU")


def check_counts(table: NDArray[np.int64]) -> NDArray[np.int64]:
    """Check what each rank sends and expects, [rank, 2, peer]; return bytes [sender, receiver]."""
    sent, expected = table[:, 0], table[:, 1].T
    if (sent != expected).any():
        sender, receiver = np.argwhere(sent != expected)[0]
        raise ValueError(
            f"rank {sender} sends {sent[sender, receiver]} bytes to rank {receiver}, "
            f"which expects {expected[sender, receiver]}"
        )
    return sent
