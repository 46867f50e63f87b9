"""What shows only in a process of its own: other CPUs, the disk cache, forks and idle threads."""

import os
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import torch

from runtime.kernels.cpu import CpuKernels, target
from runtime.kernels.matrix import Matrix

HERE = Path(__file__).parent
ROOT = HERE.parents[4]

# LLVM is set up for the real CPU first, and only the kernels are told of AVX-512. It then splits
# their 16-lane vectors into what this CPU has.
CLAIM_AVX512 = """
import numba
from numba.core.registry import cpu_target
cpu_target.target_context.codegen()
numba.config.CPU_FEATURES = numba.core.codegen.get_host_cpu_features() + ",+avx512f"
import runtime.kernels.cpu
numba.config.CPU_FEATURES = None
"""
RUN_TESTS = """
import sys, pytest
from runtime.kernels.cpu import target
assert target.LANES == {lanes}
chosen = "not processes and not threads"  # one thread is enough here
sys.exit(pytest.main(["-q", "-x", "-p", "no:cacheprovider", "-k", chosen, "{folder}"]))
"""
AVX2 = "+avx2,+fma,+f16c"
# The lanes, the feature that this machine needs, and how to pose as that CPU.
OTHER_CPUS = {
    "generic": (4, None, "", {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": ""}),
    "AVX2": (8, "avx2", "", {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": AVX2}),
    "AVX-VNNI": (
        8,
        "avxvnni",
        "",
        {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": f"{AVX2},+avxvnni"},
    ),
    "AVX-512 without VNNI": (
        16,
        "avx512bw",
        "",
        {"NUMBA_CPU_NAME": "skylake-avx512", "NUMBA_CPU_FEATURES": f"{AVX2},+avx512f,+avx512bw"},
    ),
    "AVX-512 in narrower vectors": (16, None, CLAIM_AVX512, {}),
}


def start(script, cwd=ROOT, **environment):
    return subprocess.Popen(
        [sys.executable, "-c", script],
        cwd=cwd,
        env={**os.environ, "OMP_NUM_THREADS": "1", **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def finish(process):
    output, _ = process.communicate()
    assert process.returncode == 0, output
    return output


@pytest.mark.soak
@pytest.mark.parametrize("name", OTHER_CPUS)
def test_the_kernels_pass_as_other_cpus_compile_them(name):
    lanes, needed, setup, environment = OTHER_CPUS[name]
    if (needed and not target.has(needed)) or (setup and target.LANES == 16):
        pytest.skip("this CPU cannot pose as that one")
    finish(start(setup + RUN_TESTS.format(lanes=lanes, folder=HERE), **environment))


@pytest.mark.soak
def test_the_disk_cache_is_reused_but_not_across_sources_or_cpus(tmp_path):
    unwanted = shutil.ignore_patterns("__pycache__")
    shutil.copytree(ROOT / "runtime", tmp_path / "runtime", ignore=unwanted)
    script = "from runtime.kernels.cpu import rows; print(rows._copy_rows.build().cache_hits)"

    def hits(**environment):
        process = start(script, tmp_path, NUMBA_CACHE_DIR=str(tmp_path / "cache"), **environment)
        return int(finish(process))

    assert [hits(), hits(), hits(NUMBA_CPU_NAME="generic")] == [0, 1, 0]
    with (tmp_path / "runtime/kernels/cpu/simd/memory.py").open("a") as source:
        source.write("# edited\n")
    assert hits() == 0


def test_ranks_forked_after_precompile_compile_nothing():
    script = """
import os, psutil, torch
from numba.core import event
threads = psutil.Process().num_threads()
from runtime.kernels.cpu import CpuKernels, precompile
from runtime.kernels.formats import Format
from runtime.kernels.interface import AttentionParams, ExpertParams, GdnParams
from runtime.kernels.matrix import Matrix
precompile({Format("bfloat16")}, {Format("int8")}, "float32")
assert psutil.Process().num_threads() == threads
if os.fork():
    raise SystemExit(os.waitstatus_to_exitcode(os.wait()[1]))
with event.install_recorder("numba:compiler_lock") as compiler:
    cpu, one = CpuKernels(2), torch.ones(1, 1, 1, 1)
    cpu.norm(one[0, 0, 0], 0.1)
    cpu.attention(AttentionParams(1, False, None, None, 0.1), one.half(), one.half())
    params = GdnParams(torch.ones(1, 2, 3), one[0, 0], one[0, 0], one[0, 0, 0], 0.1)
    cpu.gdn(params, one[None], torch.ones(1, 1, 1, 3))
    row = torch.ones(1, 8, dtype=torch.uint8)
    cpu.gather_rows(row, torch.tensor([0]), row.clone())
    assert cpu.linear(Matrix(torch.ones(200, 3).bfloat16()))(torch.ones(1, 3)).sum() == 600
    byte = Matrix(one[0, 0].char(), scales=one[0, 0])
    cpu.experts(ExpertParams(1, range(1), 1, True), byte, byte, byte)
    cpu.rotations(torch.zeros(1).int(), torch.ones(4, 1))
    cpu.sampling.merge(cpu.sampling.candidates(one[0, 0], one[0, 0], 0, 1))
assert not compiler.buffer
"""
    finish(start(script))


@pytest.mark.skipif(not hasattr(time, "pthread_getcpuclockid"), reason="needs per-thread clocks")
def test_a_worker_shares_the_work_then_sleeps_and_ends_with_its_kernels():
    others = set(threading.enumerate())
    linear, x = CpuKernels(2).linear(Matrix(torch.ones(2048, 1024))), torch.ones(768, 1024)
    (worker,) = set(threading.enumerate()) - others
    clock = time.pthread_getcpuclockid(worker.ident)

    def worker_seconds(action):
        before = time.clock_gettime(clock)
        action()
        return time.clock_gettime(clock) - before

    for _ in range(2):  # the second round has to wake it
        mine = time.thread_time()
        theirs = worker_seconds(lambda linear=linear: [linear(x) for _ in range(3)])
        assert theirs > 0.2 * (time.thread_time() - mine)
        assert any(worker_seconds(lambda: time.sleep(0.1)) == 0 for _ in range(100))
    del linear
    assert not worker.is_alive()


def test_thousands_of_tiny_jobs_on_more_threads_than_cores_lose_no_work():
    linear = CpuKernels(os.cpu_count() + 2).linear(Matrix(torch.ones(1024, 4)))
    for value in range(2000):
        assert (linear(torch.full((1, 4), float(value))) == 4 * value).all()
