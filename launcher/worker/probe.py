"""Measures at boot what steps and moves take, to seed the cost model. All ranks run it together."""

import hashlib
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.metadata import version
from itertools import count
from pathlib import Path
from random import Random
from typing import NamedTuple

import msgspec
import torch

from launcher.job.job import Job
from launcher.worker.cores import processor_name
from runtime.distributed.group import Group, all_gather_object
from runtime.distributed.world import World
from runtime.executor.executor import Executor
from runtime.executor.integrity.plan_checker import PlanChecker
from runtime.files import cache_folder, read_cached, write_cached
from runtime.models.layers.tensors import ITEM_BYTES
from runtime.observability.markers import MarkerLog
from runtime.phase_flip.costs import Costs, LayoutCosts, TimeCurve
from runtime.protocol import plan
from runtime.protocol.messages import RankInfo
from runtime.protocol.plan import Flip, Operation, Phase, Stamp
from runtime.scheduler.settings import SchedulerSettings, crossing_bytes

logger = logging.getLogger(__name__)

_STREAMS = 8
_ROUNDS = 3  # each takes both layouts in turn, and the quickest counts
_AGREEMENT = 1.25
_BUDGET_SECONDS = 8.0  # no round begins that would end later
_STEP_SECONDS = 1.5  # the largest step is cut down to about this
_MOVE_SECONDS, _MOVE_BYTES = 0.1, 64 << 20  # a move grows until it takes or sends this much
_CONTEXT_CHUNKS = 128  # attention is timed on a context of this many of the smallest chunks
_GATHER_BYTES = 2 << 20
_CACHE_SECONDS = 24 * 3600  # so that a probe on a busy machine does not mislead for ever
_MAX_CACHED = 256
_RUNTIME = Path(__file__).parents[2] / "runtime"
_TIMED = "devices", "distributed", "executor", "kernels", "models", "phase_flip"  # its packages


class _TimedStep(NamedTuple):
    """A step that is timed."""

    rows: int
    length: int  # of each
    context: int = 0


_Times = dict[_TimedStep, list[float]]
"""Each stage's seconds."""


def needs_costs(job: Job) -> bool:
    """Whether a flip policy weighs costs, or they size a pipeline's chunks."""
    return bool(_probed_phases(job))


def _probed_phases(job: Job) -> list[Phase]:
    if job.config.policy.weighs_costs and len(job.layouts) > 1:
        return list(job.layouts)
    return [phase for phase, layout in job.layouts.items() if layout.pp > 1 and job.is_large]


def measure_costs(
    job: Job, settings: SchedulerSettings, executor: Executor, world: World, ranks: list[RankInfo]
) -> Costs:
    """Measure what moves and steps take. A link may have changed, so moves are always measured;
    steps come from the cache if the same ranks had a link of about that speed before."""
    everyone = world.group(range(world.size))
    with _scratch_ledger(executor, settings):
        probe = _Probe(job, settings, executor, everyone)
        seconds_per_byte = probe.seconds_per_byte()
        path = _cache_file(job, ranks)
        costs = all_gather_object(everyone, _read(path), Costs | None)[0]
        if costs is None or not _same_link(costs.seconds_per_byte, seconds_per_byte):
            costs, steady = probe.steps(seconds_per_byte)
            if steady and world.rank == 0:
                write_cached(path, msgspec.json.encode(costs), _MAX_CACHED)
        if len(settings.layouts) > 1:
            probe.run([Flip(settings.first_phase)])
    return Costs(costs.layouts, seconds_per_byte, costs.flip_seconds, settings.moves_overlap)


@contextmanager
def _scratch_ledger(executor: Executor, settings: SchedulerSettings) -> Iterator[None]:
    """Lend the executor a ledger to throw away. The probe's plans name bytes that mean nothing, and
    their refusals change no work."""
    plan_checker, quiet = executor.plan_checker, MarkerLog(logger, anchors=False)
    executor.plan_checker = PlanChecker(
        settings.budget, settings.page_size, settings.first_phase, quiet
    )
    try:
        yield
    finally:
        executor.plan_checker = plan_checker


class _Probe:
    """Times moves and steps at boot, by running made-up plans on every rank."""

    def __init__(
        self, job: Job, settings: SchedulerSettings, executor: Executor, everyone: Group
    ) -> None:
        self._job, self._settings = job, settings
        self._executor, self._everyone = executor, everyone
        self._steps = count()
        self._blocks = settings.budget.unshared(_STREAMS)
        self._phase = settings.first_phase

    def run(self, operations: list[Operation]) -> tuple[list[float], float]:
        """Run a plan. Return each rank's seconds for the forward pass, and the longest move's."""
        self._executor.launch(plan.StepPlan(next(self._steps), operations))
        result = self._executor.finish()
        times = self._everyone.all_gather(torch.tensor([result.seconds, result.move_seconds]))
        return times[:, 0].tolist(), float(times[:, 1].max())

    def seconds_per_byte(self) -> float:
        """Time the link by a move of pages, or of slots if no KV changes rank."""
        settings, blocks = self._settings, 1
        crossing = crossing_bytes(settings)
        pool: plan.Pool = "kv" if crossing["kv"] else "state"
        if not (block_bytes := crossing.get(pool)):
            return self._gather_seconds_per_byte()
        while True:
            indices = list(self._blocks[pool][:blocks])
            move = plan.Move(pool, self._phase, [Stamp(index, 0) for index in indices], indices)
            seconds = min(self.run([move])[1] for _ in range(2))  # the first also faults pages in
            most = min(len(self._blocks[pool]), max(1, _MOVE_BYTES // block_bytes))
            if seconds > _MOVE_SECONDS or blocks >= most:
                return seconds / (blocks * block_bytes)
            blocks = min(4 * blocks, most)

    def _gather_seconds_per_byte(self) -> float:
        """Time the link by a gather. Activations cross it even where no move does."""
        everyone, times = self._everyone, []
        pairs = everyone.size * (everyone.size - 1)
        part = torch.zeros(_GATHER_BYTES // pairs, dtype=torch.uint8)
        for _ in range(3):  # the first also waits for the slowest rank
            began = time.perf_counter()
            everyone.all_gather(part)
            times.append(time.perf_counter() - began)
        return float(everyone.all_gather(torch.tensor(min(times))).max()) / (pairs * len(part))

    def steps(self, seconds_per_byte: float) -> tuple[Costs, bool]:
        """Time steps in each layout, and say whether a second round bore the quickest out."""
        settings = self._settings
        streams = min(_STREAMS, settings.max_running)
        flips: list[float] = []
        rounds: list[float] = []  # the seconds of each
        found: dict[Phase, _Times] = {phase: {} for phase in _probed_phases(self._job)}
        # Until a step reads nearly all experts, each further token adds weights to read. So their
        # curve bends, and needs a point at the bend and another well beyond it.
        splits = (split for layer in settings.geometry.layers for split in layer)
        bend = max((2 * split.size // split.top_k for split in splits if split.top_k), default=0)
        chunk = max(2, min(max(2 * settings.min_chunk, 4 * bend), settings.chunk_size))
        # A dense model's bends too, where its arithmetic outlasts the reading of its weights.
        # Without a point there, small chunks would seem to pay for both.
        bend = bend or 3 * settings.min_chunk // 4 * self._job.is_large
        context = min(_CONTEXT_CHUNKS * settings.min_chunk, settings.context_length - chunk)
        context *= self._job.is_large and context > 0 and chunk > streams

        def shapes() -> Iterator[_TimedStep]:
            """Yield the steps lazily, as the first ones may cut the chunk down."""
            yield from (_TimedStep(1, 1), _TimedStep(streams, 1))
            for tokens in sorted({streams * self._job.is_large, bend}):
                if 1 < tokens < chunk:
                    yield _TimedStep(1, tokens)
            yield _TimedStep(1, chunk)
            if context:
                yield from (_TimedStep(streams, 1, context), _TimedStep(1, chunk, context))

        for _ in range(_ROUNDS):
            rounds.append(0.0)
            for phase in sorted(found, key=lambda each: each == self._phase):
                flips.append(self._step(phase, [1])[1])
                for shape in shapes():
                    counts, size = [shape.length] * shape.rows, shape.rows * shape.length
                    if len(rounds) == 1 and 1 < size < chunk and not shape.context:
                        self._step(phase, counts)  # a CPU records a batch size at its first use
                    stages = self._step(phase, counts, shape.context)[0]
                    rounds[-1] += sum(stages)
                    found[phase][shape] = min(found[phase].get(shape, stages), stages, key=sum)
                    if len(flips) == 1 and shape.rows > 1 and not shape.context:
                        affordable = int(_STEP_SECONDS * streams / sum(stages))
                        chunk = min(chunk, max(2 * streams, affordable))
            if sum(rounds) + rounds[-1] > _BUDGET_SECONDS:
                break
        dtype = self._job.config.cache_dtype(self._job.checkpoint.dtype)
        # A move uses both directions of a link, and a token only one.
        link = 2 * seconds_per_byte * self._job.checkpoint.spec.hidden * ITEM_BYTES[dtype]
        layouts = {phase: _layout_costs(times, link) for phase, times in found.items()}
        if "pp" in layouts and self._job.is_large and not self._executor.asynchronous:
            layouts["pp"] = msgspec.structs.replace(layouts["pp"], contention=self._contention())
        if len(layouts) > 1:
            layouts["tp"] = _with_plausible_attention(layouts["tp"], layouts["pp"])
        steady = len(rounds) == 1 or sorted(rounds)[1] < _AGREEMENT * min(rounds)
        return Costs(layouts, seconds_per_byte, min(flips)), steady

    def _contention(self) -> float:
        """Time lone tokens in an empty pipeline and in a full one, in turns."""
        layout, executor, alone, beside = self._settings.layouts["pp"], self._executor, [], []
        for _ in range(_ROUNDS):
            alone.append(sum(self._step("pp", [1])[0]))
            seconds = []
            for _ in range(2 * layout.pp - 1):  # in the middle one's time, every stage works
                executor.launch(plan.StepPlan(next(self._steps), self._operations([1], 0)))
                seconds.append(executor.finish().seconds)
                executor.launch(plan.StepPlan(next(self._steps), [plan.CloseSequence(0)]))
                executor.finish()
            ranks = self._everyone.all_gather(torch.tensor(seconds[layout.pp - 1])).flatten()
            beside.append(sum(self._by_stage("pp", ranks.tolist())))
        return min(max(1.0, min(beside) / min(alone)), layout.pp)

    def _step(self, phase: Phase, counts: list[int], past: int = 0) -> tuple[list[float], float]:
        """Time each stage for sequences that bring these many tokens after `past` others, and the
        flip before it."""
        flips: list[Operation] = [] if phase == self._phase else [Flip(phase)]
        self._phase = phase
        seconds, flip = self.run([*flips, *self._operations(counts, past)])
        self.run([plan.CloseSequence(number) for number in range(len(counts))])
        return self._by_stage(phase, seconds), flip

    def _by_stage(self, phase: Phase, seconds: list[float]) -> list[float]:
        layout = self._settings.layouts[phase]
        return [max(seconds[r] for r in layout.members(s)) for s in range(layout.pp)]

    def _operations(self, counts: list[int], past: int) -> list[Operation]:
        """Open such sequences, and run them."""
        pages, slots = self._blocks["kv"], self._blocks.get("state")
        operations: list[Operation] = []
        for number, tokens in enumerate(counts):
            slot = Stamp(slots[number % len(slots)], 0) if slots else None
            length = -(-(past + tokens) // self._settings.page_size)
            table = range(number * length, (number + 1) * length)
            operations += [
                plan.OpenSequence(number, "probe", plan.Sampling(temperature=0), 0, slot, None),
                plan.SetPages(number, 0, [Stamp(pages[at % len(pages)], 0) for at in table]),
            ]
        # Equal tokens would all choose the same experts. Every rank draws the same ones.
        draw, vocabulary = Random(0).choices, range(self._job.checkpoint.spec.vocabulary)
        rows = [plan.Row(at, past, 0, draw(vocabulary, k=n), 0) for at, n in enumerate(counts)]
        return [*operations, plan.Forward(rows)]


def _layout_costs(times: _Times, link: float) -> LayoutCosts:
    """Fit curves to the steps' times. `link` is a token's between two stages."""
    stages = len(times[_TimedStep(1, 1)])
    link *= stages > 1

    def curve(combine: Callable[[list[float], float], float]) -> TimeCurve:
        took = {it: combine(each, it.rows * it.length * link) for it, each in times.items()}
        batch = max(it for it in took if not it.context)
        # The batch stands in for a chunk of its size, if none was timed.
        points = {batch.rows * batch.length: took[batch]}
        points |= {it.length: each for it, each in took.items() if it.rows == 1 and not it.context}
        tokens = tuple(sorted(points))
        # A step that seemed slower than a larger one was disturbed.
        seconds = tuple(min(points[n] for n in tokens[at:]) for at in range(len(tokens)))
        plain = TimeCurve(tokens, seconds)
        row = max(0.0, took[batch] - plain(batch.rows * batch.length)) / max(1, batch.rows - 1)
        plain = msgspec.structs.replace(plain, row_seconds=row * (batch.rows > 1))
        if not (attending := sorted((it for it in took if it.context), key=lambda it: it.length)):
            return plain
        decode, prefill = (
            max(0.0, took[it] - plain(it.rows * it.length, 0, it.rows)) / it.context / it.rows
            for it in attending
        )
        return plain.with_attention(decode, prefill, attending[-1].length)

    return LayoutCosts(
        stages,
        slowest=curve(lambda seconds, sending: max(*seconds, sending)),
        latency=curve(lambda seconds, sending: sum(seconds) + (stages - 1) * sending),
        link_seconds=link,
    )


def _with_plausible_attention(costs: LayoutCosts, other: LayoutCosts) -> LayoutCosts:
    """Bound a layout's attention by that of a deeper pipeline. Its stages have more ranks, so it
    lies between a perfect split and none. On a slow link its own is lost in the steps' noise."""
    if (split := costs.stages / other.stages) >= 1:
        return costs

    def bounded(curve: TimeCurve, share: float) -> TimeCurve:
        read, pair = share * other.latency.read_seconds, share * other.latency.pair_seconds
        return msgspec.structs.replace(
            curve,
            read_seconds=min(max(curve.read_seconds, split * read), read),
            pair_seconds=min(max(curve.pair_seconds, split * pair), pair),
        )

    slowest, latency = bounded(costs.slowest, 1 / costs.stages), bounded(costs.latency, 1)
    return msgspec.structs.replace(costs, slowest=slowest, latency=latency)


def _same_link(*seconds_per_byte: float) -> bool:
    return max(seconds_per_byte) < 3 * min(seconds_per_byte)


def _cache_file(job: Job, ranks: list[RankInfo]) -> Path:
    config = job.config
    facts = (
        [_code_digest(), torch.__version__, version("numba"), processor_name()],
        [job.checkpoint.spec, job.checkpoint.dtype, config.speculative_algorithm, config.canary],
        [job.layouts, config.dtype, config.kernel_backend, config.disable_cuda_graph],
        [job.checkpoint.quantisation, sorted(map(str, set(job.checkpoint.encodings.values())))],
        [job.chunk_size, config.running_limit, config.kv_cache_dtype, _probed_phases(job)],
        [job.context_length, config.page_size, config.flip_weights],
        [(rank.host, rank.device, rank.threads, rank.weight_bytes) for rank in ranks],
    )
    return cache_folder("costs") / hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def _code_digest() -> str:
    """Hash the probe and what it times. A checkout's kernels change while its version does not."""
    digest = hashlib.sha256(Path(__file__).read_bytes())
    for source in sorted(path for name in _TIMED for path in (_RUNTIME / name).rglob("*.py")):
        digest.update(source.read_bytes())
    return digest.hexdigest()


def _read(path: Path) -> Costs | None:
    try:
        if (
            time.time() - path.stat().st_mtime > _CACHE_SECONDS
            or (data := read_cached(path)) is None
        ):
            return None
        return msgspec.json.decode(data, type=Costs)
    except (OSError, msgspec.DecodeError):
        return None
