"""Sparse prefill on real ranks. Which tokens are kept is foretold from transformers' attention."""

import pytest
import torch
from msgspec import structs
from torch.testing import assert_close

from devtools.model_maker import cached_model
from devtools.models.sparse_oracle import DraftOracle, check_sparse
from devtools.scripted.engine import ScriptedEngine, scripted, tokens
from devtools.scripted.ranks import start_ranks
from runtime.protocol.messages import Continue, FlipTo, Pause
from runtime.protocol.plan import Sampling, ScoreTokens, StepPlan, other_phase
from runtime.scheduler.settings import SparseSettings
from runtime.scheduler.sparse.selection import choose

DRAFT, KEEP, THRESHOLD, MOST = "tiny-hybrid-tied", 0.3, 100, 1024
UNJUDGED = Sampling(temperature=0, seed=1)  # the engine would compare it with the dense answer


@pytest.fixture(scope="module")
def ranks(hybrid):
    with start_ranks(
        hybrid,
        pp=2,
        tp=2,
        chunked_prefill_size=80,
        context_length=MOST,
        max_mamba_cache_size=24,
        sparse_prefill_draft=str(cached_model(DRAFT)),
    ) as ranks:
        yield ranks


@pytest.fixture(scope="module")
def draft_oracle():
    return DraftOracle(cached_model(DRAFT))


@pytest.fixture
def engine(ranks, hybrid_oracle):
    engine = ScriptedEngine(ranks, hybrid_oracle)
    engine.configure(sparse=SparseSettings(KEEP, THRESHOLD, MOST))
    return engine


@pytest.fixture
def judge(draft_oracle, hybrid_oracle):
    def check(request, count=None):
        """The first `count` tokens of its reply."""
        prompt, start = request.submit.prompt, request.cached_tokens
        relevance = draft_oracle.relevance(prompt[start:]).tolist()
        runs = choose(relevance, KEEP, max(0, request.submit.sparse_after - start))
        kept = [*range(start), *(start + at for run in runs for at in run)]
        assert len(runs) > 1
        check_sparse(hybrid_oracle, prompt, kept, request.tokens[:count], request.logprobs[:count])
        assert request.skipped_tokens == len(prompt) - len(kept)
        return request.skipped_tokens

    return check


def test_relevance_is_the_same_over_stages_and_shards(ranks, draft_oracle):
    ranks.reset()
    prompt, starts = tokens(210), range(0, 210, 50)
    for step, start in enumerate(starts):
        ranks.tell_all(
            StepPlan(step, [ScoreTokens(start, prompt[start : start + 50], len(prompt))])
        )
    *early, last = (ranks.results(step)[0].relevance for step in range(len(starts)))
    assert not any(early)
    assert_close(torch.tensor(last), draft_oracle.relevance(prompt), rtol=2e-3, atol=1e-6)


@scripted
def test_keeping_everything_gives_the_dense_answer(engine):
    engine.configure(sparse=SparseSettings(1.0, THRESHOLD, MOST))
    request = yield from engine.answer(tokens(300), 6, sparse_after=0)
    assert (engine.stats.scored_tokens, engine.stats.skipped_tokens) == (300, 0)
    assert request.prefilled == 300


@scripted
def test_kept_tokens_run_at_their_old_positions_beside_a_stream(engine, judge):
    stream = engine.start(tokens(20), 25)
    yield from engine.until(lambda: stream.tokens)
    both = [
        engine.start(tokens(length, length), 20, sparse_after=head, sampling=UNJUDGED)
        for length, head in ((400, 0), (433, 70))
    ]
    yield from engine.finish(stream, *both)
    assert engine.stats.skipped_tokens == sum(map(judge, both))
    assert engine.stats.computed_tokens["tp"]["decode"] > 40


@scripted
def test_scoring_and_sparse_chunks_go_on_across_flips(engine, judge):
    engine.configure(policy="manual", chunk_size=23, sparse=engine.settings.sparse)
    request = engine.start(tokens(400), 6, sparse_after=0, sampling=UNJUDGED)
    yield
    while request.finish is None:
        assert not (yield from engine.command(FlipTo(other_phase(engine.stats.phase))))
    assert all(kinds["prefill"] for kinds in engine.stats.computed_tokens.values())
    assert engine.stats.skipped_tokens == judge(request)


@scripted
def test_a_hit_is_kept_whole_and_sparse_bytes_serve_no_dense_request(engine, judge):
    prompt = tokens(520)
    yield from engine.answer(prompt[:100], 2)
    sparse = yield from engine.answer(prompt, 8, sparse_after=10, sampling=UNJUDGED)
    assert sparse.cached_tokens == 96
    assert (engine.stats.scored_tokens, engine.stats.skipped_tokens) == (424, judge(sparse))
    (first_gap, _), *_ = sparse.attempts[0].gaps
    again = yield from engine.answer(prompt, 8, sparse_after=10, sampling=UNJUDGED)
    assert (again.cached_tokens, again.tokens) == (96, sparse.tokens)
    # Neither the whole prompt nor the very tokens that ran may find the sparse bytes.
    prefills = [row for row in sparse.attempts[0].rows if not row.output_index]
    ran = [token for row in prefills for token in row.tokens]
    for text in prompt + sparse.tokens, prompt[:96] + ran:
        dense = yield from engine.answer(text, 4)
        assert 96 <= dense.cached_tokens <= first_gap


@scripted
def test_a_failed_scoring_falls_back_to_dense(engine, monkeypatch):
    def spoilt(step, results=engine.ranks.results):
        first, *rest = results(step)
        relevance = [*first.relevance[:-1], float("nan")] if first.relevance else []
        return [structs.replace(first, relevance=relevance), *rest]

    monkeypatch.setattr(engine.ranks, "results", spoilt)
    request = yield from engine.answer(tokens(300), 4, sparse_after=0)
    assert (engine.stats.scored_tokens, request.prefilled, request.skipped_tokens) == (300, 300, 0)


@scripted
def test_an_abort_in_mid_scoring_leaves_nothing_to_the_next_prompt(engine, judge):
    doomed = engine.start(tokens(900, 1), 4, sparse_after=0)
    after = engine.start(tokens(400), 4, sparse_after=0, sampling=UNJUDGED)
    yield from engine.until(lambda: engine.stats.scored_tokens)
    engine.abort(doomed)
    yield from engine.finish(doomed, after)
    assert (doomed.finish, doomed.prefilled) == ("abort", 0)
    assert 400 < engine.stats.scored_tokens < 1300
    judge(after)


@scripted
def test_a_refused_restore_is_retried_densely_from_the_anchor_before(engine):
    prompt = tokens(400)
    yield from engine.answer(prompt[:40], 1)
    second = yield from engine.answer(prompt[:100], 1)
    engine.plant(3, "state", second.anchors[96], "generation")
    request = yield from engine.answer(prompt, 5, sparse_after=0)
    sparse, retry = request.attempts
    assert (sparse.start, retry.start) == (96, 32)
    assert sparse.gaps and not retry.gaps
    assert (request.finish, request.skipped_tokens) == ("length", 0)


@pytest.mark.parametrize("cause", ["preemption", "refusal", "abort"])
@scripted
def test_a_failure_between_two_sparse_chunks_leaves_no_gap_behind(engine, cause):
    engine.configure(chunk_size=32, sparse=engine.settings.sparse)
    prompt = tokens(400)
    yield from engine.answer(prompt[:100], 1)
    request = engine.start(prompt, 4, sparse_after=0)
    yield from engine.until(lambda: request.attempts)
    [sparse] = request.attempts
    yield from engine.until(lambda: sparse.start + request.prefilled > sparse.gaps[0][0])
    assert sparse.rows[-1].output_index is None
    if cause == "refusal":
        engine.plant(0, "state", sparse.slot, "generation")
    elif cause == "abort":
        engine.abort(request)
    else:
        for action in Pause("retract"), Continue():
            assert not (yield from engine.command(action))
    yield from engine.drain()

    if cause == "abort":
        assert (request.finish, request.tokens) == ("abort", [])
    else:
        _, retry = request.attempts
        assert (retry.start, retry.gaps) == (96, [])
        assert (request.finish, request.skipped_tokens) == ("length", 0)
    dense = yield from engine.answer(prompt, 4)
    assert dense.cached_tokens == (96 if cause == "abort" else 384)


@pytest.mark.parametrize("cause", ["preemption", "refusal"])
@scripted
def test_a_sparse_reply_that_loses_its_bytes_goes_on_densely(engine, judge, hybrid_oracle, cause):
    prompt = tokens(400)
    yield from engine.answer(prompt[:100], 1)
    request = engine.start(prompt, 14, sparse_after=0, sampling=UNJUDGED)
    yield from engine.until(lambda: len(request.tokens) >= 3)
    if cause == "refusal":
        engine.plant(0, "state", request.attempts[0].slot, "generation")
    else:
        for action in Pause("retract"), Continue():
            assert not (yield from engine.command(action))
    yield from engine.finish(request)

    sparse, retry = request.attempts
    assert sparse.gaps and not retry.gaps
    assert 96 <= retry.start <= sparse.gaps[0][0]
    at = next(row.output_index for row in retry.rows if row.output_index is not None)
    assert 3 <= at < 14
    judge(request, at)
    hybrid_oracle.check(prompt + request.tokens[:at], request.tokens[at:], request.logprobs[at:])
    yield from engine.answer(prompt + request.tokens, 3)
