"""Layers are data: only the layers, the kernels and the families know a kind of block by name."""

import ast
import re
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
import torch

import runtime
from devtools.model_maker import cached_model
from devtools.rigs.shards import load_shard
from launcher.cli import parse_config
from launcher.job.planner.cluster import CARDS, PCIE, ClusterSpec
from launcher.job.planner.model import planned_job
from launcher.job.planner.steps import StepModel, StepShape
from runtime.errors import BootError
from runtime.executor.boot_checks.self_check import check_kernels
from runtime.kernels.reference import ReferenceKernels
from runtime.layout import Axis
from runtime.mem_cache.shapes import by_axis
from runtime.models.checkpoint.checkpoint import Checkpoint
from runtime.models.decoder import Decoder
from runtime.models.layers.block import LayerSpec, MixCost, MixerSpec
from runtime.models.layers.tensors import Component, HeadRows, linear
from runtime.models.loader import Loader

ROOT = Path(runtime.__file__).parents[1]
MAY_KNOW = "runtime/models/layers/", "runtime/models/families/", "runtime/kernels/"
# Every other module of `layers/` is a kind, so that one added later is searched for too.
KIND_MODULES = {it.stem for it in (ROOT / MAY_KNOW[0]).glob("[!_]*.py")} - {"block", "tensors"}
KINDS = re.compile(
    r"\b(Attention|Gdn|Mlp|Experts?)(Spec|Params|Op)\b|\bAxis\.(MLP|EXPERT|SHARED_EXPERT)\b"
    r"|\.(attention|gdn|mlp|swiglu|experts|expert_bytes)$"
    rf"|^runtime\.models\.layers\.({'|'.join(KIND_MODULES)})$"
)
# It wraps the attention kernel, in order to read a draft model's scores, and no other.
WRAPS_A_KERNEL = "runtime/executor/sparse/attention_hook.py"


def kinds_named(source):
    """The names in some code, but not in its comments or strings, that single out a kind."""
    names = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Name | ast.Attribute):
            names.add(ast.unparse(node))
        elif isinstance(node, ast.ImportFrom):
            names |= {node.module, *(f"{node.module}.{each.name}" for each in node.names)}
    return sorted(filter(KINDS.search, names))


@pytest.mark.parametrize(
    "source",
    [
        "if spec.gdn: pass",
        "isinstance(block, ExpertSpec)",
        "axis is Axis.MLP",
        "kernels.attention(params)",
        "from runtime.models.layers import gdn",
        "from runtime.models.layers.mlp import helper",
        "from runtime.models.layers.window import WindowSpec",
    ],
)
def test_the_search_finds_code_that_names_a_kind(source):
    assert kinds_named(source)


def test_no_other_code_names_a_kind_of_block():
    files = [file for top in ("runtime", "launcher") for file in (ROOT / top).rglob("*.py")]
    paths = [it for file in files if not (it := str(file.relative_to(ROOT))).startswith(MAY_KNOW)]
    outside = {path: names for path in paths if (names := kinds_named((ROOT / path).read_text()))}
    assert outside.pop(WRAPS_A_KERNEL)
    assert outside == {}


def test_planning_a_model_with_every_kind_imports_no_torch():
    script = "import sys; from launcher.tools.plan.command import main; main(sys.argv[1:])"
    flags = "--model", cached_model("tiny-qwen3-next"), "--card", "l4", "--devices", "2"
    command = [sys.executable, "-c", f"{script}; assert 'torch' not in sys.modules", *flags]
    subprocess.run(command, check=True, capture_output=True, cwd=ROOT)


@dataclass(frozen=True)
class RunningSum(MixerSpec):
    """A kind that nothing else has heard of. It sums one sequence's values in its state."""

    name = "running sum"
    axis = Axis.STATE_HEAD

    flops: float = 0.0

    def inputs(self, layer):
        return [HeadRows(f"layers.{layer}.self_attn.q_proj", 32)]

    def output(self, layer):
        return HeadRows(f"layers.{layer}.self_attn.o_proj", 32)

    def tensors(self, layer, hidden):
        project, out, width = *self.inputs(layer), self.output(layer), 32 * self.heads
        return linear(project.module, width, hidden) | linear(out.module, hidden, width)

    def cache(self, page_size, kv_dtype, anchor_dtype):
        return {"state": (Component("sum", (32,), "float32"),)}

    def cost(self, tokens, sequences, context):
        return MixCost(0, self.flops, 1, 1)

    def params(self, loader, layer, heads):
        return None

    def bind(self, kernels, params, cache):
        def mix(x, batch):
            sums = x.cumsum(0) * getattr(kernels, "fault", 1) + cache["sum"][0].flatten()
            cache["sum"][0] = sums[-1].view(-1, 32)
            return sums

        return mix

    def identity(self, layers):
        return {"running_sum": self.heads}


def job_with(mixer):
    """A tiny Qwen3 on two ranks, with another mixer in its first layer."""
    folder = cached_model("tiny-qwen3")
    checkpoint = Checkpoint.open(str(folder))
    first, *rest = checkpoint.spec.layers
    spec = replace(checkpoint.spec, layers=(LayerSpec(mixer, first.feed_forward), *rest))
    config = parse_config(["--model", str(folder), "--tp", "2", "--dtype", "float32"])
    return planned_job(config, replace(checkpoint, spec=spec))


def test_a_new_kind_gets_its_pool_and_its_place_in_the_planner():
    card = CARDS["l4"]

    def seconds(job):
        model = StepModel(job, job.layouts["tp"], ClusterSpec((card, card), 2, True, PCIE, PCIE))
        return model.time(StepShape(1, 1, 1)).latency

    free, costly = job_with(RunningSum(5)), job_with(RunningSum(5, flops=card.flops))
    assert [each.name for each in free.shapes["state"].components] == ["sum"]
    assert seconds(costly) - seconds(free) == pytest.approx(3)  # the busier rank's heads


def test_a_new_kind_is_self_checked():
    job, kernels = job_with(RunningSum(5)), ReferenceKernels()
    loader, cpu = Loader(job.checkpoint, torch.float32), torch.device("cpu")
    check_kernels(kernels, cpu, loader, by_axis(job.shapes), job.layouts["tp"], 0)
    kernels.fault = 1.1
    with pytest.raises(BootError, match="kernel for running sum is off"):
        check_kernels(kernels, cpu, loader, by_axis(job.shapes), job.layouts["tp"], 0)


def test_a_new_kind_is_split_loaded_and_run():
    job, kernels = job_with(RunningSum(5)), ReferenceKernels()
    loader, layout = Loader(job.checkpoint, torch.float32), job.layouts["tp"]
    residual, shares = torch.randn(7, 80), []

    class Recorder:
        all_reduce = staticmethod(lambda update: shares.append(update.clone()))

    for rank, heads in enumerate((3, 2)):
        shard = load_shard(loader, kernels, layout, rank)
        cache = {0: {"sum": torch.zeros(1, heads, 32)}}
        decoder = Decoder(replace(shard, layers=shard.layers[:1]), 80, kernels, Recorder, cache.get)
        decoder.forward(residual.clone(), None, lambda _: None)
    project, out = (loader.reader.rows(f"layers.0.self_attn.{it}_proj").weight for it in "qo")
    x = shard.layers[0].mixer_norm(residual, None)
    torch.testing.assert_close(shares[0] + shares[2], (x @ project.T).cumsum(0) @ out.T)
