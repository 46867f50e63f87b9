"""The Python examples of the manual run, and so do those of the release."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
ADDRESS = "http://localhost:30000"


def examples(*pages):
    return {
        code: f"{page.stem}-{number}"
        for page in pages
        for number, code in enumerate(re.findall(r"(?s)```python\n(.*?)```", page.read_text()))
    }


CURRENT = examples(ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
RELEASED = examples(Path(__file__).with_name("released_examples.txt"))


def test_the_examples_are_found():
    assert {"engine-0", "tools-0"} <= set(CURRENT.values())
    assert len(RELEASED) == 2


@pytest.mark.parametrize(
    "code",
    [
        pytest.param(code, id=name, marks=[] if code in CURRENT else pytest.mark.soak)
        for code, name in (RELEASED | CURRENT).items()
    ],
)
def test_an_example_runs(code, request):
    if ADDRESS in code:
        code = code.replace(ADDRESS, request.getfixturevalue("smollm").url)
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Paris" in done.stdout if "France" in code else done.stdout.strip()
