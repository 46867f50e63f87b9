"""A server whose last rank rounds the routers' logits differently, and a model on which that shows.

`python -m devtools.rigs.unlike_ranks` takes the flags of `launch_server`.
"""

import re
import shutil
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from launcher.config.parser import parse_config
from launcher.job.job import Job
from launcher.placement.nodes.follower import follow
from launcher.serve.server import serve
from launcher.worker.hardware import Hardware
from launcher.worker.node import run_node
from launcher.worker.rank import run_rank
from runtime.models.shard import LayerShard, ShardLoader

MODULE = "devtools.rigs.unlike_ranks"


def make_tied_model(model: Path, folder: Path) -> Path:
    """Copy a model, with each layer's experts and their logits all equal.

    Any choice of experts then gives the same answer, unless the ranks choose differently.
    """
    file = shutil.copytree(model, folder) / "model.safetensors"
    tensors = load_file(file)
    for name, tensor in tensors.items():
        if name.endswith(("mlp.gate.weight", "experts.gate_up_proj", "experts.down_proj")):
            tensor[1:] = tensor[0]
        else:
            tensors[name] = tensors[re.sub(r"experts\.\d+", "experts.0", name)].clone()
    save_file(tensors, file, {"format": "pt"})
    return folder


def nudged(layer: LayerShard) -> LayerShard:
    """Raise the last bit of every logit of a layer's router but the first."""
    if (exact := layer.router) is None:
        return layer

    def router(x: Tensor) -> Tensor:
        logits = exact(x)
        logits[:, 1:].nextafter_(torch.tensor(torch.inf))
        return logits

    return replace(layer, router=router)


def _run(job: Job, hardware: Hardware, rank: int) -> None:
    load = ShardLoader._layer

    def load_nudged(*arguments: Any) -> LayerShard:
        return nudged(load(*arguments)) if rank == job.config.ranks - 1 else load(*arguments)

    with patch.object(ShardLoader, "_layer", load_nudged):
        run_rank(job, hardware, rank)


if __name__ == "__main__":
    if sys.argv[1:]:
        config = parse_config(sys.argv[1:])
        (follow if config.node_rank else serve)(config, MODULE)
    else:
        run_node(_run)
