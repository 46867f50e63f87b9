"""Triton kernels for NVIDIA GPUs. Unquantised dense matmuls are left to torch.

No operation reads a device tensor on the host, so a step can be captured in a CUDA graph. Sizes
that change from step to step are never specialised on, so a model compiles each kernel once,
or a matmul once for each of its tilings. Kernels run on the current stream of the current device.
"""

from collections.abc import Hashable
from functools import partial
from subprocess import CalledProcessError
from typing import TypeVar

import torch
import triton
from torch import Tensor

from runtime.errors import BootError
from runtime.kernels.formats import Format
from runtime.kernels.interface import (
    Allocate,
    AttentionParams,
    ExpertParams,
    ExpertsOp,
    GdnParams,
    LinearOp,
    MixerOp,
    NormOp,
    UnaryOp,
)
from runtime.kernels.matrix import Matrix
from runtime.kernels.reference.joins import stack_experts
from runtime.kernels.triton import joins
from runtime.kernels.triton.attention import mix
from runtime.kernels.triton.attention.cache import KvCache
from runtime.kernels.triton.card import multiprocessors
from runtime.kernels.triton.experts import GroupedExperts
from runtime.kernels.triton.gdn import GatedDeltaNet
from runtime.kernels.triton.linear import Linear, stacked_linear
from runtime.kernels.triton.norm import AddAndNorm
from runtime.kernels.triton.pages import update_pages
from runtime.kernels.triton.rope import rotations
from runtime.kernels.triton.rows import copy_rows
from runtime.kernels.triton.sampling import TritonSampling
from runtime.kernels.triton.tuning import Tuner
from runtime.kernels.triton.weights import Tiling, stored_bytes

Matmul = TypeVar("Matmul", Linear, GroupedExperts)


def _interprets_bfloat16() -> bool:
    from triton.runtime.interpreter import interpreter_builder

    return hasattr(interpreter_builder, "get_bf16")


def _load_driver() -> None:
    """Have Triton build its C module now, and not at a first launch after the weights' load."""
    try:
        triton.runtime.driver.active.get_current_target()
    except (RuntimeError, CalledProcessError, OSError) as error:
        raise BootError(
            f"Triton could not load its driver ({str(error)[:200]}); it needs a C compiler (gcc, "
            "clang or $CC) and Python's headers, as from apt install gcc python3-dev"
        ) from error


class TritonKernels:
    """The back end of Triton kernels, for NVIDIA GPUs."""

    name = "triton"
    stack_rows = staticmethod(joins.stack_rows)
    stack_columns = staticmethod(joins.stack_columns)
    stack_experts = staticmethod(stack_experts)
    mlp = staticmethod(joins.mlp)
    rotations = staticmethod(rotations)
    update_pages = staticmethod(update_pages)
    sampling = TritonSampling()

    def __init__(self, device: torch.device, activations: torch.dtype) -> None:
        interpreted = triton.knobs.runtime.interpret
        if device.type == "cpu" and not interpreted:
            raise BootError(
                "Triton kernels need a GPU; choose another kernel back end, or set "
                "TRITON_INTERPRET=1 to run them slowly on the CPU"
            )
        if interpreted and activations == torch.bfloat16 and not _interprets_bfloat16():
            raise BootError(
                "Triton's interpreter multiplies bfloat16 wrongly; use float32 or float16"
            )
        self._tuner = None
        if device.type == "cuda":
            _load_driver()
            self._tuner = Tuner(f"{torch.cuda.get_device_name(device)} x{multiprocessors()}")
        self.activations = activations
        self._device = device
        self._signatures: set[Hashable] = set()
        self._tilings: dict[Hashable, dict[Tiling, Tiling]] = {}

    def linear(self, matrix: Matrix, allocate: Allocate | None = None) -> LinearOp:
        return self._tuned(stacked_linear([matrix], allocate or self._allocate, self.activations))

    def swiglu(self, gate: Matrix, up: Matrix, allocate: Allocate | None = None) -> UnaryOp:
        allocate = allocate or self._allocate
        return self._tuned(stacked_linear([gate, up], allocate, self.activations, "silu"))

    def geglu(self, gate: Matrix, up: Matrix, allocate: Allocate | None = None) -> UnaryOp:
        allocate = allocate or self._allocate
        return self._tuned(stacked_linear([gate, up], allocate, self.activations, "gelu"))

    def matrix_bytes(self, rows: int, columns: int, format: Format) -> int:
        return stored_bytes(rows, columns, format, self.activations)

    def experts(
        self,
        params: ExpertParams,
        gate: Matrix,
        up: Matrix,
        down: Matrix,
        allocate: Allocate | None = None,
    ) -> ExpertsOp:
        allocate = allocate or self._allocate
        return self._compiled(GroupedExperts(params, gate, up, down, allocate, self.activations))

    def expert_bytes(self, experts: int, columns: int, hidden: int, format: Format) -> int:
        gate_and_up = self.matrix_bytes(2 * experts * columns, hidden, format)
        return gate_and_up + self.matrix_bytes(experts * hidden, columns, format)

    def norm(self, weight: Tensor, eps: float) -> NormOp:
        return AddAndNorm(weight, eps, self._device, self.activations)

    def attention(
        self,
        params: AttentionParams,
        keys: Tensor,
        values: Tensor,
        key_scales: Tensor | None = None,
        value_scales: Tensor | None = None,
    ) -> MixerOp:
        return partial(mix, KvCache(params, keys, values, key_scales, value_scales))

    def gdn(self, params: GdnParams, recurrent: Tensor, conv: Tensor) -> MixerOp:
        return GatedDeltaNet(params, recurrent, conv)

    def gather_rows(self, source: Tensor, rows: Tensor, out: Tensor) -> None:
        copy_rows(source, rows, out, scatter=False)

    def scatter_rows(self, source: Tensor, rows: Tensor, out: Tensor) -> None:
        copy_rows(source, rows, out, scatter=True)

    def _tuned(self, op: Linear) -> Linear:
        """Give all matmuls of a kind the tilings that the first was fastest with."""
        if self._tuner is not None:
            if op.signature not in self._tilings:
                self._tilings[op.signature] = self._tuner.tune(op, self.activations)
                torch.cuda.empty_cache()  # or what it used would be missing from the pools
            op.tuned = self._tilings[op.signature]
        return self._compiled(op)

    def _compiled(self, op: Matmul) -> Matmul:
        """Run the first matmul of each kind in all its tilings, so that no step has to compile."""
        if self._device.type != "cpu" and op.signature not in self._signatures:
            self._signatures.add(op.signature)
            op.run_every_tiling(self.activations)
        return op

    def _allocate(self, size: int) -> Tensor:
        return torch.zeros(size, dtype=torch.uint8, device=self._device)
