"""Where a server's ranks run, behind one interface for whoever supervises them."""

import asyncio
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from importlib.util import find_spec
from typing import Protocol

import zmq

from launcher.config.server_config import ServerConfig
from launcher.job.job import Job
from launcher.job.resolve import find_job, name_run_folder
from launcher.placement.interface import LeaderChannels, LeaderSockets
from launcher.placement.local_ranks import LocalRanks
from launcher.placement.nodes.placement import open_nodes
from runtime.distributed.control.channels import Endpoints
from runtime.errors import BootError

_TICK_SECONDS = 0.02


class Placement(Protocol):
    """Runs one generation of ranks at a time. Each of its waits may be cancelled."""

    job: Job

    @property
    def dropped(self) -> int:
        """Connections and frames of strangers, at sockets of the launcher's own."""

    @property
    def endpoints(self) -> Endpoints:
        """Of the generation that was started last, as the launcher reaches them."""

    async def start(self, context: zmq.Context, kept_context: int) -> LeaderChannels:
        """Start fresh ranks, of which no earlier one can reach the channels. Waits for nodes that
        are away, but not for the boot. Raises BootError if they cannot be started.
        `kept_context` is for their `Job`."""

    async def failure(self) -> str:
        """Wait until a rank or a node of this generation is lost, and say which and why."""

    async def stall(self) -> str | None:
        """Say which rank is stopped or which node is silent, if any. A slow step is neither.

        Call it every `STALL_LOOK_SECONDS`, once the ranks have booted.
        """

    async def stop(self) -> None:
        """End this generation, also if it has hung or has only partly started."""


class LocalPlacement:
    """All the ranks on this host."""

    def __init__(self, job: Job, node_module: str) -> None:
        self.job = job
        self._node_module = node_module
        self._sockets = LeaderSockets()
        self._ranks: LocalRanks | None = None

    @property
    def dropped(self) -> int:
        return self._sockets.dropped

    @property
    def endpoints(self) -> Endpoints:
        return self._sockets.endpoints

    async def start(self, context: zmq.Context, kept_context: int) -> LeaderChannels:
        job = replace(self.job, run_folder=name_run_folder(), kept_context=kept_context)
        os.mkdir(job.run_folder, 0o700)
        self._ranks = LocalRanks(job, self._node_module)
        return self._sockets.connect(context, job.endpoints)

    async def failure(self) -> str:
        assert self._ranks is not None
        # A thread that waited for a process stuck in the kernel would keep the launcher alive.
        while (failure := self._ranks.poll()) is None:
            await asyncio.sleep(_TICK_SECONDS)
        return failure

    async def stall(self) -> str | None:
        assert self._ranks is not None
        return self._ranks.stall()

    async def stop(self) -> None:
        ranks, self._ranks = self._ranks, None
        if ranks is not None:
            await asyncio.shield(asyncio.to_thread(ranks.stop))


@contextmanager
def open_placement(
    config: ServerConfig, node_module: str = "launcher.worker.node"
) -> Iterator[Placement]:
    if config.ray_address is not None:
        if find_spec("ray") is None:
            raise BootError(
                "--ray-address needs Ray; run pip install 'flipserve[ray]' on every node"
            )
        # Ray reads these when it is imported. It would fold the ranks' similar lines into one.
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
        os.environ.setdefault("RAY_DEDUP_LOGS", "0")
        from launcher.placement.ray.placement import open_ray

        with open_ray(config, node_module) as actors:
            yield actors
    elif config.nnodes > 1:
        with open_nodes(config, node_module) as nodes:
            yield nodes
    else:
        yield LocalPlacement(find_job(config), node_module)
