"""Loads one model's weights onto a rank, for each of its layouts."""

from functools import partial

import torch

from launcher.job.job import Job
from launcher.worker.cores import processor_name
from runtime.devices.interface import Device
from runtime.distributed.transport import Transport
from runtime.kernels.interface import Kernels
from runtime.models.loader import Loader
from runtime.models.routing import route_locally_if_alike
from runtime.models.shard import Shard, ShardLoader
from runtime.phase_flip.arena import Arena
from runtime.protocol.plan import Phase


def load_shards(
    job: Job, loader: Loader, kernels: Kernels, device: Device, transport: Transport, swapped: float
) -> tuple[Arena, dict[Phase, Shard]]:
    spec, rank, target = job.checkpoint.spec, transport.rank, device.target
    shards = ShardLoader(loader, kernels, rank)
    arena = Arena(device, {phase: shards.sizes(it) for phase, it in job.layouts.items()}, swapped)
    loaded, fingerprint = {}, _fingerprint(target)
    for phase, layout in job.layouts.items():
        shard = arena.load(phase, partial(shards.load, layout))
        # At once, as the next layout's weights may take the place of these.
        group = transport.group(layout.members(layout.stage(rank)))
        loaded[phase] = route_locally_if_alike(shard, group, spec.hidden, target, fingerprint)
    return arena, loaded


def _fingerprint(target: torch.device) -> str:
    """Describe what decides how a rank rounds: ranks that differ may get different bits."""
    if target.type == "cuda":
        card = torch.cuda.get_device_properties(target)
        device = f"{card.name} x{card.multi_processor_count}"
    else:
        device = f"{processor_name()} x{torch.get_num_threads()}"
    return f"{device}, torch {torch.__version__}, CUDA {torch.version.cuda}"
