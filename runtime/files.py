"""The user's cache, and small files that several processes may write at once."""

import os
import tempfile
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

_SEAL_BYTES = sha256().digest_size


def cache_folder(kind: str) -> Path:
    """Name a folder of the cache. It may be missing or unwritable, so expect an OSError."""
    try:
        root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    except RuntimeError:  # a container's user may have no home
        root = Path(os.devnull)  # under which nothing can be read or made
    return root / "flipserve" / kind


def write_cached(path: Path, data: bytes, max_files: int, source: str = "") -> None:
    """Write a file of the cache, if that can be done, and keep only the newest in its folder.
    `source` describes what the data was made from. A reader finds the old file or the new one."""
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(_seal(source, data) + data)
        os.replace(file.name, path)
        for old in sorted(path.parent.iterdir(), key=os.path.getmtime)[:-max_files]:
            old.unlink()


def read_cached(path: Path, source: str = "") -> bytes | None:
    """Read a file of the cache, unless it is missing, damaged or made from another `source`."""
    with suppress(OSError):
        sealed = path.read_bytes()
        if sealed[:_SEAL_BYTES] == _seal(source, data := sealed[_SEAL_BYTES:]):
            return data
    return None


def _seal(source: str, data: bytes) -> bytes:
    return sha256(source.encode() + data).digest()
