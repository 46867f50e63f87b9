"""Triton decides at import whether to interpret, so it is imported only in child processes."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

HERE = Path(__file__).parent


@pytest.fixture(scope="session")
def run_script():
    if find_spec("triton") is None:
        pytest.skip("triton is not installed")

    def run(name, *arguments, interpret):
        paths = [str(HERE.parents[4]), *filter(None, [os.environ.get("PYTHONPATH")])]
        env = {"TRITON_INTERPRET": str(int(interpret)), "PYTHONPATH": os.pathsep.join(paths)}
        command = [sys.executable, HERE / name, *arguments]
        done = subprocess.run(command, env=os.environ | env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    return run
