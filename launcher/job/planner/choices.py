"""Every way to lay a model out on a number of ranks."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from launcher.config.server_config import ServerConfig
from launcher.job.job import Job
from launcher.job.planner.model import planned_job
from runtime.errors import BootError


def choices(job: Job, ranks: int) -> Iterator[Job]:
    """Yield a job for each single layout and each pair of layouts, with this job's other flags."""
    layers = len(job.checkpoint.spec.layers)
    stages = [count for count in range(1, min(ranks, layers) + 1) if ranks % count == 0]
    for pp in stages:
        for decode_pp in stages:
            single = decode_pp == pp
            config = replace(
                job.config,
                pp=pp,
                tp=ranks // pp,
                decode_pp=1 if single else decode_pp,
                pp_layer_partition=job.config.pp_layer_partition if pp == job.config.pp else None,
                flip_policy="off" if single else "auto",
            )
            with suppress(BootError):  # a draft head rules some out
                yield planned_job(config, job.checkpoint)


def layout_flags(config: ServerConfig) -> str:
    flags = f"--pp {config.pp} --tp {config.tp}"
    if config.decode_pp != 1:
        flags += f" --decode-pp {config.decode_pp}"
    if config.flip_policy != "auto":
        flags += f" --flip-policy {config.flip_policy}"
    return flags
