import pytest

from devtools.simulator.cluster import SimCluster
from devtools.simulator.faults import LEDGER_FAULTS, corrupt
from devtools.simulator.servers import make_settings

PROMPT = list(range(21))


@pytest.mark.parametrize("pool", ["kv", "state", "anchor"])
@pytest.mark.parametrize("fault", [*LEDGER_FAULTS, "checksum"])
def test_a_refused_hit_falls_back_to_the_earlier_anchor_and_leaks_nothing(pool, fault, caplog):
    settings = make_settings("gagaga", pp=3, anchors=4 * (pool == "anchor"))
    cluster = SimCluster(settings, canary=fault == "checksum")
    cluster.submit(PROMPT, boundaries=(8,))
    cluster.run()
    node = max(cluster.leader.cache_manager.cache.nodes(), key=lambda node: node.depth)
    corrupt(cluster, 1, pool, (node.page if pool == "kv" else node.anchor).index, fault)
    record = cluster.submit(PROMPT, 4)
    cluster.run()
    assert record.finish == "length" and record.starts == [20, 8]
    assert cluster.audit.stats.refusals == {fault: 1}
    assert [each.levelname for each in caplog.records if "REFUSING" in each.message] == ["WARNING"]


@pytest.mark.parametrize(("faults", "finish"), [(2, "length"), (3, "error")])
def test_a_second_refusal_turns_the_cache_off_and_a_third_fails(faults, finish, caplog):
    cluster = SimCluster(make_settings())
    record = cluster.submit(PROMPT, 30)
    for _ in range(faults):
        tokens = len(record.reply)
        while len(record.reply) < tokens + 3:
            cluster.step()
        (attempt,) = cluster.leader.requests.attempts.values()
        corrupt(cluster, 1, "state", attempt.slot.index, "generation")
        while not attempt.released:
            cluster.step()
    cluster.run()
    assert record.finish == finish and record.starts == [0, 20, 0]
    levels = [each.levelname for each in caplog.records if "REFUSING" in each.message]
    assert levels == ["WARNING", "ERROR", "ERROR"][:faults]
