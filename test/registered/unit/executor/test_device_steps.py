"""Whole steps with the Triton back end on meta tensors, which have no values for a host to read."""

import logging
from collections import Counter, defaultdict
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from devtools.model_maker import cached_model
from devtools.rigs.allocations import RefuseNewTensors
from devtools.scripted.masks import InlineMasks
from launcher.config.parser import parse_config
from launcher.job.device_memory import DeviceMemory
from launcher.job.job import Job
from launcher.job.sizing import make_settings
from launcher.worker.warm_up import graph_shapes, largest_batches, largest_shape
from launcher.worker.weights import HostSwap, make_arena
from runtime.devices.cpu import CpuDevice, CpuEvent
from runtime.distributed.group import SoloGroup
from runtime.executor.executor import Executor
from runtime.executor.inputs import InputBuffer
from runtime.executor.integrity.canary import NoCanary
from runtime.executor.integrity.plan_checker import PlanChecker
from runtime.executor.sampling.logits_processor import LogitsProcessor
from runtime.executor.stage import Stage
from runtime.mem_cache.pool import budget_pools
from runtime.models.checkpoint import reader
from runtime.models.checkpoint.checkpoint import Checkpoint
from runtime.models.decoder import Decoder
from runtime.models.loader import Loader
from runtime.observability.markers import MarkerLog
from runtime.phase_flip.mover import Mover
from runtime.protocol.messages import AbortRequest, Command, FlipTo, SubmitRequest
from runtime.protocol.plan import Forward, Move, Sampling, StepPlan
from runtime.scheduler.leader import Leader
from runtime.scheduler.settings import SpeculationSettings

triton = pytest.importorskip("triton")

QWEN_27B = Path(__file__).parents[4] / "devtools" / "configs" / "qwen3.5-27b" / "config.json"
MARKERS = MarkerLog(logging.getLogger(__name__))
SAMPLINGS = [Sampling(0.0, top_logprobs=2), Sampling(top_k=5), Sampling(top_p=0.5)]


class MetaDevice(CpuDevice):
    target = torch.device("meta")
    asynchronous = True

    def __init__(self):
        self.uploads = 0

    def reserve(self, size):
        return torch.empty(size, dtype=torch.uint8, device=self.target)

    def copy(self, target, source):
        self.uploads += target.is_meta
        return CpuEvent()

    def capture(self, step):
        return step


class Nowhere:
    """A transport, and its group of two."""

    size = 2

    def __init__(self, rank):
        self.rank = rank

    def group(self, members):
        return self if len(members) > 1 else SoloGroup()

    def all_gather(self, x):
        return torch.stack([x, x])

    def ignore(self, *_):
        pass

    all_reduce = send = receive = all_to_all = before_replay = ignore


class RefuseHostTensors(TorchDispatchMode):
    """On a GPU, a kernel that takes a pageable tensor is a copy that the host waits for."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        tensors = [x for x in tree_leaves((args, kwargs, result)) if torch.is_tensor(x) and x.dim()]
        assert len({x.device for x in tensors}) <= 1, f"{operation} crosses devices"
        return result


class Ranks:
    def __init__(self, model, *more_flags, speculation=None):
        from runtime.kernels.triton import TritonKernels

        flags = "--model m --pp 2 --flip-policy manual --max-total-tokens 512 --max-num-seqs 4"
        job = Job(parse_config([*flags.split(), *more_flags]), str(model), "")
        settings = make_settings(job, [DeviceMemory([0, 1], False, 1 << 40, 1 << 40)])
        settings = replace(settings, speculation=speculation, staging_bytes=1)
        self.leader, self.device, self.executors = Leader(settings, MARKERS), MetaDevice(), []
        self.results, self.job, self.stages = [], job, []
        spec, device = job.checkpoint.spec, self.device
        self.masks = InlineMasks(self.leader, model, spec.vocabulary)
        kernels = TritonKernels(device.target, torch.bfloat16)
        for rank in 0, 1:
            wire, inputs = Nowhere(rank), InputBuffer(device, kernels, largest_shape(job), 32, 16)
            logits_processor = LogitsProcessor(device, kernels.sampling, spec.vocabulary)
            pools = budget_pools(settings.budget, job.shapes, job.layouts.values(), rank, device)
            by_axis = {pool.shape.axis: pool for pool in pools.values()}
            loader, swap = (
                Loader(job.checkpoint, torch.bfloat16),
                HostSwap({rank: 0.5}, device.reserve),
            )
            arena, stages = make_arena(job, loader, kernels, device, rank, swap), {}
            for phase, each in job.layouts.items():
                weights = arena.load(phase), partial(arena.refill, phase)
                stages[phase] = Stage(
                    spec, each, *weights, by_axis, kernels, device, wire, inputs, logits_processor
                )
            for stage in stages.values():
                stage.capture(stage.new_graph_memory(graph_shapes(job, True, True, True)))
                stage.capture_proposals()
                self.stages.append(stage)
            mover = Mover(job.layouts, job.shapes.values(), rank, kernels, device, wire.ignore, 1)
            plan_checker = PlanChecker(settings.budget, 16, "pp", MARKERS)
            self.executors.append(
                Executor(
                    rank, plan_checker, device, pools, stages, mover, NoCanary(), inputs.largest
                )
            )

    def submit(self, first_key):
        for key, sampling in enumerate(SAMPLINGS, first_key):
            self.leader.receive(SubmitRequest(key, str(key), [key % 3] * 29, 20, sampling))

    def step(self):
        if (plan := self.masks.plan(0.0)) is None:
            return False
        for executor in self.executors:
            with RefuseHostTensors():
                executor.launch(plan)
            self.results.append(executor.finish())
            self.leader.commit(self.results[-1])
        return True

    def flip(self, phase):
        self.leader.receive(Command(0, FlipTo(phase)))


@pytest.fixture
def ranks(hybrid, monkeypatch):
    monkeypatch.setattr(triton.runtime.JITFunction, "run", lambda *_, **__: None)
    return Ranks(hybrid)


def test_no_step_reads_anything_back_to_the_host(ranks):
    for first_key, phase in (0, "tp"), (3, "pp"):
        ranks.submit(first_key)
        for _ in range(5):
            ranks.step()
        ranks.flip(phase)
        while ranks.step():
            pass
    stats = ranks.leader.stats()
    assert all(count for kinds in stats.computed_tokens.values() for count in kinds.values())
    assert stats.cached_tokens["device"]
    assert stats.moved_bytes["flip"]["state"] and not stats.refusals


def test_nor_does_one_that_runs_in_halves(ranks, monkeypatch):
    started = []

    def start(group, x):
        started.append(len(x))
        return group.ignore

    monkeypatch.setattr(Nowhere, "start_all_reduce", start, raising=False)
    for stage in ranks.stages[1::2]:
        stage.min_overlapped_tokens = 4
    ranks.flip("tp")
    ranks.submit(0)
    while ranks.step():
        pass
    assert set(started) == {43, 44} and not ranks.leader.stats().refusals


def test_nor_does_one_that_proposes_verifies_or_accepts_drafts(monkeypatch):
    monkeypatch.setattr(triton.runtime.JITFunction, "run", lambda *_, **__: None)
    model, drafts = cached_model("tiny-hybrid-published"), SpeculationSettings("NEXTN", 3, 1000)
    ranks = Ranks(model, "--speculative-algorithm", "NEXTN", speculation=drafts)
    ranks.submit(0)
    for phase in "pp", "tp":
        ranks.flip(phase)
        accepted = ranks.leader.stats().accepted_tokens
        while ranks.leader.stats().accepted_tokens < accepted + 4:
            assert ranks.step()
    assert ranks.step() and not ranks.leader.stats().refusals

    mixed, _ = largest_batches(ranks.job)  # what a GPU's memory is measured after
    outputs = ranks.stages[-1].forward(mixed).outputs
    assert len(outputs.sampled.results) == 3 * 8 + 1 and outputs.proposed.shape == (3, 1)


def test_logits_processing_and_prompt_logprobs_read_nothing_back_and_take_one_more_upload(ranks):
    penalties = {"presence_penalty": 1, "repetition_penalty": 2, "logit_bias": ((7, 1), (250, 1))}
    grammar = {"grammar": "start: /.*/s", "min_tokens": 9, "stop_tokens": (258,)}
    sampling = Sampling(top_k=9, min_p=0.1, top_logprobs=2, **penalties, **grammar)
    ranks.leader.receive(SubmitRequest(9, "9", [1] * 29, 20, sampling, wants_prompt_logprobs=True))
    ranks.submit(0)
    while len(ranks.leader.requests.decoding) < 4:
        ranks.step()
    assert (
        sum(len(each.tokens) for result in ranks.results for each in result.prompt_logprobs) == 28
    )
    ranks.flip("tp")
    for _ in range(2):
        uploads = ranks.device.uploads
        ranks.step()
    assert len(ranks.results[-2].samples) == 4
    assert ranks.device.uploads == uploads + 2 * len(ranks.executors)


def test_the_step_that_flips_pays_for_the_refill_even_with_nothing_to_run(ranks, monkeypatch):
    monkeypatch.setattr(CpuEvent, "seconds_since", lambda *_: 1.0)
    for phase in "pp", "tp":
        ranks.flip(phase)
        ranks.step()
    flipped = ranks.results[-1]
    assert flipped.refilled_bytes > 0 and flipped.move_seconds > 0 and flipped.seconds == 0
    ranks.submit(0)
    ranks.step()
    after = ranks.results[-1]
    assert (after.refilled_bytes, after.move_seconds, after.seconds) == (0, 0, 1)


def test_all_that_a_flip_does_before_its_forward_pass_allocates_no_tensor(ranks):
    ranks.submit(0)
    while len(ranks.leader.requests.decoding) < 3:
        ranks.step()
    ranks.flip("tp")
    plan = ranks.leader.schedule(0.0)
    *operations, forward = plan.operations
    assert isinstance(forward, Forward)
    assert {each.pool for each in operations if isinstance(each, Move)} == {"kv", "state"}
    for executor in ranks.executors:
        with RefuseNewTensors():
            executor.launch(StepPlan(plan.step, operations))
            result = executor.finish()
        assert result.refilled_bytes > 0 and not result.refusals


def test_a_decode_step_takes_one_upload_to_addresses_that_no_step_or_flip_changes(
    ranks, monkeypatch
):
    ranks.flip("tp")
    ranks.submit(0)
    while len(ranks.leader.requests.decoding) < 3:
        ranks.step()
    uploads = ranks.device.uploads
    ranks.step()
    assert ranks.device.uploads == uploads + len(ranks.executors)

    addresses, forward = defaultdict(set), Decoder.forward

    def watched(decoder, residual, batch, *rest):
        inputs = batch.starts, batch.past, batch.pages, batch.slots, batch.captures
        places = tuple((x.untyped_storage()._cdata, x.storage_offset(), x.stride()) for x in inputs)
        addresses[batch.past.untyped_storage()._cdata, len(batch.past)].add((decoder, places))
        return forward(decoder, residual, batch, *rest)

    monkeypatch.setattr(Decoder, "forward", watched)
    for phase in "tp", "pp", "tp":
        ranks.flip(phase)
        for _ in range(3):
            ranks.step()
    for key in 1, 2:  # leave one request, so that both layouts run the same bucket
        ranks.leader.receive(AbortRequest(key))
    for phase in "pp", "tp":
        ranks.flip(phase)
        ranks.step()
    assert len({buffer for buffer, _ in addresses}) == len(ranks.executors)
    assert all(len({places for _, places in seen}) == 1 for seen in addresses.values())
    assert any(len({decoder for decoder, _ in seen}) == 2 for seen in addresses.values())


class Launches(TorchDispatchMode):
    """Counts what a rank asks of its device outside its graphs."""

    FREE = frozenset({"empty", "empty_like", "new_empty", "empty_strided"})

    def __init__(self, monkeypatch):
        super().__init__()
        self.seen = Counter()
        monkeypatch.setattr(triton.runtime.JITFunction, "run", self._counting("kernel"))
        monkeypatch.setattr(MetaDevice, "capture", lambda _, step: self._graph(step))
        monkeypatch.setattr(Nowhere, "all_reduce", self._counting("collective"))
        monkeypatch.setattr(Nowhere, "all_gather", self._gather)
        monkeypatch.setattr(MetaDevice, "copy", self._copy)

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        free = operation.is_view or operation.overloadpacket.__name__ in self.FREE
        self.seen["kernel"] += not free and any(x.is_meta for x in tree_leaves(result))
        return result

    def _counting(self, kind):
        return lambda *_, **__: self.seen.update([kind])

    def _gather(self, x):
        self.seen["collective"] += 1
        return x.new_empty(2, *x.shape)

    def _copy(self, target, source):
        self.seen["uploaded"] += source.nbytes * target.is_meta
        return CpuEvent()

    def _graph(self, step):
        once = cache(step)

        def replay():
            before = self.seen.copy()
            output = once()
            self.seen = before + Counter([step.func.__name__])
            return output

        return replay


def open_without_weights(config, monkeypatch):
    """Whichever checkpoint is opened, it is this config's, on meta tensors."""

    def view(self, key, *index):
        return torch.empty(self._checkpoint.tensors[key].shape, device="meta")[index]

    def describe(_, draft_head, overrides):
        return Checkpoint.describe(config, "BF16", draft_head)

    monkeypatch.setattr(Checkpoint, "open", describe)
    monkeypatch.setattr(reader.MatrixReader, "view", view)
    monkeypatch.setattr(reader, "_own", torch.Tensor.to)
    monkeypatch.setattr("runtime.models.piece_packer._digest", lambda _: b"")


@pytest.mark.parametrize(
    "algorithm", [None, pytest.param("NGRAM", marks=pytest.mark.soak), "NEXTN"], ids=str
)
def test_a_decode_step_of_the_27b_model_is_one_replay_and_at_most_ten_other_launches(
    algorithm, hybrid, monkeypatch
):
    """Graphs that accept and propose drafts count among the ten. A step that fills a page also
    checks that it is finite, which is left out here. A read of a meta tensor would raise."""
    open_without_weights(QWEN_27B, monkeypatch)
    launches, counted = Launches(monkeypatch), []
    flags = [
        "--max-total-tokens",
        "262144",
        "--max-num-seqs",
        "64",
        "--max-mamba-cache-size",
        "256",
    ]
    flags += ["--speculative-algorithm", algorithm] if algorithm else []
    ranks = Ranks(hybrid, *flags, speculation=algorithm and SpeculationSettings(algorithm, 3, 1000))
    executor, launch = ranks.executors[-1], ranks.executors[-1].launch

    def counting(plan):
        launches.seen.clear()
        with launches:
            launch(plan)
        counted.append((launches.seen.copy(), executor._launched[-1]))

    executor.launch = counting
    ranks.flip("tp")
    grammar = Sampling(top_p=0.9, grammar="start: /.*/s", stop_tokens=(258,))
    filters = [Sampling(top_p=0.9), Sampling(top_k=20, top_p=0.9), Sampling(0.0)]
    for mix, rows in ([Sampling(0.0)], 1), (filters, 64), ([grammar], 3):
        for key in range(len(counted) * 100, len(counted) * 100 + rows):
            ranks.leader.receive(SubmitRequest(key, str(key), [0] * 4, 12, mix[key % len(mix)]))
        first = len(counted)
        while ranks.step():
            pass
        steps = [
            (seen, step.work)
            for seen, step in counted[first:]
            if step.work.chunks and all(each.start for each in step.work.chunks)
            if not step.sums.ends and not step.moves
        ]
        assert max(len(work.chunks) for _, work in steps) == rows
        for seen, _ in steps:
            uploaded, replays = seen.pop("uploaded"), seen.pop("_padded_pass", 0)
            assert replays == 1 and seen.total() <= 10, seen
            assert uploaded < 64 << 10 or mix[0].grammar
        assert any(seen["_padded_acceptance"] for seen, _ in steps) == bool(algorithm)
        assert any(seen["_run"] for seen, _ in steps) == (algorithm == "NEXTN")
