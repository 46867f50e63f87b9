"""What users run changes no answer and leaks nothing, however long it runs and whatever fails."""

from contextlib import contextmanager

import pytest

from devtools.check_log import check_log
from devtools.rigs import redis_server
from devtools.rigs.network import two_hosts
from devtools.soak.chat_apis import APIS
from devtools.soak.models import MODELS, hybrid_in_16_bits
from devtools.soak.run import soak
from devtools.soak.testbed import RATES, open_testbed

pytestmark = [
    pytest.mark.soak,
    pytest.mark.timeout(0),  # its length is an option, and each wait in it has a limit
    pytest.mark.skipif(redis_server.PROGRAM is None, reason=redis_server.MISSING),
]

ALWAYS = ["flips", "twins", "parkings", "kills", "answers judged"]
# A short run may miss these.
IN_TIME = [
    *("flips that moved bytes", "flips for a faster prefill", "flips for a faster decode"),
    *("returns of the parked layout", "bytes moved ahead", "bytes moved for hits"),
    *("pages evicted", "anchors evicted"),
    *("tokens from the device", "tokens from the host", "tokens from storage", "preemptions"),
    *(f"turns through {api.route}" for api in APIS),
    *("tool calls", "constrained answers", "sampled answers", "drafts accepted"),
    *("turns that resumed", "long turns that resumed", "logprobs judged"),
    *("aborts", "hang-ups in a reply", "early hang-ups", "answers to bad neighbours"),
    *("kills in a flip", "kills of the store's server", "errors of the store"),
    *("changes of the link's rate", "short cuts of the link", "long cuts of the link"),
]
MAX_GROWTH = {"MiB": 32, "descriptors": 6, "threads": 2}
# Of one model. In a shorter run, the warm-up does not fill the pools and the store.
MINUTES_TO_SETTLE = 15


@contextmanager
def serving(make_model, folder, flips_pay=False):
    with two_hosts(RATES[0]) as hosts:
        if not hosts.isolated:
            pytest.skip("shaping and cutting a link need network namespaces")
        print(f"\nthe nodes' logs will be in {folder}")
        with open_testbed(make_model(folder), hosts, folder, flips_pay) as testbed:
            yield testbed


def assert_survives(make_model, minutes, folder):
    with serving(make_model, folder) as testbed:
        outcome = soak(testbed, 60 * minutes)
    print(f"{outcome}\n{testbed.tolerance:12.1e} allowed")
    counts, settled = outcome.counts, minutes >= MINUTES_TO_SETTLE
    assert counts["refusals"] == counts["damaged entries"] == 0
    assert check_log(outcome.log) == []
    assert "Traceback" not in outcome.log
    assert [each for each in ALWAYS + IN_TIME * settled if not counts[each]] == []
    assert counts["drafts accepted"] < counts["tokens drafted"]
    if settled:
        measured = {each.process for each in outcome.growths}
        assert measured == {"launcher 0", "launcher 1", "helpers", "rank 0", "rank 1"}
        assert [it for it in outcome.growths if it.late > it.early + MAX_GROWTH[it.measure]] == []


@pytest.mark.parametrize("name", MODELS)
def test_every_feature_at_once(name, pytestconfig, tmp_path):
    assert_survives(MODELS[name], pytestconfig.getoption("--soak-minutes") / len(MODELS), tmp_path)


def test_every_feature_at_the_default_dtype(pytestconfig, tmp_path):
    assert_survives(hybrid_in_16_bits, pytestconfig.getoption("--soak-minutes") / 6, tmp_path)


@pytest.mark.parametrize(("name", "pool"), [("hybrid", "kv"), ("windowed", "state")])
def test_the_soak_catches_a_mover_that_mixes_up_two_heads(name, pool, tmp_path):
    with (
        serving(MODELS[name], tmp_path, flips_pay=True) as testbed,
        testbed.server.broken_mover(pool, "tp"),
        pytest.raises(AssertionError, match=r"token \d+ of rid=.* logprob") as caught,
    ):
        soak(testbed, 300)
    print(caught.value)
