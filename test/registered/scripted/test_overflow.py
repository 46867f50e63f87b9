"""Models in which one token overflows. The engine checks every greedy answer after the script."""

import pytest

from devtools.model_maker import cached_model
from devtools.models.draft_head import make_drafting_model
from devtools.models.oracle import Oracle
from devtools.models.overflow import OVERFLOWING, make_overflowing_model
from devtools.scripted.engine import ScriptedEngine, scripted, tokens
from devtools.scripted.ranks import start_ranks
from runtime.protocol.plan import Sampling
from runtime.scheduler.settings import SparseSettings, SpeculationSettings
from runtime.scheduler.speculative.drafters import DRAFTERS

# The hybrid's further tokens overflow in its draft head, and after its last attention.
IN_HEAD, AT_THE_END = OVERFLOWING + 1, OVERFLOWING + 2
UNJUDGED = Sampling(temperature=0, seed=1)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder, matrix = tmp_path_factory.mktemp("llama") / "model", "model.layers.0.self_attn.v_proj"
    model = make_overflowing_model(cached_model("tiny-llama"), folder, "float16", matrix)
    with start_ranks(model, pp=2, dtype="float16", chunked_prefill_size=200) as ranks:
        yield ranks, Oracle(model)


@pytest.fixture(scope="module")
def drafting(hybrid, tmp_path_factory):
    folder = tmp_path_factory.mktemp("hybrid")
    matrices = "model.layers.3.self_attn.v_proj", "mtp.fc", "model.layers.7.mlp.up_proj"
    plain = make_drafting_model(hybrid, folder / "plain")
    model = make_overflowing_model(plain, folder / "model", "float32", *matrices)
    flags = {"speculative_algorithm": "NEXTN", "sparse_prefill_draft": str(model), "canary": True}
    with start_ranks(model, pp=2, context_length=512, max_mamba_cache_size=16, **flags) as ranks:
        yield ranks, Oracle(model)


@pytest.fixture
def hybrid_engine(drafting):
    return ScriptedEngine(*drafting)


@pytest.fixture(params=["llama", "drafting"])
def engine(request):
    return ScriptedEngine(*request.getfixturevalue(request.param))


def failed(request):
    """Takes the error, as the engine expects none."""
    error, request.error = request.error, None
    return request.finish == "error" and "not finite" in error


@pytest.mark.parametrize("length", [16, 17, 48, 80])
@scripted
def test_an_overflow_fails_its_request_and_leaves_the_prefix_sound(engine, length):
    prefix, edge = tokens(length), length - length % 16
    beside = engine.start(tokens(21, seed=1), 3)
    spoilt = yield from engine.answer([*prefix, OVERFLOWING], 3)
    assert failed(spoilt) and not spoilt.tokens
    later = yield from engine.answer(prefix + tokens(5, seed=2), 3)
    assert (beside.finish, later.finish, later.cached_tokens) == ("length", "length", edge)


@pytest.mark.parametrize("abort", [False, True])
@scripted
def test_nothing_from_an_overflow_on_is_cached(engine, abort):
    prompt = [*tokens(40), OVERFLOWING, *tokens(260, seed=1)]
    first = engine.start(prompt, 3, boundaries=(32, 64))
    if abort:
        yield from engine.until(lambda: first.prefilled > 80)
        assert first.prefilled < len(prompt)
        engine.abort(first)
    yield from engine.drain()
    assert first.finish == "abort" if abort else failed(first)
    assert engine.stats.pools["kv"][1] == 2 and set(first.anchors) <= {32}
    again = yield from engine.answer(prompt, 3)
    assert failed(again) and again.attempts[0].start == 32


@scripted
def test_a_reply_that_overflows_fails_and_its_last_page_is_not_cached(engine):
    forced = Sampling(temperature=0, logit_bias=((OVERFLOWING, 100),))
    request = yield from engine.answer(tokens(31), 5, sampling=forced)
    assert request.tokens == [OVERFLOWING] and failed(request)
    assert engine.stats.pools["kv"][1] == 1 and set(request.anchors) <= {16}


@scripted
def test_slots_that_held_an_overflow_make_anchors_again_in_either_layout(hybrid_engine):
    engine = hybrid_engine
    spoilt = [engine.start([*tokens(9, seed), OVERFLOWING, *tokens(30)], 3) for seed in range(8)]
    yield from engine.drain()
    assert all(map(failed, spoilt))
    sound = [engine.start(tokens(30, seed), 8) for seed in range(8, 11)]
    yield from engine.drain()
    assert [sorted(each.anchors) for each in sound] == [[16, 32]] * 3


@scripted
def test_rejected_drafts_that_overflow_change_nothing(hybrid_engine, monkeypatch):
    engine, drafter = hybrid_engine, DRAFTERS["NGRAM"]
    monkeypatch.setattr(drafter, "drafts", lambda _, most: [OVERFLOWING] * most)
    monkeypatch.setattr(drafter, "odds", lambda _, count: [0.9] * count)
    engine.configure(speculation=SpeculationSettings("NGRAM", max_drafts=5, balance=1000))
    request = yield from engine.answer(tokens(25), 12)
    assert request.finish == "length" and len(request.attempts[0].drafts[28]) == 3  # fills a page
    later = yield from engine.answer(request.text, 2)
    assert later.cached_tokens == 32


@scripted
def test_an_overflow_in_the_draft_head_costs_only_drafts_and_hits(hybrid_engine):
    engine, prompt = hybrid_engine, [*tokens(20), IN_HEAD, *tokens(20, seed=1)]
    engine.configure(speculation=SpeculationSettings("NEXTN", max_drafts=3, balance=1000))
    request = yield from engine.answer(prompt, 12)
    assert request.finish == "length" and request.attempts[0].drafts
    assert engine.stats.pools["kv"][1] == 1 and not request.anchors


@scripted
def test_a_prompt_logprob_that_is_not_finite_fails_its_request(hybrid_engine):
    prompt = [*tokens(5), AT_THE_END, *tokens(5, seed=1)]
    plain = yield from hybrid_engine.answer(prompt, 2, sampling=UNJUDGED)
    scored = yield from hybrid_engine.answer(
        prompt, 2, sampling=UNJUDGED, wants_prompt_logprobs=True
    )
    assert plain.finish == "length" and failed(scored)


@scripted
def test_a_sparse_prompt_that_overflows_leaves_the_next_one_as_it_was(hybrid_engine):
    engine, sparse = hybrid_engine, {"sampling": UNJUDGED, "sparse_after": 0}
    engine.configure(sparse=SparseSettings(0.3, 100, 512))
    before = yield from engine.answer(tokens(250), 3, **sparse)
    spoilt = yield from engine.answer([*tokens(150), OVERFLOWING, *tokens(200)], 3, **sparse)
    after = yield from engine.answer(tokens(250), 3, cache_salt="other", **sparse)
    assert failed(spoilt) and before.skipped_tokens == after.skipped_tokens > 0
    assert after.tokens == before.tokens and after.logprobs == pytest.approx(before.logprobs)
