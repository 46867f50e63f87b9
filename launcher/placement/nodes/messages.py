"""What the launchers of an `--nnodes` cluster say to each other, and on what connection.

A follower's session is one TCP connection, so nothing in it is lost or reordered.
The follower sends NodeHello and NodeIdle. Each generation is then StartRanks, perhaps RanksFailed,
StopRanks, and NodeIdle again, until node 0 says Goodbye. A NodeStatus comes every second.
"""

import os

import zmq
from msgspec import Struct

from launcher.config.server_config import ServerConfig
from launcher.job.job import Topology
from launcher.placement.allocation import PortOffer, silence_seconds
from launcher.placement.identity import Identity
from launcher.placement.local_ranks import TOKEN_VARIABLE
from runtime.distributed.control.curve import ClusterKeys
from runtime.errors import BootError

_SHORTEST_TOKEN = 16


class NodeHello(Struct, tag="Hello"):
    """A node's request to join. Every version must read this and `Goodbye`, to name a mismatch."""

    node_rank: int
    host: str
    identity: Identity
    fault: str | None = None  # why this node cannot take part


class NodeIdle(Struct, tag=True):
    """Tells node 0 that no rank runs on a node, and which ports it keeps for the next."""

    offer: PortOffer


class RanksFailed(Struct, tag=True):
    """Tells node 0 why a node's ranks died or could not start."""

    reason: str


class NodeStatus(Struct, tag=True):
    """Tells node 0 that a node's launcher runs, and so do its ranks unless `stall` names one."""

    stall: str | None


class StartRanks(Struct, tag=True):
    """Tells a node to start its ranks."""

    topology: Topology
    identity: Identity  # a model's files may have changed since the nodes met


class StopRanks(Struct, tag=True):
    """Tells a node to kill its ranks."""


class NodePing(Struct, tag=True):
    """An empty message, whose sending tells node 0 whether a connection still exists."""


class Goodbye(Struct, tag="Farewell"):
    """Tells a node to exit: node 0 has shut down, or has refused it."""

    error: str | None = None


FromFollower = NodeHello | NodeIdle | RanksFailed | NodeStatus
ToFollower = StartRanks | StopRanks | NodePing | Goodbye


def read_keys() -> ClusterKeys:
    token = os.environ.get(TOKEN_VARIABLE, "").strip()
    if len(token) < _SHORTEST_TOKEN:
        problem = f"has fewer than {_SHORTEST_TOKEN} characters" if token else "is not set"
        raise BootError(
            f"{TOKEN_VARIABLE} {problem}; give every node the same secret, such as the output "
            "of `openssl rand -hex 32`"
        )
    return ClusterKeys.from_token(token)


def heartbeats(config: ServerConfig) -> dict[int, int]:
    """Return the socket options for ZMQ's own heartbeats, which a busy interpreter cannot delay."""
    quarter = int(silence_seconds(config.watchdog_timeout) * 250)
    return {zmq.HEARTBEAT_IVL: quarter, zmq.HEARTBEAT_TIMEOUT: 3 * quarter}


def hosts_of(config: ServerConfig) -> list[int]:
    """Return the node of each rank. Where they do not divide, the shares differ by one."""
    return [rank * config.nnodes // config.ranks for rank in range(config.ranks)]


def ranks_of(config: ServerConfig, node: int) -> list[int]:
    return [rank for rank, host in enumerate(hosts_of(config)) if host == node]
