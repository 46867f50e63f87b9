"""The probe, on an executor whose steps take known times."""

import os
import shutil
from pathlib import Path

import pytest

from launcher.config.parser import parse_config
from launcher.job.device_memory import DeviceMemory
from launcher.job.job import Job
from launcher.job.planner.model import planned_job
from launcher.job.sizing import make_settings
from launcher.worker import probe as probe_module
from launcher.worker.probe import measure_costs, needs_costs
from runtime.distributed.group import SoloGroup
from runtime.files import cache_folder
from runtime.phase_flip.costs import LayoutCosts, TimeCurve
from runtime.protocol.plan import Forward, Move, StepResult
from runtime.scheduler.settings import crossing_bytes


class Twins(SoloGroup):
    """A world, and its group, in which every rank takes as long as the first."""

    rank = 0

    def __init__(self, size=2):
        self.size, self.sent = size, 0

    def group(self, _):
        return self

    def all_gather(self, x):
        self.sent += x.nbytes * self.size * (self.size - 1)
        return x.expand(self.size, *x.shape)


class Timed:
    plan_checker, asynchronous = None, False

    def __init__(self, page_seconds, slowdown):
        self.forwards, self._page_seconds, self._slowdown = 0, page_seconds, slowdown
        self.tokens = set()

    def launch(self, plan):
        self._operations = plan.operations

    def finish(self):
        last, seconds = self._operations[-1], 0.0
        if isinstance(last, Forward):
            self.forwards += 1
            self.tokens.update(*(row.tokens for row in last.rows))
            tokens = sum(len(row.tokens) for row in last.rows)
            attention = sum(row.start * (2e-6 + 1e-7 * len(row.tokens)) for row in last.rows)
            seconds = (0.01 + 0.001 * tokens + attention) * self._slowdown**self.forwards
        moved = len(last.stamps) * self._page_seconds if isinstance(last, Move) else 0.0
        return StepResult(0, 0, [], [], moved, seconds)


@pytest.fixture
def probe(hybrid, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    job = Job(parse_config(["--model", "m", "--pp", "2"]), str(hybrid), "")
    settings = make_settings(job, [DeviceMemory([0, 1], False, 1 << 40, 1 << 40)])

    def run(seconds_per_byte, slowdown=1.0):
        executor = Timed(seconds_per_byte * crossing_bytes(settings)["kv"], slowdown)
        return measure_costs(job, settings, executor, Twins(), []), executor.forwards

    return run


def test_the_costs_are_what_steps_and_moves_took(probe):
    costs, _ = probe(1e-9)
    assert costs.seconds_per_byte == pytest.approx(1e-9)
    assert costs.layouts["tp"].latency(40) == pytest.approx(0.05)
    assert costs.layouts["pp"].slowest(40) == pytest.approx(0.05)
    assert costs.layouts["pp"].latency(40) == pytest.approx(0.1, rel=1e-3)


def planned(name, *flags):
    model = Path(__file__).parents[5] / "devtools" / "configs" / name
    job = planned_job(parse_config(["--model", str(model), *flags]))
    ranks = list(range(job.config.ranks))
    return job, make_settings(job, [DeviceMemory(ranks, False, 1 << 40, 1 << 40)])


@pytest.mark.parametrize("policy", ["auto", "off"])
def test_what_a_context_adds_to_decodes_and_chunks_is_measured(tmp_path, monkeypatch, policy):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    job, settings = planned("qwen3.5-27b", "--pp", "2", "--flip-policy", policy)
    assert needs_costs(job)
    costs = measure_costs(job, settings, Timed(1e-6, 1.0), Twins(), []).layouts["pp"]
    assert costs.slowest(40, 10_000) == pytest.approx(0.05 + 0.02 + 0.04, rel=1e-3)
    assert costs.latency(4, 10_000, rows=4) == pytest.approx(2 * (0.014 + 0.084), rel=0.01)


class Crowded(Timed):
    """A step is slower if it follows another with no gather between, as in a full pipeline."""

    def __init__(self, world):
        super().__init__(1e-6, 1.0)
        self._world, self._sent = world, None

    def finish(self):
        result = super().finish()
        if not result.seconds:
            return result
        full, self._sent = self._sent == self._world.sent, self._world.sent
        return StepResult(0, 0, [], [], 0.0, result.seconds * (1.4 if full else 1))


def test_what_the_stages_of_a_full_pipeline_cost_each_other_is_measured(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    job, settings, world = *planned("qwen3.5-27b", "--pp", "2"), Twins()
    pp, tp = measure_costs(job, settings, Crowded(world), world, []).layouts.values()
    assert (pp.contention, tp.contention) == pytest.approx((1.4, 1.0))
    assert pp.slowest(1) == pytest.approx(0.011)


class Roofline(Timed):
    """A step takes as long as reading the weights or as its arithmetic, whichever is longer."""

    def finish(self):
        result, last = super().finish(), self._operations[-1]
        if not isinstance(last, Forward):
            return result
        tokens = sum(len(row.tokens) for row in last.rows)
        return StepResult(0, 0, [], [], 0.0, max(0.02, 0.001 * tokens))


def test_a_short_prompt_is_cut_as_finely_as_reading_the_weights_allows(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    job, settings = planned("qwen3.5-27b", "--pp", "2", "--flip-policy", "off")
    costs = measure_costs(job, settings, Roofline(1e-6, 1.0), Twins(), []).layouts["pp"]
    assert costs.best_chunk(256, 2048) in (24, 32)


class Rows(Timed):
    """Each row takes a further 3 ms, for its state and its logits."""

    def finish(self):
        result, last = super().finish(), self._operations[-1]
        if not isinstance(last, Forward):
            return result
        return StepResult(0, 0, [], [], 0.0, result.seconds + 0.003 * len(last.rows))


def test_a_batch_of_decodes_is_told_from_a_chunk_of_its_size(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    job, settings = planned("qwen3.5-27b", "--pp", "2")
    curve = measure_costs(job, settings, Rows(1e-6, 1.0), Twins(), []).layouts["tp"].latency
    assert (curve(40), curve(40, rows=40)) == pytest.approx((0.053, 0.17), rel=1e-3)


def test_one_stage_that_never_flips_is_not_probed():
    assert not needs_costs(planned("qwen3.5-27b", "--tp", "2")[0])


def test_where_no_kv_changes_rank_the_link_is_timed_by_states(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    job, settings = planned("qwen3.5-27b", "--pp", "2", "--tp", "4")
    crossing = crossing_bytes(settings)
    assert crossing["kv"] == 0
    costs = measure_costs(job, settings, Timed(1e-9 * crossing["state"], 1.0), Twins(8), [])
    assert costs.seconds_per_byte == pytest.approx(1e-9)


def test_where_nothing_changes_rank_the_link_is_timed_by_a_gather(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    job, settings = planned("qwen3-30b-a3b", "--pp", "2", "--tp", "4")
    assert not any(crossing_bytes(settings).values())
    world = Twins(8)
    monkeypatch.setattr("time.perf_counter", lambda: 1e-9 * world.sent)
    costs = measure_costs(job, settings, Timed(1e-6, 1.0), world, [])
    assert costs.seconds_per_byte == pytest.approx(1e-9)


def test_steps_are_measured_again_only_for_another_link(probe):
    assert [probe(speed)[1] > 0 for speed in (1e-9, 1.5e-9, 1e-8)] == [True, False, True]


def test_steps_are_measured_again_after_a_kernel_changes(probe, tmp_path, monkeypatch):
    kernels = shutil.copytree(
        probe_module._RUNTIME / "kernels",
        tmp_path / "runtime" / "kernels",
        ignore=shutil.ignore_patterns("__pycache__"),
    )
    monkeypatch.setattr(probe_module, "_RUNTIME", kernels.parent)
    assert [probe(1e-9)[1] > 0 for _ in range(2)] == [True, False]
    (kernels / "cpu" / "linear.py").write_text("# other arithmetic")
    assert probe(1e-9)[1] > 0


@pytest.mark.parametrize(
    "flags",
    [
        "--quantization w8a8_int8",
        "--speculative-algorithm NEXTN",
        "--flip-weights swap",
        "--context-length 1024",
        "--canary",
    ],
)
def test_steps_are_measured_again_for_flags_that_change_them(tmp_path, monkeypatch, flags):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    common = "--pp 2 --quantization int8 --chunked-prefill-size 512"
    measured = []
    for more in "", "", flags:
        job, settings = planned("qwen3.5-27b", *f"{common} {more}".split())
        measure_costs(job, settings, executor := Timed(1e-6, 1.0), Twins(), [])
        measured.append(executor.forwards > 0)
    assert measured == [True, False, True]


def test_the_oldest_costs_make_room(probe):
    (folder := cache_folder("costs")).mkdir(parents=True)
    for age in range(300):
        (old := folder / str(age)).touch()
        os.utime(old, (age, age))
    probe(1e-9)
    assert len(list(folder.iterdir())) == 256
    assert probe(1e-9)[1] == 0


def test_a_probe_on_a_busy_machine_is_not_kept(probe):
    probe(1e-9, slowdown=1.1)
    assert probe(1e-9)[1] > 0


def test_experts_are_probed_with_varied_tokens_and_at_the_bend(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    job, settings = planned("qwen3-30b-a3b", "--pp", "2")
    executor = Timed(1e-6, 1.0)
    costs = measure_costs(job, settings, executor, Twins(), [])
    assert costs.layouts["tp"].latency.tokens == (1, 8, 32, 128)
    assert len(executor.tokens) > 100


def test_a_groups_attention_is_bounded_by_the_pipelines():
    """As probed at 40 Mbit, where the link's jitter is more than all of a step's attention."""
    whole = TimeCurve((1, 8), (0.068, 0.088), read_seconds=5e-7, pair_seconds=2.6e-7)
    group = TimeCurve((1, 8), (0.042, 0.216), read_seconds=1.8e-6, pair_seconds=0.0)
    found = probe_module._with_plausible_attention(
        LayoutCosts(1, group, group), LayoutCosts(2, whole, whole)
    )
    assert found.latency == found.slowest == TimeCurve((1, 8), (0.042, 0.216), 5e-7, 1.3e-7)
