"""A hash of each tensor's bytes, remembered for each file so that only a first boot reads them."""

import json
import logging
import os
import struct
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256
from pathlib import Path
from zlib import crc32

from runtime.errors import BootError
from runtime.files import cache_folder, read_cached, write_cached
from runtime.models.checkpoint.headers import StoredTensor

logger = logging.getLogger(__name__)

_BLOCK_BYTES = 1 << 20
_THREADS = 8
_MAX_MEMOS = 4096
_SAMPLES, _SAMPLE_BYTES = 16, 1024
# A file system's clock ticks, at worst once in two seconds. A file that changed within the last
# tick may change again and keep its times, so its hashes are not remembered.
_SETTLED_SECONDS = 2.0


def tensor_hashes(tensors: Mapping[str, StoredTensor]) -> dict[str, str]:
    """Return each tensor's SHA-256 in hex, under the same keys."""
    names: dict[Path, set[str]] = {}
    for tensor in tensors.values():
        names.setdefault(tensor.file, set()).add(tensor.name)
    hashes = {file: _file_hashes(file, wanted) for file, wanted in names.items()}
    return {key: hashes[tensor.file][tensor.name] for key, tensor in tensors.items()}


def _file_hashes(file: Path, names: set[str]) -> dict[str, str]:
    try:
        with file.open("rb") as opened:
            descriptor = opened.fileno()
            state = _state(descriptor)
            memo = cache_folder("weights") / sha256(os.fsencode(file.resolve())).hexdigest()[:32]
            if names <= (known := json.loads(read_cached(memo, state) or "{}")).keys():
                return known
            settled = abs(time.time() - os.fstat(descriptor).st_ctime) >= _SETTLED_SECONDS
            logger.info("hashing %s; later boots skip this", file)
            hashes = _hash_tensors(descriptor, sorted(names))
            if _state(descriptor) != state:
                raise BootError(f"{file} changed while it was read; start again once it is whole")
    except OSError as error:
        raise BootError(f"cannot read {file} ({error}); check its permissions") from None
    if settled:  # without the memo, the next boot only hashes again
        write_cached(memo, json.dumps(hashes).encode(), _MAX_MEMOS, state)
    return hashes


def _hash_tensors(descriptor: int, names: list[str]) -> dict[str, str]:
    """A safetensors file is the length of a JSON header, that header, and the tensors' bytes."""
    (length,) = struct.unpack("<Q", os.pread(descriptor, 8, 0))
    header = json.loads(os.pread(descriptor, length, 8))

    def one(name: str) -> str:
        start, end = (8 + length + offset for offset in header[name]["data_offsets"])
        digest = sha256()
        for at in range(start, end, _BLOCK_BYTES):
            digest.update(os.pread(descriptor, min(_BLOCK_BYTES, end - at), at))
        return digest.hexdigest()

    with ThreadPoolExecutor(_THREADS) as threads:
        return dict(zip(names, threads.map(one, names), strict=True))


def _state(descriptor: int) -> str:
    """Describe a file so that a change shows. A copy can keep size and modification time, but not
    inode and change time. Two reproducible images can agree in all four, so bytes are sampled."""
    status = os.fstat(descriptor)
    starts = (status.st_size * at // _SAMPLES for at in range(_SAMPLES))
    samples = [crc32(os.pread(descriptor, _SAMPLE_BYTES, start)) for start in starts]
    return str([status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino, *samples])
