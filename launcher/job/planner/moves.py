"""What it takes to move sequences' pages and slots into the other layout."""

from collections import Counter
from functools import lru_cache
from typing import NamedTuple

from launcher.job.job import Job
from launcher.job.planner.cluster import ClusterSpec
from launcher.job.planner.steps import cluster_efficiency
from runtime.layout import Axis, Layout

# A cell is gathered into staging and scattered from it, and each copy both reads and writes.
_STAGING_TRAFFIC = 4


class MoveCost(NamedTuple):
    """The predicted cost of moving one sequence into the other layout."""

    size: int  # bytes that any rank sends to another
    seconds: float


def moved_bytes(job: Job, tokens: int) -> int:
    """The bytes that one sequence of this length sends between ranks."""
    return sum(size for (a, b), size in _traffic(job, tokens).items() if a != b)


def predict_move(job: Job, cluster: ClusterSpec, tokens: int) -> MoveCost:
    """Predict one sequence's move. Links work at once, so the busiest one sets the pace."""
    staged: Counter[int] = Counter()
    local: Counter[tuple[int, str]] = Counter()  # by rank and direction
    remote: Counter[tuple[int, str]] = Counter()  # by node and direction
    for (sender, receiver), size in _traffic(job, tokens).items():
        staged[sender] += size
        if cluster.node(sender) != cluster.node(receiver):
            remote.update({(cluster.node(sender), "out"): size})
            remote.update({(cluster.node(receiver), "in"): size})
        elif sender != receiver:
            local.update({(sender, "out"): size, (receiver, "in"): size})
    reading = cluster_efficiency(cluster).reading
    copying = max(
        staged[rank] * _STAGING_TRAFFIC / cluster.bandwidth(device, len(cluster.devices)) / reading
        for rank, device in enumerate(cluster.devices)
    )
    sending = max(
        link.seconds(max(loads.values())) if loads else 0.0
        for link, loads in ((cluster.link, local), (cluster.network, remote))
    )
    return MoveCost(moved_bytes(job, tokens), copying + sending)


def _traffic(job: Job, tokens: int) -> Counter[tuple[int, int]]:
    """Count bytes by (sender, receiver). A rank sends to itself what only changes position."""
    layouts, traffic = list(job.layouts.values()), Counter[tuple[int, int]]()
    blocks = {"kv": -(-tokens // job.config.page_size), "state": 1}
    for pool, shape in job.shapes.items():
        if pool not in blocks:  # a flip moves the running state, and leaves anchors where they are
            continue
        for pair, cells in _cells_sent(layouts[0], layouts[-1], shape.axis).items():
            traffic[pair] += cells * shape.cell_bytes * blocks[pool]
    return traffic


@lru_cache(maxsize=256)
def _cells_sent(source: Layout, target: Layout, axis: Axis) -> Counter[tuple[int, int]]:
    before, after = source.addresses(axis), target.addresses(axis)
    return Counter((old[0], after[cell][0]) for cell, old in before.items() if old != after[cell])
