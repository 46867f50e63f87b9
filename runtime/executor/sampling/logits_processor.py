import zlib
from itertools import accumulate, count

import numpy as np
import torch
from torch import Tensor

from runtime.devices.interface import Device
from runtime.devices.staging import UploadBuffer
from runtime.executor.logits_state import LogitsAdjustments, Terms
from runtime.executor.work import Chunk

_ALIGN = 16
_LARGEST = 1e30  # of a penalized logit, so that no temperature makes it infinite


class LogitsProcessor:
    """Applies logit bias, penalties and grammar masks to a rank's part of the logits.

    Only a step with such a row comes here, and it takes one more upload: per row, a bit for each
    token of the rank's part for a repetition penalty and another for a grammar, and 12 bytes for
    each token that is biased or that the reply has used. A rank has one, for both layouts.
    """

    def __init__(self, device: Device, size: int) -> None:
        """`size` is the model's vocabulary."""
        self._device = device
        self._size = size
        self._bit_values = (1 << torch.arange(8, dtype=torch.uint8)).to(device.target)
        # Each is over twice the last. The outgrown ones stay, as a copy may still be using them.
        self._uploads: list[UploadBuffer] = []

    def process(self, logits: Tensor, own: range, chunks: list[Chunk]) -> Tensor:
        """Return the processed logits [the chunks' draws, own]. The input stays as it is."""
        adjustments, allowed = self._adjustments(chunks), _masks(chunks)
        samplings = [chunk.sequence.sampling for chunk in chunks for _ in range(chunk.draws)]
        factors = []
        repeated = {row: it.repeated for row, it in adjustments.items() if it.repeated is not None}
        for row in repeated:
            factor = samplings[row].repetition_penalty
            factors.append(min(max(factor, 1 / _LARGEST), _LARGEST))
        bias, repetition, penalties, masks = self._upload(
            _flatten({row: it.bias for row, it in adjustments.items()}, own),
            [*_stack(repeated, own), np.array(factors, np.float32)],
            _flatten({row: it.penalties for row, it in adjustments.items()}, own),
            _stack(allowed, own),
        )

        if bias or repetition or penalties or masks:
            logits = logits.clone(memory_format=torch.contiguous_format)
        if bias:
            logits.view(-1).index_add_(0, *bias)
        if repetition:
            rows, bits, by = repetition
            plain, by = logits.index_select(0, rows), by[:, None]
            lowered = torch.where(plain < 0, plain * by, plain / by).clamp_(-_LARGEST, _LARGEST)
            logits.index_copy_(0, rows, torch.where(self._unpack(bits, own), lowered, plain))
        if penalties:
            logits.view(-1).index_add_(0, *penalties)
        if masks:
            rows, bits = masks
            kept = torch.where(self._unpack(bits, own), logits.index_select(0, rows), -torch.inf)
            logits.index_copy_(0, rows, kept)
        return logits

    def _adjustments(self, chunks: list[Chunk]) -> dict[int, LogitsAdjustments]:
        """Collect the sequences' adjustments, by draw."""
        adjustments, end = {}, 0
        for chunk in chunks:
            first, end = end, end + chunk.draws
            if (state := chunk.sequence.logits_state) is None:
                continue
            assert chunk.output_index is not None
            for row, index in zip(range(first, end), count(chunk.output_index)):
                if row > first:
                    state = state.after(chunk.tokens[row - end])
                adjustments[row] = state.adjustments(index, self._size)
        return adjustments

    def _unpack(self, bits: Tensor, own: range) -> Tensor:
        unpacked = (bits[..., None] & self._bit_values).flatten(1)
        return unpacked.narrow(1, own.start % 8, len(own)).bool()

    def _upload(self, *groups: list[np.ndarray]) -> list[list[Tensor]]:
        """Upload all the arrays in one copy. A group with an empty array comes back empty."""
        wanted = [group if all(each.size for each in group) else [] for group in groups]
        arrays = [each for group in wanted for each in group]
        if not arrays:
            return [[] for _ in groups]
        *starts, total = 0, *accumulate(-(-each.nbytes // _ALIGN) * _ALIGN for each in arrays)
        if not self._uploads or total > len(self._uploads[-1].buffer):
            self._uploads.append(UploadBuffer(self._device, 2 * total))
        uploads, tensors = self._uploads[-1], []
        host = uploads.open()
        for start, each in zip(starts, arrays, strict=True):
            span = slice(start, start + each.nbytes)
            host[span] = each.reshape(-1).view(np.uint8)
            dtype = getattr(torch, each.dtype.name)
            tensors.append(uploads.buffer[span].view(dtype).view(each.shape))
        uploads.send(total)
        return [[tensors.pop(0) for _ in group] for group in wanted]


def _masks(chunks: list[Chunk]) -> dict[int, np.ndarray]:
    """Return, by draw, the bits of the tokens that a grammar allows."""
    firsts = accumulate((chunk.draws for chunk in chunks), initial=0)
    return {
        row: np.frombuffer(zlib.decompress(mask), np.uint8)
        for first, chunk in zip(firsts, chunks, strict=False)
        for row, mask in enumerate(chunk.masks, first)
    }


def _flatten(terms: dict[int, list[Terms]], own: range) -> list[np.ndarray]:
    """Return places in the flattened logits, and what to add there."""
    places, amounts = [np.empty(0, np.int64)], [np.empty(0)]
    for row, parts in terms.items():
        for tokens, values in parts:
            mine = (tokens >= own.start) & (tokens < own.stop)
            places.append(tokens[mine] + (row * len(own) - own.start))
            amounts.append(values[mine])
    return [np.concatenate(places), np.concatenate(amounts, dtype=np.float32)]


def _stack(sets: dict[int, np.ndarray], own: range) -> list[np.ndarray]:
    """Return the rows, and for each the bytes that cover this rank's tokens."""
    span = slice(own.start // 8, -(-own.stop // 8)) if own else slice(0)
    return [np.array(list(sets), np.int64), np.array([bits[span] for bits in sets.values()])]
