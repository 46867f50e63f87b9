"""What must be equal on all the nodes of a server, and how two of them differ."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict, astuple, replace
from importlib.metadata import version
from typing import Any

from launcher.job import Job
from runtime.models.checkpoint import Checkpoint

Identity = dict[str, str]

_SAMPLE_BYTES = 1024
_MOST_NAMED = 4


def identify(job: Job) -> Identity:
    """Of the files as they are now, which is how new ranks will find them."""
    job = replace(job)  # a copy opens the checkpoints again
    return {
        "the version of flipserve": version("flipserve"),
        "the version of torch": version("torch").partition("+")[0],
        **job.config.shared_flags(),
        **_model("model", job.checkpoint),
        **(_model("draft model", job.skimmer.checkpoint) if job.skimmer else {}),
    }


def difference(ours: Identity, theirs: Identity) -> str | None:
    """In words that read the same on both nodes. `ours` is that of the node which leads."""
    found = [
        f"{name} is {theirs.get(name, 'unknown')} there but {ours.get(name, 'unknown')} on the "
        "leading node"
        for name in ours | theirs
        if ours.get(name) != theirs.get(name)
    ]
    if not found:
        return None
    if len(found) > _MOST_NAMED:
        found[_MOST_NAMED:] = [f"and {len(found) - _MOST_NAMED} more"]
    return f"{', '.join(found)}; give every node the same version, model and flags"


def _model(role: str, checkpoint: Checkpoint) -> Identity:
    encodings = sorted((key, astuple(each)) for key, each in checkpoint.encodings.items())
    described = asdict(checkpoint.spec) | {"quantised weights": tuple(encodings)}
    return {
        **dict(_leaves(f"the {role}'s ", described)),
        f"the digest of the {role}'s weights": _digest(checkpoint),
    }


def _leaves(prefix: str, values: dict[str, Any]) -> Iterator[tuple[str, str]]:
    for name, value in values.items():
        if isinstance(value, dict):
            yield from _leaves(f"{prefix}{name}.", value)
        elif isinstance(value, tuple):
            yield prefix + name, f"{len(value)} with digest {_short(repr(value).encode())}"
        else:
            yield prefix + name, str(value)


def _digest(checkpoint: Checkpoint) -> str:
    """Of the middle of every tensor. That tells fine-tunes apart without reading gigabytes, and
    does not depend on how the checkpoint is cut into files."""
    samples, by_file = {}, defaultdict(list)
    for key, tensor in checkpoint.tensors.items():
        by_file[tensor.file].append((key, tensor))
    for path, tensors in by_file.items():
        with path.open("rb") as file:
            header_bytes = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(header_bytes))
            for key, tensor in tensors:
                start, end = header[tensor.name]["data_offsets"]
                size = min(_SAMPLE_BYTES, end - start)
                file.seek(8 + header_bytes + (start + end - size) // 2)
                samples[key] = tensor.dtype.encode() + file.read(size)
    return _short(b"".join(samples[key] for key in sorted(samples)))


def _short(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:12]
