"""Which rank owns which part of the model. Nothing else computes a split."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import Enum
from fractions import Fraction
from functools import cache, cached_property
from itertools import accumulate

# MLP columns and vocabulary rows are dealt out in runs of this many, to fill vector registers.
GRANULE = 16


class Axis(Enum):
    KV_HEAD = "KV head"  # with its query heads
    STATE_HEAD = "GDN key head"  # with its value heads
    MLP = "MLP column"  # in a layer with experts, of the shared expert
    EXPERT = "expert"


@dataclass(frozen=True)
class Geometry:
    """The sizes of a model's canonical axes."""

    mixers: tuple[Axis, ...]  # per layer: KV_HEAD for attention, STATE_HEAD for Gated DeltaNet
    kv_heads: int
    state_heads: int
    mlp_columns: int
    vocabulary: int
    head_layers: float = 0.0  # the output head's parameters, over those of an average layer
    draft_head: bool = False  # the last layer drafts, beside the last Gated DeltaNet layer
    experts: int = 0
    expert_layers: frozenset[int] = frozenset()
    shared_columns: int = 0  # what those layers have in place of `mlp_columns`
    column_group: int = GRANULE  # MLP columns that share a scale stay together

    @property
    def last_state_layer(self) -> int:
        return max(layer for layer, axis in enumerate(self.mixers) if axis is Axis.STATE_HEAD)

    def size(self, axis: Axis) -> int:
        return {
            Axis.KV_HEAD: self.kv_heads,
            Axis.STATE_HEAD: self.state_heads,
            Axis.MLP: self.mlp_columns,
            Axis.EXPERT: self.experts,
        }[axis]

    def size_in(self, axis: Axis, layer: int) -> int:
        """0 if the layer lacks the axis."""
        if layer in self.expert_layers and axis in (Axis.MLP, Axis.EXPERT):
            return self.shared_columns if axis is Axis.MLP else self.experts
        return self.size(axis) if axis in (Axis.MLP, self.mixers[layer]) else 0


Cell = tuple[int, int]
"""(layer, head): the part of a page or a slot that has exactly one owner in each layout."""


@dataclass(frozen=True)
class Layout:
    """Pipeline stages of `tp` ranks each. Rank r is member r % tp of stage r // tp."""

    geometry: Geometry
    partition: tuple[int, ...]  # layers per stage
    tp: int
    weights: tuple[float, ...] = ()  # per rank: its part of its stage's work; by default equal

    def __post_init__(self) -> None:
        if sum(self.partition) != len(self.geometry.mixers) or min(*self.partition, self.tp) < 1:
            raise ValueError(f"{self.partition} does not cut {len(self.geometry.mixers)} layers")
        if self.weights and (len(self.weights) != self.ranks or min(self.weights) <= 0):
            raise ValueError(f"{self.weights} is not a positive weight for each of {self.ranks}")

    @classmethod
    def even(cls, geometry: Geometry, pp: int, tp: int) -> "Layout":
        """Spare layers go to the early stages, because the last one also runs the output head."""
        layers = len(geometry.mixers)
        return cls(geometry, tuple(len(_deal(layers, pp, stage)) for stage in range(pp)), tp)

    @classmethod
    def balanced(
        cls, geometry: Geometry, pp: int, tp: int, weights: tuple[float, ...] = ()
    ) -> "Layout":
        """Layers in proportion to each stage's weight, so that the busiest has the least to do.

        The output head costs a decode step and the memory as much as layers of its size, and
        prefill next to nothing, so it counts half. The embedding takes the same memory on the
        first stage and counts alike, which is why two equal stages stay equal. Each layer that the
        ends shed slows prefill, so neither counts for more than a sixth of an average stage.

        A draft head keeps the last Gated DeltaNet layer beside it, if there are layers enough.
        """
        layers, each = len(geometry.mixers), weights or (1.0,) * (pp * tp)
        speeds = [sum(each[stage * tp : (stage + 1) * tp]) for stage in range(pp)]
        end = min(geometry.head_layers / 2, layers / pp / 6)

        def load(stage: int, count: int) -> float:
            return (count + (end if stage in (0, pp - 1) else 0)) / speeds[stage]

        last = layers - geometry.last_state_layer if geometry.draft_head else 1
        counts = [1] * (pp - 1) + [min(last, layers - pp + 1)]
        for _ in range(layers - sum(counts)):
            counts[min(range(pp), key=lambda stage: load(stage, counts[stage] + 1))] += 1
        # The even partition wins a tie.
        even = cls.even(geometry, pp, tp).partition
        candidates = [even, tuple(counts)] if even[-1] >= last else [tuple(counts)]
        partition = min(candidates, key=lambda cut: max(map(load, range(pp), cut)))
        return cls(geometry, partition, tp, weights)

    @property
    def pp(self) -> int:
        return len(self.partition)

    @property
    def ranks(self) -> int:
        return self.pp * self.tp

    def stage(self, rank: int) -> int:
        return rank // self.tp

    def members(self, stage: int) -> range:
        return range(stage * self.tp, (stage + 1) * self.tp)

    def layers(self, rank: int) -> range:
        stage = self.stage(rank)
        return range(self._layer_edges[stage], self._layer_edges[stage + 1])

    def share(self, axis: Axis, layer: int, rank: int) -> range:
        """The heads, columns or experts of one layer that a rank owns, which may be none."""
        geometry = self.geometry
        if layer not in self.layers(rank) or not (size := geometry.size_in(axis, layer)):
            return range(0)
        # Turns count layers of this kind only: every fourth layer would never rotate on 4 ranks.
        if axis is geometry.mixers[layer]:
            return self._units(size, rank, turn=geometry.mixers[:layer].count(axis))
        sparse = sum(earlier < layer for earlier in geometry.expert_layers)
        turn = sparse if layer in geometry.expert_layers else layer - sparse
        return self._granules(size, geometry.column_group if axis is Axis.MLP else 1, rank, turn)

    def vocabulary(self, rank: int) -> range:
        """A rank's rows of the embedding (first stage) and of the output head (last stage)."""
        return self._granules(self.geometry.vocabulary, GRANULE, rank, turn=0)

    def cells(self, axis: Axis, rank: int) -> list[Cell]:
        """What one page (KV_HEAD) or slot (STATE_HEAD) holds on a rank, in memory order."""
        return [
            (layer, head) for layer in self.layers(rank) for head in self.share(axis, layer, rank)
        ]

    def _units(self, size: int, rank: int, turn: int) -> range:
        member = rank % self.tp
        weights = self.weights[rank - member : rank - member + self.tp]
        if len(set(weights)) <= 1:
            return _deal(size, self.tp, member, turn)
        edges = _deal_weighted(size, weights, len(self.geometry.mixers))[turn]
        return range(edges[member], edges[member + 1])

    def _granules(self, size: int, granule: int, rank: int, turn: int) -> range:
        granules = self._units(-(-size // granule), rank, turn)
        return range(min(granules.start * granule, size), min(granules.stop * granule, size))

    @cached_property
    def _layer_edges(self) -> list[int]:
        return [0, *accumulate(self.partition)]


def max_cells(layouts: Iterable[Layout], axis: Axis, ranks: Sequence[int]) -> int:
    """The size, in cells, of a page or slot that fits each of these ranks in each layout."""
    return max(len(layout.cells(axis, rank)) for layout in layouts for rank in ranks)


def _deal(size: int, parts: int, part: int, turn: int = 0) -> range:
    """Cut range(size) into consecutive parts. Who gets the remainder rotates with `turn`."""
    base, spare = divmod(size, parts)
    counts = [base + ((index - turn * spare) % parts < spare) for index in range(part + 1)]
    return range(sum(counts[:-1]), sum(counts))


@cache
def _deal_weighted(size: int, weights: tuple[float, ...], turns: int) -> list[list[int]]:
    """For each turn, the edges of the parts. The remainder goes to those who are owed most."""
    total = sum(map(Fraction, weights))
    quotas = [size * Fraction(weight) / total for weight in weights]
    owed, edges = [Fraction(0)] * len(weights), []
    for _ in range(turns):
        counts = [int(quota) for quota in quotas]
        owed = [debt + quota % 1 for debt, quota in zip(owed, quotas, strict=True)]
        for part in sorted(range(len(owed)), key=lambda part: -owed[part])[: size - sum(counts)]:
            counts[part] += 1
            owed[part] -= 1
        edges.append([0, *accumulate(counts)])
    return edges
