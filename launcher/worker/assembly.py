"""Puts one rank together: load, warm up, measure, size the pools, and check the result."""

import gc
import logging
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

import torch

from launcher.job.device_memory import OUT_OF_MEMORY, DeviceMemory, may_park
from launcher.job.job import Job
from launcher.job.pools import rank_slab_bytes
from launcher.job.sizing import Residency, choose_residency, confirm_settings, make_settings
from launcher.logs import format_bytes
from launcher.worker.cores import share_cores, usable_cores
from launcher.worker.hardware import Hardware
from launcher.worker.overlap import measure_overlap
from launcher.worker.scorer_assembly import TokenScorerAssembly
from launcher.worker.warm_up import graph_shapes, largest_batches, largest_shape, prefill
from launcher.worker.weights import HostSwap, load_shards
from runtime.devices.cpu import CpuDevice
from runtime.distributed.gpu.nccl import NcclTransport
from runtime.distributed.gpu.nccl_check import check_nccl
from runtime.distributed.gpu.staged import StagedTransport
from runtime.distributed.group import all_gather_object
from runtime.distributed.world import World
from runtime.errors import BootError
from runtime.executor.boot_checks import self_check
from runtime.executor.executor import Executor
from runtime.executor.graphs import GraphMemory
from runtime.executor.inputs import InputBuffer
from runtime.executor.integrity.canary import ChecksumCanary, NoCanary
from runtime.executor.integrity.plan_checker import PlanChecker
from runtime.executor.sampling.logits_processor import LogitsProcessor
from runtime.executor.shapes import BatchShape
from runtime.executor.stage import Stage
from runtime.heap import trim_heap
from runtime.hicache.connector import StoreConnector
from runtime.mem_cache.budget import Budget
from runtime.mem_cache.pool import TORCH_DTYPES, BytePool, budget_pools
from runtime.mem_cache.shapes import by_axis
from runtime.models.loader import Loader
from runtime.observability.markers import MarkerLog
from runtime.phase_flip.mover import Mover
from runtime.phase_flip.restorer import WeightRestorer
from runtime.protocol.messages import RankInfo
from runtime.protocol.plan import Phase, Pool
from runtime.scheduler.settings import SchedulerSettings

logger = logging.getLogger(__name__)

# Only torch's own allocator has a type for it. CUDA, NCCL, Triton, cuBLAS and mmap have words.
_NO_MEMORY = re.compile("out of memory|ALLOC_FAILED|(can't|cannot) allocate memory", re.IGNORECASE)


@dataclass(frozen=True)
class BootedRank:
    """A rank that is ready to run: its executor and weights, the settings, and all ranks' facts."""

    executor: Executor
    residency: Residency
    settings: SchedulerSettings
    everyone: list[RankInfo]


def boot_rank(job: Job, hardware: Hardware, world: World) -> BootedRank:
    """Boot this rank, and return when every rank is warm."""
    with reporting_lack_of_memory(world.rank):
        return _Assembly(job, hardware, world).finish()


@contextmanager
def reporting_lack_of_memory(rank: int) -> Iterator[None]:
    """Turn any library's failure to allocate into a `BootError`."""
    try:
        yield
    except (RuntimeError, OSError, MemoryError) as error:
        typed = isinstance(error, torch.OutOfMemoryError | MemoryError)
        if not (typed or _NO_MEMORY.search(str(error))):
            raise
        # Torch goes on for a paragraph.
        cause = ". ".join(str(error).partition("\n")[0].split(". ")[:2]) or type(error).__name__
        raise BootError(
            f"rank {rank} ran {OUT_OF_MEMORY} while booting ({cause}); "
            "lower --mem-fraction-static, --chunked-prefill-size or --max-running-requests"
        ) from None


def group_by_device(facts: list[tuple[int, str, int, int]], gpu: bool) -> list[DeviceMemory]:
    """Group the ranks by the memory they share, from each one's (host, device identity, free,
    total). A GPU's identity is its UUID, which is the same for two nodes on one machine."""
    found: dict[tuple[int | None, str], DeviceMemory] = {}
    for rank, (host, identity, free, total) in enumerate(facts):
        key = None if gpu else host, identity
        found.setdefault(key, DeviceMemory([], gpu, total, free)).ranks.append(rank)
    return list(found.values())


class _Assembly:
    """Builds one rank: it loads the weights when made, and `finish` sizes and makes the rest."""

    def __init__(self, job: Job, hardware: Hardware, world: World) -> None:
        began = time.monotonic()
        self.world, self.rank = world, world.rank
        # After the sockets have their threads, which may then run on whichever core is free.
        local_rank = world.local_ranks.index(world.rank)
        self.cores = share_cores(usable_cores(), len(world.local_ranks), local_rank)
        if self.cores.cpus and not hardware.gpus:
            os.sched_setaffinity(0, self.cores.cpus)
        self.gpu = hardware.gpus > 0
        self.device = hardware.device(local_rank)
        self.kernels = hardware.kernels(job, self.device, self.cores.threads)
        self.recordable = hardware.can_record(self.device)
        self._share = partial(all_gather_object, world.group(range(world.size)))
        self.residency = self._choose_residency(job)
        job, shared = self.residency.job, len(self.residency.unloaded) < world.size
        self.transport = hardware.transport(
            job, world, self.device, self.kernels.activations, shared
        )
        if isinstance(self.transport, NcclTransport):
            self._share(None, type(None))  # so that a slow peer does not count against the deadline
            check_nccl(self.transport, list(job.layouts.values()), world.size, self.device.target)
            if may_park(job):  # its pools are sized before the warm-up, so NCCL's memory must count
                self.residency = self._choose_residency(job)
        self.job = job = self.residency.job
        # Weights never move, so pools that share their addresses are reserved with them.
        self.planned = make_settings(job, self.residency.expected) if may_park(job) else None
        reserved = self.planned.budget if self.planned else None

        swapped = {rank: each.swapped for each in self.residency.unloaded for rank in each.ranks}
        self.swaps = any(swapped.values())
        swap = HostSwap({rank: swapped[rank] for rank in world.local_ranks}, world.host_memory)
        backends = self.kernels, self.device, self.transport
        self.arena, self.shards = load_shards(
            job, self._checked_loader(job), *backends, swap, reserved
        )
        self.scoring = None
        if job.scorer_job is not None:
            loader = self._checked_loader(job.scorer_job)
            self.scoring = TokenScorerAssembly(job, loader, *backends, self.gpu)
        refilled = format_bytes(self.arena.swapped_bytes)
        logger.info(
            "rank %d loaded %s of weights in %.1f s%s",
            self.rank,
            format_bytes(self.arena.memory.nbytes),
            time.monotonic() - began,
            f"; each flip refills {refilled} from the host" if self.arena.swapped_bytes else "",
        )
        self.largest, size = largest_shape(job), job.checkpoint.spec.vocabulary
        self.logits_processor = LogitsProcessor(self.device, self.kernels.sampling, size)
        self.mover, self.staging_bytes = None, hardware.staging_bytes
        if len(job.layouts) > 1:
            self.mover = Mover(
                job.layouts,
                job.shapes.values(),
                self.rank,
                self.kernels,
                self.device,
                self.transport.all_to_all,
                self.staging_bytes,
                None if self.gpu else world.start_all_to_all,
            )

    def finish(self) -> BootedRank:
        job, config, scoring = self.job, self.job.config, self.scoring
        graph_memory, overlaps = self._warm_up()
        settings = replace(self._size_pools(), staging_bytes=self.staging_bytes)
        budget, slab = settings.budget, rank_slab_bytes(job, self.rank)
        slabs = self.arena.slabs(budget, slab) if self.planned else None
        pools = budget_pools(
            budget, job.shapes, job.layouts.values(), self.rank, self.device, slabs
        )
        stages = self._stages(pools)
        for phase, memory in graph_memory.items():
            self_check.check_graph(stages[phase], memory, config.page_size, budget)
        for phase, stage in stages.items():  # only now, so that every checked step used its graph
            stage.min_overlapped_tokens = overlaps[phase]
        self.arena.refill(settings.first_phase).wait_for_all()
        markers = MarkerLog(logger, anchors=self.rank == 0)
        new_checker = partial(PlanChecker, budget, config.page_size, settings.first_phase)
        connector = None
        if config.has_store:
            # Every rank has its weights by now, and those of one host read the same files.
            hosts = job.topology.hosts if job.topology else (0,) * config.ranks
            model = job.store_identity() if hosts.index(hosts[self.rank]) == self.rank else None
            connector = StoreConnector(
                job.endpoints, self.rank, model, job.layouts, pools, self.kernels, self.device
            )
        canary = NoCanary()
        if config.canary:
            canary = ChecksumCanary(pools, job.layouts, self.rank, config.page_size)
        executor = Executor(
            self.rank,
            new_checker(markers, connector.labels) if connector else new_checker(markers),
            self.device,
            pools,
            stages,
            self.mover,
            canary,
            self.largest,
            connector,
            scoring.scorer if scoring else None,
            WeightRestorer(partial(self.arena.restore, budget.parks)) if budget.lent else None,
        )
        gc.freeze()  # what exists now lives for ever, so no collection need walk it in a step
        info = RankInfo(
            self.rank,
            os.getpid(),
            self.world.host_name,
            str(self.device.target),
            self.cores.threads,
            self.arena.memory.nbytes + (scoring.weight_bytes if scoring else 0),
            self.arena.map.slabs(budget, slab).stop
            - self.arena.memory.nbytes
            + (scoring.pool_bytes if scoring else 0),
        )
        return BootedRank(executor, self.residency, settings, self._share(info, RankInfo))

    def _checked_loader(self, job: Job) -> Loader:
        """Make a model's loader, once the kernels have proved right on its shapes."""
        checkpoint = job.checkpoint
        loader = Loader(checkpoint, TORCH_DTYPES[job.config.weight_dtype(checkpoint.dtype)])
        for layout in job.layouts.values() if self.kernels.name != "reference" else ():
            self_check.check_kernels(
                self.kernels,
                self.device.target,
                loader,
                by_axis(job.shapes),
                layout,
                self.rank,
            )
        return loader

    def _choose_residency(self, job: Job) -> Residency:
        host = self.world.local_ranks[0], CpuDevice().memory()[0]  # before any rank loads
        hosts = self._share(host, tuple[int, int])
        free = {
            tuple(rank for rank, each in enumerate(hosts) if each[0] == first): size
            for first, size in hosts
        }
        return choose_residency(job, self._measure(), free)

    def _size_pools(self) -> SchedulerSettings:
        """Size the pools by what the warm-up has left."""
        trim_heap()  # what loading and the checks freed would count as taken
        # A host's share is of what was free before the weights took theirs.
        memories = [
            replace(before, free=now.free)
            for before, now in zip(self.residency.unloaded, self._measure(), strict=True)
        ]
        if self.planned:
            return confirm_settings(self.job, self.planned, memories)
        return make_settings(self.job, memories)

    def _stages(self, pools: dict[Pool, BytePool]) -> dict[Phase, Stage]:
        job = self.job
        inputs = InputBuffer(
            self.device,
            self.kernels,
            self.largest,
            scratch_page=pools["kv"].scratch,
            scratch_slot=pools["state"].scratch if "state" in pools else 0,
        )
        return {
            phase: Stage(
                job.checkpoint.spec,
                layout,
                self.shards[phase],
                partial(self.arena.refill, phase),
                by_axis(pools),
                self.kernels,
                self.device,
                self.transport,
                inputs,
                self.logits_processor,
                job.topology.hosts if job.topology else (),
            )
            for phase, layout in job.layouts.items()
        }

    def _warm_up(self) -> tuple[dict[Phase, GraphMemory], dict[Phase, int | None]]:
        """Use every kernel and connection once, with pools that hold only their scratch. On a
        GPU the batch is the largest there can be, so that the memory it needs is counted.
        Returns the buffers of each layout that has graphs, to be counted too, and the size from
        which each layout's steps overlap their all-reduces."""
        job = self.job
        scratch = Budget(0, job.blocks_per_slab), job.shapes, job.layouts.values(), self.rank
        # Each has a scratch of its own here, since rows with drafts read what lies there.
        pools = {pool: budget_pools(*scratch, self.device)[pool] for pool in job.shapes}
        stages = self._stages(pools)
        graph_memory = {
            phase: stage.new_graph_memory(shapes)
            for phase, stage in stages.items()
            if (shapes := self._graph_shapes(phase))
        }
        batches = largest_batches(job) if self.gpu else [[prefill(job, 1)]]
        overlaps, everyone = {}, self.world.group(range(self.world.size))
        backends = self.device, self.kernels.activations, self.transport
        for phase, stage in stages.items():
            for batch in batches:
                stage.forward(batch)
            overlaps[phase] = measure_overlap(
                job, phase, stage, *backends, everyone, self.cores.threads
            )
        if self.mover is not None:
            for pool in pools.values():
                self_check.check_move(self.mover, pool, job.layouts, self.rank)
        if self.scoring is not None:
            self.scoring.warm_up()
        self.device.mark().synchronize()
        return graph_memory, overlaps

    def _graph_shapes(self, phase: Phase) -> list[BatchShape]:
        """List the batches of a layout that are recorded. A staged collective cannot be."""
        job, config = self.job, self.job.config
        staged = isinstance(self.transport, StagedTransport) and job.layouts[phase].tp > 1
        if staged or config.disable_cuda_graph or not self.recordable:
            return []
        phases, both = list(job.layouts), not config.policy.separates
        # A graph waits for a whole refill, which a prompt that runs eagerly partly hides.
        prefills = (both or phase == phases[0]) and not self.swaps
        return graph_shapes(job, self.device.asynchronous, both or phase == phases[-1], prefills)

    def _measure(self) -> list[DeviceMemory]:
        self._share(None, type(None))  # until all have allocated what they are going to
        own = self.world.local_ranks[0], self.device.identity, *self.device.memory()
        return group_by_device(self._share(own, tuple[int, str, int, int]), self.gpu)
