"""The store server's saves: what is stored, what is withheld, and what is given up."""

from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from devtools.rigs.server import wait_until
from devtools.rigs.store_rig import (
    PAGES,
    flipping,
    prefix,
    stored,
)
from runtime.hicache import writes
from runtime.hicache.ring import StagingRing
from runtime.hicache.tiers.directory import DirectoryBackend
from runtime.protocol.store import SaveReply, SaveRequest


@pytest.mark.parametrize("said", [None, 5], ids=["refused", "another label"])
def test_an_entry_needs_every_ranks_word_and_no_anchor_lies_beyond_it(start, tmp_path, said):
    ranks = start()

    def relabel(rank, pool, length):
        return said if (rank, pool, length) == (1, "kv", 4) else length

    assert ranks.save(relabel=relabel) == 3
    assert not stored(tmp_path, ranks, "state", 4).exists()
    assert ranks.fetch() == (2, 2)
    assert ranks.save(range(3, 6), [4, 6]) is None
    assert ranks.fetch() == (6, 6)


def test_ranks_that_agree_on_other_tokens_than_the_leaders_store_nothing(start):
    ranks = start()
    assert ranks.save(relabel=lambda rank, pool, length: 7 - length) == 0
    assert ranks.store.stats().tiers["storage"].entries == 0


def test_cells_that_two_ranks_claim_are_not_stored(start):
    ranks = start()
    wait_until(lambda: len(ranks.server._rank_cells) == 2, "both ranks")
    first, second = (ranks.server._rank_cells[rank].cells["kv"]["tp"] for rank in range(2))
    second[0] = first[0]
    assert ranks.save() == 0


def test_the_first_anchor_of_a_prefix_in_use_outlives_an_unused_one(start):
    ranks = start(tiers=["host"])
    ranks.save()
    ranks.save([], [])
    oldest = next(iter(ranks.store._tiers["host"]._backend._entries))
    assert oldest == ranks.store.prefix_keys(prefix()).key("state", 4)


def test_storage_that_hangs_in_a_write_holds_up_neither_reads_nor_the_host(
    start, hang, monkeypatch
):
    start().save(range(2), [2])
    ranks, disk = start(tiers=("host", "storage")), hang(DirectoryBackend, "_write")
    monkeypatch.setattr(writes, "WRITE_SECONDS", 1)
    assert ranks.save(range(2, 4), [4]) is None
    assert disk.entered.is_set() and ranks.store.stats().writes_given_up == 1
    monkeypatch.setattr(writes, "WRITE_SECONDS", 60)
    assert ranks.fetch() == (2, 2)
    assert ranks.save(range(2, 6), [6]) is None
    assert ranks.fetch() == (6, 0)
    assert ranks.store.stats().writes_given_up == 1


def test_a_save_is_answered_though_a_rank_sends_nothing(start):
    ranks = start(step_seconds=0.1)
    ranks.export(0, 0, [0], [])
    ranks.orders.send(SaveRequest(0, prefix(), [0], []))
    assert ranks.hear() == SaveReply(0)
    assert ranks.store.stats().tiers["storage"].entries == 0


def test_what_overflows_a_ranks_staging_is_withheld(start):
    ranks = start(flipping(1, 1), window=0)
    lacking = ranks.save(anchors=[])
    assert 0 < lacking < PAGES
    wait_until(lambda: ranks.save(range(lacking, PAGES), []) is None, "room in staging")


@given(st.lists(st.lists(st.integers(1, 30), max_size=3) | st.integers(0, 5), max_size=40))
def test_a_ring_never_lends_a_byte_twice_and_wastes_less_than_two_extents(moves):
    ring, lent = StagingRing(torch.zeros(100, dtype=torch.uint8)), []
    for move in moves:
        if isinstance(move, int):
            for extent in lent[:move]:
                extent.sent = SimpleNamespace(done=True)
            del lent[:move]
        elif (taken := ring.take(move)) is None:
            assert sum(len(extent.memory) for extent in lent) + sum(move) > 100 - 2 * 30
        else:
            assert [len(extent.memory) for extent in taken] == move
            lent += taken
        used = [at for each in lent for at in range(each.start, each.start + len(each.memory))]
        assert len(used) == len(set(used))
