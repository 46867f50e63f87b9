"""Chooses the placement that the flags ask for."""

import os
from contextlib import AbstractContextManager, nullcontext
from importlib.util import find_spec

from launcher.config.server_config import ServerConfig
from launcher.job.resolve import find_job
from launcher.placement.interface import Placement
from launcher.placement.local import LocalPlacement
from launcher.placement.local_ranks import NODE_MODULE
from launcher.placement.nodes.placement import open_nodes
from runtime.errors import BootError


def open_placement(
    config: ServerConfig, node_module: str = NODE_MODULE
) -> AbstractContextManager[Placement]:
    if config.nnodes > 1:
        return open_nodes(config, node_module)
    if config.ray_address is None:
        return nullcontext(LocalPlacement(find_job(config), node_module))
    if find_spec("ray") is None:
        raise BootError("--ray-address needs Ray; run pip install 'flipserve[ray]' on every node")
    # Ray reads these when it is imported. It would fold the ranks' similar lines into one.
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    os.environ.setdefault("RAY_DEDUP_LOGS", "0")
    from launcher.placement.ray.placement import open_ray

    return open_ray(config, node_module)
