"""Where the installed commands and Ray's actors enter Flipserve.

`launcher` and `runtime` are common names, so a user's own may come first on Python's path. This
module lies outside both, and imports the two that were installed beside it.
"""

import sys
from importlib import import_module
from pathlib import Path
from typing import Any


def _import_own(module: str) -> Any:
    sys.path.insert(0, str(Path(__file__).parent))
    import_module("launcher"), import_module("runtime")
    del sys.path[0]  # for all other packages, the user's order holds
    return import_module(module)


def flipserve() -> int:
    return _import_own("launcher.cli").main()


def launch_server() -> int:
    return _import_own("launcher.cli").launch_server()


class RankActor:
    """The Ray actor of one rank. Ray puts the launcher's working directory first on its path."""

    def __init__(self, *arguments: Any) -> None:
        self._rank = _import_own("launcher.placement.ray.rank").RayRank(*arguments)

    def call(self, method: str, *arguments: Any) -> Any:
        return getattr(self._rank, method)(*arguments)
