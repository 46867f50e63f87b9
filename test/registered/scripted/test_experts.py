"""The expert families on real ranks. The engine checks every answer after the script."""

import pytest

from devtools.model_maker import cached_model
from devtools.models.draft_head import HeadOracle, make_drafting_model
from devtools.models.oracle import Oracle
from devtools.models.quantiser import QuantisedPair, block_fp8
from devtools.scripted.engine import ScriptedEngine, scripted, tokens
from devtools.scripted.ranks import start_ranks
from runtime.protocol.messages import FlipTo
from runtime.protocol.plan import other_phase
from runtime.scheduler.settings import SpeculationSettings

MODELS = "tiny-qwen3-moe", "tiny-qwen3-next", "tiny-hybrid-moe", "tiny-hybrid-moe-published"
QUICK = ("tiny-qwen3-next", 3), ("tiny-hybrid-moe-published", 2)


@pytest.fixture
def expert_engine(request):
    name, ranks = request.param
    model = cached_model(name)
    with start_ranks(model, pp=ranks, max_total_tokens=1024) as started:
        yield ScriptedEngine(started, Oracle(model))


@pytest.mark.parametrize(
    "expert_engine",
    [
        pytest.param(
            case, id=f"{case[0]}-{case[1]}", marks=() if case in QUICK else pytest.mark.soak
        )
        for case in ((name, ranks) for name in MODELS for ranks in (1, 2, 3))
    ],
    indirect=True,
)
@scripted
def test_experts_answer_alike_across_flips_and_hits(expert_engine):
    engine = expert_engine
    first, *others = (engine.start(tokens(length, seed=length), 12) for length in (70, 1, 21))
    yield from engine.finish(first, *others)
    resent = engine.start(tokens(70, seed=70), 4)  # so that the other then decodes alone
    continued = yield from engine.answer(first.text + tokens(9), 12)
    assert (resent.cached_tokens, continued.cached_tokens) == (64, 80)
    assert resent.tokens == first.tokens[:4]
    assert bool(engine.trace.moves) == (engine.settings.ranks > 1)


@pytest.mark.soak
@pytest.mark.parametrize(
    ("name", "fp8", "flags"),
    [
        ("tiny-hybrid-moe", False, {"pp": 3}),
        ("tiny-qwen3-next", True, {"pp": 2, "flip_weights": "swap"}),
    ],
)
def test_a_head_with_experts_drafts_what_transformers_layers_do(name, fp8, flags, tmp_path):
    model = make_drafting_model(cached_model(name), tmp_path / "model")
    spared = ["lm_head", "fc", "gate", "shared_expert_gate", "in_proj_ba"]
    pair = block_fp8(model, tmp_path, (32, 16), spared) if fp8 else QuantisedPair(model, model)
    flags = {"flip_policy": "manual", "max_total_tokens": 1024, **flags}

    def script(engine, head):
        first, second = engine.start(tokens(45), 40), engine.start(tokens(7, seed=1), 30)
        while first.finish is None or second.finish is None:
            for _ in range(5):
                yield
            yield from engine.command(FlipTo(other_phase(engine.stats.phase)))
        resumed = yield from engine.answer(first.text[:81], 24)
        assert resumed.cached_tokens == 80
        assert all(kinds["decode"] for kinds in engine.stats.computed_tokens.values())
        assert 0 < engine.stats.accepted_tokens < engine.stats.draft_tokens
        for request in first, second, resumed:
            [attempt] = request.attempts
            assert len(attempt.drafts) >= 3
            head.check(request.text, attempt.drafts)

    with start_ranks(pair.quantised, speculative_algorithm="NEXTN", **flags) as started:
        oracle = Oracle(pair.widened)
        engine = ScriptedEngine(started, oracle)
        engine.configure(speculation=SpeculationSettings("NEXTN", max_drafts=3, balance=1000))
        engine.run(script(engine, HeadOracle(oracle, pair.widened)))
