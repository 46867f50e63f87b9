"""What is drafted, and how much."""

from array import array

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from devtools.simulator import model
from devtools.simulator.cluster import SimCluster
from devtools.simulator.servers import make_settings
from runtime.scheduler.settings import SpeculationSettings
from runtime.scheduler.speculative.drafters import NgramDrafter


def looked_up(tokens, count=4):
    lookup = NgramDrafter(array("i", tokens))
    lookup.update()
    return lookup.drafts(count)


def test_a_look_up_prefers_the_longer_match_and_then_the_later():
    assert looked_up([1, 2, 3, 7, 9, 2, 3, 8, 1, 2, 3], 1) == [7]
    assert looked_up([2, 3, 7, 2, 3, 8, 5, 2, 3], 1) == [8]
    assert looked_up([1, 2, 3, 4, 2]) == []


def test_a_look_up_carries_a_cycle_past_the_end():
    assert looked_up([5, 1, 2, 1, 2], 5) == [1, 2, 1, 2, 1]


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([0, 1, 256, 65536, 1 << 24]), min_size=1, max_size=12))
def test_bytes_that_match_across_tokens_are_no_match(tokens):
    followers = {tokens[at] for at in range(2, len(tokens)) if tokens[at - 2 : at] == tokens[-2:]}
    drafts = looked_up(tokens, 1)
    assert set(drafts) <= followers and bool(drafts) == bool(followers)


def run(streams, algorithm, balance=8, tokens=100):
    speculation = SpeculationSettings(algorithm, max_drafts=7, balance=balance)
    cluster = SimCluster(
        make_settings(
            "ga" * 4,
            pages=640,
            slots=512,
            page_size=16,
            max_running=streams,
            chunk_size=512,
            speculation=speculation,
        )
    )
    for number in range(streams):
        cluster.submit([number % 16, number // 16], tokens)
    cluster.run()
    return cluster.audit.stats.draft_tokens / (tokens * streams), cluster.audit.seen


@pytest.mark.parametrize("algorithm", ["NGRAM", "NEXTN"])
def test_drafts_shrink_to_none_as_the_batch_grows(algorithm):
    lone, several, many = (run(streams, algorithm)[0] for streams in (1, 6, 64))
    assert lone > several and lone > 0.3 and many < 0.02


def test_a_head_that_is_never_right_is_only_probed_and_steps_are_planned_ahead_again(monkeypatch):
    monkeypatch.setattr(model, "propose", lambda token, count: [-1] * count)
    drafted, seen = run(1, "NEXTN")
    assert 0 < drafted < 0.15 and seen["proposals"] < 20 and seen["look-ahead rows"] > 80


def test_a_batch_too_large_for_a_steps_drafts_keeps_planning_ahead():
    _, seen = run(128, "NGRAM", balance=64, tokens=30)
    assert seen["look-ahead rows"] > 0.7 * seen["tokens"]
