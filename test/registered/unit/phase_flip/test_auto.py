"""The `auto` policy on a virtual clock, with the costs of a 0.8B hybrid on two one-core hosts."""

from dataclasses import replace
from random import Random
from statistics import median

import pytest
from msgspec import structs

from devtools.simulator.servers import make_settings
from devtools.simulator.timed import TOKEN, TimedServer
from runtime.mem_cache.shapes import PoolShape
from runtime.models.layers.tensors import Component
from runtime.phase_flip.costs import Costs, LayoutCosts, TimeCurve
from runtime.protocol.masks import MaskReply
from runtime.protocol.messages import AbortRequest
from runtime.protocol.plan import Sampling
from runtime.scheduler.settings import SparseSettings

SLOW, FAST = 100e6 / 8, 20e9 / 8  # bytes a second, each way
POINTS = 1, 8, 64


def costs_at(rate, flip_seconds=0.0):
    stage = 0.03, 0.055, 0.42
    reduces = [48 * (60e-6 + 2048 * tokens / rate) for tokens in POINTS]
    tp = TimeCurve(POINTS, tuple(a + b for a, b in zip(stage, reduces, strict=True)))
    pp = LayoutCosts(2, TimeCurve(POINTS, stage), TimeCurve(POINTS, tuple(2 * x for x in stage)))
    return Costs({"pp": pp, "tp": LayoutCosts(1, tp, tp)}, 1 / (2 * rate), flip_seconds)


def serve(truth, policy="auto", seed=None, stall=2.0, sparse=None, head_layers=0.0, pages=4096):
    """`policy` may also be a phase, for a static layout."""
    settings = make_settings(
        "ggga" * 6, state_heads=16, pages=pages, slots=64, page_size=16, policy="strict"
    )
    cells = {"kv": 16 * 1024, "state": 70_000}
    shapes = {
        pool: PoolShape(shape.axis, (Component("bytes", (cells[pool] // 4,), "float32"),))
        for pool, shape in settings.shapes.items()
    }
    geometry = replace(settings.geometry, head_layers=head_layers)
    layouts = {phase: replace(each, geometry=geometry) for phase, each in settings.layouts.items()}
    static = policy in layouts
    settings = replace(
        settings,
        layouts={policy: layouts[policy]} if static else layouts,
        shapes=shapes,
        chunk_size=512,
        min_chunk=32,
        max_running=16,
        policy="off" if static else policy,
        max_decode_stall=stall,
        costs=(seed or truth) if policy == "auto" else None,
        sparse=sparse,
    )
    return TimedServer(settings, truth)


def text(seed, length):
    return list(Random(seed).randbytes(length))


def clients(count, requests):
    """Each sends the (prompt, reply) lengths in turn, starting at a place of its own."""

    def start(server):
        def send(client, turn):
            if turn < len(requests):
                prompt, reply = requests[(client + turn) % len(requests)]
                then = lambda _: send(client, turn + 1)  # noqa: E731
                server.submit(text(100 * client + turn, prompt), reply, then=then)

        for client in range(count):
            send(client, 0)

    return start


def conversation(server, history=None, turns=5):
    prompt = text(0, 600) if history is None else history + [TOKEN] * 48 + text(turns, 40)
    then = (lambda _: conversation(server, prompt, turns - 1)) if turns > 1 else None
    server.submit(prompt, 48, then=then)


LOADS = {
    "short chat": clients(1, [(24, 24)] * 4),
    "long prompt": clients(1, [(1024, 8)] * 3),
    "long with long": clients(1, [(1024, 512)] * 2),
    "multi-turn": conversation,
    "mixed": clients(8, [(24, 32), (512, 16), (96, 96), (300, 64)]),
}


def run(load, truth, policy="auto", **options):
    server = serve(truth, policy, **options)
    LOADS[load](server)
    server.run()
    return server


@pytest.mark.parametrize("load", LOADS)
@pytest.mark.parametrize("rate", [SLOW, 10 * SLOW, FAST])
def test_auto_keeps_up_with_the_better_static_layout_and_keeps_streams_running(load, rate):
    auto = run(load, costs_at(rate))
    best = min(run(load, costs_at(rate), phase).now for phase in ("pp", "tp"))
    assert best / auto.now >= 0.95
    assert max(stream.longest_gap for stream in auto.streams) <= 2.0
    assert len(auto.flips) <= 3 * len(auto.streams)


def test_on_a_slow_link_auto_beats_both_and_says_why():
    auto, pp, tp = (run("long with long", costs_at(SLOW), each) for each in ("auto", "pp", "tp"))
    assert min(pp.now, tp.now) / auto.now > 1.15
    assert [flip.reason.split()[0] for flip in auto.flips] == [
        "faster_decode",
        "faster_prefill",
        "faster_decode",
    ]
    assert all("stay_ms=" in flip.reason and "flip_ms=" in flip.reason for flip in auto.flips)


def in_turn(server, requests):
    """With a pause after each."""
    for number, (prompt, reply) in enumerate(requests):
        server.submit(text(len(server.streams), prompt), reply, at=server.now + 5 * bool(number))
        server.run()


@pytest.mark.parametrize(("usual", "phase"), [((1024, 512), "pp"), ((24, 512), "tp")])
def test_an_idle_server_rests_where_requests_begin_and_serves_short_work_there(usual, phase):
    server = serve(costs_at(SLOW, flip_seconds=0.8))
    in_turn(server, [usual] * 4)
    assert server.leader.stats().phase == phase
    assert ((server.flips[-1].phase, server.flips[-1].reason) == ("pp", "resting")) == (
        phase == "pp"
    )
    flips, short = len(server.flips), server.submit(text(99, 13), 8)
    server.run()
    assert len(server.flips) == flips
    assert short.times[-1] - short.sent < 0.8


def test_a_cached_prefix_that_would_have_to_move_there_and_back_is_counted():
    def flips_for_a_turn(history, pages=4096):
        server = serve(costs_at(SLOW), stall=60, pages=pages)
        prompt = text(0, history)
        server.submit(prompt, 600)
        server.run(to_rest=True)
        before = len(server.flips)
        server.submit(prompt + [TOKEN] * 600 + text(1, 400), 600)
        server.run()
        return len(server.flips) - before, server.leader.stats().flips_declined

    assert flips_for_a_turn(100)[0] == flips_for_a_turn(12_000)[0] == 2
    flips, declined = flips_for_a_turn(16_000, pages=1110)  # with no room for twins
    assert flips == 0 and declined["move_cost"] > 0


def agent(server, context, turns=4, pause=2.0, first_reply=128):
    """Returns each turn's seconds and moved bytes, with those of the pause after it."""
    history, found = text(0, context - first_reply), []
    server.submit(history, first_reply)
    server.run(to_rest=True)
    history = history + [TOKEN] * first_reply
    for turn in range(1, turns + 1):
        before, history = moved(server), history + text(turn, 256)
        stream = server.submit(history, 128, at=server.streams[-1].times[-1] + pause)
        server.run(to_rest=True)
        history = history + [TOKEN] * 128
        found.append((stream.times[-1] - stream.sent, moved(server) - before))
    return found


def moved(server):
    return sum(sum(pools.values()) for pools in server.leader.stats().moved_bytes.values())


@pytest.mark.parametrize("policy", ["auto", "strict"])
def test_an_agents_turn_moves_its_new_tokens_and_two_states_whatever_its_context(policy):
    short, long = (agent(serve(costs_at(SLOW), policy), context) for context in (4096, 16384))
    page, state = 16 * 1024 * 6, 70_016 * 16 * 9  # half of the cells change rank
    sizes, expected = [size for _, size in short + long], (256 + 128) // 16 * page + 2 * state
    # A trial of the first decodes in pp begins a page there, which then crosses once more.
    assert set(sizes) - {expected + page * (policy == "auto")} <= {expected} == {median(sizes)}


@pytest.mark.parametrize("policy", ["auto", "strict"])
def test_on_a_full_cache_an_agents_turn_moves_as_little(policy):
    server = serve(costs_at(SLOW), policy, pages=1024)
    for number in range(20):
        server.submit(text(100 + number, 1000), 1, at=60.0 * number)
    server.run(to_rest=True)
    assert server.leader.stats().evictions["kv"]
    page, state = 16 * 1024 * 6, 70_016 * 16 * 9
    *others, largest = sorted(size for _, size in agent(server, 4096))
    expected = (256 + 128) // 16 * page + 2 * state
    assert set(others) == {expected}
    assert largest in (expected, expected + page * (policy == "auto"))  # that a trial began in pp


@pytest.mark.parametrize("first_reply", [128, 1])
def test_auto_wins_an_agents_turn_also_if_its_context_never_flipped(first_reply):
    seconds = {
        policy: agent(serve(costs_at(SLOW), policy), 16384, first_reply=first_reply)[-1][0]
        for policy in ("auto", "pp", "tp")
    }
    assert min(seconds["pp"], seconds["tp"]) / seconds["auto"] > 1.1


@pytest.mark.parametrize("replayed", [17, 100])
def test_a_replayed_request_whose_hit_outruns_its_prompt_ends_like_any_other(replayed):
    server, prompt = serve(costs_at(SLOW)), text(0, 64)
    server.submit(prompt, replayed + 1)
    server.run(to_rest=True)
    stream = server.submit(prompt, replayed + 8, reply=[TOKEN] * replayed)
    server.run(to_rest=True)
    assert len(stream.times) == 8 and stream.cached_tokens >= len(prompt)


def test_nothing_moves_ahead_on_a_link_on_which_nothing_flips():
    assert [size for _, size in agent(serve(costs_at(FAST)), 4096)] == [0] * 4


def test_a_request_that_arrives_during_a_return_waits_for_one_piece_of_it():
    def first_token_seconds(pause):
        server, late = serve(costs_at(SLOW), "strict"), []

        def send(_):
            late.append(server.submit(text(1, 32), 1, at=server.now + pause))

        server.submit(text(0, 600), 40, then=send)
        server.run()
        return late[0].times[0] - late[0].sent

    assert 0 < first_token_seconds(0.1) - first_token_seconds(10) < 0.011  # of 0.4 s in all


def stream_beside_long_prompts(policy, stall):
    server = serve(costs_at(SLOW), policy, stall=stall)
    stream = server.submit(text(0, 16), 1500)
    for number in range(3):
        server.submit(text(number + 1, 2000), 1, at=1.0)
    server.run()
    return server, stream


@pytest.mark.parametrize("stall", [0.7, 2.0, 5.0])
def test_long_prefills_stall_a_stream_no_longer_than_allowed(stall):
    server, stream = stream_beside_long_prompts("auto", stall)
    assert stall / 5 < stream.longest_gap <= stall
    assert server.leader.stats().stall_overruns == 0


@pytest.mark.parametrize("rate", [SLOW, FAST])
@pytest.mark.parametrize("stall", [0.7, 2.0])
def test_token_scoring_stalls_a_stream_no_longer_than_allowed(stall, rate):
    server = serve(costs_at(rate), stall=stall, sparse=SparseSettings(0.3, 256, 4096))
    stream = server.submit(text(0, 16), 1500)
    for number in range(3):
        server.submit(text(number + 1, 2000), 1, at=1.0, sparse_after=0)
    server.run()
    stats = server.leader.stats()
    assert stats.scored_tokens == 6000 and stats.skipped_tokens > 3000
    assert stream.longest_gap <= stall


@pytest.mark.parametrize(("rate", "flip_seconds"), [(SLOW, 0.0), (SLOW, 0.3), (10 * SLOW, 0.0)])
def test_random_arrivals_stall_no_stream_longer_than_allowed(rate, flip_seconds):
    for seed in range(5):
        rng, server, at = Random(seed), serve(costs_at(rate, flip_seconds)), 0.0
        mean = rng.choice([0.3, 3, 8, 15])
        for number in range(10):
            at += rng.expovariate(1 / mean)
            prompt = text(number, rng.choice([1, 24, 300, 1024, 2000]))
            server.submit(prompt, rng.choice([8, 32, 128, 300]), at=at)
        server.run()
        assert max(stream.longest_gap for stream in server.streams) <= 2.0, seed
        assert server.leader.stats().stall_overruns == 0


def test_a_layout_that_attends_slowly_is_left_for_long_prompts_only():
    truth = costs_at(FAST)
    curve = structs.replace(truth.layouts["tp"].latency, pair_seconds=2e-6)
    seed = structs.replace(truth, layouts={**truth.layouts, "tp": LayoutCosts(1, curve, curve)})
    for length, phase in (64, "tp"), (4000, "pp"):
        server = serve(truth, seed=seed)
        server.submit(text(0, length), 1)
        server.run()
        assert server.leader.stats().computed_tokens[phase]["prefill"] == length


def test_strict_puts_progress_first_and_counts_its_overruns():
    server, stream = stream_beside_long_prompts("strict", 0.7)
    assert stream.longest_gap > 0.7
    assert server.leader.stats().stall_overruns > 0


def test_waiting_prefills_share_one_visit():
    server = serve(costs_at(SLOW), stall=60)
    server.submit(text(0, 16), 1500)
    for number in range(4):
        server.submit(text(number + 1, 500), 1, at=1.0)
    server.run()
    assert [flip.phase for flip in server.flips] == ["tp", "pp", "tp"]


def test_real_steps_correct_a_wrong_seed():
    """The probe saw a fast link, and it is slow."""
    server = serve(costs_at(SLOW), seed=costs_at(FAST))
    clients(1, [(512, 8)] * 24)(server)
    server.run()
    clients(1, [(512, 8)])(static := serve(costs_at(SLOW), "pp"))
    static.run()
    waits = [stream.times[0] - stream.sent for stream in server.streams]
    assert max(median(waits), waits[-1]) <= static.streams[0].times[0]


def test_a_prompt_that_is_scored_goes_in_smaller_chunks_beside_a_stream():
    def largest_chunk(**fields):
        server, sizes = serve(costs_at(FAST), stall=0.7, head_layers=24), []
        server.submit(text(0, 4), 300)
        server.submit(text(1, 2000), 1, at=1.0, **fields)
        plan = server.leader.schedule

        def noted(now):
            if made := plan(now):
                sizes.append(server.leader.in_flight[-1].plan.tokens)
            return made

        server.leader.schedule = noted
        server.run()
        return max(sizes)

    assert largest_chunk(wants_prompt_logprobs=True) <= largest_chunk() / 2 + 1


def test_a_stream_that_awaits_its_mask_in_the_other_layout_holds_up_no_prompt():
    server = serve(costs_at(SLOW))
    leader, schedule = server.leader, server.leader.schedule

    def with_only_first_masks(now):
        plan = schedule(now)
        asked = [each for each in leader.masks.take_requests() if getattr(each, "grammar", None)]
        for request in asked:
            leader.masks.receive(MaskReply(request.key, [b"mask"]))
        return plan or (schedule(now) if asked else None)

    leader.schedule = with_only_first_masks
    stuck = server.submit(text(0, 1000), 8, sampling=Sampling(grammar="slow"))
    server.submit(text(1, 1000), 2000)
    late = server.submit(text(2, 16), 8, at=40.0, then=lambda _: leader.receive(AbortRequest(0)))
    server.run()
    assert server.flips[0].phase == "tp" and stuck.times[0] < late.sent
    assert late.times[0] - late.sent < 2
