"""What a Python process that this one starts needs in order to run the same code."""

import os
from pathlib import Path


def child_environment() -> dict[str, str]:
    """Return an environment that finds our packages first. Start the child with -P, which keeps the
    working directory off its path: `launcher` and `runtime` are common names."""
    paths = str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")
    return {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, paths))}
