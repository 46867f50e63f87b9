"""Compiling kernels, caching them on disk, and handing them their constants."""

import hashlib
import struct
from collections.abc import Callable
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any, ClassVar, TypeVar, cast

import numba
import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.extending import intrinsic

from runtime.devices.compiler import compile_cached
from runtime.devices.tape import CALL_SIGNATURE, recording
from runtime.kernels.cpu import target
from runtime.kernels.cpu.simd.primitive import primitive
from runtime.kernels.interface import MAX_TENTATIVE

_Function = TypeVar("_Function", bound=Callable[..., Any])

# Nothing is reference-counted, and a division by zero does not raise.
_OPTIONS = {"error_model": "numpy", "_nrt": False}


def compiled(function: _Function) -> _Function:
    """Compile a helper of kernels. It is inlined into its callers, unless it calls `noinline`."""
    options = {"forceinline": True, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return cast(_Function, numba.njit(**options, **_OPTIONS)(function))


@primitive
def noinline(b: ir.IRBuilder) -> None:
    """Keep the calling helper from being inlined, where a loop's sums would be spilled."""
    b.function.attributes.discard("alwaysinline")
    b.function.attributes.add("noinline")


class Kernel:
    """Decorates a CPU kernel for a `ThreadPool` to run, and compiles it when first needed."""

    defined: ClassVar[list["Kernel"]] = []  # grows only at import

    def __init__(self, function: Callable[[int, int], int]) -> None:
        self.function = function
        self.build = cache(partial(compile_kernel, function))
        self.defined.append(self)

    @cached_property
    def address(self) -> int:
        return self.build().address


def compile_kernel(function: Callable[[int, int], int], variant: str = "") -> Any:
    """Compile a C function of two integers. `variant` tells closures of one function apart."""
    signature = types.int64(types.int64, types.int64)
    return _cached(function, variant, numba.cfunc, signature)


def compile_call(function: Callable[..., int]) -> Any:
    """Compile a C function that a tape can replay."""
    return _cached(function, "", numba.cfunc, CALL_SIGNATURE)


def compile_entry(function: Callable[..., int]) -> Callable[..., int]:
    """Compile a function of integers for Python to call. It releases the GIL."""
    signature = types.int64(*[types.int64] * function.__code__.co_argcount)
    return _cached(function, "", numba.njit, signature, nogil=True)


def _cached(function: Any, variant: str, compiler: Any, signature: Any, **options: bool) -> Any:
    # Numba names cache files after the function, and watches only the file that defines it.
    # With a name for each build, a change to any source is seen, and processes that compile
    # for different CPUs at once never write to the same file.
    function.__qualname__ = f"{function.__name__}_{variant}_{_BUILD_ID}"
    return compile_cached(function, compiler, signature, **options, **_OPTIONS)


def _build_id() -> str:
    cpu = numba.config.CPU_NAME or binding.get_host_cpu_name()
    digest = hashlib.sha256(f"{numba.__version__} {cpu} {target.FEATURES}".encode())
    digest.update(f"{CALL_SIGNATURE} {MAX_TENTATIVE}".encode())  # compiled in from other folders
    for source in sorted(Path(__file__).parent.rglob("*.py")):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:16]


_BUILD_ID = _build_id()  # at import, so that it describes the sources that are loaded


class CRecord:
    """A named tuple of ints and floats as a C struct, which kernels load with `read_record`."""

    def __init__(self, fields: Any) -> None:
        codes = "".join("d" if kind is float else "q" for kind in fields.__annotations__.values())
        self._memory = np.frombuffer(struct.pack(codes, *fields), np.int64).copy()
        self.address: int = self._memory.ctypes.data
        if (tape := recording()) is not None:
            tape.keep(self)


@intrinsic
def read_record(_typing: Any, named_tuple: Any, address: Any) -> Any:
    """Load a `CRecord` in compiled code: read_record(NamedTupleClass, address)."""
    cls = named_tuple.instance_class
    fields = [types.float64 if f is float else types.int64 for f in cls.__annotations__.values()]
    result = types.BaseTuple.from_types(fields, cls)

    def lower(context: Any, b: Any, _call: Any, values: Any) -> Any:
        return b.load(b.inttoptr(values[1], context.get_value_type(result).as_pointer()))

    return result(named_tuple, types.int64), lower


@intrinsic
def write_record(_typing: Any, address: Any, fields: Any) -> Any:
    """Store a named tuple at an address, in compiled code. Its fields must be 64 bits wide."""

    def lower(context: Any, b: Any, _call: Any, values: Any) -> Any:
        b.store(values[1], b.inttoptr(values[0], values[1].type.as_pointer()))
        return context.get_dummy_value()

    return types.void(types.int64, fields), lower
