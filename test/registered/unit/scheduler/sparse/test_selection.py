from itertools import pairwise
from random import Random

from hypothesis import given
from hypothesis import strategies as st

from runtime.scheduler.sparse.selection import BLOCK, TAIL, choose


@given(st.integers(1, 900), st.floats(0.01, 1), st.integers(0, 1000), st.integers())
def test_runs_ascend_and_hold_the_head_the_tail_and_the_share(length, keep, head, seed):
    random = Random(seed)
    relevance = [random.random() for _ in range(length)]
    runs, everything = choose(relevance, keep, head), range(length)
    assert all(runs)
    assert all(before.stop < after.start for before, after in pairwise(runs))
    kept = {index for run in runs for index in run}
    fixed = {*everything[: max(head, BLOCK)], *everything[-TAIL:]}
    assert fixed <= kept <= set(everything)
    assert -BLOCK < len(kept - fixed) - keep * (length - len(fixed)) < 2 * BLOCK
    assert choose(relevance, 1, head) == [everything]


def test_the_most_relevant_blocks_are_kept_with_both_sides_of_an_edge():
    relevance = [0.0] * (11 * BLOCK + TAIL)
    relevance[BLOCK - 1] = relevance[-TAIL] = 100  # kept anyway, so they draw no neighbour in
    relevance[3 * BLOCK + 16], relevance[7 * BLOCK + 1], relevance[9 * BLOCK + 16] = 3, 2, 1
    blocks = (0, 1), (3, 4), (6, 8), (11, 11 + TAIL // BLOCK)
    assert choose(relevance, 0.3, 0) == [range(a * BLOCK, b * BLOCK) for a, b in blocks]
