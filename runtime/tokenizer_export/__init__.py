"""A checkpoint's tokenizer as one file, remembered so that only a first boot asks transformers."""

import subprocess
import sys
from hashlib import file_digest, sha256
from importlib.metadata import version
from pathlib import Path
from typing import Any

import msgspec

from runtime.files import cache_folder, read_cached, write_cached

_PROGRAM = Path(__file__).with_name("program.py")
_MOST_REMEMBERED = 32
_WEIGHTS = (".safetensors", ".bin", ".gguf", ".pt", ".pth")
_LARGEST_READ = 256 << 20  # a larger file is known by its size and time


class Exported(msgspec.Struct, frozen=True):
    definition: str  # in the form of `tokenizer.json`
    template: str | None
    named_tokens: dict[str, Any]
    eos: int | None


def export_tokenizer(folder: Path) -> Exported:
    """The first time, it takes some seconds in another process. Raises ValueError with a cause."""
    key = _fingerprint(folder)
    path = cache_folder("tokenizers") / key[:32]
    if not key or (text := read_cached(path, key)) is None:
        text = _run_program(folder)
        if key and _fingerprint(folder) == key:
            write_cached(path, text, _MOST_REMEMBERED, key)
    return msgspec.json.decode(text, type=Exported)


def _run_program(folder: Path) -> bytes:
    child = subprocess.run(
        [sys.executable, "-P", _PROGRAM, folder],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        start_new_session=True,  # or Ctrl-C during the boot would look like a bad tokenizer
    )
    if child.returncode != 0:
        lines = child.stderr.decode(errors="replace").splitlines()
        raise ValueError(lines[-1][:300] if lines else f"exit status {child.returncode}")
    return child.stdout


def _fingerprint(folder: Path) -> str:
    """Of all that the export may depend on. Which files a tokenizer reads is up to its class, so
    every one counts that does not hold weights. Empty if one cannot be read."""
    facts: list[object] = [version("transformers"), version("tokenizers"), _PROGRAM.read_bytes()]
    try:
        for path in sorted([*folder.iterdir(), *folder.glob("additional_chat_templates/*")]):
            if path.is_file() and path.suffix not in _WEIGHTS:
                facts += [str(path.relative_to(folder)), _describe(path)]
    except OSError:
        return ""
    return sha256(repr(facts).encode()).hexdigest()


def _describe(path: Path) -> object:
    if (status := path.stat()).st_size > _LARGEST_READ:
        return status.st_size, status.st_mtime_ns
    with path.open("rb") as file:
        return file_digest(file, "sha256").digest()
