"""Time the CPU kernels: `python -m devtools.bench.kernels [SUITE ...]`.

Each case cycles through more layers than the caches hold, as a model does, and reports the best
of several rounds.
"""

import argparse
import math
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch

from runtime.kernels.cpu import CpuKernels
from runtime.kernels.formats import Format
from runtime.kernels.interface import AttentionParams, Batch, ExpertParams, GdnParams, Kernels
from runtime.kernels.matrix import ELEMENTS, Matrix

_COLD_BYTES = 128 << 20
_PAGE_SIZE = 16
_FORMATS = Format("bfloat16"), Format("int8"), Format("int4", 128), Format("fp8", 128)
_W8A8 = Format("int8", int8_inputs=True)

# A name, one call for each layer, and the bytes and FLOPs of a call.
Case = tuple[str, Sequence[Callable[[], object]], int, int]


def linear(kernels: Kernels) -> Iterator[Case]:
    for columns, depth in (960, 576), (576, 1536), (3584, 1024), (1024, 3584):
        matrix = Matrix(torch.randn(columns, depth).bfloat16())
        size = matrix.weight.nbytes
        layers = [kernels.linear(matrix) for _ in range(_COLD_BYTES // size)]
        for rows in 1, 2, 4, 8, 16, 32, 256:
            x = torch.randn(rows, depth)
            calls = [partial(layer, x) for layer in layers[: None if rows < 256 else 6]]
            yield f"{columns}x{depth}, {rows} rows", calls, size, 2 * rows * columns * depth


def formats(kernels: Kernels) -> Iterator[Case]:
    columns, depth = 1536, 1024
    for format in *_FORMATS, _W8A8:
        name = "w8a8" if format.int8_inputs else format.element
        matrix, size = _matrix(columns, depth, format), format.nbytes(columns, depth)
        layers = [kernels.linear(matrix) for _ in range(_COLD_BYTES // size)]
        for rows in 1, 2, 4, 8, 16, 256:
            x = torch.randn(rows, depth)
            calls = [partial(layer, x) for layer in layers[: None if rows < 256 else 6]]
            yield f"{name}, {rows} rows", calls, size, 2 * rows * columns * depth


def experts(kernels: Kernels) -> Iterator[Case]:
    total, top_k, columns, hidden = 64, 8, 512, 2048
    params = ExpertParams(total, range(total), top_k, renormalise=True)
    for format in _FORMATS:
        gate = _matrix(total * columns, hidden, format)
        layer = kernels.experts(params, gate, gate, _matrix(total * hidden, columns, format))
        for tokens in 1, 16, 256:
            x = torch.randn(tokens, hidden)
            routes = torch.randn(max(1, 16 // tokens), tokens, total)
            chosen = sum(len(each.topk(top_k).indices.unique()) for each in routes) // len(routes)
            size = kernels.expert_bytes(chosen, columns, hidden, format)
            flops = 6 * tokens * top_k * columns * hidden
            calls = [partial(layer, x, logits) for logits in routes]
            yield f"{format.element}, {tokens} tokens", calls, size, flops


def attention(kernels: Kernels) -> Iterator[Case]:
    for heads, group, dim in (3, 3, 64), (2, 4, 256):
        params = AttentionParams(group, gated=False, q_norm=None, k_norm=None, eps=1e-6)
        for sequences, count, past in (1, 1, 1023), (16, 1, 95), (1, 64, 0), (1, 256, 768):
            batch = _batch(sequences, count, past, dim)
            size = 2 * sequences * heads * (past + count) * dim * 2
            layers = _COLD_BYTES // size if count == 1 else 3
            pool = torch.randn(heads, 2, _PAGE_SIZE, dim).bfloat16()
            pool = pool.repeat(batch.pages.numel(), layers, 1, 1, 1, 1)
            x = torch.randn(sequences * count, heads * (group + 2) * dim)
            calls = [
                partial(kernels.attention(params, *layer.unbind(2)), x, batch)
                for layer in pool.unbind(1)
            ]
            flops = 2 * len(x) * heads * group * dim * (2 * past + count + 1)
            name = f"{heads}x{group}x{dim}, {sequences}x{count} after {past}"
            yield name, calls, size, flops


def gdn(kernels: Kernels) -> Iterator[Case]:
    heads, dim = 16, 128
    rates, biases = torch.full((heads, 1), 0.01), torch.zeros(heads, 1)
    params = GdnParams(torch.randn(heads, 4, 3 * dim), rates, biases, torch.ones(dim), 1e-6)
    for sequences, count in (1, 1), (16, 1), (1, 256):
        batch, size = _batch(sequences, count, 1, 0), sequences * heads * dim * dim * 4
        x, calls = torch.randn(sequences * count, heads * (4 * dim + 2)), []
        for _ in range(_COLD_BYTES // size if count == 1 else 3):
            recurrent = torch.zeros(sequences, heads, 1, dim, dim)
            conv = torch.zeros(sequences, heads, 3, 3 * dim)
            calls.append(partial(kernels.gdn(params, recurrent, conv), x, batch))
        yield f"{heads}x{dim}, {sequences}x{count}", calls, 2 * size, 7 * len(x) * heads * dim * dim


def calls(kernels: Kernels) -> Iterator[Case]:
    """Operations too small to cost anything but their call."""
    x, keys = torch.zeros(1, 24), torch.zeros(1, 1, _PAGE_SIZE, 8)
    mixer = kernels.attention(AttentionParams(1, False, None, None, 1e-6), keys, keys)
    yield "linear", [partial(kernels.linear(Matrix(x)), x)] * 1000, 0, 0
    yield "norm", [partial(kernels.norm(x[0], 1e-6), x, x)] * 1000, 0, 0
    yield "attention", [partial(mixer, x, _batch(1, 1, 0, 8))] * 1000, 0, 0


def _matrix(rows: int, columns: int, format: Format) -> Matrix:
    dtype = {element: dtype for dtype, element in ELEMENTS.items()}[format.element]
    scales = torch.ones(rows, format.groups(columns)) if format.quantised else None
    stored = torch.full((rows, columns * format.bits // 8), 0x3C, dtype=torch.uint8)
    return Matrix(stored.view(dtype), scales=scales, int8_inputs=format.int8_inputs)


def _batch(sequences: int, count: int, past: int, rotary: int) -> Batch:
    tokens, pages = sequences * count, math.ceil((past + count) / _PAGE_SIZE)
    angles = torch.rand(tokens, rotary // 2)
    return Batch(
        starts=torch.arange(0, tokens + 1, count).int(),
        past=torch.full((sequences,), past).int(),
        pages=torch.randperm(sequences * pages).view(sequences, pages).int(),
        slots=torch.arange(sequences).int(),
        captures=torch.full((tokens,), -1).int(),
        cos=angles.cos(),
        sin=angles.sin(),
        longest=count,
    )


def seconds_per_call(layers: Sequence[Callable[[], object]]) -> float:
    start = time.perf_counter()
    for layer in layers:
        layer()
    return (time.perf_counter() - start) / len(layers)


def main() -> None:
    suites = {suite.__name__: suite for suite in (linear, formats, experts, attention, gdn, calls)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", default=list(suites), help=", ".join(suites))
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
    args = parser.parse_args()
    if unknown := set(args.suites) - set(suites):
        parser.error(
            f"no suite named {', '.join(sorted(unknown))}; choose from {', '.join(suites)}"
        )
    torch.set_num_threads(1)
    print(f"{'':44}{'us':>10}{'GB/s':>8}{'GFLOP/s':>9}")
    for suite in args.suites:
        for name, layers, size, flops in suites[suite](CpuKernels(args.threads, args.dtype)):
            best = min(seconds_per_call(layers) for _ in range(args.rounds))
            rates = f"{size / best / 1e9:8.1f}{flops / best / 1e9:9.1f}" if size else ""
            print(f"{suite:10}{name:34}{best * 1e6:10.1f}{rates}")


if __name__ == "__main__":
    main()
