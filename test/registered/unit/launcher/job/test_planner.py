"""`flipserve plan`, against arithmetic that can be done by hand and against the server's own."""

import json
import re
import shlex
from dataclasses import replace
from pathlib import Path

import pytest

from devtools.bench.agents import MODEL, Agents, simulate
from devtools.model_maker import cached_model
from devtools.models.recipes import RECIPES
from launcher.config.parser import parse_config
from launcher.job.device_memory import weight_bytes
from launcher.job.job import Job
from launcher.job.planner.choices import choices
from launcher.job.planner.cluster import (
    CARDS,
    ETHERNET,
    PCIE,
    ClusterSpec,
    DeviceSpec,
    LinkSpec,
    shared_memory,
)
from launcher.job.planner.gain import expected_gain
from launcher.job.planner.memory import predict_memory
from launcher.job.planner.model import planned_job
from launcher.job.planner.moves import moved_bytes, predict_move
from launcher.job.planner.outcome import break_even, predict_outcome
from launcher.job.planner.predict import Workload, predict_costs
from launcher.job.planner.ranking import predict
from launcher.job.planner.steps import GPU, StepModel, StepShape
from launcher.job.planner.warning import layout_warning
from launcher.tools.plan.command import main
from runtime.errors import BootError
from runtime.phase_flip.costs import Costs, LayoutCosts, TimeCurve
from runtime.scheduler.settings import crossing_bytes

ROOT = Path(__file__).parents[5]
EXPERTS = ROOT / "devtools" / "configs" / "qwen3-30b-a3b"
CORE = DeviceSpec(4 << 30, 17e9, 82e9)
CORES = "--device cpu --memory-gib 4 --bandwidth-gbs 17 --total-bandwidth-gbs 27.8 --tflops 0.082"
FREE = LinkSpec(1e18, 0.0)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """The config of the 0.8B hybrid, and nothing else."""
    recipe, folder = RECIPES["hybrid-0.8b"], tmp_path_factory.mktemp("small")
    config = {"architectures": [recipe.architecture], "hidden_act": "silu", **recipe.config}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture
def plan(capsys):
    def run(flags):
        assert main([*flags.split(), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return run


def job_of(model, flags):
    return planned_job(parse_config(f"--model {model} {flags}".split()))


def hosts(count, gbit):
    return ClusterSpec((CORE,) * count, 1, False, FREE, LinkSpec(gbit * 1e9 / 8, 30e-6))


def cards(count, link=PCIE, per_node=None):
    return ClusterSpec((CARDS["a100"],) * count, per_node or count, True, link, ETHERNET)


def latency(job, phase, cluster, *step):
    return StepModel(job, job.layouts[phase], cluster).time(StepShape(*step)).latency


def test_a_config_alone_sizes_the_job_as_the_checkpoint_does(hybrid):
    planned = job_of(hybrid / "config.json", "--pp 2")
    real = Job(planned.config, str(hybrid), "")
    assert (planned.layouts, planned.shapes) == (real.layouts, real.shapes)
    assert weight_bytes(planned, [0, 1]) == weight_bytes(real, [0, 1])


@pytest.mark.parametrize("flags", ["--quantization int8", "--speculative-algorithm NEXTN"])
def test_a_config_alone_sizes_experts_and_a_draft_head(flags):
    model = cached_model("tiny-hybrid-moe-published")
    planned, plain = (job_of(model / "config.json", f"--pp 2 {each}") for each in (flags, ""))
    real = Job(planned.config, str(model), "")
    assert (planned.layouts, planned.shapes) == (real.layouts, real.shapes)
    assert (
        weight_bytes(planned, [0, 1]) == weight_bytes(real, [0, 1]) != weight_bytes(plain, [0, 1])
    )


def test_a_step_reads_only_the_experts_that_its_tokens_choose():
    job, card = job_of(EXPERTS, ""), DeviceSpec(1 << 40, 1e9 / GPU.reading, 1e18)
    cluster = ClusterSpec((card,), 1, True, FREE, ETHERNET)
    one, two, many = (latency(job, "tp", cluster, tokens, 1, 0) for tokens in (1, 2, 2000))
    expert = 48 * 3 * 768 * 2048 * 2 / 1e9  # seconds, in all layers
    assert (two - one) / expert == pytest.approx(8 * (1 - 8 / 128), rel=1e-3)
    assert (many - one) / expert == pytest.approx(128 - 8, rel=1e-3)


def test_a_stage_waits_for_the_rank_with_the_most_chosen_experts():
    """The busiest of four ranks has 3.5 of a token's 8 experts, on average."""
    job, card = job_of(EXPERTS, "--tp 4"), DeviceSpec(1 << 40, 1e9 / GPU.reading, 1e18)
    cluster = ClusterSpec((card,) * 4, 4, True, FREE, ETHERNET)
    one, many = (latency(job, "tp", cluster, tokens, 1, 0) for tokens in (1, 2000))
    assert 32 - (many - one) / (48 * 3 * 768 * 2048 * 2 / 1e9) == pytest.approx(3.5, abs=0.1)


def test_a_quantised_config_is_planned_with_what_it_leaves_unquantised(tmp_path, plan):
    weights = {"num_bits": 4, "strategy": "group", "group_size": 128}
    config = json.loads(Path(MODEL, "config.json").read_text())
    config["quantization_config"] = {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {"all": {"targets": ["Linear"], "weights": weights}},
        "ignore": ["lm_head", "re:.*_attn"],
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    wide, narrow = (plan(f"--model {model} --card a100")["plan"] for model in (MODEL, tmp_path))
    saved = 64 * 3 * 5120 * 17408 * (2 - 0.5 - 4 / 128)
    assert wide["memory"][0]["weights"] - narrow["memory"][0]["weights"] == saved
    slow, fast = (each["layouts"]["tp"]["decode_seconds"] / 512 for each in (wide, narrow))
    assert slow - fast == pytest.approx(saved / (CARDS["a100"].bandwidth * GPU.reading))


def test_8_bit_caches_hold_more_and_move_less(plan):
    wide, pages, anchors = (
        plan(f"--model {MODEL} --pp 3 --card rtx3090 --memory-gib 48 {flags}")["plan"]
        for flags in ("", "--kv-cache-dtype int8", "--anchor-dtype int8")
    )
    assert pages["kv_tokens"] / wide["kv_tokens"] == pytest.approx(512 / 260, rel=0.01)
    assert pages["flip"]["bytes"] < wide["flip"]["bytes"] == anchors["flip"]["bytes"]
    assert anchors["anchor_slots"] > wide["anchor_slots"] == 0
    assert pages["layouts"]["tp"]["decode_seconds"] < wide["layouts"]["tp"]["decode_seconds"]


def test_draft_models_take_memory_and_rule_out_only_some_choices(small, plan):
    plain, head, model = (
        plan(f"--model {MODEL} --tp 4 --card a100 {flags}")["plan"]["memory"][0]["weights"]
        for flags in ("", "--speculative-algorithm NEXTN", f"--sparse-prefill-draft {small}")
    )
    assert head > plain + (100 << 20) and model > plain + (300 << 20)
    job = job_of(small, "--speculative-algorithm NEXTN")
    assert 1 in (stages := {each.config.pp for each in choices(job, 24)}) and 24 not in stages


def test_predictions_match_what_two_cores_measured(small):
    """Measured on a host whose cores had the rates of CORE, and 27.8 GB/s together."""
    job, workload = job_of(small, "--pp 2"), Workload(1024, 96)
    cluster = ClusterSpec((CORE, CORE), 2, False, shared_memory(27.8e9 / 2), ETHERNET, 27.8e9)
    outcome = predict_outcome(job, predict_costs(job, cluster, workload), workload)
    pp, tp = outcome.speeds.values()
    assert tp.decode_tokens_per_second == pytest.approx(20.3, rel=0.25)
    assert pp.decode_tokens_per_second == pytest.approx(14.2, rel=0.25)
    assert pp.prefill_tokens_per_second == pytest.approx(111, rel=0.25)
    assert outcome.flip_seconds == pytest.approx(9.7e-3, rel=0.25)


def test_attention_costs_what_its_slowest_rank_does():
    """Four KV heads keep only four ranks busy, however many there are."""

    def attention(tp):
        job, cluster = job_of(MODEL, f"--tp {tp}"), cards(tp, FREE)
        return latency(job, "tp", cluster, 1, 1, 10**5) - latency(job, "tp", cluster, 1, 1, 0)

    whole = 10**5 * (64 << 10) / (CARDS["a100"].bandwidth * GPU.reading)
    assert [attention(tp) / whole for tp in (1, 3, 4, 12)] == pytest.approx([1, 0.5, 0.25, 0.25])


def test_a_network_carries_two_sums_a_layer_in_16_bits_and_one_hop_a_stage(small):
    job = job_of(small, "--pp 2")
    wire = 64 * 1024 * 2 / (10e6 / 8)
    for phase, messages in ("tp", 2 * 24 + 1), ("pp", 1):
        slow, slower = (latency(job, phase, hosts(2, gbit), 64, 1, 0) for gbit in (0.01, 0.005))
        assert slower - slow == pytest.approx(messages * wire, rel=0.06)


@pytest.mark.parametrize("gbit", [0.01, 0.1])
def test_within_a_shapers_burst_a_decode_takes_the_longer_of_its_compute_and_its_bytes(
    small, plan, gbit
):
    def seconds(network):
        found = plan(f"--model {small} {CORES} --tp 2 --devices-per-node 1 {network}")
        return 1 / found["plan"]["layouts"]["tp"]["decode_tokens_per_second"]

    compute, wire = seconds("--network-gbit 1000"), 49 * 2048 * 8 / (0.95 * gbit * 1e9)
    assert seconds(f"--network-gbit {gbit}") == pytest.approx(compute + wire, rel=0.01)
    shaped = seconds(f"--network-gbit {gbit} --network-burst-kb 3.2")
    assert shaped == pytest.approx(max(compute, wire), rel=0.1)


def test_a_large_step_hides_its_all_reduces_or_its_compute_but_a_small_one_neither(small):
    job = job_of(small, "--tp 2")

    def parts(tokens, gbit):
        whole, compute = (latency(job, "tp", hosts(2, it), tokens, 1, 0) for it in (gbit, 1e6))
        return whole, compute, 49 * hosts(2, gbit).network.seconds(tokens * 1024 * 2)

    for gbit in 0.04, 0.1:
        whole, compute, wire = parts(512, gbit)
        assert max(compute, wire) < whole < 1.15 * max(compute, wire)
        assert whole < compute + wire - 0.75 * min(compute, wire)
    whole, compute, wire = parts(16, 0.7)
    assert whole == pytest.approx(compute + wire, rel=0.03)


def test_a_rank_with_one_core_hides_nothing_of_a_fast_link_but_one_with_many_does(small, plan):
    def seconds(gbit, cores=""):
        flags = f"--model {small} {CORES} --tp 2 --devices-per-node 1 --prompt-tokens 1024 {cores}"
        found = plan(f"{flags} --network-gbit {gbit} --chunked-prefill-size 1024")
        [group] = (each for each in found["ranking"] if "--tp 2" in each["flags"])
        return 1024 / group["prefill_tokens_per_second"]

    compute, wire = seconds(1e6), 49 * hosts(2, 1).network.seconds(1024 * 1024 * 2)
    assert seconds(1) - compute == pytest.approx(wire, rel=0.03)
    assert seconds(1, "--cores 16") - compute < 0.4 * wire
    with pytest.raises(BootError, match="--cores describes a CPU"):
        plan(f"--model {small} --card a100 --cores 16")


def test_the_residual_stream_crosses_a_nodes_link_once():
    job = job_of(MODEL, "--pp 2 --tp 4")
    shared, local = (StepModel(job, job.layouts["pp"], cards(8, FREE, n)) for n in (4, 8))
    assert shared.link_seconds() == pytest.approx(ETHERNET.seconds(5120 * 2))
    assert local.link_seconds() < 1e-9


def test_a_move_counts_the_bytes_that_the_leader_does():
    job = job_of(MODEL, "--pp 3")
    each = crossing_bytes(predict(job, cards(3), Workload()).footprint.settings)
    assert moved_bytes(job, 1000) == 63 * each["kv"] + each["state"]


def test_where_the_kv_stays_a_move_costs_the_same_at_any_length():
    job = job_of(MODEL, "--pp 3 --tp 4")
    short, long = (predict_move(job, cards(12), tokens) for tokens in (16, 200_000))
    assert short == long
    assert short.size > 0


def test_a_prompt_is_predicted_in_the_chunks_that_a_server_would_cut():
    """A short turn on a long context, which is faster in several."""
    job, workload = job_of(MODEL, "--pp 4"), Workload(256, 1, cached=100_000)
    costs = predict_costs(job, cards(4), workload)
    predicted = predict_outcome(job, costs, workload).speeds["pp"].prefill_seconds
    seconds = costs.layouts["pp"].prefill_seconds
    fixed = {size: seconds(256, size, workload.prompt_context) for size in (32, 64, 128, 256)}
    assert predicted <= min(fixed.values()) < fixed[256]


def test_the_break_even_prompt_is_the_first_that_repays_its_flips(small):
    job, cluster = job_of(small, "--pp 2"), hosts(2, 0.1)
    footprint = predict_memory(job, cluster)
    tokens = break_even(footprint, cluster, 0)
    for prompt in tokens - 1, tokens:
        workload = Workload(prompt, 100)
        outcome = predict_outcome(job, predict_costs(job, cluster, workload), workload)
        assert outcome.flips == (prompt == tokens)
    assert break_even(footprint, cluster, 8192) > tokens  # its state must also come back


def test_a_turn_moves_what_is_new_if_there_is_room_for_twins_and_a_pause_hides_its_return(small):
    job = job_of(small, "--pp 2")

    def turn(cached, pause=0.0, twins=True):
        workload = Workload(256, 128, cached=cached, pause=pause)
        costs = predict_costs(job, hosts(2, 0.1), workload)
        return predict_outcome(job, costs, workload, twins=twins)

    assert turn(4096).flip_bytes == turn(16384).flip_bytes == moved_bytes(job, 256)
    assert turn(4096, twins=False).flip_bytes == moved_bytes(job, 4096 + 256)
    assert turn(4096).return_seconds > 0.4 and turn(4096, pause=2.0).return_seconds == 0


@pytest.mark.parametrize(
    ("gbit", "flags", "line"),
    [
        (0.04, "", r"flips are predicted to be up to 1\.[1-9]\d times .* on an agent's turn"),
        (0.04, "--max-decode-stall 0.5", "flips would pay, but .* raise --max-decode-stall.*"),
        (25, "", "flips are predicted to gain nothing here, so the server will mostly stay in tp"),
    ],
)
def test_boot_says_what_flips_will_gain(small, gbit, flags, line):
    job, cluster = job_of(small, f"--pp 2 {flags}"), hosts(2, gbit)
    costs = predict_costs(job, cluster, Workload())
    settings = replace(predict_memory(job, cluster).settings, costs=costs)
    assert re.fullmatch(line, expected_gain(job, settings))


@pytest.mark.parametrize(
    ("gbit", "flags"), [(0.04, "--pp 2 --tp 1 --device"), (25, "--pp 1 --tp 2 --flip-policy off")]
)
def test_it_recommends_a_flip_only_on_a_slow_link(small, plan, gbit, flags):
    found = plan(
        f"--model {small} {CORES} --devices 2 --devices-per-node 1 --network-gbit {gbit} "
        "--prompt-tokens 1024 --output-tokens 1024"
    )
    assert flags in found["best"]["command"]
    assert found["best"]["flips"] == (gbit < 1)
    assert parse_config(shlex.split(found["best"]["command"])[1:]).ranks == 2


def test_weights_that_do_not_fit_twice_cost_host_memory_and_flip_time(plan):
    tight, roomy = (
        plan(f"--model {MODEL} --pp 3 --card rtx3090 --memory-gib {size}")["plan"]
        for size in (24, 48)
    )
    assert roomy["flip"]["refilled_bytes"] == 0
    assert tight["flip"]["seconds"] > tight["flip"]["refilled_bytes"] / 25e9 > 0.3
    assert tight["memory"][0]["host"] > 8 << 30 > 1 << 30 > roomy["memory"][0]["host"]
    for each in tight, roomy:
        assert each["kv_tokens"] > 0.9 * each["kv_tokens_without_flips"]
        assert all(it["weights"] + it["pools"] <= 0.85 * it["capacity"] for it in each["memory"])


def test_rank_weights_help_unequal_devices(small, plan):
    equal, weighted = (
        plan(f"--model {small} {CORES} --tp 2 --tflops 0.16,0.08 {flags}")["plan"]["layouts"]["tp"]
        for flags in ("--rank-weights 1,1", "--rank-weights 2,1")
    )
    assert weighted["prefill_seconds"] < 0.8 * equal["prefill_seconds"]


def test_unlike_cards_get_the_shares_that_a_boot_gives_them(plan):
    flags = f"--model {MODEL} --tp 2 --card a100,rtx3090"
    assert "--rank-weights 1.0,0.3" in plan(flags)["best"]["command"]
    with pytest.raises(BootError, match="rank 1 would need"):
        plan(f"{flags} --rank-weights 1,1")


def test_rank_weights_apply_to_layouts_that_the_planner_chooses(small, plan):
    found = plan(f"--model {small} {CORES} --devices 2 --rank-weights 2,1")
    assert "--rank-weights 2.0,1.0" in found["best"]["command"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--pp 3", "give --card"),
        ("--pp 3 --device cpu", "give all of --memory-gib"),
        ("--card rtx9", "not one of rtx3090"),
        ("--card a100 --device cpu", "describes a GPU"),
        ("--card a100 --pp 2 --devices 3", "2 ranks but there are 3"),
        ("--card a100,l4 --devices 3", "2 values for 3 devices"),
        ("--card a100 --devices 3 --rank-weights 1", "each of the 3 rank"),
        ("--card a100 --tflops nan", "not a number between"),
        ("--card a100 --streams 0", "at least 1"),
        ("--card a100 --streams 100", "--max-running-requests"),
        ("--card a100 --prompt-tokens 300000", "beyond the context"),
        ("--card a100 --colour", "unknown flag --colour"),
        ("--card a100 --model /no/such/config.json", "cannot read"),
        ("--card l4 --devices 2", "no layout fits these 2"),
        ("--card rtx3090 --pp 3 --flip-weights resident", "would need"),
        ("--card rtx3090 --pp 3 --streams 32", "do not fit"),
        ("--card rtx3090 --pp 3 --streams 24", "do not fit"),  # their pages would, without states
        (f"{CORES} --host-memory-gib 8", "on a CPU give --memory-gib"),
        (f"{CORES} --memory-gib 0.1", "would need"),
    ],
)
def test_bad_input_is_one_line_with_a_remedy(flags, message):
    with pytest.raises(BootError, match=message) as raised:
        main(["--model", MODEL, *flags.split()])
    assert "\n" not in str(raised.value) and "; " in str(raised.value)


def probed(job, cluster):
    """At the points that the probe measures."""
    costs, points = predict_costs(job, cluster, Workload(64, 1)), (1, 8, 64)

    def sampled(curve):
        return TimeCurve(points, tuple(map(curve, points)))

    layouts = {
        phase: LayoutCosts(it.stages, sampled(it.slowest), sampled(it.latency))
        for phase, it in costs.layouts.items()
    }
    return Costs(layouts, costs.seconds_per_byte, costs.flip_seconds)


def test_boot_warns_of_tensor_groups_that_prefill_over_a_slow_link(small):
    job = job_of(small, "--pp 2 --tp 2")
    warning = layout_warning(job, probed(job, hosts(4, 0.05)))
    assert re.fullmatch(r"--pp 2 --tp 2 is predicted .* times as long as --pp 4 --tp 1.*", warning)


@pytest.mark.parametrize(
    ("flags", "gbit"),
    [("--pp 2 --tp 2", 10), ("--pp 4", 0.1), ("--pp 2 --flip-policy manual", 10), ("--tp 2", 0.1)],
)
def test_boot_is_silent_about_reasonable_layouts(small, flags, gbit):
    job = job_of(small, flags)
    assert layout_warning(job, probed(job, hosts(job.config.ranks, gbit))) is None


def test_boot_is_silent_about_a_tiny_model(hybrid):
    job = job_of(hybrid, "--pp 2 --tp 2")
    assert layout_warning(job, probed(job, hosts(4, 0.001))) is None


def test_agents_resume_their_contexts_and_move_them_only_when_they_flip():
    agents = Agents(contexts=(2000, 3000), system=1024, new=256, reply=20, turns=2)
    strict = job_of(MODEL, "--pp 3 --flip-policy strict")
    static = planned_job(replace(strict.config, flip_policy="off"))
    flipping, standing = (
        simulate(predict(job, cards(3), agents.workload), agents) for job in (strict, static)
    )
    assert 256 <= standing.prefilled_per_turn == flipping.prefilled_per_turn <= 256 + 16
    assert (standing.flips, standing.moved_bytes_per_turn) == (0, 0)
    assert flipping.moved_bytes_per_turn > moved_bytes(strict, 2000)


def test_the_plans_in_the_manual_are_current(capsys, monkeypatch):
    monkeypatch.chdir(ROOT)
    page = Path("docs/layouts.md").read_text()
    examples = re.findall(r"^\$ flipserve plan (.*?[^\\])\n(.*?)^```", page, re.M | re.S)
    assert examples
    for flags, shown in examples:
        main(flags.replace("\\\n", "").split())
        assert capsys.readouterr().out == shown
