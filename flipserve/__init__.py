"""Flipserve's public Python names."""

from importlib.util import find_spec as _find_spec
from pathlib import Path as _Path

# `launcher` checks `runtime` in the same way, but cannot check itself once it is hidden.
if _spec := _find_spec("launcher"):
    _found = _Path((_spec.submodule_search_locations or [str(_spec.origin)])[0])
    if _found.parent.resolve() != _Path(__file__).parents[1].resolve():
        raise ImportError(
            f"{_found} hides Flipserve's `launcher`; rename it, or take its folder off sys.path"
        )

from launcher import ApiError, BootError, Engine

__all__ = ["ApiError", "BootError", "Engine"]
