"""`auto` against the fixed policies on a virtual clock, under the benchmark's and drawn loads."""

from dataclasses import replace
from math import inf
from random import Random
from statistics import geometric_mean

import pytest
from msgspec import structs

from devtools.simulator.races import Load, Race, Rig, scaled
from devtools.simulator.simulation import simulate
from devtools.simulator.timed import TOKEN, TimedServer
from runtime.phase_flip.controller import FlipController
from runtime.phase_flip.cost_model import CostModel
from runtime.phase_flip.costs import Costs, LayoutCosts, StepSize, TimeCurve

MIXED = (16, 6), (24, 24), (160, 6), (16, 10), (32, 20), (16, 4), (24, 16), (96, 4), (16, 12)


def serve(rig, policy, probed=None):
    dice, settings = Random(0), rig.settings(policy, probed or rig.costs())
    return TimedServer(settings, rig.costs(), lambda: dice.uniform(0.85, 1.15))


def gain(rig, load):
    """Over the better static layout, after a round from which `auto` may learn. Agents that began
    in the slower layout take one more to move their sessions."""
    auto = serve(rig, "auto")
    for _ in range(2 if load.clients > 1 and load.turns > 1 else 1):
        load.run(auto)
    return min(load.run(serve(rig, phase)) for phase in ("pp", "tp")) / load.run(auto)


@pytest.mark.parametrize(
    ("mbit", "load", "least"),
    [
        (100, Load(((1024, 384),), 1), 1.05),
        (40, Load(((256, 128),), 2, turns=2, context=1024, pause=2.0), 1.2),
        (100, Load(((110, 16),), 4, turns=4), 0.97),
        (100, Load(MIXED, 12, clients=8), 0.97),
        (100, Load(((64, 32),), 16, clients=8, turns=2, context=1024, pause=2.0), 0.97),
    ],
)
def test_auto_wins_where_flips_pay_and_keeps_up_elsewhere(mbit, load, least):
    assert gain(Rig(rate=mbit * 1e6 / 8), load) >= least


def test_strict_runs_a_decode_layout_that_was_not_probed():
    costs = (rig := Rig()).costs()
    server = serve(rig, "strict", structs.replace(costs, layouts={"pp": costs.layouts["pp"]}))
    Load(((100, 8),), 2).run(server)
    assert [flip.phase for flip in server.flips] == ["tp", "pp", "tp"]


@pytest.mark.parametrize("bent", [False, True])
def test_a_layout_that_the_probe_found_too_slow_is_tried_and_then_kept(bent):
    rig, load = Rig(rate=40e6 / 8), Load(((384, 2),), 16)
    tp = rig.costs().layouts["tp"].latency
    slow = TimeCurve(tp.tokens, tuple(1.3 * each for each in tp.seconds))
    pp = LayoutCosts(2, slow, slow) if bent else scaled(rig.costs().layouts["pp"], 3.5)
    layouts = {**rig.costs().layouts, "pp": pp}
    server = serve(rig, "auto", structs.replace(rig.costs(), layouts=layouts))
    load.run(server)
    assert any(flip.reason.startswith("trial") for flip in server.flips)
    assert load.run(server) < 1.03 * load.run(serve(rig, "pp"))


def test_a_pipeline_that_never_flips_learns_that_its_link_has_become_faster():
    server, later = serve(Rig(rate=10e6 / 8), "auto"), Rig(rate=40e6 / 8).costs()
    server.truth, model = later, server.leader.cost_model
    while model.costs().seconds_per_byte > 1.1 * later.seconds_per_byte:
        Load(((96, 2),), 1).run(server)
        assert not server.flips and server.now < 60


def test_a_tensor_group_that_slows_down_finds_out_that_its_link_has():
    server = serve(rig := Rig(rate=400e6 / 8, layers="a" * 24, refill=2.0), "auto")
    Load(((48, 200),), 1).run(server)
    server.truth = replace(rig, rate=50e6 / 8).costs()
    model = server.leader.cost_model
    while model.costs().seconds_per_byte < server.truth.seconds_per_byte / 2:
        Load(((48, 60),), 1).run(server)
        assert [flip.phase for flip in server.flips] == ["tp"] and len(server.streams) < 10


def test_a_context_gets_twins_for_a_decode_layout_that_the_probe_found_a_little_slower():
    costs = (rig := Rig(rate=40e6 / 8)).costs()
    pp, tp = (each.decode_seconds(1, 8192) for each in costs.layouts.values())
    layouts = {**costs.layouts, "tp": scaled(costs.layouts["tp"], 0.9 * pp / tp)}
    server = serve(rig, "auto", structs.replace(costs, layouts=layouts))
    history = list(Random(0).randbytes(8192))
    server.submit(history, 1)
    server.run(to_rest=True)
    for turn in range(5):
        history = history + [TOKEN] * (128 if turn else 1) + list(Random(turn).randbytes(256))
        server.submit(history, 128, at=server.now + 2)
        server.run(to_rest=True)
    assert server.leader.stats().computed_tokens["tp"]["decode"] > 128


@pytest.mark.parametrize("pause", [0, 20])
def test_a_busy_moment_in_a_layouts_first_steps_does_not_rule_it_out(pause):
    """As on a Zen 5, where a tensor group decodes only a fifth faster."""
    costs = Rig(read=0.02, token=0.002, latency=250e-6).costs()
    server = TimedServer(Rig().settings("auto", costs), costs)
    server.run()  # the clock starts
    model, slow = server.leader.cost_model, 2 * costs.layouts["tp"].latency(1)
    for _ in range(3):
        assert model.wants_step("tp", "decode", 1, slow)
        model.observe_step("tp", "decode", StepSize(1), [slow, slow])
    server.submit(list(Random(0).randbytes(1024)), 384, at=pause)
    server.run()
    assert server.leader.stats().computed_tokens["tp"]["decode"] > 300


def test_a_crowd_leaves_the_layout_of_its_first_agent_while_it_gathers():
    rig, load = Rig(read=0.04, token=0.003), Load(((64, 32),), 16, 8, turns=2, pause=2.0)
    server = serve(rig, "auto")
    server.submit([5] * 16, 64)
    server.run()
    assert server.leader.stats().phase == "tp"
    load.run(server)
    assert server.leader.stats().computed_tokens["tp"]["decode"] < 64 + 32
    assert max(stream.longest_gap for stream in server.streams) <= 2.0


def test_agents_stay_in_a_group_that_is_a_little_faster_than_their_pipeline():
    """The 0.8B hybrid at 1 Gbit, as measured on a Zen 5. Streams do not fill a prompt's bubbles."""
    points, rig = (1, 8, 24, 64), Rig(rate=1e9 / 8)
    stage = TimeCurve(points, (0.024, 0.026, 0.045, 0.112), 1.7e-7, 1e-7, 1e-4)
    whole = TimeCurve(points, (0.046, 0.052, 0.088, 0.222), 3.4e-7, 2e-7, 2e-4)
    group = TimeCurve(points, (0.028, 0.034, 0.053, 0.152), 1.5e-7, 1e-7, 4.6e-4)
    layouts = {"pp": LayoutCosts(2, stage, whole), "tp": LayoutCosts(1, group, group)}
    costs = Costs(layouts, 5.7e-9, 0, moves_overlap=True)
    load = Load(((80, 32),), 48, clients=8, turns=6, context=4096, pause=2.0)
    servers = (TimedServer(rig.settings(policy, costs), costs) for policy in ("auto", "tp", "pp"))
    auto, tp, pp = map(load.run, servers)
    assert auto <= 1.01 * tp < pp


def test_timing_the_link_passes_the_simulated_ranks_checks(monkeypatch):
    """Those ranks take no time, so it would never be due."""
    wants_step, observe_link, timed = CostModel.wants_step, CostModel.observe_link, []

    def ageing(model, *step):
        model._watch.age = inf
        return wants_step(model, *step)

    def observed(model, size, seconds):
        observe_link(model, size, seconds)
        timed.append(size)

    monkeypatch.setattr(CostModel, "wants_step", ageing)
    monkeypatch.setattr(CostModel, "observe_link", observed)
    monkeypatch.setattr("runtime.scheduler.moves_ahead.MIN_MOVE_BYTES", 1)
    for seed in 8, 36, 38, 58:  # these draw `auto` and a pipeline
        simulate(seed, twin_heavy=seed % 2 == 0)
    assert len(timed) > 10


def test_agents_that_began_in_the_slower_layout_change_sides_once():
    costs = (rig := Rig()).costs()
    server = TimedServer(rig.settings("auto", costs, stall=1.0), costs)
    server.submit([5] * 16, 64)
    server.run()
    flips = len(server.flips)
    Load(((64, 32),), 48, clients=8, turns=6, pause=2.0).run(server)
    assert [flip.phase for flip in server.flips[flips - 1 :]] == ["tp", "pp"]
    assert max(stream.longest_gap for stream in server.streams) <= 1.0


def test_small_gains_of_many_turns_add_up_to_repay_the_move_of_their_context():
    rig = Rig(rate=40e6 / 8)
    server = serve(rig, "auto")
    Load(((16, 200), *[(64, 8)] * 12), 13, turns=13).run(server)
    reasons = [flip.reason.split()[0] for flip in server.flips]
    assert [flip.phase for flip in server.flips] == ["tp", "pp"] and "trial" not in reasons


def test_an_agents_first_pause_is_enough_to_flip_its_turn():
    """The turn before it came at once, and a flip back would have delayed that one."""
    server, history = serve(Rig(rate=40e6 / 8), "auto"), []
    for new, reply, pause in (3712, 1, 0), (256, 80, 0), (256, 80, 6):
        history = history + list(Random(reply).randbytes(new))
        server.submit(history, reply, at=server.now + pause)
        server.run()
        history = history + [TOKEN] * reply
    assert server.flips[-1].reason.startswith("faster_decode")
    assert server.leader.stats().computed_tokens["tp"]["decode"] >= 79


def test_hits_that_lie_in_the_other_layout_move_between_the_streams_tokens():
    server, prompts = serve(Rig(), "auto"), [list(Random(seed).randbytes(15)) for seed in range(6)]
    for prompt in prompts:
        server.submit(prompt, 50)
        server.run()
    server.submit([6] * 300, 2)
    stream = server.submit([5] * 8, 60, at=server.now + 0.1)
    for prompt in prompts:
        server.submit(prompt + [TOKEN] * 50 + [9] * 40, 30, at=server.now + 0.2)
    server.submit([7] * 4000, 2, at=server.now + 0.3)
    server.run()
    assert server.leader.stats().moved_bytes["hit"]["state"] > 40e6
    assert stream.longest_gap <= 2.0


def test_a_shared_prefix_counts_once_in_what_a_flip_would_move(monkeypatch):
    server, system, seen = serve(Rig(), "auto"), [5] * 1024, []
    server.submit([*system, 1], 1)
    server.run()
    for client in range(4):
        server.submit(system + [client + 2] * 8, 1)
    server.submit([3] * 4096, 1)
    decide = FlipController.decide

    def noted(controller, tokens, streams, stall, work, now):
        seen.extend([work.prompt_bytes] if tokens else [])
        return decide(controller, tokens, streams, stall, work, now)

    monkeypatch.setattr(FlipController, "decide", noted)
    server.run()
    each = server.leader.cache_manager.moves.crossing_bytes
    assert seen[0] == {"pp": 64 * each["kv"] + each["state"], "tp": 0}


def test_a_long_prompt_leaves_a_group_whose_one_chunk_would_attend_slowly():
    """SmolLM2 on one host, as probed. Its three KV heads split two to one."""
    points, rig = (1, 8, 24, 64), Rig(layers="a" * 30)
    stage = TimeCurve(points, (0.0072, 0.0154, 0.0306, 0.0777), 3.7e-7, 4.85e-7)
    whole = TimeCurve(points, (0.0118, 0.0255, 0.0586, 0.1525), 7.3e-7, 9.8e-7)
    group = TimeCurve(points, (0.0066, 0.0142, 0.0334, 0.0885), 5.7e-7, 6.6e-7)
    costs = Costs({"pp": LayoutCosts(2, stage, whole), "tp": LayoutCosts(1, group, group)}, 1e-9, 0)
    server = TimedServer(rig.settings("auto", costs), costs)
    Load(((8, 96), (1024, 1)), 4).run(server)
    assert server.leader.stats().computed_tokens["pp"]["prefill"] >= 2048


@pytest.mark.parametrize("seed", [1, 2, 78, 106, 124, 141, 186])
def test_auto_recovers_from_a_wrong_probe_and_a_link_that_changes(seed):
    assert Race.draw(seed).final_ratio() <= 1.03


@pytest.mark.soak
def test_over_two_hundred_rigs_auto_ends_near_the_best_fixed_policy():
    ratios = sorted(Race.draw(seed).final_ratio() for seed in range(200))
    assert geometric_mean(ratios) <= 1.01
    assert ratios[184] <= 1.03 and ratios[-1] <= 1.15
