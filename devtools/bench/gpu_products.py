"""Times products and experts in each weight format: `python -m devtools.bench.gpu_products`."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch

from devtools.bench.gpu_kernels import activation_type, microseconds
from devtools.rigs.gpu import check_device, rehearsing
from runtime.kernels.formats import Format
from runtime.kernels.interface import ExpertParams
from runtime.kernels.matrix import Matrix
from runtime.kernels.triton import TritonKernels

FORMATS = {
    "16 bits": Format("bfloat16"),
    "int8": Format("int8"),
    "w8a8": Format("int8", int8_inputs=True),
    "int4, groups of 128": Format("int4", 128),
    "fp8, groups of 128": Format("fp8", 128),
    "fp8, and its activations": Format("fp8", 128, fp8_inputs=True),
}


@dataclass(frozen=True)
class Sizes:
    """The matmuls to time: by default, the 27B model's down projection and 256 experts."""

    rows: int = 5120
    columns: int = 17408
    experts: int = 256
    top_k: int = 8
    expert_hidden: int = 2048
    expert_columns: int = 512
    tokens: tuple[int, ...] = (1, 32, 2048)


FULL = Sizes()
TOY = Sizes(8, 32, 2, 1, 16, 16, (1,))


def _matrix(rows: int, columns: int, format: Format, device: torch.device) -> Matrix:
    if not format.quantised:
        return Matrix(torch.randn(rows, columns, device=device, dtype=torch.bfloat16) / 100)
    dtype = {"int8": torch.int8, "int4": torch.uint8, "fp8": torch.float8_e4m3fn}[format.element]
    shape = rows, columns * format.bits // 8
    weight = torch.randint(127, shape, dtype=torch.uint8, device=device).view(dtype)
    scales = torch.full((rows, format.groups(columns)), 1e-4, device=device)
    return Matrix(
        weight, scales=scales, int8_inputs=format.int8_inputs, fp8_inputs=format.fp8_inputs
    )


def _trials(
    device: torch.device, sizes: Sizes, format: Format
) -> Iterator[tuple[str, int, int, Callable[[], object]]]:
    """What runs, its tokens, the bytes of weights that it needs, and the run."""
    kernels = TritonKernels(device, activation_type(device))
    random = partial(torch.randn, device=device, dtype=kernels.activations)
    linear = kernels.linear(_matrix(sizes.rows, sizes.columns, format, device))
    size = kernels.matrix_bytes(sizes.rows, sizes.columns, format)
    for tokens in sizes.tokens:
        yield "product", tokens, size, partial(linear, random(tokens, sizes.columns))

    count, hidden, columns = sizes.experts, sizes.expert_hidden, sizes.expert_columns
    up = _matrix(count * columns, hidden, format, device)
    down = _matrix(count * hidden, columns, format, device)
    experts = kernels.experts(ExpertParams(count, range(count), sizes.top_k, True), up, up, down)
    for tokens in sizes.tokens:
        logits = random(tokens, count)
        chosen = len(logits.topk(sizes.top_k).indices.unique())
        size = kernels.expert_bytes(chosen, columns, hidden, format)
        yield "experts", tokens, size, partial(experts, random(tokens, hidden), logits)


def report(device: torch.device, sizes: Sizes = FULL) -> Iterator[str]:
    """The lines of a Markdown table. The 16-bit product is torch's, and the one to compare with."""
    yield "| kernel | weights | tokens | microseconds | GB/s of weights |"
    yield "|---|---|---|---|---|"
    for name, format in FORMATS.items():
        for what, tokens, size, run in _trials(device, sizes, format):
            cost = microseconds(run, device)
            yield f"| {what} | {name} | {tokens} | {cost:,.1f} | {size / cost / 1e3:,.0f} |"


if __name__ == "__main__":
    for line in report(check_device(), TOY if rehearsing() else FULL):
        print(line)
