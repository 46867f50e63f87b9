"""The matrices that a rank holds, and their formats, known without reading a weight. No torch."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import groupby
from math import gcd

from runtime.errors import BootError
from runtime.kernels.formats import Format
from runtime.layout import Axis, Layout
from runtime.models.checkpoint.checkpoint import Checkpoint
from runtime.models.tensors import (
    DRAFT_HEAD,
    EMBEDDING,
    HEAD,
    HeadRows,
    expert_modules,
    fused_experts,
    mixer_modules,
    mlp_modules,
    router_rows,
)


@dataclass(frozen=True)
class MatrixSize:
    rows: int
    columns: int
    format: Format

    @property
    def parameters(self) -> int:
        return self.rows * self.columns

    @property
    def nbytes(self) -> int:
        return self.format.nbytes(self.rows, self.columns)


@dataclass(frozen=True)
class ExpertsSize:
    count: int
    columns: int
    hidden: int
    format: Format

    @property
    def parameters(self) -> int:
        return 3 * self.count * self.columns * self.hidden

    @property
    def nbytes(self) -> int:
        columns, hidden, nbytes = self.columns, self.hidden, self.format.nbytes
        return self.count * (nbytes(2 * columns, hidden) + nbytes(hidden, columns))


WeightSize = MatrixSize | ExpertsSize
"""What the kernels keep in one allocation."""


class WeightSizes:
    def __init__(self, checkpoint: Checkpoint, dtype: str) -> None:
        """`dtype` is that of the matrices that are not quantised."""
        self._checkpoint, self._spec, self._dtype = checkpoint, checkpoint.spec, dtype
        self.output_head = checkpoint.output_head

    def of_rank(self, layout: Layout, rank: int) -> Iterator[WeightSize]:
        spec = self._spec
        for layer in layout.layers(rank):
            axes = spec.mixers[layer], Axis.MLP, Axis.EXPERT
            shares = {axis: layout.share(axis, layer, rank) for axis in axes}
            for axis, share in shares.items():
                yield from self.share(axis, layer, share)
            if shares[Axis.MLP] or shares[Axis.EXPERT]:
                yield from self.router(layer)
        first, last = layout.stage(rank) == 0, layout.stage(rank) == layout.pp - 1
        if rows := len(layout.vocabulary(rank)):
            embeds = first or (last and spec.draft_head)
            if embeds:
                yield MatrixSize(rows, spec.hidden, self._format(EMBEDDING))
            if last and self.output_head and not (embeds and spec.tied):
                yield self.head(rows)
        if last and spec.draft_head:
            yield MatrixSize(spec.hidden, 2 * spec.hidden, self._format(f"{DRAFT_HEAD}fc"))

    def share(self, axis: Axis, layer: int, share: range) -> list[WeightSize]:
        """For these heads, MLP columns or experts."""
        spec, count = self._spec, len(share)
        if not share:
            return []
        if axis is Axis.EXPERT:
            assert spec.experts is not None
            held = self.expert_format(layer, share[:1])
            return [ExpertsSize(count, spec.experts.columns, spec.hidden, held)]
        if axis is Axis.MLP:
            gate, up, out = mlp_modules(spec, layer)
            if self._format(gate) != self._format(up):
                raise self._mismatch(gate, up, "an MLP's gate and up")
            inputs: list[WeightSize] = [MatrixSize(2 * count, spec.hidden, self._format(gate))]
            columns = share
        else:
            blocks, out = mixer_modules(spec, layer)
            inputs, width = self._joined(blocks, count), spec.mixer(axis).widths[1]
            columns = range(share.start * width, share.stop * width)
        return [*inputs, MatrixSize(spec.hidden, len(columns), self._format(out, columns))]

    def router(self, layer: int) -> list[WeightSize]:
        return self._joined(router_rows(self._spec, layer), 1)

    def head(self, rows: int) -> MatrixSize:
        return MatrixSize(rows, self._spec.hidden, self._format(HEAD))

    def runs(self, blocks: Sequence[HeadRows]) -> list[list[HeadRows]]:
        """Neighbouring blocks of one format, which are held as one matrix."""
        return [list(run) for _, run in groupby(blocks, lambda rows: self._format(rows.module))]

    def expert_format(self, layer: int, own: range) -> Format:
        """Their kernel takes one size of group, so it is the finest that any of them needs."""
        experts: list[tuple[str, ...]] = [expert_modules(layer, expert) for expert in (0, *own)]
        if layer in self._checkpoint.fused:
            experts = [fused_experts(layer)]
        *inputs, down = experts[0]
        for modules in experts:
            for module, model in zip(modules, [inputs[0]] * len(inputs) + [down], strict=True):
                if self._format(module) != self._format(model):
                    raise self._mismatch(model, module, "a layer's experts")
        formats = self._format(inputs[0]), self._format(down)
        group = gcd(*(each.group or 0 for each in formats)) or None
        if len({replace(each, group=group) for each in formats}) > 1:
            raise self._mismatch(inputs[0], down, "a layer's experts")
        return replace(formats[0], group=group)

    def _joined(self, blocks: Sequence[HeadRows], heads: int) -> list[WeightSize]:
        return [
            MatrixSize(
                heads * sum(rows.count for rows in run),
                self._spec.hidden,
                self._format(run[0].module),
            )
            for run in self.runs(blocks)
        ]

    def _format(self, module: str, columns: range | None = None) -> Format:
        return self._checkpoint.format(module, self._dtype, columns)

    def _mismatch(self, first: str, second: str, whole: str) -> BootError:
        return BootError(
            f"{first} is {_words(self._format(first))} but {second} is "
            f"{_words(self._format(second))}, which is not supported; use a checkpoint in which "
            f"{whole} are quantised alike"
        )


def check_formats(checkpoint: Checkpoint) -> None:
    """Refuse matrices that one kernel reads together, but that are quantised unlike."""
    holdings, spec = WeightSizes(checkpoint, checkpoint.dtype), checkpoint.spec
    for layer in range(len(spec.mixers)) if checkpoint.encodings else ():
        experts = spec.experts_in(layer)
        if experts:
            holdings.expert_format(layer, range(experts.total))
        columns = experts.shared_columns if experts else spec.mlp_columns
        holdings.share(Axis.MLP, layer, range(columns))


@lru_cache(maxsize=1024)
def shard_bytes(checkpoint: Checkpoint, dtype: str, layout: Layout, rank: int) -> int:
    """Without a back end's padding. All but the matrices is too small to count."""
    return sum(held.nbytes for held in WeightSizes(checkpoint, dtype).of_rank(layout, rank))


def _words(format: Format) -> str:
    grouped = f" in groups of {format.group}" if format.group else ""
    return format.element + grouped + (" with zero points" if format.offsets else "")
