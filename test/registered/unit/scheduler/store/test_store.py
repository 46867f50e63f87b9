import pytest

from devtools.simulator.cluster import SimCluster
from devtools.simulator.servers import make_settings
from runtime.protocol.messages import AbortRequest, FlushCache
from runtime.protocol.plan import Sample
from runtime.protocol.store import FetchRequest

PROMPT = [n * n % 16 for n in range(33)]
MODELS = pytest.mark.parametrize("layers", ["aa", "gaga"])


def stored(layers="gaga", write_window=1 << 30, **settings):
    """A server whose store has the prompt, and whose device does not."""
    cluster = SimCluster(make_settings(layers, write_window=write_window, **settings))
    cluster.submit(PROMPT, 3)
    cluster.run()
    cluster.command(FlushCache())
    cluster.run()
    cluster.audit.seen.clear()
    return cluster


@MODELS
@pytest.mark.parametrize("write_window", [1, 1 << 30])
def test_a_stored_prefix_lands_in_the_layout_that_prefills(layers, write_window):
    cluster = stored(layers, write_window)
    assert cluster.leader.stats().phase == "tp"
    request = cluster.submit(PROMPT, 1)
    cluster.run()
    assert (request.cached_tokens, request.prefilled) == (32, 1)
    assert cluster.audit.seen["Flip"] and not cluster.audit.seen["Move"]
    assert not cluster.audit.seen["ExportBlocks"]


@MODELS
def test_requests_that_arrive_together_load_their_prefix_once(layers):
    cluster = stored(layers)
    requests = [cluster.submit(PROMPT, 2) for _ in range(6)]
    cluster.plan()
    assert len(cluster.world.store.orders) == 1
    cluster.run()
    assert [request.cached_tokens for request in requests] == [32] * 6
    assert cluster.audit.seen["LoadPrefetch"] == 1


@pytest.mark.parametrize(("window", "together"), [(1, False), (1 << 30, True)])
def test_prefetches_keep_to_the_read_window_until_they_are_loaded(window, together):
    cluster = SimCluster(make_settings(write_window=window, pages=128, chunk_size=4))
    prompts = [[n, *PROMPT] for n in range(4)]
    for prompt in prompts:
        cluster.submit(prompt, 1)
    cluster.run()
    cluster.command(FlushCache())
    cluster.run()
    cluster.submit([9] * 60, 1)  # the others are admitted, and wait behind its prefill
    requests = [cluster.submit(prompt, 1) for prompt in prompts]
    store, held = cluster.world.store, []
    while not all(request.finish for request in requests):
        assert cluster.step()
        held.append(
            len(store.prefetches) + sum(isinstance(each, FetchRequest) for each in store.orders)
        )
    assert [request.cached_tokens for request in requests] == [32] * 4
    assert (max(held) > 1) == together


def test_a_slow_read_holds_up_nobody_else():
    cluster = stored()
    slow = cluster.submit(PROMPT, 2)
    cluster.plan()
    read = cluster.world.store.orders.pop()
    cluster.audit.open.pop(slow.submit.key)
    other = cluster.submit([1] * 9, 4)
    while not other.finish:
        assert cluster.step()
    cluster.audit.open[slow.submit.key] = slow
    cluster.world.store.orders.append(read)
    cluster.run()
    assert slow.cached_tokens == 32


@pytest.mark.parametrize("answered", [False, True], ids=["in time", "crossing its answer"])
def test_a_read_is_cancelled_when_its_client_leaves_and_a_twin_still_hits(answered):
    cluster = stored()
    leaving, twin = cluster.submit(PROMPT, 2), cluster.submit(PROMPT, 2)
    cluster.plan()
    store = cluster.world.store
    [fetch] = store.orders
    answer = store.answer(fetch) if answered else None
    cluster.send(AbortRequest(leaving.submit.key))
    cluster.audit.open.pop(twin.submit.key)  # or an answer on its way would count as a stall
    cluster.plan()
    cluster.audit.open[twin.submit.key] = twin
    assert not store.prefetches if answered else store.cancelled == {fetch.ticket}
    if answer:
        cluster.send(answer)
    cluster.run()
    assert (leaving.finish, twin.cached_tokens) == ("abort", 32)


def test_a_read_is_made_while_the_request_waits_for_a_seat():
    cluster = stored(max_running=2)
    running = [cluster.submit([n] * 3, 20) for n in (1, 2)]
    cluster.submit([3] * 3, 2)
    waiting = cluster.submit(PROMPT, 2)
    while not cluster.world.store.prefetches:
        assert cluster.step()
    assert not any(request.finish for request in running)
    cluster.run()
    assert waiting.cached_tokens == 32


def test_only_the_anchor_is_read_when_the_device_has_the_pages():
    cluster = stored()
    cluster.submit(PROMPT, 1)
    cluster.run()
    cache = cluster.leader.cache_manager.cache
    for node in cache.nodes():
        cache.drop_anchor(node)
    request = cluster.submit(PROMPT, 1)
    cluster.plan()
    [fetch] = (order for order in cluster.world.store.orders if isinstance(order, FetchRequest))
    assert (fetch.hit, fetch.held) == (0, 8)
    cluster.run()
    assert request.cached_tokens == 32


@MODELS
def test_what_the_store_has_lost_is_written_again(layers):
    cluster = stored(layers)
    cluster.submit(PROMPT, 1)
    cluster.run()
    before = set(cluster.world.store.entries)
    cluster.world.store.entries.clear()
    cluster.submit(PROMPT, 1)
    cluster.run()
    assert set(cluster.world.store.entries) == before


def test_a_flush_waits_for_the_writes():
    cluster = SimCluster(make_settings(write_window=1))
    request = cluster.submit(PROMPT, 1)
    while not request.finish:
        cluster.step()
    ticket = cluster.command(FlushCache())
    cluster.run()
    assert cluster.audit.command_results[ticket].refused is None
    assert sorted(pool for pool, *_ in cluster.world.store.entries) == ["kv"] * 8 + ["state"]


def test_a_prompt_whose_logits_are_not_finite_is_not_stored(monkeypatch):
    cluster = SimCluster(make_settings(write_window=1 << 30))
    monkeypatch.setattr("devtools.simulator.model.sample", lambda *_: Sample([0], [float("nan")]))
    monkeypatch.setattr(cluster.audit, "_finished", lambda *_: None)
    request = cluster.submit(PROMPT, 3)
    cluster.run()
    assert "not finite" in request.error
    assert not cluster.world.store.entries
