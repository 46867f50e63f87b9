"""The store server as a whole: any layout reads any other's bytes, and what makes it fail."""

import torch

from devtools.rigs.server import wait_until
from devtools.rigs.store_rig import (
    SHAPES,
    flipping,
    stored,
    truth,
)
from runtime.hicache import reads
from runtime.hicache.store import TieredStore
from runtime.protocol.store import DiscardPrefetch


def test_any_ranks_load_bit_for_bit_what_any_others_exported(start, tmp_path):
    writer = start(flipping(3, 1))
    assert writer.save() is None
    canonical = [
        truth("kv", 1, (layer, head), component)
        for layer in (2, 4)
        for head in range(3)
        for component in SHAPES["kv"].components
    ]
    assert stored(tmp_path, writer, "kv", 1).read_bytes().endswith(bytes(torch.cat(canonical)))
    # Some of these ranks have no cell of a pool in one layout, or in either.
    for layouts in flipping(1, 1), flipping(2, 2, (7, 1, 1, 0.1)), flipping(5, 1):
        reader = start(layouts)
        assert reader.fetch(phase="pp") == (6, 6)
        assert reader.fetch(hit=2, held=3, skip=1, phase="tp") == (6, 4)
        assert reader.fetch(held=5, pages=5) == (4, 4)
        assert reader.fetch(hit=4, held=5, pages=5) == (0, 0)


def test_a_rank_with_other_weights_stops_the_server(start):
    ranks = start(last_model=b"another model")
    wait_until(lambda: ranks.server.failure, "the store server to fail")
    assert "model of rank 1" in ranks.server.failure
    assert 1 not in ranks.server._rank_cells


def test_a_bug_in_a_worker_is_a_miss_and_one_in_the_server_a_failure(start, monkeypatch, caplog):
    ranks = start()
    monkeypatch.setattr(TieredStore, "prefix_keys", None)
    assert (ranks.save(), ranks.fetch()) == (None, (0, 0))
    wait_until(lambda: caplog.text.count("TypeError") == 2, "both tracebacks")
    assert ranks.server.failure is None
    monkeypatch.setattr(reads.FetchHandler, "discard", None)
    ranks.orders.send(DiscardPrefetch(0))
    wait_until(lambda: ranks.server.failure, "the store server to fail")
