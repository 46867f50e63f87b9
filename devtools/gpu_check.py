"""`make gpu-check`: tests and benchmarks this machine's GPUs, and writes a report to attach to a
bug. Each part runs in a process of its own, so that one that crashes or hangs loses no other."""

import os
import platform
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import NamedTuple

import torch

REPORT = Path("gpu-report.md")


class CheckPart(NamedTuple):
    """One command of the GPU check, with its share of the time."""

    title: str
    arguments: Sequence[str]  # of python
    seconds: float  # its share of the whole; it also gets what the earlier parts left


# Compiling takes most of the kernel cases' time. Each worker holds a CUDA context, so few of them.
_PARALLEL = "-n", "auto", "--maxprocesses", "6"
# Their shares add up to under eight minutes, with room to start and to clean up.
PARTS = [
    CheckPart("Serving", ["-m", "pytest", "-q", "-rP", "test/registered/gpu/test_serving.py"], 160),
    CheckPart(
        "Kernels", ["-m", "pytest", "-q", *_PARALLEL, "test/registered/gpu/test_kernels.py"], 100
    ),
    CheckPart("Decode", ["-m", "devtools.bench.gpu_decode"], 90),
    CheckPart("Kernel benchmarks", ["-m", "devtools.bench.gpu_kernels"], 80),
    CheckPart("Product benchmarks", ["-m", "devtools.bench.gpu_products"], 20),
]


def describe_machine() -> str:
    lines = [
        f"- {platform.platform()}, Python {platform.python_version()}, CUDA {torch.version.cuda}"
    ]
    for package in "flipserve", "torch", "triton", "fla-core", "flashinfer-python":
        try:
            lines.append(f"- {package} {version(package)}")
        except PackageNotFoundError:
            lines.append(f"- {package} is not installed")
    for index in range(torch.cuda.device_count()):
        card = torch.cuda.get_device_properties(index)
        memory = card.total_memory / 2**30
        lines.append(f"- GPU {index}: {card.name}, sm_{card.major}{card.minor}, {memory:.0f} GiB")
    return "\n".join(lines)


def run_part(part: CheckPart, deadline: float, scratch: str) -> tuple[bool, str]:
    began = time.monotonic()
    process = subprocess.Popen(
        [sys.executable, "-u", *part.arguments],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        env=os.environ | {"TMPDIR": scratch},
        start_new_session=True,  # so that the servers it started can be ended with it
    )
    try:
        output = process.communicate(timeout=max(0, deadline - began))[0]
        verdict = "FAILED" if process.returncode else "passed"
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        output = process.communicate()[0]
        verdict = "UNFINISHED (compiled kernels are kept, so run it again)"
    finally:  # an interrupt does not reach another session
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    heading = f"## {part.title}: {verdict} after {time.monotonic() - began:.0f} s"
    return verdict == "passed", f"{heading}\n\n````\n{output[-20_000:].strip()}\n````"


def check(parts: Sequence[CheckPart], report: Path) -> bool:
    deadline = time.monotonic()
    sections, passed = ["# Flipserve GPU check", describe_machine()], True
    for part in parts:
        deadline += part.seconds
        # A part that is killed cannot remove its own files, and one of them writes a whole model.
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            ok, section = run_part(part, deadline, scratch)
        passed &= ok
        sections.append(section)
        print(section.partition("\n")[0].lstrip("# "), flush=True)
        report.write_text("\n\n".join(sections) + "\n")
    print(f"wrote {report}")
    return passed


if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit(
            f"error: torch {torch.__version__} sees no GPU; check nvidia-smi and the torch build"
        )
    sys.exit(not check(PARTS, REPORT))
