"""What one step takes in one layout: a roofline for each block, on the block's slowest rank."""

from collections import Counter
from dataclasses import dataclass
from functools import lru_cache
from math import hypot, inf, sqrt
from statistics import NormalDist
from typing import NamedTuple

from launcher.job.job import Job
from launcher.job.planner.cluster import ClusterSpec
from runtime.distributed.link_use import min_overlapped_tokens, sends_shares, tiny_pass_tokens
from runtime.layout import Axis, Layout, Split
from runtime.mem_cache.shapes import by_axis
from runtime.models.checkpoint.checkpoint import Checkpoint
from runtime.models.layers.block import BlockSpec, MixerSpec
from runtime.models.layers.tensors import ITEM_BYTES, WeightSize
from runtime.models.sizes import WeightSizes
from runtime.models.spec import HEAD


@dataclass(frozen=True)
class Efficiency:
    """The shares of a device's peak rates that a step reaches, and its fixed overheads."""

    reading: float
    matrices: float
    layer_seconds: float
    step_seconds: float
    overlap: float  # how much of the shorter is hidden, when a block runs beside an all-reduce


# A CPU is described by what its own kernels reach on a matmul of one token, and on a large one.
# A plain read loop is no guide: the kernels have reached from 0.7 to 1.2 times its rate.
CPU = Efficiency(
    reading=1.0,
    matrices=0.9,  # norms, activations and ragged tiles run between the matmuls
    layer_seconds=30e-6,  # about ten kernel calls from a tape
    step_seconds=500e-6,  # decoding a plan, checking its stamps, and sampling
    overlap=0.9,  # the thread that runs TCP interrupts the kernels
)
# A GPU is described by its data sheet, which no kernel reaches.
GPU = Efficiency(
    reading=0.8,  # refresh, and the start and tail of each short kernel
    matrices=0.7,  # the clock falls under load, and the last wave of tiles is not full
    layer_seconds=30e-6,  # about ten kernels in a graph
    step_seconds=200e-6,  # uploading inputs and sampling; the host's own work is overlapped
    overlap=0.8,  # NCCL's kernels take some of the card's cores and memory bandwidth
)
# The bytes a second, each way, that keep a core busy with TCP. It is near the low end of what
# virtual links reach, which have no card to offload to, to promise nothing that ranks decline.
_TCP_RATE = 2e8


def cluster_efficiency(cluster: ClusterSpec) -> Efficiency:
    return GPU if cluster.gpu else CPU


class StepShape(NamedTuple):
    """The size of a step whose time is to be predicted."""

    tokens: int
    sequences: int  # each reads its own context and state, and samples a token
    context: float  # tokens that each token attends to


class StepTime(NamedTuple):
    """The predicted seconds of a step, in a full pipeline and alone."""

    slowest: float  # the stage or link that limits a full pipeline
    latency: float  # of the step alone, through all stages and links


_Rates = list[tuple[float, float]]
"""The bandwidth and the FLOPS of each member of a stage."""


class _Weights(NamedTuple):
    """The size of the matrices of one head, column, expert or router."""

    parameters: float
    nbytes: float


class _Part(NamedTuple):
    """One axis of a half layer, as a stage's ranks divide it, for predicting its time."""

    split: Split
    unit: _Weights
    shares: tuple[int, ...]  # of each member of the stage


class _HalfLayer(NamedTuple):
    """A half layer whose time is predicted: what a stage computes between two all-reduces."""

    spec: BlockSpec
    router: _Weights  # which every member holds whole
    parts: tuple[_Part, ...]


class StepModel:
    """Predicts the seconds of a step in one layout on one cluster."""

    def __init__(self, job: Job, layout: Layout, cluster: ClusterSpec) -> None:
        config, stored = job.config, job.checkpoint.dtype
        self._hidden = job.checkpoint.spec.hidden
        self._layout = layout
        self._cluster = cluster
        self._efficiency = cluster_efficiency(cluster)
        self._blocks = _blocks(job.checkpoint, config.weight_dtype(stored), layout)
        self._head = _weights(
            [WeightSizes(job.checkpoint, config.weight_dtype(stored)).rows(HEAD, 1)]
        )
        self._cache_width = ITEM_BYTES[config.cache_dtype(stored)]
        # CPU kernels work in float32, which is cast down only for the network.
        self._local_width = self._cache_width if cluster.gpu else 4
        self._cache_bytes = {  # of one head: for a token of paged KV, or for a whole state
            axis: shape.cell_bytes / (config.page_size if axis is Axis.KV_HEAD else 1)
            for axis, shape in by_axis(job.shapes).items()
        }
        # One thread runs a CPU's all-reduces, while the rank's other cores compute.
        carrying = 0.0 if cluster.gpu else min(1.0, cluster.network.rate / _TCP_RATE)
        self._idle_share = 1 - carrying / cluster.cores
        # Blom's estimate of the greatest of so many normal draws.
        self._deviations = NormalDist().inv_cdf((layout.tp - 0.375) / (layout.tp + 0.25))

    def time(self, step: StepShape) -> StepTime:
        layout = self._layout
        links = [self._send(stage, step.tokens) for stage in range(layout.pp - 1)]
        full, alone = (
            [self._stage(stage, step, readers) for stage in range(layout.pp)]
            for readers in (layout.ranks, layout.tp)
        )
        if self._cluster.gpu:  # NCCL holds a card for its receive, beside which its send runs
            first = links[:1] if layout.tp > 1 else []  # whose next all-reduce awaits the send
            waits = [first, *(links[stage - 1 : stage + 1] for stage in range(1, layout.pp))]
            full = [own + max(each, default=0.0) for own, each in zip(full, waits, strict=True)]
        return StepTime(max(full + links), sum(alone + links))

    def link_seconds(self) -> float:
        """The seconds of one token over the slowest link between stages."""
        return max((self._send(stage, 1) for stage in range(self._layout.pp - 1)), default=0.0)

    def _stage(self, stage: int, step: StepShape, readers: int) -> float:
        """The seconds of one stage, while `readers` devices of the cluster work at once."""
        layout, efficiency, hidden = self._layout, self._efficiency, self._hidden
        members = layout.members(stage)
        rates = [
            (self._cluster.bandwidth(device, readers) * efficiency.reading, device.flops)
            for device in self._cluster.devices[members.start : members.stop]
        ]
        seconds = efficiency.step_seconds + (
            self._layers_in_halves(stage, step, rates)
            if self._is_overlapped(stage, step, rates)
            else self._layers(stage, step, rates)
        )
        if stage == 0:
            seconds += self._all_reduce(members, step.tokens * hidden)  # of the embedding
        if stage == layout.pp - 1:
            seconds += self._all_reduce(members, step.sequences) + max(
                len(layout.vocabulary(rank)) * self._matmul(self._head, step.sequences, *each)
                for rank, each in zip(members, rates, strict=True)
            )
        return seconds

    def _layers(self, stage: int, step: StepShape, rates: _Rates) -> float:
        """The seconds of a stage's layers, when each block waits for its all-reduce."""
        return sum(count * (own + link) for own, link, count in self._compute(stage, step, rates))

    def _layers_in_halves(self, stage: int, step: StepShape, rates: _Rates) -> float:
        """The same, when each half of the step computes during the other's all-reduce."""
        half = StepShape(-(-step.tokens // 2), -(-step.sequences // 2), step.context)
        blocks, overlap = self._compute(stage, half, rates), self._efficiency.overlap
        return min(blocks[0][:2]) + sum(
            2 * count * (own + link - overlap * min(own, self._idle_share * link))
            for own, link, count in blocks
        )

    def _is_overlapped(self, stage: int, step: StepShape, rates: _Rates) -> bool:
        """Apply the ranks' own rule to what they would measure at boot."""
        layout, members = self._layout, self._layout.members(stage)
        links = len(members) if self._cluster.gpu else len(self._cluster.nodes(members))
        if links == 1 or step.tokens == 1:
            return False
        tiny = StepShape(tiny_pass_tokens(layout.geometry), 1, 0)
        sums = 2 * layout.partition[stage] * self._all_reduce(members, step.tokens * self._hidden)
        pass_seconds = self._layers(stage, tiny, rates)
        least = min_overlapped_tokens(pass_seconds, sums / step.tokens, self._idle_share)
        return least is not None and step.tokens >= least

    def _compute(
        self, stage: int, step: StepShape, rates: _Rates
    ) -> list[tuple[float, float, int]]:
        """For each distinct block of a stage: its seconds on the slowest member, those of its
        all-reduce, and its count."""
        overhead, members = self._efficiency.layer_seconds / 2, self._layout.members(stage)
        found = []
        for block, count in self._blocks[stage].items():
            own = overhead + max(self._block(block, at, step, *it) for at, it in enumerate(rates))
            values = step.tokens * self._hidden * block.spec.sums
            found.append((own, self._all_reduce(members, values, idle=own), count))
        return found

    def _block(
        self, block: _HalfLayer, member: int, step: StepShape, bandwidth: float, flops: float
    ) -> float:
        """The seconds of a block on one member of its stage."""
        seconds = self._matmul(block.router, step.tokens, bandwidth, flops)
        for split, unit, shares in block.parts:
            own, rows = shares[member], float(step.tokens)
            used: float = own
            if split.top_k:
                # Tokens are taken to choose evenly and independently, and only chosen units are
                # read. The stage waits for the member whose units happen to be chosen most.
                chance = split.top_k / split.size
                read = 1 - (1 - chance) ** step.tokens
                chosen = own * read + self._deviations * sqrt(own * read * (1 - read))
                used, rows = min(chosen, own, step.tokens * split.top_k), rows * chance / read
            seconds += used * self._matmul(unit, rows, bandwidth, flops)
            if isinstance(block.spec, MixerSpec):
                cost = block.spec.cost(*step)
                reached = cost.gpu_efficiency if self._cluster.gpu else cost.cpu_efficiency
                reading = cost.cache_reads * self._cache_bytes[split.axis] / bandwidth
                seconds += own * max(reading, cost.flops / (flops * reached))
        return seconds

    def _matmul(self, weights: _Weights, rows: float, bandwidth: float, flops: float) -> float:
        """The seconds of a matmul. Quantised weights save reading, but no arithmetic."""
        work = 2 * rows * weights.parameters
        seconds = weights.nbytes / bandwidth, work / (flops * self._efficiency.matrices)
        # A core reads little ahead while it multiplies, so near the bend it pays for some of both.
        return max(seconds) if self._cluster.gpu else hypot(*seconds)

    def _all_reduce(self, members: range, values: int, idle: float = inf) -> float:
        """Each node sums its own terms first, so that the network carries one term a node."""
        cluster, nodes = self._cluster, self._cluster.nodes(members)
        within = cluster.link.all_reduce_seconds(values * self._local_width, max(nodes.values()))
        size = values * self._cache_width
        return within + cluster.network.all_reduce_seconds(size, len(nodes), idle)

    def _send(self, stage: int, tokens: int) -> float:
        """Each member sends the residual stream to its own peer in the next stage, or only a
        share of it, which that stage then gathers."""
        cluster, layout, values = self._cluster, self._layout, tokens * self._hidden
        senders = layout.members(stage)
        leaving = cluster.nodes(
            rank for rank in senders if cluster.node(rank) != cluster.node(rank + layout.tp)
        )
        if not leaving:
            return cluster.link.seconds(values * self._local_width)
        size = max(leaving.values()) * values * self._cache_width
        if not sends_shares(senders, cluster.node):
            return cluster.network.seconds(size)
        gather = self._all_reduce(layout.members(stage + 1), values) / 2  # one of its two trips
        return cluster.network.seconds(size / layout.tp) + gather


@lru_cache(maxsize=256)
def _blocks(checkpoint: Checkpoint, dtype: str, layout: Layout) -> list[Counter[_HalfLayer]]:
    """For each stage, its distinct blocks and how often each occurs."""
    spec, sizes = checkpoint.spec, WeightSizes(checkpoint, dtype)
    stages = [Counter[_HalfLayer]() for _ in layout.partition]
    for stage, blocks in enumerate(stages):
        members = layout.members(stage)
        for layer in layout.layers(members.start):
            for block in spec.layers[layer]:
                parts = tuple(
                    _Part(
                        it,
                        _weights(block.sizes(sizes, layer, it.axis, range(it.size)), it.size),
                        tuple(len(layout.share(it.axis, layer, rank)) for rank in members),
                    )
                    for it in block.splits(spec.column_group)
                )
                blocks[
                    _HalfLayer(block, _weights(sizes.projection(block.router(layer), 1)), parts)
                ] += 1
    return stages


def _weights(sizes: list[WeightSize], units: int = 1) -> _Weights:
    return _Weights(
        sum(each.parameters for each in sizes) / units, sum(each.nbytes for each in sizes) / units
    )
