"""All features at once change no answer and leak nothing, however long they run."""

import pytest

from devtools.check_log import check_log
from devtools.soak.run import soak

FLIPS_A_MINUTE = 10_000 / 30
FEATURES = [
    *("bytes of weights refilled", "bytes moved for hits", "pages evicted", "anchors evicted"),
    *("tokens from the device", "tokens from the host", "tokens from storage", "preemptions"),
    *("drafts accepted", "tokens skipped", "constrained answers", "sampled answers"),
    *("chats of 32,000 tokens", "aborts", "disconnects in a reply", "early disconnects", "kills"),
    "long turns that resumed",
]
# The longest prefix is 32 MiB, and any read or write of it may set a new high-water mark.
MAX_GROWTH = {"MiB": 32, "connections": 12, "other descriptors": 2, "threads": 2}
# In a shorter run, the warm-up does not fill the pools and the store.
MINUTES_TO_SETTLE = 15


@pytest.mark.soak
@pytest.mark.timeout(0)  # its length is an option, and each wait in it has a limit
def test_every_feature_at_once(pytestconfig, tmp_path):
    minutes = pytestconfig.getoption("--soak-minutes")
    print(f"\nthe server's log will be {tmp_path / 'log'}")
    outcome = soak(60 * minutes, pytestconfig.getoption("--soak-algorithm"), tmp_path)
    print(outcome)
    counts = outcome.counts
    assert counts["refusals"] == counts["damaged entries"] == 0
    assert counts["restarts"] == counts["kills"]
    assert check_log(outcome.log) == []
    assert "Traceback" not in outcome.log
    assert [feature for feature in FEATURES if not counts[feature]] == []
    assert counts["drafts accepted"] < counts["tokens drafted"]
    assert counts["real flips"] >= FLIPS_A_MINUTE * minutes
    if minutes >= MINUTES_TO_SETTLE:
        measured = {each.process for each in outcome.growths}
        assert measured == {"launcher", "helpers", "rank 0", "rank 1"}
        assert [it for it in outcome.growths if it.late > it.early + MAX_GROWTH[it.measure]] == []
