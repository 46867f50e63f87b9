"""Run with TRITON_INTERPRET=1: `interpret.py quick|soak [WORD ...]`, for the checks whose names
have all the words. Prints JSON: for each check, its traceback or null."""

import json
import mmap
import os
import sys
import traceback
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch
from uuid import uuid4

import pytest
import torch
import triton
import triton.language as tl
from cases import attention, gdn, make_batch, moved
from catalogue import CASES, IN_BFLOAT16, QUICK
from races import reversed_programs, watched_memory
from triton.runtime import interpreter
from triton.runtime.build import compile_module_from_src

from devtools.bench import gpu_kernels, gpu_products
from devtools.interpreter import mend_interpreter
from runtime.errors import BootError
from runtime.kernels.interface import AttentionParams
from runtime.kernels.triton import TritonKernels

CPU = torch.device("cpu")
MAP_NORESERVE = 0x4000  # Linux; Python names it from 3.13


def in_float32(name):
    # The dummy sequences of a padded batch share their page and slot by design.
    with watched_memory(shared_writes="padded" in name):
        CASES[name](TritonKernels(CPU, torch.float32), CPU)


def in_reverse(name, dtype):
    with reversed_programs():
        CASES[name](TritonKernels(CPU, dtype), CPU)


@triton.jit
def _copy_from(x, distance):
    tl.store(x + tl.program_id(0), tl.load(x + tl.program_id(0) + distance))


def watcher():
    with watched_memory():
        _copy_from[(2,)](torch.zeros(4), 2)
        with pytest.raises(AssertionError, match="race"):
            _copy_from[(2,)](torch.zeros(4), 1)
        with pytest.raises(triton.TritonError, match="out of bounds"):
            _copy_from[(2,)](torch.zeros(4), 3)
    x = torch.arange(3.0)
    with reversed_programs():
        _copy_from[(2,)](x, 1)
    assert x.tolist() == [2, 2, 2]


class FarApart(TritonKernels):
    """Runs mixers on copies of the cache whose strides fit 32 bits while its offsets do not."""

    def attention(self, params, keys, values, key_scales=None, value_scales=None):
        views = [view for view in (keys, values, key_scales, value_scales) if view is not None]
        return partial(self._mix, partial(super().attention, params), views)

    def gdn(self, params, recurrent, conv):
        return partial(self._mix, partial(super().gdn, params), [recurrent, conv])

    def _mix(self, bind, views, projected, batch):
        spread = []
        for view in views:
            size = len(view) * 2**30 * view.element_size()
            untouched = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | MAP_NORESERVE)
            flat = torch.frombuffer(untouched, dtype=view.dtype)
            spread.append(flat.as_strided(view.shape, (2**30, *view.stride()[1:])).copy_(view))
        out = bind(*spread)(projected, batch)
        for view, far in zip(views, spread, strict=True):
            view.copy_(far)
        return out


def far_apart():
    kernels = FarApart(CPU, torch.float32)
    with watched_memory():
        attention(kernels, CPU, [17, 1], [16, 32], heads=1)
        attention(kernels, CPU, [17, 1], [16, 32], heads=1, stored="int8")
        gdn(kernels, CPU, [2, 1, 2, 1], [3, 3, 3, 3], heads=1, group=1, captured=(0, 2, 3, 5))


def refusals():
    with triton.knobs.runtime.scope(), pytest.raises(BootError, match="need a GPU"):
        triton.knobs.runtime.interpret = False
        TritonKernels(CPU, torch.float32)
    with pytest.MonkeyPatch.context() as unmended:
        unmended.delattr(interpreter.interpreter_builder, "get_bf16")
        with pytest.raises(BootError, match="float32 or float16"):
            TritonKernels(CPU, torch.bfloat16)


def no_compiler():
    build = partial(compile_module_from_src, f"// {uuid4()}", "driver")
    with (
        patch.dict(os.environ, CC="/no/cc"),
        patch.object(type(triton.runtime.driver), "active", property(lambda _: build())),
        pytest.raises(BootError, match=r"/no/cc.*needs a C compiler"),
    ):
        TritonKernels(torch.device("cuda"), torch.float32)


def agents_turn():
    """256 new tokens on 100,000, on one rank's share of the 27B model at --tp 4."""
    keys = torch.empty(1, 1, 16, 256, dtype=torch.bfloat16, device="meta")
    params = AttentionParams(6, True, None, None, 1e-6)
    batch = moved(make_batch([256], [100_000], pages=[[0] * 6266], rotary=64), "meta")
    grids = {}

    def note(function, *_, grid, **options):
        grids[function.fn.__name__] = grid, options.get("ROWS")

    with patch.object(interpreter.InterpretedFunction, "run", note):
        mix = TritonKernels(keys.device, keys.dtype).attention(params, keys, keys)
        mix(keys.new_empty(256, 14 * 256), batch)
    (_, splits), rows = grids["_prefill"]
    assert 256 * 6 // rows * splits >= 132, grids


def benchmark():
    with TemporaryDirectory() as folder:
        Path(folder, "fla.py").write_text("raise RuntimeError('a broken peer')")
        path = os.pathsep.join([folder, *sys.path])
        with (
            patch.dict(os.environ, PYTHONPATH=path),
            patch.object(sys, "path", [folder, *sys.path]),
        ):
            _, table = gpu_kernels.report(CPU, gpu_kernels.TOY)
    rows = [line.strip("| ").split(" | ") for line in table.splitlines() if line.startswith("| ")]
    for name in "triton", "torch SDPA":
        times = [row[2] for row in rows if row[1] == name]
        assert times and all(float(time.replace(",", "")) > 0 for time in times), table
    assert any(row[1] == "fla" and "a broken peer" in row[-1] for row in rows), table


def verdict():
    def rows(*ratios):
        ours = [(f"step {at}", "triton", 100 * ratio) for at, ratio in enumerate(ratios)]
        return ours + [(what, "torch SDPA", 100.0) for what, _, _ in ours]

    assert gpu_kernels.judge(rows(0.5, 1.14))[0]
    passed, text = gpu_kernels.judge(rows(0.5, 1.16))
    assert not passed and "step 1: 1.16 of SDPA's time, too slow" in text
    assert not gpu_kernels.judge([("step", "triton", 1.0), ("peer", "torch SDPA", "failed")])[0]


def products_benchmark():
    _, _, *lines = gpu_products.report(CPU, gpu_products.TOY)
    times = [float(line.split(" | ")[3].replace(",", "")) for line in lines]
    assert len(times) == 2 * len(gpu_products.FORMATS) and min(times) > 0, lines


def hurry():
    """Drops two things that take most of the interpreter's time and change no result: overflow
    checks that only its debug mode reads, and patching the language anew in every inner call."""
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)
    call, patched = interpreter.InterpretedFunction.__call__, set()

    def inner_call(function, *arguments, **options):
        if (module := function.fn.__module__).startswith("runtime.") or module in patched:
            return function.rewrite()(*arguments, **options)
        patched.add(module)  # what its first call patches stays so
        return call(function, *arguments, **options)

    interpreter.InterpretedFunction.__call__ = inner_call


def main(which, *words):
    mend_interpreter()
    hurry()
    torch.set_num_threads(1)
    # This fills fresh tensors with NaN, which shows any read of a workspace that was not written.
    torch.use_deterministic_algorithms(True)
    others = {
        "quick": [watcher, far_apart, refusals, no_compiler, agents_turn, verdict],
        "soak": [benchmark, products_benchmark],
    }
    checks = {check.__name__: check for check in others[which]}
    for name in QUICK if which == "quick" else CASES.keys() - QUICK.keys():
        checks[f"{name}, float32"] = partial(in_float32, name)
        if name in IN_BFLOAT16:
            checks[f"{name}, bfloat16"] = partial(in_reverse, name, torch.bfloat16)
    for name in CASES if which == "soak" else ():
        checks[f"{name}, float16"] = partial(in_reverse, name, torch.float16)
    outcomes = {}
    for name, check in checks.items():
        if all(word in name for word in words):
            try:
                outcomes[name] = check()
            except (Exception, pytest.fail.Exception):
                outcomes[name] = traceback.format_exc()
    print(json.dumps(outcomes))


if __name__ == "__main__":
    main(*sys.argv[1:])
