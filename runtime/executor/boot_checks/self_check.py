"""Checks at boot that the tuned parts work on this machine, with this model's shapes."""

import logging
from array import array
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields, replace

import torch
from torch import Tensor

from runtime.errors import BootError
from runtime.executor.boot_checks.matmul_check import MatmulCheck
from runtime.executor.stage import Stage
from runtime.executor.work import Chunk, SequenceState
from runtime.kernels.interface import Batch, Kernels
from runtime.kernels.reference import ReferenceKernels
from runtime.layout import Axis, Cell, Layout
from runtime.mem_cache.pool import TORCH_DTYPES, BytePool
from runtime.mem_cache.shapes import PoolShape
from runtime.models.loader import Loader
from runtime.models.spec import ModelSpec
from runtime.phase_flip.mover import Mover
from runtime.protocol.plan import Phase, Pool, Sampling, Stamp

logger = logging.getLogger(__name__)

# Of the error's norm over the result's. Rounding stays far below these, and a fault far above.
# A value on the edge between two levels of an int8 cache may round either way.
_TOLERANCE = {torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 4e-2, torch.int8: 4e-2}

# Two sequences: a ragged prefill, more of it over the cached prefix, and a decode step.
_STEPS = (70, 3), (9, 1), (1, 1)
_LONG_CONTEXT = 300  # enough rows for a decode step to merge several splits
_PADDED_BATCH = 3  # one short of a bucket


def _failure(cause: str, remedy: str) -> BootError:
    return BootError(
        f"the self-check failed: {cause}; start with {remedy} to avoid it, and please report this"
    )


@contextmanager
def _blaming(part: str, remedy: str) -> Iterator[None]:
    """A lack of memory is no fault of the part, and has other remedies."""
    try:
        yield
    except (BootError, torch.OutOfMemoryError, MemoryError):
        raise
    except Exception as error:
        logger.exception("the self-check of %s raised", part)
        said = " ".join(str(error).split())[:200]
        raise _failure(f"{part} raised {type(error).__name__} ({said})", remedy) from error


def _compare(part: str, actual: Tensor, expected: Tensor, tolerance: float, remedy: str) -> None:
    error = float((actual.cpu().float() - expected.cpu()).norm() / expected.norm().clamp(min=1e-20))
    if not error <= tolerance:
        raise _failure(f"{part} is off by {error:.2g} of its size", remedy)


def check_kernels(
    kernels: Kernels,
    target: torch.device,
    spec: ModelSpec,
    loader: Loader,
    shapes: Mapping[Axis, PoolShape],
    layout: Layout,
    rank: int,
) -> None:
    """Each kernel against the reference, on the rank's first layer of each kind and format."""
    dtypes = [TORCH_DTYPES[each.dtype] for shape in shapes.values() for each in shape.components]
    tolerance = max(_TOLERANCE[dtype] for dtype in [kernels.activations, *dtypes])
    tuned = _exercise(kernels, target, kernels.activations, spec, loader, shapes, layout, rank)
    cpu = torch.device("cpu")
    plain = _exercise(
        ReferenceKernels(cpu), cpu, kernels.activations, spec, loader, shapes, layout, rank
    )
    remedy = "--kernel-backend reference"
    with _blaming(f"the {kernels.name} kernels", remedy):
        for (part, actual), (_, expected) in zip(tuned, plain, strict=True):
            name = f"the {kernels.name} kernel for {part}"
            _compare(name, actual, expected.float(), tolerance, remedy)


def _exercise(
    kernels: Kernels,
    target: torch.device,
    rounding: torch.dtype,
    spec: ModelSpec,
    loader: Loader,
    shapes: Mapping[Axis, PoolShape],
    layout: Layout,
    rank: int,
) -> Iterator[tuple[str, Tensor]]:
    """Yields (part, result). Any two back ends are given the same inputs."""
    generator = torch.Generator().manual_seed(0)

    def noise(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(rounding).to(target, kernels.activations)

    layers = layout.layers(rank)
    norm = kernels.norm(loader.norms(layers[0]).mixer, spec.norm_eps)
    yield "the norm", norm(noise(5, spec.hidden).float(), noise(5, spec.hidden))
    yield from MatmulCheck(kernels, loader, noise).exercise(layout, rank)

    for axis, shape in shapes.items():
        layer = next((each for each in layers if layout.share(axis, each, rank)), None)
        if layer is None:
            continue
        heads = layout.share(axis, layer, rank)
        # Pages for both sequences; or their two slots, and one that takes a capture.
        count = 2 * -(-_LONG_CONTEXT // (2 * shape.components[0].shape[0]))
        count = count if axis is Axis.KV_HEAD else 3
        cache = {
            each.name: torch.zeros(
                count, len(heads), *each.shape, dtype=TORCH_DTYPES[each.dtype], device=target
            )
            for each in shape.components
        }
        if axis is Axis.KV_HEAD:
            attention = loader.attention(layer, heads)
            part, mix = "attention", kernels.attention(attention.params, **cache)
        else:
            gdn = loader.gdn(layer, heads)
            # The model's own eps would magnify rounding wherever a readout nearly vanishes.
            params = replace(gdn.params, eps=0.01)
            cache.pop("hidden", None)  # a draft head's, which no kernel writes
            part, mix = "GDN", kernels.gdn(params, **cache)
        width = len(heads) * spec.mixer(axis).widths[0]
        pairs = spec.attention.rope.dim // 2
        for batch in _batches(count // 2, pairs, target):
            yield part, mix(noise(len(batch.captures), width), batch)
        for name, component in cache.items():
            yield f"{part} ({name})", component
        if axis is Axis.KV_HEAD:
            scales = {each.scales for each in shape.components}
            for name, component in cache.items():  # far quicker than a prefill of that length
                filling = noise(*component.shape)
                if component.dtype is torch.int8:
                    filling = (filling * 32).clamp(-127, 127)
                component.copy_(filling.abs() / 32 if name in scales else filling)
            batch = _long_decode(count, pairs, target)
            yield "attention over a long context", mix(noise(1, width), batch)


def _long_decode(pages: int, pairs: int, target: torch.device) -> Batch:
    def ints(*values: int) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=target)

    angles = torch.linspace(0.01, 1, pairs)[None]
    return Batch(
        starts=ints(0, 1),
        past=ints(_LONG_CONTEXT - 1),
        pages=ints(*reversed(range(pages)))[None],
        slots=ints(0),
        captures=ints(-1),
        cos=angles.cos().to(target),
        sin=angles.sin().to(target),
        longest=1,
    )


def _batches(pages: int, pairs: int, target: torch.device) -> Iterator[Batch]:
    past = torch.zeros(2, dtype=torch.int32)
    for first, second in _STEPS:
        angles = torch.arange(first + second)[:, None] * torch.linspace(0.01, 1, pairs)
        captures = torch.full((first + second,), -1, dtype=torch.int32)
        if first > 32:
            captures[31] = 2
        batch = Batch(
            starts=torch.tensor([0, first, first + second], dtype=torch.int32),
            past=past,
            pages=torch.arange(2 * pages, dtype=torch.int32).view(pages, 2).T.contiguous(),
            slots=torch.tensor([1, 0], dtype=torch.int32),
            captures=captures,
            cos=angles.cos(),
            sin=angles.sin(),
            longest=first,
        )
        tensors = [each.name for each in fields(batch) if each.type is Tensor]
        yield replace(batch, **{name: getattr(batch, name).to(target) for name in tensors})
        past = past + torch.tensor([first, second], dtype=torch.int32)


@_blaming("the mover", "--flip-policy off")
def check_move(mover: Mover, pool: BytePool, layouts: Mapping[Phase, Layout], rank: int) -> None:
    """Fill the scratch page or slot, and move it there and back. All ranks call this together."""
    axis, memory = pool.shape.axis, pool.memory[pool.scratch].view(torch.int32)
    ramp = torch.arange(memory.shape[-1], dtype=torch.int32, device=memory.device)

    def canonical(cell: Cell) -> Tensor:
        return ramp + (cell[0] * 1009 + cell[1]) * 10007

    for at, cell in enumerate(layouts["pp"].cells(axis, rank)):
        memory[at] = canonical(cell)
    phase: Phase
    for phase in "tp", "pp":
        mover.move(pool.memory, axis, [pool.scratch], phase)
        for at, cell in enumerate(layouts[phase].cells(axis, rank)):
            if not torch.equal(memory[at], canonical(cell)):
                raise _failure(
                    f"the mover brought rank {rank} wrong bytes for {axis.value} {cell[1]} of "
                    f"layer {cell[0]}",
                    "--flip-policy off",
                )
    memory.zero_()


@_blaming("the decode graph", "--disable-cuda-graph")
def check_graph(
    stage: Stage, output: Tensor, page_size: int, capacities: Mapping[Pool, int]
) -> None:
    """Decode eagerly, capture the graphs into `output`, and decode again: one sequence, and a
    padded batch if there is room. It uses the first pages and slots, which the ledger still
    counts as blank. All ranks call this together."""
    room = min(len(output), *capacities.values())
    counts = [1, _PADDED_BATCH] if room >= _PADDED_BATCH else [1]
    sampling = Sampling(temperature=0, top_logprobs=5)

    def decode(count: int, token: int = 1) -> Tensor | None:
        chunks = []
        for at in range(count):
            slot = Stamp(at, 0) if "state" in capacities else None
            sequence = SequenceState(at, sampling, 0, slot, array("i", [at]))
            if prompt := list(range(at, min(3, page_size - 1))):
                stage.forward([Chunk(sequence, 0, prompt, None, [])])
            chunks.append(Chunk(sequence, len(prompt), [token + at], 0, []))
        sampled = stage.forward(chunks).outputs.sampled
        return None if sampled is None else sampled.results[:, -5:].cpu()

    expected = [decode(count) for count in counts]
    stage.capture(output)
    for count, eager in zip(counts, expected, strict=True):
        decode(count, token=0)  # a CPU records its graph in the first use, and only then replays
        if (replayed := decode(count)) is not None and eager is not None:
            part, tolerance = f"the decode graph for {count}", _TOLERANCE[torch.bfloat16]
            _compare(f"{part} sequence(s)", replayed, eager, tolerance, "--disable-cuda-graph")
