"""Compiles what the real launch code asks for, with no GPU:

    compile_ahead.py 86 bfloat16 dense sample

Steps run on meta tensors, which also refuse any read by the host. Prints JSON: for each part,
each kernel's compiled variants, with the resources that they use.
"""

import json
import re
import subprocess
import sys
from collections import defaultdict
from dataclasses import replace
from functools import partial
from tempfile import NamedTemporaryFile

import torch
import triton
from cases import Cache, kv_components, make_batch, moved
from machine_code import count_spills, early_writes, loops
from rounded_cases import FP8_IN_GROUPS, W8A8
from triton.backends.compiler import GPUTarget
from weight_cases import FORMATS

from runtime.kernels.formats import Format
from runtime.kernels.interface import AttentionParams, ExpertParams, GdnParams
from runtime.kernels.matrix import Matrix
from runtime.kernels.sampling import Addends, DrawField, Filters, LogitEdits, Shortlists, TokenSets
from runtime.kernels.triton import TritonKernels
from runtime.kernels.triton.card import has_fp8_cores
from runtime.kernels.triton.linear import stacked_linear
from runtime.kernels.triton.tuning import alternatives
from runtime.layout import Axis
from runtime.models.layers.tensors import Component

META = torch.device("meta")
HIDDEN, MLP, GROUP, DIM, ROTARY, PAGE = 5120, 17408, 6, 256, 64, 16
GDN_GROUP, GDN_DIM, CHANNELS = 3, 128, 640
EXPERTS, TOP_K, EXPERT_HIDDEN, EXPERT_COLUMNS = 256, 8, 2048, 512
VOCABULARY = 248_320

# Token counts and table widths. Triton would specialise on ones and on multiples of 16.
STEPS = [
    ([1], 1),
    ([1] * 16, 16384),
    ([1] * 3, 7),
    ([2048], 128),
    ([1] * 40 + [777], 333),
    ([5, 1, 16], 48),
]


class AbsentCard:
    def __init__(self, capability):
        self._target = GPUTarget("cuda", capability, 32)

    def get_current_target(self):
        return self._target

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def activations(kernels, *shape):
    return torch.empty(shape, dtype=kernels.activations, device=META)


def batches():
    for counts, width in STEPS:
        batch = make_batch(counts, counts, pages=[[0] * width] * len(counts), rotary=ROTARY)
        yield moved(replace(batch, tentative=batch.past if batch.longest == 16 else None), META)


def matrix(rows, columns, format):
    dtype = {"int8": torch.int8, "int4": torch.uint8, "fp8": torch.float8_e4m3fn}
    if not format.quantised:
        return Matrix(torch.empty(rows, columns, device=META))
    if format.element == "fp4":
        blocks = torch.empty(rows, columns // 16, dtype=dtype["fp8"], device=META)
        return replace(matrix(rows, columns, Format("int4")), block_scales=blocks)
    weight = torch.empty(rows, columns * format.bits // 8, dtype=dtype[format.element], device=META)
    scales = torch.empty(rows, format.groups(columns), device=META)
    offsets = scales if format.offsets else None
    return Matrix(weight, None, scales, offsets, format.int8_inputs, format.fp8_inputs)


def attention(kernels, stored, dim=DIM, group=GROUP):
    for phase, heads in ("pp", 4), ("tp", 2):
        pages = (
            Cache(Axis.KV_HEAD, kv_components(PAGE, dim, stored), heads, phase, 2).to(META).views()
        )
        mixer = kernels.attention(AttentionParams(group, True, *torch.ones(2, dim), 1e-6), **pages)
        columns = pages["keys"].shape[1] * (2 * group + 2) * dim
        for batch in batches():
            mixer(activations(kernels, len(batch.captures), columns), batch)


def windows(kernels, stored):
    """Gemma 4's two kinds of attention."""
    for axis, rows, group, dim in (Axis.STATE_HEAD, 1024, 2, 256), (Axis.KV_HEAD, PAGE, 8, 512):
        ring = axis is Axis.STATE_HEAD
        params = AttentionParams(group, False, *torch.ones(2, dim), 1e-6, ring=ring, v_norm=True)
        for phase, heads in ("pp", 4), ("tp", 2):
            cache = Cache(axis, kv_components(rows, dim, stored), heads, phase, 2).to(META).views()
            mixer = kernels.attention(params, **cache)
            columns = cache["keys"].shape[1] * (group + 2) * dim
            for batch in batches():
                mixer(activations(kernels, len(batch.captures), columns), batch)


def gdn(kernels):
    state = (
        Component("recurrent", (GDN_GROUP, GDN_DIM, GDN_DIM), "float32"),
        Component("conv", (3, CHANNELS), "float32"),
    )
    for phase, heads in ("pp", 16), ("tp", 9):
        slots = Cache(Axis.STATE_HEAD, state, heads, phase, 2).to(META).views()
        own = slots["conv"].shape[1]
        gates = torch.ones(2, own, GDN_GROUP)
        params = GdnParams(torch.ones(own, 4, CHANNELS), *gates, torch.ones(GDN_DIM), 1e-6)
        mixer, columns = kernels.gdn(params, **slots), own * (CHANNELS + GDN_GROUP * (GDN_DIM + 2))
        for batch in batches():
            mixer(activations(kernels, len(batch.captures), columns), batch)


def dense(kernels):
    """A hybrid with 16-bit weights and cache."""
    attention(kernels, str(kernels.activations).removeprefix("torch."))
    gdn(kernels)
    norm, weight = kernels.norm(torch.ones(HIDDEN), 1e-6), matrix(MLP, HIDDEN, Format("bfloat16"))
    swiglu, embedding = kernels.swiglu(weight, weight), kernels.linear(weight)
    for batch in batches():
        tokens, residual = len(batch.captures), embedding.rows(batch.captures)
        swiglu(norm(residual, norm(residual, None)))
        cells = torch.empty(tokens + 1, 8 * batch.pages.shape[1], dtype=torch.uint8, device=META)
        rows = torch.empty(tokens, dtype=torch.int64, device=META)
        kernels.gather_rows(cells, rows, cells[1:])
        kernels.scatter_rows(cells[1:], rows, cells)


def products(kernels, format, counts):
    # A whole matrix, and a rank's columns of it.
    for columns in 3 * 4096, 3 * 1024:
        linear = kernels.linear(matrix(HIDDEN, columns, format))
        for tokens in counts:
            linear(activations(kernels, tokens, columns))
            linear.rows(torch.empty(tokens, dtype=torch.int32, device=META))


def experts(kernels, format, counts):
    for own in range(EXPERTS), range(171, EXPERTS):
        up = matrix(len(own) * EXPERT_COLUMNS, EXPERT_HIDDEN, format)
        down = matrix(len(own) * EXPERT_HIDDEN, EXPERT_COLUMNS, format)
        mix = kernels.experts(ExpertParams(EXPERTS, own, TOP_K, True), up, up, down)
        for tokens in counts:
            mix(*(activations(kernels, tokens, size) for size in (EXPERT_HIDDEN, EXPERTS + 1)))


def sample(kernels):
    """Each kernel that `dense` leaves out. Making one compiles all its tilings."""
    products(kernels, FORMATS["fp8 in groups"], [1, 3, 16])
    experts(kernels, FORMATS["int4 in groups with offsets"], [1, 3, 16])


def nvfp4(kernels):
    products(kernels, FORMATS["fp4"], [1, 16, 64, 777, 2048])
    experts(kernels, FORMATS["fp4"], [1, 16, 777, 2048])


def formats(kernels):
    """Every tiling of the formats that checkpoints come in."""
    experts(kernels, Format("bfloat16"), [1, 16, 777, 2048])
    for name in "int8", "int4 in groups", "int4 in groups with offsets", "fp8", "fp8 in groups":
        products(kernels, FORMATS[name], [1, 16, 64, 777, 2048])
        experts(kernels, FORMATS[name], [1, 16, 777, 2048])


def gemma(kernels):
    """GELU in each kernel, experts with scales, and the norm of a block's output."""
    dense, int8 = (matrix(1024, EXPERT_HIDDEN, Format(it)) for it in ("bfloat16", "int8"))
    x = activations(kernels, 48, EXPERT_HIDDEN)
    for weights in dense, replace(int8, int8_inputs=True):
        kernels.geglu(weights, weights)(x)
    params = ExpertParams(2, range(2), 1, True, "gelu", torch.ones(2))
    down = matrix(2 * EXPERT_HIDDEN, 512, Format("bfloat16"))
    kernels.experts(params, dense, dense, down)(x, activations(kernels, 48, 2))
    kernels.norm(torch.ones(EXPERT_HIDDEN), 1e-6)(x, None)


def rounded(kernels, format):
    linear = kernels.linear(matrix(HIDDEN, 3 * 1024, format))
    for tokens in 1, 48, 777, 2048:
        linear(activations(kernels, tokens, 3 * 1024))


def tuned(kernels):
    """Every tiling that tuning tries, for the format that needs most registers in each kernel."""
    int4, eight = (
        stacked_linear([matrix(HIDDEN, 3 * 1024, format)], kernels._allocate, kernels.activations)
        for format in (FORMATS["int4 in groups"], FP8_IN_GROUPS if has_fp8_cores() else W8A8)
    )
    for linear, tokens in (int4, 16), (int4, 128), (int4, 2048), (eight, 128), (eight, 2048):
        x = activations(kernels, tokens, 3 * 1024)
        for tile in alternatives(linear.default_tiling(x)):
            linear.multiply(x, tile)


def sampling(kernels):
    """From logits to tokens, for whole and uneven shares of the vocabulary, and a step's inputs."""
    ops, empty = kernels.sampling, partial(torch.empty, device=META)
    ints = partial(empty, dtype=torch.int32)
    for draws, members, first, width in (
        (1, 1, 0, VOCABULARY),
        (16, 3, 82_775, 82_773),
        (3, 2, 1, 1),
    ):
        logits, table = empty(draws, width), ints(len(DrawField), draws)
        addends = Addends(ints(draws + 1), empty(draws, dtype=torch.int64), empty(draws))
        sets = TokenSets(addends.places, empty(draws, width // 8 + 1, dtype=torch.uint8))
        scores = ops.edit(logits, first, LogitEdits(addends, sets, empty(draws), addends, sets))
        for rest in (), (table,):
            candidates = ops.candidates(logits, scores, first, width, *rest)
        ops.merge(candidates)
        for filters in Filters(draws, 16, 0), Filters(0, 0, draws), Filters(1, 1, draws - 1):
            own = ops.shortlist(logits, scores, first, table, filters)
            shortlists = Shortlists(table, filters, empty(members, len(own)))
            candidates = ops.candidates(logits, scores, first, width, table, shortlists)
            ops.merge(candidates.repeat(members, 1, 1), ints(draws), shortlists)
        kernels.update_pages(ints(draws, width), ints(draws, 4), ints(width), ints(draws, width))
        kernels.rotations(ints(draws), empty(4, ROTARY // 2))


PARTS = {
    "sampling": sampling,
    "dense": dense,
    "int8-cache": partial(attention, stored="int8"),
    "heads-of-128": partial(attention, stored="bfloat16", dim=128, group=4),
    "windows": partial(windows, stored="bfloat16"),
    "fp8-windows": partial(windows, stored="float8_e4m3fn"),
    "sample": sample,
    "formats": formats,
    "nvfp4": nvfp4,
    "w8a8": partial(rounded, format=W8A8),
    "fp8": partial(rounded, format=FP8_IN_GROUPS),
    "tuned": tuned,
    "gemma": gemma,
}


def overwrites_an_operand(ptx):
    """sm_90 reads a matmul's operands from shared memory after the instruction has gone on. So no
    warp may store there until all have waited for theirs and met at a barrier."""
    events = re.findall(r"wgmma\.mma_async|wgmma\.wait_group|bar\.sync|st\.shared|stmatrix", ptx)
    state = "safe"
    for event in events:
        if event == "wgmma.mma_async":
            state = "reading"
        elif (state, event) in (("reading", "wgmma.wait_group"), ("waited", "bar.sync")):
            state = "waited" if state == "reading" else "safe"
        elif event.startswith("st") and state != "safe":
            return True
    return False


def resources(kernel):
    with NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        tools = triton.knobs.nvidia
        usage = subprocess.check_output([tools.cuobjdump.path, "-res-usage", file.name], text=True)
        stack, code = int(re.search(r"STACK:(\d+)", usage)[1]), ""
        if stack or "wgmma" in kernel.asm["ptx"]:
            code = subprocess.check_output([tools.nvdisasm.path, "-c", file.name], text=True)
    return {
        "shared": kernel.metadata.shared,
        "warps": kernel.metadata.num_warps,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "stack": stack,
        "spills_in_a_loop": max(map(count_spills, loops(code)), default=0),
        "tensor_cores": bool(re.search(r"\b(wg)?mma\.", kernel.asm["ptx"])),
        "integer_cores": bool(re.search(r"mma\S*\.s32\.s8\.s8", kernel.asm["ptx"])),
        "fp8_cores": bool(re.search(r"mma\S*\.f32\.e4m3\.e4m3", kernel.asm["ptx"])),
        "overwrites_an_operand": overwrites_an_operand(kernel.asm["ptx"]),
        "early_writes": early_writes(code),
    }


def main(capability, dtype, *parts):
    torch.set_num_threads(1)
    triton.knobs.compilation.disable_line_info = True
    triton.runtime.driver.set_active(AbsentCard(int(capability)))
    compiled, found, run = defaultdict(dict), {}, triton.JITFunction.run

    def compile_only(function, *arguments, warmup, **options):
        kernel = run(function, *arguments, warmup=True, **options)
        compiled[function.__name__][kernel.hash] = kernel

    triton.JITFunction.run = compile_only
    for part in parts:
        compiled.clear()
        PARTS[part](TritonKernels(META, getattr(torch, dtype)))
        found[part] = {name: [*map(resources, each.values())] for name, each in compiled.items()}
    print(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
