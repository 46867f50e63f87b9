"""Turns rows and columns of a stored weight into the `Matrix` that `Encoding.format` promises."""

from collections.abc import Callable

import torch
from torch import Tensor

from runtime.kernels.formats import FP4_BLOCK, GROUP_MULTIPLE
from runtime.kernels.matrix import Matrix
from runtime.models.checkpoint.quantisation.tensors import QuantisedTensors, as_slice

MAX_VALUES = 1 << 20  # that are unpacked at once; a whole output head would take gigabytes


def decode(stored: QuantisedTensors, rows: range, columns: range) -> Matrix:
    """Read a matrix into memory of its own. "Sorted" columns are counted in their groups' order."""
    encoding = stored.encoding
    if encoding.element == "fp4":
        return _decode_fp4(stored, rows, columns)
    held, groups = encoding.format(columns, stored.width), stored.column_groups()
    source, order, zeros = columns, None, None  # `order` picks the held columns from `source`
    if encoding.order == "sorted":
        source, order = range(stored.width), groups.argsort(stable=True)[as_slice(columns)]
    elif held.padding:
        order, zeros = _padded_order(groups[as_slice(columns)], len(columns) + held.padding)
    elif held.gathered:
        order = groups[as_slice(columns)].argsort(stable=True)
    groups = groups[as_slice(source)] if order is None else groups[as_slice(source)][order]

    step = 1 if not held.quantised else held.group or len(groups)
    scales, offsets = stored.scales(rows)[:, groups[::step]].float(), stored.offsets(rows)
    offsets = None if offsets is None else offsets[:, groups[::step]]

    def read(run: range) -> Tensor:
        if order is None and held.bits == 4 and (nibbles := stored.nibbles(run)) is not None:
            return nibbles[:, columns.start // 2 : columns.stop // 2]
        values = stored.values(run, source)
        values = values if order is None else values.index_select(1, order)
        if zeros is not None:
            own = slice(run.start - rows.start, run.stop - rows.start)
            values[:, zeros] = 0 if offsets is None else offsets[own, zeros // step]
        if held.bits != 4:
            return values
        codes = (values + 8).view(torch.uint8)
        return codes[:, 0::2] | codes[:, 1::2] << 4

    weight = _in_runs(read, rows, stored.width)
    if not held.quantised:
        return Matrix((weight.float() - (0 if offsets is None else offsets)) * scales)
    return Matrix(
        weight,
        scales=scales.contiguous(),
        offsets=None if offsets is None else offsets.float().contiguous(),
        int8_inputs=held.int8_inputs,
        fp8_inputs=held.fp8_inputs,
        order=order[None].int() if order is not None and held.gathered else None,
        padding=held.padding,
    )


def _decode_fp4(stored: QuantisedTensors, rows: range, columns: range) -> Matrix:
    first, stop = columns.start // FP4_BLOCK, -(-columns.stop // FP4_BLOCK)
    nibbles = stored.nibbles(rows)
    assert nibbles is not None
    values, blocks = (
        part.clone(memory_format=torch.contiguous_format)
        for part in (
            nibbles[:, first * FP4_BLOCK // 2 : stop * FP4_BLOCK // 2],
            stored.scales(rows)[:, first:stop],
        )
    )
    matrix = Matrix(values, scales=stored.tensor_scales(rows), block_scales=blocks)
    if stored.encoding.format(columns, stored.width).quantised:
        return matrix
    return Matrix(
        matrix.dequantize()[:, columns.start % FP4_BLOCK :][:, : len(columns)].contiguous()
    )


def _padded_order(groups: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """Sort columns by their groups, and begin each group at a multiple of `GROUP_MULTIPLE`.

    Returns the column at each of `width` places, and the places that are padding.
    """
    groups, columns = groups.sort(stable=True)
    gaps = -groups.bincount() % GROUP_MULTIPLE
    places = torch.arange(len(groups)) + (gaps.cumsum(0) - gaps)[groups]
    order = torch.full((width,), -1).index_put_((places,), columns)
    return order.clamp(min=0), (order < 0).nonzero()[:, 0]


def _in_runs(read: Callable[[range], Tensor], rows: range, width: int) -> Tensor:
    """Read a few rows at a time into one tensor."""
    step, whole = max(1, MAX_VALUES // width), None
    for start in range(0, len(rows), step):
        part = read(rows[start : start + step])
        whole = part.new_empty(len(rows), part.shape[1]) if whole is None else whole
        whole[start : start + step] = part
    assert whole is not None
    return whole
