"""Reads slices of a checkpoint's matrices, in the format that `Checkpoint.format` promises."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from runtime.kernels.formats import Format
from runtime.kernels.matrix import Matrix
from runtime.models.checkpoint.checkpoint import Checkpoint
from runtime.models.checkpoint.quantisation.decoding import MAX_VALUES, decode
from runtime.models.checkpoint.quantisation.encoding import unsupported
from runtime.models.checkpoint.quantisation.tensors import (
    QuantisedTensors,
    as_slice,
    quantised_tensors,
    row_view,
)


class MatrixReader:
    """Reads rows or columns of a checkpoint's matrices, contiguous and in memory of their own.

    Modules are named as in `Checkpoint`. Matrices that are left unquantised come in `dtype`.
    """

    def __init__(self, checkpoint: Checkpoint, dtype: torch.dtype) -> None:
        self._checkpoint = checkpoint
        self._dtype = dtype
        self._open: Callable[[Path], Any] | None = None

    def format(self, module: str, columns: range | None = None) -> Format:
        return self._checkpoint.format(module, str(self._dtype).removeprefix("torch."), columns)

    def rows(self, module: str, rows: range | None = None) -> Matrix:
        height, width = self._checkpoint.shape(module)
        return self._read(module, rows or range(height), range(width), biased=True)

    def columns(self, module: str, columns: range) -> Matrix:
        """Read a shard of an output projection. The first has the bias, so the sum adds it once."""
        height, _ = self._checkpoint.shape(module)
        return self._read(module, range(height), columns, biased=columns.start == 0)

    def feeding(self, module: str, down: str, columns: range) -> Matrix:
        """Read the rows of an MLP's gate or up matrix that make these columns of `down`, which
        with act-order are counted in the order of their groups."""
        encoding = self._checkpoint.encodings.get(self._checkpoint.key(down))
        if encoding is None or encoding.order != "sorted":
            return self.rows(module, columns)
        order = self._tensors(down).column_groups().argsort(stable=True)
        return self.rows(module).take(order[as_slice(columns)])

    def check_orders(self, modules: Sequence[str]) -> None:
        """Refuse matrices that are held as one, but whose columns are in unlike orders. GPTQ sorts
        them by their inputs, so those with the same inputs agree."""
        if not self.format(modules[0]).gathered:
            return
        with self.opened():
            first, *others = (self._tensors(module).column_groups() for module in modules)
        for module, groups in zip(modules[1:], others, strict=True):
            if not torch.equal(first, groups):
                raise unsupported(f"act-order in which {modules[0]} and {module} differ in g_idx")

    def view(self, key: str, *index: slice) -> Tensor:
        """Return a slice of any tensor, as stored. It may alias the file's mapping."""
        tensor = self._checkpoint.tensors[key]
        with self.opened():
            assert self._open is not None
            file = self._open(tensor.file)
            if tensor.transposed:
                return file.get_slice(tensor.name)[index[:1] or slice(None)].mT[:, *index[1:]]
            return file.get_slice(tensor.name)[index] if index else file.get_tensor(tensor.name)

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Keep files open, which saves parsing their headers for each of many small reads.
        Otherwise none stays open, so that the pages that were read do not stay resident."""
        if self._open is not None:
            yield
            return
        with ExitStack() as stack:
            stack.callback(setattr, self, "_open", None)
            self._open = cache(lambda path: stack.enter_context(safe_open(path, framework="pt")))
            yield

    def _read(self, module: str, rows: range, columns: range, biased: bool) -> Matrix:
        checkpoint, key = self._checkpoint, self._checkpoint.key(module)
        with self.opened():
            bias = None
            if biased and f"{module}.bias" in checkpoint.tensors:
                bias = _own(self.view(f"{module}.bias", as_slice(rows)), torch.float32)
            if key in checkpoint.encodings:
                return replace(decode(self._tensors(module), rows, columns), bias=bias)
            values = row_view(partial(self.view, key), checkpoint.tensors[key].shape, rows)
            if (held := self.format(module)).element == "int8":
                matrix = _quantize_to_int8(values, columns, bias)
                return replace(matrix, int8_inputs=held.int8_inputs)
            return Matrix(_own(values[:, as_slice(columns)], self._dtype), bias)

    def _tensors(self, module: str) -> QuantisedTensors:
        checkpoint, key = self._checkpoint, self._checkpoint.key(module)
        encoding, shape = checkpoint.encodings[key], checkpoint.shape(module)
        return quantised_tensors(self.view, checkpoint.tensors, key, encoding, shape)


def concatenate(blocks: Sequence[Matrix]) -> Matrix:
    """Stack the rows of matrices that share a format. If their columns are in unlike orders, as
    experts' are, they must be of one height."""
    assert len({block.format for block in blocks}) == 1, "torch would convert the odd ones"

    def joined(parts: list[Tensor | None]) -> Tensor | None:
        present = [part for part in parts if part is not None]
        assert len(present) in (0, len(parts)), "the blocks have a bias all or none"
        return torch.cat(present) if present else None

    order = joined([block.order for block in blocks])
    if order is not None and (order == order[:1]).all():
        order = order[:1]
    assert order is None or len(order) == 1 or len({block.shape for block in blocks}) == 1
    return replace(
        blocks[0],
        weight=torch.cat([block.weight for block in blocks]),
        bias=joined([block.bias for block in blocks]),
        scales=joined([block.scales for block in blocks]),
        offsets=joined([block.offsets for block in blocks]),
        block_scales=joined([block.block_scales for block in blocks]),
        order=order,
    )


def _quantize_to_int8(rows: Tensor, columns: range, bias: Tensor | None) -> Matrix:
    """Quantize with one scale for each whole row, so every cut of columns holds the same model."""
    weight = torch.empty(len(rows), len(columns), dtype=torch.int8)
    scales = torch.empty(len(rows), 1)
    step = max(1, MAX_VALUES // rows.shape[1])
    for start in range(0, len(rows), step):
        run = slice(start, start + step)
        scale = rows[run].abs().amax(1, keepdim=True).float() / 127
        scales[run] = scale.masked_fill_(scale == 0, 1)
        weight[run] = (rows[run, as_slice(columns)] / scale).round_()
    return Matrix(weight, bias, scales)


def _own(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.empty(tensor.shape, dtype=dtype).copy_(tensor)
