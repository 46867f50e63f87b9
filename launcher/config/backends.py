"""What the launcher and its tools know of each kernel back end, without importing it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class KernelBackend:
    """What a kernel back end needs and can do, as far as the launcher must know."""

    needs: str | None = None  # a package that may be missing
    cpu_only: bool = False
    own_threads: bool = False  # which torch's would get in the way of
    computes_in_dtype: bool = False  # weights and activations are in --dtype, and not just the KV
    graphs: bool = False  # it never waits for the device, so a CUDA graph can hold a step
    tapes: bool = False  # its calls note themselves on a CPU's tape


# `Hardware.kernels` makes each of them.
BACKENDS = {
    "reference": KernelBackend(),
    "cpu": KernelBackend(cpu_only=True, own_threads=True, graphs=True, tapes=True),
    "triton": KernelBackend(needs="triton", computes_in_dtype=True, graphs=True),
}
TUNED = {False: "cpu", True: "triton"}  # what "auto" means on a CPU, and on a GPU
