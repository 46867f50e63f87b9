import tempfile
from pathlib import Path

import pytest


@pytest.fixture
def folder():
    # pytest's own temporary paths can be too long for a socket's address.
    with tempfile.TemporaryDirectory() as name:
        yield Path(name)
