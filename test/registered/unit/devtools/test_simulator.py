from collections import Counter
from dataclasses import replace

import pytest

from devtools.simulator.mover import SimMover
from devtools.simulator.ranks import SimRank
from devtools.simulator.simulation import SeedFailure, simulate
from devtools.simulator.soak import FEATURES, TWIN_FEATURES, soak
from runtime.executor.integrity.refusals import RefusalRecorder
from runtime.executor.work import SequenceState
from runtime.mem_cache.allocator import BlockAllocator
from runtime.mem_cache.ledger import Ledger
from runtime.mem_cache.radix import CacheHit, PrefixCache
from runtime.mem_cache.slabs import SlabAllocator
from runtime.scheduler.cache_manager import CacheManager
from runtime.scheduler.moves import MovePlanner
from runtime.scheduler.parking import LayoutParker
from runtime.scheduler.plan_builder import PlanBuilder
from runtime.scheduler.refusals import RefusalHandler
from runtime.scheduler.request import ALL_TOKENS, CapturedState
from runtime.scheduler.sparse.prefill import SparsePrefill
from runtime.scheduler.store.prefetcher import StorePrefetcher


def test_300_seeds_give_no_wrong_token_leak_or_stall():
    seen = sum(map(simulate, range(300)), Counter())
    assert [feature for feature in FEATURES if not seen[feature]] == []


def test_25_seeds_with_twins_give_no_wrong_token_leak_or_stall():
    seen = sum((simulate(seed, twin_heavy=True) for seed in range(25)), Counter())
    assert [feature for feature in TWIN_FEATURES if not seen[feature]] == []


@pytest.mark.soak
@pytest.mark.timeout(3600)
def test_2_000_seeds_with_twins_give_no_wrong_token_leak_or_stall():
    for seed in range(2_000):
        simulate(seed, twin_heavy=True)


@pytest.mark.soak
@pytest.mark.timeout(7200)
def test_100_000_flips_give_no_wrong_token_leak_or_stall():
    print(dict(soak(100_000, first_seed=1_000_000)))


def test_long_moves_at_idle_are_no_livelock_but_endless_ones_are(monkeypatch):
    assert simulate(6580, True, True, True)["SendStaged"] > 3000
    monkeypatch.setattr(MovePlanner, "land", lambda self, *_: setattr(self, "staged", None))
    with pytest.raises(SeedFailure, match="livelock"):
        for seed in range(25):
            simulate(seed, twin_heavy=True)


def test_a_seed_replays_exactly():
    assert simulate(7) == simulate(7) != simulate(8)


def skipped_move(patch):
    patch.setattr(PlanBuilder, "move", lambda *_: None)


def move_that_leaves_the_states_behind(patch):
    move = SimMover.move
    patch.setattr(
        SimMover, "move", lambda self, cells, it: it.pool == "kv" and move(self, cells, it)
    )


def stale_twin(patch):
    """A page that is still being filled gets a twin, which then lacks its later rows."""
    bring = MovePlanner.bring

    def twinning_all(self, wanted, *rest):
        private = [it.block for it in wanted if it.block.node is None and it.block.pool == "kv"]
        for block in private:
            block.node = True
        bring(self, wanted, *rest)
        for block in private:
            block.node = None

    patch.setattr(MovePlanner, "bring", twinning_all)


def twin_used_before_it_has_arrived(patch):
    patch.setattr(MovePlanner, "_settle", lambda self, needed, cause: self.land(needed))


def twin_that_outlives_its_block(patch):
    free = BlockAllocator._free

    def forgetting(self, block):
        block.twin = None
        free(self, block)

    patch.setattr(BlockAllocator, "_free", forgetting)


def twin_that_the_page_tables_never_hear_of(patch):
    patch.setattr(PlanBuilder, "use_twin", lambda *_: None)


def anchor_labelled_a_page_early(patch):
    publish = CacheManager._publish

    def early(self, attempt, state):
        position = max(self._page_size, state.position - self._page_size)
        publish(self, attempt, CapturedState(position, state.slot))

    patch.setattr(CacheManager, "_publish", early)


def resume_that_does_not_copy(patch):
    patch.setattr(SimRank, "restore", lambda *_: None)


def publish_that_does_not_quantize(patch):
    patch.setattr(SimRank, "quantize", lambda *_: None)


def leaked_page(patch):
    release = PrefixCache.release_page
    patch.setattr(PrefixCache, "release_page", lambda self, page: page.node and release(self, page))


def hit_a_page_past_its_anchor(patch):
    match = PrefixCache.match

    def longer(self, chain):
        hit, matched = match(self, chain)
        if hit.anchor and matched > len(hit.pages):
            node = hit.pages[-1].node.children[chain.page_key(len(hit.pages))]
            hit = CacheHit((*hit.pages, node.page), hit.anchor)
        return hit, matched

    patch.setattr(PrefixCache, "match", longer)


def ignored_refusal(patch):
    patch.setattr(RefusalHandler, "handle", lambda *_: None)


def load_that_does_not_copy(patch):
    patch.setattr(SimRank, "load", lambda *_: None)


def prefetch_that_is_never_discarded(patch):
    patch.setattr(StorePrefetcher, "_discard", lambda self, request: self._prefetches.pop(request))


def rejected_draft_that_stays_in_the_state(patch):
    accept = SimRank.accept

    def leaving_a_trace(self, acceptance):
        accept(self, acceptance)
        for chunk in acceptance.chunks:
            for run, at, cell, inputs, _ in chunk.pending_inputs:
                if run is SimRank.recur and len(inputs) > len(chunk.tokens):
                    run(
                        self,
                        at,
                        cell,
                        replace(chunk, captures=[]),
                        inputs[len(chunk.tokens) :],
                        [0] * 16,
                    )

    patch.setattr(SimRank, "accept", leaving_a_trace)


def accepted_run_that_crosses_a_stop(patch):
    patch.setattr("runtime.scheduler.speculative.speculator._until_stop", lambda sample, _: sample)


def sparse_pages_in_the_cache(patch):
    keep = SparsePrefill._keep

    def caching(self, attempt, runs):
        keep(self, attempt, runs)
        attempt.cacheable = ALL_TOKENS * bool(attempt.cacheable)

    patch.setattr(SparsePrefill, "_keep", caching)


def sparse_positions_without_their_gaps(patch):
    patch.setattr(SequenceState, "positions", lambda self, rows: rows)


def page_used_while_lent_to_weights(patch):
    init = SlabAllocator.__init__

    def lending_nothing(self, *arguments):
        init(self, *arguments)
        self.take_back()

    patch.setattr(SlabAllocator, "__init__", lending_nothing)
    patch.setattr("devtools.simulator.cluster.Leader.check_invariants", lambda _: None)


def pages_left_under_returning_weights(patch):
    def lend_as_it_is(self):
        self.first = self.budget.lent
        self.free[:] = [slab for slab in self.free if slab >= self.first]

    patch.setattr(SlabAllocator, "lend", lend_as_it_is)
    patch.setattr("devtools.simulator.cluster.Leader.check_invariants", lambda _: None)


def step_on_a_parked_layout(patch):
    enter = LayoutParker._enter

    def untold(self, state):
        enter(self, state)
        self.controller.parked = state == "loading"

    patch.setattr(LayoutParker, "_enter", untold)


def step_before_the_weights_are_back(patch):
    commit = LayoutParker.commit

    def asking_only_rank_0(self, step):
        commit(self, replace(step, results=step.results[:1]))

    patch.setattr(LayoutParker, "commit", asking_only_rank_0)


def relocation_that_does_not_copy(patch):
    patch.setattr(SimRank, "relocate", lambda *_: None)


def first_failure(twin_heavy=False):
    with pytest.raises(SeedFailure, match=r"python -m devtools.simulator --seed \d+") as failure:
        for seed in range(300):
            simulate(seed, twin_heavy=twin_heavy)
    return str(failure.value)


@pytest.mark.parametrize(
    ("plant", "symptom"),
    [
        (skipped_move, "refusals"),
        (move_that_leaves_the_states_behind, "wrong token"),
        (anchor_labelled_a_page_early, "refusals"),
        (resume_that_does_not_copy, "wrong token"),
        (publish_that_does_not_quantize, "wrong token"),
        (leaked_page, "held by nobody"),
        (hit_a_page_past_its_anchor, "refusals"),
        (ignored_refusal, "wrong token"),
        (load_that_does_not_copy, "wrong token"),
        (prefetch_that_is_never_discarded, "prefetches"),
        (rejected_draft_that_stays_in_the_state, "wrong token"),
        (accepted_run_that_crosses_a_stop, "ran past its end"),
        (sparse_pages_in_the_cache, "'sparse'"),
        (sparse_positions_without_their_gaps, "wrong token"),
        (page_used_while_lent_to_weights, "used while its bytes are lent to weights"),
        (pages_left_under_returning_weights, "lent to weights"),
        (step_on_a_parked_layout, "layout, which is parked"),
        (step_before_the_weights_are_back, "has not got its weights back"),
        (relocation_that_does_not_copy, "wrong token"),
    ],
)
def test_a_planted_bug_is_caught(monkeypatch, plant, symptom):
    plant(monkeypatch)
    assert symptom in first_failure()


@pytest.mark.parametrize(
    ("plant", "symptom"),
    [
        (stale_twin, "'position'"),
        (twin_used_before_it_has_arrived, "'missing'"),
        (twin_that_outlives_its_block, "is the twin of nothing"),
        (twin_that_the_page_tables_never_hear_of, "refusals"),
    ],
)
def test_a_planted_bug_in_twins_is_caught(monkeypatch, plant, symptom):
    monkeypatch.setattr("devtools.simulator.simulation.corrupt", lambda *_: None)
    plant(monkeypatch)
    assert symptom in first_failure(twin_heavy=True)


@pytest.mark.parametrize("plant", [stale_twin, twin_used_before_it_has_arrived])
def test_the_hashes_alone_catch_a_planted_bug_in_twins(monkeypatch, plant):
    monkeypatch.setattr("devtools.simulator.simulation.corrupt", lambda *_: None)
    monkeypatch.setattr(RefusalRecorder, "passes", lambda *_: True)
    plant(monkeypatch)
    assert "wrong token" in first_failure(twin_heavy=True)


@pytest.mark.parametrize(
    "plant",
    [
        skipped_move,
        anchor_labelled_a_page_early,
        hit_a_page_past_its_anchor,
    ],
)
def test_the_hashes_alone_catch_a_planted_bug(monkeypatch, plant):
    monkeypatch.setattr("devtools.simulator.simulation.corrupt", lambda *_: None)
    monkeypatch.setattr(RefusalRecorder, "passes", lambda *_: True)
    plant(monkeypatch)
    assert "wrong token" in first_failure()


@pytest.mark.parametrize(
    "plant",
    [page_used_while_lent_to_weights, step_on_a_parked_layout],
)
def test_the_hashes_alone_catch_a_planted_bug_in_lending(monkeypatch, plant):
    monkeypatch.setattr(Ledger, "require_weights", lambda *_: None)
    monkeypatch.setattr(Ledger, "_require_not_lent", lambda *_: None)
    plant(monkeypatch)
    assert "wrong token" in first_failure()
