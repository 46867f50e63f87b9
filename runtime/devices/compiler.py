"""Numba's cache on disk, which a read-only installation has to do without."""

from collections.abc import Callable
from typing import Any


def compile_cached(
    function: Callable[..., Any], compiler: Callable[..., Any], *signature: Any, **options: Any
) -> Any:
    """Compile with numba's `njit` or `cfunc`, which gets the arguments after `compiler`."""
    try:
        return compiler(*signature, cache=True, **options)(function)
    except (OSError, RuntimeError):  # nowhere to write: compile on every boot instead
        return compiler(*signature, **options)(function)
