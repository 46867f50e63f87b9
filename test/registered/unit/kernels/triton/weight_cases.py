"""Quantised products and experts against the reference, in the manner of `cases`."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from cases import REFERENCE, assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from devtools.models.matrices import as_fp4, gathered
from runtime.kernels.formats import Format
from runtime.kernels.interface import ExpertParams, Packed
from runtime.kernels.matrix import Matrix

FORMATS = {
    "int8": Format("int8"),
    "int8 with offsets": Format("int8", None, True),
    "int8 in groups": Format("int8", 48),
    "int4": Format("int4"),
    "int4 in groups": Format("int4", 128),
    "int4 in groups with offsets": Format("int4", 32, True),
    "fp8": Format("fp8"),
    "fp8 in groups": Format("fp8", 128),
    "fp8 with offsets": Format("fp8", 16, True),
    "fp4": Format("fp4"),
}


def random_matrix(rows, columns, format, bias=False, runs=1):
    """Every byte value turns up but fp8's NaN, and a product's outputs are about 1."""
    if format.element == "fp4":
        return as_fp4(random_matrix(rows, columns, Format("int4"), bias))
    if format.gathered:
        in_order = replace(format, gathered=False, padding=0)
        matrix = random_matrix(rows, columns + format.padding, in_order, bias)
        return gathered(matrix, format.padding, runs)
    biases = torch.randn(rows) if bias else None
    if not format.quantised:
        return Matrix((torch.randn(rows, columns) / columns**0.5).bfloat16(), biases)
    weight = torch.randint(256, (rows, columns * format.bits // 8), dtype=torch.uint8)
    if format.element == "fp8":
        weight = weight.where(weight & 127 != 127, 0).view(torch.float8_e4m3fn)
    elif format.element == "int8":
        weight = weight.view(torch.int8)
    shape = rows, format.groups(columns)
    scales = (0.5 + torch.rand(shape)) / (5 if format.bits == 4 else 80) / columns**0.5
    offsets = torch.randint(-8, 8, shape).float() if format.offsets else None
    return Matrix(weight, biases, scales, offsets)


class Memory:
    """An `Allocate` that may be called once, for a size known beforehand."""

    def __init__(self, size, device):
        self.bytes = torch.zeros(size, dtype=torch.uint8, device=device)
        self._taken = False

    def __call__(self, size):
        assert size == len(self.bytes) and not self._taken
        self._taken = True
        return self.bytes

    def check_holds_all(self, run):
        """A flip overwrites the arena, and then puts it back."""
        before, saved = run(), self.bytes.clone()
        self.bytes.zero_()
        assert not run().any()
        self.bytes.copy_(saved)
        assert torch.equal(run(), before)


def quantised(kernels, device, format, tokens, rows=70, columns=384):
    torch.manual_seed(0)
    dtype = kernels.activations
    gate, up = random_matrix(rows, columns, format, bias=True), random_matrix(rows, columns, format)
    memory = Memory(kernels.matrix_bytes(rows, columns, format), device)
    linear, swiglu = kernels.linear(up, memory), kernels.swiglu(gate, up)
    for count in tokens:
        x = torch.randn(count, columns).to(dtype)
        actual = linear(x.to(device))
        assert actual.dtype == dtype and actual.is_contiguous()
        assert_close(actual, REFERENCE.linear(up)(x.float()), dtype)
        assert_close(swiglu(x.to(device)), REFERENCE.swiglu(gate, up)(x.float()), dtype)
    indices = torch.tensor([-1, 0, 7, rows - 1, rows, 3, 3, 2, 1], dtype=torch.int32)
    look_up = partial(linear.rows, indices.to(device))
    assert torch.equal(look_up().cpu(), REFERENCE.linear(up).rows(indices))
    memory.check_holds_all(look_up)


def pieces(kernels, device, formats):
    """Three pieces against one matrix of all their values."""
    torch.manual_seed(0)
    dtype, sizes, hidden = kernels.activations, (32, 96, 64), 96
    formats = list(zip(sizes, formats, strict=True))
    ups = [random_matrix(size, hidden, format, bias=True) for size, format in formats]
    downs = [random_matrix(hidden, size, format, bias=True) for size, format in formats]
    up = Matrix(torch.cat([it.dequantize() for it in ups]), torch.cat([it.bias for it in ups]))
    down = Matrix(torch.cat([it.dequantize() for it in downs], 1), sum(it.bias for it in downs))
    rows, columns = ([Packed(kernels.linear(m), *m.shape) for m in each] for each in (ups, downs))
    swiglus = [Packed(kernels.swiglu(it, it), *it.shape) for it in ups]
    stacked, summed = kernels.stack_rows(rows), kernels.stack_columns(columns)
    for count in 1, 5:
        x, wide = (torch.randn(count, width).to(dtype) for width in (hidden, sum(sizes)))
        assert_close(stacked(x.to(device)), REFERENCE.linear(up)(x.float()), dtype)
        assert_close(summed(wide.to(device)), REFERENCE.linear(down)(wide.float()), dtype)
        expected = REFERENCE.linear(down)(REFERENCE.swiglu(up, up)(x.float()))
        assert_close(kernels.mlp(swiglus, columns)(x.to(device)), expected, dtype)
    indices = torch.tensor([-1, 0, 31, 32, 127, 128, 191, 192], dtype=torch.int32)
    assert_close(stacked.rows(indices.to(device)), REFERENCE.linear(up).rows(indices), dtype)


class AlignedProducts(TorchDispatchMode):
    """Counts the outputs that torch's matmuls write in rows which begin and end on 16 bytes."""

    outputs = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        out = operation(*args, **(kwargs or {}))
        if operation.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm):
            sizes = out.shape[1], out.stride(0), out.storage_offset()
            self.outputs += out.shape[1] * all(size * out.itemsize % 16 == 0 for size in sizes)
        return out


def uneven_shards(kernels, device):
    """A GDN head of the 27B model has 1,030 projections: one alone, and four beside it."""
    torch.manual_seed(0)
    dtype = kernels.activations
    matrices = random_matrix(1030, 16, _PLAIN, bias=True), random_matrix(4120, 16, _PLAIN)
    parts, x = [Packed(kernels.linear(it), *it.shape) for it in matrices], torch.randn(64, 16)
    for count, outputs in (1, 1024), (2, 1024 + 4120):
        with AlignedProducts() as aligned:
            actual = kernels.stack_rows(parts[:count])(x.to(device, dtype))
        expected = [REFERENCE.linear(it)(x.to(dtype).float()) for it in matrices[:count]]
        assert_close(actual, torch.cat(expected, 1), dtype)
        assert actual.is_contiguous() and aligned.outputs == outputs


def act_order(kernels, device):
    torch.manual_seed(0)
    dtype, formats = (
        kernels.activations,
        [Format("int4", 16, True, gathered=True, padding=48), Format("int8", 16, gathered=True)],
    )
    matrices = [random_matrix(9, 32, format) for format in formats]
    sizes = [kernels.matrix_bytes(9, 32, format) for format in formats]
    ops = [
        kernels.linear(it, Memory(size, device)) for it, size in zip(matrices, sizes, strict=True)
    ]
    x = torch.randn(3, 64).to(dtype)
    expected = x.float() @ torch.cat([it.dequantize() for it in matrices], 1).T
    assert_close(
        kernels.stack_columns([Packed(op, 9, 32) for op in ops])(x.to(device)), expected, dtype
    )


def every_fp8_value(kernels, device):
    weight = torch.arange(256, dtype=torch.uint8)[:, None].repeat(1, 16).view(torch.float8_e4m3fn)
    linear = kernels.linear(Matrix(weight, scales=torch.ones(256, 1)))
    x = torch.eye(1, 16, dtype=kernels.activations, device=device)
    actual, expected = linear(x)[0].cpu().float(), weight[:, 0].float()
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def experts(
    kernels,
    device,
    format,
    tokens,
    *,
    total=6,
    own=range(1, 5),
    top_k=2,
    renormalise=True,
    hidden=96,
    columns=96,
    steer=None,
):
    torch.manual_seed(0)
    dtype, params = kernels.activations, ExpertParams(total, own, top_k, renormalise)
    gate, up = (random_matrix(len(own) * columns, hidden, format, runs=len(own)) for _ in range(2))
    down = random_matrix(len(own) * hidden, columns, format, runs=len(own))
    memory = Memory(kernels.expert_bytes(len(own), columns, hidden, format), device)
    tested = kernels.experts(params, gate, up, down, memory)
    reference = REFERENCE.experts(params, gate, up, down)
    for count in tokens:
        # Halves make many ties. The last column is a shared expert's gate, which must not count.
        x = torch.randn(count, hidden).to(dtype)
        logits = (2 * torch.randn(count, total + 1)).round().to(dtype) / 2
        logits[:, total] = 9
        logits[0, own.start] += 4  # so that a lone token has something to compute
        if steer:
            steer(logits)
        run = partial(tested, x.to(device), logits.to(device))
        actual, expected = run(), reference(x.float(), logits.float())
        assert actual.dtype == dtype and expected.any()
        assert_close(actual, expected, dtype)
    if not steer:
        memory.check_holds_all(partial(tested, x[:1].to(device), logits[:1].to(device)))


def gelu(kernels, device):
    """Every kernel that applies it, and experts whose shares have scales."""
    torch.manual_seed(0)
    dtype = kernels.activations
    rounded = replace(random_matrix(9, 32, Format("int8")), int8_inputs=True)
    for matrix, tokens in (
        (random_matrix(9, 32, _PLAIN), 2),
        (rounded, 2),
        (rounded, 33),
        (random_matrix(2, 1024, Format("int8")), 1),  # whose columns are split
    ):
        # Whole levels, which rounding to int8 leaves as they are.
        x = torch.randint(-127, 128, (tokens, matrix.shape[1])).index_fill(1, torch.tensor(0), 127)
        actual = kernels.geglu(matrix, matrix)((x / 64).to(device, dtype))
        assert_close(actual, REFERENCE.geglu(matrix, matrix)(x / 64), dtype)
    params = ExpertParams(4, range(1, 4), 2, True, "gelu", scales=torch.randn(4))
    matrices = [random_matrix(3 * 24, 24, _PLAIN) for _ in range(3)]
    x, logits = torch.randn(3, 24).to(dtype), torch.randn(3, 4).to(dtype)
    actual = kernels.experts(params, *matrices)(x.to(device), logits.to(device))
    assert_close(actual, REFERENCE.experts(params, *matrices)(x.float(), logits.float()), dtype)


def unchosen_experts(kernels, device):
    """Only expert 1 is sound."""
    torch.manual_seed(0)
    dtype, params = kernels.activations, ExpertParams(4, range(3), 1, False)
    matrices = [random_matrix(3 * 24, 24, Format("bfloat16")) for _ in range(3)]
    for matrix in matrices:
        matrix.weight[:24] = matrix.weight[48:] = torch.nan
    x, logits = torch.randn(3, 24).to(dtype), torch.eye(4, dtype=dtype)[[1, 3, 1]]
    actual = kernels.experts(params, *matrices)(x.to(device), logits.to(device))
    assert actual.isfinite().all() and not actual[1].any()
    assert_close(actual, REFERENCE.experts(params, *matrices)(x.float(), logits.float()), dtype)


def misfits(kernels, device):
    """Each would give a result, and a wrong one."""
    plain, biased = (random_matrix(16, 16, _PLAIN, bias) for bias in (False, True))
    with pytest.raises(ValueError, match="biases are not supported"):
        kernels.experts(ExpertParams(1, range(1), 1, True), plain, plain, biased)
    with pytest.raises(ValueError, match=r"gate is \[16, 16\] but up is \[14, 16\]"):
        kernels.swiglu(plain, plain.take(slice(14)))


def _crowd(logits):
    logits[:, 2] += 8


def _spoil(logits):
    logits[0, 1:] = -torch.inf
    logits[1, 3] = torch.nan
    logits[2, 2] = torch.inf


def _quantised(name, tokens, **options):
    return partial(quantised, format=FORMATS[name], tokens=tokens, **options)


def _experts(format, tokens, **options):
    return partial(experts, format=format, tokens=tokens, **options)


_PLAIN, _SMALL = Format("bfloat16"), {"hidden": 24, "columns": 20}

CASES = {
    "quantised: int8, split columns": _quantised("int8", [2], rows=9, columns=1100),
    "quantised: int4, groups and offsets": _quantised(
        "int4 in groups with offsets", [34], columns=96
    ),
    "quantised: fp4": _quantised("fp4", [2, 34], rows=9, columns=272),
    "quantised: every fp8 value": every_fp8_value,
    "pieces: unquantised": partial(pieces, formats=[_PLAIN] * 3),
    "pieces: uneven shards": uneven_shards,
    "pieces: of three formats": partial(
        pieces, formats=[Format("int8"), _PLAIN, Format("int4", 32)]
    ),
    "experts: decode, int4": _experts(Format("int4", 32, True), [1], hidden=32, columns=64),
    "pieces: with act-order": act_order,
    "experts: with act-order": _experts(
        Format("int4", 16, gathered=True), [3], hidden=32, columns=48
    ),
    "experts: one takes several tiles": _experts(
        _PLAIN, [19], renormalise=False, steer=_crowd, **_SMALL
    ),
    "experts: logits that are not finite": _experts(
        _PLAIN, [4], total=4, own=range(4), steer=_spoil, **_SMALL
    ),
    "gelu": gelu,
    "experts: unchosen": unchosen_experts,
    "matrices that do not fit together": misfits,
}

MATRIX = {
    **{f"quantised: {name}, every tiling": _quantised(name, [1, 33, 193]) for name in FORMATS},
    **{
        f"experts: {name}, both tilings": _experts(
            replace(format, group=format.group and min(format.group, 48)), [1, 100]
        )
        for name, format in ({"16 bits": _PLAIN} | FORMATS).items()
    },
    "quantised: int4, split columns": _quantised("int4 in groups", [1, 33], rows=9, columns=1664),
    "quantised: int4, an odd number of bytes": _quantised("int4", [3], rows=9, columns=22),
    "experts: more pairs than the sort takes at once": _experts(
        _PLAIN, [130], total=20, own=range(17, 20), top_k=10, **_SMALL
    ),
    "experts: 512 of them": _experts(
        Format("fp8"), [5], total=512, own=range(32, 96), top_k=10, **_SMALL
    ),
}
