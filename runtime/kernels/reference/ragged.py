"""The sequences of a batch, on the host."""

from collections.abc import Iterator
from itertools import pairwise

from runtime.kernels.interface import Batch


def sequences(batch: Batch) -> Iterator[tuple[int, slice, int]]:
    """Yield each sequence's index, the slice of its tokens, and its cached length."""
    spans = zip(pairwise(batch.starts.tolist()), batch.past.tolist(), strict=True)
    for sequence, ((start, stop), past) in enumerate(spans):
        yield sequence, slice(start, stop), past
