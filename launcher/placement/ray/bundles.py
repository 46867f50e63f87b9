"""What to ask Ray for, and which rank gets which part of what it gave."""

from collections import Counter
from collections.abc import Mapping, Sequence

from launcher.config.server_config import ServerConfig

Resources = Mapping[str, float]


def choose_device(config: ServerConfig, nodes: Sequence[Resources]) -> str:
    """Settle `--device auto`. A rank cannot, as Ray shows an actor only the GPUs it asked for."""
    if config.device != "auto":
        return config.device
    has_gpus = any(node.get("GPU", 0) for node in nodes)
    return "cuda" if has_gpus and not config.has_cpu_kernels else "cpu"


def needs(config: ServerConfig) -> dict[str, float]:
    """Return the resources of one rank."""
    return {"CPU": 1, "GPU": 1} if config.device == "cuda" else {"CPU": 1}


def bundle_sizes(config: ServerConfig, nodes: Sequence[Resources]) -> list[int]:
    """List the numbers of ranks to a bundle that fit the nodes, best first. A bundle stays on one
    node, so that of a whole stage keeps its all-reduces off the network."""
    rooms = [_room(config, node) for node in nodes]
    return [
        size
        for size in dict.fromkeys([config.tp, 1])
        if sum(room // size * size for room in rooms) >= config.ranks
    ]


def shortage(config: ServerConfig, nodes: Sequence[Resources], free: Resources) -> str:
    kinds = needs(config)
    have = " and ".join(
        f"{sum(node.get(kind, 0) for node in nodes):g} {kind}(s), {free.get(kind, 0):g} free"
        for kind in kinds
    )
    return (
        f"--pp {config.pp} --tp {config.tp} needs {' and '.join(f'one {kind}' for kind in kinds)} "
        f"for each of {config.ranks} rank(s), but Ray's {len(nodes)} node(s) have {have}; add "
        "nodes, end other jobs, or use fewer ranks"
    )


def assign_bundles(bundle_nodes: Sequence[str], size: int, tp: int) -> list[int]:
    """Give each rank a bundle, such that a node's ranks are consecutive. Nodes that hold whole
    stages come first, where no other can shift their edges. The fullest of them leads."""
    ranks = Counter(node for node in bundle_nodes for _ in range(size))

    def place(bundle: int) -> tuple[bool, int, str]:
        node = bundle_nodes[bundle]
        return ranks[node] % tp > 0, -ranks[node], node

    return [bundle for bundle in sorted(range(len(bundle_nodes)), key=place) for _ in range(size)]


def _room(config: ServerConfig, node: Resources) -> int:
    return min(int(node.get(kind, 0) // amount) for kind, amount in needs(config).items())
