"""The matrices that a rank holds, and their formats, known without reading a weight. No torch."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import groupby
from operator import methodcaller

from runtime.errors import BootError
from runtime.kernels.formats import Format
from runtime.layout import Layout
from runtime.models.checkpoint.checkpoint import Checkpoint
from runtime.models.layers.tensors import HeadRows, WeightSize
from runtime.models.spec import DRAFT_HEAD, EMBEDDING, HEAD


class WeightSizes:
    """Works out the size and format of each matrix that a rank loads from a checkpoint."""

    def __init__(self, checkpoint: Checkpoint, dtype: str) -> None:
        """`dtype` is that of the matrices that are not quantised."""
        self._checkpoint, self.spec, self._dtype = checkpoint, checkpoint.spec, dtype

    def of_rank(self, layout: Layout, rank: int) -> Iterator[WeightSize]:
        spec = self.spec
        for layer in layout.layers(rank):
            for block in spec.layers[layer]:
                if shares := spec.shares(block, layout, layer, rank):
                    yield from self.projection(block.router(layer), 1)
                for axis, share in shares.items():
                    yield from block.sizes(self, layer, axis, share)
        first, last = layout.stage(rank) == 0, layout.stage(rank) == layout.pp - 1
        if rows := len(layout.vocabulary(rank)):
            embeds = first or (last and spec.draft_head)
            if embeds:
                yield self.rows(EMBEDDING, rows)
            if last and self._checkpoint.output_head and not (embeds and spec.tied):
                yield self.rows(HEAD, rows)
        if last and spec.draft_head:
            yield _matrix(spec.hidden, 2 * spec.hidden, self.format(f"{DRAFT_HEAD}fc"))

    def rows(self, module: str, count: int) -> WeightSize:
        """The size of so many rows of a matrix that reads the residual stream."""
        return _matrix(count, self.spec.hidden, self.format(module))

    def output(self, module: str, columns: range) -> WeightSize:
        """The size of these columns of a matrix that writes the residual stream."""
        return _matrix(self.spec.hidden, len(columns), self.format(module, columns))

    def projection(self, inputs: Sequence[HeadRows], heads: int) -> list[WeightSize]:
        runs = self.runs(inputs)
        return [self.rows(run[0].module, heads * sum(it.count for it in run)) for run in runs]

    def runs(self, inputs: Sequence[HeadRows]) -> list[list[HeadRows]]:
        """Group neighbouring rows of one format, which are held as one matrix."""
        return [list(run) for _, run in groupby(inputs, lambda rows: self.format(rows.module))]

    def format(self, module: str, columns: range | None = None) -> Format:
        return self._checkpoint.format(module, self._dtype, columns)

    def mismatch(self, first: str, second: str, whole: str) -> BootError:
        """The error for two modules that must share a format, and do not."""
        return BootError(
            f"{first} is {_words(self.format(first))} but {second} is "
            f"{_words(self.format(second))}, which is not supported; use a checkpoint in which "
            f"{whole} are quantised alike"
        )


def check_formats(checkpoint: Checkpoint) -> None:
    """Refuse matrices that one kernel reads together, but that are quantised unlike."""
    sizes = WeightSizes(checkpoint, checkpoint.dtype)
    for index, layer in enumerate(checkpoint.spec.layers) if checkpoint.encodings else ():
        layer.feed_forward.check_formats(sizes, index)


@lru_cache(maxsize=1024)
def shard_bytes(checkpoint: Checkpoint, dtype: str, layout: Layout, rank: int) -> int:
    """The bytes of a rank's matrices, without padding. All else is too small to count."""
    return sum(size.nbytes for size in WeightSizes(checkpoint, dtype).of_rank(layout, rank))


def _matrix(rows: int, columns: int, format: Format) -> WeightSize:
    packed = methodcaller("matrix_bytes", rows, columns, format)
    return WeightSize(rows * columns, format.nbytes(rows, columns), format, packed)


def _words(format: Format) -> str:
    grouped = f" in groups of {format.group}" if format.group else ""
    return format.element + grouped + (" with zero points" if format.offsets else "")
