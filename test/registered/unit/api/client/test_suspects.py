"""However a request crashes the ranks, the restarts are bounded and all other requests finish."""

from itertools import count
from random import Random
from unittest.mock import Mock

import pytest

from runtime.api.client.backlog import Backlog
from runtime.api.client.inbox import Inbox
from runtime.protocol.messages import RequestOutput, SubmitRequest
from runtime.protocol.plan import Sample

LENGTH = 600


def serve(crashes, poisons, requests=6, tokens_a_step=1):
    """Plays the leaders. `crashes(position, gained, running)` is asked before each step of a
    poison, with its reply's length, its tokens since it was sent, and the size of the batch.
    Returns the keys that failed, the restarts, and the tokens that others got while alone."""
    backlog, running, restarts, tokens_alone = Backlog(), [], 0, 0
    inboxes = [Inbox(SubmitRequest(key, "r", [1], LENGTH), 0, Mock()) for key in range(requests)]
    for inbox in inboxes:
        backlog.add(inbox)
    while backlog.open:
        running += backlog.release(4096)
        for submit in running:
            backlog.admit(submit.key)
        places = [(each, len(inboxes[each.key].reply)) for each in running]
        if any(
            crashes(at, at - len(each.reply), len(running))
            for each, at in places
            if each.key in poisons
        ):
            backlog.take_back("rank 0 died", were_running=True)
            running, restarts = [], restarts + 1
            continue
        for submit, at in places:
            end = min(at + tokens_a_step, submit.max_new_tokens)
            finish = "length" if end == submit.max_new_tokens else None
            backlog.deliver(RequestOutput(submit.key, Sample([*range(at, end)], []), 0, finish))
            tokens_alone += (end - at) * (len(places) == 1 and submit.key not in poisons)
            if finish:
                running.remove(submit)
    failed = {key for key, inbox in enumerate(inboxes) if inbox.failure}
    for key, inbox in enumerate(inboxes):
        assert key in failed or inbox.reply.tolist() == [*range(LENGTH)]
    return failed, restarts, tokens_alone


@pytest.mark.parametrize("tokens_a_step", [1, 4])
@pytest.mark.parametrize("after", [0, 1, 2, 3, 10, 40])
def test_a_request_that_crashes_each_replay_after_some_tokens_is_failed(after, tokens_a_step):
    failed, restarts, alone = serve(lambda _, gained, __: gained >= after, {3}, 6, tokens_a_step)
    assert failed == {3}
    assert restarts <= (8 if after else 4)
    assert alone <= 3 * 2 * (after + tokens_a_step), "three older ones, for one short turn each"


@pytest.mark.parametrize("position", [2, 300, LENGTH - 1])
def test_a_request_that_crashes_at_one_position_is_failed_and_long_replies_wait_little(position):
    failed, restarts, alone = serve(lambda at, *_: at == position, {3})
    assert (failed, restarts) == ({3}, 5)
    assert alone <= 3 * 2


@pytest.mark.parametrize("seed", range(10))
def test_a_request_that_crashes_at_random_is_failed(seed):
    rng = Random(seed)
    failed, restarts, _ = serve(lambda *_: rng.random() < 0.1, {3})
    assert failed == {3}
    assert restarts <= 12


def test_a_request_that_outlasts_its_first_turn_is_still_failed():
    steps = count(1)
    crashes_at = {3, 6, 9, 12, *range(50, 9999, 20)}
    failed, restarts, _ = serve(lambda *_: next(steps) in crashes_at, {3})
    assert (failed, restarts) == ({3}, 12)


@pytest.mark.parametrize("after", [0, 5])
def test_a_request_that_crashes_only_beside_others_finishes_alone(after):
    failed, restarts, _ = serve(lambda _, gained, batch: gained >= after and batch > 1, {3})
    assert not failed
    assert restarts <= 8


def test_each_of_several_such_requests_is_failed():
    failed, restarts, _ = serve(lambda _, gained, __: gained >= 3, {0, 2, 5})
    assert (failed, restarts) == ({0, 2, 5}, 3 * 8)
