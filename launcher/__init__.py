"""The command line, the validated config, and the processes that make up a server."""

from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from launcher.engine import Engine
    from runtime.api.errors import ApiError
    from runtime.errors import BootError

__all__ = ["ApiError", "BootError", "Engine"]

if _spec := find_spec("runtime"):
    _found = Path((_spec.submodule_search_locations or [str(_spec.origin)])[0])
    if _found.parent.resolve() != Path(__file__).parents[1].resolve():
        raise ImportError(
            f"{_found} hides Flipserve's `runtime`; rename it, or take its folder off sys.path"
        )


def __getattr__(name: str) -> Any:
    """Import a public name at its first use, so that `--help` stays quick."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from launcher import engine

    return getattr(engine, name)
