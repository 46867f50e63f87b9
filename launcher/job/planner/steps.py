"""What one step takes in one layout: a roofline for each block, on the block's slowest rank."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from math import sqrt
from statistics import NormalDist
from typing import NamedTuple

from launcher.job.job import Job
from launcher.job.planner.cluster import ClusterSpec
from runtime.layout import Axis, Layout
from runtime.mem_cache.shapes import ITEM_BYTES
from runtime.models.checkpoint.checkpoint import Checkpoint
from runtime.models.sizes import WeightSize, WeightSizes


@dataclass(frozen=True)
class Efficiency:
    """Shares of a device's rates that a step reaches, and the time that no rate explains."""

    reading: float
    matrices: float
    attention: float
    gdn: float
    layer_seconds: float
    step_seconds: float


# A CPU is described by what a read loop and a large matrix product were measured to reach.
CPU = Efficiency(
    reading=0.9,  # the prefetcher starts anew on each matrix
    matrices=0.9,  # norms, activations and ragged tiles run between the products
    attention=0.7,  # the softmax is not a product, and pages break the tiles
    gdn=0.5,  # a token's update loads and stores the state for every two multiply-adds
    layer_seconds=100e-6,  # about ten kernel calls from Python
    step_seconds=500e-6,  # decoding a plan, checking its stamps, and sampling
)
# A GPU is described by its data sheet, which no kernel reaches.
GPU = Efficiency(
    reading=0.8,  # refresh, and the start and tail of each short kernel
    matrices=0.7,  # the clock falls under load, and the last wave of tiles is not full
    attention=0.5,  # the softmax does not run on tensor cores
    gdn=0.1,  # small products, and a scan that is sequential over chunks
    layer_seconds=30e-6,  # about ten kernels in a graph
    step_seconds=200e-6,  # uploading inputs and sampling; the host's own work is overlapped
)
# For each element of a state and each token: a decay, and multiply-adds to recall, write and read.
_GDN_FLOPS = 7


def cluster_efficiency(cluster: ClusterSpec) -> Efficiency:
    return GPU if cluster.gpu else CPU


class StepShape(NamedTuple):
    tokens: int
    sequences: int  # each reads its own context and state, and samples a token
    context: float  # tokens that each token attends to


class StepTime(NamedTuple):
    slowest: float  # the stage or link that limits a full pipeline
    latency: float  # of the step alone, through all stages and links


class _Weights(NamedTuple):
    parameters: float
    nbytes: float


class _Part(NamedTuple):
    axis: Axis
    unit: _Weights  # of one head, column or expert
    shares: tuple[int, ...]  # of each member of the stage


_Block = tuple[_Part, ...]
"""What a stage computes between two all-reduces: a mixer, or an MLP with its experts."""


class StepModel:
    def __init__(self, job: Job, layout: Layout, cluster: ClusterSpec) -> None:
        config, stored = job.config, job.checkpoint.dtype
        self._spec = job.checkpoint.spec
        self._layout = layout
        self._cluster = cluster
        self._efficiency = cluster_efficiency(cluster)
        self._blocks = partial(_blocks, job.checkpoint, config.weight_dtype(stored), layout)
        self._head = _weights([WeightSizes(job.checkpoint, config.weight_dtype(stored)).head(1)])
        self._cache_width = ITEM_BYTES[config.cache_dtype(stored)]
        # CPU kernels work in float32, which is narrowed only for the network.
        self._local_width = self._cache_width if cluster.gpu else 4
        self._state_bytes = job.shapes["state"].cell_bytes if self._spec.gdn else 0
        self._kv_bytes = job.shapes["kv"].cell_bytes / config.page_size

    def time(self, step: StepShape) -> StepTime:
        layout = self._layout
        links = [self._send(stage, step.tokens) for stage in range(layout.pp - 1)]
        full, alone = (
            [self._stage(stage, step, readers) for stage in range(layout.pp)]
            for readers in (layout.ranks, layout.tp)
        )
        return StepTime(max(full + links), sum(alone + links))

    def link_seconds(self) -> float:
        """For one token over the slowest link between stages."""
        return max((self._send(stage, 1) for stage in range(self._layout.pp - 1)), default=0.0)

    def _stage(self, stage: int, step: StepShape, readers: int) -> float:
        """`readers`: how many devices of the cluster work at the same time."""
        layout, efficiency, hidden = self._layout, self._efficiency, self._spec.hidden
        members = layout.members(stage)
        rates = [
            (self._cluster.bandwidth(device, readers) * efficiency.reading, device.flops)
            for device in self._cluster.devices[members.start : members.stop]
        ]
        all_reduce = self._all_reduce(members, step.tokens * hidden)
        seconds = efficiency.step_seconds + layout.partition[stage] * efficiency.layer_seconds
        for block, count in self._blocks(stage).items():
            parts = (self._part(part, step, rates) for part in block)
            seconds += count * (max(map(sum, zip(*parts, strict=True))) + all_reduce)
        if stage == 0:
            seconds += all_reduce  # of the embedding
        if stage == layout.pp - 1:
            seconds += self._all_reduce(members, step.sequences) + max(
                len(layout.vocabulary(rank)) * self._product(self._head, step.sequences, *each)
                for rank, each in zip(members, rates, strict=True)
            )
        return seconds

    def _part(self, part: _Part, step: StepShape, rates: list[tuple[float, float]]) -> list[float]:
        """On each member."""
        members = zip(part.shares, rates, strict=True)
        if part.axis is Axis.EXPERT:
            return [self._experts(part, own, step.tokens, *each) for own, each in members]
        unit = {each: self._unit(part, step, *each) for each in set(rates)}
        return [share * unit[each] for share, each in members]

    def _experts(self, part: _Part, own: int, tokens: int, bandwidth: float, flops: float) -> float:
        """Tokens are taken to choose evenly and independently, and only chosen experts are read.
        The stage waits for the member whose experts happen to be chosen most."""
        experts, members = self._spec.experts, len(part.shares)
        assert experts is not None
        chance = experts.top_k / experts.total
        read = 1 - (1 - chance) ** tokens  # the share of experts
        # Blom's estimate of the greatest of so many normal draws.
        deviations = NormalDist().inv_cdf((members - 0.375) / (members + 0.25))
        chosen = own * read + deviations * sqrt(own * read * (1 - read))
        each = self._product(part.unit, tokens * chance / read, bandwidth, flops)
        return min(chosen, own, tokens * experts.top_k) * each

    def _unit(self, part: _Part, step: StepShape, bandwidth: float, flops: float) -> float:
        """For one head, or one MLP column."""
        attention, gdn, axis = self._spec.attention, self._spec.gdn, part.axis
        seconds = self._product(part.unit, step.tokens, bandwidth, flops)
        if axis is Axis.KV_HEAD:
            values = 2 * attention.head_dim * step.context
            read = step.sequences * step.context * self._kv_bytes
            work = 2 * step.tokens * attention.group * values
            seconds += max(read / bandwidth, work / (flops * self._efficiency.attention))
        elif axis is Axis.STATE_HEAD and gdn:
            read = step.sequences * 2 * self._state_bytes  # and written back
            work = step.tokens * _GDN_FLOPS * gdn.group * gdn.key_dim * gdn.value_dim
            seconds += max(read / bandwidth, work / (flops * self._efficiency.gdn))
        return seconds

    def _product(self, weights: _Weights, rows: float, bandwidth: float, flops: float) -> float:
        """Quantised weights are widened in the kernel, so they save reading and no arithmetic."""
        work = 2 * rows * weights.parameters
        return max(weights.nbytes / bandwidth, work / (flops * self._efficiency.matrices))

    def _all_reduce(self, members: range, values: int) -> float:
        """Each node sums its own terms first, so that the network carries one term a node."""
        cluster, nodes = self._cluster, self._cluster.nodes(members)
        within = cluster.link.all_reduce_seconds(values * self._local_width, max(nodes.values()))
        return within + cluster.network.all_reduce_seconds(values * self._cache_width, len(nodes))

    def _send(self, stage: int, tokens: int) -> float:
        """Each member sends the whole residual stream to its own peer in the next stage."""
        cluster, layout, values = self._cluster, self._layout, tokens * self._spec.hidden
        leaving = cluster.nodes(
            rank
            for rank in layout.members(stage)
            if cluster.node(rank) != cluster.node(rank + layout.tp)
        )
        if leaving:
            return cluster.network.seconds(max(leaving.values()) * values * self._cache_width)
        return cluster.link.seconds(values * self._local_width)


@lru_cache(maxsize=256)
def _blocks(checkpoint: Checkpoint, dtype: str, layout: Layout, stage: int) -> Counter[_Block]:
    holdings, geometry, members = (
        WeightSizes(checkpoint, dtype),
        layout.geometry,
        layout.members(stage),
    )

    def parts(layer: int, *axes: Axis) -> Iterator[_Part]:
        for axis in axes:
            if size := geometry.size_in(axis, layer):
                unit = _weights(holdings.share(axis, layer, range(size)), size)
                shares = tuple(len(layout.share(axis, layer, rank)) for rank in members)
                yield _Part(axis, unit, shares)

    blocks = Counter[_Block]()
    for layer in layout.layers(members.start):
        router = _Part(Axis.MLP, _weights(holdings.router(layer)), (1,) * layout.tp)
        blocks[tuple(parts(layer, geometry.mixers[layer]))] += 1
        blocks[(router, *parts(layer, Axis.MLP, Axis.EXPERT))] += 1
    return blocks


def _weights(held: Sequence[WeightSize], units: int = 1) -> _Weights:
    return _Weights(
        sum(each.parameters for each in held) / units, sum(each.nbytes for each in held) / units
    )
