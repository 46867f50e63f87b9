"""How this package's numba functions are compiled and cached."""

import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from numba import cfunc, njit

from runtime.devices.compiler import compile_cached
from runtime.devices.tape import CALL_SIGNATURE

# The files whose code ends up inside functions of other files.
_INLINED = ("compiler.py", "primitives.py", "exchange.py", "streams.py")
_DIGEST = zlib.crc32(b"".join(Path(__file__).with_name(name).read_bytes() for name in _INLINED))


def compiled(function: Callable[..., Any]) -> Any:
    return compile_cached(_renamed(function), njit, nogil=True, error_model="numpy")


def compile_call(function: Callable[..., int]) -> Any:
    """Compile a C function that a tape can replay."""
    return compile_cached(_renamed(function), cfunc, CALL_SIGNATURE, error_model="numpy")


def _renamed(function: Callable[..., Any]) -> Callable[..., Any]:
    # numba watches only the file that defines a function, but it files the cache by this name.
    function.__qualname__ += f"_{_DIGEST:08x}"
    return function
