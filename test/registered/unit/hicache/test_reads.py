"""The store server's fetches: what hits, when it is answered, and when it is given up."""

import threading
import time
from itertools import count

import pytest

from devtools.rigs.server import wait_until
from devtools.rigs.store_rig import (
    DEAR,
    SHAPES,
    flipping,
    prefix,
    stored,
)
from runtime.hicache import reads
from runtime.hicache.prefetch_receiver import PrefetchReceiver
from runtime.hicache.tiers.directory import DirectoryBackend
from runtime.protocol.store import DiscardPrefetch, FetchReply, SaveReply, SaveRequest


@pytest.mark.parametrize(
    ("pools", "pool", "length", "end"),
    [(SHAPES, "kv", 6, 4), (SHAPES, "kv", 2, 0), (SHAPES, "state", 6, 4), (["kv"], "kv", 6, 5)],
)
def test_damage_shortens_the_hit(start, tmp_path, pools, pool, length, end):
    ranks = start(pools=pools)
    ranks.save()
    path = stored(tmp_path, ranks, pool, length)
    path.write_bytes(path.read_bytes()[:-1] + b"!")
    assert ranks.fetch() == (end, end)
    assert ranks.store.stats().tiers["storage"].damaged_entries == 1
    wait_until(lambda: not ranks.has_prefetches(), "no prefetch to be left")


def test_what_storage_gave_comes_from_the_host_next_time_also_for_new_ranks(start):
    start().save()
    ranks = start(tiers=("host", "storage"))
    assert ranks.fetch(pages=3) == (2, 2)
    assert ranks.fetch(pages=5) == (4, 2)
    assert start(flipping(3, 1), store=ranks.store).fetch(pages=5) == (4, 0)


def test_the_answer_waits_for_the_last_rank_and_a_discard_frees_the_prefetch(start, hang):
    ranks = start()
    ranks.save()
    late = hang(
        PrefetchReceiver, "_take", lambda receiver, *_: receiver is ranks.connectors[1]._receiver
    )
    ranks.ask()
    wait_until(lambda: ranks.connectors[0].labels(1, "kv"), "the first rank's prefetch")
    ranks.orders.send(SaveRequest(9, prefix(), [], []))
    assert ranks.hear() == SaveReply(9)
    late.release.set()
    assert ranks.hear() == FetchReply(1, 6, 6)
    assert all(connector.labels(1, "state") for connector in ranks.connectors)
    ranks.orders.send(DiscardPrefetch(1))
    wait_until(lambda: not ranks.has_prefetches(), "the prefetch to go")


def test_a_discard_stops_a_read_that_is_under_way(start, hang):
    ranks = start()
    ranks.save()
    slow = hang(DirectoryBackend, "get")
    ranks.ask()
    slow.entered.wait()
    ranks.orders.send(DiscardPrefetch(1))
    ranks.orders.send(SaveRequest(9, prefix(), [], []))
    assert ranks.hear() == SaveReply(9)
    slow.release.set()
    assert ranks.hear() == FetchReply(1)
    stats = ranks.store.stats()
    assert stats.tiers["storage"].reads < 6 and not stats.reads_given_up
    assert not ranks.has_prefetches() and ranks.fetch() == (6, 6)


def test_a_read_is_given_up_only_once_recomputing_would_have_been_quicker(start, hang, monkeypatch):
    ranks = start()
    ranks.save()
    monkeypatch.setattr(reads, "MIN_READ_SECONDS", 0.5)
    slow = hang(DirectoryBackend, "get", lambda _, keys: len(keys) == 1)  # the anchor
    ranks.ask(token_seconds=DEAR)
    slow.entered.wait()
    began = time.monotonic()
    ranks.ask(token_seconds=1e-9)
    assert ranks.hear() == FetchReply(2)
    assert time.monotonic() - began >= 0.5
    slow.release.set()
    assert ranks.hear() == FetchReply(1, 6, 6)
    ranks.orders.send(DiscardPrefetch(1))
    wait_until(lambda: not ranks.has_prefetches(), "both prefetches to go")
    assert ranks.store.stats().reads_given_up == 1


def test_a_read_that_is_given_up_leaves_the_others_their_hits(start, hang, monkeypatch):
    ranks = start()
    ranks.save()
    go, real = threading.Event(), reads.FetchHandler._send_pages
    calls = count()
    slow = hang(DirectoryBackend, "get", lambda *_: next(calls) == 0)

    def second_waits(self, read, *rest):
        assert read.fetch.ticket == 1 or go.wait(60)
        return real(self, read, *rest)

    monkeypatch.setattr(reads.FetchHandler, "_send_pages", second_waits)
    ranks.ask()
    slow.entered.wait()
    ranks.ask()
    opened = ranks.server._reads.open
    wait_until(lambda: 2 in opened and opened[2].seconds > DEAR, "the second look-up")
    opened[1].seconds = 0
    assert ranks.hear() == FetchReply(1)
    go.set()
    assert ranks.answers.wait() is None
    slow.release.set()
    assert ranks.hear() == FetchReply(2, 6, 6)


def test_storage_that_hangs_in_a_look_up_leaves_the_host_its_hits(start, hang, monkeypatch):
    ranks = start(tiers=("host", "storage"))
    ranks.save(range(4), [4])
    hang(DirectoryBackend, "has")
    monkeypatch.setattr(reads, "MIN_READ_SECONDS", 0.2)
    for _ in range(2):  # one for each thread
        ranks.ask()
    assert [ranks.hear().end, ranks.hear().end] == [0, 0]
    monkeypatch.setattr(reads, "MIN_READ_SECONDS", 30)
    assert ranks.fetch() == (4, 0)
