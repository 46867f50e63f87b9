"""Twins and moves ahead of time, on real ranks. The engine checks every answer after the script."""

from types import SimpleNamespace

import pytest

from devtools.model_maker import cached_model
from devtools.models.oracle import Oracle
from devtools.scripted.engine import ScriptedEngine, scripted, tokens
from devtools.scripted.ranks import start_ranks
from runtime.mem_cache.twins import TwinPolicy
from runtime.phase_flip.costs import Costs, LayoutCosts, TimeCurve
from runtime.protocol.messages import FlipTo, FlushCache
from runtime.protocol.plan import other_phase
from runtime.scheduler.settings import SpeculationSettings, crossing_bytes


def moved(engine, *causes):
    by_cause = engine.stats.moved_bytes
    return sum(sum(by_cause[cause].values()) for cause in causes or by_cause)


@scripted
def test_a_turn_moves_its_new_pages_and_one_state_each_way(any_engine):
    crossing = crossing_bytes(any_engine.settings)
    turn = yield from any_engine.answer(tokens(100), 17)
    for seed in 1, 2:
        before = moved(any_engine)
        turn = yield from any_engine.answer(turn.text + tokens(15, seed), 17)
        # The page in which the reply begins crosses twice, as it is not full the first time.
        assert moved(any_engine) - before == 3 * crossing["kv"] + 2 * crossing.get("state", 0)
    assert turn.cached_tokens == 144 and not moved(any_engine, "hit")


@scripted
def test_with_no_room_for_twins_a_turn_still_returns_at_idle(engine):
    engine.configure(pages=8, slots=2)
    first = yield from engine.answer(tokens(100), 17)
    second = yield from engine.answer(first.text + tokens(3, seed=1), 3)
    assert second.cached_tokens == 112 and not moved(engine, "hit")
    assert engine.stats.evictions["kv"] == 0


@pytest.mark.parametrize("steps", [1, 2, 4])
@pytest.mark.parametrize("related", [True, False])
@scripted
def test_a_request_arrives_in_the_middle_of_a_return(canary_engine, steps, related):
    engine = canary_engine
    engine.configure(staging_bytes=2 * crossing_bytes(engine.settings)["state"])
    first = engine.start(tokens(40), 12)
    yield from engine.finish(first)
    yield from engine.until(lambda: engine.stats.moved_bytes["ahead"]["state"])
    for _ in range(steps):
        yield
    if not related:
        other = engine.start(tokens(20, seed=1), 3)
        yield from engine.finish(other)
        assert engine.stats.moved_bytes["ahead"]["state"] < crossing_bytes(engine.settings)["state"]
        yield from engine.drain()
    second = yield from engine.answer(first.text + tokens(5, seed=2), 3)
    assert second.cached_tokens == 48
    assert (0 < moved(engine, "hit") < crossing_bytes(engine.settings)["state"]) == related


@pytest.mark.parametrize("event", ["eviction", "flush", "flip"])
@scripted
def test_a_return_in_place_is_interrupted(dense_engine, event):
    engine, page = dense_engine, crossing_bytes(dense_engine.settings)["kv"]
    engine.configure(pages=8, staging_bytes=32 * page)
    first = engine.start(tokens(100), 27)
    yield from engine.until(lambda: first.finish and moved(engine, "ahead"))
    assert moved(engine, "ahead") < 7 * page
    if event == "eviction":  # of pages that lie in staging, whose places get another prompt's bytes
        other = yield from engine.answer(tokens(40, seed=1), 1)
        again = yield from engine.answer(other.submit.prompt, 1)
        assert again.cached_tokens == 32
    else:
        away = other_phase(engine.stats.phase)
        assert not (yield from engine.command(FlushCache() if event == "flush" else FlipTo(away)))
        yield from engine.drain()
    second = yield from engine.answer(first.text[:120], 3)
    assert second.cached_tokens == {"eviction": 80, "flush": 0, "flip": 112}[event]
    assert not moved(engine, "hit")


@pytest.mark.parametrize("abort", [False, True])
@scripted
def test_pages_leave_behind_the_prefill(any_engine, abort):
    engine, page = any_engine, crossing_bytes(any_engine.settings)["kv"]
    engine.configure(moves_overlap=True, chunk_size=16)
    request = engine.start(tokens(250), 3)
    yield from engine.until(lambda: moved(engine, "ahead"))
    assert engine.stats.epoch == 0
    if abort:
        engine.abort(request)
        request = engine.start(tokens(250), 3)
    yield from engine.finish(request)
    assert engine.stats.moved_bytes["flip"]["kv"] <= 5 * page
    assert engine.stats.twins["kv"] == 15


@pytest.mark.parametrize("pages", [8, None], ids=["full", "with room"])
@scripted
def test_timing_the_link_changes_no_answer(any_engine, pages, monkeypatch):
    monkeypatch.setattr("runtime.scheduler.moves_ahead.MIN_MOVE_BYTES", 1)
    monkeypatch.setattr("runtime.phase_flip.link_watch._SHARE", 1e6)
    engine, layouts = any_engine, {}
    for phase, seconds in ("pp", 0.01), ("tp", 1e3):
        curve = TimeCurve((1, 64), (seconds, 2 * seconds))
        layouts[phase] = LayoutCosts(engine.settings.layouts[phase].pp, curve, curve)
    engine.configure(pages, policy="auto", costs=Costs(layouts, 1e-9, 0.0), chunk_size=32)
    request = engine.start(tokens(100), 24)
    yield from engine.until(lambda: len(request.tokens) >= 8)
    assert moved(engine, "ahead") and engine.stats.epoch == 0
    assert bool(pages) or engine.stats.twins["kv"] == 6
    assert not (yield from engine.command(FlipTo("tp")))


@pytest.mark.parametrize("fault", ["missing", "generation", "checksum"])
@scripted
def test_a_spoilt_twin_is_refused_and_its_request_recomputed(canary_engine, fault):
    engine = canary_engine
    first = yield from engine.answer(tokens(40), 3)
    page = first.attempts[0].pages[0]
    engine.plant(1, "kv", page, fault, twin=True)
    second = yield from engine.answer(first.text + tokens(5, seed=1), 6)
    assert engine.stats.refusals == {fault: 1}
    assert [attempt.start for attempt in second.attempts] == [32, 0]


@scripted
def test_twins_are_evicted_for_other_prompts_and_made_again(any_engine):
    engine = any_engine
    engine.configure(pages=16)
    first = yield from engine.answer(tokens(100), 17)
    assert engine.stats.twins["kv"] == 7
    yield from engine.answer(tokens(120, seed=1), 1)
    assert engine.stats.twins["kv"] <= 2 and not engine.stats.evictions["kv"]
    engine.let_pass(400)
    yield
    second = yield from engine.answer(first.text + tokens(3, seed=2), 3)
    assert second.cached_tokens == 112 and engine.stats.twins["kv"] == 7


@scripted
def test_on_a_cache_full_of_dead_prefixes_a_turn_moves_no_more(any_engine):
    engine, crossing = any_engine, crossing_bytes(any_engine.settings)
    engine.configure(pages=24)
    for seed in range(10, 14):
        yield from engine.answer(tokens(100, seed), 1)
    assert engine.stats.evictions["kv"]
    engine.let_pass(400)
    turn = yield from engine.answer(tokens(100), 17)
    for seed in 1, 2:
        before = moved(engine)
        turn = yield from engine.answer(turn.text + tokens(15, seed), 17)
        assert moved(engine) - before == 3 * crossing["kv"] + 2 * crossing.get("state", 0)
    assert turn.cached_tokens == 144


def chat(engine):
    """Turns with drafts, of which one is aborted while its pages leave behind its prefill."""
    drafts = SpeculationSettings("NGRAM", max_drafts=3, balance=1000)
    engine.configure(moves_overlap=True, chunk_size=16, speculation=drafts)
    turn = yield from engine.answer(tokens(90), 20)
    aborted = engine.start(turn.text + tokens(150, seed=1), 5)
    for _ in range(6):
        yield
    engine.abort(aborted)
    yield from engine.drain()
    for new in 40, 1, 2:  # only after a short prompt is what a ring held still in the window
        earlier = len(turn.text)
        turn = yield from engine.answer(turn.text + tokens(new, new) + turn.text[-20:-16], 20)
        assert turn.cached_tokens >= earlier - 16


@pytest.mark.soak
@pytest.mark.parametrize(
    ("model", "rounding"),
    [
        ("tiny-ministral", {}),
        ("tiny-mistral-window", {}),
        ("tiny-ministral", {"kv_cache_dtype": "fp8"}),
        ("tiny-hybrid", {"kv_cache_dtype": "int8", "anchor_dtype": "int8"}),
    ],
    ids=["rings and pages", "only rings", "fp8", "int8"],
)
def test_twins_of_every_kind_of_cache_change_no_bit_of_an_answer(monkeypatch, model, rounding):
    model, engines = cached_model(model), []
    oracle = SimpleNamespace(check=lambda *_: None) if rounding else Oracle(model)
    flags = {"max_mamba_cache_size": 32, "speculative_algorithm": "NGRAM"}
    with start_ranks(model, pp=2, canary=True, **flags, **rounding) as ranks:
        for _ in range(2):
            engines.append(engine := ScriptedEngine(ranks, oracle))
            engine.run(chat(engine))
            monkeypatch.setattr(TwinPolicy, "make_room", lambda *_: 0)
    twinned, plain = ([(it.tokens, it.logprobs) for it in each.trace.requests] for each in engines)
    assert twinned == plain
    assert [any(each.stats.twins.values()) for each in engines] == [True, False]
